"""Faster equivalents of diffusers' layers. Each falls back to the upstream code, as `patch_layers` describes."""

from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_synth.generation.patching import find_layers, patch_layers

if find_spec("triton"):
    from lightning_synth.generation import kernels


def fuse_layers(model: nn.Module) -> None:
    """Run a UNet, ControlNet or VAE on the Triton kernels, in channels-last layout from the first layer to the last."""
    output_norms = [layer for name, layer in model.named_modules() if name.endswith("conv_norm_out")]
    patch_layers(filter(_is_plain_resnet, find_layers(model, "ResnetBlock2D")), _run_resnet)
    patch_layers(find_layers(model, "Transformer2DModel"), _run_transformer)
    patch_layers(find_layers(model, "GEGLU"), _run_geglu)
    patch_layers(find_layers(model, "LayerNorm"), _run_layer_norm)
    patch_layers(output_norms, _run_group_norm)


def fold_upsamplers(model: nn.Module) -> None:
    """Run each 2x upsampling and its convolution as one transposed convolution, with 4/9 of the multiplications.

    The folded weights are computed here, so call this after the last change to the model's weights.
    """
    upsamplers = list(filter(_is_plain_upsampler, find_layers(model, "Upsample2D")))
    for layer in upsamplers:
        weight = layer.conv.weight.detach()
        # Each input pixel is repeated over 2 x 2, so it meets the sum of four shifted copies of the 3 x 3 kernel.
        padded = F.pad(weight.float().transpose(0, 1).flip(2, 3), (1, 1, 1, 1))
        folded = padded[..., 1:, 1:] + padded[..., 1:, :-1] + padded[..., :-1, 1:] + padded[..., :-1, :-1]
        layer.register_buffer("folded_weight", folded.to(weight.dtype, memory_format=torch.channels_last), False)
    patch_layers(upsamplers, _run_upsampler)


def _is_plain_resnet(layer: Any) -> bool:
    match layer:
        case nn.Module(
            up=False,
            down=False,
            time_embedding_norm="default" | "group",  # A VAE decoder's up blocks have "group", and no time embedding.
            skip_time_act=False,
            nonlinearity=nn.SiLU(),
            output_scale_factor=1,
        ):
            return True
    return False


def _is_plain_upsampler(layer: Any) -> bool:
    match layer:
        case nn.Module(use_conv=True, interpolate=True, norm=None, conv=nn.Conv2d()):
            return True
    return False


def _run_resnet(layer: Any, states: Tensor, temb: Tensor | None) -> Tensor:
    hidden = F.conv2d(kernels.group_norm(states, layer.norm1, silu=True), layer.conv1.weight, padding=1)
    added = layer.conv1.bias if temb is None else layer.conv1.bias + layer.time_emb_proj(F.silu(temb))
    hidden = layer.conv2(kernels.group_norm(hidden, layer.norm2, silu=True, added=added))
    if layer.conv_shortcut is not None:
        states = _project_channels(layer.conv_shortcut, states.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
    return hidden.add_(states)


def _run_transformer(layer: Any, states: Tensor, encoder_hidden_states: Tensor, **options: Any) -> tuple[Tensor]:
    """This package's UNet calls pass no attention masks, and request tuples."""
    text, attention_kwargs = encoder_hidden_states, options["cross_attention_kwargs"]
    tokens = _project_channels(layer.proj_in, kernels.group_norm(states, layer.norm).permute(0, 2, 3, 1).flatten(1, 2))
    for block in layer.transformer_blocks:
        tokens = block(tokens, encoder_hidden_states=text, cross_attention_kwargs=attention_kwargs)
    return (_project_channels(layer.proj_out, tokens).unflatten(1, states.shape[2:]).permute(0, 3, 1, 2).add_(states),)


def _run_geglu(layer: Any, states: Tensor) -> Tensor:
    return kernels.geglu(layer.proj(states))


def _run_layer_norm(layer: nn.LayerNorm, states: Tensor) -> Tensor:
    return kernels.layer_norm(states, layer, states.dtype)


def _run_group_norm(layer: nn.GroupNorm, states: Tensor) -> Tensor:
    return kernels.group_norm(states, layer)


def _run_upsampler(layer: Any, states: Tensor, output_size: None = None) -> Tensor:
    """A UNet passes an `output_size` only for odd feature sizes, which no working size produces."""
    return F.conv_transpose2d(states, layer.folded_weight, layer.conv.bias, stride=2, padding=1)


def _project_channels(layer: Any, channels_last: Tensor) -> Tensor:
    """Apply a linear layer or a 1 x 1 convolution as a matrix product, which adds the bias in the same kernel."""
    return F.linear(channels_last, layer.weight.flatten(1), layer.bias)
