"""Region-guided rectification (Algorithm 1, stage 2): regions with label errors get the noised source."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_synth.data.masks import encode_mask
from lightning_synth.diffusion import StableDiffusion
from lightning_synth.diffusion.sampling import Step, add_noise
from lightning_synth.generation import host_work
from lightning_synth.generation.metadata import SampleMetadata
from lightning_synth.perception import to_pil
from lightning_synth.recon.preparation import PreparedSource, dilate, downsample_mask_to_cells
from lightning_synth.recon.verification import DetectionErrors, LabelVerifier, Masks

_MIN_SCORE_RATIO = 0.8  # Stricter than the final check's ratio, because a rectified object need not be copied.


def compute_rectification_steps(remaining_fractions: Iterable[float], steps: int) -> set[int]:
    """Return the steps to rectify before. Step 0 is excluded, because the look-ahead reuses an earlier step."""
    return {max(1, min(round((1 - fraction) * steps), steps - 1)) for fraction in remaining_fractions}


@dataclass
class Rectifier:
    """The step hook of one batch. Before each of `steps`, it restores the source wherever there is a label error."""

    diffusion: StableDiffusion
    scheduler: Any
    verifier: LabelVerifier
    predict: Step
    """Maps the latents before a step to the latents that are decoded for the detector."""
    steps: Collection[int]
    dilation: int
    sources: Sequence[PreparedSource]
    noise: Tensor
    _replaced_at: np.ndarray = field(init=False)
    """For each latent cell, the last step before which it was replaced, or 0."""

    def __post_init__(self) -> None:
        self._replaced_at = np.zeros((len(self.noise), *self.noise.shape[2:]), int)

    def __call__(self, latents: Tensor, index: int) -> Tensor:
        if index not in self.steps:
            return latents
        diffusion = self.diffusion
        error_cells = self._find_error_cells(list(diffusion.decode_preview(self.predict(latents, index))))
        if not error_cells.any():
            return latents
        self._replaced_at[error_cells] = index
        clean = diffusion.copy_to_device(torch.from_numpy(np.stack([source.latent for source in self.sources])))
        mask = diffusion.copy_to_device(torch.from_numpy(error_cells)[:, None])
        return torch.where(mask, add_noise(self.scheduler, clean, self.noise, index), latents)

    def get_metadata(self, image_index: int, prompt: str) -> SampleMetadata:
        """Return the metadata of one image: its `prompt` and the latent cells that were replaced."""
        cells = self._replaced_at[image_index] > 0
        return SampleMetadata(
            prompt, rectified_fraction=round(float(cells.mean()), 4), rectified_rle=encode_mask(cells)
        )

    def compute_replaced_fraction(self, step: float, image_index: int) -> float:
        """Return the fraction of one image's cells that were replaced at `step` or later."""
        return float((self._replaced_at[image_index] >= step).mean())

    def _find_error_cells(self, previews: list[Tensor]) -> np.ndarray:
        records = [source.record for source in self.sources]
        results = zip(self.sources, self.verifier.detect(previews, records), to_pil(previews), strict=True)
        with host_work():
            errors = [
                source.reference.find_label_errors(detections, image, _MIN_SCORE_RATIO)
                for source, detections, image in results
            ]
            false_positive_masks = self.verifier.segment(
                previews, [image_errors.false_positives for image_errors in errors], records
            )
            return np.stack(list(map(self._to_error_cells, self.sources, errors, false_positive_masks)))

    def _to_error_cells(
        self, source: PreparedSource, errors: DetectionErrors, false_positive_masks: Masks
    ) -> np.ndarray:
        mask = dilate(false_positive_masks.pixels.max(0, initial=False), self.dilation)
        return downsample_mask_to_cells(mask, self.diffusion.vae_scale_factor) | np.isin(
            source.owners, np.flatnonzero(errors.false_negatives)
        )
