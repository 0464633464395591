"""Structure control by each object's box, center and phrase (InstanceDiffusion, Wang et al., 2024).

It adds two layers to GLIGEN's UNet. The published weights were saved by a fork of diffusers, and keep their names here.
"""

__lazy_modules__ = ["diffusers", "huggingface_hub"]

import math
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor, nn

from lightning_synth.diffusion.backbones.base import NetworkFactory
from lightning_synth.diffusion.backbones.gligen import GLIGEN, GroundedNetwork
from lightning_synth.diffusion.stable_diffusion import StableDiffusion
from lightning_synth.errors import ModelError
from lightning_synth.generation import Loader

_DEFAULT_MODEL = "kyeongry/instancediffusion_sd15"

_MASK_ENCODER_PREFIXES = ("position_net.in_conv.", "position_net.convnext_tiny_backbone.")
_HIDDEN_BIAS_KEY = "position_net.linears_list.0.0.bias"  # Its length is the hidden width, which the config omits.
_FREQUENCY_COUNT = 16
_COORDINATE_COUNTS = {"box": 4, "point": 2, "scribble": 2 * 20, "polygon": 2 * 256}
_MASK_TOKEN_COUNT, _MASK_WIDTH = 64, 3072


class UniFusion(nn.Module):
    """Encodes boxes and phrases as the tokens that gated self-attention reads.

    An object has four tokens, each combining its phrase with one location type: box, center point, scribble or polygon.
    Another 64 represent the image's masks. Missing inputs use learned null features, so the mask encoder is omitted.
    """

    def __init__(self, text_width: int, hidden_width: int) -> None:
        super().__init__()
        widths = {name: 2 * _FREQUENCY_COUNT * count for name, count in _COORDINATE_COUNTS.items()}
        self.null_positive_feature = nn.Parameter(torch.empty(text_width))
        self.null_position_feature = nn.Parameter(torch.empty(widths["box"]))
        self.null_point_feature = nn.Parameter(torch.empty(widths["point"]))
        self.null_scribble_feature = nn.Parameter(torch.empty(widths["scribble"]))
        self.null_polygon_feature = nn.Parameter(torch.empty(widths["polygon"]))
        self.null_seg_feature = nn.Parameter(torch.empty(_MASK_WIDTH))
        self.pos_embedding = nn.Parameter(torch.empty(1, _MASK_TOKEN_COUNT, _MASK_WIDTH))
        inputs = [*(text_width + width for width in widths.values()), _MASK_WIDTH]
        self.linears_list = nn.ModuleList(_create_mlp(width, hidden_width, text_width) for width in inputs)

    def forward(self, boxes: Tensor, phrases: Tensor, is_filled: Tensor) -> Tensor:
        """Each input's shape begins with (batch, slots). `boxes` are float32 XYXY, normalized to [0, 1]."""

        def mask_empty_slots(features: Tensor, null: Tensor) -> Tensor:
            return torch.where(is_filled[..., None], features.to(null.dtype), null)

        centers = (boxes[..., :2] + boxes[..., 2:]) / 2
        locations = [
            mask_empty_slots(_compute_fourier_features(boxes), self.null_position_feature),
            mask_empty_slots(_compute_fourier_features(centers), self.null_point_feature),
            self.null_scribble_feature.expand(*is_filled.shape, -1),
            self.null_polygon_feature.expand(*is_filled.shape, -1),
        ]
        phrases = mask_empty_slots(phrases, self.null_positive_feature)
        *object_mlps, mask_mlp = self.linears_list
        tokens = [mlp(torch.cat([phrases, location], -1)) for mlp, location in zip(object_mlps, locations, strict=True)]
        null_mask_tokens = mask_mlp(self.null_seg_feature + self.pos_embedding)
        return torch.cat([*tokens, null_mask_tokens.expand(len(boxes), -1, -1)], 1)


class ScaleU(nn.Module):
    """Rescales a decoder resnet's input: each deep channel, and the lowest frequencies of the skip connection."""

    def __init__(self, deep_gate: Tensor, skip_gate: Tensor) -> None:
        super().__init__()
        self.deep_gate, self.skip_gate = deep_gate, skip_gate

    def forward(self, states: Tensor) -> Tensor:
        deep, skip = states.tensor_split([len(self.deep_gate)], 1)
        deep = deep * (1 + self.deep_gate.tanh()[:, None, None])
        return torch.cat([deep, skip + self.skip_gate.tanh() * _apply_low_pass(skip)], 1)


def _create_mlp(inputs: int, hidden: int, outputs: int) -> nn.Module:
    layers = nn.Linear(inputs, hidden), nn.SiLU(), nn.Linear(hidden, hidden), nn.SiLU(), nn.Linear(hidden, outputs)
    return nn.Sequential(*layers)


def _compute_fourier_features(coordinates: Tensor) -> Tensor:
    """Return, for each frequency, the sines of all coordinates and then their cosines."""
    frequencies = 100 ** (torch.arange(_FREQUENCY_COUNT, device=coordinates.device) / _FREQUENCY_COUNT)
    angles = frequencies[:, None] * coordinates[..., None, :]
    return torch.cat([angles.sin(), angles.cos()], -1).flatten(-2)


def _apply_low_pass(states: Tensor) -> Tensor:
    """Return the real part of the inverse transform of each channel's 2 x 2 lowest Fourier coefficients.

    Projecting onto these few basis functions avoids an FFT, whose complex numbers support neither compilation nor half
    precision.
    """
    height, width = states.shape[2:]
    rows, columns = (torch.arange(side, device=states.device) * (2 * math.pi / side) for side in (height, width))
    cycles = [(down, across) for down in range(min(2, height)) for across in range(min(2, width))]
    angles = torch.stack([down * rows[:, None] + across * columns for down, across in cycles]).flatten(1)
    basis = torch.cat([angles.cos(), angles.sin()])
    amplitudes = basis @ states.flatten(2).mT.float() / (height * width)
    return (basis.T @ amplitudes).mT.unflatten(2, (height, width)).to(states.dtype)


