"""Runs the detector and the segmenter once on each real image, as the reference for its generated images."""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import batched
from threading import Lock
from weakref import WeakValueDictionary

import cv2
import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.ops import box_area, box_iou

from lightning_synth.data import Record
from lightning_synth.data.images import Size
from lightning_synth.data.masks import decode_resized_mask
from lightning_synth.diffusion.detail import compute_view_size, resample_image
from lightning_synth.generation import DiskCache, Source, host_work
from lightning_synth.generation.cache import Arrays
from lightning_synth.perception import Detections
from lightning_synth.recon.edges import have_same_edges
from lightning_synth.recon.patches import Patch
from lightning_synth.recon.verification import DetectionErrors, LabelVerifier, compute_box_matches, match_detections

LOW_SCORE_RATIO = 0.5  # A detection on the source explains a false positive of up to twice its score.

_COLOR_TOLERANCE = 40  # A distance in RGB.

ImageGetter = Callable[[Size], Image.Image]
"""Returns an image at any size. The result is cached, and must not be modified."""
_CACHE_VERSION = 4  # Increment this whenever the same recipe gives different arrays for a source.
_MAX_ERASED_FRACTION = 0.5  # Of the image's area. A larger detection is the scene, not an object.
_MIN_MASK_BOX_IOU = 0.75  # Between a labeled box and the bounding box of the segmenter's mask.
# The estimate of the detector's recall on real images:
_IMAGES_PER_CLASS = 8
_MAX_RECALL_IMAGES, _RECALL_BATCH_SIZE = 200, 8
_MIN_OBJECT_COUNT = 3
_MIN_RECALL = 0.2

_key_locks: "WeakValueDictionary[str, Lock]" = WeakValueDictionary()


