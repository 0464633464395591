"""`read_dataset`: detect a data set's format, run its reader, and report the files that the reader did not use."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Final

import numpy as np

from lightning_synth.data.annotations import (
    RawAnnotations,
    apply_split_fields,
    build_records,
    merge_class_extras,
    merge_classes,
    remove_split_overlap,
)
from lightning_synth.data.formats import coco, image_folder, tables, voc, yolo
from lightning_synth.data.images import (
    HIGH_DEPTH_SUFFIXES,
    UNSUPPORTED_SUFFIXES,
    ValueRange,
    compute_value_range,
    has_synthetic_comment,
    read_high_depth_type,
    read_high_depth_values,
)
from lightning_synth.data.parsing import read_table
from lightning_synth.data.record import SPLITS, Catalog, Record, RecordsBySplit, pause_garbage_collection
from lightning_synth.data.scan import (
    BINARY_LABEL_SUFFIXES,
    LABEL_SUFFIXES,
    ORIGINS_FILE,
    Scan,
    Sources,
    parse_split_name,
    path_exists,
    reject_unsupported_images,
    sample_files,
)
from lightning_synth.data.synthetic_markers import SYNTHETIC_NAME_MARKER
from lightning_synth.errors import DataError

PathsBySplit = Mapping[str, str | Path | Sequence[str | Path]]

_READERS: dict[str, ModuleType] = {"coco": coco, "voc": voc, "yolo": yolo, "folders": image_folder}
_LABEL_FILE_NAME = re.compile(
    r"label|class|categor|annot|name|split|list|fold|truth|meta|box|train|val|test|exclude|ignore", re.IGNORECASE
)
_DOCUMENTATION_NAMES = {"readme", "license", "licence", "copying", "citation", "changelog", "requirements"}
_INERT_SUFFIXES = {
    *(".py", ".ipynb", ".sh", ".log", ".cache", ".zip", ".tar", ".tgz", ".7z", ".rar", ".pdf", ".html"),
    *(".mp4", ".avi", ".mov", ".mkv", ".cfg", ".weights", ".ckpt", ".onnx", *UNSUPPORTED_SUFFIXES),
}
"""Code, archives, media and models, whose names often contain `train` or `labels`."""
_DECIMAL = re.compile(r"\s*\d+\.\d")
_PREVIEW_BYTES = 1 << 16


def read_dataset(
    root: str | Path,
    *,
    format: str | None = None,
    annotations: PathsBySplit | None = None,
    images: Mapping[str, str | Path] | None = None,
) -> Catalog:
    """Read a data set in COCO, Pascal VOC or YOLO format, or as class directories or a label table.

    Args:
        root: The data set's directory.
        format: `coco`, `voc`, `yolo` or `folders`. Detected by default.
        annotations: For each split to read, one or more of: a COCO file, a list of images, a label table, a YOLO
            config, or a directory of annotation files. Paths are relative to `root`, or absolute.
        images: For each split, the directory of its images or of its class directories.

    Returns:
        The records of each split. Its `problems` list what was repaired, and the files and fields that were not read.

    Raises:
        DataError: If a file is missing, invalid or ambiguous.

    Example:
        ```python
        catalog = read_dataset("data/coco")
        print(catalog.class_names, len(catalog.splits["train"]), catalog.problems)
        ```
    """
    scan = Scan(_resolve_path(Path(), root))
    if not scan.root.is_dir():
        raise DataError(f"{scan.root} is not a directory. Set `root` to one that contains {_describe_layouts(format)}.")
    image_directories = _resolve_paths_by_split(scan.root, images, "images")
    with pause_garbage_collection(), np.errstate(invalid="ignore", over="ignore"):
        if sources := _resolve_paths_by_split(scan.root, annotations, "annotations"):
            format = format or _infer_format(scan, next(iter(sources.values()))[0])
        else:
            format, sources = _detect_format(scan, format, image_directories)
        reader = _get_reader(format)
        raws: dict[str, list[RawAnnotations]] = {split: [] for split in SPLITS}
        for split, paths in sources.items():
            directory = image_directories[split][0] if split in image_directories else None
            raws[split] = [raw for path in paths for raw in reader.read(scan, path, split, directory)]
        all_raws = [raw for group in raws.values() for raw in group]
        classes = merge_classes(all_raws, scan.problems)
        splits = {split: build_records(group, list(classes), scan.problems) for split, group in raws.items()}
        files = [file for raw in all_raws for file in raw.files]
        synthetic_files = find_synthetic_files(files).union(*(raw.synthetic for raw in all_raws))
        splits = add_image_metadata(splits, synthetic_files, files)
        scan.problems.add_all("splits with no images, skipped", [s for s in SPLITS if raws[s] and not splits[s]])
        splits = apply_split_fields(all_raws, remove_split_overlap(splits, scan.problems), scan.problems)
        if annotations:  # The caller chose the sources, so files elsewhere are deliberately unused.
            directories = [path for paths in sources.values() for path in paths if path.is_dir()]
            _report_unread_files(scan, directories, set(classes))
        else:
            if scan.list_unread_files(scan.root):
                splits = tables.apply_split_lists(scan, splits, list(classes))
                _report_unread_files(scan, [scan.root], set(classes))
            if format != "folders" and not images:
                _report_held_out_directories(scan, splits["train"])
    splits = {split: records for split, records in splits.items() if records}
    if not splits:
        reject_unsupported_images(scan, scan.list_files(scan.root, *UNSUPPORTED_SUFFIXES))
        raise DataError(
            f"Read as {format}, {scan.root} has no images.{_describe_problems(scan)} "
            "Check `format`, `annotations` and `images`."
        )
    task: Final = "classification" if format == "folders" else "detection"
    problems, class_extras = scan.problems.format_lines(), merge_class_extras(all_raws)
    return Catalog(format, task, list(classes), list(classes.values()), splits, problems, class_extras)


def find_synthetic_files(files: Sequence[Path]) -> set[Path]:
    """Return the `files` that have `SYNTHETIC_COMMENT`, or that an origins table above them lists as synthetic."""

    @cache
    def read_listed_files(directory: Path) -> frozenset[Path]:
        if not path_exists(table := directory / ORIGINS_FILE):
            return read_listed_files(directory.parent) if directory != directory.parent else frozenset()
        rows = read_table(table)
        return frozenset(directory / row.get("file", "") for row in rows if row.get("origin") == "synthetic")

    def is_synthetic(file: Path) -> bool:
        resolved_file = file.resolve()
        return resolved_file in read_listed_files(resolved_file.parent) or has_synthetic_comment(file)

    # Opening every image is slow. Files without the name marker are opened only if a sample shows a renamed one.
    is_renamed = any(
        SYNTHETIC_NAME_MARKER not in file.name and has_synthetic_comment(file) for file in sample_files(files)
    )
    return {file for file in files if (is_renamed or SYNTHETIC_NAME_MARKER in file.name) and is_synthetic(file)}


def add_image_metadata(splits: RecordsBySplit, synthetic_files: set[Path], files: list[Path]) -> RecordsBySplit:
    """Set each record's `is_synthetic` and `value_range`, which come from the image files."""
    ranges = _compute_value_ranges(files)
    if not synthetic_files and not ranges:
        return splits
    return {
        split: [
            replace(record, is_synthetic=record.file in synthetic_files, value_range=ranges.get(record.file))
            for record in records
        ]
        for split, records in splits.items()
    }


