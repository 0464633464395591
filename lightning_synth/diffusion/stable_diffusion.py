"""A loaded Stable Diffusion: its text encoders, UNet, VAE and safety checker."""

__lazy_modules__ = [
    "diffusers",
    "diffusers.pipelines.stable_diffusion",
    "lightning_synth.diffusion.diffusers_patches",
    "transformers",
]

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import diffusers
import numpy as np
import torch
from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker
from PIL import Image
from torch import Tensor
from transformers import CLIPImageProcessor

from lightning_synth.data.images import Size
from lightning_synth.diffusion.architecture import Architecture
from lightning_synth.diffusion.attention import Prompts, install_region_attention
from lightning_synth.diffusion.diffusers_patches import fuse_layers
from lightning_synth.diffusion.network import CompiledPasses, expose_deep_features, run_pass
from lightning_synth.diffusion.schedulers import create_generators, sample_noise
from lightning_synth.errors import ModelError
from lightning_synth.generation import Loader, MicroBatcher, Sample, device_work, host_work
from lightning_synth.generation.device_lock import to_device, to_host, to_uint8
from lightning_synth.generation.patching import supports_triton

DEFAULT_MODEL = "stable-diffusion-v1-5/stable-diffusion-v1-5"
NOT_FINITE = "the image is not finite (try `dtype='float32'`)"

_FLAGGED = "the model's safety checker flagged the image (`safety_checker=False` turns it off)"
_VAE_VALUES_PER_PIXEL = 2000  # The VAE needs more memory per image than any other model.
_SAFETY_TRIAL_IMAGE_COUNT = 16


class TextEmbeddings(NamedTuple):
    tokens: Tensor
    pooled: Tensor


class TextEncoder:
    """Encodes prompts with the one text encoder of Stable Diffusion 1.x and 2.x, or the two of XL."""

    def __init__(self, pipeline: Any) -> None:
        self.is_xl = hasattr(pipeline, "text_encoder_2")
        suffixes = ("", "_2") if self.is_xl else ("",)
        self.encoders = {f"text_encoder{suffix}": getattr(pipeline, f"text_encoder{suffix}") for suffix in suffixes}
        self._tokenizers = [getattr(pipeline, f"tokenizer{suffix}") for suffix in suffixes]
        self._empty_is_zero = pipeline.config.get("force_zeros_for_empty_prompt", False)

    @device_work()
    def encode(self, texts: Sequence[str]) -> TextEmbeddings:
        """Return one row per text. Duplicate texts are encoded once."""
        rows = {text: row for row, text in enumerate(dict.fromkeys(texts))}
        outputs = []
        for tokenizer, encoder in zip(self._tokenizers, self.encoders.values(), strict=True):
            tokens = tokenizer(
                list(rows), padding="max_length", truncation=True, split_special_tokens=True, return_tensors="pt"
            )
            outputs.append(encoder(to_device(tokens.input_ids, encoder.device), output_hidden_states=self.is_xl))
        order = to_device(torch.tensor([rows[text] for text in texts]), encoder.device)
        if self.is_xl:
            tokens = torch.cat([output.hidden_states[-2] for output in outputs], -1)
            return TextEmbeddings(tokens[order], outputs[1].text_embeds[order])
        return TextEmbeddings(outputs[0].last_hidden_state[order], outputs[0].pooler_output[order])

    def encode_prompts(self, texts: Sequence[Sequence[str]], size: Size, regions: Tensor | None = None) -> Prompts:
        """Encode each image's `texts`, of which the first describes the scene. See `Prompts` for `regions`."""
        max_count = max(map(len, texts))
        padded = [text for row in texts for text in [*row, *[row[0]] * (max_count - len(row))]]
        tokens, pooled = (tensor.unflatten(0, (len(texts), max_count)) for tensor in self.encode(padded))
        regions = None if regions is None else to_device(regions, tokens.device)
        return Prompts(tokens, regions, self._build_added_conditions(pooled[:, 0], size))

    def encode_negative(self, text: str, image_count: int, size: Size) -> Prompts:
        tokens, pooled = self.encode([text] * image_count)
        if self._empty_is_zero and not text:
            tokens, pooled = torch.zeros_like(tokens), torch.zeros_like(pooled)
        return Prompts(tokens[:, None], None, self._build_added_conditions(pooled, size))

    def _build_added_conditions(self, pooled: Tensor, size: Size) -> dict[str, Tensor]:
        if not self.is_xl:
            return {}
        original, crop, target = size[::-1], (0, 0), size[::-1]
        sizes = torch.tensor([[*original, *crop, *target]] * len(pooled), dtype=pooled.dtype)
        return {"text_embeds": pooled, "time_ids": to_device(sizes, pooled.device)}


