"""Tables and list files that give images a class or a split, such as `metadata.csv` and `val_list.txt`."""

import json
import re
from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from lightning_synth.data.annotations import (
    SPLIT_FIELDS,
    SplitAssignments,
    apply_split_assignments,
    read_split_fields,
    report_unread_fields,
)
from lightning_synth.data.images import IMAGE_SUFFIXES
from lightning_synth.data.parsing import normalize_column_name, read_table
from lightning_synth.data.record import RecordsBySplit
from lightning_synth.data.scan import (
    Scan,
    build_missing_images_error,
    fold_name,
    locate_image,
    parse_split_name,
    split_path,
)
from lightning_synth.errors import DataError

_METADATA_NAMES = ("metadata.csv", "metadata.jsonl", "metadata.parquet", "val_annotations.txt")
"""The tables of Hugging Face and Tiny ImageNet. Only these override class directories."""
_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl")
_LIST_SUFFIXES = (".txt", ".lst", ".list")
_GENERIC_WORDS = re.compile(
    r"labels?|lists?|metadata|annotations?|images?|files?|names|(auto)?splits?|sets?|data|ids|[\W_]|(?<=[a-z])20\d\d"
)
_COMBINED_SPLITS = re.compile(r"train(val(id)?)?test")

_PATH_COLUMNS = (
    *("file_name", "image_file_name", "filename", "file", "image", "path", "file_path", "filepath", "filepaths"),
    *("image_path", "image_name", "img", "img_path", "img_name", "fname"),
)
_ID_COLUMNS = ("image_id", "id", "name")
_LABEL_COLUMNS = ("label", "labels", "class", "class_name", "label_name")
_FALLBACK_LABEL_COLUMNS = ("category", "target", "class_id", "label_id", "category_id")
"""Used only without class directories, next to which they are more often a group or a number of the class."""
_BOX_COLUMNS = {"objects", "bbox", "bboxes", "boxes", "xmin", "x_min", "x1", "bbox_x", "region_shape_attributes"}
_INERT_COLUMNS = {"text", "caption", "prompt", "width", "height", "url", "license", "index", "column_1"}
_MISSING_LABELS = re.compile(r"-1|NA|N/A|n/a|nan|NaN|null|NULL|#N/A|#[A-Z/0]+[!?]")  # The last are spreadsheet errors.

_SHARD_NAME = re.compile(r"(part|shard|batch|chunk|split|folder|data|images?)[-_ ]?\d*", re.IGNORECASE)
_IMAGE_SUFFIX = f"(?i:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})"
_LIST_LINE = re.compile(rf"(.+?{_IMAGE_SUFFIX})\"?(?:[\s,;]+(.*))?")
_NUMBERS = re.compile(r"[-\d.]+([\s,]+[-\d.]+)+")


class ImageRow(NamedTuple):
    """An image with its class name, which is empty if it has none, and its split."""

    file: Path
    label: str
    split: str | None


@dataclass(frozen=True)
class _Table:
    file: Path
    entries: list[dict[str, Any]]
    rows: list[ImageRow]
    missing_names: list[str]
    """The names in the table that match no image, or several."""
    file_column: str
    label_column: str
    split_columns: list[str]

    @property
    def box_columns(self) -> list[str]:
        return sorted(_BOX_COLUMNS.intersection(set().union(*self.entries)))

    def mark_read(self, scan: Scan, *used_columns: str) -> None:
        """Record that the table was used, and report its other columns."""
        scan.mark_read(self.file)
        report_unread_fields(
            self.entries,
            {*_INERT_COLUMNS, *_PATH_COLUMNS, "image_id", "id", self.file_column, *self.split_columns, *used_columns},
            self.file,
            scan.problems,
        )


def is_label_table(scan: Scan, file: Path) -> bool:
    """Whether a file from `annotations` is a table, or a list with a class on each line."""
    if file.suffix.lower() in _LIST_SUFFIXES:
        return bool(entries := _read_entries(scan, file)) and all("label" in entry for entry in entries)
    return file.suffix.lower() in (*_TABLE_SUFFIXES, ".parquet", ".xlsx", ".xls", ".ods")


def find_label_tables(scan: Scan, directory: Path) -> list[Path]:
    """Return the tables in `directory` that may give classes. Call it through `Scan.compute_once`."""
    files = scan.list_directory(directory).other_files
    metadata_files = [file for file in files if file.name.lower() in _METADATA_NAMES]
    others = [file for file in files if _has_table_name(scan, file) and file not in metadata_files]
    return metadata_files or (others if others and not scan.compute_once(_has_class_directories, directory) else [])


