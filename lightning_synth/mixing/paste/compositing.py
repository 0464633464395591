"""Compositing of cutouts into an image, and the update of its labels."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import cv2
import numpy as np

from lightning_synth.data.instances import compute_areas, compute_intersections, compute_mean_side
from lightning_synth.mixing.images import (
    BoxSlices,
    LabeledImage,
    compute_bounding_box,
    from_array,
    get_box_window,
    to_array,
)
from lightning_synth.mixing.paste.bank import Cutout, ObjectBank

_CANDIDATE_SCALES = np.array([1] * 16 + [0.85, 0.85, 0.7, 0.7, 0.55, 0.55, 0.4, 0.4])  # each at a random position
_MAX_COVERED_FRACTION = 0.4  # of an object's box, by the boxes of all objects that are pasted over it
_MIN_VISIBLE_FRACTION = 0.25  # of an object's mask. A less visible object loses its label.


class _Placement(NamedTuple):
    cutout: Cutout
    window: BoxSlices
    mask: np.ndarray
    """A uint8 array of 0 and 1, with the shape of `window`."""


class PasteResult(NamedTuple):
    """An image with pasted objects. Its objects are those of `original_rows`, followed by those of `cutouts`."""

    image: LabeledImage
    original_rows: np.ndarray
    """The rows, in the original image's record, of the objects that are still visible."""
    cutouts: list[Cutout]
    """The pasted objects that are visible."""
    pasted_regions: np.ndarray
    """(N, 4) XYXY boxes around all overwritten pixels."""


def paste_objects(image: LabeledImage, bank: ObjectBank, rng: np.random.Generator) -> LabeledImage:
    """Return `image` with objects from `bank` pasted in. `image.pixels` may be modified in place."""
    composite = build_composite(image, bank, rng)
    return composite.image if composite else image


def build_composite(image: LabeledImage, bank: ObjectBank, rng: np.random.Generator) -> PasteResult | None:
    """Paste as `paste_objects` does, and also return each object's origin. Return None if nothing was pasted."""
    canvas = to_array(image.pixels)
    layers = np.zeros(canvas.shape[:2], np.uint8)  # the 1-based index of the topmost placement at each pixel, or 0
    cutouts = bank.sample_cutouts(rng, is_empty=not len(image.record.boxes))
    placements: list[_Placement] = []
    for cutout, box in _sample_layout(cutouts, image.record.boxes, canvas.shape[1::-1], rng):
        pixels, mask = _resize_cutout(cutout.pixels, box)
        if cv2.hasNonZero(mask):
            placements.append(_Placement(cutout, window := get_box_window(box), mask))
            cv2.copyTo(pixels, mask, canvas[window])
            np.maximum(layers[window], mask * len(placements), out=layers[window])
    return _update_labels(replace(image, pixels=from_array(canvas)), placements, layers) if placements else None


def _sample_layout(
    cutouts: Sequence[Cutout], boxes: np.ndarray, image_size: Sequence[int], rng: np.random.Generator
) -> Iterator[tuple[Cutout, np.ndarray]]:
    """Yield each cutout with a random box that overlaps no object, or else stays within `_MAX_COVERED_FRACTION`.

    A cutout with no such box is skipped. Only the first may be scaled down, so that crowded images still get one.
    """
    if not cutouts:
        return
    cutout_sizes = np.array([cutout.pixels.shape[1::-1] for cutout in cutouts])
    longer_sides = np.array([cutout.relative_size for cutout in cutouts]) * compute_mean_side(image_size)
    scales = np.minimum(longer_sides / cutout_sizes.max(1), (image_size / cutout_sizes).min(1))
    box_sizes = np.maximum(cutout_sizes[:, None] * np.outer(scales, _CANDIDATE_SCALES)[..., None], 1).round()
    corners = np.floor(rng.random(box_sizes.shape) * (image_size - box_sizes + 1))
    candidate_boxes = np.dstack([corners, corners + box_sizes])
    occupied_boxes = np.vstack([boxes, np.zeros((len(cutouts), 4), np.float32)])
    coverable_areas = np.zeros(len(occupied_boxes))
    coverable_areas[: len(boxes)] = _MAX_COVERED_FRACTION * compute_areas(boxes)
    is_full_size = _CANDIDATE_SCALES == 1
    for row, (cutout, candidates) in enumerate(zip(cutouts, candidate_boxes, strict=True), len(boxes)):
        overlaps = compute_intersections(candidates, occupied_boxes)
        is_allowed: Any = (overlaps <= coverable_areas).all(1)
        best = (is_allowed * (1 + (is_full_size & ~overlaps.any(1)))).argmax()
        if is_allowed[best] and (is_full_size[best] or row == len(boxes)):
            coverable_areas -= overlaps[best]
            coverable_areas[row] = _MAX_COVERED_FRACTION * compute_areas(candidates)[best]
            occupied_boxes[row] = candidates[best]
            yield cutout, candidates[best]


