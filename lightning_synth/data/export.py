"""Export of a data set for other trainers, with each image's origin."""

import logging
import re
import shutil
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from PIL import Image, JpegImagePlugin
from tqdm.auto import tqdm

from lightning_synth.data.formats import coco_writer, voc_writer, yolo_writer
from lightning_synth.data.images import get_portable_suffix, to_rgb
from lightning_synth.data.record import Catalog, Record
from lightning_synth.data.scan import IGNORED_NAMES, ORIGINS_FILE, fold_name
from lightning_synth.data.synthetic_markers import SYNTHETIC_NAME_MARKER, mark_synthetic, write_origins
from lightning_synth.errors import DataError, resolve_path

log = logging.getLogger(__name__)

# A writer module has `IMAGE_DIRECTORY`, `find_unsupported_labels` and `write_annotations`. The `folders` format has no
# annotation files, so it needs no writer.
_WRITERS = {"coco": coco_writer, "voc": voc_writer, "yolo": yolo_writer, "folders": None}
_EXCLUDED_DIRECTORY = "excluded"
_MAX_NAME_BYTES = 200
_STAGING_DIRECTORY = ".partial"
_MOVE_JOURNAL = "moving"  # in the staging directory: the entries that are being moved out of it
_UNSAFE_NAME_PATTERN = re.compile(r'[<>:"/\\|?*]|^[. ]|[. ]$|^(?=(con|prn|aux|nul|com\d|lpt\d)(\.|$))', re.IGNORECASE)


def write_dataset(
    catalog: Catalog,
    out: str | Path,
    format: str,
    origins: Mapping[Record, Record] | None = None,
    *,
    boxes_only: bool = False,
    excluded: Sequence[Record] = (),
) -> None:
    """Write a catalog's images and labels in a standard format. A failed export leaves no files.

    Args:
        catalog: The data set to write.
        out: A new or empty directory.
        format: `coco`, `yolo`, `voc` or `folders`.
        origins: Maps each synthetic record to its real source.
        boxes_only: Omit masks, oriented boxes, keypoints and attributes.
        excluded: Images that must be in no split. They are written as a separate data set in `out/excluded`.

    Raises:
        DataError: If `validate_export` fails, an image cannot be read, or `out` cannot be written.
        SettingError: If `out` is a URL.
    """
    validate_export(catalog, out, format, boxes_only=boxes_only, excluded=excluded)
    out = resolve_path("out", out)
    with _stage_directory(out) as directory:
        _write_files(catalog, directory, format, origins or {}, boxes_only)
        if excluded:  # as a nested export, which readers of `out` skip
            excluded_catalog = replace(catalog, splits={"train": list(excluded)})
            _write_files(excluded_catalog, directory / _EXCLUDED_DIRECTORY, format, {}, boxes_only)
    if excluded:
        warnings.warn(
            f"{len(excluded):,} images, such as {excluded[0].file}, are left out of every split because they are "
            "duplicates, neighboring video frames or group members of other images. They were written with their "
            f"labels to {out / _EXCLUDED_DIRECTORY}.",
            stacklevel=2,
        )
    _warn_about_omissions(catalog, format)


def validate_export(
    catalog: Catalog, out: str | Path, format: str, *, boxes_only: bool = False, excluded: Sequence[Record] = ()
) -> None:
    """Check the arguments of `write_dataset`, and write nothing.

    Raises:
        DataError: If `format` does not match the task or cannot store all labels, or `out` is not empty.
        SettingError: If `out` is a URL.
    """
    task_formats = ["folders"] if catalog.task == "classification" else ["coco", "yolo", "voc"]
    if format not in task_formats:
        raise DataError(
            f"format={format!r} is not valid for a {catalog.task} data set. Use one of: {', '.join(task_formats)}."
        )
    out = resolve_path("out", out)
    if out.exists() and (not out.is_dir() or set(out.iterdir()) - _find_incomplete_entries(out)):
        raise DataError(
            f"out={str(out)!r} exists and is not an empty directory. Choose another; nothing is overwritten."
        )
    if (writer := _WRITERS[format]) and not boxes_only:
        records = [_prepare_labels(record) for record in chain(*catalog.splits.values(), excluded)]
        for description, record in writer.find_unsupported_labels(records):
            raise DataError(
                f"format={format!r} cannot store {description}, which {record.file} has. Use format='coco' to keep "
                "them, or set `boxes_only` to write only the boxes."
            )