def collect_label_rows(scan: Scan, directory: Path) -> list[ImageRow]:
    """Return the rows for the images below `directory`, from the tables in, below and above it.

    Call it through `Scan.compute_once`.
    """
    parents = [*(parent for parent in directory.parents if parent.is_relative_to(scan.root)), *scan.walk(directory)]
    files = [file for parent in parents for file in scan.compute_once(find_label_tables, parent)]
    rows = [(row, file) for file in files for row in scan.compute_once(_read_discovered_table, file)]
    prefix = directory.parts
    return _merge_rows(scan, [(row, file) for row, file in rows if row.file.parts[: len(prefix)] == prefix])


def read_explicit_table(scan: Scan, file: Path, split: str, image_directory: Path | None) -> list[ImageRow]:
    """Read one split from a table in `annotations`. In a list of only paths, an image's directory is its class."""
    table = _read_table(scan, file, image_directory)
    if table.missing_names:
        raise build_missing_images_error(scan, file, table.missing_names, image_directory or file.parent)
    rows = table.rows
    if not table.label_column and not table.box_columns and len({row.file.parent for row in rows}) > 1:
        rows = [row._replace(label=row.file.parent.name) for row in rows]
    else:
        _require_label_column(table)
    table.mark_read(scan, table.label_column)
    if len({row.split for row in rows}) > 1:
        rows = [row for row in rows if (row.split or "train").removesuffix("val") == split or row.split == split]
    scan.problems.add_all("images with no label in the table, skipped", [row.file for row in rows if not row.label])
    return _merge_rows(scan, [(row._replace(split=None), file) for row in rows if row.label])


def apply_split_lists(scan: Scan, splits: RecordsBySplit, class_names: list[str]) -> RecordsBySplit:
    """Apply the unread lists and tables that assign images to splits, whatever the format of the annotations."""
    files = [  # VOC's image sets other than Main, such as ImageSets/Segmentation, are the splits of other tasks.
        file
        for file in scan.list_unread_files(scan.root)
        if fold_name(file.parent.parent.name) != "imagesets" or fold_name(file.parent.name) == "main"
    ]
    # A malformed file is an error only if it is named after a split or mentions an image.
    read = partial(scan.compute_once, _read_table)
    tables = [
        table
        for file in files
        if _has_table_name(scan, file)
        and (table := scan.try_parse(read, file, _IMAGE_SUFFIX.encode(), bool(_get_list_split(file))))
        and any(row.split for row in table.rows)
    ]
    assignments: SplitAssignments = {}
    for table in tables:
        for row in table.rows:
            if row.split:
                assignments.setdefault(row.file, {})[row.split] = table.file
    list_counts = Counter(split for table in tables for split in {row.split for row in table.rows})
    has_conflicts = any("train" in listed and listed.keys() & {"val", "test"} for listed in assignments.values())
    if not tables or (has_conflicts and list_counts["train"] > 1):  # Alternative folds are reported as unread files.
        return splits

    records = [record for group in splits.values() for record in group]
    classes = {record.file: class_names[record.label] for record in records if record.label is not None}
    for table in tables:
        is_redundant = _agrees_with_classes(table.rows, classes)
        table.mark_read(scan, table.label_column if is_redundant else "")
        examples = [f"{name!r} in {table.file}" for name in table.missing_names]
        scan.problems.add_all("names in a split list that match no single image, skipped", examples)
    result = apply_split_assignments(splits, assignments, scan.problems)
    if list_counts["train"] or list_counts["trainval"]:
        unlisted = [record.file for record in result["train"] if record.file not in assignments]
        if len(result["train"]) < len(splits["train"]):  # The lists define the splits, so these may be test images.
            scan.problems.add_all(f"images that no split list next to {tables[0].file} names, skipped", unlisted)
            result["train"] = [record for record in result["train"] if record.file in assignments]
        else:
            scan.problems.add_all(f"images that no split list next to {tables[0].file} names, kept", unlisted)
    return result


def _agrees_with_classes(rows: list[ImageRow], classes: dict[Path, str]) -> bool:
    """Whether the labels of `rows` are the names of the images' classes, or other names for them."""
    pairs = {(row.label, classes[row.file]) for row in rows if row.file in classes}
    labels, names = {label for label, _ in pairs}, {name for _, name in pairs}
    is_one_to_one = bool(pairs) and len(pairs) == len(labels) == len(names)
    known_names = set(classes.values())
    return is_one_to_one and all(label == name or label not in known_names for label, name in pairs)


def _has_table_name(scan: Scan, file: Path) -> bool:
    """Whether a name is like `labels.csv` or `val_list.txt`. Others, such as `predictions.csv`, are only reported."""
    if (suffix := file.suffix.lower()) not in _TABLE_SUFFIXES + _LIST_SUFFIXES:
        return False
    remainder = _GENERIC_WORDS.sub("", file.stem.lower())
    if not (_get_list_split(file) or _COMBINED_SPLITS.fullmatch(remainder) or (not remainder and suffix != ".txt")):
        return False
    return not scan.list_directory(file.parent).find_image(file.stem)  # It would be that image's caption.


