"""The base of pipeline generators: their settings, loading, LoRAs, and the hashing of pipeline instances."""

import copy
import hashlib
import json
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch

from lightning_synth.diffusion.adapters import ADAPTER_FILE, fuse_loras
from lightning_synth.diffusion.schedulers import SchedulerChoice, build_scheduler, normalize_scheduler
from lightning_synth.errors import ModelError, require, require_choice, require_count, require_range
from lightning_synth.generation import (
    Generator,
    Loader,
    ModelName,
    Precision,
    Workspace,
    compute_digest,
    get_recipe_settings,
    to_model_name,
)
from lightning_synth.pipelines.calling import find_pipeline_class, require_arguments

Offload = Literal["model", "sequential"]

_PER_IMAGE_ARGUMENTS = {"prompt", "prompt_embeds", "image", "mask_image", "latents", "generator"}


@dataclass(eq=False)
class BasePipelineGenerator(Generator):
    """The arguments of `PipelineGenerator` and `GeoDiffusion`.

    Args:
        model: A diffusers pipeline, as a Hub id, a local directory or an instance.
        class_prompts: The text that prompts use in place of class names such as `defect_A`.
        num_inference_steps: The number of denoising steps. None uses the pipeline's default.
        guidance_scale: The classifier-free guidance scale. None uses the pipeline's default.
        negative_prompt: The negative prompt for guidance.
        arguments: Additional arguments for every pipeline call, such as `{"true_cfg_scale": 4}`.
        scheduler: A diffusers scheduler that replaces the model's: a name, a class or an instance.
        loras: A list of LoRAs, or a dict from LoRA to scale. A LoRA is a `.safetensors` file, as a path or as
            `owner/repository/file`, or a directory or repository that contains `pytorch_lora_weights.safetensors`.
        safety_checker: Whether the model's checker, if it has one, rejects the images that it flags.
        offload: For a model that does not fit in GPU memory. `model` keeps one network on the GPU at a time, and
            `sequential` one layer, which is far slower.
        allow_pickle: Whether `.bin` weights may be read where there are no safetensors. They load weights-only.
        seed: Seeds every sample, together with its source and variant.
        batch_size: The number of images per pipeline call. It is halved on an out-of-memory error.
        device: The best available device by default.
        dtype: By default an instance's dtype. Otherwise float32 on a CPU, and on an accelerator float16 for a UNet and
            bfloat16 for a transformer.
    """

    model: Any
    _: KW_ONLY
    class_prompts: dict[str, str] | None = None
    num_inference_steps: int | None = None
    guidance_scale: float | None = None
    negative_prompt: str | None = None
    arguments: dict[str, Any] | None = None
    scheduler: SchedulerChoice = None
    loras: list[str | Path] | dict[str, float] | None = None
    safety_checker: bool = True
    offload: Offload | None = None
    allow_pickle: bool = False
    seed: int = 0
    batch_size: int = 4
    device: str | None = None
    dtype: Precision | None = None
    _pipeline: Any = field(default=None, init=False, repr=False)
    _cleanup: ExitStack | None = field(default=None, init=False, repr=False)

    overlaps: ClassVar[bool] = True
    _unhashed_fields = ("offload", "allow_pickle")

    def __post_init__(self) -> None:
        is_pipeline = isinstance(self.model, str | Path) or hasattr(self.model, "components")
        require(is_pipeline, f"`model` is a {type(self.model).__name__}. Pass a Hub id, a directory or a pipeline.")
        require_count("num_inference_steps", self.num_inference_steps, 1)
        require_count("batch_size", self.batch_size, 1)
        require_range("guidance_scale", self.guidance_scale, 0)
        if self.offload is not None:
            require_choice("offload", self.offload, Offload)
        reserved = sorted(_PER_IMAGE_ARGUMENTS & set(self.arguments or ()))
        require(not reserved, f"`arguments` contains {reserved}, which must differ for each image. Remove them.")
        _resolve_lora_files(self.loras or ())
        self.model, self.scheduler = to_model_name(self.model), normalize_scheduler(self.scheduler)
        if isinstance(self.loras, Mapping):
            self.loras = {to_model_name(name): scale for name, scale in self.loras.items()}
        elif self.loras:
            self.loras = list(map(to_model_name, self.loras))

    def recipe(self) -> dict[str, Any]:
        model = _describe_instance(self.model) if self._is_instance else to_model_name(self.model)
        settings = get_recipe_settings(self) | {"model": model, "loras": _resolve_lora_files(self.loras or ()) or None}
        return {name: value for name, value in settings.items() if value is not None}

    def load(self, workspace: Workspace) -> None:
        self.unload()
        loader = Loader(workspace, self.device, self.dtype)
        pipeline_class = self._resolve_pipeline_class(workspace, loader)
        scheduler = self._build_scheduler_override(loader)
        loras = [(_fetch_lora(name, loader), scale) for name, scale in _resolve_lora_files(self.loras or ())]
        offload = None if loader.device.type == "cpu" else self.offload
        with ExitStack() as cleanup:
            pipeline = (
                self._copy_instance(cleanup, loader)
                if self._is_instance
                else self._build_pipeline(pipeline_class, loader)
            )
            pipeline.set_progress_bar_config(disable=True)
            if scheduler:
                pipeline.scheduler = scheduler
            if not self.safety_checker and hasattr(pipeline, "safety_checker"):
                pipeline.safety_checker = None
            if not (offload or _has_offload_hooks(pipeline)):
                for module in _get_modules(pipeline):
                    loader.register_model(module).eval()
            if loras:
                _add_loras(pipeline, loras)
            if offload:
                getattr(pipeline, f"enable_{offload}_cpu_offload")(device=loader.device)
            self._pipeline, self._cleanup = pipeline, cleanup.pop_all()

    def unload(self) -> None:
        if self._cleanup:
            self._cleanup.close()
        self._pipeline = self._cleanup = None

    def download(self, workspace: Workspace) -> None:
        loader = Loader(workspace, self.device, self.dtype)
        pipeline_class = self._resolve_pipeline_class(workspace, loader)
        for name, _ in _resolve_lora_files(self.loras or ()):
            _fetch_lora(name, loader)
        if not self._is_instance:
            self._fetch_model(loader.download, pipeline_class)

    @abstractmethod
    def _configure(self, saved_class: Any, workspace: Workspace, loader: Loader) -> Any:
        """Validate the settings for `workspace` and return the pipeline class to load, before any weights are read."""

    @property
    def _is_instance(self) -> bool:
        return not isinstance(self.model, str | Path)

    @property
    def _scheduler_choice(self) -> SchedulerChoice:
        return self.scheduler

    @property
    def _shared_arguments(self) -> dict[str, Any]:
        settings = {name: getattr(self, name) for name in ("num_inference_steps", "guidance_scale", "negative_prompt")}
        return {name: value for name, value in settings.items() if value is not None} | (self.arguments or {})

    def _get_class_name(self, loader: Loader) -> Any:
        return loader.read_json(str(self.model), "model_index.json").get("_class_name")

    def _resolve_pipeline_class(self, workspace: Workspace, loader: Loader) -> Any:
        if self._is_instance:
            saved_class = type(self.model)
        elif not (saved_class := find_pipeline_class(name := self._get_class_name(loader))):
            raise ModelError(
                f"diffusers has no pipeline {name}, and custom code in model={self.model!r} is never run. Check the "
                "name, upgrade diffusers, or build the pipeline yourself and pass it as `model`."
            )
        pipeline_class = self._configure(saved_class, workspace, loader)
        require_arguments(pipeline_class, self._shared_arguments)
        return pipeline_class

    def _build_scheduler_override(self, loader: Loader) -> Any:
        """Return the scheduler that replaces the model's, or None."""
        if not self._scheduler_choice:
            return None
        if self._is_instance:
            config = {**self.model.scheduler.config, "_class_name": type(self.model.scheduler).__name__}
        else:
            config = loader.read_json(str(self.model), "scheduler/scheduler_config.json")
        scheduler = build_scheduler(config, self._scheduler_choice)
        default_name, override_name = config["_class_name"], type(scheduler).__name__
        require(
            _is_flow_matching(default_name, config) == _is_flow_matching(override_name, scheduler.config),
            f"scheduler={override_name} cannot replace the model's {default_name}: only one is for flow matching.",
        )
        return scheduler

    def _build_pipeline(self, pipeline_class: Any, loader: Loader) -> Any:
        # The activations of several transformers, such as Z-Image and Qwen-Image, overflow float16.
        needs_wide_range = self.dtype is None and "transformer" in (pipeline_class.model_cpu_offload_seq or "")
        return self._fetch_model(
            loader.load_diffusers_model,
            pipeline_class,
            dtype=loader.language_model_dtype if needs_wide_range else loader.dtype,
        )

    def _fetch_model(self, fetch: Callable[..., Any], pipeline_class: Any, **options: Any) -> Any:
        safetensors = None if self.allow_pickle else True
        try:
            return fetch(pipeline_class, str(self.model), use_safetensors=safetensors, **options)
        except ModelError as error:
            if safetensors and isinstance(error.__cause__, OSError) and "safetensors" in str(error.__cause__):
                raise ModelError(f"{error} If its weights are .bin files, pass allow_pickle=True.") from error
            raise

    def _copy_instance(self, cleanup: ExitStack, loader: Loader) -> Any:
        is_cast = self.dtype is not None and loader.dtype != self.model.dtype
        changes_weights = is_cast or bool(self.loras) or self.offload == "sequential"
        pipeline = copy.deepcopy(self.model) if changes_weights else cleanup.enter_context(_share_weights(self.model))
        return pipeline.to(loader.dtype) if is_cast else pipeline


