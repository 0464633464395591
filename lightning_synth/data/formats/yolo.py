"""The YOLO reader: one text file per image, with a row of normalized coordinates per box or polygon."""

import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lightning_synth.data.annotations import RawAnnotations
from lightning_synth.data.formats import yolo_layout as layout
from lightning_synth.data.images import Size, read_upright_size
from lightning_synth.data.masks import is_rectangle
from lightning_synth.data.parsing import read_lines
from lightning_synth.data.record import Problems
from lightning_synth.data.scan import (
    Scan,
    build_missing_images_error,
    find_image_directory,
    find_images,
    find_literal_path,
)
from lightning_synth.errors import DataError

LAYOUT_DESCRIPTION = "YOLO (data.yaml, or .txt label files)"
SUFFIXES = (".txt", *layout.CONFIG_SUFFIXES)
find_sources = layout.find_sources

_KeypointShape = tuple[int, int]
"""The number of keypoints per object, and the number of values per keypoint."""
_ImageLabelPairs = list[tuple[Path, Path | None]]
"""Each image with its label file."""
_BOX_LENGTH = 4
_VISIBLE = 2  # The flag of COCO and Ultralytics, where 0 is unlabeled and 1 is occluded.
_EXTRA_VALUES = "rows with values after the coordinates, read as a confidence or a track id"


class _LabelRow(NamedTuple):
    """One line of a label file."""

    category_id: int
    values: list[float]
    file: Path
    line_number: int
    ends_in_integer: bool = False
    """Whether the last value has no decimal point, as track ids do and coordinates rarely do."""

    def build_error(self, hint: str) -> DataError:
        text = read_lines(self.file)[self.line_number][:60]
        return DataError(f"{self.file}, line {self.line_number} is {text!r}. {hint}")


def _read_rows(file: Path, problems: Problems) -> list[_LabelRow]:
    rows = []
    for line_number, line in read_lines(file).items():
        if "#" in line:  # A comment may be a header that gives the columns another meaning.
            problems.add("comments in label files, not read", f"{file}, line {line_number}")
        if not (tokens := line.partition("#")[0].split()):
            continue
        try:
            category_id, *values = map(float, tokens)
        except ValueError:
            category_id, values = -1.0, []
        if len(values) < _BOX_LENGTH or category_id < 0 or not category_id.is_integer():
            hint = "Write `class x y width height` or a polygon, as in `0 0.5 0.5 ...`."
            raise _LabelRow(0, [], file, line_number).build_error(hint)
        rows.append(_LabelRow(int(category_id), values, file, line_number, tokens[-1].isdecimal()))
    return rows


