"""Structure control by a ControlNet (Zhang et al., 2023) or ControlNet-XS (Zavadski et al., 2024)."""

__lazy_modules__ = ["diffusers"]

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import cv2
import diffusers
import numpy as np
import torch
from PIL import Image
from torch import Tensor

from lightning_synth.diffusion.backbones.base import Backbone, Layout, NetworkFactory
from lightning_synth.diffusion.network import Arguments, Network, Stem
from lightning_synth.diffusion.stable_diffusion import DEFAULT_MODEL, StableDiffusion
from lightning_synth.errors import ModelError
from lightning_synth.generation import Loader, ModelName
from lightning_synth.generation.device_lock import to_device


class ControlNet(Backbone):
    """Stable Diffusion 1.x, 2.x or XL, conditioned on the source's edges or on another control map.

    Args:
        model: Stable Diffusion, as a Hub id or a local directory.
        controlnet: A ControlNet that was trained for `model` and for that type of control map.
        conditioning_scale: The weight of the ControlNet's residuals.
        canny_thresholds: The low and high thresholds of the edge detector.
        control_map: Replaces the edge detector: a function from an RGB image to an image, such as its depth map.

    Example:
        ```python
        generator = ReCon(ControlNet(conditioning_scale=0.8))
        ```
    """

    _recipe_name = "ControlNet"
    _recipe_keys = ("model", "controlnet", "conditioning_scale", "canny_thresholds", "control_map")

    def __init__(
        self,
        model: str | Path = DEFAULT_MODEL,
        controlnet: str | Path = "lllyasviel/sd-controlnet-canny",
        conditioning_scale: float = 1.0,
        canny_thresholds: tuple[int, int] = (100, 200),
        control_map: Callable[[Image.Image], Image.Image] | None = None,
    ) -> None:
        super().__init__(model)
        self.controlnet, self.conditioning_scale = ModelName(controlnet), conditioning_scale
        self.canny_thresholds, self.control_map = canny_thresholds, control_map

    def preprocess(self, image: Image.Image, erased: np.ndarray) -> np.ndarray:
        if not self.control_map:
            return (cv2.Canny(np.asarray(image), *self.canny_thresholds) * ~erased)[..., None].repeat(3, -1)
        control_map = self.control_map(image)
        if not isinstance(control_map, Image.Image) or control_map.mode.startswith(("I", "F")):
            raise ModelError(f"`control_map` returned {control_map!r:.80}. Return an 8-bit PIL image, gray or RGB.")
        pixels = np.asarray(control_map.convert("RGB").resize(image.size))
        # Inpainted, because a black region in a depth map would still have the object's shape.
        return cv2.inpaint(pixels, np.uint8(erased), 3, cv2.INPAINT_TELEA)

    def download(self, loader: Loader) -> None:
        loader.download(diffusers.ModelMixin, self.controlnet)

    def attach(self, diffusion: StableDiffusion, loader: Loader) -> NetworkFactory:
        model = loader.load_diffusers_model(diffusers.ControlNetModel, self.controlnet)
        for setting in ("cross_attention_dim", "block_out_channels"):
            self._require_matching_setting(setting, model.config[setting], diffusion.unet.config[setting])
        embed = _extract_embedding(diffusion.prepare_model(model), "controlnet_conditioning_channel_order", loader)
        return lambda layouts: _ControlNetNetwork(diffusion.unet, model, embed(layouts), self.conditioning_scale)

    def _require_matching_setting(self, setting: str, actual: Any, expected: Any) -> None:
        if not np.array_equal(actual, expected):
            raise ModelError(
                f"controlnet={self.controlnet} does not fit {self.model}: its `{setting}` is {actual}, not {expected}. "
                f"Pass `backbone={type(self).__name__}(model, controlnet)` with one that was trained for that model."
            )


class _ControlNetNetwork(Network):
    def __init__(self, unet: Any, controlnet: Any, embedding: Tensor, scale: float) -> None:
        super().__init__(unet)
        self.controlnet, self.embedding, self.scale = controlnet, embedding, scale

    def add_conditioning(self, arguments: Arguments, step: int, steps: int) -> Arguments:
        return arguments | {"controlnet_cond": _repeat_per_branch(self.embedding, arguments)}

    def run_full_pass(self, arguments: Arguments) -> tuple[Tensor, Tensor]:
        controlnet_arguments = _omit_key(arguments, "timestep_cond")
        down, mid = self.controlnet(**controlnet_arguments, conditioning_scale=self.scale, return_dict=False)
        residuals = {"down_block_additional_residuals": down, "mid_block_additional_residual": mid}
        return super().run_full_pass(_omit_key(arguments, "controlnet_cond") | residuals)

    def _run_stem(self, arguments: Arguments) -> Stem:
        """A shallow pass reads only the first residual, so the rest of the ControlNet does not run."""
        features, time, options = super()._run_stem(arguments)
        states = self.controlnet.conv_in(arguments["sample"]) + arguments["controlnet_cond"]
        return Stem(features + self.scale * self.controlnet.controlnet_down_blocks[0](states), time, options)


