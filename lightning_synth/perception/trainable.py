"""The networks that `DetectionTask` trains: torchvision's detectors, a tiny one for CPUs, and transformers' DETRs."""

__lazy_modules__ = ["timm", "transformers"]

import inspect
import json
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import timm
import torch
import transformers
from torch import Tensor, nn
from torch.nn.functional import interpolate
from torchvision import models
from torchvision.models.detection import FCOS, RetinaNet
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.fcos import FCOSHead
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN
from torchvision.models.detection.ssd import SSD
from torchvision.ops import Conv2dNormActivation, FrozenBatchNorm2d, box_convert, clip_boxes_to_image

from lightning_synth.errors import ModelError, require
from lightning_synth.generation import Loader, Workspace
from lightning_synth.generation.loader import report_load_errors
from lightning_synth.logs import suppress_log_messages
from lightning_synth.perception.class_heads import PublishedHead

Pretrained = Literal["detector", "backbone", "nothing"]
"""Which part of a detector starts from published weights. It also decides which layers are frozen."""

TORCHVISION_DETECTORS = models.list_models(models.detection, exclude="keypoint*")
COCO_DETECTION_LIMIT = 100
_CANDIDATES_PER_DETECTION = 3  # as in torchvision's RetinaNet: 1,000 before non-maximum suppression for 300 after it
_TINY_CHANNELS = 64
# Their COCO weights were trained with an epsilon of 0, which torchvision sets only for the published enum member.
_ZERO_EPSILON_DETECTORS = ("fasterrcnn_resnet50_fpn", "maskrcnn_resnet50_fpn", "retinanet_resnet50_fpn")
_PROCESSORS = {
    "detr": "DetrImageProcessor",
    "rt_detr": "RTDetrImageProcessor",
    "rt_detr_v2": "RTDetrImageProcessor",
    "d_fine": "RTDetrImageProcessor",
    "rf_detr": "RfDetrImageProcessor",
}
_TYPES_THAT_MASK_PADDING = ("detr", "rf_detr")
_NEW_HEAD_REPORT = r"(?s)(?!.*(MISSING|CONVERSION)).*LOAD REPORT"  # a report that lists no missing weights


def build_detector(
    name: str, num_classes: int, pretrained: Pretrained, options: dict[str, Any], download: bool
) -> tuple[nn.Module, PublishedHead | None]:
    """Build the detector `name` with a head for `num_classes` classes.

    With `download=False` it has the same layers with random weights, for loading a checkpoint into.

    Returns:
        The detector, and the published class layers if it starts from a published detector's weights.

    Raises:
        SettingError: If `name` is unknown, or does not support `pretrained` or `options`.
        ModelError: If the pretrained weights cannot be loaded.
    """
    if name == "tiny":
        return _build_tiny_detector(num_classes + 1, pretrained, options, download), None
    if name in TORCHVISION_DETECTORS:
        return _build_torchvision_detector(name, num_classes + 1, pretrained, options, download)
    require(
        "/" in name or Path(name).is_dir() or "config" in options,
        f"There is no detector {name!r}. "
        f"Set `model` to a Hub id, a directory, `tiny`, or one of: {', '.join(TORCHVISION_DETECTORS)}.",
    )
    require(
        pretrained != "backbone",
        f"pretrained_detector=False requires a torchvision model: {name!r} has no weights for its backbone alone.",
    )
    is_published = download and pretrained == "detector"
    detector = TransformersDetector(name, num_classes, options, is_published)
    if not is_published:
        return detector, None
    with suppress_log_messages("transformers.modeling_utils", "(?s).*LOAD REPORT"):  # The first load has reported it.
        published = Loader(Workspace([]), "cpu").load(transformers.AutoModelForObjectDetection, name, use_kernels=False)
    names = [published.config.id2label[label] for label in range(published.config.num_labels)]
    return detector, PublishedHead(published.state_dict(), names, detector.model, num_classes)


def get_detection_limit(object_count: int) -> int:
    """Return how many detections to keep per image, if the densest image has `object_count` objects.

    Twice the count leaves room for false positives. COCO's limit is exceeded only if the objects alone exceed it.
    """
    return min(2 * object_count, COCO_DETECTION_LIMIT) if object_count <= COCO_DETECTION_LIMIT else 2 * object_count


