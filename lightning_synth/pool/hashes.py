"""Hashes of source images and local models, and image fingerprints, cached so that each file is read once."""

import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple

import numpy as np
from msgspec import Raw
from PIL import Image, ImageOps
from tqdm.auto import tqdm

from lightning_synth.data import Record
from lightning_synth.data.images import FULL_RANGES, MAX_PIXELS
from lightning_synth.data.parsing import LazySegmentations, decode_json
from lightning_synth.errors import DataError, PoolError
from lightning_synth.files import write_atomically
from lightning_synth.generation import DiskCache, compute_digest

VERSION_KEY = "hashes_version"
"""A key of `hashes.json`, unless a release without split manifests created the file."""

_CACHE_NAMESPACE = "hashes-1"  # Increment it when `_hash_annotated_image` changes.
_FILE_SPOT_CHECKS, _DECODED_SPOT_CHECKS = 8, 3
_MAX_SPOT_CHECK_BYTES = 100 * 2**20
_WEIGHT_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", ".onnx", ".engine", ".bin", ".npy", ".npz", ".h5", ".pb")

_FINGERPRINT_NAMESPACE = "near-duplicates-4"  # Increment it when a fingerprint, or a search in `splits`, changes.
THUMBNAIL_SIZE = 16

_FINGERPRINT_DTYPE = np.dtype(
    [("pixel_hash", "S32"), ("size", np.uint32, 2), ("thumbnail", np.uint8, (THUMBNAIL_SIZE, THUMBNAIL_SIZE))]
)
_DATASET_LOCK = Lock()  # The items of a user's Dataset may share one file handle.


class _FileStatus(NamedTuple):
    path: str
    size: int
    stamp: str
    """The end of the path, the size and the modification time, which survive moving or copying the dataset."""
    ctime: int
    """The inode's change time, which no program can reset."""


