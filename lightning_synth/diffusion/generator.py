"""The settings and model loading that all generators on Stable Diffusion share."""

__lazy_modules__ = ["lightning_synth.diffusion.diffusers_patches"]  # It imports Triton.

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, ClassVar, Literal, cast

import psutil
import torch

from lightning_synth.data.images import Size, map_by_size
from lightning_synth.diffusion.adapters import ADAPTER_FILE, ADAPTER_HINT, fuse_adapter
from lightning_synth.diffusion.architecture import Architecture
from lightning_synth.diffusion.diffusers_patches import fold_upsamplers
from lightning_synth.diffusion.sampling import CacheSchedule, SamplingSettings
from lightning_synth.diffusion.schedulers import SchedulerChoice, create_unet_scheduler, normalize_scheduler
from lightning_synth.diffusion.stable_diffusion import StableDiffusion, download_pipeline, validate_safety_checker
from lightning_synth.errors import require, require_choice, require_count, require_range
from lightning_synth.generation import (
    Generator,
    Loader,
    Precision,
    Request,
    Sample,
    Source,
    Workspace,
    get_recipe_settings,
    hashed_unless_default,
    to_model_name,
)
from lightning_synth.generation.micro_batching import get_free_bytes

Speed = Literal["exact", "fast", "turbo"]

_FAST_SCHEDULE = CacheSchedule(full_pass_count=6, guided_fraction=0.3)
_MAX_FAST_STEPS = 25  # Further steps would all be shallow.
_TURBO_STEPS, _MAX_TURBO_STEPS = 4, 8
_TURBO_LORA_HINT = "Pass an LCM-LoRA that was distilled for this model as `turbo_lora`"

# Memory use of Stable Diffusion with a ControlNet and guidance. If it is underestimated, the batch size halves.
_VALUES_PER_PIXEL = 1000  # Per image, including two waiting batches and the allocator's overhead.
_FIXED_VALUES_PER_PIXEL = 3000  # Per batch: the VAE, the detector and the segmenter run on few images at a time.
_HOST_BYTES_PER_PIXEL = 64  # Per source image: twice the eight copies that are read, patched and written at once.
_MAX_BATCH_SIZE = 32  # A pass then takes longer than the 70 ms that Python needs to launch it, even on an H100.


