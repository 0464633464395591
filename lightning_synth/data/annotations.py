"""The annotation model that every reader produces, and the validation that turns it into the records of each split."""

import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress, count, takewhile, zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from lightning_synth.data.images import MAX_PIXELS, Size, has_transposed_orientation, read_upright_size
from lightning_synth.data.parsing import LazySegmentations
from lightning_synth.data.record import SPLITS, Problems, Record, RecordsBySplit
from lightning_synth.data.scan import parse_split_name
from lightning_synth.errors import DataError

CategoryId = int | str
ROTATION_FIELDS = frozenset(
    {"rotation", "rotate", "rot", "angle", "theta", "rbox", "rbbox", "obb", "rotated_box", "rotated_bbox"}
)
"""Field names that tools use for a box's rotation. They agree on neither its unit nor its pivot."""
SPLIT_FIELDS = ("split", "splits", "split_name", "data_split", "subset", "set", "partition")
"""Names of fields and columns that contain split names."""
SplitAssignments = dict[Path, dict[str, Path]]
"""For each image, the splits that list it, each with the file that does so."""

_POSSIBLE_SPLIT_FIELD = re.compile(r"data_?set|usage|phase|stage|mode|fold|column_\d+")
"""Names that also have other meanings. Such a field states splits only if most of its values are split names."""
_LABEL_ATTRIBUTE = re.compile(r"class|label|categor|species|split|subset|outside|ignore|delete|crowd|difficult")
_CLIP_TOLERANCE = 0.01  # In pixels. A smaller excess is rounding, and is clipped without a report.
_MAX_REVERSED_FRACTION = 0.25  # Drawing a box backwards is rare. Sizes stored as corners reverse most boxes.
_FLAGS = dict.fromkeys(("1", "1.0", "true", "yes"), True) | dict.fromkeys(("0", "0.0", "false", "no"), False)


@dataclass
class RawAnnotations:
    """The content of one annotation file or directory, in columns. A column that the format lacks is empty."""

    source: Path
    class_names: list[str] = field(default_factory=list)
    category_ids: list[CategoryId] = field(default_factory=list)
    # One entry per image:
    files: list[Path] = field(default_factory=list)
    label_files: list[Path | None] = field(default_factory=list)
    """The annotation file of each image, in formats that have one per image."""
    image_ids: list[int | None] = field(default_factory=list)
    sizes: list[Size] = field(default_factory=list)
    captions: list[str | None] = field(default_factory=list)
    image_labels: list[int] = field(default_factory=list)
    image_splits: list[str | None] = field(default_factory=list)
    """The split that an image's own entry states."""
    # One entry per box:
    image_indices: list[int] = field(default_factory=list)
    """Indices into `files`."""
    boxes: Any = field(default_factory=list)
    """XYXY in pixels."""
    labels: list[int] = field(default_factory=list)
    """Indices into `class_names`."""
    crowd: Any = field(default_factory=list)
    areas: Any = field(default_factory=list)
    segmentations: list[Any] = field(default_factory=list)
    extras: list[dict[str, Any] | None] = field(default_factory=list)
    # For the whole source:
    class_extras: dict[int, dict[str, Any]] = field(default_factory=dict)
    """Keyed by index into `class_names`."""
    synthetic: set[Path] = field(default_factory=set)
    has_pixel_coordinates: bool = True
    """False for a format with normalized coordinates, which cannot have the wrong unit or orientation."""

    def get_label_file(self, box_index: int) -> Path:
        """Return the file that contains a box."""
        return (self.label_files and self.label_files[self.image_indices[box_index]]) or self.source

    def describe_box(self, box_index: int) -> str:
        """Name a box's image and annotation file, for a message."""
        return f"{self.files[self.image_indices[box_index]].name} in {self.get_label_file(box_index)}"