def _load_unet(name: str, loader: Loader) -> Any:
    """Return GLIGEN's UNet with ScaleU. Its `position_net` takes the tokens that its `unifusion` computes."""

    config = loader.read_json(name, "unet/config.json")
    if config.get("attention_type") != "unifusion":
        raise ModelError(f"{name} is not an InstanceDiffusion model. Pass one, or use `ControlNet` or `GLIGEN`.")
    weights = loader.load_diffusers_model(_WeightsLoader, name, subfolder="unet")

    with torch.device("meta"):  # Every weight must come from the file, so none is initialized.
        unet = diffusers.UNet2DConditionModel.from_config(config, attention_type="gated")
        unet.position_net = UniFusion(unet.config.cross_attention_dim, len(weights.get(_HIDDEN_BIAS_KEY, [0])))
        resnets = [resnet for block in unet.up_blocks for resnet in block.resnets]
        deep_channels = [unet.config.block_out_channels[-1], *(resnet.out_channels for resnet in resnets[:-1])]
        for index, channels in enumerate(deep_channels):
            unet.register_parameter(f"scaleu_b_{index}", nn.Parameter(torch.empty(channels)))
            unet.register_parameter(f"scaleu_s_{index}", nn.Parameter(torch.empty(1)))
    _require_layout(f"{name}/unet", weights, unet.state_dict())
    unet.load_state_dict(weights, assign=True)

    unet.unifusion, unet.position_net = unet.position_net, _PrecomputedTokens()
    for index, resnet in enumerate(resnets):
        resnet.scale_u = ScaleU(*(unet.get_parameter(f"scaleu_{gate}_{index}") for gate in "bs"))
        resnet.register_forward_pre_hook(_scale_input)  # A wrapper module would change the layer names for LoRAs.
    return unet.eval()


class _WeightsLoader:
    """Imitates a model class, so that `Loader` selects the revision and the variant. It reads only safetensors."""

    @staticmethod
    def from_pretrained(
        name: str, subfolder: str, dtype: torch.dtype, variant: str | None, revision: str | None = None
    ) -> dict[str, Tensor]:

        file = ".".join(filter(None, [f"{subfolder}/diffusion_pytorch_model", variant, "safetensors"]))
        weights = load_file(hf_hub_download(name, file, revision=revision) if revision else Path(name, file))
        return {key: weight.to(dtype) for key, weight in weights.items() if not key.startswith(_MASK_ENCODER_PREFIXES)}


class _PrecomputedTokens(nn.Module):
    """Replaces UniFusion inside the UNet, so that UniFusion runs once per batch instead of at every step."""

    def forward(self, tokens: Tensor) -> Tensor:
        return tokens


def _scale_input(resnet: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return resnet.scale_u(inputs[0]), *inputs[1:]


def _require_layout(directory: str, actual: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> None:
    """Check the keys and shapes, as `load_state_dict` does, but raise one line instead of hundreds."""
    mismatches = [f"`{key}` is missing" for key in expected if key not in actual]
    for key, weight in actual.items():
        if key not in expected:
            mismatches.append(f"`{key}` is unknown")
        elif weight.shape != expected[key].shape:
            mismatches.append(f"`{key}` has the shape {list(weight.shape)}, not {list(expected[key].shape)}")
    if mismatches:
        suffix = f", and {len(mismatches) - 1} more weights differ" if mismatches[1:] else ""
        raise ModelError(
            f"The weights in {directory} do not have InstanceDiffusion's layout: {mismatches[0]}{suffix}. "
            f"Pass a model in the layout of {_DEFAULT_MODEL}."
        )


class InstanceDiffusion(GLIGEN):
    """Like `GLIGEN`, conditioned on the source's 30 largest boxes and their class names, but not on its pixels.

    All objects are generated together: there is no multi-instance sampler and no instance-masked attention.

    Args:
        model: InstanceDiffusion in diffusers' layout with safetensors weights, as a Hub id or a local directory.
        grounded_share: The fraction of the steps that are conditioned on the boxes.

    Example:
        ```python
        generator = ReCon(InstanceDiffusion())
        ```
    """

    _recipe_name = "InstanceDiffusion"

    def __init__(self, model: str | Path = _DEFAULT_MODEL, grounded_share: float = 0.8) -> None:
        super().__init__(model, grounded_share)

    def load_pipeline_options(self, loader: Loader) -> dict[str, Any]:

        unet = _load_unet(self.model, loader)
        # The weights' converter writes "linear", which is the authors' name for what diffusers calls "scaled_linear".
        scheduler = loader.load(
            diffusers.DDIMScheduler, self.model, subfolder="scheduler", beta_schedule="scaled_linear", clip_sample=False
        )
        return {"unet": unet, "scheduler": scheduler, "use_safetensors": True}

    def attach(self, diffusion: StableDiffusion, loader: Loader) -> NetworkFactory:
        return partial(_UniFusionNetwork, diffusion, self.grounded_share)


class _UniFusionNetwork(GroundedNetwork):
    def _build_grounding(self, boxes: Tensor, phrases: Tensor, masks: Tensor) -> dict[str, Tensor]:
        return {"tokens": self.unet.unifusion(boxes, phrases, masks.bool())}
