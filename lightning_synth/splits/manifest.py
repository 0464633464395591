"""The record of each image's side: one JSON file for each data set, in `pool_dir/splits`."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import numpy as np
from filelock import FileLock

from lightning_synth.data import Record
from lightning_synth.errors import PoolError
from lightning_synth.files import write_atomically
from lightning_synth.generation import compute_digest
from lightning_synth.pool.hashes import THUMBNAIL_SIZE, ImageIndex, get_path, get_source_file
from lightning_synth.splits.near_duplicates import find_neighbors
from lightning_synth.splits.similarity import list_orientations

Side = Literal["train", "val", "excluded", "unused"]
"""`excluded` can neither train nor validate. `unused` was not selected as a shot, and can still do either."""

_THUMBNAIL_SIZE = 8
_MAX_THUMBNAIL_DISTANCE = 3  # The root mean square difference, in gray levels, after resizing or recompression.
_MIN_CORRELATION = 0.7


class Entry(msgspec.Struct, forbid_unknown_fields=True):
    """One image."""

    file: str
    """Its latest path. A path inside the parent of `pool_dir` is relative to that directory."""
    sides: dict[str, Side]
    """Its side in each draw. The key lists the draw's settings."""
    first_name: str
    hashes: Annotated[list[str], msgspec.Meta(min_length=1)]
    """Every hash that it has had. The first one and `first_name` seed all random choices."""
    thumbnail: Annotated[bytes, msgspec.Meta(min_length=_THUMBNAIL_SIZE**2, max_length=_THUMBNAIL_SIZE**2)]


class _Document(msgspec.Struct, forbid_unknown_fields=True):
    split_manifest: Literal[1]
    """The format version."""
    images: list[Entry]


@contextmanager
def lock_manifests(pool_dir: Path, read_only: bool) -> Iterator[None]:
    """Exclude other writers. Without write access there is no lock, and none is needed, because writes are atomic."""
    with ExitStack() as stack:
        if not read_only:
            with suppress(OSError, NotImplementedError):  # The latter is for a file system without locks.
                stack.enter_context(FileLock(pool_dir / "splits" / "manifests.lock"))
        yield