def _is_flow_matching(scheduler: str, config: Mapping[str, Any]) -> bool:
    return scheduler.startswith("FlowMatch") or config.get("prediction_type") == "flow_prediction"


_LORA_HINT = "Pass a .safetensors file, as a path or as owner/repository/file"


def _resolve_lora_files(loras: Sequence[str | Path] | Mapping[str, float]) -> list[tuple[ModelName, float]]:
    """Return each LoRA's file and scale. A directory or repository resolves to the `ADAPTER_FILE` in it."""
    require(not isinstance(loras, str | Path), f"`loras` is {loras!r}. Pass a list, or {{name: scale}}.")
    files = []
    for name, scale in loras.items() if isinstance(loras, Mapping) else [(name, 1.0) for name in loras]:
        require_range(f"loras[{name!r}]", scale, -100, 100)
        path = Path(name)
        require(
            path.suffix not in (".bin", ".pt", ".ckpt"), f"`loras` contains {name}, which is a pickle. {_LORA_HINT}."
        )
        files.append((ModelName((path if path.suffix == ".safetensors" else path / ADAPTER_FILE).as_posix()), scale))
    return files


def _fetch_lora(name: str, loader: Loader) -> Path:
    """Return the local file, or download it from the Hub at the locked revision."""
    if (path := Path(name)).is_file():
        return path
    if path.is_absolute() or len(path.parts) < 3 or Path(*path.parts[:2]).is_dir():
        raise ModelError(f"`loras` contains {name}, which does not exist. {_LORA_HINT}.")
    return loader.fetch_file("/".join(path.parts[:2]), "/".join(path.parts[2:]))


