"""The classification reader: `<split>/<class>/<image>`, `<class>/<split>/<image>`, `<class>/<image>` or a table."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from lightning_synth.data.annotations import RawAnnotations
from lightning_synth.data.formats.tables import ImageRow, collect_label_rows, find_label_tables, read_explicit_table
from lightning_synth.data.record import SPLITS
from lightning_synth.data.scan import (
    IMAGE_DIRECTORY_NAMES,
    LABEL_SUFFIXES,
    Scan,
    Sources,
    find_split_name,
    group_by_split,
    parse_split_name,
    reject_unsupported_images,
)
from lightning_synth.errors import DataError

LAYOUT_DESCRIPTION = (
    "class directories (<class>/<image> or train/<class>/<image>) or a metadata.csv with `file_name` and `label`"
)

_ANNOTATION_DIRECTORY_NAMES = {"labels", "annotations"}
_RESERVED_NAMES = {"images", "jpegimages", *_ANNOTATION_DIRECTORY_NAMES}


def find_sources(scan: Scan) -> Sources:
    """Return the directories that contain each split's classes."""
    sources = _find_split_directories(scan)
    for directory in [path for paths in sources.values() for path in paths]:
        if not _get_table_rows(scan, directory):
            _reject_splits_as_classes(scan, directory)
    for directory in sources.get("train", []):
        for split in scan.compute_once(_find_nested_splits, directory) - {"train"}:
            sources.setdefault(split, []).append(directory)
    if "train" in sources:
        class_names = {row.label for path in sources["train"] for row in scan.compute_once(_read_rows, path)}
        for split in sources.keys() - {"train"}:
            sources[split] = [path for path in sources[split] if not _is_unlabeled(scan, path, class_names)]
    return {split: sources[split] for split in SPLITS if sources.get(split)}


def read(scan: Scan, source: Path, split: str, image_directory: Path | None) -> list[RawAnnotations]:
    """Read `source`, which is a directory of classes or a table."""
    is_from_table = not source.is_dir() or bool(_get_table_rows(scan, source))
    if source.is_dir():
        rows = scan.compute_once(_read_rows, source)
        if split in scan.compute_once(_find_nested_splits, source):
            default_split = inferred if (inferred := scan.infer_split(source)) in SPLITS else "train"
            rows = [row for row in rows if (row.split if row.split in SPLITS else default_split) == split]
    else:
        rows = read_explicit_table(scan, source, split, image_directory)
    if not is_from_table:
        _check_empty_classes(scan, source, split)
    label_by_name = {name: label for label, name in enumerate(dict.fromkeys(row.label for row in rows))}
    raw = RawAnnotations(source, list(label_by_name), files=[row.file for row in rows])
    raw.image_labels = [label_by_name[row.label] for row in rows]
    if is_from_table:
        raw.image_splits = [row.split for row in rows]
        if all(name.isdecimal() and len(name) < 10 for name in label_by_name):
            raw.category_ids = [int(name) for name in label_by_name]  # This sorts 10 after 9.
    return [raw]


def _get_table_rows(scan: Scan, directory: Path) -> list[ImageRow]:
    return scan.compute_once(collect_label_rows, directory)


def _find_split_directories(scan: Scan) -> Sources:
    root = _skip_wrapper_directories(scan, scan.root)
    children = scan.list_subdirectories(root)
    # `train` is an ordinary class unless it has subdirectories, or a table labels its images.
    splits = {
        child: split
        for child in children
        if (split := find_split_name(child.name)) and (scan.list_subdirectories(child) or _get_table_rows(scan, child))
    }
    others = [child for child in children if child not in splits and scan.list_images(child)]
    if not splits:
        has_only_splits = len(children) > 1 and all(parse_split_name(child.name) for child in children)
        return {"train": [root]} if _has_classes(scan, root) and not has_only_splits else {}
    if len(splits) == 1 and (classes := [child for child in others if not find_split_name(child.name)]):
        raise DataError(f"{next(iter(splits))} could be a split, or a class like {classes[0].name!r} next to it.")
    scan.problems.add_all("directories of images outside every split's classes, skipped", others)
    candidates = [(split, _skip_wrapper_directories(scan, child)) for child, split in splits.items()]
    sources = group_by_split(candidates) if any(_has_classes(scan, path) for _, path in candidates) else {}
    used = {path for paths in sources.values() for path in paths}
    unused = [path for _, path in candidates if sources and path not in used]
    scan.problems.add_all("directories of images outside every split's classes, skipped", unused)
    return sources


def _reject_splits_as_classes(scan: Scan, directory: Path) -> None:
    """Raise `DataError` for a class directory that is more likely a split, or a copy of the other classes."""
    children = [child for child in scan.list_subdirectories(directory) if scan.list_images(child)]
    class_names = {child.name for child in children}
    for child in children:
        nested_names = (class_names & {path.name for path in scan.walk(child)}) - {child.name}
        if len(children) > 1 and parse_split_name(child.name) not in (None, "train"):
            sibling = next((other for other in children if not parse_split_name(other.name)), children[0])
            raise DataError(f"{child} could be a split, or a class like {sibling.name!r} next to it.")
        if len(nested_names) > 1:
            raise DataError(f"{child} could be a class, or a split or copy of {sorted(nested_names)[:3]} next to it.")
    _reject_split_affixes(children)


def _reject_split_affixes(children: list[Path]) -> None:
    """Raise `DataError` for directories such as `cat_val` next to `cat` or `cat_train`."""
    directories_by_class: dict[str, list[Path]] = {}
    for child in children:
        words = [word for word in re.split(r"[-_ .]+", child.name) if not parse_split_name(word)]
        directories_by_class.setdefault(" ".join(words), []).append(child)
    groups = [group for group in directories_by_class.values() if len({find_split_name(p.name) for p in group}) > 1]
    if len(groups) > 1:  # One pair may be a coincidence, as `tube` and `test_tube` are.
        first, second, *_ = groups[0]
        raise DataError(f"{second} and {first.name!r} next to it could be two classes, or splits of one class.")