def merge_classes(raws: Sequence[RawAnnotations], problems: Problems) -> dict[str, CategoryId]:
    """Map each class name to its category id, in label order. Classes are matched by name, and keep their first id."""
    ids: dict[str, CategoryId | None] = {}
    used_ids: set[CategoryId | None] = {None}
    spellings: dict[str, str] = {}
    for raw in raws:
        declared_names = set()
        for label, (name, category_id) in enumerate(zip_longest(_normalize_class_names(raw), raw.category_ids)):
            if name in declared_names and category_id is not None:
                problems.add("categories that share a name, read as one class", f"{name!r} in {raw.source}")
            elif name not in ids:
                ids[name] = None if category_id in used_ids else category_id
                used_ids.add(category_id)
                if (similar_name := spellings.setdefault(_fold_class_name(name), name)) != name:
                    is_named_by_box = category_id is None and label in raw.labels
                    file = raw.get_label_file(raw.labels.index(label)) if is_named_by_box else raw.source
                    problems.add(
                        "class names that differ only in letter case or spelling, kept as separate classes",
                        f"{similar_name!r} and {name!r} in {file}",
                        key=name,
                    )
            declared_names.add(name)
    new_ids = count(max((_get_sort_key(id_)[1] for id_ in used_ids if id_ is not None), default=0) + 1)
    numbered = {name: next(new_ids) if id_ is None else id_ for name, id_ in sorted(ids.items())}
    return dict(sorted(numbered.items(), key=lambda item: _get_sort_key(item[1])))


def merge_class_extras(raws: Sequence[RawAnnotations]) -> dict[str, dict[str, Any]]:
    """Map each class name to its additional fields, from the first source that has any."""
    sources = [(_normalize_class_names(raw), raw.class_extras) for raw in reversed(raws)]
    return {names[index]: entry for names, extras in sources for index, entry in extras.items() if entry}


def parse_flag(value: Any) -> bool | None:
    """Parse a boolean, a 0 or 1, or a word such as `yes`. Return None for any other value."""
    return _FLAGS.get(str(value).strip().lower())


def report_unread_fields(
    entries: Sequence[Mapping[str, Any]], known_fields: Collection[str], source: Path, problems: Problems
) -> None:
    """Report each field of `entries` that has a value and is not one of `known_fields`.

    A reader lists the fields that it interprets, and those that cannot affect a box, a class or a split.
    """
    for name in sorted(set().union(*entries).difference(known_fields)):
        values = (entry.get(name) for entry in entries)
        if value_count := sum(bool(v) if isinstance(v, str | list | dict) else v is not None for v in values):
            description = "values of fields that are not read and may affect boxes, classes or splits"
            problems.add(description, f"{name[:40]!r} in {source}", value_count, key=name)


def report_label_attributes(attributes: Mapping[str, Any], source: Path, problems: Problems) -> None:
    """Report the attributes of an object that are set and whose names suggest that they affect its label."""
    active_attributes = {
        f"attributes/{name}": value
        for name, value in attributes.items()
        if _LABEL_ATTRIBUTE.search(name.lower()) and parse_flag(value) is not False
    }
    report_unread_fields([active_attributes], (), source, problems)


def reject_rotation_fields(fields: Mapping[str, Any], source: Path) -> None:
    """Raise `DataError` for a nonzero rotation, since no format defines its unit or pivot."""
    for name in fields.keys() & ROTATION_FIELDS:
        value = fields[name]
        try:
            is_rotated = bool(value if isinstance(value, list | dict) else float(value))
        except (TypeError, ValueError, OverflowError):  # Text such as "front" is not an angle.
            is_rotated = False
        if is_rotated:
            raise DataError(
                f"{source} has `{name}` of {str(value)[:40]!r}, whose unit and pivot differ between tools. Write "
                "rotated boxes as polygons of four corners, or rename the field if it is not a rotation."
            )


def pop_rotation(attributes: dict[str, Any], source: Path) -> float:
    """Remove CVAT's `rotation` attribute, which the caller applies to the box, and return it in degrees."""
    reject_rotation_fields({name: value for name, value in attributes.items() if name != "rotation"}, source)
    try:
        degrees = float(attributes.get("rotation") or 0)
    except (TypeError, ValueError):  # A custom attribute with the same name.
        return 0
    if degrees:
        del attributes["rotation"]
    return degrees % 360


def resolve_image_size(file: Path, stated_size: Size, source: Path) -> Size:
    """Return the size that `source` states for an image. If it states none, read the size from `file`."""
    if min(stated_size) <= 0:
        return read_upright_size(file)
    if stated_size[0] * stated_size[1] > MAX_PIXELS:
        raise DataError(
            f"{source} gives {file.name} more than {MAX_PIXELS:,} pixels. Correct its size, or downscale the image."
        )
    return stated_size


