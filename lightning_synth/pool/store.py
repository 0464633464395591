"""Maps a recipe to its pool, and reads and writes the pool's files: `recipe.json`, samples and rejection markers."""

import io
import json
import os
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from types import BuiltinMethodType, MethodType
from typing import Any, NamedTuple, TypedDict

import cv2
import numpy as np
from PIL import Image

from lightning_synth.data import Record
from lightning_synth.data.parsing import decode_json
from lightning_synth.data.record import pause_garbage_collection
from lightning_synth.errors import PoolError, SettingError
from lightning_synth.files import write_atomically
from lightning_synth.generation import DistributedContext, Sample, Source, compute_digest
from lightning_synth.generation.hashing import KeyPath, serialize_recipe
from lightning_synth.generation.protocol import Annotations, apply_annotations
from lightning_synth.pool.adoption import read_recipes, resolve_recipe
from lightning_synth.pool.fingerprint import Fingerprint
from lightning_synth.pool.hashes import Hashes
from lightning_synth.rejections import MARKER_DIRECTORY, SAMPLE_NAME

FORMAT = 2
"""Format 2 adds samples with `annotations`. A pool stays at format 1 until it contains such a sample."""

_MAX_PNG_PIXELS = 256 * 256  # Larger images are JPEGs, which are a quarter of the size and decode much faster.

# Maps an object's id and its hash after generation to its hash before. It outlives a run, as the objects do.
_original_hashes: dict[tuple[int, str], str] = {}


class Variant(NamedTuple):
    source: Source
    variant_index: int


class GeneratedSample(NamedTuple):
    """A sample in memory."""

    sample: Sample
    annotations: Annotations | None = None
    """Its validated labels, or None if it uses its source's."""

    def to_record(self, source: Record) -> Record:
        """Return a record with the sample's pixels and training labels."""
        return replace(apply_annotations(source, self.annotations), pixels=partial(self.sample.image.convert, "RGB"))


class StoredSample(NamedTuple):
    """A sample in the pool."""

    image: str | None
    """The image's path, or None if every generation attempt failed."""
    crc32: int = 0
    annotations: Annotations | None = None

    def to_record(self, source: Record) -> Record:
        """Return a record with the sample's file and training labels."""
        return replace(
            apply_annotations(source, self.annotations), file=Path(str(self.image)), pixels=None, value_range=None
        )

    def read(self) -> bytes | None:
        """Return the image file's bytes, or None if the file is missing or fails its checksum."""
        try:
            data, _ = _read_file(str(self.image))
        except OSError:
            return None
        return data if zlib.crc32(data) == self.crc32 else None

    def mark_for_verification(self) -> None:
        """Update the image's modification time, so that the next `Pool.find` verifies its checksum."""
        with suppress(OSError):
            os.utime(str(self.image))


class _RecordChecks(TypedDict, total=False):
    """The fields of a sample's record that `Pool.find` validates."""

    failed: str
    lossless: bool
    bytes: int
    crc32: int
    annotations: Any
    annotations_hash: str


