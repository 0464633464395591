"""GeoDiffusion (Chen et al., 2024): Stable Diffusion whose prompt contains each box's corners as location tokens."""

import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
from PIL import Image

from lightning_synth.data import Record
from lightning_synth.diffusion.schedulers import SchedulerChoice
from lightning_synth.errors import ModelError, require
from lightning_synth.generation import Loader, Request, Sample, Workspace, host_work
from lightning_synth.pipelines.base import BasePipelineGenerator
from lightning_synth.pipelines.calling import Call, get_vae_scale_factor, run_pipeline
from lightning_synth.text import fill_template, get_class_phrases

_CONFIG_FILE = "generation_config.json"
_DEFAULT_CONDITIONS = {"camera": "front", "timeofday": "daytime", "weather": "sunny"}
_NUIMAGES_CLASS_NAMES = {"construction vehicle": "construction", "traffic cone": "cone"}

_Count = Annotated[int, msgspec.Meta(gt=0)]


class _GenerationConfig(msgspec.Struct):
    dataset: str
    prompt_template: str
    num_bucket_per_side: tuple[_Count, _Count]
    max_num_bbox: _Count
    width: _Count
    height: _Count
    cfg_scale: float
    num_inference_steps: _Count


@dataclass(eq=False)
class GeoDiffusion(BasePipelineGenerator):
    """Generates an image from the source's boxes only. A sample is labeled with the boxes that fit in its prompt.

    Args:
        model: A GeoDiffusion checkpoint, as a Hub id or a local directory. Its `generation_config.json` sets the
            prompt, the size, the steps and the guidance.
        conditions: For the driving models: `camera`, `timeofday` and `weather`. By default front, daytime and sunny.

    Example:
        ```python
        data = SyntheticCocoDataModule("coco", Checked(GeoDiffusion()))
        ```
    """

    model: str | Path = "KaiChen1998/geodiffusion-coco-stuff-512x512"
    _: KW_ONLY
    conditions: dict[str, str] | None = None
    allow_pickle: bool = True  # The published checkpoints are .bin files.

    _recipe_name = "GeoDiffusion"

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            not self._is_instance, f"`model` is an instance, which has no {_CONFIG_FILE}. Pass a Hub id or a directory."
        )

    def load(self, workspace: Workspace) -> None:
        super().load(workspace)
        corners = self._format_location_tokens(np.array([0, 0, 1, 1]))
        if self._pipeline.tokenizer.tokenize(corners) != corners.split():
            self.unload()
            raise ModelError(f"The tokenizer of {self.model} has no location tokens {corners}. Restore its files.")

    def generate(self, requests: Sequence[Request]) -> list[Sample]:
        config, records = self._config, [request.source.record for request in requests]
        settings: dict[str, Any] = {
            "width": config.width,
            "height": config.height,
            "guidance_scale": config.cfg_scale,
            "num_inference_steps": config.num_inference_steps,
        } | self._shared_arguments
        layouts = [self._select_objects(record, (settings["width"], settings["height"])) for record in records]
        calls = []
        for layout, request in zip(layouts, requests, strict=True):
            order = np.random.default_rng(request.seed).permutation(len(layout.boxes))  # As in the model's training.
            calls.append(Call(settings | {"prompt": self._build_prompt(layout.select(order))}, request.seed))
        samples = run_pipeline(self._pipeline, calls)
        with host_work():
            return list(map(_attach_labels, samples, layouts, records))

    def _configure(self, saved_class: Any, workspace: Workspace, loader: Loader) -> Any:
        is_detection = all(source.record.label is None for source in workspace.sources[:1])
        require(is_detection, "GeoDiffusion needs boxes. For classification, use BOB or PipelineGenerator.")
        require(not workspace.masks, "GeoDiffusion does not preserve masks. With masks=True, use another generator.")
        self._config = config = _read_config(str(self.model), loader)
        self._conditions = _DEFAULT_CONDITIONS | (self.conditions or {})
        fields = set(re.findall(r"{(\w+)}", config.prompt_template))
        if "bbox" not in fields:
            raise ModelError(f"The `prompt_template` in the {_CONFIG_FILE} of {self.model} has no {{bbox}}.")
        require(
            set(self.conditions or ()) <= fields - {"bbox"} <= set(self._conditions),
            f"conditions={self.conditions!r} does not match the fields of {self.model}'s {config.prompt_template!r}.",
        )
        # The training prompts had spaces for hyphens. With angle brackets, a class name could be a location token.
        names = get_class_phrases(workspace.class_names, self.class_prompts)
        words = [" ".join(re.sub("[-<>]", " ", name).split()) for name in names]
        self._class_words = (
            [_NUIMAGES_CLASS_NAMES.get(word, word) for word in words] if config.dataset == "nuimages" else words
        )
        return saved_class

    @property
    def _scheduler_choice(self) -> SchedulerChoice:
        """The authors sample their COCO-Stuff models with DPM-Solver++, not with the checkpoint's scheduler."""
        return self.scheduler or ("DPMSolverMultistepScheduler" if self._config.dataset == "coco_stuff" else None)

    def _select_objects(self, record: Record, size: tuple[int, int]) -> Record:
        """Select the largest objects that fit in the prompt, except crowds and those smaller than a latent position."""
        relative_sizes = (record.boxes[:, 2:] - record.boxes[:, :2]) / record.frame
        is_visible = (relative_sizes * size >= get_vae_scale_factor(self._pipeline)).all(1) & ~record.crowd
        tokenizer, rows = self._pipeline.tokenizer, list[int]()
        for row in np.argsort(-relative_sizes.prod(1), kind="stable").tolist():
            if is_visible[row] and len(rows) < self._config.max_num_bbox:
                tokens = tokenizer(self._build_prompt(record.select(np.array([*rows, row]))), verbose=False).input_ids
                if len(tokens) <= tokenizer.model_max_length:  # The pipeline would truncate a longer prompt.
                    rows.append(row)
        return record.select(np.array(sorted(rows), int))

    def _build_prompt(self, layout: Record) -> str:
        boxes = layout.boxes.astype(float) / np.tile(layout.frame, 2)
        objects = [
            f"{self._class_words[label]} {self._format_location_tokens(box)}"
            for label, box in zip(layout.labels, boxes, strict=True)
        ]
        return fill_template(self._config.prompt_template, **self._conditions, bbox=" ".join(objects))

    def _format_location_tokens(self, box: np.ndarray) -> str:
        """Return the tokens for the two corners of a normalized box. Tokens index the grid in row-major order."""
        grid = np.array(self._config.num_bucket_per_side)
        corners = np.rint(box.reshape(2, 2) * (grid - 1)).astype(int)
        return " ".join(f"<l{row * grid[0] + column}>" for column, row in corners)


def _read_config(model: str, loader: Loader) -> _GenerationConfig:
    path = loader.fetch_file(model, _CONFIG_FILE)
    try:
        return msgspec.json.decode(path.read_bytes(), type=_GenerationConfig, strict=False)
    except (OSError, msgspec.DecodeError) as error:
        raise ModelError(f"Cannot read {path}: {error}. Pass a complete GeoDiffusion checkpoint.") from error


def _attach_labels(sample: Sample, layout: Record, source: Record) -> Sample:
    sample = replace(sample, image=sample.image.resize(source.frame, Image.Resampling.LANCZOS))
    if not len(layout.boxes):
        return replace(sample, rejected="its source has only crowds and objects that are too small for GeoDiffusion")
    # The boxes are set even if all objects fit, so that the sample does not inherit the source's masks.
    return replace(sample, boxes=layout.boxes, labels=layout.labels)