def _warn_about_omissions(catalog: Catalog, format: str) -> None:
    """Report the captions and the empty classes that `format` has no file or directory for."""
    records = list(chain(*catalog.splits.values()))
    if format != "coco" and (caption_count := sum(bool(record.caption) for record in records)):
        log.warning(
            "format=%r cannot store captions, so %d were omitted. format='coco' keeps them.", format, caption_count
        )
    # VOC's classes are the names on its objects, and each split of `folders` has only the classes of its images.
    groups = {"voc": {"export": records}, "folders": {f"{name} split": split for name, split in catalog.splits.items()}}
    for group_name, group in groups.get(format, {}).items():
        labels = {label for record in group for label in [record.label, *record.labels.tolist()]}
        if names := [name for label, name in enumerate(catalog.class_names) if label not in labels]:
            log.warning(
                "The %s has no example of the classes %s, and format=%r cannot store an empty class. A trainer that "
                "numbers the classes that it finds will number them differently.",
                group_name,
                names,
                format,
            )


def _write_files(
    catalog: Catalog, directory: Path, format: str, origins: Mapping[Record, Record], boxes_only: bool
) -> None:
    writer, stems = _WRITERS[format], _UniqueNames()
    class_directories = [] if writer else _name_class_directories(catalog.class_names)
    splits: dict[str, list[Record]] = {}
    source_names: dict[Record, str] = {}
    for split, records in catalog.splits.items():
        for record in tqdm(records, f"Writing {split}", unit="image", delay=2, leave=False):
            image_directory = directory / (writer.IMAGE_DIRECTORY.format(split=split) if writer else split)
            if record.label is not None:
                image_directory /= class_directories[record.label]
            source = origins.get(record)
            is_synthetic, stem = bool(source) or record.is_synthetic, (source or record).file.stem
            if source or (is_synthetic and SYNTHETIC_NAME_MARKER not in stem):
                stem = _truncate_to_bytes(stem, _MAX_NAME_BYTES - len(SYNTHETIC_NAME_MARKER)) + SYNTHETIC_NAME_MARKER
            stem = stems.reserve_name(stem, allow_spaces=False)
            file = _save_image(record, image_directory, stem, jpeg_only=format == "voc")
            saved_record = replace(_prepare_labels(record, boxes_only), file=file, pixels=None)
            splits.setdefault(split, []).append(saved_record)
            if is_synthetic:
                mark_synthetic(file)
                source_names[saved_record] = source.file.name if source else ""
    if writer:
        class_extras = {} if boxes_only else catalog.class_extras
        writer.write_annotations(replace(catalog, splits=splits, class_extras=class_extras), directory, source_names)
    write_origins(splits, directory, source_names)


def _prepare_labels(record: Record, boxes_only: bool = False) -> Record:
    """Return `record` with the labels to write. A polygon in `record.extras` becomes its object's segmentation."""
    if boxes_only:
        return replace(record, segmentations=(), extras=())
    if not any("segmentation" in (fields or {}) for fields in record.extras):
        return record
    extras = [dict(fields or {}) for fields in record.extras]
    masks = [fields.pop("segmentation", mask) for fields, mask in zip_longest(extras, record.segmentations)]
    return replace(record, segmentations=masks, extras=extras)


def _truncate_to_bytes(text: str, max_bytes: int) -> str:
    return text.encode(errors="replace")[:max_bytes].decode(errors="ignore")


class _UniqueNames:
    """Allocates file names that are distinct and valid on Linux, macOS and Windows."""

    def __init__(self) -> None:
        self._use_counts: dict[str, int] = dict.fromkeys(IGNORED_NAMES, 1)

    def reserve_name(self, requested_name: str, allow_spaces: bool = True) -> str:
        text = "".join(char if char.isprintable() and (allow_spaces or char != " ") else "_" for char in requested_name)
        name = base_name = _UNSAFE_NAME_PATTERN.sub("_", _truncate_to_bytes(text, _MAX_NAME_BYTES)) or "_"
        while fold_name(name) in self._use_counts:
            self._use_counts[fold_name(base_name)] += 1
            name = f"{base_name}_{self._use_counts[fold_name(base_name)]}"
        self._use_counts[fold_name(name)] = 1
        return name


