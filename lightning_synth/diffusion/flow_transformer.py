"""Flow-matching transformers (Esser et al., 2024). Their diffusers pipelines encode the prompts and sample."""

__lazy_modules__ = ["diffusers"]

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import diffusers
import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import pixel_unshuffle

from lightning_synth.diffusion.sampling import SamplingSettings
from lightning_synth.diffusion.schedulers import SchedulerChoice, build_scheduler, create_generators, sample_noise
from lightning_synth.diffusion.stable_diffusion import NOT_FINITE, Size
from lightning_synth.errors import require
from lightning_synth.generation import Loader, Sample
from lightning_synth.generation.device_lock import to_device

_PATCH_SIZE = 2  # Latent positions per token, along each axis.
_SCHEDULER = "FlowMatchEulerDiscreteScheduler"


class FlowTransformer(ABC):
    """A loaded model. Subclasses reproduce their pipeline's steps around the transformer, which training needs."""

    pipeline_class: ClassVar[str]
    lora_components: ClassVar[Sequence[str]]
    """The pipeline components that diffusers can load a LoRA into."""

    def __init__(
        self, name: str, loader: Loader, compile: bool | str = False, scheduler: SchedulerChoice = None
    ) -> None:
        self.device, self.dtype = loader.device, loader.language_model_dtype
        self.pipeline = loader.load_diffusers_model(getattr(diffusers, self.pipeline_class), name, dtype=self.dtype)
        if scheduler:
            self.pipeline.scheduler = build_scheduler(self.pipeline.scheduler.config, scheduler)
        self.pipeline.set_progress_bar_config(disable=True)
        for component in self.pipeline.components.values():
            if isinstance(component, torch.nn.Module):
                loader.register_model(
                    component.requires_grad_(False)
                )  # Otherwise text encoders without a LoRA would train.
        self.transformer, self.vae = self.pipeline.transformer, self.pipeline.vae
        self.vae.enable_slicing()  # The VAE needs more memory per image than any other model.
        if compile:
            self.transformer.compile(mode=compile if isinstance(compile, str) else None)

    @classmethod
    def download(cls, name: str, loader: Loader) -> None:
        """Download the files of the model `name` into the Hugging Face cache, without loading it."""
        loader.download(getattr(diffusers, cls.pipeline_class), name)

    def get_working_size(self, resolution: int | None = None) -> Size:
        """Return the square size to generate at: the nearest whole number of tokens to `resolution`."""
        scale_factor = self.pipeline.vae_scale_factor
        side = resolution or self.pipeline.default_sample_size * scale_factor
        side = max(1, round(side / (scale_factor * _PATCH_SIZE))) * scale_factor * _PATCH_SIZE
        return side, side

    def generate_samples(
        self,
        prompts: list[str],
        seeds: Sequence[int],
        size: Size,
        sampling: SamplingSettings,
        initial_images: Sequence[Image.Image] = (),
        start: int = 0,
    ) -> list[Sample]:
        """Return one sample per prompt. With `initial_images`, sampling starts from them, noised to step `start`."""
        pixels = self.pipeline(
            prompt=prompts,
            width=size[0],
            height=size[1],
            num_inference_steps=sampling.steps,
            guidance_scale=sampling.guidance_scale,
            generator=create_generators(seeds),
            output_type="np",
            **self._build_negative_arguments(sampling.negative_prompt, len(prompts)),
            **(self._build_start_arguments(initial_images, seeds, start, sampling.steps) if initial_images else {}),
        ).images
        images = self.pipeline.numpy_to_pil(np.nan_to_num(pixels))
        return [
            Sample(image, rejected=None if np.isfinite(row).all() else NOT_FINITE)
            for image, row in zip(images, pixels, strict=True)
        ]

    @abstractmethod
    def normalize_latents(self, latents: Tensor) -> Tensor:
        """Return the VAE's `latents` normalized for the transformer, with shape (batch, channels, height, width)."""

    @abstractmethod
    def predict_velocity(self, noisy: Tensor, timesteps: Tensor, prompts: list[str]) -> Tensor:
        """Return the model's estimate of the noise minus the clean latents, in the shape of `noisy`."""

    @abstractmethod
    def _build_negative_arguments(self, text: str, count: int) -> dict[str, Any]:
        """Return the pipeline's arguments for a negative prompt."""

    @abstractmethod
    def _compute_sigmas(self, steps: int) -> np.ndarray:
        """Return the noise levels that the pipeline passes to its scheduler by default."""

    def _pack_latents(self, latents: Tensor) -> Tensor:
        """Return `latents` in the layout that the pipeline uses between steps."""
        return latents

    def _build_start_arguments(
        self, images: Sequence[Image.Image], seeds: Sequence[int], start: int, steps: int
    ) -> dict:
        """Return the pipeline's arguments for running only the steps from `start` on, beginning with `images`.

        The noise levels are known only after the pipeline has shifted them. So it starts one step early, and a callback
        replaces that step's result.
        """
        pixels = self.pipeline.image_processor.preprocess(list(images)).to(self.device, self.vae.dtype)
        clean = self.normalize_latents(self.vae.encode(pixels).latent_dist.mean.float())
        noise = sample_noise_like(clean, seeds)

        def replace_latents(
            pipeline: Any, index: int, timestep: Tensor, tensors: dict[str, Tensor]
        ) -> dict[str, Tensor]:
            if index > 0:
                return {}
            noisy = clean.lerp(noise, float(pipeline.scheduler.sigmas[1]))
            return {"latents": self._pack_latents(noisy).to(tensors["latents"])}

        return {"sigmas": self._compute_sigmas(steps)[start - 1 :].tolist(), "callback_on_step_end": replace_latents}