def _report_held_out_directories(scan: Scan, train_records: list[Record]) -> None:
    """Report the training images whose directory is named like `val` or `test`."""
    directories = [path for path in scan.directories[1:] if parse_split_name(path.name) in SPLITS[1:]]
    held_out = {str(image) for directory in directories for image in scan.list_images(directory)}
    files = [record.file for record in train_records if str(record.file) in held_out]
    if len(files) < len(train_records):
        scan.problems.add_all("training images in a directory named like a val or test split, kept in train", files)


def _report_unread_files(scan: Scan, directories: list[Path], class_names: set[str]) -> None:
    """Report every file below `directories` that no reader used and that may contain labels, classes or splits."""
    files = {file: None for directory in directories for file in scan.list_unread_files(directory)}
    for file in sorted(files, key=lambda file: len(file.parts)):
        if file.name == ORIGINS_FILE or file.name.partition(".")[0].lower() in _DOCUMENTATION_NAMES:
            continue
        has_label_suffix = file.suffix.lower() in (*LABEL_SUFFIXES, "")
        is_per_image = has_label_suffix and bool(scan.find_directories_with_image(file.name))
        if is_per_image or _has_label_name(file) or (has_label_suffix and _has_label_content(scan, file, class_names)):
            description = "files that may contain labels, classes or splits, not read"
            scan.problems.add(description, file, key=(file.parent, file.suffix) if is_per_image else file)


def _has_label_name(file: Path) -> bool:
    suffix = file.suffix.lower()
    if suffix in _INERT_SUFFIXES or file.name.lower().endswith(".tar.gz"):
        return False
    return bool(suffix in BINARY_LABEL_SUFFIXES or _LABEL_FILE_NAME.search(file.name))


