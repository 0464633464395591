"""Selecting and building a diffusers scheduler, and stepping it for one batch."""

__lazy_modules__ = ["diffusers"]

import inspect
import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import diffusers
import torch
from torch import Tensor

from lightning_synth.errors import SettingError, require

SchedulerChoice = str | dict[str, Any] | None
"""A diffusers class name, or `{"class_path": name, "init_args": {...}}`."""

CONSISTENCY_SCHEDULERS = ("LCMScheduler", "TCDScheduler")
_EXAMPLE = "such as 'DPMSolverMultistepScheduler'"


def normalize_scheduler(scheduler: Any) -> SchedulerChoice:
    """Return a scheduler's name, class, instance or config mapping as plain values, equal for equal schedulers.

    Raises:
        SettingError: If `scheduler` is none of those.
    """
    match scheduler:
        case None:
            return None
        case str():
            name, options = scheduler, {}
        case {"class_path": str(name)} if isinstance(scheduler.get("init_args", {}), Mapping):
            options = dict(scheduler.get("init_args", {}))
        case type():
            name, options = scheduler.__name__, {}
        case _ if isinstance(config := getattr(scheduler, "config", None), Mapping):
            name, accepted = type(scheduler).__name__, inspect.signature(type(scheduler)).parameters
            options = {key: value for key, value in _remove_defaults(config).items() if key in accepted}
        case _:
            raise SettingError(f"`scheduler` is {scheduler!r:.80}. Name one of diffusers' schedulers, {_EXAMPLE}.")
    name = name.rpartition(".")[2] if name.startswith("diffusers.") else name
    return {"class_path": name, "init_args": options} if options else name


def build_scheduler(config: Mapping[str, Any], choice: SchedulerChoice) -> Any:
    """Return the scheduler `choice`, or by default the one that `config` names, with the checkpoint's `config`.

    Raises:
        SettingError: If diffusers has no such scheduler, or if it does not accept the `init_args`.
    """
    choice = choice or config["_class_name"]
    name, options = (choice["class_path"], choice["init_args"]) if isinstance(choice, dict) else (choice, {})
    cls: Any = getattr(diffusers, name, None)
    require(hasattr(cls, "set_timesteps"), f"diffusers has no scheduler {name}. Set `scheduler` to one, {_EXAMPLE}.")
    accepted = inspect.signature(cls).parameters
    unknown = sorted(set(options) - set(accepted))
    require(not unknown, f"{name} has no setting {', '.join(unknown)}. Correct the `scheduler`'s `init_args`.")
    # Latents must never be clipped, yet DDIM does that unless a config says otherwise.
    settings = {**_remove_defaults(config), "clip_sample": False, **options}
    return cls(**{key: value for key, value in settings.items() if key in accepted})