class Manifest:
    """The manifest of the data set that `records` belong to, with an entry for each record.

    A data set is identified by its images: its manifest is the one with the most matches, if those are more than half
    of the records or of the entries. An image also keeps the sides that only another manifest has for it.

    Raises:
        PoolError: If a manifest in `pool_dir` cannot be read or is invalid.
    """

    def __init__(self, pool_dir: Path, records: Sequence[Record], index: ImageIndex) -> None:
        self._records, self._index = records, index
        self._hashes = dict(zip(records, index.get_hash_pairs(records), strict=True))
        prefix = f"{pool_dir.absolute().parent.as_posix()}/"
        self._files = {
            record: path.absolute().as_posix().removeprefix(prefix) if (path := get_source_file(record)) else ""
            for record in records
        }
        manifests = {path: _read_entries(path) for path in sorted((pool_dir / "splits").glob("*.json"))}
        matches = self._match_records(manifests)
        paths = sorted(manifests, key=lambda path: (-len(matches[path]), len(manifests[path])))
        self.is_new = not (paths and self._is_majority(matches[paths[0]], manifests[paths[0]]))
        self.path = pool_dir / "splits" / self._create_file_name() if self.is_new else paths[0]
        self._all_entries = manifests.get(self.path, [])
        self._stored_entries = msgspec.to_builtins(self._all_entries)
        self.entries = matches.get(self.path, {})
        self._add_missing_entries([matches[path] for path in paths if path != self.path])

    def get_sides(self, draw_name: str) -> dict[Record, Side]:
        return {record: side for record in self._records if (side := self.entries[record].sides.get(draw_name))}

    def set_sides(self, draw_name: str, sides: Mapping[Record, Side]) -> None:
        """Identical files share an entry. If their sides differ, `train` has the highest priority."""
        for record in sorted(sides, key=lambda record: ("unused", "val", "excluded", "train").index(sides[record])):
            self.entries[record].sides[draw_name] = sides[record]

    def save(self) -> None:
        """Write the file, with one line for each image, if anything has changed."""
        if (entries := msgspec.to_builtins(self._all_entries)) != self._stored_entries:
            lines = ",\n".join(json.dumps(entry, ensure_ascii=False) for entry in entries)
            text = f'{{"split_manifest": 1, "images": [\n{lines}\n]}}\n'
            write_atomically(self.path, text.encode(errors="backslashreplace"))

    def _match_records(self, manifests: Mapping[Path, list[Entry]]) -> dict[Path, dict[Record, Entry]]:
        """Match by hash, and then by thumbnail and name, which are trusted only within one data set."""
        matches = {path: self._match_hashes(entries) for path, entries in manifests.items()}
        records = [record for record in self._records if not any(record in match for match in matches.values())]
        for path, entries in manifests.items() if records else ():
            matched_ids = set(map(id, matches[path].values()))
            missing_entries = [entry for entry in entries if id(entry) not in matched_ids]
            extended = self._match_names(records, missing_entries)
            extended |= self._match_thumbnails(records, missing_entries) | matches[path]
            if self._is_majority(extended, entries):
                matches[path] = extended
        return matches

    def _match_hashes(self, entries: list[Entry]) -> dict[Record, Entry]:
        by_hash = {value: entry for entry in reversed(entries) for value in entry.hashes}
        by_hash |= {entry.hashes[0]: entry for entry in entries}
        return {
            record: entry
            for record, (content_hash, second_hash) in self._hashes.items()
            if (entry := by_hash.get(content_hash) or by_hash.get(second_hash))
        }

    def _match_names(self, records: list[Record], entries: list[Entry]) -> dict[Record, Entry]:
        """Match equal paths, ignoring the suffix. Also match their last components, if the thumbnails confirm it."""

        def match_last_components(count: int | None) -> dict[Record, Entry]:
            def get_key(file: str) -> tuple[str, ...]:
                return tuple(os.path.splitext(file)[0].split("/")[::-1][:count])  # noqa: PTH122 (it is faster)

            by_key = {get_key(entry.file): entry for entry in entries if entry.file}
            keys = {record: get_key(self._files[record]) for record in records}
            key_counts = Counter(keys.values())
            return {record: by_key[key] for record, key in keys.items() if key in by_key and key_counts[key] == 1}

        moved = match_last_components(1) | match_last_components(2)
        is_confirmed = moved and _are_correlated(self._get_thumbnails([*moved]), _stack_thumbnails([*moved.values()]))
        return (moved if is_confirmed else {}) | match_last_components(None)

    def _match_thumbnails(self, records: list[Record], entries: list[Entry]) -> dict[Record, Entry]:
        """Return the pairs of a record and an entry in which each is the only close match of the other."""
        thumbnails = np.concatenate([self._get_thumbnails(records), _stack_thumbnails(entries)])
        is_record = np.arange(len(thumbnails)) < len(records)
        pairs = [
            (first, second)
            for first, second in find_neighbors(thumbnails, is_record, ~is_record, _MAX_THUMBNAIL_DISTANCE)
            if _compute_distance(thumbnails[first], thumbnails[second]) <= _MAX_THUMBNAIL_DISTANCE
        ]
        counts = Counter(index for pair in pairs for index in pair)
        return {
            records[first]: entries[second - len(records)]
            for first, second in pairs
            if counts[first] == counts[second] == 1
        }

    def _add_missing_entries(self, other_matches: list[dict[Record, Entry]]) -> None:
        """Create the entries of new images, and update the paths and hashes of all."""
        records = [record for record in self._records if record not in self.entries]
        new_entries: dict[str, Entry] = {}
        for record, thumbnail in zip(records, self._get_thumbnails(records), strict=True):
            content_hash = self._hashes[record][0]
            entry = Entry("", {}, record.file.name, [content_hash], thumbnail.tobytes())
            entry = next((matches[record] for matches in other_matches if record in matches), entry)
            self.entries[record] = new_entries.setdefault(content_hash, entry)
        self._all_entries += new_entries.values()
        for record in reversed(self._records):
            entry = self.entries[record]
            entry.file = self._files[record] or entry.file
            for matches in other_matches:
                entry.sides = matches.get(record, entry).sides | entry.sides
            entry.hashes = list(dict.fromkeys([*entry.hashes, *self._hashes[record]]))

    def _is_majority(self, matches: Mapping[Record, Entry], entries: list[Entry]) -> bool:
        return 2 * len(matches) > min(len(self._records), len(entries))

    def _get_thumbnails(self, records: list[Record]) -> np.ndarray:
        factor = THUMBNAIL_SIZE // _THUMBNAIL_SIZE
        blocks = self._index.get_fingerprints(records)["thumbnail"].reshape(-1, *(_THUMBNAIL_SIZE, factor) * 2)
        return blocks.mean(axis=(2, 4)).round().astype(np.uint8)

    def _create_file_name(self) -> str:
        directory = os.path.commonpath([get_path(record).absolute().parent for record in self._records])
        name = re.sub(r"[^\w-]+", "_", Path(directory).name)[:40] if any(self._files.values()) else "dataset"
        return f"{name}-{compute_digest(sorted(self._hashes.values()))[:8]}.json"


def _stack_thumbnails(entries: list[Entry]) -> np.ndarray:
    values = np.frombuffer(b"".join(entry.thumbnail for entry in entries), np.uint8)
    return values.reshape(-1, _THUMBNAIL_SIZE, _THUMBNAIL_SIZE)


def _are_correlated(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether two stacks of thumbnails are correlated after subtracting their means (any common background)."""
    first, second = first - first.mean(axis=0), second - second.mean(axis=0)
    return bool(np.vdot(first, second) > _MIN_CORRELATION * np.linalg.norm(first) * np.linalg.norm(second))


def _compute_distance(first: np.ndarray, second: np.ndarray) -> float:
    """Return the root mean square difference of two thumbnails in their best relative orientation."""
    return float(np.sqrt(np.square(first.astype(float) - list_orientations(second)).mean(axis=(1, 2)).min()))


def _read_entries(path: Path) -> list[Entry]:
    try:
        return msgspec.convert(json.loads(path.read_bytes()), _Document).images
    except (OSError, ValueError) as error:
        raise PoolError(
            f"Cannot read the split manifest {path}: {error}. Correct or restore it. If you move it away, the split "
            "is drawn again, and images that have trained may validate."
        ) from error