def _omit_key(arguments: Arguments, name: str) -> Arguments:
    return {other: value for other, value in arguments.items() if other != name}


def _extract_embedding(model: Any, channel_order: str, loader: Loader) -> Callable[[Sequence[Layout]], Tensor]:
    """Remove the control map embedding from `model` and return it as a function, to run once per batch."""
    embedding, model.controlnet_cond_embedding = (
        loader.register_model(model.controlnet_cond_embedding),
        torch.nn.Identity(),
    )
    is_bgr = model.config[channel_order] == "bgr"
    model.register_to_config(**{channel_order: "rgb"})

    def embed_layouts(layouts: Sequence[Layout]) -> Tensor:
        maps = torch.from_numpy(np.stack([layout.control_map for layout in layouts]))
        pixels = to_device(maps, model.device).permute(0, 3, 1, 2).to(model.dtype) / 255
        return embedding(pixels.flip(1) if is_bgr else pixels)

    return embed_layouts


def _repeat_per_branch(embedding: Tensor, arguments: Arguments) -> Tensor:
    return torch.cat([embedding] * (len(arguments["sample"]) // len(embedding)))


class ControlNetXS(ControlNet):
    """Stable Diffusion with a `ControlNetXSAdapter`, which runs inside the UNet.

    Args:
        model: Stable Diffusion 1.x, 2.x or XL, as a Hub id or a local directory.
        controlnet: An adapter that was trained for `model`.
        **kwargs: The other arguments of `ControlNet`.

    Example:
        ```python
        generator = ReCon(ControlNetXS("stabilityai/stable-diffusion-xl-base-1.0", "models/my-xs-adapter"))
        ```
    """

    _recipe_name = "ControlNetXS"

    def __init__(self, model: str | Path, controlnet: str | Path, **kwargs: Any) -> None:
        super().__init__(model, controlnet, **kwargs)

    def attach(self, diffusion: StableDiffusion, loader: Loader) -> NetworkFactory:
        adapter, base = (
            loader.load_diffusers_model(diffusers.ControlNetXSAdapter, self.controlnet),
            diffusion.unet.config,
        )
        self._require_matching_setting(
            "cross_attention_dim", adapter.config.cross_attention_dim, base.cross_attention_dim
        )
        self._require_matching_setting(
            "block_out_channels", adapter.config.base_block_out_channels, base.block_out_channels
        )
        with torch.random.fork_rng(devices=[]):  # `from_unet` initializes random weights before it copies.
            unet = diffusers.UNetControlNetXSModel.from_unet(diffusion.unet, adapter).eval()
        diffusion.replace_unet(unet)
        embed = _extract_embedding(unet, "ctrl_conditioning_channel_order", loader)
        return lambda layouts: _ControlNetXSNetwork(unet, embed(layouts), self.conditioning_scale)


class _ControlNetXSNetwork(Network):
    def __init__(self, unet: Any, embedding: Tensor, scale: float) -> None:
        super().__init__(unet)
        self.embedding, self.scale = embedding, scale

    def add_conditioning(self, arguments: Arguments, step: int, steps: int) -> Arguments:
        return arguments | {
            "controlnet_cond": _repeat_per_branch(self.embedding, arguments),
            "conditioning_scale": self.scale,
        }

    def _run_stem(self, arguments: Arguments) -> Stem:
        unet, sample = self.unet, arguments["sample"]
        step = unet.base_time_proj(arguments["timestep"].expand(len(sample))).to(sample.dtype)
        if unet.config.ctrl_learn_time_embedding:
            guidance, mix = arguments.get("timestep_cond"), unet.config.time_embedding_mix**0.3
            time = unet.base_time_embedding(step, guidance).lerp(unet.ctrl_time_embedding(step, guidance), mix)
        else:
            time = unet.base_time_embedding(step)
        if added_conditions := arguments["added_cond_kwargs"]:
            sizes = (
                unet.base_add_time_proj(added_conditions["time_ids"].flatten())
                .reshape(len(sample), -1)
                .to(sample.dtype)
            )
            time = time + unet.base_add_embedding(torch.cat([added_conditions["text_embeds"], sizes], -1))
        control = unet.control_to_base_for_conv_in(unet.ctrl_conv_in(sample) + arguments["controlnet_cond"])
        return Stem(unet.base_conv_in(sample) + self.scale * control, time, arguments["cross_attention_kwargs"])

    def _run_head(self, states: Tensor) -> Tensor:
        return self.unet.base_conv_out(self.unet.base_conv_act(self.unet.base_conv_norm_out(states)))
