"""The networks that `ClassificationTask` trains. Each takes images in [0, 1] and returns class logits."""

import math
import re
from collections.abc import Sequence
from inspect import signature
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torchvision.ops import Conv2dNormActivation
from torchvision.transforms import v2

from lightning_synth.errors import require, require_count
from lightning_synth.generation import Loader, Workspace
from lightning_synth.generation.loader import report_load_errors
from lightning_synth.perception.features import Encoder
from lightning_synth.tasks.probe import Probe
from lightning_synth.text import fill_template, normalize_class_name

NetworkAndNormalizer = tuple[nn.Module, v2.Normalize]
"""A network, and the normalization that its input requires."""


class TimmBackbone(nn.Module):
    """A timm model with `num_classes=0`. It returns its last features, and then those of three earlier depths."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> list[Tensor]:
        last, stages = self.model.forward_intermediates(images)
        return [self.model.forward_head(last), *_pool_earlier_stages(stages)]


class TransformersBackbone(nn.Module):
    """A vision model of transformers, with the same outputs as `TimmBackbone`.

    It trains LoRAs on its attention, or whole blocks if it has no attention. With `lora_rank=0` it is frozen.
    """

    def __init__(self, encoder: Encoder, lora_rank: int) -> None:
        from peft import LoraConfig, inject_adapter_in_model

        super().__init__()
        self.model, self.has_class_token = encoder.model.train(), encoder.has_class_token
        takes_any_size = "interpolate_pos_encoding" in signature(self.model.forward).parameters
        self.options = {"interpolate_pos_encoding": True} if takes_any_size else {}
        # Only the numbered blocks train. The pooler is unused, and DDP requires a gradient for every trainable weight.
        blocks = {name: layer for name, layer in self.model.named_modules() if re.search(r"\.\d+\.", name)}
        linear = [name for name, layer in blocks.items() if isinstance(layer, nn.Linear)]
        self.model.requires_grad_(False)
        if not lora_rank:
            return
        if attention := [name for name in linear if re.search("attention|attn", name)]:
            lora = LoraConfig(r=lora_rank, lora_alpha=2 * lora_rank, target_modules=attention)
            inject_adapter_in_model(lora, self.model)
        else:
            nn.ModuleList(blocks.values()).requires_grad_(True)

    def forward(self, images: Tensor) -> list[Tensor]:
        output = self.model(pixel_values=images, output_hidden_states=True, **self.options)
        states = output.last_hidden_state
        last = torch.cat([states[:, 0], _pool_features(states)], 1) if self.has_class_token else _pool_features(states)
        return [last, *_pool_earlier_stages(output.hidden_states)]


def _pool_earlier_stages(stages: Sequence[Tensor]) -> list[Tensor]:
    return [_pool_features(stages[math.ceil(len(stages) * depth) - 1]) for depth in (0.25, 0.5, 0.75)]


def _pool_features(states: Tensor) -> Tensor:
    """Average over a feature map's positions, or over tokens."""
    return states.mean((2, 3)) if states.ndim == 4 else states.mean(1)


class ProbedNetwork(nn.Module):
    """A pretrained backbone followed by a `Probe`. A forward pass at `input_size` measures the feature widths."""

    def __init__(self, backbone: nn.Module, num_classes: int, input_size: Sequence[int]) -> None:
        super().__init__()
        with torch.no_grad():
            widths = [stage.shape[1] for stage in backbone.eval()(torch.zeros(1, *input_size))]
        self.backbone, self.probe = backbone.train(), Probe(widths, num_classes)

    def extract_features(self, images: Tensor) -> Tensor:
        return torch.cat(self.backbone(images), 1)

    def forward(self, images: Tensor) -> Tensor:
        return self.probe(self.extract_features(images))


