"""Adds ReCon's final check to any generator of detection images."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from lightning_synth.data import Record
from lightning_synth.data.images import Size, to_rgb
from lightning_synth.diffusion import DiffusionGenerator
from lightning_synth.diffusion.detail import compute_view_size
from lightning_synth.errors import require, require_range
from lightning_synth.generation import (
    Loader,
    Precision,
    Request,
    Sample,
    Source,
    Workspace,
    get_recipe_settings,
    host_work,
    to_model_name,
)
from lightning_synth.generation.annotations import validate_annotations
from lightning_synth.generation.loaded_generator import call_generator
from lightning_synth.generation.metadata import CheckResult
from lightning_synth.generation.protocol import GeneratorWrapper, apply_annotations
from lightning_synth.perception import (
    DEFAULT_DETECTOR,
    DEFAULT_SEGMENTER,
    Detector,
    Segmenter,
    download_detector,
    download_segmenter,
    load_detector,
    load_segmenter,
)
from lightning_synth.recon.edges import have_same_edges
from lightning_synth.recon.final_check import Candidate, FinalCheck, mark_near_copy_as_failed
from lightning_synth.recon.patches import Patch, rasterize_patches
from lightning_synth.recon.reference import Reference, ReferenceBuilder, decode_annotated_masks
from lightning_synth.recon.verification import DetectionErrors, LabelVerifier, compute_box_matches
from lightning_synth.text import resolve_class_prompts


@dataclass(eq=False)
class Checked(GeneratorWrapper):
    """Verifies another generator's images: each label is confirmed by a detector, or its object is copied back.

    A sample that keeps its source's layout may have any size, and is returned at the source's size. A sample with a new
    layout cannot be repaired from the source, so it is generated again unless all of its labels are confirmed.

    Args:
        generator: Generates the images. Its seed and batch size are used.
        detector: As for `ReCon`.
        segmenter: As for `ReCon`. It segments the objects that the data has no mask for, so that they are copied
            without their surroundings, and with a DataModule's `masks=True` it confirms masks.
        score_threshold: The minimum score of a detection.
        class_prompts: As for `ReCon`. The default is the generator's `class_prompts`.
        device: The device of the detector and the segmenter. The default is the generator's device.
        dtype: Their precision. The default is float16 on an accelerator and float32 on a CPU.

    Example:
        ```python
        data = SyntheticCocoDataModule("data/coco", Checked(SDEdit(strength=0.6)))
        ```
    """

    detector: str | Detector | Path = DEFAULT_DETECTOR
    segmenter: str | Segmenter | Path | None = DEFAULT_SEGMENTER
    _: KW_ONLY
    score_threshold: float = 0.35
    class_prompts: dict[str, str] | None = None
    device: str | None = None
    dtype: Precision | None = None
    _verifier: Any = field(default=None, init=False, repr=False)
    _workspace: Any = field(default=None, init=False, repr=False)

    _recipe_name = "Checked"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.detector, self.segmenter = to_model_name(self.detector), to_model_name(self.segmenter)
        require(self.detector is not None, "`detector` is None. Checked needs a Hub id, a directory or a callable.")
        require_range("score_threshold", self.score_threshold, 0, 1)

    @property
    def overlaps(self) -> bool:  # type: ignore[override]
        """Repairs overlap the next batch, unless CUDA graphs restrict the generator to one thread."""
        return self.generator.overlaps or not isinstance(self.generator, DiffusionGenerator)

    def recipe(self) -> dict[str, Any]:
        return get_recipe_settings(self) | {
            "detector": to_model_name(self.detector),
            "segmenter": to_model_name(self.segmenter),
        }

    def prepare(self, workspace: Workspace) -> None:
        require(
            all(source.record.label is None for source in workspace.sources),
            "Checked confirms boxes, and these images have none. For classification, pass the generator itself.",
        )
        super().prepare(workspace)

    def load(self, workspace: Workspace) -> None:
        prompts = self.class_prompts or getattr(self.generator, "class_prompts", None)
        names, loader = resolve_class_prompts(workspace.class_names, prompts), self._create_loader(workspace)
        super().load(workspace)
        models = load_detector(self.detector, loader, prompts), load_segmenter(self.segmenter, loader)
        self._verifier, self._workspace = LabelVerifier(*models, names, self.score_threshold), workspace

    def review(self, sources: Sequence[Source]) -> None:
        super().review(sources)
        self._references.warn_of_low_recall(sources)

    def unload(self) -> None:
        super().unload()
        self._verifier = self._workspace = None

    def download(self, workspace: Workspace) -> None:
        super().download(workspace)
        download_detector(self.detector, self._create_loader(workspace))
        download_segmenter(self.segmenter, self._create_loader(workspace))

    def generate(self, requests: Sequence[Request]) -> list[Sample]:
        samples = call_generator(self.generator, requests)
        with host_work():
            return self._check_samples(list(map(_convert_to_rgb, samples)), requests)

    def _check_samples(self, samples: list[Sample], requests: Sequence[Request]) -> list[Sample]:
        check, candidates = FinalCheck(self._verifier, self._workspace.masks), {}
        indices = [index for index, sample in enumerate(samples) if not sample.failure_reason]
        for index, reference in zip(
            indices, self._references([requests[index].source for index in indices]), strict=True
        ):
            sample = samples[index]
            record = self._get_custom_record(sample, reference.record)
            keeps_layout = record is None or _has_source_layout(record, reference.record)
            if record and (not keeps_layout or (check.masks and sample.masks is not None)):
                samples[index] = _verify_custom_labels(sample, record, reference, check)
                if not (keeps_layout and samples[index].rejected):
                    continue
            candidates[index] = Candidate(sample, reference)
        for index, checked in zip(candidates, check(list(candidates.values())), strict=True):
            source_record, result = candidates[index].reference.record, CheckResult.from_notes(checked.notes)
            assert result is not None
            if earlier := CheckResult.from_notes(candidates[index].sample.notes, source_record):
                result = _merge_check_results(result, earlier, source_record)
                checked.notes.update(result.to_notes())
            samples[index] = mark_near_copy_as_failed(checked, result.copied_fraction)
        return samples

    @property
    def _references(self) -> ReferenceBuilder:
        return ReferenceBuilder(self._verifier, self._workspace.cache, f"checked {type(self.generator).__name__}")

    def _create_loader(self, workspace: Workspace) -> Loader:
        return Loader(workspace, self.device or getattr(self.generator, "device", None), self.dtype)

    def _get_custom_record(self, sample: Sample, source: Record) -> Record | None:
        if sample.boxes is None and sample.labels is None and sample.masks is None:
            return None
        return apply_annotations(source, validate_annotations(self.generator, sample, source, self._workspace))


def _convert_to_rgb(sample: Sample) -> Sample:
    """Convert as for a real image, so that the check sees the pixels that are used in training."""
    return sample if sample.image.mode == "RGB" else replace(sample, image=to_rgb(sample.image))


def _merge_check_results(result: CheckResult, earlier: CheckResult, record: Record) -> CheckResult:
    """Keep the objects that the generator's `earlier` check copied marked as copied, even if `result` confirms them."""
    causes = [first or second for first, second in zip(earlier.copy_causes, result.copy_causes, strict=True)]
    states = ["copied" if cause else state for cause, state in zip(causes, result.object_states, strict=True)]
    boxes = list(dict.fromkeys(map(tuple, [*earlier.copied_boxes, *result.copied_boxes])))
    # Both checks may have copied the same pixels, so the sum of the fractions is limited to the area of the boxes.
    fractions = earlier.copied_fraction, result.copied_fraction
    box_fraction = rasterize_patches(
        (Patch.from_box(np.array(box), record.frame) for box in boxes), compute_view_size(record.frame)
    ).mean()
    return CheckResult(states, causes, boxes, max(*fractions, min(sum(fractions), float(box_fraction))))


