"""The generators of pasting: new objects, and masks for real objects. The pool stores both as ordinary samples."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from PIL import Image

from lightning_synth.data.instances import compute_areas
from lightning_synth.data.masks import decode_mask
from lightning_synth.errors import require_range
from lightning_synth.generation import Filter, Generator, Loader, Request, Sample, Workspace, to_model_name
from lightning_synth.generation.loaded_generator import call_generator
from lightning_synth.generation.protocol import GeneratorWrapper
from lightning_synth.mixing.images import compute_bounding_box, get_box_window
from lightning_synth.mixing.outcomes import BAD_MASK_REASON
from lightning_synth.perception import (
    DEFAULT_DETECTOR,
    DEFAULT_SEGMENTER,
    Detections,
    Detector,
    Segmenter,
    detect_objects,
    download_detector,
    download_segmenter,
    load_detector,
    load_segmenter,
    segment_image,
)
from lightning_synth.perception.segmenters import fill_boxes
from lightning_synth.text import resolve_class_prompts

_MIN_MASK_FRACTION, _MAX_MASK_FRACTION = 0.05, 0.95  # of the generated image, as in X-Paste
_MAX_EDGE_FRACTION = 0.5  # of an image edge. An object whose mask covers more is truncated.
_MIN_BOX_FRACTION = 0.6  # of an object's box, which the bounding box of its mask must fill
_MIN_COMPONENT_FRACTION = 0.05  # of the mask. Smaller connected components are removed.


@dataclass(eq=False)
class NewObjects(GeneratorWrapper):
    """Generates single objects, and segments those that a detector confirms. An unconfirmed sample has no box.

    Args:
        generator: Generates a class from crops of its real objects, as `BOB` does from shots.
        detector: As for `ReCon`.
        segmenter: As for `ReCon`. None keeps whole boxes.
        score_threshold: The minimum detection score that confirms an object.

    Example:
        >>> paste = Paste(new_objects=100, generator=NewObjects(BOB(lora=None), score_threshold=0.5))
    """

    detector: str | Detector | Path = DEFAULT_DETECTOR
    segmenter: str | Segmenter | Path | None = DEFAULT_SEGMENTER
    score_threshold: float = 0.35
    _detect: Any = field(default=None, init=False, repr=False)
    _segment: Any = field(default=None, init=False, repr=False)

    _recipe_name = "NewObjects"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.detector, self.segmenter = to_model_name(self.detector), to_model_name(self.segmenter)
        require_range("score_threshold", self.score_threshold, 0, 1)

    @property
    def overlaps(self) -> bool:  # type: ignore[override]
        return self.generator.overlaps

    def filters(self) -> Sequence[Filter]:
        """Return no filters, because the detector verifies the class."""
        return ()

    def recipe(self) -> dict[str, Any]:
        models = {"detector": to_model_name(self.detector), "segmenter": to_model_name(self.segmenter)}
        return {"generator": self.generator, **models, "score_threshold": self.score_threshold}

    def load(self, workspace: Workspace) -> None:
        self.generator.load(workspace)
        prompts, device, dtype = (getattr(self.generator, name, None) for name in ("class_prompts", "device", "dtype"))
        loader, self._class_prompts = (
            Loader(workspace, device, dtype),
            resolve_class_prompts(workspace.class_names, prompts),
        )
        self._detect = load_detector(self.detector, loader, prompts)
        self._segment = load_segmenter(self.segmenter, loader)

    def unload(self) -> None:
        self.generator.unload()
        self._detect = self._segment = None

    def download(self, workspace: Workspace) -> None:
        self.generator.download(workspace)
        download_detector(self.detector, Loader(workspace))
        download_segmenter(self.segmenter, Loader(workspace))

    def generate(self, requests: Sequence[Request]) -> list[Sample]:
        samples = call_generator(self.generator, requests)
        images = [_add_margin(sample.image) for sample in samples]
        all_detections = detect_objects(self._detect, images, self._class_prompts, self.score_threshold)
        return [
            sample
            if sample.failure_reason
            else self._verify_sample(sample, detections, request.source.record.label or 0)
            for sample, detections, request in zip(samples, all_detections, requests, strict=True)
        ]

    def _verify_sample(self, sample: Sample, detections: Detections, label: int) -> Sample:
        """Return `sample` with the box and mask of its object, or with no box and the reason in its notes."""

        def mark_unconfirmed(reason: str) -> Sample:
            return replace(sample, notes=sample.notes | {"unconfirmed": reason}, boxes=[], labels=[], masks=None)

        if not len(detections.labels):
            return mark_unconfirmed("the detector saw nothing")
        if label not in detections.labels:
            return mark_unconfirmed("the detector saw another class")
        if len(detections.labels) > 1:
            return mark_unconfirmed("the detector saw several objects")
        size = torch.tensor(sample.image.size * 2)
        box = (detections.boxes - size // 2).clamp(0 * size, size)
        mask = _remove_small_components(_segment_within_boxes(self._segment, sample.image, box)[0])
        if not (_MIN_MASK_FRACTION <= mask.mean() <= _MAX_MASK_FRACTION and _is_box_filled(mask, box[0].numpy())):
            return mark_unconfirmed(BAD_MASK_REASON)
        if max(edge.mean() for edge in (mask[0], mask[-1], mask[:, 0], mask[:, -1])) > _MAX_EDGE_FRACTION:
            return mark_unconfirmed("the object is cut off")
        return replace(sample, boxes=[compute_bounding_box(mask)], labels=[label], masks=mask[None])


@dataclass(eq=False)
class InstanceMasks(Generator):
    """Returns the source image with a mask for every object. A box replaces a mask that is much smaller than it."""

    segmenter: str | Segmenter | Path

    _recipe_name = "DonorMasks"

    def recipe(self) -> dict[str, Any]:
        return {"segmenter": to_model_name(self.segmenter)}

    def load(self, workspace: Workspace) -> None:
        self._segment: Any = load_segmenter(self.segmenter, Loader(workspace))

    def unload(self) -> None:
        self._segment = None

    def download(self, workspace: Workspace) -> None:
        download_segmenter(self.segmenter, Loader(workspace))

    def generate(self, requests: Sequence[Request]) -> list[Sample]:
        samples = []
        for record in (request.source.record for request in requests):
            image, boxes = record.load(), torch.from_numpy(record.boxes)
            masks = _segment_within_boxes(self._segment, image, boxes)
            for row, box in enumerate(record.boxes):
                if (annotated_mask := decode_mask(record, row)) is not None:
                    masks[row] = annotated_mask & fill_boxes(image, boxes[[row]])[0].numpy()
                if not _is_box_filled(masks[row], box):
                    masks[row][get_box_window(box)] = True
            samples.append(Sample(image, masks=masks))
        return samples


def _add_margin(image: Image.Image) -> Image.Image:
    """Center the image on a plain canvas of twice its size. Detectors often miss objects that fill the image."""
    pixels = np.asarray(image.convert("RGB"))
    edges = np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])
    canvas = Image.new("RGB", (2 * image.width, 2 * image.height), tuple(np.median(edges, 0).astype(int).tolist()))
    canvas.paste(image, (image.width // 2, image.height // 2))
    return canvas


def _segment_within_boxes(segmenter: Segmenter, image: Image.Image, boxes: torch.Tensor) -> np.ndarray:
    return (segment_image(segmenter, image, boxes) & fill_boxes(image, boxes)).numpy()


def _is_box_filled(mask: np.ndarray, box: np.ndarray) -> bool:
    mask_box_area, box_area = compute_areas(np.stack([compute_bounding_box(mask), box]))
    return mask_box_area >= _MIN_BOX_FRACTION * box_area > 0


def _remove_small_components(mask: np.ndarray) -> np.ndarray:
    _, components, statistics, _ = cv2.connectedComponentsWithStats(mask.astype(np.uint8))
    return mask & (statistics[:, cv2.CC_STAT_AREA] >= _MIN_COMPONENT_FRACTION * mask.sum())[components]
