"""ReCon's settings and model loading. The algorithm is in `pipeline`."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import numpy as np
from PIL import Image

from lightning_synth.data import Record
from lightning_synth.data.images import to_rgb
from lightning_synth.diffusion import Backbone, ControlNet, DiffusionGenerator, StableDiffusion
from lightning_synth.diffusion.backbones.base import NetworkFactory
from lightning_synth.errors import ModelError, require, require_choice, require_count, require_range
from lightning_synth.generation import (
    BatchRunner,
    Request,
    Sample,
    Source,
    Workspace,
    hashed_unless_default,
    to_model_name,
)
from lightning_synth.perception import (
    DEFAULT_DETECTOR,
    DEFAULT_SEGMENTER,
    Detector,
    Segmenter,
    download_detector,
    download_segmenter,
    load_detector,
    load_segmenter,
)
from lightning_synth.recon.final_check import FinalCheck
from lightning_synth.recon.pipeline import DetectOn, ReConPipeline
from lightning_synth.recon.reference import ReferenceBuilder
from lightning_synth.recon.verification import LabelVerifier
from lightning_synth.text import get_class_phrases, resolve_class_prompts

_PAPER_RECTIFY_AT = (0.75, 0.5, 0.25, 0.1)
_RECTIFY_AT_BY_SPEED = {"fast": (1 / 2, 1 / 6), "turbo": (1 / 2,)}  # Each is at a step with a full UNet pass.


@dataclass(frozen=True)
class _Models:
    """ReCon's loaded models, which do not depend on the class names."""

    diffusion: StableDiffusion
    create_network: NetworkFactory
    detector: Detector
    segmenter: Segmenter