class Pool:
    """The directory of one recipe. Constructing it reads and writes nothing."""

    def __init__(self, pool_dir: Path, name: str, recipe: dict[str, Any]) -> None:
        self.recipe = recipe
        self.key = compute_digest(recipe)[:16]
        self.directory = pool_dir / f"{re.sub(r'[^a-z0-9]', '', name.lower())}-{self.key}"
        self.editable_files_hash = ""
        """The result of `Generator.hash_editable_files`, which is part of each sample's name."""

    def read_revisions(self) -> dict[str, str]:
        return self._read_header()[1]

    def write_recipe(self, revisions: dict[str, str], version: int = 1) -> None:
        """Write `recipe.json`, adding the `revisions` that are not yet locked and raising its format to `version`."""
        stored_version, locked = self._read_header()
        if stored_version < version or revisions.keys() - locked.keys():
            header = {"format": max(version, stored_version), **self.recipe, "revisions": revisions | locked}
            write_atomically(self.directory / "recipe.json", json.dumps(header, indent=2, ensure_ascii=False).encode())

    def find_nearest_pool(self) -> tuple[str, list[str]] | None:
        """Return the name of this generator's most similar pool, and the settings in which it differs."""
        settings, candidates = _flatten_recipe(self.recipe), []
        for directory, recipe in read_recipes(
            self.directory.parent, self.directory.name.replace(self.key, "*")
        ).items():
            stored = _flatten_recipe(recipe)
            candidates.append((directory.name, [name for name in settings if stored.get(name) != settings[name]]))
        return min(candidates, key=lambda candidate: len(candidate[1]), default=None)

    def find(self, variant: Variant) -> StoredSample | None:
        """Return the sample, or None if it is missing or corrupt."""
        stem = self.get_sample_stem(variant)
        try:
            text, record_time = _read_file(f"{stem}.json")
            record = decode_json(text, _RecordChecks)
            if record.get("failed"):
                return StoredSample(None)
            image = stem + _get_suffix(record["lossless"])
            status, stored = os.stat(image), StoredSample(image, record["crc32"], record.get("annotations"))  # noqa: PTH116
            if record.get("annotations_hash") != (stored.annotations and compute_digest(stored.annotations)):
                return None
            # The record is written last, so only an image that is newer than it needs to be read.
            if status.st_size == record["bytes"] and (status.st_mtime_ns <= record_time or stored.read()):
                return stored
        except (OSError, ValueError, KeyError, AttributeError, RecursionError):
            pass
        return None

    def write(self, variant: Variant, generated: GeneratedSample) -> int:
        """Store a sample or its failure, and return the size of its image in bytes."""
        path, (sample, annotations) = Path(f"{self.get_sample_stem(variant)}.json"), generated
        record: dict[str, Any] = {"source": variant.source.record.file.name, "variant": variant.variant_index}
        if failure_reason := sample.failure_reason:
            record["failed"] = failure_reason
        else:
            lossless = sample.image.width * sample.image.height <= _MAX_PNG_PIXELS
            image = sample.image if sample.image.mode == "RGB" else sample.image.convert("RGB")  # `convert` copies.
            data = _encode_png(image) if lossless else _encode_jpeg(image)
            write_atomically(path.with_suffix(_get_suffix(lossless)), data)
            record |= {"lossless": lossless, "bytes": len(data), "crc32": zlib.crc32(data), "notes": sample.notes}
            if annotations:
                self.write_recipe({}, FORMAT)  # An older release would use the source's labels.
                record |= {"annotations": annotations, "annotations_hash": compute_digest(annotations)}
        write_atomically(path, json.dumps(record).encode())
        return record.get("bytes", 0)

    def read_sample_metadata(self, variant: Variant) -> dict[str, Any]:
        """Return the JSON record of a sample that `find` has returned."""
        return decode_json(_read_file(f"{self.get_sample_stem(variant)}.json")[0])

    def list_manual_rejections(self) -> list[str]:
        """Return the sorted names of the manually rejected samples."""
        directory = self.directory / MARKER_DIRECTORY
        try:
            return sorted(filter(SAMPLE_NAME.fullmatch, os.listdir(directory)))  # noqa: PTH208
        except FileNotFoundError:
            return []
        except OSError as error:
            raise PoolError(f"Cannot list {directory}: {error.strerror}. Check its permissions.") from error

    def is_manually_rejected(self, variant: Variant) -> bool:
        return (self.directory / MARKER_DIRECTORY / self.get_sample_name(variant)).exists()

    def get_source_key(self, source: Source) -> str:
        return compute_digest(source.key, self.editable_files_hash) if self.editable_files_hash else source.key

    def get_sample_name(self, variant: Variant) -> str:
        """Return the name of a sample's two files, without a suffix."""
        return f"{self.get_source_key(variant.source)}-{variant.variant_index}"

    def get_sample_stem(self, variant: Variant) -> str:
        """Return their path without a suffix. It is a string, because a `Path` costs as much as reading a record."""
        name = self.get_sample_name(variant)
        return f"{self.directory}/samples/{name[:2]}/{name}"

    def _read_header(self) -> tuple[int, dict[str, str]]:
        """Return the format, or 0 if the pool does not exist, and the locked revisions."""
        path = self.directory / "recipe.json"
        if not path.exists():
            return 0, {}
        try:
            header = json.loads(path.read_bytes())
            version, revisions = header["format"], dict(header["revisions"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise PoolError(f"{path} is corrupt ({error}). Delete that file: the samples are kept.") from error
        if version not in range(1, FORMAT + 1):
            raise PoolError(
                f"{path} has format {version}, and this release reads 1 to {FORMAT}. Upgrade lightning-synth."
            )
        return version, revisions


class PoolIndex:
    """The samples that this process has found in `pool`, so that each is read from disk once."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.samples: dict[Variant, StoredSample] = {}
        self.image_count = 0
        """The number of `samples` that did not fail."""

    def find_sample(self, variant: Variant) -> StoredSample | None:
        """Return the stored sample, or None if it is missing or corrupt."""
        if not (sample := self.samples.get(variant)) and (sample := self.pool.find(variant)):
            self.samples[variant] = sample
            self.image_count += sample.image is not None
        return sample

    @pause_garbage_collection()
    def find_missing_indices(self, variants: Sequence[Variant]) -> list[int]:
        return [index for index, variant in enumerate(variants) if not self.find_sample(variant)]

    def find_missing_on_all_ranks(self, variants: Sequence[Variant], context: DistributedContext) -> list[Variant]:
        """Return the missing `variants`, and add the others to every rank's index. All ranks call this together.

        Rank 0 decides, because the ranks look at different times and must agree.
        """
        missing_indices = set(context.run_on_rank_zero(lambda: self.find_missing_indices(variants)))
        if context.size > 1:
            self.require_visible([variant for i, variant in enumerate(variants) if i not in missing_indices], context)
        return [variants[i] for i in sorted(missing_indices)]

    def require_visible(self, variants: Sequence[Variant], context: DistributedContext) -> None:
        """Raise `PoolError` unless every rank finds all `variants`. All ranks call this together."""
        for rank, missing_count in enumerate(context.gather(len(self.find_missing_indices(variants)))):
            if missing_count:
                raise PoolError(
                    f"Rank {rank} cannot see {missing_count:,} samples in {self.pool.directory}. "
                    "Put `pool_dir` on storage that all nodes share."
                )


@dataclass
class PoolDirectory:
    """The `pool_dir` of a run."""

    path: Path
    hashes: Hashes
    class_names: Sequence[str]
    writable: bool
    _objects: dict[KeyPath, Any] = field(default_factory=dict, init=False, repr=False)
    """The functions and objects without a `recipe()` in the recipes so far."""
    _preserved: dict[int, tuple[Any, Fingerprint]] | None = field(default=None, init=False, repr=False)
    """Inside `preserve_keys`, each of those objects and its initial fingerprint, by id."""

    def find_pool(self, name: str, recipe: Mapping[str, Any]) -> Pool:
        """Return the pool of `recipe`, whether or not it exists yet.

        Raises:
            SettingError: If a callable in `recipe` cannot be identified.
            PoolError: If an earlier release may have written this pool under another key.
        """
        objects = {}

        def describe_object(value: Any, key_path: KeyPath) -> dict[str, str]:
            self._objects[name, *key_path] = objects[key_path] = value
            return {"fingerprint": self._hash_object(value, key_path)}

        pool = Pool(self.path, name, serialize_recipe(recipe, self.hashes.hash_model, describe_object))
        if pool.directory.is_dir():
            return pool
        return Pool(self.path, name, resolve_recipe(pool.directory, pool.recipe, objects, self.hashes, self.writable))

    @contextmanager
    def preserve_keys(self) -> Iterator[None]:
        """Keep what callables change in themselves inside this block, such as a call counter, out of their keys.

        Wrap only the library's own calls: a user's edit inside the block would be ignored too.
        """
        if self._preserved is not None:
            yield
            return
        self._preserved = {}
        try:
            for key_path, value in self._objects.items():
                with suppress(SettingError):  # It has changed outside this block, as in online mode.
                    self._hash_object(value, key_path)
            yield
        finally:
            preserved, self._preserved = self._preserved, None
            for value, before in preserved.values():
                after = Fingerprint(value, self.hashes)
                if before.file_hashes.items() <= after.file_hashes.items():  # Anyone may have edited a file.
                    _original_hashes[_get_owner_id(value), after.hash] = before.hash

    def _hash_object(self, value: Any, key_path: KeyPath) -> str:
        if self._preserved and id(value) in self._preserved:
            return self._preserved[id(value)][1].hash
        fingerprint = Fingerprint(value, self.hashes)
        original_hash = _original_hashes.get((_get_owner_id(value), fingerprint.hash))
        if fingerprint.errors and not original_hash:
            parameter = next(step for step in reversed(key_path) if isinstance(step, str))
            raise SettingError(
                f"Cannot compute a pool key for `{parameter}` ({fingerprint.errors[0]}). Give it a `recipe()` method "
                "that returns a dict of everything that determines its output."
            )
        fingerprint.hash = original_hash or fingerprint.hash
        if self._preserved is not None:
            self._preserved[id(value)] = value, fingerprint
        return fingerprint.hash


def _get_owner_id(value: Any) -> int:
    """Each access to a method creates a new object, so a method has the id of its instance."""
    return id(value.__self__ if isinstance(value, MethodType | BuiltinMethodType) else value)


def _encode_png(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return buffer.getvalue()


def _encode_jpeg(image: Image.Image) -> bytes:
    """Encode with OpenCV, because Pillow's encoder holds the GIL and so delays the thread that feeds the GPU."""
    pixels = np.frombuffer(image.tobytes("raw", "BGR"), np.uint8).reshape(image.height, image.width, 3)
    options = [cv2.IMWRITE_JPEG_QUALITY, 95, cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444]
    is_encoded, data = cv2.imencode(".jpg", pixels, options)
    if not is_encoded:
        raise PoolError(f"Cannot store an image of size {image.size}: a JPEG has at most 65,500 pixels on each side.")
    return data.tobytes()


def _get_suffix(lossless: bool) -> str:
    return ".png" if lossless else ".jpg"


def _read_file(file: str) -> tuple[bytes, int]:
    """Return a file's content and modification time, with half the system calls that `open` makes."""
    descriptor = os.open(file, os.O_RDONLY | getattr(os, "O_BINARY", 0))
    try:
        status = os.fstat(descriptor)
        return os.read(descriptor, status.st_size), status.st_mtime_ns
    finally:
        os.close(descriptor)


def _flatten_recipe(recipe: dict[str, Any]) -> dict[str, Any]:
    return {**recipe, **recipe.get("generator", {}), "generator": None}