def _get_list_split(file: Path) -> str | None:
    """Return the split that a file is named after. A numbered name such as `train1.txt` is one of several folds."""
    remainder = _GENERIC_WORDS.sub("", file.stem.lower())
    return parse_split_name(remainder) if remainder.isalpha() else None


def _has_class_directories(scan: Scan, directory: Path) -> bool:
    """Whether `directory` is or contains one of several directories that are not named like a split or a shard."""
    names = scan.compute_once(_list_class_directory_names, directory)
    return bool(names) and len(names | scan.compute_once(_list_class_directory_names, scan.root)) > 1


def _list_class_directory_names(scan: Scan, directory: Path) -> set[str]:
    names = {path.name for path in scan.walk(directory) if path != scan.root and scan.list_images(path)}
    return {name for name in names if not (_SHARD_NAME.fullmatch(name) or parse_split_name(name))}


def _read_discovered_table(scan: Scan, file: Path) -> list[ImageRow]:
    """Return the rows of a table that gives classes. Any other is left to `apply_split_lists`, or reported."""
    table, has_classes = scan.compute_once(_read_table, file), scan.compute_once(_has_class_directories, file.parent)
    if not has_classes and (table.box_columns or file.name.lower() in _METADATA_NAMES):
        _require_label_column(table)
    if not (table.file_column and table.label_column):
        return []
    if table.missing_names:
        if not (has_classes and table.rows and all(row.label in row.file.parts for row in table.rows)):
            raise build_missing_images_error(scan, file, table.missing_names, file.parent)
        description = "rows of a table whose images are missing from their class directories, skipped"
        scan.problems.add_all(description, table.missing_names)
    table.mark_read(scan, table.label_column)
    return table.rows


def _require_label_column(table: _Table) -> None:
    if table.box_columns:
        raise DataError(
            f"{table.file} contains boxes in `{table.box_columns[0]}`, and tables of boxes are not supported. Export "
            "them as COCO, VOC or YOLO, or load them with Hugging Face's `datasets` and pass that."
        )
    if not table.entries:
        raise DataError(f"{table.file} has no rows. Export it again.")
    if not (table.file_column and table.label_column):
        columns = sorted(set().union(*table.entries))[:20]
        raise DataError(f"{table.file} has the columns {columns}. Name two of them `file_name` and `label`.")


def _merge_rows(scan: Scan, rows: list[tuple[ImageRow, Path]]) -> list[ImageRow]:
    """Validate the rows, which come with their tables' paths, and remove duplicates."""
    first_rows: dict[Path, tuple[str, Path]] = {}
    unique_rows: dict[ImageRow, None] = {}
    for row, file in rows:
        if row.label.startswith(("[", "{")):
            raise DataError(f"{file} gives {row.file.name} the labels {row.label[:40]}. Give each image one class.")
        label, first_file = first_rows.setdefault(row.file, (row.label, file))
        if label != row.label:
            location = file if file == first_file else f"{first_file} and {file}"
            raise DataError(f"{row.file} is both {label!r} and {row.label!r} in {location}. Give each image one class.")
        if row in unique_rows:
            scan.problems.add("duplicate rows, read once", f"{row.file.name} in {file}")
        unique_rows[row] = None
    labels = dict(first_rows.values())
    for label, file in labels.items():
        if len(parts := re.split(r"[\s,;|]+", label)) > 1 and all(part in labels for part in parts):
            scan.problems.add("labels that list several classes, read as one class", f"{label!r} in {file}")
    return list(unique_rows)


def _read_table(scan: Scan, file: Path, image_directory: Path | None = None) -> _Table:
    entries = _read_entries(scan, file)
    columns = set().union(*entries)
    has_classes = scan.compute_once(_has_class_directories, file.parent)
    label_columns = _LABEL_COLUMNS if has_classes else _LABEL_COLUMNS + _FALLBACK_LABEL_COLUMNS
    file_column, label_column = _select_file_column(entries), next(filter(columns.__contains__, label_columns), "")
    split_columns, splits = read_split_fields(entries, file, scan.problems)
    directory = image_directory or (file.parent if scan.list_images(file.parent) else scan.root)
    list_split, rows, missing_names = _get_list_split(file), [], []
    for entry, stated_split in zip(entries, splits, strict=True):
        label, split = _parse_label(entry.get(label_column)), stated_split or list_split
        name = "" if entry.get(file_column) is None else str(entry[file_column]).strip()
        if name and (image := _find_image(scan, directory, name, label, split)):
            rows.append(ImageRow(image, label, split))
        elif name:
            missing_names.append(name)
        elif label and file_column:
            scan.problems.add("rows with a label and no file name, skipped", f"{label!r} in {file}")
    return _Table(file, entries, rows, missing_names, file_column, label_column, split_columns)