def _name_class_directories(class_names: list[str]) -> list[str]:
    directory_names = list(map(_UniqueNames().reserve_name, class_names))
    for class_name, directory_name in zip(class_names, directory_names, strict=True):
        if directory_name != class_name:
            log.warning("The class %r is not a valid directory name, and is written as %r.", class_name, directory_name)
    return directory_names


def _save_image(record: Record, directory: Path, stem: str, jpeg_only: bool) -> Path:
    """Copy a plain RGB file. Encode any other image as RGB with no EXIF orientation, which all readers load alike."""
    directory.mkdir(parents=True, exist_ok=True)
    suffix = None if record.pixels else get_portable_suffix(record.file, record.size)
    if suffix == ".jpg" or (suffix and not jpeg_only):
        record.load((1, 1))  # raises for a truncated file
        return shutil.copyfile(record.file, directory / f"{stem}{suffix}")
    image = to_rgb(record.load())
    if record.size not in (None, image.size):
        raise DataError(f"{record.file} has size {image.size}, but its labels are for {record.size}. Correct its size.")
    # A pasted copy is compressed as its source is. A real image is encoded again with as little loss as possible.
    source_options = _read_jpeg_options(record.file) if record.is_synthetic or not record.pixels else None
    file = directory / f"{stem}{'.jpg' if jpeg_only or source_options else '.png'}"
    image.save(file, **(source_options if source_options and record.pixels else {"quality": 95, "subsampling": 0}))
    return file


def _read_jpeg_options(file: Path) -> dict[str, Any] | None:
    """Return the Pillow `save` options that reproduce a JPEG file's quality, or None if `file` is not a JPEG."""
    with suppress(OSError), Image.open(file, formats=["JPEG"]) as image:
        assert isinstance(image, JpegImagePlugin.JpegImageFile)
        return {"qtables": image.quantization, "subsampling": JpegImagePlugin.get_sampling(image)}
    return None


@contextmanager
def _stage_directory(out: Path) -> Iterator[Path]:
    """Yield a hidden directory, and move its entries into `out` on success.

    It is inside `out` and not next to it, because `out` may be a mount point.
    """
    staging, is_new, has_lock = out / _STAGING_DIRECTORY, not out.exists(), False
    try:
        staging.mkdir(parents=True, exist_ok=True)
        with FileLock(staging / "lock", timeout=0):  # the operating system releases it if the process is killed
            has_lock = True
            _delete_incomplete_export(out)
            try:
                (staging / "files").mkdir()
                yield staging / "files"
                # Move the origins table first, so that a reader never finds synthetic images without it.
                entries = sorted((staging / "files").iterdir(), key=lambda entry: entry.name != ORIGINS_FILE)
                (staging / _MOVE_JOURNAL).write_text("\n".join(entry.name for entry in entries))
                for entry in entries:
                    entry.rename(out / entry.name)
                (staging / _MOVE_JOURNAL).unlink()
            finally:
                _delete_incomplete_export(out)
    except Timeout:
        raise DataError(f"Another export is writing to {out}. Wait for it, or choose another `out`.") from None
    except OSError as error:
        raise DataError(
            f"{out} cannot be written ({error.strerror}). Free some space, or choose another `out`."
        ) from error
    finally:
        if has_lock:
            shutil.rmtree(staging, ignore_errors=True)
        if is_new:
            with suppress(OSError):
                out.rmdir()  # succeeds only if nothing was moved in


def _find_incomplete_entries(out: Path) -> set[Path]:
    """Return what an interrupted export left in `out`: the staging directory, and the entries moved out of it."""
    if not (staging := out / _STAGING_DIRECTORY).is_dir() or staging.is_symlink():
        return set()
    journal = staging / _MOVE_JOURNAL
    moved_names = journal.read_text().splitlines() if journal.is_file() else []
    return {staging, *(entry for entry in out.iterdir() if entry.name in moved_names)}


def _delete_incomplete_export(out: Path) -> None:
    staging = out / _STAGING_DIRECTORY
    for path in [*_find_incomplete_entries(out) - {staging}, *set(staging.iterdir()) - {staging / "lock"}]:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