def _has_label_content(scan: Scan, file: Path, class_names: set[str]) -> bool:
    """Whether the first lines of `file` name an image or several classes."""
    if not file.is_file():
        return False
    with suppress(OSError), file.open("rb") as stream:
        text = stream.read(_PREVIEW_BYTES).replace(b"\0", b"").decode(errors="replace")
        # Image names may contain spaces, and spaces may also separate columns.
        names = re.split(r"[\r\n\t,;\"'<>/\\]", text) + re.split(r"[\s,;\"'<>/\\]", text)
        if len(class_names.intersection(names)) > 1 and file.suffix.lower() not in (".yaml", ".yml"):
            return True  # A YAML file is more likely a training config with `class_prompts`.
        return any(scan.find_directories_with_image(name.strip()) for name in set(names) if not _DECIMAL.match(name))
    return True


def _compute_value_ranges(files: list[Path]) -> dict[Path, ValueRange]:
    """Compute one value range for all float images, and one for all integer images of more than 8 bits."""
    files = [file for file in files if file.name.lower().endswith(HIGH_DEPTH_SUFFIXES)]
    if not any(value_type for _, value_type in _map_readable(read_high_depth_type, sample_files(files))):
        return {}
    value_types, ranges = dict(_map_readable(read_high_depth_type, files)), dict[Path, ValueRange]()
    for value_type in ("float", "integer"):
        group = [file for file in value_types if value_types[file] == value_type]
        arrays = (values for _, values in _map_readable(read_high_depth_values, sample_files(group)))
        ranges |= dict.fromkeys(group, compute_value_range(arrays))
    return ranges


def _map_readable[T](read: Callable[[Path], T], files: list[Path]) -> Iterator[tuple[Path, T]]:
    for file in files:
        with suppress(DataError):  # A corrupt image is reported when it is loaded.
            yield file, read(file)


def _get_reader(format: str) -> ModuleType:
    if format not in _READERS:
        raise DataError(f"`format` is {format!r}. Choose from {', '.join(_READERS)}.")
    return _READERS[format]


def _detect_format(scan: Scan, format: str | None, image_directories: Sources) -> tuple[str, Sources]:
    readers = {format: _get_reader(format)} if format else _READERS
    matches: dict[str, Sources] = {}
    for name, reader in readers.items():
        if name == "folders" and matches:  # Almost any directory tree is valid as class directories.
            break
        if name != "folders" and not scan.list_files(scan.root, *reader.SUFFIXES):
            continue
        try:
            if sources := image_directories if name == "folders" and image_directories else reader.find_sources(scan):
                matches[name] = sources
        except DataError as error:
            argument = "images" if name == "folders" else "annotations"
            raise DataError(f"{error} To choose what is read, set `format` and `{argument}`.") from error
    if len(matches) > 1:
        raise DataError(f"{scan.root} can be read as {' or as '.join(matches)}. Choose one with `format`.")
    if not matches:
        reject_unsupported_images(scan, scan.list_files(scan.root, *UNSUPPORTED_SUFFIXES))
        _report_unread_files(scan, [scan.root], set())
        raise DataError(
            f"No data set was found in {scan.root}. Expected {_describe_layouts(format)}.{_describe_problems(scan)} "
            "Check `root`, or set `format`, `annotations` and `images`."
        )
    return matches.popitem()


def _infer_format(scan: Scan, source: Path) -> str:
    """Infer the format of one path from `annotations`."""
    if source.is_dir():
        return "voc" if scan.list_files(source, ".xml") else "yolo" if scan.list_files(source, ".txt") else "folders"
    suffix = source.suffix.lower()
    if suffix == ".txt" and "imagesets" in map(str.lower, source.parts):
        return "voc"
    if tables.is_label_table(scan, source):
        return "folders"
    return "coco" if suffix == ".json" else "yolo"


def _resolve_paths_by_split(root: Path, paths: PathsBySplit | None, argument: str) -> Sources:
    if not isinstance(paths, Mapping | None):
        raise DataError(f"`{argument}` is {paths!r}. Give a path for each split, as in {{'train': ..., 'val': ...}}.")
    sources: Sources = {}
    for key, entry in (paths or {}).items():
        if (split := parse_split_name(key)) is None or split not in SPLITS:
            raise DataError(f"`{argument}` has the split {key!r}. Use train, val or test.")
        for name in [entry] if isinstance(entry, str | Path) else entry:
            if not (path := _resolve_path(root, name)).exists():
                raise DataError(f"{path} does not exist. Correct `{argument}`, whose paths are relative to `root`.")
            sources.setdefault(split, []).append(path)
    return sources


def _resolve_path(base: Path, path: str | Path) -> Path:
    return Path(os.path.normpath(base.absolute() / Path(path).expanduser()))


def _describe_problems(scan: Scan) -> str:
    """List the problems as sentences, since skipped files may be the reason that no image remains."""
    return "".join(f" There are {line}." for line in scan.problems.format_lines())


def _describe_layouts(format: str | None) -> str:
    return ", ".join(reader.LAYOUT_DESCRIPTION for reader in ([_get_reader(format)] if format else _READERS.values()))
