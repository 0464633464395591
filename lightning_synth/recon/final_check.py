"""The final check, which the paper lacks: each object is confirmed on the finished image or copied from the source."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from lightning_synth.data import Record
from lightning_synth.diffusion.detail import (
    MAX_VIEW_SIDE,
    add_source_detail,
    compute_view_size,
    estimate_blur_factors,
    is_upscaled,
    resample_image,
)
from lightning_synth.generation import Sample
from lightning_synth.generation.metadata import CheckResult
from lightning_synth.perception import Detections
from lightning_synth.recon.patches import Patch, add_opacity, rasterize_patches
from lightning_synth.recon.reference import Reference
from lightning_synth.recon.verification import LabelVerifier, compute_box_matches, compute_fraction_inside

Cause = Literal["small", "unseen", "missed", "outline", "covered"]

_OPAQUE = 255
_COVERED_OPACITY = 0.9  # The source's mean opacity over an object that counts as covered.
_MAX_PRESERVED_FRACTION = 0.5  # Of a patch's area.
MIN_BOX_AREA = 6 * 6  # In generated-image pixels. Smaller objects are copied from the source.

_MAX_DETECTION_PASSES = 3
_MIN_SCORE_RATIO = 0.6  # Of the object's score on the source.
_MIN_MASK_IOU = 0.75  # COCO's strict threshold.
_MAX_OVERLAP_FRACTION = 0.1  # Of an object's pixels.
_MIN_COVERED_FRACTION = 0.9  # Of a detection's box.
_MAX_COPIED_FRACTION = 0.9  # Of the image's area.


class Composite:
    """A generated image with patches of its source blended in. A confirmed object inside a patch is preserved."""

    def __init__(self, generated: Image.Image, reference: Reference, needs_detail: bool = False) -> None:
        """`generated` has any size. With `needs_detail`, it gets the source's fine detail even if nothing is copied."""
        self.reference, self.record, self._original = reference, reference.record, generated
        frame, view = self.record.frame, compute_view_size(self.record.frame)
        if generated.width * generated.height > frame[0] * frame[1]:
            generated = resample_image(generated, frame)
        boxes = rasterize_patches((Patch(patch.box) for patch in reference.object_masks), generated.size)
        background_blur, object_blur = estimate_blur_factors(generated, reference.image(generated.size), boxes)
        # A blurred background behind sharp objects is a style in a small image, but a resolution limit in a huge one.
        blur = background_blur if max(generated.size) > MAX_VIEW_SIDE else min(background_blur, object_blur)
        self._needs_detail = needs_detail or object_blur < blur
        self.generated = self.image = resample_image(generated, (generated.width // blur, generated.height // blur))
        """The generated image at its effective resolution, and the current composite."""
        self._size = frame if max(self.generated.size) > MAX_VIEW_SIDE else view
        self._opacity, self._patch_opacity = np.zeros((2, *self._size[::-1]), np.uint8)
        self._patches: dict[Patch, bool] = {}
        self._causes: dict[int, Cause] = {}

    @property
    def generated_objects(self) -> list[int]:
        """The indices of the non-crowd objects that have not been copied from the source."""
        return [index for index in np.flatnonzero(~self.record.crowd).tolist() if index not in self._causes]

    def copy_from_source(
        self, objects: dict[int, Cause], others: Iterable[Patch] = (), preserves_objects: bool = True
    ) -> np.ndarray:
        """Copy the source over `objects` and the patches in `others`, and return the mask of the changed pixels."""
        patches = [*(self.reference.object_masks[index] for index in objects), *others]
        if not patches:
            return np.zeros(self._opacity.shape, bool)
        self._causes |= objects
        for patch in patches:
            self._patches[patch] = preserves_objects
            # Upscaling to a huge frame interpolates from two pixels on each side.
            add_opacity(self._patch_opacity, patch, margin=1 if self._size == self.record.frame else 2)
        previous_opacity, self._opacity = self._opacity, self._patch_opacity * ~self._find_preserved_pixels()
        for index in self.generated_objects:
            if ((patch := self.reference.object_masks[index]).select_values(self._opacity) == _OPAQUE).all():
                self._causes[index], self._patches[patch] = "covered", True
        self.image = self._blend_source_over(resample_image(self.generated, self._size))
        return self._opacity != previous_opacity

    def render_image(self) -> Image.Image:
        """Return the image at the source's size. If any region has the source's fine detail, all regions get it."""
        frame, source = self.record.frame, self.reference.image
        if not (self._patches or self._needs_detail):
            return resample_image(self._original, frame)
        if is_upscaled(self.generated.size, frame):
            image = self._blend_source_over(
                add_source_detail(self.generated, source(self._size), source(self.generated.size))
            )
        else:
            image = resample_image(self.image, self._size)
        return image if self._size == frame else add_source_detail(image, source(frame), source(self._size))

    def get_result(self) -> CheckResult:
        causes = [self._causes.get(index) for index in range(len(self.record.boxes))]
        pairs = zip(self.record.crowd, causes, strict=True)
        states = ["crowd" if crowd else "copied" if cause else "confirmed" for crowd, cause in pairs]
        boxes = dict.fromkeys(patch.to_pixel_box(self.record.frame) for patch in self._patches)
        return CheckResult(states, causes, list(boxes), float(self._opacity.mean()) / _OPAQUE)

    def _blend_source_over(self, background: Image.Image) -> Image.Image:
        return Image.composite(self.reference.image(self._size), background, Image.fromarray(self._opacity))

    def _find_preserved_pixels(self) -> np.ndarray:
        """Return the mask of the generated objects that patches would cover, except where they fill most of a patch."""
        objects = (self.reference.object_masks[index] for index in self.generated_objects)
        covered = (
            patch for patch in objects if patch.select_values(self._patch_opacity).mean() > _COVERED_OPACITY * _OPAQUE
        )
        preserved = rasterize_patches(covered, self._size)
        for patch, preserves_objects in self._patches.items():
            box, mask = patch.rasterize(self._size)
            if not preserves_objects or preserved[box][mask].mean() > _MAX_PRESERVED_FRACTION:
                preserved[box] &= ~mask
        return preserved


@dataclass(frozen=True)
class Candidate:
    """An RGB sample of any size that should have its source's objects at their labeled positions."""

    sample: Sample
    reference: Reference
    needs_detail: bool = False
    """Whether full-resolution windows will be added to it."""


@dataclass(frozen=True)
class FinalCheck:
    """Copies the source's pixels wherever a sample contradicts its boxes or, if `masks` is set, its masks."""

    verifier: LabelVerifier
    masks: bool

    def __call__(self, candidates: Sequence[Candidate]) -> list[Sample]:
        """Return the samples at their sources' sizes, with a `CheckResult` in their notes."""
        # Copied pixels would hide a failure such as a blank image.
        composites = [
            None if candidate.sample.failure_reason else _create_composite(candidate) for candidate in candidates
        ]
        self._repair_composites(list(filter(None, composites)))
        return [
            Sample(composite.render_image(), candidate.sample.notes | composite.get_result().to_notes())
            if composite
            else candidate.sample
            for candidate, composite in zip(candidates, composites, strict=True)
        ]

    def find_wrong_masks(self, image: Image.Image, record: Record, expected: dict[int, Patch]) -> dict[int, Patch]:
        """Return the segmenter's mask for each object whose `expected` mask it does not confirm.

        Where the segmenter returns no mask, the result is the object's filled box.
        """
        if not (self.masks and expected):
            return {}
        image, wrong_masks = resample_image(image, compute_view_size(record.frame)), {}
        ((actual_masks, was_segmented),) = self.verifier.segment(
            [image], [torch.from_numpy(record.boxes[list(expected)])], [record]
        )
        for (index, patch), actual_mask, is_segmented in zip(
            expected.items(), actual_masks, was_segmented, strict=True
        ):
            expected_mask = rasterize_patches([patch], image.size)
            if not is_segmented or np.count_nonzero(expected_mask & actual_mask) < _MIN_MASK_IOU * np.count_nonzero(
                expected_mask | actual_mask
            ):
                wrong_masks[index] = Patch.from_mask(actual_mask)
        return wrong_masks

    def _repair_composites(self, composites: Sequence[Composite]) -> None:
        """Repair label errors and detect again, because a copy can cover part of a confirmed neighbor."""
        changes: dict[Composite, np.ndarray] = {}
        for _ in range(_MAX_DETECTION_PASSES):
            if not composites:
                return
            images = [composite.image for composite in composites]
            detections = self.verifier.detect(images, [composite.record for composite in composites])
            changes = dict(zip(composites, map(self._restore_failed_regions, composites, detections), strict=True))
            composites = [composite for composite in composites if changes[composite].any()]
        for composite in composites:
            _copy_overlapped_objects(composite, changes[composite])

    def _restore_failed_regions(self, composite: Composite, detections: Detections) -> np.ndarray:
        """Copy the source over each label error in `detections`, and return the mask of the changed pixels."""
        reference, record, indices = composite.reference, composite.record, composite.generated_objects
        errors = reference.find_label_errors(detections, composite.generated, _MIN_SCORE_RATIO)
        expected = {index: reference.object_masks[index] for index in indices}
        wrong_masks = self.find_wrong_masks(composite.image, record, expected)

        is_missed_on_source = reference.errors.false_negatives
        causes: dict[int, Cause] = dict.fromkeys(wrong_masks, "outline")
        causes |= {
            index: "unseen" if is_missed_on_source[index] else "missed"
            for index in indices
            if errors.false_negatives[index]
        }
        patches = self._cover_false_positives(composite, errors.false_positives, record.boxes[list(causes)])
        changed_mask = composite.copy_from_source(causes, [*wrong_masks.values(), *patches])
        return changed_mask if changed_mask.any() else composite.copy_from_source({}, patches, preserves_objects=False)

    def _cover_false_positives(
        self, composite: Composite, false_positives: Tensor, copied_boxes: np.ndarray
    ) -> list[Patch]:
        """Return the patches that cover `false_positives`, given the boxes of the objects that will be copied.

        A false positive at the position of such an object is covered by its mask, so that no rectangle shows. Without a
        segmenter it gets no patch, unless it extends past the object's box.
        """
        record, is_at_copied_object, masks = composite.record, compute_box_matches(false_positives, copied_boxes), []
        if not self.verifier.has_segmenter:
            is_at_copied_object &= (
                compute_fraction_inside(false_positives, torch.from_numpy(copied_boxes)) >= _MIN_COVERED_FRACTION
            )
        elif is_at_copied_object.any():
            image = resample_image(composite.image, compute_view_size(record.frame))
            (segmented,) = self.verifier.segment([image], [false_positives[is_at_copied_object.any(1)]], [record])
            masks = list(map(Patch.from_mask, segmented.pixels))
        return masks + [
            Patch.from_box(box, record.frame) for box in false_positives[~is_at_copied_object.any(1)].numpy()
        ]


def mark_near_copy_as_failed(sample: Sample, copied_fraction: float) -> Sample:
    """Reject `sample` if nearly all of it was copied from its source, because it would add nothing to training."""
    if copied_fraction <= _MAX_COPIED_FRACTION or sample.failure_reason:
        return sample
    reason = (
        f"the image is a near-copy, with {copied_fraction:.0%} of it taken from its source to repair label errors (try "
        "`class_prompts`, an `adapter` for your domain, or a `detector` that knows your classes)"
    )
    return replace(sample, rejected=reason)


def _create_composite(candidate: Candidate) -> Composite:
    """Return a composite in which the objects that are too small to generate have been copied from the source."""
    composite = Composite(candidate.sample.image, candidate.reference, candidate.needs_detail)
    record = composite.record
    sides = (record.boxes[:, 2:] - record.boxes[:, :2]) * np.divide(composite.generated.size, record.frame)
    composite.copy_from_source(
        {index: "small" for index in composite.generated_objects if sides[index].prod() < MIN_BOX_AREA}
    )
    return composite


def _copy_overlapped_objects(composite: Composite, changed_mask: np.ndarray) -> None:
    """Copy each object that overlaps `changed_mask`, because no detection pass has confirmed it since that change."""
    object_masks = composite.reference.object_masks
    while overlapped := [
        index
        for index in composite.generated_objects
        if object_masks[index].select_values(changed_mask).mean() > _MAX_OVERLAP_FRACTION
    ]:
        changed_mask = composite.copy_from_source(dict.fromkeys(overlapped, "covered"))
