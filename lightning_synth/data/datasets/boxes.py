"""Parses the detection targets of Datasets, and infers the format of boxes that do not state one."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torchvision import tv_tensors
from torchvision.transforms.v2.functional import convert_bounding_box_format

from lightning_synth.data.annotations import ROTATION_FIELDS, reject_rotation_fields, report_unread_fields
from lightning_synth.data.datasets.items import (
    IMAGE_KEYS,
    LABEL_KEYS,
    DatasetAnnotations,
    ItemError,
    describe_value,
    find_key,
    parse_label,
)
from lightning_synth.data.images import Size
from lightning_synth.data.masks import encode_mask
from lightning_synth.data.record import Problems
from lightning_synth.errors import DataError

_FORMATS = ("xyxy", "xywh", "cxcywh")
BOX_KEYS = (*_FORMATS, "boxes", "bbox", "bboxes", "box")
_CROWD_KEYS = ("iscrowd", "is_crowd", "difficult")
_AREA_KEYS = ("area", "areas")
# The keys that are interpreted, or that cannot affect a box, a class or a split. Any other is reported.
_KNOWN_KEYS = {
    *(*BOX_KEYS, *LABEL_KEYS, *IMAGE_KEYS, *_CROWD_KEYS, *_AREA_KEYS, *ROTATION_FIELDS, "masks", "segmentation"),
    *("id", "image_id", "bbox_id", "file_name", "width", "height", "size", "orig_size", "keypoints", "num_keypoints"),
}
_MIN_BOXES_FOR_INFERENCE = 8  # Fewer boxes can fit a wrong format by chance.
_FORMAT_HINT = "Rename the boxes' key or column to `xyxy`, `xywh` or `cxcywh`, or use tv_tensors.BoundingBoxes."


def add_target(raw: DatasetAnnotations, target: Any, key_formats: Mapping[str, str], problems: Problems) -> None:
    """Append the objects of the last image in `raw`.

    Args:
        raw: The annotations to extend.
        target: A dict of columns, a list with one dict per object, or the XML tree of `VOCDetection`.
        key_formats: The box format that a key such as `bbox` has in this type of Dataset.
        problems: Receives the keys that are not read.
    """
    try:
        columns = to_columns(target)
        image_ids = get_column(columns, "image_id")
        raw.image_ids.append(image_ids[0] if image_ids and isinstance(image_ids[0], int) else None)
        if columns.keys() - {"image_id"}:  # torchvision omits the other keys if an image has no objects.
            _add_objects(raw, columns, key_formats)
    except (LookupError, TypeError, ValueError) as error:
        raise ItemError(f"has an invalid target ({describe_value(error)}). Return `boxes` and `labels`.") from error
    for key in columns.keys() & ROTATION_FIELDS:
        for value in get_column(columns, key):
            reject_rotation_fields({key: value}, raw.source)
    report_unread_fields([{str(key): value for key, value in columns.items()}], _KNOWN_KEYS, raw.source, problems)


def to_columns(target: Any) -> Mapping[str, Any]:
    """Convert a detection target to a dict of columns, with one value per object."""
    if isinstance(target, list | tuple) and all(isinstance(row, Mapping) for row in target):
        return {key: [row.get(key) for row in target] for key in {key for row in target for key in row}}
    if not isinstance(target, Mapping):
        raise _build_target_error(target)
    if "annotation" in target and "boxes" not in target:
        return _convert_voc_objects(target["annotation"]["object"])
    return target


def get_column(columns: Mapping, *keys: str) -> list:
    """Return the column of the first of `keys` that exists, as a list."""
    return _to_list(columns.get(find_key(columns, keys)))


def convert_boxes_to_xyxy(raws: Sequence[DatasetAnnotations], problems: Problems) -> None:
    """Convert the boxes to XYXY in pixels. An unknown format is inferred from the boxes of all Datasets together."""
    formats = [box_format for raw in raws for box_format in raw.box_formats]
    boxes = np.array([box for raw in raws for box in raw.boxes], float)
    areas = np.array([area for raw in raws for area in raw.areas], float)
    limits = np.array([raw.sizes[index] * 2 for raw in raws for index in raw.image_indices])
    for stated_format in dict.fromkeys(formats):
        rows = np.array([box_format == stated_format for box_format in formats])
        boxes[rows], areas[rows] = _convert_group(boxes[rows], areas[rows], limits[rows], stated_format, problems)
    start = 0
    for raw in raws:
        end = start + len(raw.boxes)
        raw.boxes, raw.areas, start = boxes[start:end], areas[start:end], end


def _add_objects(raw: DatasetAnnotations, columns: Mapping[str, Any], key_formats: Mapping[str, str]) -> None:
    box_key, label_key, size = find_key(columns, BOX_KEYS), find_key(columns, LABEL_KEYS), raw.sizes[-1]
    if not (box_key and label_key):
        raise _build_target_error(columns)
    boxes, box_format = columns[box_key], box_key if box_key in _FORMATS else key_formats.get(box_key)
    if isinstance(boxes, tv_tensors.BoundingBoxes):
        boxes, box_format = _convert_bounding_boxes(boxes, size), "xyxy"
    boxes = np.array(_to_list(boxes), float)
    if boxes.size and (boxes.ndim > 2 or boxes.shape[-1] != 4):
        raise ItemError(f"has boxes of shape {boxes.shape}. Return the shape (N, 4).")
    count = boxes.size // 4
    labels = [parse_label(label) for label in get_column(columns, label_key)]
    crowd = [bool(int(flag or 0)) for flag in get_column(columns, *_CROWD_KEYS)] or [False] * count
    areas = get_column(columns, *_AREA_KEYS) or [None] * count
    masks = _encode_masks(columns["masks"], size) if "masks" in columns else get_column(columns, "segmentation")
    masks = masks or [None] * count
    object_columns: dict[str, Any] = {"labels": labels, "crowd flags": crowd, "areas": areas, "masks": masks}
    for name, column in object_columns.items():
        if len(column) != count:
            raise ItemError(f"has {count} boxes but {len(column)} {name}. Return one for each box.")
    raw.image_indices += [len(raw.files) - 1] * count
    raw.boxes += boxes.reshape(-1, 4).tolist()
    raw.box_formats += [box_format] * count
    raw.dataset_labels += labels
    raw.crowd += crowd
    raw.areas += areas
    raw.segmentations += masks


def _build_target_error(target: Any) -> ItemError:
    return ItemError(f"has {describe_value(target)} as its target. For detection, return `boxes` and `labels`.")


def _to_list(values: Any) -> list:
    if isinstance(values, torch.Tensor | np.ndarray | np.generic):
        values = values.tolist()
    if isinstance(values, list | tuple):
        return [value.tolist() if isinstance(value, torch.Tensor) else value for value in values]
    return [] if values is None else [values]


def _convert_bounding_boxes(boxes: tv_tensors.BoundingBoxes, size: Size) -> torch.Tensor:
    """Convert to XYXY. A rotated box becomes the axis-aligned box that encloses it."""
    if tuple(boxes.canvas_size) != size[::-1]:
        raise ItemError(
            f"is {size[0]}x{size[1]}, but its boxes have the `canvas_size` {tuple(boxes.canvas_size)}. "
            "Set it to (height, width), and transform the image and its boxes together."
        )
    values = boxes.as_subclass(torch.Tensor).double()
    if not tv_tensors.is_rotated_bounding_format(boxes.format):
        return convert_bounding_box_format(values, boxes.format, tv_tensors.BoundingBoxFormat.XYXY)
    points = convert_bounding_box_format(values, boxes.format, tv_tensors.BoundingBoxFormat.XYXYXYXY).view(-1, 4, 2)
    return torch.cat([points.amin(1), points.amax(1)], 1)


def _encode_masks(masks: Any, size: Size) -> list[dict[str, Any]]:
    arrays = [np.asarray(mask) > 0.5 for mask in (() if masks is None else masks)]
    if shape := next((array.shape for array in arrays if array.shape[-2:] != size[::-1]), None):
        raise ItemError(f"is {size[0]}x{size[1]}, but has a mask of shape {shape}. Return masks as (N, height, width).")
    return [encode_mask(array.reshape(size[::-1])) for array in arrays]


def _convert_voc_objects(entries: Sequence[Mapping]) -> dict[str, Any]:
    rows = [(entry, box) for entry in entries for box in _to_list(entry["bndbox"])]
    boxes = np.array([[box[key] for key in ("xmin", "ymin", "xmax", "ymax")] for _, box in rows], float).reshape(-1, 4)
    has_area = (boxes[:, 2:] > boxes[:, :2]).all(1, keepdims=True)
    boxes[:, :2] -= boxes[:, :2].clip(0, 1) * has_area  # VOC counts pixels from 1, though some tools write 0.
    crowd = [str(entry.get("difficult")).lower() in ("1", "true") for entry, _ in rows]
    return {"xyxy": boxes, "labels": [entry["name"] for entry, _ in rows], "iscrowd": crowd}


def _convert_group(
    boxes: np.ndarray, areas: np.ndarray, limits: np.ndarray, stated_format: str | None, problems: Problems
) -> tuple[np.ndarray, np.ndarray]:
    """Return the XYXY boxes and the areas in pixels. `limits` has each box's image size as (w, h, w, h)."""
    is_normalized = bool(np.all(~(np.abs(boxes) > 1.5)) and np.any(boxes % 1 > 0))
    if is_normalized:
        boxes, areas = boxes * limits, np.where(areas <= 1, areas * limits[:, :2].prod(1), areas)
    box_format = stated_format or _infer_format(boxes, areas, limits, is_normalized, problems)
    if stated_format == "xyxy" and is_normalized and _count_invalid_boxes(boxes, limits):
        raise DataError(f"The Dataset's boxes are fractions of their images, and not XYXY. {_FORMAT_HINT}")

    # `build_records` repairs a few invalid boxes. Many of them indicate a wrong format.
    corners = _to_xyxy(boxes, box_format)
    reversed_count = (_compute_sides(corners) < 0).any(1).sum()
    outside_count = (corners > 1.25 * limits).any(1).sum()
    if reversed_count > max(1, len(corners) // 3):
        raise DataError(
            f"{reversed_count} of the Dataset's boxes end before they start as {box_format}. {_FORMAT_HINT}"
        )
    if outside_count > max(2, len(corners) // 2):
        raise DataError(
            f"{outside_count} of the Dataset's {len(corners)} boxes extend far outside their images as {box_format}. "
            f"If the images are resized, resize the boxes too. Otherwise: {_FORMAT_HINT}"
        )
    return corners, areas


def _infer_format(
    boxes: np.ndarray, areas: np.ndarray, limits: np.ndarray, is_normalized: bool, problems: Problems
) -> str:
    """Return the format in which the boxes match their stated areas and lie inside their images."""
    corners = {name: _to_xyxy(boxes, name) for name in _FORMATS}
    invalid_counts = {name: _count_invalid_boxes(corners[name], limits) for name in _FORMATS}
    area_matches = [
        name for name in _FORMATS if np.isclose(_compute_sides(corners[name]).prod(1), areas, 0.02).mean() > 0.9
    ]
    candidates = area_matches or _FORMATS
    if not is_normalized and "xywh" in candidates and invalid_counts["xywh"] < 3:  # CXCYWH in pixels is very rare.
        candidates = [name for name in candidates if name != "cxcywh"]
    min_count = min(invalid_counts[name] for name in candidates)
    matches = [name for name in candidates if invalid_counts[name] <= min_count + len(boxes) // 50]
    if min_count > max(1, len(boxes) // 3):
        description = " or ".join(candidates) + (", which their `area` implies" if area_matches else "")
        raise DataError(
            f"{min_count} of the Dataset's {len(boxes)} boxes do not fit their images as {description}. {_FORMAT_HINT}"
        )
    if len(matches) == 1:
        return matches[0]
    if is_normalized or "xywh" not in matches or len(np.unique(boxes, axis=0)) >= _MIN_BOXES_FOR_INFERENCE:
        raise DataError(f"The Dataset's boxes could be {' or '.join(matches)}. {_FORMAT_HINT}")
    problems.add("boxes too few to infer their format, read as XYWH (name them `xyxy` if not)", boxes[0], len(boxes))
    return "xywh"


def _to_xyxy(boxes: np.ndarray, box_format: str) -> np.ndarray:
    if box_format == "xyxy":
        return boxes
    start = boxes[:, :2] - (boxes[:, 2:] / 2 if box_format == "cxcywh" else 0)
    return np.hstack([start, start + boxes[:, 2:]])


def _compute_sides(corners: np.ndarray) -> np.ndarray:
    return corners[:, 2:] - corners[:, :2]


def _count_invalid_boxes(corners: np.ndarray, limits: np.ndarray) -> int:
    """Count the XYXY boxes that are empty, or that extend more than 1% beyond their image."""
    tolerance = 1 + limits / 100
    is_outside = ((corners < -tolerance) | (corners > limits + tolerance)).any(1)
    return int(((_compute_sides(corners) <= 0).any(1) | is_outside).sum())
