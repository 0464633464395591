"""A generator that calls any diffusers pipeline."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from lightning_synth.data import Record
from lightning_synth.data.images import Size
from lightning_synth.diffusion.detail import match_source_sharpness
from lightning_synth.errors import require, require_count, require_range
from lightning_synth.generation import Loader, Request, Sample, Workspace, host_work
from lightning_synth.generation.annotations import describe_scene
from lightning_synth.pipelines.base import BasePipelineGenerator
from lightning_synth.pipelines.calling import (
    Call,
    Task,
    find_image_to_image_class,
    find_nearest_bucket,
    get_call_parameters,
    get_default_resolution,
    get_vae_scale_factor,
    infer_task,
    require_arguments,
    run_pipeline,
    supports_text_only,
)
from lightning_synth.text import fill_template, get_class_phrases

_DEFAULT_STRENGTH = 0.3  # Pipelines default to as much as 0.8, at which unlabeled objects appear.
_DETECTION_TEMPLATES: dict[Task, str] = {
    "inpainting": "A photo of an empty scene",  # Naming the objects would generate unlabeled ones.
    "editing": "Change only the lighting. Keep every object as it is and where it is, and add none.",
}


@dataclass(frozen=True, slots=True)
class PipelineRequest(Request):
    """The argument of a `prompt` function. `source.record` has the labels.

    Example:
        ```python
        def build_prompt(request: PipelineRequest) -> str:
            return f"A sketch of a {request.class_names[request.source.record.label]}"
        ```
    """

    class_names: Sequence[str]
    """The class names as prompts use them, with `class_prompts` applied."""
    image: Image.Image
    """The source image, resized to the generation size. In classification, one of the class's shots."""
    boxes: np.ndarray
    """(N, 4) XYXY in that image's pixels."""


class _PreparedRequest(NamedTuple):
    record: Record
    call: Call
    original: Image.Image | None = None
    """The source image, if the pixels inside its boxes are copied to the result."""


