"""Calling a diffusers pipeline: batching, seeding, and the arguments and sizes that its class accepts."""

import inspect
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from itertools import groupby
from typing import Any, Literal, NamedTuple

from PIL import Image

from lightning_synth.data.images import Size
from lightning_synth.diffusion.schedulers import create_generators
from lightning_synth.errors import ModelError, require
from lightning_synth.generation import Sample


class Call(NamedTuple):
    """One image's arguments and seed."""

    arguments: Mapping[str, Any]
    seed: int


def run_pipeline(pipeline: Any, calls: Sequence[Call]) -> list[Sample]:
    """Return a sample for each call. Consecutive calls that differ only in prompts and images run as one batch."""
    batches = groupby(calls, partial(_get_batch_key, can_batch_images=supports_image_batches(type(pipeline))))
    return [sample for _, batch in batches for sample in _run_batch(pipeline, list(batch))]


def _run_batch(pipeline: Any, calls: Sequence[Call]) -> list[Sample]:
    name, arguments = type(pipeline).__name__, dict(calls[0].arguments)
    require_arguments(type(pipeline), arguments)
    generators = create_generators([call.seed for call in calls])
    arguments["generator"] = generators[0]
    if len(calls) > 1:
        arguments |= {
            key: [call.arguments[key] for call in calls] for key in arguments if _is_per_image(key, arguments[key])
        }
        arguments["generator"] = generators
    try:
        with _seed_scheduler_steps(pipeline, arguments["generator"]):
            output = pipeline(**arguments)
    except (ValueError, TypeError) as error:
        cause = " ".join(str(error).split()).rstrip(".")
        raise ModelError(f"{name} rejected its arguments: {cause}. Check the generator's settings.") from error
    images = getattr(output, "images", ())
    if len(images) != len(calls) or not all(isinstance(image, Image.Image) for image in images):
        raise ModelError(f"{name} did not return one PIL image for each prompt. Use a pipeline and arguments that do.")
    flags = getattr(output, "nsfw_content_detected", None) or [False] * len(calls)
    return [
        Sample(
            image.convert("RGB"),
            _build_notes(call),
            "the model's safety checker flagged the image" if flagged else None,
        )
        for image, call, flagged in zip(images, calls, flags, strict=True)
    ]


def _build_notes(call: Call) -> dict[str, Any]:
    prompt = call.arguments.get("prompt")
    return {"prompt": prompt, "seed": call.seed} if isinstance(prompt, str) else {"seed": call.seed}


def _is_per_image(name: str, value: Any) -> bool:
    """Return whether a batched call takes this argument as a list with one value per image."""
    if isinstance(value, Image.Image):
        return name in ("image", "mask_image")
    return isinstance(value, str) and name.removeprefix("negative_").startswith("prompt")


def _get_batch_key(call: Call, can_batch_images: bool) -> object:
    shared = {}
    for name, value in call.arguments.items():
        is_batched = _is_per_image(name, value) and (can_batch_images or isinstance(value, str))
        shared[name] = {"listed": getattr(value, "size", None)} if is_batched else value
    try:
        return json.dumps(shared, sort_keys=True) if isinstance(call.arguments.get("prompt"), str) else object()
    except TypeError:  # Pipelines differ in how they batch values such as tensors, so this call runs alone.
        return object()


@contextmanager
def _seed_scheduler_steps(pipeline: Any, generator: Any) -> Iterator[None]:
    """Flow-matching pipelines pass no generator to their scheduler, so a stochastic one would use the global RNG."""
    scheduler: Any = getattr(pipeline, "scheduler", None)
    if scheduler is None or "generator" not in inspect.signature(scheduler.step).parameters:
        yield
        return
    scheduler.step = partial(scheduler.step, generator=generator)
    try:
        yield
    finally:
        del scheduler.step


Task = Literal["text-to-image", "image-to-image", "inpainting", "editing", "other"]

_CONTROL_ARGUMENTS = {"control_image", "controlnet_conditioning_scale", "adapter_conditioning_scale"}


def find_pipeline_class(name: Any) -> Any:
    """Return the pipeline class that diffusers exports under `name`, or None."""
    import diffusers

    pipeline_class = getattr(diffusers, str(name), None)
    return (
        pipeline_class
        if isinstance(pipeline_class, type) and issubclass(pipeline_class, diffusers.DiffusionPipeline)
        else None
    )