def _select_file_column(entries: list[dict[str, Any]]) -> str:
    """Prefer any column that starts with an image file name to `id`, which may be a row number."""
    cells = entries[0].items() if entries else ()
    path_columns = [name for name, value in cells if Path(str(value).strip()).suffix.lower() in IMAGE_SUFFIXES]
    candidates = (*_PATH_COLUMNS, *path_columns, *_ID_COLUMNS)
    return next(filter(set().union(*entries).__contains__, candidates), "")


def _read_entries(scan: Scan, file: Path) -> list[dict[str, Any]]:
    """Parse a table or list into dicts with normalized keys."""
    suffix = file.suffix.lower()
    if suffix in _LIST_SUFFIXES:
        lines = [line for line in scan.read_lines(file).values() if not line.startswith("#")]
        if file.name == "train_test_split.txt" and (
            index_file := scan.list_directory(file.parent).find_entry("images.txt")
        ):
            scan.mark_read(index_file)  # CUB-200 maps ids to paths in one file, and to `is_train` in the other.
            paths = dict(line.partition(" ")[::2] for line in scan.read_lines(index_file).values())
            return [{"file": paths.get(line.split()[0], line), "is_train": line.split()[-1]} for line in lines]
        return list(map(_parse_list_line, lines))
    if suffix == ".jsonl":
        return [_parse_json_line(file, number, line) for number, line in scan.read_lines(file).items()]
    if suffix not in _TABLE_SUFFIXES:
        raise DataError(f"{file} may contain the labels, but {suffix} files are not read. Save it as metadata.csv.")
    return read_table(file, {*_PATH_COLUMNS, *_ID_COLUMNS, *_LABEL_COLUMNS, *_FALLBACK_LABEL_COLUMNS, *SPLIT_FIELDS})


def _parse_list_line(line: str) -> dict[str, str]:
    """Parse `path` or `path label`. Both may contain spaces, and the path may lack its suffix."""
    if match := _LIST_LINE.fullmatch(line):
        name, remainder = match[1].lstrip('"'), match[2] or ""
    else:
        name, remainder = [*line.split(maxsplit=1), ""][:2]
        if "/" in remainder and "/" not in name and not name.isdecimal():
            name, remainder = line, ""
    label, _, other_cells = remainder.partition("\t")
    if label.lower().endswith(".xml"):  # PaddleDetection appends the annotation file.
        label = ""
    is_label = not (_NUMBERS.fullmatch(label) or re.search(_IMAGE_SUFFIX, label))
    entry = {"file": name, "label" if is_label else "column_2": label}
    if not _NUMBERS.fullmatch(other_cells):  # Tiny ImageNet appends a box.
        entry["column_3"] = other_cells
    return {column: value for column, value in entry.items() if value}


def _parse_json_line(file: Path, line_number: int, line: str) -> dict[str, Any]:
    try:
        return {normalize_column_name(key): value for key, value in json.loads(line).items()}
    except (ValueError, AttributeError, RecursionError):
        raise DataError(f"{file}, line {line_number} is not a JSON object. Correct it.") from None


def _parse_label(value: Any) -> str:
    """Return a cell as a class name, or an empty string for a missing value such as Hugging Face's -1."""
    if isinstance(value, list) and len(value) == 1:
        (value,) = value
    text = re.sub(r"^(-?\d+)[.,]0+$", r"\1", "" if value is None else str(value).strip())
    return "" if _MISSING_LABELS.fullmatch(text) else text


def _find_image(scan: Scan, directory: Path, name: str, label: str, split: str | None) -> Path | None:
    """Find an image by its path, or else anywhere below `directory` by its name and its parent's name.

    Between several images of one name, a directory named like `label` or `split` decides.
    """
    if image := locate_image(scan, directory, [name])[0]:
        return image
    *parent_names, file_name = map(fold_name, split_path(name) or [""])
    index = scan.compute_once(_index_images, directory)
    for qualifier in parent_names[-1:] or ["", fold_name(label)]:
        for key in (file_name, qualifier, None), (file_name, qualifier, split):
            if len(matches := index.get(key, [])) == 1:
                return matches[0]
    return None


def _index_images(scan: Scan, directory: Path) -> dict[tuple[str, str, str | None], list[Path]]:
    """Index images by name or stem, by their parent's name or "", and by their split or None."""
    index: dict[tuple[str, str, str | None], list[Path]] = {}
    for parent in scan.walk(directory):
        qualifiers = {
            (name, split) for name in ("", fold_name(parent.name)) for split in (None, scan.infer_split(parent))
        }
        for image in scan.list_directory(parent).images:
            for name in fold_name(image.name), fold_name(image.stem):
                for qualifier in qualifiers:
                    index.setdefault((name, *qualifier), []).append(image)
    return index
