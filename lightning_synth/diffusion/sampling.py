"""The sampling loop, its settings, and the guided prediction for one batch."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_synth.data.images import Size
from lightning_synth.diffusion.attention import Prompts, build_text_arguments
from lightning_synth.diffusion.network import Arguments, Network
from lightning_synth.diffusion.schedulers import Scheduler, SchedulerChoice, create_unet_scheduler
from lightning_synth.diffusion.stable_diffusion import StableDiffusion
from lightning_synth.generation import device_work

Step = Callable[[Tensor, int], Tensor]
"""A function of the latents and the step index."""


@dataclass(frozen=True)
class CacheSchedule:
    """Which computations sampling skips. The default skips none."""

    full_pass_count: int | None = None
    """The number of evenly spaced steps that run the whole network. The other steps run shallow passes."""
    guided_fraction: float = 1.0
    """Guidance ends after this fraction of the steps that run."""

    def select_full_steps(self, steps: int) -> set[int]:
        pass_count = self.full_pass_count or steps
        return {round(index * steps / pass_count) for index in range(pass_count)}


@dataclass(frozen=True)
class SamplingSettings:
    """The generator settings that the sampling loop uses."""

    steps: int
    guidance_scale: float
    negative_prompt: str
    schedule: CacheSchedule
    scheduler: SchedulerChoice = None

    def create_denoiser(
        self,
        diffusion: StableDiffusion,
        network: Network,
        prompts: Prompts,
        size: Size,
        *,
        seeds: Sequence[int],
        forced_full_steps: Collection[int] = (),
    ) -> tuple["Denoiser", Scheduler]:
        """Return the denoiser and the scheduler for one batch, whose samples have the noise seeds `seeds`."""
        upstream = create_unet_scheduler(diffusion.scheduler_config, self.scheduler, self.steps)
        scheduler, scale = Scheduler(upstream, self.steps, seeds, diffusion.get_latent_shape(size)), self.guidance_scale
        is_guided = scale > 1 and not diffusion.embeds_guidance
        negative = diffusion.text.encode_negative(self.negative_prompt, len(prompts), size) if is_guided else None
        return Denoiser(
            diffusion, network, scheduler, prompts, negative, scale, self.schedule, forced_full_steps
        ), scheduler


class Denoiser:
    """Computes the guided model output for one batch. Steps in `forced_full_steps` always run a full pass."""

    def __init__(
        self,
        diffusion: StableDiffusion,
        network: Network,
        scheduler: Scheduler,
        prompts: Prompts,
        negative: Prompts | None,
        guidance_scale: float,
        schedule: CacheSchedule,
        forced_full_steps: Collection[int] = (),
    ) -> None:
        self.diffusion, self.network, self.scheduler = diffusion, network, scheduler
        self.guidance_scale, self.schedule = guidance_scale, schedule
        self._full_steps = schedule.select_full_steps(scheduler.steps).union(forced_full_steps)
        self._timesteps = diffusion.copy_to_device(scheduler.upstream.timesteps)
        self._unguided = build_text_arguments([prompts]) | diffusion.embed_guidance(guidance_scale, len(prompts))
        self._guided = build_text_arguments([negative, prompts]) if negative else None
        self._deep_features = torch.empty(0)

    def __call__(self, latents: Tensor, index: int, call_index: int = 0) -> Tensor:
        """Return the output for UNet call number `call_index` within step `index`."""
        is_full = index in self._full_steps or not len(self._deep_features)
        return (self.run_full_pass if is_full else self.run_shallow_pass)(latents, index, call_index)

    def run_full_pass(self, latents: Tensor, index: int, call_index: int = 0) -> Tensor:
        arguments = self._build_arguments(latents, index, call_index)
        output, self._deep_features = self.diffusion.run_pass(self.network.run_full_pass, arguments)
        return self._apply_guidance(output, len(latents))

    def run_shallow_pass(self, latents: Tensor, index: int, call_index: int = 0) -> Tensor:
        arguments = self._build_arguments(latents, index, call_index)
        features = self._deep_features[-len(arguments["sample"]) :]  # Guidance may have ended since the full pass.
        return self._apply_guidance(
            self.diffusion.run_pass(self.network.run_shallow_pass, arguments, features), len(latents)
        )

    def _build_arguments(self, latents: Tensor, index: int, call_index: int) -> Arguments:
        first, steps = self.scheduler.first_step, self.scheduler.steps
        guided = self._guided if index - first < self.schedule.guided_fraction * (steps - first) else None
        inputs = latents.repeat(2 if guided else 1, 1, 1, 1).to(self.diffusion.dtype, memory_format=torch.channels_last)
        timestep = self._timesteps[self.scheduler.timestep_indices[index][call_index]]
        arguments = {"sample": inputs, "timestep": timestep, **(guided or self._unguided)}
        return self.network.add_conditioning(arguments, index, steps)

    def _apply_guidance(self, output: Tensor, image_count: int) -> Tensor:
        if len(output) == image_count:
            return output.float()
        unconditional, conditional = output.float().chunk(2)
        return unconditional + self.guidance_scale * (conditional - unconditional)


@device_work()
def sample(
    denoiser: Denoiser, scheduler: Scheduler, latents: Tensor, before_step: Step | None = None, start: int | None = None
) -> Tensor:
    """Denoise `latents`, which are unit noise or, if `start` is set, the result of `add_noise` for step `start`.

    Returns:
        The clean latents. If there is a `before_step`, its result replaces the latents before each step.
    """
    if start is None:
        latents = latents * scheduler.upstream.init_noise_sigma
    else:
        scheduler.set_first_step(start)
    for index in range(start or 0, scheduler.steps):
        if before_step:
            latents = before_step(latents, index)
        for call_index, timestep_index in enumerate(scheduler.timestep_indices[index]):
            output = denoiser(scheduler.scale_model_input(latents, timestep_index), index, call_index)
            latents = scheduler.step(output, timestep_index, latents, index)
    return latents


def look_ahead(denoise: Step, scheduler: Scheduler, latents: Tensor, start: int, steps: int, stride: int = 1) -> Tensor:
    """Return the clean latents as predicted `steps` steps after step `start`, or at the last step if that is earlier.

    It takes DDIM steps (Song et al., 2021) of length `stride`, and changes neither the scheduler's state nor its noise.
    """
    if scheduler.is_consistency and start:  # Each step of a consistency model already predicts the final image.
        return scheduler.last_estimate
    end = min(start + steps, scheduler.steps - 1)
    for index in [*range(start, end, stride), end]:
        clean, noise = scheduler.split_output(denoise(latents / scheduler.get_scale(index), index), latents, index)
        latents = add_noise(scheduler, clean, noise, min(index + stride, end))
    return clean


def add_noise(scheduler: Scheduler, clean: Tensor, noise: Tensor, index: int) -> Tensor:
    """Return the `clean` latents with `noise` added at the level that they have before step `index`."""
    alpha, sigma = scheduler.coefficients[index]
    return alpha * clean + sigma * noise
