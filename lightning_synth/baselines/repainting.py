"""Baselines that regenerate a source image from its edges or its latent, and do not verify the labels."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from lightning_synth.data import Record
from lightning_synth.diffusion import DEFAULT_MODEL, Denoiser, DiffusionGenerator, Network, Scheduler, Size
from lightning_synth.diffusion.detail import match_source_sharpness, resample_image
from lightning_synth.diffusion.sampling import add_noise, sample
from lightning_synth.errors import require_range
from lightning_synth.generation import Request, Sample, Workspace, host_work, to_model_name
from lightning_synth.generation.annotations import describe_scene
from lightning_synth.recon import ReCon
from lightning_synth.recon.preparation import downsample_mask_to_cells, iterate_object_masks
from lightning_synth.text import get_class_phrases


@dataclass(eq=False)
class PlainControlNet(ReCon):
    """ReCon with all of its additions disabled, which is equal to diffusers' pipeline. It loads no detector.

    Example:
        ```python
        data = SyntheticCocoDataModule("coco", PlainControlNet())
        ```
    """

    rectify_at: Sequence[float] = ()
    region_attention: bool = False
    final_check: bool = False
    erase_false_positives: bool = False

    _recipe_name = "PlainControlNet"


@dataclass(frozen=True)
class _Batch:
    """Sources with the same working size, and the inputs for denoising them."""

    records: Sequence[Record]
    images: Sequence[Image.Image]
    size: Size
    source_latents: Tensor
    noise: Tensor
    denoiser: Denoiser
    scheduler: Scheduler

    def add_noise(self, index: int) -> Tensor:
        return add_noise(self.scheduler, self.source_latents, self.noise, index)


@dataclass(eq=False)
class Repainter(DiffusionGenerator):
    """The base of `SDEdit` and `BackgroundInpainting`, with the arguments that they share.

    Args:
        model: Stable Diffusion 1.x, 2.x or XL, as a Hub id or a local directory.
        class_prompts: The text that prompts use in place of class names such as `defect_A`.
        scene_prompt: The prompt, as for `ReCon`.
        adapter: A directory that `lightning-synth adapt` wrote.
    """

    model: str | Path = DEFAULT_MODEL
    class_prompts: dict[str, str] | None = None
    scene_prompt: str = "{caption}"
    adapter: str | Path | None = None
    _diffusion: Any = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.model, self.adapter = to_model_name(self.model), to_model_name(self.adapter)

    def load(self, workspace: Workspace) -> None:
        self._class_words = get_class_phrases(workspace.class_names, self.class_prompts)
        self._diffusion = self.load_diffusion(self.model, self.create_loader(workspace), self.adapter)
        self.fit_batch_size(self._diffusion, workspace.sources)

    def generate(self, requests: Sequence[Request]) -> list[Sample]:
        return self.generate_by_size(self._diffusion, requests, self._generate_batch)

    def unload(self) -> None:
        self._diffusion = None

    def download(self, workspace: Workspace) -> None:
        self.download_diffusion(self.model, self.create_loader(workspace))

    def _generate_batch(self, requests: Sequence[Request], size: Size) -> list[Sample]:
        diffusion, records = self._diffusion, [request.source.record for request in requests]
        with host_work():
            images = [record.load() for record in records]
            resized = [resample_image(image, size) for image in images]
        scenes = [describe_scene(record, self._class_words, self.scene_prompt) for record in records]
        prompts, seeds = (
            diffusion.text.encode_prompts([[scene] for scene in scenes], size),
            [request.seed for request in requests],
        )
        denoiser, scheduler = self.sampling.create_denoiser(
            diffusion, Network(diffusion.unet), prompts, size, seeds=seeds
        )
        source_latents, noise = diffusion.encode(resized), diffusion.create_noise(seeds, size)
        samples = self._repaint_batch(_Batch(records, images, size, source_latents, noise, denoiser, scheduler))
        return [replace(generated, notes={"prompt": scene}) for generated, scene in zip(samples, scenes, strict=True)]

    @abstractmethod
    def _repaint_batch(self, batch: _Batch) -> list[Sample]:
        """Return the generated images, each at its source's size."""


@dataclass(eq=False)
class SDEdit(Repainter):
    """Adds noise to the source up to an intermediate timestep, and denoises it (Meng et al., 2022).

    Args:
        strength: The fraction of the schedule that is run. Higher values change more, and invalidate more labels.

    Example:
        ```python
        data = SyntheticCocoDataModule("coco", SDEdit(strength=0.3))
        ```
    """

    strength: float = 0.5

    _recipe_name = "SDEdit"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range("strength", self.strength, 1 / self.sampling.steps, 1)

    def _repaint_batch(self, batch: _Batch) -> list[Sample]:
        start = batch.scheduler.steps - max(1, int(batch.scheduler.steps * self.strength))
        samples = self._diffusion.decode_samples(
            sample(batch.denoiser, batch.scheduler, batch.add_noise(start), start=start)
        )
        with host_work():
            pairs = zip(samples, batch.images, strict=True)
            return [
                replace(generated, image=resample_image(generated.image, source.size)) for generated, source in pairs
            ]


@dataclass(eq=False)
class BackgroundInpainting(Repainter):
    """Generates a new background. The source's pixels are kept inside each object's mask, or its box if it has no mask.

    Example:
        ```python
        data = SyntheticCocoDataModule("coco", BackgroundInpainting(scene_prompt="A photo of an empty street"))
        ```
    """

    scene_prompt: str = "A photo of an empty scene"  # Naming the objects would generate unlabeled ones.

    _recipe_name = "BackgroundInpainting"

    def _repaint_batch(self, batch: _Batch) -> list[Sample]:
        with host_work():
            masks = [_build_foreground_mask(record) for record in batch.records]
            cells = [
                downsample_mask_to_cells(np.asarray(mask.resize(batch.size)), self._diffusion.vae_scale_factor)
                for mask in masks
            ]
        is_object = self._diffusion.copy_to_device(torch.from_numpy(np.stack(cells))[:, None])

        def restore_objects(latents: Tensor, index: int) -> Tensor:
            return torch.where(is_object, batch.add_noise(index), latents) if index else latents

        latents = torch.where(
            is_object, batch.source_latents, sample(batch.denoiser, batch.scheduler, batch.noise, restore_objects)
        )
        samples = self._diffusion.decode_samples(latents)
        with host_work():
            return [
                generated
                if generated.failure_reason
                else replace(
                    generated, image=Image.composite(image, match_source_sharpness(image, generated.image), mask)
                )
                for generated, image, mask in zip(samples, batch.images, masks, strict=True)
            ]


def _build_foreground_mask(record: Record) -> Image.Image:
    union = np.zeros(record.frame[::-1], bool)
    for mask in iterate_object_masks(record):
        union |= mask
    return Image.fromarray(union)