class StableDiffusion:
    """The components of a checkpoint. The diffusers pipeline only loads them, and `diffusion.sample` runs the loop.

    `options` are passed to the pipeline's `from_pretrained`. `DiffusionGenerator` describes the other arguments.
    """

    def __init__(
        self,
        name: str,
        loader: Loader,
        compile: bool | str = False,
        safety_checker: bool = True,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        options = options or {}
        self.architecture = Architecture.read_configs(name, loader, preloaded=options)
        pipeline_class, class_options = _select_pipeline(self.architecture, safety_checker)
        pipeline = loader.load_diffusers_model(pipeline_class, name, **class_options, **options)
        self.unet, self.vae, self.text = pipeline.unet, pipeline.vae, TextEncoder(pipeline)
        self.pipeline, self.device, self.dtype, self._loader = pipeline, loader.device, loader.dtype, loader
        for component in pipeline.components.values():
            if isinstance(component, torch.nn.Module):
                loader.register_model(component)
        self.scheduler_config = {**pipeline.scheduler.config, "_class_name": type(pipeline.scheduler).__name__}
        self.vae_scale_factor: int = pipeline.vae_scale_factor  # Pixels per latent position, along each axis.
        self._native_resolution = self.unet.config.sample_size * self.vae_scale_factor
        self._stride = self.vae_scale_factor * 2**self.unet.num_upsamplers
        mode = compile if isinstance(compile, str) else None
        self.run_pass: Callable[..., Any] = CompiledPasses(mode) if compile else run_pass
        self.preview_vae: Any = None
        self.replace_unet(self.unet)
        self.vae.to(memory_format=torch.channels_last)
        if supports_triton(self.device):
            fuse_layers(self.vae)
        if self.text.is_xl and self.dtype == torch.float16 and self.vae.config.force_upcast:
            self.vae.float()  # This VAE overflows in float16.
        self._vae_batcher = MicroBatcher.for_pixels(self.device, _VAE_VALUES_PER_PIXEL * self.vae.dtype.itemsize)

    @staticmethod
    def download_preview_vae(name: str, decoder: str | Path | None, loader: Loader) -> None:
        """Download the files that `load_preview_vae` needs for the model `name` into the Hugging Face cache."""
        if decoder := decoder or Architecture.read_configs(name, loader, preloaded=["unet"]).tiny_autoencoder:
            loader.download(diffusers.AutoencoderTiny, str(decoder))

    def load_preview_vae(self, decoder: str | Path | None, loader: Loader) -> None:
        """Load the tiny autoencoder `decoder` for previews. The default is TAESD, if it is compatible."""
        if decoder := decoder or self.architecture.tiny_autoencoder:
            model = loader.load_diffusers_model(diffusers.AutoencoderTiny, str(decoder))
            self.preview_vae = loader.register_model(model).to(memory_format=torch.channels_last)

    def prepare_model(self, model: Any) -> Any:
        """Patch a UNet or ControlNet for sampling, move it to the device, and return it."""
        install_region_attention(model)
        if self.run_pass is run_pass and supports_triton(self.device):  # `torch.compile` does its own fusion.
            fuse_layers(model)
        return self._loader.register_model(model).to(memory_format=torch.channels_last)

    def replace_unet(self, unet: Any) -> None:
        self._loader.unregister_model(self.unet)
        self.unet = self.pipeline.unet = self.prepare_model(unet)
        expose_deep_features(unet)

    def copy_to_device(self, tensor: Tensor) -> Tensor:
        return to_device(tensor, self.device)

    def get_working_size(self, size: Size = (1, 1), resolution: int | None = None) -> Size:
        """Return the size to generate at: about `resolution` squared in area, and near the aspect ratio of `size`."""
        strides = (resolution or self._native_resolution) / self._stride
        stretch = min(max(math.sqrt(size[0] / size[1]), 0.5), 2)
        return self._stride * max(1, round(strides * stretch)), self._stride * max(1, round(strides / stretch))

    def get_latent_shape(self, size: Size) -> tuple[int, int, int]:
        return self.vae.config.latent_channels, size[1] // self.vae_scale_factor, size[0] // self.vae_scale_factor

    def create_noise(self, seeds: Sequence[int], size: Size) -> Tensor:
        return self.copy_to_device(sample_noise(create_generators(seeds), self.get_latent_shape(size)))

    @property
    def embeds_guidance(self) -> bool:
        """Whether the UNet takes the guidance scale as an input, as a fully distilled LCM does."""
        return bool(self.unet.config.time_cond_proj_dim)

    def embed_guidance(self, scale: float, image_count: int) -> dict[str, Tensor]:
        """Return the UNet argument for the guidance `scale`, or no argument unless `embeds_guidance`."""
        if not self.embeds_guidance:
            return {}
        weights, width = torch.full((image_count,), scale - 1.0), self.unet.config.time_cond_proj_dim
        embedding = self.pipeline.get_guidance_scale_embedding(weights, width)
        return {"timestep_cond": self.copy_to_device(embedding.to(self.dtype))}

    @device_work()
    def encode(self, images: Sequence[Image.Image], vae: Any = None) -> Tensor:
        """Return the scaled mean latents of `images`, which all have one size."""
        vae = vae or self.vae

        def encode_chunk(chunk: Tensor) -> Tensor:
            pixels = self.copy_to_device(chunk).permute(0, 3, 1, 2) / 127.5 - 1
            (encoded,) = vae.encode(pixels.to(vae.dtype), return_dict=False)
            return encoded if isinstance(encoded, Tensor) else encoded.mean  # A tiny autoencoder has no variance.

        latents = self._vae_batcher.map(encode_chunk, torch.from_numpy(np.array(images)), math.prod(images[0].size))
        return torch.cat(latents).float() * vae.config.scaling_factor

    @device_work()
    def decode(self, latents: Tensor, vae: Any = None) -> Tensor:
        """Return pixels of shape (batch, 3, height, width), nominally in [0, 1]."""
        vae, area = vae or self.vae, latents[0, 0].numel() * self.vae_scale_factor**2
        unscaled = (latents / vae.config.scaling_factor).to(vae.dtype, memory_format=torch.channels_last)
        chunks = self._vae_batcher.map(lambda chunk: vae.decode(chunk).sample, unscaled, area)
        return torch.cat(chunks).float() / 2 + 0.5

    def decode_preview(self, latents: Tensor) -> Tensor:
        """Decode `latents` to uint8 pixels, with the tiny autoencoder if one is loaded."""
        return to_uint8(self.decode(latents, self.preview_vae))

    def decode_samples(self, latents: Tensor) -> list[Sample]:
        """Decode `latents` to samples. Images that are not finite, or that the safety checker flags, are rejected."""
        pixels = self.decode(latents)
        arrays, are_finite = to_host(
            to_uint8(pixels).permute(0, 2, 3, 1).contiguous(), pixels.isfinite().flatten(1).all(1)
        )
        images, are_flagged = list(map(Image.fromarray, arrays.numpy())), [False] * len(pixels)
        if checker := getattr(self.pipeline, "safety_checker", None):
            are_flagged = _run_safety_checker(checker, self.pipeline.feature_extractor, images)
        return [
            Sample(image, rejected=NOT_FINITE if not is_finite else _FLAGGED if is_flagged else None)
            for image, is_finite, is_flagged in zip(images, are_finite.tolist(), are_flagged, strict=True)
        ]


def download_pipeline(
    architecture: Architecture, loader: Loader, safety_checker: bool, options: Mapping[str, Any]
) -> None:
    """Download the files that `StableDiffusion` loads with these arguments into the Hugging Face cache."""
    pipeline_class, class_options = _select_pipeline(architecture, safety_checker)
    loader.download(pipeline_class, architecture.name, **class_options, **options)


def _select_pipeline(architecture: Architecture, safety_checker: bool) -> tuple[Any, dict[str, Any]]:
    """Return the text-to-image pipeline class and its options, whichever pipeline the checkpoint was saved from."""
    if architecture.is_xl:
        return diffusers.StableDiffusionXLPipeline, {"add_watermarker": False}
    unchecked = {"safety_checker": None, "requires_safety_checker": False}
    return diffusers.StableDiffusionPipeline, {} if safety_checker else unchecked


def validate_safety_checker(name: str, loader: Loader) -> None:
    """Run the safety checker of the model `name` on a few training images, and warn if it flags any.

    Raises:
        ModelError: If it flags more than half, as it is known to do with harmless images of some domains.
    """
    records = [record for source in loader.workspace.sources for record in source.records]
    if not (records := records[:: max(1, len(records) // _SAFETY_TRIAL_IMAGE_COUNT)][:_SAFETY_TRIAL_IMAGE_COUNT]):
        return
    checker = loader.load_diffusers_model(StableDiffusionSafetyChecker, name, subfolder="safety_checker").to(
        loader.device
    )
    extractor = loader.load(CLIPImageProcessor, name, subfolder="feature_extractor")
    flagged = [record.file for record in records if _run_safety_checker(checker, extractor, [record.load()])[0]]
    if not flagged:
        return
    summary = f"The safety checker of {name} flags {len(flagged)} of {len(records)} real images, such as {flagged[0]}"
    hint = "If such images are harmless, pass `safety_checker=False` to the generator"
    if len(flagged) > len(records) / 2:
        raise ModelError(f"{summary}, so it would reject most generated images. {hint}.")
    warnings.warn(f"{summary}. Flagged images are generated again, which takes time. {hint}.", stacklevel=1)


@device_work()
def _run_safety_checker(checker: Any, extractor: Any, images: Sequence[Image.Image]) -> list[bool]:
    """Return whether each image is flagged."""
    with host_work():
        pixels = extractor(list(images), return_tensors="pt").pixel_values
    placeholders = torch.zeros(len(images), 1)  # The checker overwrites flagged `images` with zeros.
    return checker(clip_input=pixels.to(checker.device, checker.dtype), images=placeholders)[1]