def _add_loras(pipeline: Any, loras: Sequence[tuple[Path, float]]) -> None:
    class_name = type(pipeline).__name__
    require(hasattr(pipeline, "load_lora_weights"), f"{class_name} does not support LoRAs. Pass loras=None.")
    require(not pipeline.get_list_adapters(), f"This {class_name} already has LoRAs. Load `loras` into it as well.")
    fuse_loras(pipeline, loras, f"Pass a LoRA for this {class_name}")


_HASHING_THREADS = 8
_UNHASHED_SETTINGS = ("transformers_version", "dtype", "torch_dtype")


def _get_modules(pipeline: Any) -> list[torch.nn.Module]:
    return [component for component in pipeline.components.values() if isinstance(component, torch.nn.Module)]


def _has_offload_hooks(pipeline: Any) -> bool:
    """Return whether accelerate manages the weights' devices. diffusers checks the same private attribute."""
    return any(hasattr(module, "_hf_hook") for module in _get_modules(pipeline))


def _describe_instance(pipeline: Any) -> dict[str, str]:
    """Return the class name and a hash of each component's weights and settings, excluding their source paths."""
    components = pipeline.components
    options = {name: value for name, value in pipeline.config.items() if name not in components}
    hashes = {name: _hash_component(component) for name, component in components.items() if component is not None}
    return {"class": type(pipeline).__name__, "config": _hash_settings(options), **hashes}


