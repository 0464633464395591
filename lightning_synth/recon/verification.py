"""Compares a detector's output on an image with the image's labels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torchvision.ops import box_area, box_iou

from lightning_synth.data import Record
from lightning_synth.data.images import Size
from lightning_synth.diffusion.detail import compute_view_size
from lightning_synth.perception import (
    Detections,
    Detector,
    ImageLike,
    Segmenter,
    detect_objects,
    get_image_size,
    segment_images,
)
from lightning_synth.perception.segmenters import fill_boxes

MATCH_IOU = 0.5
_MIN_FRACTION_INSIDE_CROWD = 0.5  # Of the detection's area.


@dataclass(frozen=True)
class DetectionErrors:
    """Where the detections in one image differ from its labels."""

    false_negatives: np.ndarray
    """For each labeled box, whether it is not a crowd and was not detected."""
    detections: Detections
    """In the source's pixels."""
    is_unmatched: Tensor
    """For each detection, whether it matches no label."""

    @property
    def false_positives(self) -> Tensor:
        return self.detections.boxes[self.is_unmatched]


class Masks(NamedTuple):
    """The masks of one image's boxes."""

    pixels: np.ndarray
    is_segmented: np.ndarray
    """Whether the segmenter returned each mask. Where it did not, the mask is the filled box."""


def match_detections(detections: Detections, record: Record) -> DetectionErrors:
    """Match detections to labels one to one, by class and overlap.

    A crowd region need not be detected, and may contain any number of objects of its class.
    """
    boxes, labels, crowd = (torch.from_numpy(array) for array in (record.boxes, record.labels, record.crowd))
    same_class = detections.labels[:, None] == labels
    is_candidate = (compute_box_matches(detections.boxes, boxes) & same_class & ~crowd).numpy()
    rows, columns = linear_sum_assignment(is_candidate, maximize=True)
    is_match = is_candidate[rows, columns]

    false_negatives = ~record.crowd
    false_negatives[columns[is_match]] = False
    is_matched = (
        (compute_fraction_inside(detections.boxes, boxes) >= _MIN_FRACTION_INSIDE_CROWD) & same_class & crowd
    ).any(1)
    is_matched[rows[is_match]] = True
    return DetectionErrors(false_negatives, detections, ~is_matched)


def compute_box_matches(boxes: Tensor | np.ndarray, others: Tensor | np.ndarray) -> Tensor:
    """Return, for each pair, whether the IoU is at least `MATCH_IOU`."""
    return box_iou(torch.as_tensor(boxes), torch.as_tensor(others)) >= MATCH_IOU


def compute_fraction_inside(boxes: Tensor, regions: Tensor) -> Tensor:
    """Return, for each pair, the fraction of the box that lies inside the region."""
    sides = torch.minimum(boxes[:, None, 2:], regions[:, 2:]) - torch.maximum(boxes[:, None, :2], regions[:, :2])
    return sides.clamp(min=0).prod(-1) / box_area(boxes)[:, None]


@dataclass(frozen=True)
class LabelVerifier:
    """Runs a detector and a segmenter to verify an image's labels.

    An image may have any size, and may be a (3, H, W) tensor. All boxes are in the pixels of the image's record.
    """

    detector: Detector
    segmenter: Segmenter
    class_names: Sequence[str]
    score_threshold: float

    @property
    def has_segmenter(self) -> bool:
        return self.segmenter is not fill_boxes

    def to_preview_verifier(self) -> Self:
        """Return a copy that uses boxes as masks and, if the detector supports it, does not upscale its input."""
        detector = self.detector.at_working_size() if hasattr(self.detector, "at_working_size") else self.detector
        return replace(self, detector=detector, segmenter=fill_boxes)

    def detect(self, images: Sequence[ImageLike], records: Sequence[Record]) -> list[Detections]:
        """Detect objects. A custom detector gets each image at its source's `compute_view_size`."""
        views = [compute_view_size(record.frame) for record in records]
        results = detect_objects(self.detector, images, self.class_names, self.score_threshold, views)
        return [
            replace(detections, boxes=_rescale_boxes(detections.boxes, view, record.frame))
            for detections, view, record in zip(results, views, records, strict=True)
        ]

    def verify(self, images: Sequence[ImageLike], records: Sequence[Record]) -> list[DetectionErrors]:
        return list(map(match_detections, self.detect(images, records), records))

    def segment(
        self, images: Sequence[ImageLike], boxes: Sequence[Tensor], records: Sequence[Record]
    ) -> Iterator[Masks]:
        """Yield the masks of each image's boxes, at the size of that image."""
        boxes = [
            _rescale_boxes(image_boxes, record.frame, get_image_size(image))
            for image, image_boxes, record in zip(images, boxes, records, strict=True)
        ]
        for image, image_boxes, segmented in zip(
            images, boxes, segment_images(self.segmenter, images, boxes), strict=True
        ):
            masks = segmented.numpy().copy()
            is_empty = np.logical_not(masks.any((1, 2)))
            masks[is_empty] = fill_boxes(image, image_boxes[torch.from_numpy(is_empty)]).numpy()
            yield Masks(masks, np.where(is_empty, False, self.has_segmenter))


def _rescale_boxes(boxes: Tensor, size: Size, new_size: Size) -> Tensor:
    return boxes * (torch.tensor(new_size * 2) / torch.tensor(size * 2))