class Clip(nn.Module):
    """Scores an image against each class's name. Only LoRAs on the two towers' attention train."""

    tokens: Tensor

    def __init__(self, name: str, class_names: Sequence[str], rank: int) -> None:
        from peft import LoraConfig
        from transformers import CLIPModel, CLIPProcessor

        super().__init__()
        loader = Loader(Workspace(class_names), "cpu")
        self.processor, self.model = (
            loader.load(CLIPProcessor, name),
            loader.load_transformers_model(CLIPModel, name).train(),
        )
        self.model.add_adapter(LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=["q_proj", "k_proj", "v_proj"]))
        self.class_names = class_names
        self.set_prompt("a photo of a {classname}")

    @torch.inference_mode(False)  # tokens that `validate` or `test` created could otherwise not be used in training
    def set_prompt(self, template: str) -> None:
        prompts = [fill_template(template, classname=normalize_class_name(name)) for name in self.class_names]
        tokens = self.processor.tokenizer(prompts, padding=True, truncation=True, return_tensors="pt").input_ids
        self.prompt = template
        self.register_buffer("tokens", tokens.to(self.model.device), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        resized = images.shape[-2:] != (self.model.config.vision_config.image_size,) * 2
        return self.model(self.tokens, images, interpolate_pos_encoding=resized).logits_per_image


def build_classifier(
    name: str,
    num_classes: int,
    class_names: Sequence[str] | None,
    options: dict[str, Any],
    frozen: bool,
    pretrained: bool,
    probe: bool,
) -> NetworkAndNormalizer:
    if name == "tiny":
        return _build_tiny_classifier(num_classes), v2.Normalize([0.5] * 3, [0.25] * 3)
    import timm

    if timm.is_model(name.removeprefix("timm/")) or name.startswith(("hf-hub:", "hf_hub:", "local-dir:")):
        return _build_timm_classifier(name, num_classes, pretrained, options, probe, frozen)
    require(
        "/" in name or Path(name).is_dir(),
        f"model={name!r} is not `tiny`, a timm model, or the Hub id or directory of a vision model of transformers.",
    )
    return _build_transformers_classifier(name, num_classes, class_names or [], options, frozen)


def _build_timm_classifier(
    name: str, num_classes: int, pretrained: bool, options: dict[str, Any], probe: bool, frozen: bool
) -> NetworkAndNormalizer:
    import timm

    width = 0 if probe else num_classes
    with report_load_errors(name, "Check `model_options` and the network, or pass `pretrained=False`"):
        model = timm.create_model(name.removeprefix("timm/"), pretrained=pretrained, num_classes=width, **options)
    config = model.pretrained_cfg
    if probe:
        channels, *size = config["input_size"]
        size = options.get("in_chans", channels), *timm.layers.to_2tuple(options.get("img_size", size))
        model = ProbedNetwork(TimmBackbone(model.requires_grad_(False) if frozen else model), num_classes, size)
    return model, v2.Normalize(config["mean"], config["std"])


def _build_transformers_classifier(
    name: str, num_classes: int, class_names: Sequence[str], options: dict[str, Any], frozen: bool
) -> NetworkAndNormalizer:
    from transformers import AutoConfig

    loader, rank = Loader(Workspace([]), "cpu"), options.get("lora_rank", 16)
    require_count("lora_rank", rank, 1)
    config = loader.load(AutoConfig, name)
    if config.model_type == "clip" and not frozen:
        require(len(class_names) == num_classes, f"CLIP requires {num_classes} `class_names`, got {len(class_names)}.")
        clip = Clip(name, class_names, rank)
        return clip, v2.Normalize(clip.processor.image_processor.image_mean, clip.processor.image_processor.image_std)
    require(
        hasattr(getattr(config, "vision_config", config), "num_channels"),
        f"model={name!r} is a {config.model_type} model, which takes no images. Use a vision backbone such as DINOv2.",
    )
    encoder = Encoder(name, loader)
    size = encoder.processor(Image.new("RGB", (224, 224)), return_tensors="pt").pixel_values.shape[1:]
    network = ProbedNetwork(TransformersBackbone(encoder, 0 if frozen else rank), num_classes, size)
    return network, v2.Normalize(encoder.processor.image_mean, encoder.processor.image_std)


def _build_tiny_classifier(num_classes: int) -> nn.Module:
    return nn.Sequential(
        Conv2dNormActivation(3, 16),
        Conv2dNormActivation(16, 32, stride=2),
        Conv2dNormActivation(32, 64, stride=2),
        Conv2dNormActivation(64, 64, stride=2),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(64, num_classes),
    ).to(memory_format=torch.channels_last)
