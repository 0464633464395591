"""Selection of the real objects that can be pasted, and the statistics that pasting follows."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lightning_synth.data.parsing import LazySegmentations
from lightning_synth.data.record import Record

_MAX_INSTANCES = 40_000  # over all classes, which bounds the size of the cutout cache
_MIN_BOX_SIDE = 4  # in pixels
_BORDER_FRACTION = 0.004  # of the image's side. Annotators seldom extend a truncated object's box to the last pixel.
_MAX_OVERLAP_BY_BOX = 0.15  # the fraction of an object's box that neighbors may overlap
_MAX_OVERLAP_BY_MASK = 0.3
_MAX_ROWS_PER_COMPARISON = 64


class Instance(NamedTuple):
    """An annotated object: a row of a record's boxes."""

    record: Record
    row: int

    @property
    def longer_side(self) -> float:
        left, top, right, bottom = self.record.boxes[self.row].tolist()
        return max(right - left, bottom - top)


class ObjectStatistics(NamedTuple):
    """The statistics of the training labels that pasting uses."""

    instances: dict[int, list[Instance]]
    """The objects that can be pasted, by label. A class that has none has no entry."""
    relative_sizes: dict[int, np.ndarray]
    """The longer sides of each class's boxes, divided by `compute_mean_side` of their images."""
    object_counts: np.ndarray
    """The number of objects in each image that has any."""


def collect_object_statistics(
    records: Sequence[Record], has_segmenter: bool, limit: int | None = None
) -> ObjectStatistics:
    """Select the objects that are not truncated, tiny, crowds or overlapped by neighbors, and measure all objects.

    Args:
        records: The training images.
        has_segmenter: Whether objects without an annotated mask are also cut out by a mask.
        limit: The maximum number of instances of a class. By default, the classes share `_MAX_INSTANCES` evenly.
    """
    box_counts = np.array([len(record.boxes) for record in records])
    record_indices = np.repeat(np.arange(len(records)), box_counts)
    rows = np.arange(len(record_indices)) - np.repeat(np.cumsum(box_counts) - box_counts, box_counts)
    boxes, labels, crowd = (
        np.concatenate([getattr(record, name) for record in records]) for name in ("boxes", "labels", "crowd")
    )
    image_sizes = np.array([record.frame for record in records])[record_indices]
    box_sizes, margins = boxes[:, 2:] - boxes[:, :2], np.maximum(image_sizes * _BORDER_FRACTION, 0.5)
    is_untruncated = (boxes[:, :2] > margins).all(1) & (boxes[:, 2:] < image_sizes - margins).all(1)
    relative_sides = box_sizes.max(1, initial=0) / compute_mean_side(image_sizes.T)

    indices_by_label = np.flatnonzero(~crowd)[np.argsort(labels[~crowd], kind="stable")]
    classes, starts = np.unique(labels[indices_by_label], return_index=True)
    candidates, relative_sizes = {}, {}
    for label, indices in zip(classes.tolist(), np.split(indices_by_label, starts)[1:], strict=True):
        untruncated = indices[is_untruncated[indices]]
        relative_sizes[label] = relative_sides[untruncated if len(untruncated) else indices]
        shuffled = np.random.default_rng(label).permutation(untruncated)
        candidates[label] = shuffled[box_sizes[shuffled].min(1) >= _MIN_BOX_SIDE]

    # Check the candidates in batches of doubling size, until each class has enough isolated ones.
    limit = limit or math.ceil(_MAX_INSTANCES / max(len(classes), 1))
    is_isolated, start, stop = np.zeros(len(boxes), bool), 0, limit
    while batches := [
        indices[start:stop]
        for indices in candidates.values()
        if start < len(indices) and is_isolated[indices[:start]].sum() < limit
    ]:
        batch = np.sort(np.concatenate(batches))
        for indices in np.split(batch, np.flatnonzero(np.diff(record_indices[batch])) + 1):
            is_isolated[indices] = _check_isolation(records[record_indices[indices[0]]], rows[indices], has_segmenter)
        start, stop = stop, 2 * stop

    instances = {
        label: [Instance(records[record_indices[index]], int(rows[index])) for index in selected.tolist()]
        for label, indices in candidates.items()
        if len(selected := indices[is_isolated[indices]][:limit])
    }
    object_counts = np.bincount(record_indices[~crowd])
    return ObjectStatistics(instances, relative_sizes, object_counts[object_counts > 0])