@dataclass(eq=False)
class ReCon(DiffusionGenerator):
    """Generates a new image for which a real image's boxes stay valid.

    It also takes the arguments of `DiffusionGenerator`.

    Args:
        backbone: `ControlNet`, `ControlNetXS`, `GLIGEN` or `InstanceDiffusion`. A Hub id or directory gets the
            default canny ControlNet.
        detector: Grounding DINO or a closed-set detector (a Hub id, a directory or an original `.pth`), the `.ckpt` of
            a `DetectionTask`, or a callable `(images, class_names) -> [{"boxes", "labels", "scores"}]`.
        segmenter: SAM (a Hub id, a directory or an original `.pth`), a callable `(image, boxes) -> masks`, or None to
            use the boxes as masks.
        rectify_at: When to replace regions with label errors, as remaining fractions of the schedule. An empty sequence
            disables this. With the default, `speed="turbo"` rectifies at 1/2 only, and "fast" at 1/2 and 1/6.
        region_attention: Whether each object attends only to its class name.
        final_check: Whether to copy the source's pixels wherever the detector finds a label error in the finished
            image. With a DataModule's `masks=True`, the segmenter also verifies each object's mask.
        class_prompts: Descriptions to use in prompts in place of class names such as `defect_A`.
        scene_prompt: The background's prompt. `{caption}` is the image's caption or, without one, a sentence that
            counts its objects. `{objects}` is only that count.
        detect_on: The detector's input during rectification: the cached look-ahead, the one-step estimate of the
            clean image, or the noisy latent.
        look_ahead_steps: The length of the look-ahead. `speed="fast"` takes it in one stride, and "turbo" has none.
        erase_false_positives: Whether edges are erased where the source has an unlabeled object.
        dilation: The kernel size for dilating masks, in pixels of the working size. 1 disables dilation.
        score_threshold: The minimum score of a detection.
        adapter: A directory that `lightning-synth adapt` wrote, for a domain that the model was not trained on.
        preview_decoder: The tiny autoencoder that rectification uses at every `speed` but `exact`. By default, the
            TAESD that fits the model.
        max_windows: The maximum number of windows in which the small objects of a large image are generated at full
            resolution. Each costs as much as an image. Small objects outside them are usually copied.

    Example:
        ```python
        data = SyntheticCocoDataModule("data/coco", ReCon(speed="fast"), expansion=3)
        ```
    """

    backbone: str | Backbone | Path | None = None
    detector: str | Detector | Path = DEFAULT_DETECTOR
    segmenter: str | Segmenter | Path | None = DEFAULT_SEGMENTER
    rectify_at: Sequence[float] = _PAPER_RECTIFY_AT
    region_attention: bool = True
    final_check: bool = True
    class_prompts: dict[str, str] | None = None
    scene_prompt: str = "{caption}"
    detect_on: DetectOn = "look_ahead"
    look_ahead_steps: int = 5
    erase_false_positives: bool = True
    dilation: int = 7
    score_threshold: float = 0.35
    adapter: str | Path | None = None
    preview_decoder: str | Path | None = None
    max_windows: int = hashed_unless_default(4)
    _models: _Models | None = field(default=None, init=False, repr=False)
    _workspace: Workspace | None = field(default=None, init=False, repr=False)

    _recipe_name = "ReCon"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.backbone, Backbone):
            self.backbone = ControlNet(self.backbone) if self.backbone else ControlNet()
        self.detector, self.segmenter = to_model_name(self.detector), to_model_name(self.segmenter)
        self.adapter, self.preview_decoder = to_model_name(self.adapter), to_model_name(self.preview_decoder)
        self.rectify_at = tuple(self.rectify_at or ())
        require(self.detector is not None, "`detector` is None. ReCon needs a Hub id, a directory or a callable.")
        require_choice("detect_on", self.detect_on, DetectOn)
        require_range("score_threshold", self.score_threshold, 0, 1)
        for fraction in self.rectify_at:
            require_range("rectify_at", fraction, 0, 1)
        for name in ("look_ahead_steps", "dilation"):
            require_range(name, getattr(self, name), 1)
        require_count("max_windows", self.max_windows, 0)

    def augment(
        self,
        image: Image.Image,
        boxes: Any,
        labels: Sequence[str],
        seed: int | None = None,
        caption: str | None = None,
        class_names: Sequence[str] = (),
    ) -> Sample:
        """Generate a new version of one image. The models stay loaded until `unload()`.

        Args:
            image: The source image.
            boxes: (N, 4) XYXY boxes in the pixels of `image`.
            labels: The class name of each box.
            seed: The seed of the noise. The default is the generator's `seed`.
            caption: A description of the scene.
            class_names: The data set's other classes, which must not appear unlabeled either.

        Returns:
            A sample whose image has the size of `image`.

        Raises:
            SettingError: If `boxes` and `labels` are empty or do not match, or a box has no area.
            ModelError: If every attempt fails or is a near-copy of `image`.
        """
        all_class_names = list(dict.fromkeys([*class_names, *labels]))
        record = _create_record(to_rgb(image), boxes, [all_class_names.index(name) for name in labels], caption)
        workspace = Workspace(all_class_names)
        self._models = self._models or self._load_models(workspace)
        generator = copy(self)  # A DataModule may be generating with this instance's workspace.
        generator._workspace = workspace
        (sample,) = BatchRunner(generator).generate(
            [Request(Source("", [record]), self.seed if seed is None else seed)]
        )
        if sample.failure_reason:
            raise ModelError(
                f"Every attempt to generate the image failed: {sample.failure_reason}. Try another seed or model."
            )
        return sample

    def load(self, workspace: Workspace) -> None:
        self.unload()
        self._models, self._workspace = self._load_models(workspace), workspace
        self.fit_batch_size(self._models.diffusion, workspace.sources)

    def review(self, sources: Sequence[Source]) -> None:
        super().review(sources)
        if self.rectify_at or self.final_check:
            self._build_pipeline().references.warn_of_low_recall(sources)

    def generate(self, requests: Sequence[Request]) -> list[Sample]:
        pipeline = self._build_pipeline()
        return self.generate_by_size(pipeline.diffusion, requests, pipeline)

    def unload(self) -> None:
        self._models = self._workspace = None

    def download(self, workspace: Workspace) -> None:
        loader, backbone = self.create_loader(workspace), cast(Backbone, self.backbone)
        detector, segmenter = self._select_verification_models()
        self.download_diffusion(backbone.model, loader, backbone.load_pipeline_options(loader))
        backbone.download(loader)
        if self._uses_preview_decoder:
            StableDiffusion.download_preview_vae(backbone.model, self.preview_decoder, loader)
        download_detector(detector, loader)
        download_segmenter(segmenter, loader)

    @property
    def _uses_preview_decoder(self) -> bool:
        return self.speed != "exact" and bool(self.rectify_at)

    def _select_verification_models(self) -> tuple[str | Detector | Path, str | Segmenter | Path | None]:
        """Return the detector and the segmenter, with a no-op in place of one that the settings never call."""
        needs_both = self.rectify_at or self.erase_false_positives or self.final_check
        return (
            self.detector if needs_both else _detect_nothing,
            self.segmenter if needs_both or self.region_attention else None,
        )

    def _load_models(self, workspace: Workspace) -> _Models:
        resolve_class_prompts(workspace.class_names, self.class_prompts)  # Reject duplicate names before any download.
        loader, backbone = self.create_loader(workspace), cast(Backbone, self.backbone)
        diffusion = self.load_diffusion(
            backbone.model, loader, self.adapter, options=backbone.load_pipeline_options(loader)
        )
        create_network = backbone.attach(diffusion, loader)
        if self._uses_preview_decoder:
            diffusion.load_preview_vae(self.preview_decoder, loader)
        detector, segmenter = self._select_verification_models()
        verification_models = load_detector(detector, loader, self.class_prompts), load_segmenter(segmenter, loader)
        return _Models(diffusion, create_network, *verification_models)

    def _build_pipeline(self) -> ReConPipeline:
        models, workspace = self._models, self._workspace
        assert models, "`load` must be called first."
        assert workspace
        names = resolve_class_prompts(workspace.class_names, self.class_prompts)
        verifier = LabelVerifier(models.detector, models.segmenter, names, self.score_threshold)
        preset_rectify_at = (
            _RECTIFY_AT_BY_SPEED.get(self.speed) if tuple(self.rectify_at) == _PAPER_RECTIFY_AT else None
        )
        return ReConPipeline(
            diffusion=models.diffusion,
            backbone=cast(Backbone, self.backbone),
            create_network=models.create_network,
            references=ReferenceBuilder(verifier, workspace.cache, "recon", self.erase_false_positives),
            final_check=FinalCheck(verifier, workspace.masks) if self.final_check else None,
            preview_verifier=verifier.to_preview_verifier() if self._uses_preview_decoder else verifier,
            class_phrases=get_class_phrases(workspace.class_names, self.class_prompts),
            sampling=self.sampling,
            rectify_at=preset_rectify_at or self.rectify_at,
            region_attention=self.region_attention,
            scene_prompt=self.scene_prompt,
            detect_on=self.detect_on,
            look_ahead_steps=self.look_ahead_steps,
            look_ahead_stride=1 if self.speed == "exact" else self.look_ahead_steps,
            dilation=self.dilation,
            max_windows=self.max_windows,
        )


def _detect_nothing(images: list[Image.Image], class_names: list[str]) -> list[dict[str, Any]]:
    return [{"boxes": [], "labels": [], "scores": []} for _ in images]


def _create_record(image: Image.Image, boxes: Any, labels: list[int], caption: str | None) -> Record:
    require(labels, "`labels` is empty. Give at least one box and its label.")
    corners = np.array([[float(value) for value in box] for box in boxes], np.float32)
    require(
        corners.shape == (len(labels), 4),
        f"`boxes` has shape {corners.shape}. Give one XYXY box for each of the {len(labels)} labels.",
    )
    corners = corners.clip(0, np.array(image.size * 2, np.float32))
    require(
        (corners[:, 2:] > corners[:, :2]).all(),
        f"`boxes` is {corners.tolist()}, with a box that has no area in the {image.size} image. Give XYXY pixels.",
    )
    crowd = np.zeros(len(labels), bool)
    return Record(Path("image"), 0, image.size, corners, np.array(labels), crowd, caption=caption, pixels=lambda: image)