def raise_detection_limits(detector: Any, object_count: int, options: Mapping[str, Any]) -> dict[str, int]:
    """Raise the limits of `detector` for images of `object_count` objects, except those that `options` sets.

    Returns:
        The resulting value of each option that bounds the detections per image.
    """
    if isinstance(detector, TransformersDetector):  # each detection has a learned query, so the number is fixed
        return {"num_queries": detector.model.config.num_queries}
    limit = get_detection_limit(object_count)
    candidates = limit if limit <= COCO_DETECTION_LIMIT else _CANDIDATES_PER_DETECTION * limit
    if isinstance(detector, GeneralizedRCNN):
        # torchvision has no setter for the proposal counts.
        settings = {
            "box_detections_per_img": (vars(detector.roi_heads), "detections_per_img", limit),
            "rpn_pre_nms_top_n_test": (detector.rpn._pre_nms_top_n, "testing", candidates),
            "rpn_post_nms_top_n_test": (detector.rpn._post_nms_top_n, "testing", candidates),
        }
    elif isinstance(detector, FCOS | RetinaNet | SSD):
        settings = {
            "detections_per_img": (vars(detector), "detections_per_img", limit),
            "topk_candidates": (vars(detector), "topk_candidates", candidates),
        }
    else:  # a subclass of the task has replaced the network
        return {}
    for option, (container, key, minimum) in settings.items():
        if option not in options:
            container[key] = max(container[key], minimum)
    return {option: container[key] for option, (container, key, _) in settings.items()}


def resolve_pretrained(name: str, backbone: bool, detector: bool, options: Mapping[str, Any]) -> Pretrained:
    """Interpret `DetectionTask`'s arguments. torchvision's `weights` and `weights_backbone` take precedence."""
    if options.get("weights"):
        return "detector"
    if not backbone or not options.get("weights_backbone", True):
        return "nothing"
    return "detector" if detector and name != "tiny" and "weights_backbone" not in options else "backbone"


def read_pretrained(checkpoint: Mapping[str, Any]) -> Pretrained:
    """Return which layers were pretrained in the run that saved `checkpoint`."""
    if "pretrained" in checkpoint:
        return checkpoint["pretrained"]
    # Without that key, the run used torchvision's default backbone weights, and a `_v2` detector has none.
    settings = checkpoint.get("hyper_parameters", {})
    name, options = settings.get("model", ""), settings.get("model_options") or {}
    has_weights = "weights_backbone" in options or not name.endswith("_v2")
    return resolve_pretrained(name, settings.get("pretrained_backbone", True) and has_weights, False, options)


def _build_torchvision_detector(
    name: str, num_labels: int, pretrained: Pretrained, options: dict[str, Any], download: bool
) -> tuple[nn.Module, PublishedHead | None]:
    """`num_labels` includes the background."""
    options = dict(options)
    weights, backbone_weights = options.pop("weights", None), options.pop("weights_backbone", None)
    build = partial(models.get_model, name, weights_backbone=None)
    if pretrained == "nothing":
        return build(num_classes=num_labels, **options), None
    try:
        if pretrained == "backbone":
            imagenet = _get_imagenet_weights(name, backbone_weights)
            if not download:
                backbone = models.get_model(type(imagenet).__name__.removesuffix("_Weights"))
                imagenet = _replace_state_dict(imagenet, backbone.state_dict())
            return build(num_classes=num_labels, weights_backbone=imagenet, **options), None

        coco = models.get_model_weights(name).verify(weights or "DEFAULT")
        untrained_options = {key: value for key, value in options.items() if key != "trainable_backbone_layers"}
        state = build(num_classes=num_labels, **untrained_options).state_dict()
        # Read from a model, because torchvision renames the file's legacy keys as it loads them.
        published = build(weights=coco).state_dict() if download else {}
        state |= {key: value for key, value in published.items() if value.shape == state[key].shape}
        detector = build(weights=_replace_state_dict(coco, state, categories=range(num_labels)), **options)
        for layer in detector.modules() if name in _ZERO_EPSILON_DETECTORS else ():
            if isinstance(layer, FrozenBatchNorm2d):
                layer.eps = 0.0
        head = PublishedHead(published, coco.meta["categories"], detector, num_labels - 1) if download else None
        return detector, head
    except OSError as error:
        raise ModelError(
            f"Cannot download the {'COCO' if pretrained == 'detector' else 'ImageNet'} weights of {name}: {error}. "
            "Copy them into TORCH_HOME from a machine with a network, or pass `pretrained_backbone=False`."
        ) from error