@dataclass(eq=False)
class PipelineGenerator(BasePipelineGenerator):
    """Calls an unmodified diffusers pipeline. In detection it passes the source image, and `Checked` verifies labels.

    Args:
        prompt: A template with `{classname}` and `{descriptor}`, or in detection `{objects}` and `{caption}`. Or a
            function from a `PipelineRequest` to the prompt, or to arguments of the call that override all others.
        pipeline_class: The name of the diffusers class to load, such as `StableDiffusionXLInpaintPipeline`. By default
            the model's class, and in detection the image-to-image counterpart of a text-to-image one.
        strength: The fraction of the schedule that image-to-image runs. Higher values invalidate more labels.
            If it is None, detection uses 0.3 and copies the pixels inside the boxes, so that the labels stay valid.
        resolution: Images have an area of about `resolution` squared. None uses the model's resolution.

    Example:
        ```python
        generator = PipelineGenerator("stabilityai/stable-diffusion-3.5-medium", "A photo of a {classname}")
        data = BOBFewShotDataModule("birds", generator, shots=5)
        ```
    """

    prompt: str | Callable[[PipelineRequest], str | Mapping[str, Any]] | None = None
    _: KW_ONLY
    pipeline_class: str | None = None
    strength: float | None = None
    resolution: int | None = None

    _recipe_name = "PipelineGenerator"

    def __post_init__(self) -> None:
        super().__post_init__()
        is_prompt = callable(self.prompt) or isinstance(self.prompt, str | None)
        require(is_prompt, f"`prompt` is {self.prompt!r}. Pass a template or a function.")
        require_range("strength", self.strength, 0, 1)
        require_count("resolution", self.resolution, 1)
        require(
            not (self.pipeline_class and self._is_instance),
            f"pipeline_class={self.pipeline_class!r} does not apply to an instance. Convert `model` with `from_pipe`.",
        )

    def generate(self, requests: Sequence[Request]) -> list[Sample]:
        prepared = [self._prepare_request(request) for request in requests]
        samples = run_pipeline(self._pipeline, [request.call for request in prepared])
        with host_work():
            return list(map(_postprocess_sample, samples, prepared))

    def _get_class_name(self, loader: Loader) -> Any:
        return self.pipeline_class or super()._get_class_name(loader)

    def _configure(self, saved_class: Any, workspace: Workspace, loader: Loader) -> Any:
        self._class_words = get_class_phrases(workspace.class_names, self.class_prompts)
        self._descriptor = workspace.descriptor
        records = [source.record for source in workspace.sources[:1]]
        may_switch = any(map(_is_detection, records)) or "strength" in self._shared_arguments
        is_fixed = self._is_instance or self.pipeline_class
        self._pipeline_type = find_image_to_image_class(saved_class) if may_switch and not is_fixed else saved_class
        for record in records:
            self._validate_for_record(record)
        return self._pipeline_type

    def _validate_for_record(self, record: Record) -> None:
        """Raise if the pipeline, `prompt` or `strength` cannot generate an image that matches the record's labels."""
        pipeline_class, is_function = self._pipeline_type, callable(self.prompt)
        name, task = pipeline_class.__name__, infer_task(pipeline_class)
        require_arguments(pipeline_class, self._shared_arguments)
        if not is_function:
            _validate_strength(pipeline_class, self._get_default_strength(record) | self._shared_arguments)
        require(
            is_function or task != "other",
            f"{name} needs more than a prompt. Pass a function in place of prompt={self.prompt!r}.",
        )
        if _is_detection(record):
            require(
                task != "text-to-image"
                or (is_function and any(map(_is_layout_argument, get_call_parameters(pipeline_class)))),
                f"{name} generates from text only, so the source's boxes would be invalid. Use an image-to-image, "
                "editing or inpainting pipeline.",
            )
        elif not is_function and (supports_text_only(pipeline_class) or task == "inpainting"):
            template = self._get_template(record)
            has_classname = fill_template(template, classname="") != template
            require(has_classname, f"prompt={template!r} has no {{classname}}, so all classes would get one prompt.")

    @property
    def _shared_arguments(self) -> dict[str, Any]:
        return ({} if self.strength is None else {"strength": self.strength}) | super()._shared_arguments

    def _get_default_strength(self, record: Record) -> dict[str, float]:
        is_image_to_image = _is_detection(record) and infer_task(self._pipeline_type) == "image-to-image"
        return {"strength": _DEFAULT_STRENGTH} if is_image_to_image and "strength" not in self._shared_arguments else {}

    def _get_template(self, record: Record) -> str:
        return self.prompt if isinstance(self.prompt, str) else _get_default_template(self._pipeline_type, record)

    def _prepare_request(self, request: Request) -> _PreparedRequest:
        records = request.source.records
        record = records[int(np.random.default_rng(request.seed).integers(len(records)))]
        self._validate_for_record(record)
        needs_image = self._needs_source_image(record)
        keeps_aspect_ratio = needs_image or _is_detection(record)
        size = self._choose_size(record.frame if keeps_aspect_ratio else (1, 1))
        prompt = _format_prompt(record, self._get_template(record), self._class_words, self._descriptor)
        defaults: dict[str, Any] = {"prompt": prompt, **self._get_default_strength(record)}
        if keeps_aspect_ratio or self.resolution:
            defaults["width"], defaults["height"] = size
        if not (needs_image or callable(self.prompt)):
            return _PreparedRequest(record, self._build_call(defaults, {}, record, request.seed))

        with host_work():
            original = record.load()
            image = original.resize(size, Image.Resampling.LANCZOS)
        boxes = record.boxes * np.tile(np.divide(size, original.size), 2)
        if needs_image:
            defaults["image"] = image
        if infer_task(self._pipeline_type) == "inpainting":
            defaults["mask_image"] = _build_background_mask(boxes, size, 2 * get_vae_scale_factor(self._pipeline))
        overrides = self._call_prompt_function(
            PipelineRequest(request.source, request.seed, self._class_words, image, boxes)
        )
        if "image" in overrides:  # The function defines the call, so the pipeline's defaults apply.
            defaults.pop("strength", None)
            if getattr(overrides["image"], "size", None) != size:
                defaults = {name: value for name, value in defaults.items() if name not in ("width", "height")}
        keeps_boxes = any(name in defaults and name not in overrides for name in ("mask_image", "strength"))
        return _PreparedRequest(
            record, self._build_call(defaults, overrides, record, request.seed), original if keeps_boxes else None
        )

    def _needs_source_image(self, record: Record) -> bool:
        if infer_task(self._pipeline_type) in ("text-to-image", "other"):
            return False
        return _is_detection(record) or not supports_text_only(self._pipeline_type)

    def _call_prompt_function(self, request: PipelineRequest) -> Mapping[str, Any]:
        """Return the arguments from the `prompt` function, or none if `prompt` is not a function."""
        output = self.prompt(request) if callable(self.prompt) else {}
        arguments = {"prompt": output} if isinstance(output, str) else output
        require(isinstance(arguments, Mapping), f"The `prompt` function returned {output!r}. Return a str or a dict.")
        require("generator" not in arguments, "The `prompt` function returned a `generator`. Use `seed` instead.")
        return arguments

    def _build_call(self, defaults: Mapping[str, Any], overrides: Mapping[str, Any], record: Record, seed: int) -> Call:
        accepted = {name: value for name, value in defaults.items() if name in get_call_parameters(self._pipeline_type)}
        arguments = {**accepted, **self._shared_arguments, **overrides}
        _validate_strength(self._pipeline_type, arguments)
        require(
            not _is_detection(record)
            or any(_is_layout_argument(name) for name in arguments if arguments[name] is not None),
            f"The `prompt` function returned no image and no boxes for {self._pipeline_type.__name__}, so the source's "
            "boxes would be invalid. Return one of them as well.",
        )
        return Call(arguments, seed)

    def _choose_size(self, frame: Size) -> Size:
        resolution = self.resolution or get_default_resolution(self._pipeline)
        width, height = find_nearest_bucket(frame, resolution, get_vae_scale_factor(self._pipeline))
        return self._shared_arguments.get("width", width), self._shared_arguments.get("height", height)