def has_mask(record: Record, row: int) -> bool:
    """Return whether an object has a segmentation, without parsing it."""
    masks = record.segmentations
    return bool(masks and (masks.entries if isinstance(masks, LazySegmentations) else masks)[row])


def find_neighbors(boxes: np.ndarray, row: int, by_mask: bool) -> np.ndarray:
    """Return the rows of the objects that a cutout of `row` could contain pixels of."""
    overlaps = _compute_neighbor_overlaps(boxes, np.array([row]), np.array([by_mask]), np.arange(len(boxes)))
    return np.flatnonzero(overlaps[0])


def compute_mean_side(size: Any) -> Any:
    """Return the geometric mean of a width and a height."""
    return (size[0] * size[1]) ** 0.5


def compute_intersections(boxes: np.ndarray, other_boxes: np.ndarray) -> np.ndarray:
    """Return the (N, M) intersection areas of N and M XYXY boxes."""
    width = np.minimum(boxes[:, 2, None], other_boxes[:, 2]) - np.maximum(boxes[:, 0, None], other_boxes[:, 0])
    height = np.minimum(boxes[:, 3, None], other_boxes[:, 3]) - np.maximum(boxes[:, 1, None], other_boxes[:, 1])
    return np.maximum(width, 0) * np.maximum(height, 0)


def compute_areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])


def _check_isolation(record: Record, rows: np.ndarray, has_segmenter: bool) -> np.ndarray:
    """Return, for each of `rows`, whether its neighbors overlap it little enough for it to be pasted."""
    by_mask = np.array([has_segmenter or has_mask(record, row) for row in rows.tolist()])
    overlaps = _sum_neighbor_overlaps(record.boxes, rows, by_mask, np.arange(len(record.boxes)))
    fractions = overlaps / compute_areas(record.boxes[rows])
    return np.where(by_mask, fractions <= _MAX_OVERLAP_BY_MASK, fractions <= _MAX_OVERLAP_BY_BOX)


def _sum_neighbor_overlaps(
    boxes: np.ndarray, rows: np.ndarray, by_mask: np.ndarray, nearby_rows: np.ndarray
) -> np.ndarray:
    """Return the area that each of `rows` shares with its neighbors, which must all be in `nearby_rows`.

    Many rows are bisected by position, so that the cost is O(N log N) for an image of N boxes.
    """
    if len(rows) <= _MAX_ROWS_PER_COMPARISON:
        return _compute_neighbor_overlaps(boxes, rows, by_mask, nearby_rows).sum(1)
    centers = (boxes[rows, :2] + boxes[rows, 2:]) / 2
    overlaps = np.zeros(len(rows), boxes.dtype)
    for half in np.array_split(centers[:, np.ptp(centers, axis=0).argmax()].argsort(), 2):
        bounds = np.concatenate([boxes[rows[half], :2].min(0), boxes[rows[half], 2:].max(0)])
        is_nearby = compute_intersections(bounds[None], boxes[nearby_rows])[0] > 0
        overlaps[half] = _sum_neighbor_overlaps(boxes, rows[half], by_mask[half], nearby_rows[is_nearby])
    return overlaps


def _compute_neighbor_overlaps(
    boxes: np.ndarray, rows: np.ndarray, by_mask: np.ndarray, other_rows: np.ndarray
) -> np.ndarray:
    """Return the intersection area of each of `rows` with each of `other_rows`, or 0 where the other is background.

    For an object that is cut out by its mask, any larger object is background. For one that is cut out by its box,
    only a much larger object around it is, such as a table around a cup.
    """
    areas, other_areas = compute_areas(boxes[rows])[:, None], compute_areas(boxes[other_rows])
    overlaps = compute_intersections(boxes[rows], boxes[other_rows])
    is_enclosing = (other_areas >= 4 * areas) & (overlaps >= 0.9 * areas)
    is_background = np.where(by_mask[:, None], other_areas > areas, is_enclosing)
    return overlaps * (~is_background & (rows[:, None] != other_rows))