def _remove_defaults(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return `config` without its class's defaults, which another class must not inherit."""
    return {key: value for key, value in config.items() if key not in config.get("_use_default_values", ())}


def _select_default_scheduler(config: Mapping[str, Any]) -> str:
    """Return DDIM, as in both papers, unless the checkpoint was distilled or trained for its bundled scheduler."""
    starts_at_pure_noise = config.get("timestep_spacing") == "trailing" or config.get("rescale_betas_zero_snr")
    needs_bundled = starts_at_pure_noise or config["_class_name"] in CONSISTENCY_SCHEDULERS
    return config["_class_name"] if needs_bundled else "DDIMScheduler"


def create_unet_scheduler(config: Mapping[str, Any], choice: SchedulerChoice, steps: int) -> Any:
    """Return a scheduler for `steps` steps of Stable Diffusion. It stays on the CPU, to avoid device synchronization.

    Raises:
        SettingError: If the scheduler is incompatible with the UNet or with `steps`.
    """
    try:
        scheduler = build_scheduler(config, choice or _select_default_scheduler(config))
        cls, accepted = type(scheduler), inspect.signature(type(scheduler)).parameters
        # A scheduler with an internal noise sampler would ignore the samples' seeds.
        is_compatible = (
            hasattr(cls, "add_noise") and "beta_schedule" in accepted and "noise_sampler_seed" not in accepted
        )
        message = f"{cls.__name__} cannot sample Stable Diffusion's UNet. Pass another `scheduler`, {_EXAMPLE}."
        require(is_compatible, message)
        scheduler.set_timesteps(steps)
    except SettingError:
        raise
    except (ValueError, TypeError, ImportError, NotImplementedError) as error:
        cause = " ".join(str(error).split()).rstrip(".")
        raise SettingError(
            f"scheduler={choice!r} cannot run {steps} steps: {cause}. Change `scheduler` or `num_inference_steps`."
        ) from error
    return scheduler


def sample_noise(generators: Sequence[torch.Generator], shape: Sequence[int]) -> Tensor:
    """Return one row of CPU noise per generator, so that the values depend on neither the device nor the batch."""
    return torch.stack([torch.randn(shape, generator=generator) for generator in generators])


def create_generators(seeds: Sequence[int]) -> list[torch.Generator]:
    return [torch.Generator().manual_seed(seed) for seed in seeds]


class Scheduler:
    """Wraps a diffusers scheduler for one batch, and addresses steps by index even if one takes several UNet calls.

    As in diffusers' pipelines, a stochastic scheduler continues each seed's stream after the initial noise of `shape`.
    """

    def __init__(self, upstream: Any, steps: int, seeds: Sequence[int], shape: Sequence[int]) -> None:
        self.upstream, self.steps, self.first_step = upstream, steps, 0
        self.is_consistency = type(upstream).__name__ in CONSISTENCY_SCHEDULERS
        self.last_estimate = torch.empty(0)
        """The clean latents that a consistency model predicted in its last step."""
        # Second-order schedulers call the UNet twice in every step but the last, and PNDM more often in the first.
        count = len(upstream.timesteps)
        starts = [0, *(count - 1 - (steps - 1 - index) * upstream.order for index in range(1, steps)), count]
        self.timestep_indices = [range(*bounds) for bounds in pairwise(starts)]
        """For each step, its indices into `upstream.timesteps`."""
        self.coefficients: list[list[float]] = [
            upstream.add_noise(*torch.eye(2)[:, None], upstream.timesteps[start, None])[0].tolist()
            for start in starts[:-1]
        ]
        """For each step, (alpha, sigma) such that its input latents are `alpha * clean + sigma * noise`."""
        generators = create_generators(seeds)
        sample_noise(generators, shape)
        options, accepted = {"generator": generators, "eta": 0.0}, inspect.signature(upstream.step).parameters
        self._options = {name: value for name, value in options.items() if name in accepted}

    def set_first_step(self, index: int) -> None:
        self.first_step = index
        if hasattr(self.upstream, "set_begin_index"):
            self.upstream.set_begin_index(self.timestep_indices[index].start)

    def scale_model_input(self, latents: Tensor, timestep_index: int) -> Tensor:
        return self.upstream.scale_model_input(latents, self.upstream.timesteps[timestep_index])

    def step(self, output: Tensor, timestep_index: int, latents: Tensor, index: int) -> Tensor:
        if self.is_consistency:
            self.last_estimate, _ = self.split_output(output, latents, index)
        timestep = self.upstream.timesteps[timestep_index]
        return self.upstream.step(output, timestep, latents, **self._options, return_dict=False)[0]

    def get_scale(self, index: int) -> float:
        """Return the ratio of the latents before step `index` to the UNet's input. It is 1 except for Euler types."""
        return math.hypot(*self.coefficients[index])

    def split_output(self, output: Tensor, latents: Tensor, index: int) -> tuple[Tensor, Tensor]:
        """Return the clean latents and the noise that the UNet's `output` at step `index` predicts."""
        (alpha, sigma), scale = self.coefficients[index], self.get_scale(index)
        match self.upstream.config.prediction_type:
            case "epsilon":
                clean = (latents - sigma * output) / alpha
            case "v_prediction":
                clean = (alpha * latents / scale - sigma * output) / scale
            case _:
                clean = output
        return clean, (latents - alpha * clean) / sigma