@dataclass(frozen=True)
class Reference:
    """The detections and masks of a source image, against which its generated images are compared."""

    record: Record
    image: ImageGetter
    errors: DetectionErrors
    """The detector's errors on the source image."""
    low_score_detections: Detections
    """The detections with a score of at least `LOW_SCORE_RATIO * threshold`."""
    threshold: float
    object_masks: Sequence[Patch]
    """For each labeled object: the annotated mask, else the segmenter's mask, else the box."""
    unlabeled_masks: Sequence[Patch]
    """The unlabeled objects to erase from the control map."""
    _colors: dict[int, Sequence[float]] = field(default_factory=dict, init=False, repr=False)

    def find_label_errors(
        self, detections: Detections, generated: Image.Image, min_score_ratio: float
    ) -> DetectionErrors:
        """Return the label errors of a generated image, without the errors that the detector also makes on the source.

        An object that is detected on the source must keep `min_score_ratio` of its score. An object that is missed
        there is confirmed by its edges, unless a new false positive coincides with it.
        """
        errors, low_score_detections = match_detections(detections, self.record), self.low_score_detections
        is_same = compute_box_matches(detections.boxes, low_score_detections.boxes) & (
            detections.labels[:, None] == low_score_detections.labels
        )
        has_sufficient_score = low_score_detections.scores >= (LOW_SCORE_RATIO * detections.scores[:, None]).clamp(
            max=self.threshold
        )
        is_false_positive = errors.is_unmatched & ~(is_same & has_sufficient_score).any(1)

        has_low_score = _compute_best_scores(detections, self.record) < min_score_ratio * _compute_best_scores(
            self.errors.detections, self.record
        )
        missed = errors.false_negatives | (has_low_score & ~self.record.crowd)
        is_misclassified = compute_box_matches(self.record.boxes, detections.boxes[is_false_positive]).any(1).numpy()
        view = compute_view_size(self.record.frame)
        for index in np.flatnonzero(missed & self.errors.false_negatives & ~is_misclassified).tolist():
            left, top, right, bottom = self.object_masks[index].to_pixel_box(view)
            box = np.multiply([left, top, right, bottom], generated.size * 2) / (view * 2)
            missed[index] = not self.resembles_object(
                index, generated.resize((right - left, bottom - top), box=tuple(box))
            )
        return DetectionErrors(missed, detections, is_false_positive)

    def resembles_object(self, index: int, crop: Image.Image) -> bool:
        """Return whether `crop` has the edges of object `index`, including those too fine for a low resolution."""
        real, mask = self._crop_object(index)
        return have_same_edges(real, np.asarray(crop), mask) and not self._has_color_of_another_class(index, crop, mask)

    def _has_color_of_another_class(self, index: int, crop: Image.Image, mask: np.ndarray) -> bool:
        """Undetectable classes may differ only in color, as a white pawn and a black pawn do."""

        def compute_distance(other: int) -> float:
            if other not in self._colors:
                self._colors[other] = _compute_mean_color(*self._crop_object(other))
            return math.dist(self._colors[other], color)

        color = _compute_mean_color(np.asarray(crop.resize(mask.shape[::-1])), mask)
        other_indices = np.flatnonzero(self.errors.false_negatives & (self.record.labels != self.record.labels[index]))
        return any(
            2 * compute_distance(other_index) + _COLOR_TOLERANCE < compute_distance(index)
            for other_index in other_indices.tolist()
        )

    def _crop_object(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the pixels in an object's box, and its mask at the same size."""
        patch, view = self.object_masks[index], compute_view_size(self.record.frame)
        return np.asarray(self.image(view).crop(patch.to_pixel_box(view))), patch.rasterize(view)[1]


def _compute_mean_color(pixels: np.ndarray, mask: np.ndarray) -> Sequence[float]:
    return cv2.mean(pixels, mask.view(np.uint8))[:3]


def _compute_best_scores(detections: Detections, record: Record) -> np.ndarray:
    is_match = compute_box_matches(record.boxes, detections.boxes) & (
        torch.from_numpy(record.labels)[:, None] == detections.labels
    )
    return (is_match * detections.scores).numpy().max(1, initial=0)


@dataclass(frozen=True)
class ReferenceBuilder:
    """Builds each source's `Reference`. The models run once for a source, however many variants it has."""

    verifier: LabelVerifier
    cache: DiskCache
    name: str
    """Distinguishes these cache entries from those of another detector in the same recipe."""
    erases_false_positives: bool = False

    def __call__(self, sources: Sequence[Source]) -> list[Reference]:
        references = self._build_without_masks(sources)
        stored = self.get_or_compute(
            sources, "outlines", lambda indices: self._compute_masks([references[index] for index in indices])
        )
        return list(map(_add_masks, references, stored))

    def warn_of_low_recall(self, sources: Sequence[Source]) -> None:
        """Warn of classes that the detector rarely finds in the real images, because it cannot confirm them."""
        labeled_counts, detected_counts = Counter[int](), Counter[int]()
        for batch in batched(_select_sources_by_class(sources), _RECALL_BATCH_SIZE):
            for reference in self._build_without_masks(batch):
                labels, is_required = reference.record.labels, ~reference.record.crowd
                labeled_counts.update(labels[is_required].tolist())
                detected_counts.update(labels[is_required & ~reference.errors.false_negatives].tolist())
        descriptions = [
            f"{self.verifier.class_names[label]} ({detected_counts[label]} of {count} found)"
            for label, count in sorted(labeled_counts.items())
            if count >= _MIN_OBJECT_COUNT and detected_counts[label] / count < _MIN_RECALL
        ]
        if descriptions:
            warnings.warn(
                f"The detector can hardly see these classes in your real images: {', '.join(descriptions)}. Their "
                "objects will be copied from the source unless they are generated with the same edges. Describe them "
                "with `class_prompts`, lower `score_threshold`, or pass your own `detector`.",
                stacklevel=2,
            )

    @host_work()  # Waiting for a key while holding the device lock could deadlock.
    def get_or_compute(
        self, sources: Sequence[Source], entry_name: str, compute: Callable[[list[int]], Iterable[Arrays]]
    ) -> list[Arrays]:
        """Return arrays that depend only on a source and the recipe. `compute` gets the indices of uncached sources."""
        keys = [f"{source.key}/{self.name}/{entry_name}/{_CACHE_VERSION}" for source in sources]
        with ExitStack() as locks:  # A concurrent batch with the same source waits, and then reads the cache.
            for key in sorted(set(keys)):  # One order for all threads prevents deadlocks.
                locks.enter_context(_key_locks.setdefault(key, Lock()))
            return self.cache.get_or_compute_many(keys, compute)

    def _build_without_masks(self, sources: Sequence[Source]) -> list[Reference]:
        records = [source.record for source in sources]
        images, threshold = list(map(_create_cached_image_loader, records)), self.verifier.score_threshold

        def detect_sources(indices: list[int]) -> list[Arrays]:
            views = [images[index](compute_view_size(records[index].frame)) for index in indices]
            low_threshold_verifier = replace(self.verifier, score_threshold=LOW_SCORE_RATIO * threshold)
            detections = low_threshold_verifier.detect(views, [records[index] for index in indices])
            return [{name: values.numpy() for name, values in vars(result).items()} for result in detections]

        def create_reference(record: Record, image: ImageGetter, arrays: Arrays) -> Reference:
            low_score_detections = {name: torch.from_numpy(values) for name, values in arrays.items()}
            confident = Detections(
                **{
                    name: values[low_score_detections["scores"] >= threshold]
                    for name, values in low_score_detections.items()
                }
            )
            return Reference(
                record,
                image,
                match_detections(confident, record),
                Detections(**low_score_detections),
                threshold,
                (),
                (),
            )

        return list(map(create_reference, records, images, self.get_or_compute(sources, "detections", detect_sources)))

    def _compute_masks(self, references: Sequence[Reference]) -> Iterator[Arrays]:
        """Yield the masks of each source's labeled objects, followed by those of the objects to erase."""
        initial_masks, records = (
            list(map(self._get_initial_masks, references)),
            [reference.record for reference in references],
        )
        views = [reference.image(compute_view_size(reference.record.frame)) for reference in references]
        segmented = self.verifier.segment(views, [boxes for *_, boxes in initial_masks], records)
        for (object_masks, missing_indices, _), masks in zip(initial_masks, segmented, strict=True):
            for index, patch in zip(missing_indices, map(Patch.from_mask, masks.pixels), strict=True):
                # With a partial mask, only that part of the object would be copied.
                if box_iou(*torch.from_numpy(np.array([[patch.box], [object_masks[index].box]]))) >= _MIN_MASK_BOX_IOU:
                    object_masks[index] = patch
            masks_by_name = {f"mask{index}": patch.mask for index, patch in enumerate(object_masks)}
            yield {"boxes": np.array([patch.box for patch in object_masks]), **masks_by_name}

    def _get_initial_masks(self, reference: Reference) -> tuple[list[Patch], list[int], Tensor]:
        """Return each object's annotated mask or box, and the indices and boxes of the objects to segment."""
        record, annotated_masks = reference.record, decode_annotated_masks(reference.record)
        erased = _select_erasable_boxes(reference.errors, record) if self.erases_false_positives else torch.zeros(0, 4)
        boxes = torch.cat([torch.from_numpy(record.boxes), erased])
        object_masks = [
            annotated_masks.get(index) or Patch.from_box(box, record.frame) for index, box in enumerate(boxes.numpy())
        ]
        missing_indices = [
            index for index in range(len(boxes)) if index not in annotated_masks and self.verifier.has_segmenter
        ]
        return object_masks, missing_indices, boxes[missing_indices]


def decode_annotated_masks(record: Record) -> dict[int, Patch]:
    """Return the record's valid masks by object index."""
    masks = (decode_resized_mask(segmentation, record.frame, record.frame) for segmentation in record.segmentations)
    return {index: Patch.from_mask(mask) for index, mask in enumerate(masks) if mask is not None}


def _add_masks(reference: Reference, arrays: Arrays) -> Reference:
    object_masks = [Patch(box, arrays[f"mask{index}"]) for index, box in enumerate(arrays["boxes"])]
    object_count = len(reference.record.boxes)
    return replace(reference, object_masks=object_masks[:object_count], unlabeled_masks=object_masks[object_count:])


def _create_cached_image_loader(record: Record) -> ImageGetter:
    load, view = cache(record.load), compute_view_size(record.frame)
    load_view = cache(lambda: resample_image(load(), view))

    @cache
    def get_image(size: Size) -> Image.Image:
        return resample_image(load_view() if size[0] <= view[0] and size[1] <= view[1] else load(), size)

    return get_image


def _select_erasable_boxes(errors: DetectionErrors, record: Record) -> Tensor:
    """Return the boxes of a source's unlabeled objects, excluding misclassified labeled ones (a truck on a car)."""
    boxes = errors.false_positives
    is_scene = box_area(boxes) > _MAX_ERASED_FRACTION * record.frame[0] * record.frame[1]
    return boxes[~is_scene & ~compute_box_matches(boxes, record.boxes).any(1)]


def _select_sources_by_class(sources: Sequence[Source]) -> list[Source]:
    """Select up to `_IMAGES_PER_CLASS` sources for each class."""
    selected, image_counts = [], Counter[int]()
    for source in sources:
        labels = set(source.record.labels.tolist())
        if any(image_counts[label] < _IMAGES_PER_CLASS for label in labels):
            selected.append(source)
            image_counts.update(labels)
    return selected[:_MAX_RECALL_IMAGES]