def build_records(raws: Sequence[RawAnnotations], class_names: list[str], problems: Problems) -> list[Record]:
    """Build the records of one split, and add each repair to `problems`."""
    image_ids = iter(assign_unique_ids([id_ for raw in raws for id_ in raw.image_ids or [None] * len(raw.files)]))
    label_by_name = {name: label for label, name in enumerate(class_names)}
    records = []
    for raw in raws:
        label_map = np.array([label_by_name[name] for name in _normalize_class_names(raw)], np.int64)
        if raw.image_labels:
            pairs = zip(raw.files, label_map[raw.image_labels].tolist(), strict=True)
            records += [Record(file, next(image_ids), label=label) for file, label in pairs]
        else:
            records += _build_detection_records(raw, [next(image_ids) for _ in raw.files], label_map, problems)
    first_records: dict[str, Record] = {}
    repeats = [record.file for record in records if first_records.setdefault(str(record.file), record) is not record]
    problems.add_all("images listed more than once in a split", repeats)
    return records


def read_split_fields(
    entries: Sequence[Mapping[str, Any]], source: Path, problems: Problems
) -> tuple[list[str], list[str | None]]:
    """Find the field with each image's split name, or else flags such as `is_valid` and `is_test`.

    Returns:
        The names of the fields that were used, and each entry's split, which is None if it states none.

    Raises:
        DataError: If a field mixes split names with other values.
    """
    field_names = sorted(set().union(*entries))
    for name in [
        *filter(field_names.__contains__, SPLIT_FIELDS),
        *filter(_POSSIBLE_SPLIT_FIELD.fullmatch, field_names),
    ]:
        values = ["" if entry.get(name) is None else str(entry[name]).strip() for entry in entries]
        splits = list(map(parse_split_name, values))
        unknown_values = [value for value, split in zip(values, splits, strict=True) if value and not split]
        if sum(map(bool, splits)) > (0 if name in SPLIT_FIELDS else len(unknown_values)):
            if unknown_values:
                raise DataError(
                    f"{source} has {unknown_values[0][:40]!r} in the field {name!r}. Use train, val or test."
                )
            problems.add_all(f"images with an empty {name!r} field, not moved to a split", [source] * values.count(""))
            return [name], splits
    for name in field_names:  # A field that a reader otherwise skips, such as VOC's `folder`, may state splits too.
        splits = list(takewhile(bool, (parse_split_name(str(entry.get(name))) for entry in entries)))
        if len(splits) == len(entries) and len(set(splits)) > 1:
            problems.add("fields that contain split names, not read", f"{name[:40]!r} in {source}", key=name)
    return _read_split_flags(entries, field_names)


def _read_split_flags(
    entries: Sequence[Mapping[str, Any]], field_names: list[str]
) -> tuple[list[str], list[str | None]]:
    used_names, flags_by_split = [], {}
    for name in field_names:
        if name.startswith("is_") and (split := parse_split_name(name[3:].removesuffix("_image"))) in SPLITS:
            flags = [parse_flag(entry.get(name)) for entry in entries]
            # If it is mostly true, `is_valid` more likely marks usable images than validation images.
            is_split_flag = None not in flags and (split != "val" or 2 * flags.count(True) <= len(flags))
            if is_split_flag and split not in flags_by_split:
                used_names.append(name)
                flags_by_split[split] = flags
    default_split = "test" if "train" in flags_by_split else "train" if flags_by_split else None
    splits: list[str | None] = [default_split] * len(entries)
    for split in SPLITS:  # A held-out split overrides `train`.
        for index in compress(count(), flags_by_split.get(split, ())):
            splits[index] = split
    return used_names, splits


def apply_split_fields(raws: Sequence[RawAnnotations], splits: RecordsBySplit, problems: Problems) -> RecordsBySplit:
    """Move training images to the splits that `image_splits` states."""
    assignments: SplitAssignments = {}
    for raw in raws:
        for file, split in zip(raw.files, raw.image_splits, strict=False):
            if split:
                assignments.setdefault(file, {})[split] = raw.source
    return apply_split_assignments(splits, assignments, problems) if assignments else splits


def apply_split_assignments(
    splits: RecordsBySplit, assignments: SplitAssignments, problems: Problems
) -> RecordsBySplit:
    """Move training images to the val or test split that lists them, unless the layout already provides that split."""
    new_splits = {split for split in SPLITS[1:] if not splits.get(split)}
    result: RecordsBySplit = {split: [] for split in SPLITS}
    for split, records in splits.items():
        for record in records:
            listed = assignments.get(record.file, {})
            if split == "train" and (targets := new_splits & listed.keys()):
                targets |= {"train"} & listed.keys()  # `remove_split_overlap` resolves and reports this conflict.
            else:
                targets = {split}
                if conflicts := sorted(listed.keys() - {split, "trainval"}):
                    example = f"{record.file} in {split}, which {listed[conflicts[0]]} lists as {conflicts[0]}"
                    problems.add("images that a list assigns to another split than the layout, not moved", example)
            for target in targets:
                result[target].append(record)
    return remove_split_overlap(result, problems)