def _get_imagenet_weights(name: str, requested: Any) -> Any:
    default = inspect.signature(models.get_model_builder(name)).parameters["weights_backbone"].default
    default = default or models.ResNet50_Weights.IMAGENET1K_V2  # the `_v2` detectors have no default
    return type(default).verify(requested or default)


def _replace_state_dict(weights: Any, state_dict: dict[str, Tensor], **meta: Any) -> Any:
    """Return a new instance of the enum of `weights` that supplies `state_dict`, and leave `weights` unchanged.

    torchvision's builders choose frozen batch norms, the trainable layers and SSDLite's width by which weights they
    receive. They offer no other way to build that network with a new head, or without a download.
    """
    member = object.__new__(type(weights))  # an unregistered member, as `enum.Flag` creates for combinations
    member._name_, member._value_ = weights.name, replace(weights.value, meta=weights.meta | meta)
    member.get_state_dict = lambda **_: state_dict
    return member


def _build_tiny_detector(num_labels: int, pretrained: Pretrained, options: dict[str, Any], download: bool) -> FCOS:
    """Build an FCOS with one feature map, on five convolutions or on the timm model `options["backbone"]`."""
    options = {"min_size": 64, "max_size": 96, "score_thresh": 0.1, "detections_per_img": 30} | options
    timm_name = options.pop("backbone", None)
    backbone: Any = _TimmBackbone(timm_name, pretrained != "nothing", download) if timm_name else _build_tiny_backbone()
    backbone.out_channels = _TINY_CHANNELS
    head = FCOSHead(_TINY_CHANNELS, 1, num_labels, num_convs=1)
    sides = head.regression_head.bbox_reg
    nn.init.constant_(sides.bias, 1.5)  # with a zero bias, the ReLU on the box distances saturates at 0
    if timm_name:  # one feature map covers every object size, and log distances converge quickly for large objects
        head.regression_head.bbox_reg = nn.Sequential(sides, _Exp())
        options.setdefault("size_divisible", 16)
    return FCOS(backbone, num_labels, anchor_generator=AnchorGenerator(((8,),), ((1.0,),)), head=head, **options)


def _build_tiny_backbone() -> nn.Module:
    return nn.Sequential(
        Conv2dNormActivation(3, 16, stride=2),
        Conv2dNormActivation(16, 32, stride=2),
        Conv2dNormActivation(32, 32),
        Conv2dNormActivation(32, 64, stride=2),
        Conv2dNormActivation(64, _TINY_CHANNELS),
    )


class _TimmBackbone(nn.Module):
    """A timm network up to stride 16, as one map of stride 8."""

    def __init__(self, name: str, pretrained: bool, download: bool) -> None:
        super().__init__()
        with report_load_errors(name, "Use a convolutional timm model as `backbone`, and check the network"):
            self.body = timm.create_model(name, pretrained and download, features_only=True, out_indices=(-4, -3, -2))
        maps = self.body.feature_info
        require(
            maps.reduction() == [4, 8, 16],
            f"backbone={name!r} has no feature maps of strides 4 to 32. Use one such as ResNet.",
        )
        if pretrained:
            timm.layers.freeze_batch_norm_2d(self.body)
            _freeze_up_to(self.body, maps.module_name()[0])
        self.fine, self.coarse = (
            Conv2dNormActivation(width, _TINY_CHANNELS, 1, norm_layer=partial(nn.GroupNorm, 8), activation_layer=None)
            for width in maps.channels()[1:]
        )
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        _, fine, coarse = self.body(images.contiguous(memory_format=torch.channels_last))
        return self.fine(fine) + interpolate(self.coarse(coarse), fine.shape[-2:])


def _freeze_up_to(network: nn.Module, last: str) -> None:
    """Freeze the module named `last`, and all that come before it."""
    for name, module in network.named_modules():
        is_last = name.replace(".", "_") == last.replace(".", "_")  # timm flattens some networks' names
        for parameter in module.parameters(recurse=is_last):
            parameter.requires_grad_(False)
        if is_last:
            return


class _Exp(nn.Module):
    def forward(self, logarithms: Tensor) -> Tensor:
        return logarithms.clamp(max=6).exp()


