"""ReCon's algorithm, from source image to checked sample."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from lightning_synth.diffusion import (
    Backbone,
    Denoiser,
    Layout,
    Prompts,
    SamplingSettings,
    Size,
    StableDiffusion,
    look_ahead,
)
from lightning_synth.diffusion.backbones.base import NetworkFactory
from lightning_synth.diffusion.detail import resample_image
from lightning_synth.diffusion.sampling import Step, add_noise
from lightning_synth.diffusion.sampling import sample as sample_latents
from lightning_synth.generation import Request, Sample, derive_seed, device_work, host_work
from lightning_synth.generation.annotations import describe_scene
from lightning_synth.generation.cache import Arrays
from lightning_synth.generation.metadata import SampleMetadata
from lightning_synth.recon.final_check import Candidate, FinalCheck, mark_near_copy_as_failed
from lightning_synth.recon.preparation import (
    PreparedSource,
    describe_regions,
    downsample_mask_to_cells,
    prepare_sources,
)
from lightning_synth.recon.rectification import Rectifier, compute_rectification_steps
from lightning_synth.recon.reference import Reference, ReferenceBuilder
from lightning_synth.recon.verification import LabelVerifier
from lightning_synth.recon.windows import Inpainting, Window, exclude_window_objects, select_windows

DetectOn = Literal["look_ahead", "estimate", "latent"]

_LATE_STEP_FRACTION = 0.7  # Regions rectified after this fraction of the schedule stay close to the source.


@dataclass(frozen=True, kw_only=True)
class ReConPipeline:
    """Generates batches with loaded models. `ReCon` documents the settings of the same names."""

    diffusion: StableDiffusion
    backbone: Backbone
    create_network: NetworkFactory
    """Returns the UNet conditioned on a batch's edges and boxes."""
    references: ReferenceBuilder
    final_check: FinalCheck | None
    preview_verifier: LabelVerifier
    class_phrases: Sequence[str]
    """Each class's name in prompts."""
    sampling: SamplingSettings
    rectify_at: Sequence[float]
    region_attention: bool
    scene_prompt: str
    detect_on: DetectOn
    look_ahead_steps: int
    look_ahead_stride: int
    dilation: int
    max_windows: int

    @host_work()
    def __call__(self, requests: Sequence[Request], size: Size) -> list[Sample]:
        """Run the paper's algorithm at one working size, then the final check and the windows of large images."""
        references = self.references([request.source for request in requests])
        if self.final_check:
            return self._generate_checked(requests, references, size, self.final_check)
        pairs = zip(self._generate(requests, references, size), references, strict=True)
        return [
            replace(sample, image=resample_image(sample.image, reference.record.frame)) for sample, reference in pairs
        ]

    def _generate_checked(
        self, requests: Sequence[Request], references: Sequence[Reference], size: Size, check: FinalCheck
    ) -> list[Sample]:
        cell, max_windows = self.diffusion.vae_scale_factor, self.max_windows
        windows = [select_windows(request.source.record, size, cell, max_windows, request.seed) for request in requests]
        unwindowed = list(map(exclude_window_objects, windows, references))
        samples = check(
            list(map(Candidate, self._generate(requests, unwindowed, size), unwindowed, map(bool, windows)))
        )
        samples = [
            mark_near_copy_as_failed(sample, SampleMetadata.from_notes(sample.notes).copied_fraction or 0)
            for sample in samples
        ]
        for window_index in range(max(map(len, windows))):
            if indices := [
                index
                for index, sample in enumerate(samples)
                if window_index < len(windows[index]) and not sample.failure_reason
            ]:
                jobs = [
                    (requests[index], references[index], samples[index], windows[index][window_index])
                    for index in indices
                ]
                for index, window_sample in zip(indices, check(self._generate_windows(jobs, size)), strict=True):
                    samples[index] = windows[index][window_index].merge(samples[index], window_sample)
        return samples

    def _generate(
        self,
        requests: Sequence[Request],
        references: Sequence[Reference],
        size: Size,
        inpaintings: Sequence[Inpainting] = (),
    ) -> list[Sample]:
        """Run Algorithm 1, and return images of the working size. `inpaintings` restricts it to their objects."""
        diffusion, seeds = self.diffusion, [request.seed for request in requests]
        sources = self._prepare_sources(requests, references, size)
        scenes = [describe_scene(source.record, self.class_phrases, self.scene_prompt) for source in sources]
        steps = compute_rectification_steps(self.rectify_at, self.sampling.steps)
        prompts = self._encode_prompts(scenes, sources, size)
        with device_work():
            network = self.create_network([self._build_layout(source) for source in sources])
        denoiser, scheduler = self.sampling.create_denoiser(
            diffusion, network, prompts, size, forced_full_steps=steps, seeds=seeds
        )
        noise = diffusion.create_noise(seeds, size)
        predict = partial(self._predict_preview_latents, denoiser, scheduler)
        rectify = Rectifier(diffusion, scheduler, self.preview_verifier, predict, steps, self.dilation, sources, noise)
        hook = self._build_inpainting_hook(inpaintings, size, scheduler, noise, rectify) if inpaintings else rectify
        samples = diffusion.decode_samples(sample_latents(denoiser, scheduler, noise, before_step=hook))

        late_step = _LATE_STEP_FRACTION * self.sampling.steps
        for index, sample in enumerate(samples):
            samples[index] = replace(sample, notes=rectify.get_metadata(index, scenes[index]).to_notes())
            if not inpaintings:
                samples[index] = mark_near_copy_as_failed(
                    samples[index], rectify.compute_replaced_fraction(late_step, index)
                )
        return samples

    def _generate_windows(
        self, jobs: Sequence[tuple[Request, Reference, Sample, Window]], size: Size
    ) -> list[Candidate]:
        """For each job, inpaint the window's objects into that region of the job's sample."""
        requests = [
            Request(window.to_source(request.source.key, reference), derive_seed(request.seed, window.box))
            for request, reference, _, window in jobs
        ]
        references = self.references([request.source for request in requests])
        backgrounds = [sample.image.crop(window.box) for _, _, sample, window in jobs]
        inpaintings = list(map(Inpainting.from_reference, backgrounds, references))
        samples = self._generate(requests, references, size, inpaintings)
        return [
            Candidate(inpainting.apply(sample), reference)
            for sample, inpainting, reference in zip(samples, inpaintings, references, strict=True)
        ]

    def _build_inpainting_hook(
        self, inpaintings: Sequence[Inpainting], size: Size, scheduler: Any, noise: Tensor, rectify: Step
    ) -> Step:
        """Return a step hook that resets the latents outside the objects to the noised background."""
        diffusion = self.diffusion
        background = diffusion.encode([resample_image(inpainting.background, size) for inpainting in inpaintings])
        masks = [np.asarray(inpainting.opacity.resize(size)) > 0 for inpainting in inpaintings]
        cells = np.stack([downsample_mask_to_cells(mask, diffusion.vae_scale_factor) for mask in masks])
        is_object = diffusion.copy_to_device(torch.from_numpy(cells)[:, None])

        def restore_background_and_rectify(latents: Tensor, index: int) -> Tensor:
            return rectify(torch.where(is_object, latents, add_noise(scheduler, background, noise, index)), index)

        return restore_background_and_rectify

    def _prepare_sources(
        self, requests: Sequence[Request], references: Sequence[Reference], size: Size
    ) -> list[PreparedSource]:
        def compute_arrays(indices: list[int]) -> list[Arrays]:
            return prepare_sources(
                [references[index] for index in indices], size, self.diffusion, self.backbone, self.dilation
            )

        stored = self.references.get_or_compute([request.source for request in requests], "prepared", compute_arrays)
        return [PreparedSource(reference, **arrays) for reference, arrays in zip(references, stored, strict=True)]

    def _encode_prompts(self, scenes: Sequence[str], sources: Sequence[PreparedSource], size: Size) -> Prompts:
        if not self.region_attention:
            return self.diffusion.text.encode_prompts([[scene] for scene in scenes], size)
        regions = [describe_regions(source.record, self.class_phrases, source.owners) for source in sources]
        names, cells = zip(*regions, strict=True)
        texts = [[scene, *present] for scene, present in zip(scenes, names, strict=True)]
        return self.diffusion.text.encode_prompts(texts, size, torch.from_numpy(np.stack(cells)))

    def _build_layout(self, source: PreparedSource) -> Layout:
        record = source.record
        boxes = record.boxes / np.array(record.frame * 2, np.float32)
        return Layout(source.control_map, boxes, [self.class_phrases[label] for label in record.labels])

    def _predict_preview_latents(self, denoiser: Denoiser, scheduler: Any, latents: Tensor, index: int) -> Tensor:
        """Return the latents that are decoded for the detector before step `index`."""
        match self.detect_on:
            case "look_ahead":
                steps, stride = self.look_ahead_steps, self.look_ahead_stride
                return look_ahead(denoiser.run_shallow_pass, scheduler, latents, index, steps, stride)
            case "estimate":
                return look_ahead(denoiser.run_full_pass, scheduler, latents, index, 0)
        return latents
