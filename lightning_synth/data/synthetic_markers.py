"""Writing the markers that identify an export's synthetic images, also after the files were moved or renamed."""

import csv
import zlib
from collections.abc import Mapping
from pathlib import Path

from lightning_synth.data.images import SYNTHETIC_COMMENT, has_synthetic_comment
from lightning_synth.data.record import Record
from lightning_synth.data.scan import ORIGINS_FILE
from lightning_synth.text import escape_csv_cell

SYNTHETIC_NAME_MARKER = "_synth"
_PNG_HEADER_BYTES = 33  # The signature and the IHDR chunk.


def write_origins(splits: Mapping[str, list[Record]], directory: Path, source_names: Mapping[Record, str]) -> None:
    """Write the table of each image's split and origin. `source_names` has an entry for each synthetic record."""
    with (directory / ORIGINS_FILE).open("w", encoding="utf-8", errors="backslashreplace", newline="") as stream:
        writer = csv.writer(stream)
        writer.writerow(["file", "split", "origin", "source"])
        for split, records in splits.items():
            for record in records:
                file = record.file.relative_to(directory).as_posix()
                origin = "synthetic" if record in source_names else "real"
                writer.writerow([file, split, origin, escape_csv_cell(source_names.get(record, ""))])


def mark_synthetic(file: Path) -> None:
    """Insert the marker comment into a PNG or JPEG file, without encoding its pixels again."""
    if has_synthetic_comment(file):
        return
    content = file.read_bytes()
    if file.suffix == ".png":
        chunk = b"tEXtComment\0" + SYNTHETIC_COMMENT
        offset, comment = _PNG_HEADER_BYTES, (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4)
    else:
        offset = 4 + int.from_bytes(content[4:6])
        comment = b"\xff\xfe" + (len(SYNTHETIC_COMMENT) + 2).to_bytes(2) + SYNTHETIC_COMMENT
    file.write_bytes(content[:offset] + comment + content[offset:])