class Hashes:
    """Computes content hashes, and caches them in two places.

    `pool_dir/hashes.json` maps a file's name, size and modification time to its hash, so that other machines need not
    read the file. The host's cache also stores the inode's change time, which reveals an edit that kept those three.
    """

    def __init__(self, pool_dir: Path) -> None:
        self._file, self._cache = pool_dir / "hashes.json", DiskCache(_CACHE_NAMESPACE)
        self._unsaved_entries: dict[str, str] = {}
        self._record_hashes: dict[Record, str] = {}
        self._statuses: dict[Record, _FileStatus] = {}

    def hash_images(self, records: Sequence[Record]) -> list[str]:
        new_records = [record for record in records if record not in self._record_hashes]
        on_disk = [record for record in new_records if not record.pixels]
        self._record_hashes.update(zip(on_disk, self._hash_files(self._stat_records(on_disk)), strict=True))
        self._record_hashes.update(self._hash_dataset_images([record for record in new_records if record.pixels]))
        return [self._record_hashes[record] for record in records]

    def hash_annotated_images(self, records: Sequence[Record]) -> list[str]:
        """Return a hash of each image with its annotations, independent of the annotation file's format."""
        images = [
            image + serialize_value_range(record)
            for image, record in zip(self.hash_images(records), records, strict=True)
        ]
        # Parsing masks is slow, so the result is cached under a hash of the unparsed inputs.
        inputs_hasher = hashlib.sha256()
        for record, image in zip(records, images, strict=True):
            inputs_hasher.update(
                f"{image}{record.size}{record.caption!a}{len(record.boxes)}".encode() + _serialize_objects(record)
            )
            inputs_hasher.update(_serialize_unparsed_masks(record.segmentations))

        def compute_keys() -> dict[str, np.ndarray]:
            return {"keys": np.array(list(map(_hash_annotated_image, records, _show_progress(images))), "S")}

        return self._cache.get_or_compute(inputs_hasher.hexdigest(), compute_keys)["keys"].astype(str).tolist()

    def hash_model(self, name: str) -> str:
        """Return a content hash for a local directory or checkpoint file, and a Hub id unchanged."""
        path, keys = Path(name).absolute(), [f"model:{name}"]
        with suppress(ValueError):  # A machine that does not have the model knows only its relative path.
            keys.append(f"model:{os.path.relpath(name)}")
        if path.is_dir():
            names = sorted(file.relative_to(path).as_posix() for file in path.rglob("*") if file.is_file())
            names = [name for name in names if not any(part.startswith(".") for part in name.split("/"))]
            content = f"sha256:{compute_digest(names, self._hash_files([_stat_file(path / name) for name in names]))}"
        elif path.is_file():
            content = f"sha256:{self._hash_files([_stat_file(path)])[0]}"
        else:  # It may be a path that exists only on the machine that generated the pool.
            return next(filter(None, map(self._pool_entries.get, keys)), str(name))
        for key in keys:
            self._add_entry(key, content)
        return content

    def hash_referenced_path(self, text: str) -> str | None:
        """Return a hash of the file or model directory that `text` names, or None if it names neither."""
        if os.path.isfile(text) or os.path.isfile(f"{text}/model_index.json"):  # noqa: PTH113 (it accepts any text)
            return self.hash_model(text)
        # Other directories may hold a whole project, so only the model files directly in them count.
        with suppress(OSError, ValueError):
            names = sorted(os.listdir(text))  # noqa: PTH208
            if weights := [name for name in names if name.endswith(_WEIGHT_SUFFIXES)]:
                names = weights + ["config.json"] * ("config.json" in names)
                self._add_entry(f"path:{text}", compute_digest([self.hash_model(f"{text}/{name}") for name in names]))
            return self._pool_entries.get(f"path:{text}") if weights else None
        return self._pool_entries.get(f"path:{text}") or self._pool_entries.get(
            f"model:{text}"
        )  # Only another machine has it.

    def save(self) -> None:
        """Add the new hashes to `hashes.json`. The file is only a cache, so write errors are ignored."""
        if self._unsaved_entries:
            with suppress(PoolError):
                entries = (self._read_entries() or {VERSION_KEY: "2"}) | self._unsaved_entries
                write_atomically(self._file, json.dumps(entries, indent=0).encode())
                self._unsaved_entries = {}

    @cached_property
    def _pool_entries(self) -> dict[str, str]:
        return self._read_entries()

    @cached_property
    def _host_entries(self) -> dict[str, list]:
        """The `ctime`, `stamp` and hash of each path that this host has hashed."""
        return _parse_entries(self._cache.get(self._host_cache_key))

    @cached_property
    def _host_cache_key(self) -> str:
        return compute_digest(str(self._file.absolute()))

    def _read_entries(self) -> dict[str, str]:
        with suppress(OSError):
            return _parse_entries(self._file.read_bytes())
        return {}

    def _add_entry(self, key: str, content: str) -> None:
        if self._pool_entries.get(key) != content:
            self._unsaved_entries[key] = self._pool_entries[key] = content

    def _stat_records(self, records: Sequence[Record]) -> list[_FileStatus]:
        self._statuses.update((record, _stat_file(record.file)) for record in records if record not in self._statuses)
        return [self._statuses[record] for record in records]

    def _hash_dataset_images(self, records: Sequence[Record]) -> dict[Record, str]:
        """Hash the pixels of a Dataset's images. Each is decoded only once if its encoded origin is known.

        `record.pixels.get_origin()`, if it exists, returns a description of the decoding and the encoded file or bytes.
        """
        contents, origins, files = {}, defaultdict[str, dict[Record, str]](dict), {}
        for record in _show_progress(records):
            decoding, origin = getattr(record.pixels, "get_origin", lambda: ("", None))()
            if origin is None:
                contents[record] = _hash_pixels(record)
            elif isinstance(origin, Path):
                files[record] = decoding, _stat_file(origin)
            else:
                origins[decoding][record] = compute_digest(origin)
        for record, origin in zip(files, self._hash_files([status for _, status in files.values()]), strict=True):
            origins[files[record][0]][record] = origin
        for decoding, group in origins.items():
            contents |= self._hash_decoded_images(group, f"{self._host_cache_key}/decoded/{compute_digest(decoding)}")
        return contents

    def _hash_decoded_images(self, origins: dict[Record, str], key: str) -> dict[Record, str]:
        known = _parse_entries(self._cache.get(key))
        # The description omits edits to a custom transform, so a few images are decoded again to detect them.
        cached = [record for record, origin in origins.items() if origin in known]
        spot_checks = cached[:: 1 + len(cached) // _DECODED_SPOT_CHECKS]
        if any(_hash_pixels(record) != known[origins[record]] for record in spot_checks):
            known = {}
        if unknown := {origin: record for record, origin in origins.items() if origin not in known}:
            known.update(zip(unknown, map(_hash_pixels, _show_progress(list(unknown.values()))), strict=True))
            self._cache.store(key, json.dumps(known).encode())
        return {record: known[origin] for record, origin in origins.items()}

    def _hash_files(self, files: Sequence[_FileStatus]) -> list[str]:
        if not files:
            return []
        host_entries = self._host_entries
        if unverified := [file for file in files if host_entries.get(file.path, [])[:2] != [file.ctime, file.stamp]]:
            listed = [file for file in unverified if file.path not in host_entries and file.stamp in self._pool_entries]
            # Another dataset can have the same names, sizes and times, as when an archive has reset the times.
            spot_checks = listed[:: 1 + len(listed) // _FILE_SPOT_CHECKS]
            spot_checks = [file for file in spot_checks if file.size < _MAX_SPOT_CHECK_BYTES]
            is_same_dataset = all(_hash_file(file.path) == self._pool_entries[file.stamp] for file in spot_checks)
            trusted = set(listed) if is_same_dataset else set()
            unknown = [file.path for file in unverified if file not in trusted]
            with ThreadPoolExecutor(8) as threads:
                hashed = dict(zip(_show_progress(unknown), threads.map(_hash_file, unknown), strict=True))
            for file in unverified:
                host_entries[file.path] = [
                    file.ctime,
                    file.stamp,
                    hashed.get(file.path) or self._pool_entries[file.stamp],
                ]
            self._cache.store(self._host_cache_key, json.dumps(host_entries).encode())
        contents = [host_entries[file.path][2] for file in files]
        for file, content in zip(files, contents, strict=True):
            self._add_entry(file.stamp, content)
        return contents


class ImageIndex:
    """Computes the fingerprint of each image once."""

    def __init__(self, hashes: Hashes) -> None:
        self.hashes = hashes
        self._fingerprints = np.zeros(0, _FINGERPRINT_DTYPE)
        self._rows: dict[str, int] = {}

    def get_cache_keys(self, records: Sequence[Record]) -> list[str]:
        """Return the content hashes, combined with `value_range`, which changes how a high-depth image decodes."""
        return [
            compute_digest(content_hash, repr(record.value_range)) if record.value_range else content_hash
            for record, content_hash in zip(records, self.hashes.hash_images(records), strict=True)
        ]

    def get_fingerprints(self, records: Sequence[Record]) -> np.ndarray:
        """Return a structured array of `pixel_hash`, `size` and a gray `thumbnail`. All are zero for a corrupt file.

        Raises:
            DataError: If the operating system or a Dataset fails to supply an image.
        """
        keys = self.get_cache_keys(records)
        if missing := {key: record for key, record in zip(keys, records, strict=True) if key not in self._rows}:
            fingerprints = map_with_cache("Fingerprinting images", missing, _compute_fingerprint, _FINGERPRINT_DTYPE)
            self._rows |= {key: row for row, key in enumerate(missing, len(self._fingerprints))}
            self._fingerprints = np.concatenate([self._fingerprints, fingerprints])
        return self._fingerprints[[self._rows[key] for key in keys]]

    def get_hash_pairs(self, records: Sequence[Record]) -> list[tuple[str, str]]:
        """Return each image's content hash, and the content hash that it has when it is loaded the other way.

        The content hash of a file covers its bytes, and that of a Dataset item covers its pixels. So the second hash
        covers a file's pixels, or the bytes of the file that an item is decoded from.
        """
        files = [record for record in records if not record.pixels]
        item_files = {record: Record(path) for record in records if record.pixels and (path := get_source_file(record))}
        second_hashes = dict(zip(files, self.get_fingerprints(files)["pixel_hash"].astype(str).tolist(), strict=True))
        second_hashes.update(zip(item_files, self.hashes.hash_images(list(item_files.values())), strict=True))
        return [
            (content_hash, second_hashes.get(record) or content_hash)
            for record, content_hash in zip(records, self.hashes.hash_images(records), strict=True)
        ]

    def get_or_compute(
        self, records: Sequence[Record], settings: object, compute: Callable[[], dict[str, np.ndarray]]
    ) -> dict[str, np.ndarray]:
        """Cache the result of a search over `records`, unless one of them could not be read."""
        is_readable = self.get_fingerprints(records)["pixel_hash"] != b""
        names = ascii([(str(record.file), record.label, len(record.labels)) for record in records])
        objects = b"".join([record.boxes.tobytes() + record.labels.tobytes() for record in records])
        key = compute_digest(settings, "".join(self.get_cache_keys(records)).encode(), names.encode(), objects)
        return DiskCache(_FINGERPRINT_NAMESPACE if is_readable.all() else None).get_or_compute(key, compute)


def get_source_file(record: Record) -> Path | None:
    """Return the file that the image is decoded from, or None if it is unknown."""
    if not record.pixels:
        return record.file
    _, origin = getattr(record.pixels, "get_origin", lambda: ("", None))()
    return origin if isinstance(origin, Path) else None


def get_path(record: Record) -> Path:
    """Return the image's file, or the name of a Dataset item without one."""
    return get_source_file(record) or record.file


def read_pixels(record: Record, min_size: int | None = None) -> np.ndarray:
    """Decode an image to (H, W, 3) uint8.

    Args:
        record: The image.
        min_size: Decode a JPEG upright, at the smallest scale with this width and height. With None it is decoded
            as stored, so that no metadata affects the result.
    """
    if record.pixels:
        with _DATASET_LOCK:
            return np.asarray(record.load())
    with suppress(Exception), Image.open(record.file, formats=["JPEG"]) as file:  # `load` below reports any error.
        if file.width * file.height <= MAX_PIXELS:
            if min_size:
                file.draft("RGB", (min_size, min_size))
                ImageOps.exif_transpose(file, in_place=True)
            return np.asarray(file if file.mode == "RGB" else file.convert("RGB"))
    return np.asarray(replace(record, size=None).load())


def map_with_cache[Item](
    task: str, items: Mapping[str, Item], compute: Callable[[Item], object], dtype: np.dtype
) -> np.ndarray:
    """Apply `compute` on threads to the items whose key is not in the host cache. None gives zero and is not cached."""
    cache, row_dtype = DiskCache(f"{_FINGERPRINT_NAMESPACE}/{task}"), np.dtype([("key", "S32"), ("value", dtype)])
    # Rows are sharded by the key's first digit, because one cache read takes longer than decoding a small image.
    shards = {name: cache.get(name) for name in {key[0] for key in items}}
    cached_rows = np.frombuffer(b"".join(shards.values()), row_dtype)
    indices = {key: index for index, key in enumerate(cached_rows["key"].astype(str).tolist())}
    missing_keys = [key for key in items if key not in indices]
    new_rows, new_indices_by_shard = np.zeros(len(missing_keys), row_dtype), defaultdict(list)
    executor = ThreadPoolExecutor(8)
    try:
        results = executor.map(compute, [items[key] for key in missing_keys])
        for index, result in enumerate(tqdm(results, task, len(missing_keys), leave=False, unit="image", delay=2)):
            key = missing_keys[index]
            indices[key] = len(cached_rows) + index
            if result is not None:
                new_rows[index] = key, result
                new_indices_by_shard[key[0]].append(index)
    finally:  # An interrupted run keeps its results.
        executor.shutdown(cancel_futures=True)
        for name, new_indices in new_indices_by_shard.items():
            cache.store(name, shards[name] + new_rows[new_indices].tobytes())
    return np.concatenate([cached_rows, new_rows])["value"][[indices[key] for key in items]]


def _compute_fingerprint(record: Record) -> tuple[str, tuple[int, int], np.ndarray] | None:
    try:
        pixels = read_pixels(record)
    except DataError as error:
        # A corrupt file is reported when it is used. After any other failure, going on could miss a duplicate.
        if record.pixels or isinstance(error.__cause__, MemoryError) or getattr(error.__cause__, "errno", None):
            raise
        return None
    image = Image.fromarray(pixels).convert("L")
    thumbnail = image.resize((THUMBNAIL_SIZE, THUMBNAIL_SIZE), Image.Resampling.BILINEAR, reducing_gap=8)
    return compute_digest(image.size, pixels.tobytes()), image.size, np.asarray(thumbnail)


def _stat_file(path: Path) -> _FileStatus:
    file = str(path)  # Each method of a Path is as slow as the system call.
    try:
        status = os.stat(file)  # noqa: PTH116
    except OSError as error:
        raise _build_read_error(error) from error
    tail = "/".join(file.rsplit(os.sep, 3)[-3:])
    return _FileStatus(file, status.st_size, f"{tail}:{status.st_size}:{status.st_mtime_ns}", status.st_ctime_ns)


def _hash_file(path: str) -> str:
    try:
        with Path(path).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:32]
    except OSError as error:
        raise _build_read_error(error) from error


def _hash_pixels(record: Record) -> str:
    image = record.load()
    return compute_digest(image.size, image.tobytes())


def _build_read_error(error: OSError) -> DataError:
    return DataError(f"Cannot read {error.filename}: {error.strerror}. Restore it and run again.")


def _parse_entries(text: bytes) -> dict[str, Any]:
    try:
        return dict(decode_json(text))
    except (ValueError, TypeError):  # It is only a cache.
        return {}


def serialize_value_range(record: Record) -> str:
    """Return the value range that a high-bit-depth image is scaled to 8 bits from, as text for a key."""
    return "" if record.value_range in (None, *FULL_RANGES) else str(record.value_range)


def _hash_annotated_image(record: Record, image: str) -> str:
    masks = list(record.segmentations)
    return compute_digest(
        [image, record.size, record.caption],
        _serialize_objects(record),
        *map(_serialize_segmentation, masks if any(masks) else ()),
    )


def _serialize_objects(record: Record) -> bytes:
    return record.boxes.tobytes() + record.labels.tobytes() + record.crowd.tobytes()


def _serialize_segmentation(segmentation: Any) -> object:
    if isinstance(segmentation, list):  # As float32 bytes, 12 equals 12.0, and hashing is faster than with JSON.
        with suppress(ValueError, TypeError, OverflowError), np.errstate(over="ignore"):
            return b"|".join(np.asarray(polygon, np.float32).tobytes() for polygon in segmentation)
    return segmentation


def _serialize_unparsed_masks(masks: Sequence[Any]) -> bytes:
    entries = masks.entries if isinstance(masks, LazySegmentations) else masks
    return b"|".join([entry if isinstance(entry, Raw) else ascii(entry).encode() for entry in entries])


def _show_progress(items: Sequence) -> tqdm:
    return tqdm(items, desc="Hashing files", unit="file", delay=2, leave=False)