def find_image_to_image_class(pipeline_class: Any) -> Any:
    """Return a text-to-image class's image-to-image counterpart, if it has one, or else the class itself."""
    counterpart = find_pipeline_class(pipeline_class.__name__.removesuffix("Pipeline") + "Img2ImgPipeline")
    return counterpart if counterpart and infer_task(pipeline_class) == "text-to-image" else pipeline_class


@cache
def get_call_parameters(pipeline_class: Any) -> frozenset[str]:
    return frozenset(inspect.signature(pipeline_class.__call__).parameters)


def infer_task(pipeline_class: Any) -> Task:
    """Infer the task from the signature. "other" takes no prompt, or uses its image as a control map or a style."""
    parameters = get_call_parameters(pipeline_class)
    if (
        "prompt" not in parameters
        or parameters & _CONTROL_ARGUMENTS
        or _matches_class_name(pipeline_class, "UnCLIP|Prior")
    ):
        return "other"
    if "image" not in parameters:
        return "text-to-image"
    if "mask_image" in parameters:
        return "inpainting"
    return "image-to-image" if "strength" in parameters else "editing"


def supports_text_only(pipeline_class: Any) -> bool:
    """Return whether `image` is optional, as in FLUX.2. It uses the class name, as every `image` defaults to None."""
    task = infer_task(pipeline_class)
    return task == "text-to-image" or (
        task == "editing" and not _matches_class_name(pipeline_class, "Edit|Pix2Pix|Upscale|Layered")
    )


def supports_image_batches(pipeline_class: Any) -> bool:
    """Return whether a list of images is paired with the prompts. FLUX.2 conditions each prompt on all of them."""
    return "unet" in inspect.signature(pipeline_class).parameters or _matches_class_name(pipeline_class, "Img2Img")


def require_arguments(pipeline_class: Any, names: Iterable[str]) -> None:
    """Raise for arguments that the pipeline does not accept, because many pipelines silently ignore them."""
    parameters = get_call_parameters(pipeline_class)
    if "generator" not in parameters:
        raise ModelError(
            f"{pipeline_class.__name__} takes no `generator`, so its images cannot be seeded. Use another pipeline."
        )
    unknown = sorted(set(names) - parameters)
    require(not unknown, f"{pipeline_class.__name__} does not take {unknown}. Check the spelling, or remove them.")


def _matches_class_name(pipeline_class: Any, pattern: str) -> bool:
    return any(re.search(pattern, base.__name__) for base in pipeline_class.__mro__)


_DEFAULT_RESOLUTION, _DEFAULT_VAE_SCALE_FACTOR = 1024, 8
_BUCKET_STEPS_PER_SIDE = 32
_MAX_SIDE_RATIO = 2  # A bucket's long side, as a multiple of the resolution.


def get_vae_scale_factor(pipeline: Any) -> int:
    """Return the number of pixels per latent position, along each axis."""
    return getattr(pipeline, "vae_scale_factor", _DEFAULT_VAE_SCALE_FACTOR)


def get_default_resolution(pipeline: Any) -> int:
    """Return the side length of the square images that the pipeline generates by default."""
    denoiser = getattr(pipeline, "unet", None) or getattr(pipeline, "transformer", None)
    latent_size = getattr(pipeline, "default_sample_size", None) or getattr(denoiser, "config", {}).get("sample_size")
    return latent_size * get_vae_scale_factor(pipeline) if isinstance(latent_size, int) else _DEFAULT_RESOLUTION


def find_nearest_bucket(size: Size, resolution: int, vae_scale_factor: int) -> Size:
    """Return the size of about `resolution` squared whose aspect ratio is nearest to that of `size`.

    Editing pipelines resize their input to that area: FLUX.2 downscales and crops a larger one, and Qwen rounds it to
    a 32nd of the resolution. That would shift the objects, so the buckets are sizes that both leave unchanged.
    """
    # Transformers take latents in patches of 2 by 2.
    step = 2 * vae_scale_factor * max(1, round(resolution / (2 * vae_scale_factor * _BUCKET_STEPS_PER_SIDE)))
    steps = max(1, round(resolution / step))
    buckets = [(long, steps**2 // long) for long in range(steps, _MAX_SIDE_RATIO * steps + 1)]
    buckets = [(long, short) for long, short in buckets if short and round(steps * math.sqrt(long / short)) == long]
    ratio = max(size) / min(size)
    long, short = min(buckets, key=lambda bucket: abs(math.log(bucket[0] / bucket[1] / ratio)))
    return (step * long, step * short) if size[0] >= size[1] else (step * short, step * long)