@dataclass(eq=False, kw_only=True)
class DiffusionGenerator(Generator):
    """The keyword arguments of ReCon, BOB and the baselines.

    Args:
        speed: `exact` is the paper's algorithm. `fast` reuses deep features between steps, and ends guidance early.
            `turbo` generates in a few steps with an LCM-LoRA.
        num_inference_steps: 25 by default, and 50 in BOB. `fast` runs at most 25. `turbo` has 4, and takes up to 8.
        guidance_scale: Classifier-free guidance, which 1 turns off. 4 by default, 2 in BOB, and 1 with `turbo`.
        negative_prompt: The prompt that guidance steers away from.
        scheduler: A diffusers scheduler's name, or `{"class_path": name, "init_args": {...}}`. The default is DDIM,
            LCM with `turbo`, or the checkpoint's scheduler if that is LCM, TCD, trailing or zero-SNR.
        turbo_lora: The few-step LoRA for `turbo`, as a Hub id or a directory. The default is the published LCM-LoRA.
        safety_checker: Whether to reject the images that the model's safety checker flags, if it has one.
        resolution: The area of a generated image is about `resolution` squared. The default is the model's.
        seed: Seeds every sample, together with its source and variant.
        batch_size: The number of images generated at once. The default is the most that fit in the GPU's free memory.
            It halves after an out-of-memory error.
        device: The device to generate on. The default is the best available one.
        dtype: The default is float16 on an accelerator and float32 on a CPU.
        compile: Whether to run UNet passes through `torch.compile`, or its `mode`, such as "reduce-overhead" for CUDA
            graphs. Compiling takes minutes for each working size, so it helps only when generating many images.
    """

    speed: Speed = "exact"
    num_inference_steps: int | None = None
    guidance_scale: float | None = None
    negative_prompt: str = ""
    scheduler: SchedulerChoice = hashed_unless_default(None)
    turbo_lora: str | Path | None = hashed_unless_default(None)
    safety_checker: bool = hashed_unless_default(True)
    resolution: int | None = None
    seed: int = 0
    batch_size: int | None = None  # type: ignore[assignment]  # `__post_init__` makes it an int.
    device: str | None = None
    dtype: Precision | None = None
    compile: bool | str = False

    default_steps: ClassVar[int] = 25
    default_guidance: ClassVar[float] = 4.0
    default_batch_size: ClassVar[int] = 4
    """Used where the device's free memory is unknown."""

    def __post_init__(self) -> None:
        require_choice("speed", self.speed, Speed)
        for name in ("num_inference_steps", "resolution", "batch_size"):
            require_count(name, getattr(self, name), 1)
        require_range("guidance_scale", self.guidance_scale, 0)
        require(isinstance(self.safety_checker, bool), f"safety_checker={self.safety_checker!r} must be a bool.")
        is_turbo = self.speed == "turbo"
        self.num_inference_steps = self.num_inference_steps or (_TURBO_STEPS if is_turbo else self.default_steps)
        if self.guidance_scale is None:
            self.guidance_scale = 1.0 if is_turbo else self.default_guidance
        require(
            not is_turbo or self.num_inference_steps <= _MAX_TURBO_STEPS,
            f"speed='turbo' takes at most {_MAX_TURBO_STEPS} steps, got num_inference_steps="
            f"{self.num_inference_steps}. Omit it and `guidance_scale`.",
        )
        require(
            is_turbo or not self.turbo_lora,
            f"turbo_lora={str(self.turbo_lora)!r} requires speed='turbo', got speed={self.speed!r}.",
        )
        self.scheduler, self.turbo_lora = normalize_scheduler(self.scheduler), to_model_name(self.turbo_lora)
        self._chosen_batch_size = None if self.batch_size else self.default_batch_size
        self.batch_size = self.batch_size or self.default_batch_size

    @property
    def overlaps(self) -> bool:  # type: ignore[override]
        """False with a `compile` mode, because CUDA graphs belong to the thread that recorded them."""
        return not isinstance(self.compile, str)

    def recipe(self) -> dict[str, Any]:
        settings = get_recipe_settings(self)
        if directory := settings.get("adapter"):  # Other files in the directory must not change the pool key.
            settings["adapter"] = to_model_name(Path(directory, ADAPTER_FILE))
        return settings

    def create_loader(self, workspace: Workspace) -> Loader:
        return Loader(workspace, self.device, self.dtype)

    def check_model(self, model: str | Path, loader: Loader, options: Mapping[str, Any] | None = None) -> None:
        """Raise a `SynthError` if the model, scheduler or safety checker is unusable, before any expensive work."""
        architecture = Architecture.read_configs(str(model), loader, preloaded=options or ())
        if "scheduler" not in (options or ()):
            create_unet_scheduler(architecture.scheduler, self.scheduler, self.sampling.steps)
        self._find_turbo_lora(architecture, loader)
        if self.safety_checker and "safety_checker" in architecture.components and not architecture.is_xl:
            validate_safety_checker(str(model), loader)

    def load_diffusion(
        self,
        model: str | Path,
        loader: Loader,
        adapter: str | Path | None = None,
        hint: str = ADAPTER_HINT,
        options: Mapping[str, Any] | None = None,
    ) -> StableDiffusion:
        """Return `model`, ready to sample, with the LoRA in `adapter` fused. `hint` ends the error if fusing fails."""
        self.check_model(model, loader, options)
        diffusion = StableDiffusion(str(model), loader, self.compile, self.safety_checker, options)
        if adapter:
            fuse_adapter(diffusion, adapter, hint)
        if turbo_lora := self._find_turbo_lora(diffusion.architecture, loader):
            fuse_adapter(diffusion, turbo_lora, _TURBO_LORA_HINT)
            diffusion.scheduler_config["_class_name"] = "LCMScheduler"
        for component in (diffusion.unet, diffusion.vae):
            fold_upsamplers(component)
        return diffusion

    def download_diffusion(self, model: str | Path, loader: Loader, options: Mapping[str, Any] | None = None) -> None:
        """Download the files that `load_diffusion` needs into the Hugging Face cache, without loading them."""
        architecture = Architecture.read_configs(str(model), loader, preloaded=options or ())
        self._find_turbo_lora(architecture, loader)
        download_pipeline(architecture, loader, self.safety_checker, options or {})

    def fit_batch_size(self, diffusion: StableDiffusion, sources: Sequence[Source] = ()) -> None:
        """Choose `batch_size` from the free memory, unless the user set it. Samples have the sizes of `sources`."""
        if self.batch_size == self._chosen_batch_size:
            size = diffusion.get_working_size(resolution=self.resolution)
            area = fmean([math.prod(source.record.size or size) for source in sources] or [0])
            estimate = _estimate_batch_size(diffusion.device, diffusion.dtype, size, area)
            self.batch_size = self._chosen_batch_size = estimate or self.default_batch_size

    @property
    def sampling(self) -> SamplingSettings:
        steps, schedule = cast(int, self.num_inference_steps), CacheSchedule()
        if self.speed == "fast":
            steps, schedule = min(steps, _MAX_FAST_STEPS), _FAST_SCHEDULE
        return SamplingSettings(steps, cast(float, self.guidance_scale), self.negative_prompt, schedule, self.scheduler)

    def _find_turbo_lora(self, architecture: Architecture, loader: Loader) -> Path | None:
        """Return the local directory of the few-step LoRA, or None if none is needed."""
        name = (self.turbo_lora or architecture.lcm_lora) if self.speed == "turbo" else None
        return loader.fetch_file(str(name), ADAPTER_FILE).parent if name else None

    def generate_by_size(
        self,
        diffusion: StableDiffusion,
        requests: Sequence[Request],
        generate_batch: Callable[[Sequence[Request], Size], Sequence[Sample]],
    ) -> list[Sample]:
        """Call `generate_batch` on each group of requests with one working size. Samples return in request order."""
        sizes = [diffusion.get_working_size(request.source.record.frame, self.resolution) for request in requests]
        return map_by_size(generate_batch, requests, sizes)


def _estimate_batch_size(device: torch.device, dtype: torch.dtype, size: Size, source_area: float) -> int | None:
    """Return the largest power of two that fits in free device and host memory, or None unless `device` is CUDA."""
    if (free_bytes := get_free_bytes(device)) is None:
        return None
    device_limit = (free_bytes / dtype.itemsize / math.prod(size) - _FIXED_VALUES_PER_PIXEL) / _VALUES_PER_PIXEL
    host_limit = psutil.virtual_memory().available / _HOST_BYTES_PER_PIXEL / max(source_area, 1)
    return 2 ** int(math.log2(max(min(device_limit, host_limit, _MAX_BATCH_SIZE), 1)))