def remove_split_overlap(splits: RecordsBySplit, problems: Problems) -> RecordsBySplit:
    """Remove the files of val and test from train. A split that contains all of train is dropped instead."""
    splits = dict(splits)
    for split in SPLITS[1:]:
        if splits.get("train") and splits.get(split):
            held_out = {str(record.file) for record in splits[split]}
            leaked = [record.file for record in splits["train"] if str(record.file) in held_out]
            if len(leaked) == len(splits["train"]):
                problems.add_all(f"{split} repeats the training images and was dropped", leaked)
                del splits[split]
            elif leaked:
                problems.add_all(f"images in both train and {split}, dropped from train", leaked)
                splits["train"] = [record for record in splits["train"] if str(record.file) not in held_out]
    return splits


def _build_detection_records(
    raw: RawAnnotations, image_ids: list[int], label_map: np.ndarray, problems: Problems
) -> list[Record]:
    sizes = [resolve_image_size(file, size, raw.source) for file, size in zip(raw.files, raw.sizes, strict=True)]
    image_indices, labels = np.array(raw.image_indices, np.int64), label_map[np.array(raw.labels, np.int64)]
    boxes, is_valid = _repair_boxes(raw, np.reshape(sizes, (-1, 2))[image_indices], problems)
    _report_repeated_boxes(raw, np.column_stack([image_indices, boxes]), labels, is_valid, problems)

    rows = np.flatnonzero(is_valid)[np.argsort(image_indices[is_valid], kind="stable")]
    boxes, labels = boxes[rows], labels[rows]
    crowd = np.array(raw.crowd, bool)[rows] if len(raw.crowd) else np.zeros(len(rows), bool)
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
    if len(raw.areas):
        stated_areas = raw.areas[rows]
        areas = np.where((stated_areas > 0) & (stated_areas <= MAX_PIXELS), stated_areas, areas).astype(np.float32)
    segmentations = tuple(np.fromiter(raw.segmentations, object)[rows]) if raw.segmentations else ()
    extras = tuple(np.fromiter(raw.extras, object)[rows]) if any(raw.extras) else ()
    captions = raw.captions or [None] * len(sizes)
    offsets = np.searchsorted(image_indices[rows], np.arange(len(sizes) + 1)).tolist()
    return [
        Record(
            *(file, image_id, size, boxes[span], labels[span], crowd[span], areas[span]),
            segmentations=LazySegmentations(segmentations[span]) if any(segmentations[span]) else (),
            caption=caption,
            extras=extras[span] if any(extras[span]) else (),
        )
        for file, image_id, size, caption, span in zip(
            raw.files, image_ids, sizes, captions, map(slice, offsets, offsets[1:]), strict=True
        )
    ]


def _repair_boxes(raw: RawAnnotations, image_sizes: np.ndarray, problems: Problems) -> tuple[np.ndarray, np.ndarray]:
    """Return the boxes with ordered corners, clipped to `image_sizes`, and whether each still has an area."""
    stated = np.asarray(raw.boxes, float).reshape(-1, 4)
    if raw.has_pixel_coordinates:
        _check_pixel_units(raw, stated, problems)
        _check_orientation(raw, stated, image_sizes)
    ordered = np.hstack([np.minimum(stated[:, :2], stated[:, 2:]), np.maximum(stated[:, :2], stated[:, 2:])])
    boxes = ordered.clip(0, np.tile(image_sizes, 2)).astype(np.float32)
    is_valid = np.isfinite(stated).all(1) & (boxes[:, 2:] > boxes[:, :2]).all(1)
    is_reversed = is_valid & (ordered != stated).any(1)
    if is_reversed.sum() > max(1, _MAX_REVERSED_FRACTION * len(boxes)):
        raise DataError(
            f"{is_reversed.sum()} of {len(boxes)} boxes have reversed corners or a negative size, such as one on "
            f"{raw.describe_box(int(is_reversed.argmax()))}. Check the order and meaning of their four coordinates."
        )
    for description, is_affected in {
        "boxes with reversed corners or a negative size, reordered": is_reversed,
        "boxes clipped to their image": is_valid & (np.abs(boxes - ordered) > _CLIP_TOLERANCE).any(1),
        "boxes with no area inside their image, dropped": ~is_valid,
    }.items():
        if is_affected.any():
            problems.add(description, raw.describe_box(int(is_affected.argmax())), int(is_affected.sum()))
    return boxes, is_valid