class StableDiffusion3(FlowTransformer):
    """Stable Diffusion 3 and 3.5."""

    pipeline_class = "StableDiffusion3Pipeline"
    lora_components = ("transformer", "text_encoder", "text_encoder_2")

    def normalize_latents(self, latents: Tensor) -> Tensor:
        return (latents - self.vae.config.shift_factor) * self.vae.config.scaling_factor

    def predict_velocity(self, noisy: Tensor, timesteps: Tensor, prompts: list[str]) -> Tensor:
        tokens, _, pooled, _ = self.pipeline.encode_prompt(prompts, None, None, do_classifier_free_guidance=False)
        return self.transformer(
            hidden_states=noisy, timestep=timesteps, encoder_hidden_states=tokens, pooled_projections=pooled
        ).sample

    def _build_negative_arguments(self, text: str, count: int) -> dict[str, Any]:
        return {"negative_prompt": [text] * count}

    def _compute_sigmas(self, steps: int) -> np.ndarray:
        return np.linspace(self.pipeline.scheduler.sigma_max, self.pipeline.scheduler.sigma_min, steps)


class Flux2Klein(FlowTransformer):
    """FLUX.2 klein, whose transformer reads each patch of the latents as a token with its own coordinates."""

    pipeline_class = "Flux2KleinPipeline"
    lora_components = ("transformer",)

    def normalize_latents(self, latents: Tensor) -> Tensor:
        mean, variance = (row.float()[:, None, None] for row in (self.vae.bn.running_mean, self.vae.bn.running_var))
        return (pixel_unshuffle(latents, _PATCH_SIZE) - mean) / (variance + self.vae.config.batch_norm_eps).sqrt()

    def predict_velocity(self, noisy: Tensor, timesteps: Tensor, prompts: list[str]) -> Tensor:
        tokens, text_ids = self.pipeline.encode_prompt(prompts)
        axes = (1, *noisy.shape[2:], 1)  # Image, row, column and text position.
        image_ids = torch.cartesian_prod(*(torch.arange(length, device=self.device) for length in axes))
        predicted = self.transformer(
            hidden_states=self._pack_latents(noisy),
            timestep=timesteps / 1000,
            encoder_hidden_states=tokens,
            txt_ids=text_ids,
            img_ids=image_ids,
        ).sample
        return predicted.mT.reshape(noisy.shape)

    def _build_negative_arguments(self, text: str, count: int) -> dict[str, Any]:
        return {"negative_prompt_embeds": self.pipeline.encode_prompt(text, num_images_per_prompt=count)[0]}

    def _compute_sigmas(self, steps: int) -> np.ndarray:
        return np.linspace(1, 1 / steps, steps)

    def _pack_latents(self, latents: Tensor) -> Tensor:
        return latents.flatten(2).mT


def find_flow_class(model_index: Mapping[str, Any]) -> type[FlowTransformer] | None:
    """Return the class that loads a checkpoint with this `model_index.json`, or None if it is not a flow model."""
    pipeline_name = str(model_index.get("_class_name"))
    return next((cls for cls in (StableDiffusion3, Flux2Klein) if pipeline_name.startswith(cls.__name__)), None)


def check_scheduler(choice: SchedulerChoice) -> None:
    """Raise `SettingError` unless `choice` is Euler. The pipelines pass sigmas and no seed, which rules out others."""
    is_euler = type(build_scheduler({}, choice or _SCHEDULER)).__name__ == _SCHEDULER
    require(is_euler, f"BOB samples this model only with {_SCHEDULER}. Remove scheduler={choice!r}.")


def sample_noise_like(latents: Tensor, seeds: Sequence[int]) -> Tensor:
    return to_device(sample_noise(create_generators(seeds), latents.shape[1:]), latents.device)