class TransformersDetector(nn.Module):
    """Takes images in [0, 1] of any size. In targets and detections, boxes are XYXY pixels and labels start at 1.

    Args:
        name: A Hub id or a directory.
        num_classes: The number of classes, without the background.
        options: Settings of the image processor, such as `size`, or of the model's config. With the `config` and
            `processor` of `export_options()`, only weights are read from `name`.
        download: Whether to load the weights in `name`.
    """

    def __init__(self, name: str, num_classes: int, options: dict[str, Any], download: bool) -> None:
        super().__init__()
        loader, options = Loader(Workspace([]), "cpu"), dict(options)
        config = options.pop("config", None) or _convert_to_json(loader.load(transformers.AutoConfig, name))
        model_type = str(config.get("model_type"))
        require(
            model_type in _PROCESSORS,
            f"model={name!r} is a {model_type} model. The supported types are: {', '.join(_PROCESSORS)}.",
        )
        processor_class = getattr(transformers, _PROCESSORS[model_type])
        processor = options.pop("processor", None) or _convert_to_json(loader.load(processor_class, name))

        processor_options = {
            key: options.pop(key) for key in processor_class.valid_kwargs.__annotations__ if key in options
        }
        require(
            options.keys() <= config.keys(),
            f"model={name!r} has no setting {sorted(options.keys() - config.keys())}. "
            "`model_options` takes settings of its config, or of its image processor such as `size`.",
        )
        self.processor = processor_class.from_dict(processor | processor_options)
        config_without_labels = {key: value for key, value in config.items() if key not in ("id2label", "label2id")}
        config = transformers.AutoConfig.for_model(**config_without_labels | options | {"num_labels": num_classes})

        auto = transformers.AutoModelForObjectDetection
        if download:  # the layers that depend on the number of classes do not match, and are left to `PublishedHead`
            settings = {"config": config, "ignore_mismatched_sizes": True, "use_kernels": False}
            # With `options`, other layers may not match either, and only the report says so.
            with nullcontext() if options else suppress_log_messages("transformers.modeling_utils", _NEW_HEAD_REPORT):
                self.model = loader.load(auto, name, dtype=torch.float32, **settings).train()
            with torch.device("meta"):  # `from_pretrained` unfreezes layers that `from_config`, used to resume, freezes
                for key, parameter in auto.from_config(config).named_parameters():
                    self.model.get_parameter(key).requires_grad_(parameter.requires_grad)
        else:
            self.model = auto.from_config(config, dtype=torch.float32)

    def export_options(self) -> dict[str, Any]:
        """Return the `options` that rebuild this network without the Hub or the model's directory."""
        return {"config": _convert_to_json(self.model.config), "processor": _convert_to_json(self.processor)}

    def forward(self, images: Sequence[Tensor], targets: Sequence[dict[str, Tensor]] | None = None) -> Any:
        """Return a dict of losses if there are `targets`, and otherwise each image's `boxes`, `labels` and `scores`."""
        inputs = self.processor(list(images), do_rescale=False, input_data_format="channels_first", return_tensors="pt")
        sizes = self._get_coordinate_scales(images, inputs.get("pixel_mask"))
        if targets is None:
            results = self.processor.post_process_object_detection(self.model(**inputs), 0, sizes)
            return [
                detections
                | {
                    "boxes": clip_boxes_to_image(detections["boxes"], image.shape[1:]),
                    "labels": detections["labels"] + 1,
                }
                for detections, image in zip(results, images, strict=True)
            ]
        labels = [
            {
                "class_labels": target["labels"] - 1,
                "boxes": box_convert(target["boxes"] / size.flip(0).repeat(2), "xyxy", "cxcywh"),
            }
            for target, size in zip(targets, sizes, strict=True)
        ]
        # DDP requires a gradient for every parameter, and some are unused in a step, such as one with no boxes.
        unused = torch.stack([parameter.flatten()[0] for parameter in self.parameters()]).sum() * 0
        return {"loss": self.model(**inputs, labels=labels).loss + unused}

    def _get_coordinate_scales(self, images: Sequence[Tensor], pixel_mask: Tensor | None) -> Tensor:
        """Return, for each image, the height and width in pixels that the model's normalized coordinates span."""
        sizes = torch.tensor([image.shape[1:] for image in images], dtype=torch.float32, device=images[0].device)
        if pixel_mask is None or self.model.config.model_type in _TYPES_THAT_MASK_PADDING:
            return sizes
        unpadded_fraction = torch.stack([pixel_mask[:, :, 0].float().mean(1), pixel_mask[:, 0].float().mean(1)], 1)
        return sizes / unpadded_fraction


def _convert_to_json(settings: Any) -> dict[str, Any]:
    """Convert a config or processor to plain types, so that a checkpoint with it loads with `weights_only`."""
    is_config = hasattr(settings, "model_type")
    return json.loads(settings.to_json_string(use_diff=False) if is_config else settings.to_json_string())