def _list_class_candidates(scan: Scan, directory: Path) -> list[Path]:
    """Return the subdirectories, except those with only lists or tables, such as Food-101's `meta`."""
    children = scan.list_subdirectories(directory)
    return [child for child in children if scan.list_images(child) or not scan.list_files(child, *LABEL_SUFFIXES)]


def _check_empty_classes(scan: Scan, directory: Path, split: str) -> None:
    empty_directories = [child for child in _list_class_candidates(scan, directory) if not scan.list_images(child)]
    if empty_directories and split == "train":
        raise DataError(f"The class directory {empty_directories[0]} has no images. Add some, or move it elsewhere.")
    scan.problems.add_all("class directories with no images, skipped", empty_directories)


def _read_rows(scan: Scan, directory: Path) -> list[ImageRow]:
    """Return each image's class and nested split. A table overrides the directory names."""
    children = scan.list_subdirectories(directory)
    directory_rows = [row for child in children for row in _read_class_directory(scan, child)]
    if table_rows := _get_table_rows(scan, directory):
        rows = _merge_table_and_directories(table_rows, {row.file: row for row in directory_rows})
        unlabeled = set(scan.list_images(directory)) - {row.file for row in rows}
        scan.problems.add_all("images with no label in the table, skipped", sorted(unlabeled))
        return rows
    others = [file for child in children for path in scan.walk(child) for file in scan.list_directory(path).other_files]
    reject_unsupported_images(scan, others)
    unknown_files = [file for file in others if file.suffix.lower() not in LABEL_SUFFIXES]
    scan.problems.add_all("files that are not images of a known type, skipped", unknown_files)
    scan.mark_read(*unknown_files)
    scan.problems.add_all("images outside every class directory, skipped", scan.list_directory(directory).images)
    if len(names := {row.label.lower() for row in directory_rows}) == 1 and names <= IMAGE_DIRECTORY_NAMES:
        scan.problems.add("splits with no annotations, skipped", directory)
        return []
    return directory_rows


def _read_class_directory(scan: Scan, class_directory: Path) -> Iterator[ImageRow]:
    for directory in scan.walk(class_directory):
        splits = map(parse_split_name, directory.relative_to(class_directory).parts)
        split = next((split for split in splits if split in SPLITS), None)
        yield from (ImageRow(file, class_directory.name, split) for file in scan.list_directory(directory).images)


def _merge_table_and_directories(table: list[ImageRow], directory_rows: Mapping[Path, ImageRow]) -> list[ImageRow]:
    """Complete a table from the directories: splits, the names of numbered classes, and rows if the two agree."""
    rows = [row for row in table if row.label]
    if not all(row.file in directory_rows for row in rows):
        return rows
    pairs = {(row.label, directory_rows[row.file].label) for row in rows}
    names = dict(pairs)
    if not (len(pairs) == len(names) == len(set(names.values())) > 1 and all(map(str.isdecimal, names))):
        names = {}
    rows = [ImageRow(file, names.get(label, label), split or directory_rows[file].split) for file, label, split in rows]
    # If the table has splits, an image that it omits could be a test image.
    if rows and all(row.label == directory_rows[row.file].label for row in rows) and not any(r.split for r in table):
        listed_files, class_names = {row.file for row in table}, {row.label for row in rows}
        rows += [row for file, row in directory_rows.items() if file not in listed_files and row.label in class_names]
    order = {file: index for index, file in enumerate(directory_rows)}
    return sorted(rows, key=lambda row: order[row.file])


def _find_nested_splits(scan: Scan, directory: Path) -> set[str]:
    """Return the splits inside `directory`. `train` alone is not one: `vehicles/train` may be a type of vehicle."""
    splits = {row.split for row in scan.compute_once(_read_rows, directory) if row.split in SPLITS}
    return {*filter(None, splits), "train"} if splits - {"train"} else set()


def _is_unlabeled(scan: Scan, directory: Path, class_names: set[str]) -> bool:
    """Whether a split has one subdirectory that is not a training class, as in `test/unknown/`."""
    names = {row.label for row in scan.compute_once(_read_rows, directory)}
    if is_unlabeled := len(names) == 1 and not names <= class_names and not _get_table_rows(scan, directory):
        scan.problems.add("splits with no annotations, skipped", directory)
    return is_unlabeled


def _skip_wrapper_directories(scan: Scan, directory: Path) -> Path:
    """Descend through the single directories that archives put around the classes."""
    if scan.compute_once(find_label_tables, directory) and _get_table_rows(scan, directory):
        return directory
    if any(child.name.lower() in _ANNOTATION_DIRECTORY_NAMES for child in scan.list_subdirectories(directory)):
        return directory  # With per-image annotations, the subdirectories of `images` are not classes.
    match _list_class_candidates(scan, directory):
        case [child] if scan.list_subdirectories(child):
            if not scan.list_directory(child).images and not parse_split_name(child.name):
                return _skip_wrapper_directories(scan, child)
            if child.name == directory.name:
                return child
    return directory


def _has_classes(scan: Scan, directory: Path) -> bool:
    """One subdirectory of images, or `images` next to `labels`, is far more often unlabeled data than a class."""
    children = _list_class_candidates(scan, directory)
    has_reserved_name = any(child.name.lower() in _RESERVED_NAMES for child in children)
    has_class_directories = len(children) > 1 and not has_reserved_name and any(map(scan.list_images, children))
    return has_class_directories or bool(_get_table_rows(scan, directory))