@contextmanager
def _share_weights(pipeline: Any) -> Iterator[Any]:
    """Yield a copy with a separate scheduler and shared weights. On exit, move the weights back to their devices."""
    pipeline_copy, was_offloaded = copy.copy(pipeline), _has_offload_hooks(pipeline)
    if hasattr(pipeline, "scheduler"):
        pipeline_copy.scheduler = copy.deepcopy(pipeline.scheduler)
    original_devices = [
        (module, weight.device) for module in _get_modules(pipeline) for weight in list(module.parameters())[:1]
    ]
    try:
        yield pipeline_copy
    finally:
        if not was_offloaded:
            pipeline_copy.remove_all_hooks()
            for module, device in original_devices:
                module.to(device)


def _hash_component(component: Any) -> str:
    config = getattr(component, "config", {})
    settings = dict(config) if isinstance(config, Mapping) else config.to_diff_dict()
    if isinstance(component, torch.nn.Module):
        with ThreadPoolExecutor(_HASHING_THREADS) as threads:
            settings["weights"] = list(threads.map(_hash_tensor, component.state_dict().values()))
        settings["layers"] = [scales for layer in component.modules() if (scales := _get_layer_scales(layer))]
    elif hasattr(component, "get_vocab"):
        settings["tokens"] = component.get_vocab(), component.model_max_length, component.chat_template
    return compute_digest(type(component).__name__, _hash_settings(settings))


def _get_layer_scales(layer: torch.nn.Module) -> dict[str, Any]:
    """Return a layer's state that is not in its weights: LoRA, IP-Adapter and FreeU scales, and the active LoRAs."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    names = ("scaling", "scale", "s1", "s2", "b1", "b2")
    scales = {name: value for name in names if isinstance(value := vars(layer).get(name), int | float | list | dict)}
    if isinstance(layer, BaseTunerLayer):
        scales["active"] = [] if layer.disable_adapters else layer.active_adapters
    return scales


def _hash_tensor(tensor: torch.Tensor) -> str:
    require(
        not tensor.is_meta,
        "The weights of `model` are offloaded. Pass it without offloading, and offload='sequential'.",
    )
    values = tensor.detach().cpu()
    values = values if type(values) is torch.Tensor else values.dequantize()
    return hashlib.sha256(values.contiguous().flatten().view(torch.uint8).numpy().data).hexdigest()


def _hash_settings(settings: Mapping[str, Any]) -> str:
    def select_hashed(values: Mapping[Any, Any]) -> dict[str, Any]:
        return {
            str(name): select_hashed(value) if isinstance(value, Mapping) else value
            for name, value in values.items()
            if not str(name).startswith("_") and name not in _UNHASHED_SETTINGS
        }

    return compute_digest(json.dumps(select_hashed(settings), sort_keys=True, default=str))