def _report_repeated_boxes(
    raw: RawAnnotations, positions: np.ndarray, labels: np.ndarray, is_valid: np.ndarray, problems: Problems
) -> None:
    """Report the boxes that repeat an earlier one. `positions` has each box's image index and corners.

    They are kept, because stored samples are keyed by all boxes of their image, and stored masks by row.
    """
    # Equal rows have equal hashes, so only the few rows that share a hash are compared exactly.
    hashes = (positions * np.sqrt([2, 3, 5, 7, 11])).sum(1)
    sorted_hashes, first_labels = np.sort(hashes), dict[bytes, int]()
    is_candidate = is_valid & np.isin(hashes, sorted_hashes[1:][np.diff(sorted_hashes) == 0])
    for index in np.flatnonzero(is_candidate).tolist():
        if (position := positions[index].tobytes()) not in first_labels:
            first_labels[position] = labels[index]
        elif first_labels[position] == labels[index]:
            problems.add("duplicate boxes, all kept", raw.describe_box(index))
        else:
            problems.add("identical boxes with different classes, all kept", raw.describe_box(index))


def _check_pixel_units(raw: RawAnnotations, boxes: np.ndarray, problems: Problems) -> None:
    """Detect normalized coordinates, which as pixels give subpixel boxes in the top left corner."""
    rows = np.flatnonzero((boxes[:, 2] <= 2) & (boxes[:, 3] <= 2))
    sides = boxes[rows, 2:] - boxes[rows, :2]
    subpixel_rows = rows[((sides > 0) & (sides <= 1.01)).all(1) & (boxes[rows] % 1 > 0).any(1)]
    files = [raw.files[raw.image_indices[row]] for row in subpixel_rows]
    if len(files) > len(boxes) / 100:
        raise DataError(
            f"{raw.source} has {len(files)} box(es) smaller than a pixel, such as on {files[0].name}. They look like "
            "relative coordinates, from 0 to 1. Multiply them by the image's width and height."
        )
    problems.add_all("boxes smaller than a pixel in the top left corner, kept", files)


def _check_orientation(raw: RawAnnotations, boxes: np.ndarray, image_sizes: np.ndarray) -> None:
    """Detect tools that state an EXIF-rotated image's stored size, but annotate the upright image."""
    (right, bottom), (widths, heights) = 0.98 * boxes[:, 2:].T - 1, image_sizes.T
    fits_only_transposed = ((right > widths) | (bottom > heights)) & (right <= heights) & (bottom <= widths)
    for file, row in {raw.files[raw.image_indices[row]]: row for row in np.flatnonzero(fits_only_transposed)}.items():
        if file.is_absolute() and has_transposed_orientation(file):  # A Dataset's item may have only a name.
            width, height = image_sizes[row]
            raise DataError(
                f"{raw.source} has {file.name} as {width}x{height}, but a box fits only {height}x{width}, and the "
                "image has an EXIF orientation. State the width and height at which each such image was annotated."
            )


def assign_unique_ids(stated_ids: list[int | None]) -> list[int]:
    """Keep each stated image id, and replace a missing or repeated one with an id above the highest."""
    new_ids = count(max((id_ for id_ in stated_ids if id_ is not None), default=0) + 1)
    ids: dict[int, None] = {}
    for id_ in stated_ids:
        ids[next(new_ids) if id_ is None or id_ in ids else id_] = None
    return list(ids)


def _normalize_class_names(raw: RawAnnotations) -> list[str]:
    """Normalize whitespace and Unicode composition, so that names that look identical are equal."""
    names = [unicodedata.normalize("NFC", " ".join(name.split())) for name in raw.class_names]
    if not all(names):
        raise DataError(f"A class of {raw.source} has an empty name. Name it.")
    return names


def _fold_class_name(name: str) -> str:
    """Discard the differences that are usually typing errors: case, separators, control characters, a final period."""
    printable_name = "".join(filter(str.isprintable, unicodedata.normalize("NFKC", name)))
    return printable_name.casefold().replace("_", " ").replace("-", " ").rstrip(".")


def _get_sort_key(category_id: CategoryId) -> tuple[bool, int, str]:
    """Sort numeric ids first and by value, even if they are strings."""
    text = str(category_id)
    is_number = text.removeprefix("-").isdecimal() and len(text) < 20
    return not is_number, int(text) if is_number else 0, text