def _has_source_layout(record: Record, source: Record) -> bool:
    """Return whether each box of `record` is one of the boxes of `source`, to within a pixel."""
    scale = np.divide(source.frame * 2, record.frame * 2)
    is_near = (np.abs(record.boxes[:, None] * scale - source.boxes) <= np.maximum(scale, 1)).all(2)
    return len(record.boxes) > 0 and bool((is_near & (record.labels[:, None] == source.labels)).any(1).all())


def _verify_custom_labels(sample: Sample, record: Record, reference: Reference, check: FinalCheck) -> Sample:
    """Confirm or reject a sample that has custom labels, which are in `record`."""
    image, names = sample.image, check.verifier.class_names
    (errors,) = check.verifier.verify([image], [record])
    masks = decode_annotated_masks(record) if check.masks else {}
    undetected = np.flatnonzero(errors.false_negatives).tolist()
    missed = [index for index in undetected if not _is_moved_source_object(image, record, index, reference)]
    required = {index: mask for index, mask in masks.items() if not record.crowd[index]}
    if missed:
        problem = f"the detector does not find its {names[record.labels[missed[0]]]}"
    elif false_positive_labels := _find_new_false_positive_labels(image, errors, reference):
        problem = f"the detector finds an unlabeled {names[min(false_positive_labels)]}"
    elif wrong_masks := check.find_wrong_masks(image, record, required):
        problem = f"the segmenter does not confirm the mask of its {names[record.labels[min(wrong_masks)]]}"
    else:
        states = ["crowd" if crowd else "confirmed" for crowd in record.crowd]
        return replace(sample, notes=sample.notes | CheckResult(states, [None] * len(states)).to_notes())
    return replace(sample, rejected=f"{problem}, and a new layout cannot be repaired from the source")


