"""Writer of Ultralytics' label files and data.yaml. Ultralytics requires the same row type throughout a data set."""

import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from lightning_synth.data.masks import compute_corners, compute_segmentation_box, is_box_mismatched, to_polygon
from lightning_synth.data.record import Catalog, Record

log = logging.getLogger(__name__)

IMAGE_DIRECTORY = "images/{split}"


def find_unsupported_labels(records: list[Record]) -> Iterator[tuple[str, Record]]:
    """Yield a description of the labels that YOLO cannot store, with each record that has them."""
    records = [record.select(~record.crowd) if record.crowd.any() else record for record in records]
    has_keypoints = any(_get_keypoints(record, row).size for record in records for row in range(len(record.extras)))
    for record in records:
        if any(map(_has_attributes, record.extras)):
            yield "attributes", record
        for box, segmentation in zip(record.boxes, record.segmentations, strict=False):
            if mask_bounds := compute_segmentation_box(segmentation, record.frame):
                if has_keypoints:
                    yield "masks together with keypoints", record
                elif is_box_mismatched(box, np.clip(mask_bounds, 0, record.frame * 2)):
                    yield "boxes that differ from their masks", record


def write_annotations(catalog: Catalog, directory: Path, source_names: Mapping[Record, str]) -> None:
    """Write a label file for each image, and data.yaml."""
    all_records = [record for records in catalog.splits.values() for record in records]
    if crowd_count := sum(int(record.crowd.sum()) for record in all_records):
        log.warning("YOLO cannot mark crowd or difficult boxes, so %d were omitted.", crowd_count)
    objects = [(record, row) for record in all_records for row in np.flatnonzero(~record.crowd).tolist()]
    keypoint_shape = _infer_keypoint_shape(catalog, [_get_keypoints(record, row) for record, row in objects])
    has_masks = any(
        record.segmentations and compute_segmentation_box(record.segmentations[row], record.frame)
        for record, row in objects
    )
    unmasked_count = 0
    for split, records in catalog.splits.items():
        (directory / "labels" / split).mkdir(parents=True)
        for record in records:
            lines = []
            for row in np.flatnonzero(~record.crowd).tolist():
                if not has_masks:
                    values = _normalize_box_and_keypoints(record, row, keypoint_shape)
                else:
                    polygon = to_polygon(record.segmentations[row], record.frame) if record.segmentations else None
                    unmasked_count += polygon is None
                    values = ((compute_corners(record.boxes[row]) if polygon is None else polygon) / record.frame).clip(
                        0, 1
                    )
                lines.append(" ".join([str(record.labels[row]), *(f"{value:.7f}" for value in values.ravel())]) + "\n")
            (directory / "labels" / split / f"{record.file.stem}.txt").write_text("".join(lines), "ascii")

    # Without a `path` key, Ultralytics resolves paths against this file. It requires a `val` key and 0-based classes.
    config: dict[str, Any] = {"train": None, "val": None}
    config |= {split: IMAGE_DIRECTORY.format(split=split) for split in catalog.splits}
    config |= {"names": dict(enumerate(catalog.class_names)), "category_ids": list(catalog.category_ids)}
    if keypoint_shape:
        config |= {"kpt_shape": list(keypoint_shape)} | _build_keypoint_config(catalog)
    if has_masks:
        config["task"] = "segment"
    if unmasked_count:
        config["rectangles_are_boxes"] = True
        log.warning("%d objects have no mask. Their polygon is their box: do not train masks on those.", unmasked_count)
    (directory / "data.yaml").write_text(yaml.safe_dump(config, sort_keys=False), "ascii")


def _has_attributes(extras: dict[str, Any] | None) -> bool:
    """Return whether any attribute is set. CVAT gives every object attributes whose values are false or 0."""
    attributes = (extras or {}).get("attributes")
    values = attributes.values() if isinstance(attributes, dict) else [attributes]
    return any(value and value not in ("False", "false", "0", "0.0") for value in values)


def _get_keypoints(record: Record, row: int) -> np.ndarray:
    extras = record.extras[row] if record.extras else None
    return np.array((extras or {}).get("keypoints", []), float).reshape(-1, 3)


def _infer_keypoint_shape(catalog: Catalog, keypoints: list[np.ndarray]) -> tuple[int, int] | None:
    """Return `kpt_shape`. Data without visibility flags gets them only if they must mark missing keypoints."""
    counts = set(map(len, keypoints))
    had_no_flags = any(extras.get("kpt_shape", [])[1:] == [2] for extras in catalog.class_extras.values())
    return (max(counts), 2 if had_no_flags and len(counts) == 1 else 3) if any(counts) else None


def _normalize_box_and_keypoints(record: Record, row: int, keypoint_shape: tuple[int, int] | None) -> np.ndarray:
    box_corners = record.boxes[row].reshape(2, 2) / np.array(record.frame, float)
    keypoint_count, values_per_keypoint = keypoint_shape or (0, 3)
    points = _get_keypoints(record, row) / (*record.frame, 1)
    points[(np.abs(points[:, :2] - 0.5) > 0.5).any(1)] = 0  # Ultralytics rejects an image with a point outside it
    padded = np.pad(points, [(0, keypoint_count - len(points)), (0, 0)])
    center, size = box_corners.mean(0), box_corners[1] - box_corners[0]
    return np.concatenate([center, size, padded[:, :values_per_keypoint].ravel()])


def _build_keypoint_config(catalog: Catalog) -> dict[str, Any]:
    config: dict[str, Any] = {}
    for label, name in enumerate(catalog.class_names):
        extras = catalog.class_extras.get(name, {})
        for coco_key, yolo_key in ("keypoints", "kpt_names"), ("skeleton", "skeletons"):
            if extras.get(coco_key):
                config.setdefault(yolo_key, {})[label] = extras[coco_key]
        if "flip_idx" in extras:
            config["flip_idx"] = extras["flip_idx"]
    return config
