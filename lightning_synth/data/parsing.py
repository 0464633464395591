"""Parsers for text, CSV, JSON, XML and YAML files. They enforce a size limit, and never expand or execute content."""

import codecs
import csv
import io
import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ParseError

import msgspec
import yaml
from defusedxml import DefusedXmlException, ElementTree

from lightning_synth.data.images import IMAGE_SUFFIXES
from lightning_synth.errors import DataError

MAX_MEGABYTES = {"JSON": 2048, "text": 64, "CSV": 64, "XML": 4, "YAML": 1}
_MAX_TITLE_LINES = 20


class MalformedError(DataError):
    """A file is not in the format that its suffix indicates."""


class LazySegmentations(Sequence):
    """An image's segmentations, kept as JSON text and parsed on access, because most runs never use them."""

    __slots__ = ("entries",)

    def __init__(self, entries: tuple[Any, ...]) -> None:
        self.entries = entries

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, index: Any) -> Any:
        return (
            LazySegmentations(self.entries[index])
            if isinstance(index, slice)
            else parse_segmentation(self.entries[index])
        )


class _StandardAnnotation(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    image_id: Any
    id: Any = None
    category_id: Any = None
    bbox: Any = None
    area: Any = None
    iscrowd: Any = None
    caption: Any = None
    segmentation: msgspec.Raw = msgspec.Raw(b"null")


class _StandardDocument(msgspec.Struct, forbid_unknown_fields=True):
    """A COCO file with only the standard fields, which decodes in one pass."""

    images: Any
    annotations: list[_StandardAnnotation]
    categories: Any
    info: Any = None
    licenses: Any = None


class _TextLoader(yaml.BaseLoader):
    """Loads every scalar as a string, and rejects a repeated key, of which PyYAML would keep only the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        _reject_repeated_names([key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode)])
        return super().construct_mapping(node, deep)


def read_json(path: Path) -> Any:
    """Read a JSON file. COCO segmentations, which are most of such a file, stay unparsed as `msgspec.Raw`."""
    return _parse_file(path, "JSON", lambda content: _decode_document(content.removeprefix(codecs.BOM_UTF8)))


def decode_json(text: bytes | msgspec.Raw, schema: Any = Any) -> Any:
    """Decode JSON as the type `schema` if it matches, and otherwise as plain lists and dicts."""
    try:
        return msgspec.json.decode(text, type=schema)
    except msgspec.DecodeError:  # The standard parser also accepts NaN, which Python writes.
        return json.loads(bytes(text))


def parse_segmentation(entry: Any) -> Any:
    """Return a segmentation as lists and dicts, or None if it is empty or invalid."""
    try:
        return (decode_json(entry) if isinstance(entry, msgspec.Raw) else entry) or None
    except (ValueError, RecursionError):
        return None


def read_xml(path: Path) -> Element:
    return _parse_file(path, "XML", ElementTree.fromstring)


def read_yaml(path: Path) -> Any:
    """Read a YAML file with every value as a string, so that `no` and `007` stay class names and tags do nothing."""
    return _parse_file(path, "YAML", lambda content: yaml.load(content, _TextLoader))


def read_lines(path: Path) -> dict[int, str]:
    """Map the number of each line that is not blank to its stripped text."""
    lines = _parse_file(path, "text", lambda content: content.decode("utf-8-sig")).splitlines()
    return {number: text for number, line in enumerate(lines, 1) if (text := line.strip())}


def read_table(path: Path, known_columns: Collection[str] = ()) -> list[dict[str, str]]:
    """Read a CSV file's rows, keyed by normalized column name.

    The header is the line with the most `known_columns`, so title lines above it are skipped. If that line has
    an image's name, there is no header: that column is `file_name`, and the next, or else the previous, is `label`.
    """
    return _parse_file(path, "CSV", lambda content: _parse_table(content.decode("utf-8-sig"), known_columns))


def normalize_column_name(name: str) -> str:
    """Convert `File Name` and `file-name` to `file_name`."""
    return "_".join(name.lower().replace("-", " ").split())


def _decode_document(content: bytes) -> Any:
    with suppress(msgspec.DecodeError):
        sections = msgspec.structs.asdict(msgspec.json.decode(content, type=_StandardDocument))
        return sections | {"annotations": list(map(msgspec.structs.asdict, sections["annotations"]))}
    with suppress(msgspec.DecodeError):
        return {
            name: _decode_annotations(text) if name == "annotations" else decode_json(text)
            for name, text in msgspec.json.decode(content, type=dict[str, msgspec.Raw]).items()
        }
    return decode_json(content)


def _decode_annotations(text: msgspec.Raw) -> list[dict[str, Any]]:
    return [
        {name: value if name == "segmentation" else msgspec.json.decode(value) for name, value in entry.items()}
        for entry in msgspec.json.decode(text, type=list[dict[str, msgspec.Raw]])
    ]


def _parse_table(text: str, known_columns: Collection[str]) -> list[dict[str, str]]:
    def split_line(line: str) -> list[str]:
        return [normalize_column_name(cell.strip().strip("\"'#")) for cell in re.split("[,;\t]", line)]

    lines = [line for line in io.StringIO(text.lstrip(), newline="") if not line.startswith("sep=")] or [""]
    header_line = max(
        lines[:_MAX_TITLE_LINES], key=lambda line: sum(cell in known_columns for cell in split_line(line))
    )
    has_header = not any(map(_is_image_name, split_line(header_line)))
    cells = csv.reader(
        lines[lines.index(header_line) if has_header else 0 :],
        delimiter=max(",;\t", key=header_line.count),
        skipinitialspace=True,
        strict=True,
    )
    rows = [row for row in cells if "".join(row).strip()] or [[]]
    header = rows[0] if has_header else _infer_header(rows[0])
    names = [normalize_column_name(name.strip("#")) or f"column_{number}" for number, name in enumerate(header, 1)]
    _reject_repeated_names(names)
    if long_row := next((row for row in rows if any(row[len(header) :])), None):
        raise ValueError(f"the row {long_row} has more cells than the header")
    return [dict(zip(names, row, strict=False)) for row in rows if row != header]


def _infer_header(row: list[str]) -> list[str]:
    file_index = next((index for index, cell in enumerate(row) if _is_image_name(cell)), 0)
    label_index = file_index - 1 if file_index == len(row) - 1 > 0 else file_index + 1
    return [{file_index: "file_name", label_index: "label"}.get(index, "") for index in range(max(len(row), 2))]


def _is_image_name(cell: str) -> bool:
    return Path(cell.strip().lower()).suffix in IMAGE_SUFFIXES


def _reject_repeated_names(names: list[str]) -> None:
    if repeated_names := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"the name {repeated_names[0]!r} occurs twice")


def _parse_file[T](path: Path, format_name: str, parser: Callable[[bytes], T]) -> T:
    try:
        if not path.is_file():
            cause = "is not a file. Restore it, or correct the path"
        elif path.stat().st_size > (limit := MAX_MEGABYTES[format_name]) << 20:
            cause = f"is larger than {limit} MB, the limit for {format_name}. Split it into several files"
        else:
            return parser(path.read_bytes())
    except OSError as error:
        cause = f"cannot be read ({error.strerror}). Check its permissions"
    except RecursionError:
        cause = "is nested too deeply to parse. Export it again"
    except (ValueError, LookupError, ParseError, yaml.YAMLError, csv.Error) as error:
        detail = " ".join(str(error).split())[:200]
        error_type = DataError if isinstance(error, DefusedXmlException) else MalformedError
        hint = "Correct it or export it again, and save it as UTF-8"
        raise error_type(f"{path} is not valid {format_name} ({detail}). {hint}.") from None
    raise DataError(f"{path} {cause}.")