def _find_new_false_positive_labels(image: Image.Image, errors: DetectionErrors, reference: Reference) -> set[int]:
    """Return the labels of the false positives that match none on the source, by position or by edges."""
    source = reference.image(compute_view_size(reference.record.frame))
    source_false_positives = _list_false_positives(reference.errors, reference.record.frame)

    def is_same_object(patch: Patch, source_patch: Patch) -> bool:
        if compute_box_matches(patch.box[None], source_patch.box[None]):
            return True
        real, crop = (
            np.asarray(source.crop(source_patch.to_pixel_box(source.size))),
            image.crop(patch.to_pixel_box(image.size)),
        )
        box = np.ones(real.shape[:2], bool)
        return any(have_same_edges(real, np.asarray(view), box) for view in (crop, ImageOps.mirror(crop)))

    return {
        label
        for label, patch in _list_false_positives(errors, image.size)
        if not any(
            label == source_label and is_same_object(patch, source_patch)
            for source_label, source_patch in source_false_positives
        )
    }


def _list_false_positives(errors: DetectionErrors, frame: Size) -> list[tuple[int, Patch]]:
    pairs = zip(errors.detections.labels[errors.is_unmatched].tolist(), errors.false_positives.numpy(), strict=True)
    return [(label, Patch.from_box(box, frame)) for label, box in pairs]


def _is_moved_source_object(image: Image.Image, record: Record, index: int, reference: Reference) -> bool:
    """Return whether an object has the edges, mirrored or not, of an undetected source object of its class."""
    source = reference.record
    crop = image.crop(Patch.from_box(record.boxes[index], record.frame).to_pixel_box(image.size))
    source_indices = np.flatnonzero(reference.errors.false_negatives & (source.labels == record.labels[index])).tolist()
    return any(
        reference.resembles_object(source_index, view)
        for source_index in source_indices
        for view in (crop, ImageOps.mirror(crop))
    )