def _is_detection(record: Record) -> bool:
    return record.label is None


def _is_layout_argument(argument: str) -> bool:
    return argument in ("image", "control_image", "input_images") or argument.endswith("boxes")


def _validate_strength(pipeline_class: Any, arguments: Mapping[str, Any]) -> None:
    """Raise if `strength` leaves no step: pipelines then fail obscurely, or run one step from too much noise."""
    default = getattr(inspect.signature(pipeline_class.__call__).parameters.get("num_inference_steps"), "default", None)
    steps, strength = arguments.get("num_inference_steps", default), arguments.get("strength", 1)
    require(
        not steps or steps * strength >= 1,
        f"strength={strength} leaves no step of num_inference_steps={steps}. Increase either one.",
    )


def _build_background_mask(boxes: np.ndarray, size: Size, step: int) -> Image.Image:
    """Return a mask that is 255 outside the boxes, which grow to multiples of `step` to cover whole latents."""
    mask = Image.new("L", size, 255)
    for box in np.hstack([np.floor(boxes[:, :2] / step), np.ceil(boxes[:, 2:] / step)]).astype(int) * step:
        mask.paste(0, tuple(box.tolist()))
    return mask


def _postprocess_sample(sample: Sample, prepared: _PreparedRequest) -> Sample:
    record = prepared.record
    if not _is_detection(record):
        return sample
    if prepared.original and not sample.failure_reason:
        background = match_source_sharpness(prepared.original, sample.image)
        mask = _build_background_mask(record.boxes, record.frame, 1)
        return replace(sample, image=Image.composite(background, prepared.original, mask))
    return replace(sample, image=sample.image.resize(record.frame, Image.Resampling.LANCZOS))


def _get_default_template(pipeline_class: Any, record: Record) -> str:
    if _is_detection(record):
        return _DETECTION_TEMPLATES.get(infer_task(pipeline_class), "{caption}")
    if infer_task(pipeline_class) == "editing" and not supports_text_only(pipeline_class):
        return "Show the same {classname} in another place and pose."
    return "A photo of a {classname}."


def _format_prompt(record: Record, template: str, class_names: Sequence[str], descriptor: str) -> str:
    labels: list[Any] = record.labels.tolist() if _is_detection(record) else [record.label]
    classname = ", ".join(class_names[label] for label in dict.fromkeys(labels))
    text = describe_scene(record, class_names, template, classname=classname, descriptor=descriptor)
    return text.replace("<|", "< |")  # Captions and class names must not be tokenized as control tokens.