def _infer_keypoint_shape(rows: Sequence[_LabelRow]) -> _KeypointShape | None:
    """Recognize undeclared pose rows by their visibility flags.

    Raises:
        DataError: If the rows have no flags, and are plausible both as keypoints and as polygons.
    """
    long_rows = [row for row in rows if len(row.values) > _BOX_LENGTH + 1]
    lengths = {len(row.values) for row in long_rows}
    if len(lengths) != 1 or lengths == {_BOX_LENGTH + 2}:  # `_strip_extra_values` decides on two extra values.
        return None
    values = np.array([row.values for row in long_rows])
    boxes, remainder = values[:, :_BOX_LENGTH], values[:, _BOX_LENGTH:]
    shapes = [(remainder.shape[1] // size, size) for size in (3, 2) if remainder.shape[1] % size == 0]
    for shape in shapes:
        points = remainder.reshape(-1, *shape)
        has_flags = shape[1] == 3 and np.isin(points[..., 2], range(_VISIBLE + 1)).all()
        if has_flags and (len(shapes) == 1 or (points[..., 2] == _VISIBLE).any()):
            return shape
        if not has_flags and _are_polygons(values):
            continue
        centers, sizes, xy = boxes[:, None, :2], boxes[:, None, 2:], points[..., :2]
        is_inside = (np.abs(xy - centers) <= 0.6 * sizes).all(2) | (xy <= 0).all(2)
        if (_are_inside_image(boxes) & (has_flags | (is_inside.mean(1) >= 0.7))).mean() >= 0.8:
            raise long_rows[0].build_error(
                f"It could be a polygon, or a box with keypoints. Add `task: segment` or `kpt_shape: {list(shape)}` "
                "to data.yaml."
            )
    return None


def _strip_extra_values(
    rows: Sequence[_LabelRow], task: str | None, shape: _KeypointShape | None, problems: Problems
) -> None:
    """Remove the confidences and track ids that Ultralytics appends to predictions, and report them.

    Raises:
        DataError: If such values could also be an angle or a polygon's last point, and `task` does not decide.
    """
    if task != "detect":
        _reject_angles([row for row in rows if len(row.values) == _BOX_LENGTH + 1], task)
    is_tracked = not shape and _have_track_ids([row for row in rows if len(row.values) > _BOX_LENGTH + 1], task)
    pose_length = _BOX_LENGTH + math.prod(shape) if shape else None
    for row in rows:
        if len(row.values) == _BOX_LENGTH + 1 or len(row.values) - 1 == pose_length:
            del row.values[-1]
        elif is_tracked and len(row.values) > _BOX_LENGTH:
            del row.values[-2:]
        else:
            continue
        problems.add(_EXTRA_VALUES, row.file)
    if not shape:
        _report_possible_tracks([row for row in rows if len(row.values) > _BOX_LENGTH], problems)


def _report_possible_tracks(polygon_rows: Sequence[_LabelRow], problems: Problems) -> None:
    """Report polygons that end like a track: all of them, or triangles that also start like a box."""
    suspects = [row for row in polygon_rows if row.ends_in_integer and row.values[-1] >= 1]
    if len(suspects) < len(polygon_rows):
        triangles = [row for row in suspects if len(row.values) == _BOX_LENGTH + 2]
        suspects = [row for row in triangles if _are_inside_image(np.array([row.values[:_BOX_LENGTH]])).all()]
    description = "rows whose last two numbers may be a confidence and a track id, read as a polygon's point"
    problems.add_all(description, [f"{row.file}, line {row.line_number}" for row in suspects])


def _convert_to_pixels(
    row: _LabelRow, size: Size, shape: _KeypointShape | None
) -> tuple[list[float], list[float], list[float]]:
    """Return a row's XYXY box, polygon and COCO keypoints. The last two may be empty."""
    (width, height), values, keypoints = size, row.values, []
    if shape and len(values) > _BOX_LENGTH:
        if len(values) != _BOX_LENGTH + math.prod(shape):
            raise row.build_error(f"That is not a box and the keypoints of `kpt_shape: {list(shape)}`. Correct either.")
        for start in range(_BOX_LENGTH, len(values), shape[1]):
            x, y, *flag = values[start : start + shape[1]]
            visibility = flag[0] if flag else _VISIBLE * (min(x, y) >= 0 < max(x, y))
            visibility = int(visibility) if visibility % 1 == 0 else visibility
            keypoints += [round(x * width, 4), round(y * height, 4), visibility]
        values = values[:_BOX_LENGTH]
    if len(values) % 2:
        raise row.build_error("Write `class x y width height` or a polygon, or give `kpt_shape` in data.yaml.")
    if not all(-1 <= value < 2 for value in values):
        raise row.build_error("Write coordinates as fractions of the image's size, from 0 to 1.")
    if len(values) == _BOX_LENGTH:
        x, y, box_width, box_height = values
        left, top, right, bottom = x - box_width / 2, y - box_height / 2, x + box_width / 2, y + box_height / 2
        return [left * width, top * height, right * width, bottom * height], [], keypoints
    xs, ys = [x * width for x in values[::2]], [y * height for y in values[1::2]]
    return [min(xs), min(ys), max(xs), max(ys)], [value for xy in zip(xs, ys, strict=True) for value in xy], []


def read(scan: Scan, source: Path, split: str, image_directory: Path | None) -> list[RawAnnotations]:
    """Read `source`, which is a config, a list of images, or a directory of images or labels."""
    if source.suffix.lower() not in layout.CONFIG_SUFFIXES or source.is_dir():
        return _read_source(scan, source, split, image_directory, None)
    if not (paths := layout.read_declared_splits(scan, source).get(split)):
        raise DataError(f"{source} has no existing {split} path. Correct it, or give the labels in `annotations`.")
    return [raw for path in paths for raw in _read_source(scan, path, split, image_directory, source)]


def _read_source(
    scan: Scan, source: Path, split: str, image_directory: Path | None, explicit_config: Path | None
) -> list[RawAnnotations]:
    """Read a list or directory, as one `RawAnnotations` for each file of class names that applies to it."""
    pairs = (_pair_directory if source.is_dir() else _pair_list)(scan, source, split, image_directory)
    unlabeled = [image for image, file in pairs if file is None]
    scan.mark_read(source, *(file for _, file in pairs if file))
    if pairs and len(unlabeled) == len(pairs) and not _has_label_directory(scan, unlabeled[0]):
        if split != "test":
            raise DataError(f"The images of {source} have no label files. Give the label directory in `annotations`.")
        scan.problems.add("splits with no annotations, skipped", source)
        return []
    scan.problems.add_all("images with no label file, read as having no objects", unlabeled)
    shared_files = [file for file, count in Counter(file for _, file in set(pairs)).items() if file and count > 1]
    scan.problems.add_all("label files that match several images, applied to each", sorted(shared_files))

    groups: dict[Path | None, _ImageLabelPairs] = {}
    for image, file in pairs:
        directory = file.parent if file else scan.compute_once(layout.find_label_directory, image.parent)
        names_file = explicit_config or scan.compute_once(layout.find_names_file, directory)
        groups.setdefault(names_file, []).append((image, file))
    raws = [_read_labels(scan, source, group, names_file) for names_file, group in groups.items()]
    for raw, names_file in zip(raws, groups, strict=True):
        if names_file and names_file.suffix.lower() in layout.CONFIG_SUFFIXES:
            _check_name_lists(scan, raw, names_file, is_explicit=bool(explicit_config))
    return raws or [RawAnnotations(source)]


def _check_name_lists(scan: Scan, raw: RawAnnotations, config: Path, is_explicit: bool) -> None:
    """Compare the config's names with any list of names next to the labels, for the classes in use."""
    for directory, label in dict.fromkeys((raw.get_label_file(i).parent, label) for i, label in enumerate(raw.labels)):
        name_lists = scan.compute_once(layout.find_parent_name_lists, directory)
        if len(name_lists) != 1:  # Darknet ships several, such as `coco.names`. Unused ones are reported as not read.
            continue
        name_list = name_lists[0]
        category_id, name = int(raw.category_ids[label]), raw.class_names[label]
        listed_name = scan.compute_once(layout.read_class_names, name_list).get(category_id, name)
        if listed_name != name:
            conflict = f"class {category_id} is {listed_name!r} in {name_list}, but {name!r} in {config}"
            # Labeling tools write the list next to the labels, so a nested list may be the correct one.
            if not is_explicit and len(name_list.parts) > len(config.parts):
                raise DataError(f"The {conflict}. Make the two agree, or give the config in `annotations` to use it.")
            scan.problems.add("class lists that differ from the config, whose names are used", conflict)


def _read_labels(scan: Scan, source: Path, pairs: _ImageLabelPairs, names_file: Path | None) -> RawAnnotations:
    names = scan.compute_once(layout.read_class_names, names_file) if names_file else None
    settings = layout.read_settings(scan, names_file)
    indexed_rows = [
        (index, row) for index, (_, file) in enumerate(pairs) if file for row in _read_rows(file, scan.problems)
    ]
    rows = [row for _, row in indexed_rows]
    shape = layout.parse_keypoint_shape(settings, names_file)
    if not shape and settings.get("task") not in ("segment", "obb"):
        shape = _infer_keypoint_shape(rows)
    _strip_extra_values(rows, settings.get("task"), shape, scan.problems)

    raw = RawAnnotations(names_file or source, has_pixel_coordinates=False)
    raw.files, raw.label_files = [image for image, _ in pairs], [file for _, file in pairs]
    raw.sizes = list(map(read_upright_size, raw.files))
    if names is None:
        scan.problems.add("labels with no data.yaml or classes.txt, whose classes are named by number", source)
        names = {row.category_id: str(row.category_id) for row in rows}
    raw.category_ids, raw.class_names = list(names), list(names.values())
    label_by_id = {category_id: label for label, category_id in enumerate(names)}
    if shape:
        raw.class_extras = {label_by_id[id_]: layout.parse_skeleton(settings, id_, shape, names_file) for id_ in names}
    for image_index, row in indexed_rows:
        if (label := label_by_id.get(row.category_id)) is None:
            location = f"{row.file}, line {row.line_number}"
            raise DataError(f"{location} has class {row.category_id}, which {names_file} does not name. Add it.")
        box, polygon, keypoints = _convert_to_pixels(row, raw.sizes[image_index], shape)
        is_mask = bool(polygon) and not ("rectangles_are_boxes" in settings and is_rectangle(polygon))
        raw.image_indices.append(image_index)
        raw.labels.append(label)
        raw.boxes.append(box)
        raw.segmentations.append([polygon] if is_mask else None)
        if keypoints:  # The rows of a class with fewer keypoints than others are padded.
            keypoints = keypoints[: 3 * len(raw.class_extras[label]["keypoints"])]
        raw.extras.append({"keypoints": keypoints} if keypoints else None)
    return raw


def _pair_list(scan: Scan, source: Path, split: str, image_directory: Path | None) -> _ImageLabelPairs:
    lines = list(scan.read_lines(source).values())
    literal_paths = [None if image_directory else find_literal_path(scan, source.parent, line) for line in lines]
    unresolved = [(line,) for line, image in zip(lines, literal_paths, strict=True) if not image]
    resolved = iter(find_images(scan, unresolved, source, split, image_directory))
    images = [image or next(resolved) for image in literal_paths]
    return [(image, _find_label_file(scan, image)) for image in images]


def _pair_directory(scan: Scan, source: Path, split: str, image_directory: Path | None) -> _ImageLabelPairs:
    """Pair the files of `source`, which contains labels, images or both."""
    label_directory = layout.find_label_directory(scan, source)
    files = scan.list_files(label_directory, ".txt")
    directory = image_directory or layout.find_counterpart(scan, source, "labels", "images")
    if not scan.list_images(directory) and (stems := [(file.stem,) for file in files if layout.is_label_file(file)]):
        directory = find_image_directory(scan, stems, source, split)
    pairs = []
    for image in scan.list_images(directory):
        mirrored = scan.find_path(label_directory, [*image.parent.relative_to(directory).parts, f"{image.stem}.txt"])
        pairs.append((image, mirrored or _find_label_file(scan, image)))
    paired_files = {file for _, file in pairs}
    if orphans := [file.stem for file in files if file not in paired_files and layout.is_label_file(file)]:
        raise build_missing_images_error(scan, label_directory, orphans, directory)
    return pairs


def _find_label_file(scan: Scan, image: Path) -> Path | None:
    name, directory = f"{image.stem}.txt", scan.compute_once(layout.find_label_directory, image.parent)
    return scan.list_directory(directory).find_entry(name) or scan.list_directory(image.parent).find_entry(name)


def _has_label_directory(scan: Scan, image: Path) -> bool:
    return layout.find_label_directory(scan, image.parent) != image.parent


def _reject_angles(rows: Sequence[_LabelRow], task: str | None) -> None:
    """Raise `DataError` unless the fifth values are confidences or small integers, which are plausible track ids."""
    values = {row.values[_BOX_LENGTH] for row in rows}
    if task != "obb" and all(value.is_integer() and 0 <= value <= 2 * len(values) + 10 for value in values):
        return
    for row in rows:
        if not 0 <= row.values[_BOX_LENGTH] <= (0 if task == "obb" else 1):
            raise row.build_error(
                "If its last number is an angle, write the four corners. If not, add `task: detect` to data.yaml."
            )


def _have_track_ids(rows: Sequence[_LabelRow], task: str | None) -> bool:
    """Whether `rows`, which are longer than a box and one value, end in a confidence and a track id."""
    if not rows:
        return False
    have_two_extra_values = all(len(row.values) == _BOX_LENGTH + 2 for row in rows)
    end_in_ids = all(row.values[-1].is_integer() and row.values[-1] >= 1 and 0 <= row.values[-2] <= 1 for row in rows)
    if end_in_ids and any(row.values[-1] > 1 for row in rows):  # No coordinate is that large.
        return True
    if task in ("segment", "obb"):
        return False
    if task == "detect" and have_two_extra_values:
        return True
    boxes = np.array([row.values[:_BOX_LENGTH] for row in rows])
    start_like_boxes = have_two_extra_values and _are_inside_image(boxes).mean() >= 0.9
    if end_in_ids or start_like_boxes or all(row.ends_in_integer and row.values[-1] <= 1 for row in rows):
        raise rows[0].build_error(
            "Its last two numbers could be a point, or a confidence and a track id. In data.yaml, add `task: detect` "
            "for boxes, `task: segment` for polygons, or `kpt_shape` for keypoints."
        )
    return False


def _are_inside_image(boxes: np.ndarray) -> np.ndarray:
    """Whether each normalized (x, y, width, height) row is a box inside the image."""
    return (np.abs(boxes[:, :2] - 0.5) + boxes[:, 2:] / 2 <= 0.51).all(1)


def _are_polygons(values: np.ndarray) -> bool:
    """Whether the rows, as points, are oriented boxes or wind once around their centroids more often than by chance."""
    if values.shape[1] % 2:
        return False
    rows = np.unique(values, axis=0)
    points = rows[:, ::2] + 1j * rows[:, 1::2]
    points -= points.mean(1, keepdims=True)
    angles, point_count = np.angle(np.roll(points, -1, 1) * points.conj()), points.shape[1]
    winds_once = np.isclose(np.abs(angles.sum(1)), 2 * np.pi) & np.isclose(np.abs(angles).sum(1), 2 * np.pi)
    is_parallelogram = point_count == 4 and np.abs(points[:, 0] + points[:, 2]).max() < 0.002
    # Of the (n - 1)! cyclic orders of n points, 2 wind once.
    log_probability = len(rows) * (math.log(2) - math.lgamma(point_count))
    return bool(winds_once.mean() >= 0.9 and (is_parallelogram or log_probability < math.log(0.02)))
