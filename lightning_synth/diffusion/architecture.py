"""Identifying a checkpoint from its configs, so that an unsupported one is rejected before any weights load."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Self

from lightning_synth.diffusion.schedulers import CONSISTENCY_SCHEDULERS
from lightning_synth.errors import ModelError
from lightning_synth.generation import Loader

_REQUIRED_CLASSES = {"unet": "UNet2DConditionModel", "vae": "AutoencoderKL", "text_encoder": "CLIPTextModel"}
_UNSUPPORTED_UNET_SETTINGS = ("class_embed_type", "num_class_embeds", "encoder_hid_dim", "time_embedding_act_fn")
_VERSION_2_TEXT_WIDTH = 1024


def read_model_index(name: Any, loader: Loader) -> dict[str, Any]:
    """Return the `model_index.json` of the pipeline `name`."""
    return loader.read_json(str(name), "model_index.json")


@dataclass(frozen=True)
class Architecture:
    """The configs of a text-to-image Stable Diffusion 1.x, 2.x or XL."""

    name: str
    components: dict[str, str]
    """The class name of each component in the checkpoint."""
    unet: dict[str, Any]
    vae: dict[str, Any]
    scheduler: dict[str, Any]

    @classmethod
    def read_configs(cls, name: str, loader: Loader, preloaded: Collection[str] = ()) -> Self:
        """Read the configs of the model `name`, except for the `preloaded` components, which the caller provides.

        Raises:
            ModelError: If the model has another architecture.
        """

        def require_supported(condition: object, reason: str) -> None:
            if not condition:
                raise ModelError(
                    f"{name} is not a text-to-image Stable Diffusion 1.x, 2.x or XL: {reason}. Pass another model, or "
                    "use this one through `PipelineGenerator`."
                )

        def read_config(component: str, file: str = "config.json") -> dict[str, Any]:
            return {} if component in preloaded else loader.read_json(name, f"{component}/{file}")

        index = read_model_index(name, loader)
        components = {key: entry[-1] for key, entry in index.items() if isinstance(entry, list) and entry and entry[-1]}
        for component, class_name in _REQUIRED_CLASSES.items():
            is_present = component in preloaded or components.get(component) == class_name
            require_supported(is_present, f"its {index.get('_class_name')} has no {class_name}")
        unet, vae = read_config("unet"), read_config("vae")
        channels, latent_channels = unet.get("in_channels", 4), vae.get("latent_channels", 4)
        require_supported(channels == latent_channels, f"its UNet takes {channels} channels, not {latent_channels}")
        require_supported(not vae.get("latents_mean"), "its VAE has a `latents_mean`")
        for setting in _UNSUPPORTED_UNET_SETTINGS:
            require_supported(not unet.get(setting), f"its UNet has {setting}={unet.get(setting)!r}")
        embed_type, is_xl = unet.get("addition_embed_type"), "text_encoder_2" in components
        require_supported(embed_type == ("text_time" if is_xl else None), f"its `addition_embed_type` is {embed_type}")
        scheduler = read_config("scheduler", "scheduler_config.json") | {"_class_name": components.get("scheduler")}
        return cls(name, components, unet, vae, scheduler)

    @property
    def is_xl(self) -> bool:
        return "text_encoder_2" in self.components

    @property
    def lcm_lora(self) -> str | None:
        """The Hub id of the published few-step LoRA, or None for a consistency model, which needs none."""
        if self.scheduler["_class_name"] in CONSISTENCY_SCHEDULERS:
            return None
        if self.unet.get("cross_attention_dim") == _VERSION_2_TEXT_WIDTH:
            raise ModelError(
                f"{self.name} is Stable Diffusion 2, for which no LCM-LoRA is published. Pass one as `turbo_lora`, or "
                "use speed='fast'."
            )
        return f"latent-consistency/lcm-lora-{'sdxl' if self.is_xl else 'sdv1-5'}"

    @property
    def tiny_autoencoder(self) -> str | None:
        """The Hub id of the TAESD that decodes this model's latents, or None if none is compatible."""
        if (len(self.vae.get("block_out_channels", ())), self.vae.get("latent_channels", 4)) != (4, 4):
            return None
        return "madebyollin/taesdxl" if self.is_xl else "madebyollin/taesd"