def _update_labels(image: LabeledImage, placements: Sequence[_Placement], layers: np.ndarray) -> PasteResult:
    """Add the pasted objects' labels. Fit each occluded object's box to its visible pixels, or drop the object."""
    record, original_count = image.record, len(image.record.boxes)
    pasted_regions = np.array([_compute_mask_box(window, mask) for _, window, mask in placements])
    boxes = np.vstack([record.boxes, pasted_regions])
    areas = np.append(record.areas, [cv2.countNonZero(mask) for _, _, mask in placements]).astype(np.float32)
    occluded_rows = _find_occluded_rows(boxes, areas, original_count)
    boxes[original_count:] += [np.multiply(cutout.box_offsets, mask.shape[::-1] * 2) for cutout, _, mask in placements]
    is_visible = np.ones(len(boxes), bool)
    for row in occluded_rows:
        if row < original_count:
            window, layer = get_box_window(boxes[row]), 0
            full_mask = np.ascontiguousarray(image.compute_mask(row)[window])
        else:
            placement, layer = placements[row - original_count], row - original_count + 1
            window, full_mask = placement.window, placement.mask.view(bool)
        visible_mask = full_mask & (layers[window] <= layer)
        visible_fraction = np.count_nonzero(visible_mask) / np.count_nonzero(full_mask)
        is_visible[row], areas[row] = visible_fraction >= _MIN_VISIBLE_FRACTION, areas[row] * visible_fraction
        if is_visible[row] and visible_fraction < 1:  # move only the occluded sides
            visible_box = _compute_mask_box(window, visible_mask)
            boxes[row] = np.where(visible_box == _compute_mask_box(window, full_mask), boxes[row], visible_box)

    rows = np.flatnonzero(is_visible & (boxes[:, 2:] > boxes[:, :2]).all(1))
    labels = np.append(record.labels, [cutout.label for cutout, _, _ in placements])
    crowd = np.append(record.crowd, np.zeros(len(placements), bool))
    columns: dict[str, Any] = {"boxes": boxes[rows], "labels": labels[rows], "crowd": crowd[rows], "areas": areas[rows]}

    def compute_mask(index: int) -> np.ndarray:
        row = int(rows[index])
        return image.compute_mask(row) & (layers == 0) if row < original_count else layers == row - original_count + 1

    is_pasted = rows >= original_count
    new_record = replace(record, **columns, segmentations=(), extras=())
    cutouts = [placements[row - original_count].cutout for row in rows[is_pasted].tolist()]
    new_image = LabeledImage(image.pixels, new_record, compute_mask, is_pasted)
    return PasteResult(new_image, rows[~is_pasted], cutouts, pasted_regions)


def _find_occluded_rows(boxes: np.ndarray, areas: np.ndarray, original_count: int) -> list[int]:
    """Return the rows whose labels a later, pasted box may change: it reaches a side, or covers much of the area."""
    pasted_boxes = boxes[original_count:]
    overlaps = np.triu(compute_intersections(boxes, pasted_boxes), 1 - original_count)
    is_inside = ((pasted_boxes[:, :2] > boxes[:, None, :2] + 1) & (pasted_boxes[:, 2:] < boxes[:, None, 2:] - 1)).all(2)
    reaches_side = ((overlaps > 0) & ~is_inside).any(1)
    return np.flatnonzero(reaches_side | (overlaps.sum(1) > _MAX_COVERED_FRACTION * areas)).tolist()


def _compute_mask_box(window: BoxSlices, mask: np.ndarray) -> np.ndarray:
    """Return the XYXY box, in image coordinates, around a mask of `window`."""
    return compute_bounding_box(mask) + np.array([window[1].start, window[0].start] * 2, np.float32)


def _resize_cutout(rgba: np.ndarray, box: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return RGB pixels and a binary mask of the size of `box`. Edge blending gains nothing (Ghiasi et al., 2021)."""
    size = int(box[2] - box[0]), int(box[3] - box[1])
    resized = cv2.resize(rgba, size, interpolation=cv2.INTER_AREA if 2 * size[1] < len(rgba) else cv2.INTER_LINEAR)
    return cv2.cvtColor(resized, cv2.COLOR_RGBA2RGB), cv2.extractChannel(resized, 3) >> 7
