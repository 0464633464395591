"""Trains the VAE, then the UNet, ControlNet and text encoder together."""

from pathlib import Path

import architecture
import cv2
import numpy as np
import torch
from corpus import Corpus, Portrait, to_batch
from diffusers import AutoencoderKL, StableDiffusionPipeline
from diffusers.models.attention_processor import AttnProcessor
from optimization import optimize
from torch import Tensor, nn
from torch.nn.functional import l1_loss, mse_loss
from transformers import CLIPTokenizer

from lightning_synth.generation.annotations import describe_object_counts
from lightning_synth.miniature.scenes import CLASS_NAMES, Scene

VAE_STEPS = 3000
DIFFUSION_STEPS = 6000
IMAGE_COUNT = 40_000
BATCH_SIZE = 24


def train_vae(corpus: Corpus, checkpoint_directory: Path) -> AutoencoderKL:
    vae = architecture.build_vae()

    def compute_loss(step: int) -> Tensor:
        arrays = (
            [scene.image for scene in corpus.sample_scenes(6)]
            if step % 3
            else [portrait[0] for portrait in corpus.sample_portraits(24)]
        )
        images = to_batch(arrays) * 2 - 1
        posterior = vae.encode(images).latent_dist
        decoded = vae.decode(posterior.sample()).sample.float()
        return l1_loss(decoded, images) + 4 * mse_loss(decoded, images) + 1e-6 * posterior.kl().mean()

    optimize(vae, compute_loss, VAE_STEPS, 3e-3, checkpoint_directory / "vae.pt")
    latent_std = _encode_images(vae, [scene.image for scene in corpus.sample_scenes(512)]).std()
    vae.register_to_config(scaling_factor=round(1 / latent_std.item(), 4))
    return vae


def train_diffusion(vae: AutoencoderKL, corpus: Corpus, checkpoint_directory: Path, output_directory: Path) -> None:
    scenes, portraits = corpus.sample_scenes(IMAGE_COUNT), corpus.sample_portraits(IMAGE_COUNT)
    scene_prompts = [describe_scene(scene, corpus.rng) for scene in scenes]
    portrait_prompts = [describe_portrait(portrait, corpus.rng) for portrait in portraits]
    if not (checkpoint_directory / "tokenizer").exists():  # BPE breaks ties at random, so a resumed run must reuse it.
        architecture.build_tokenizer(scene_prompts + portrait_prompts).save_pretrained(
            checkpoint_directory / "tokenizer"
        )
    tokenizer = CLIPTokenizer.from_pretrained(checkpoint_directory / "tokenizer")
    scene_tokens, portrait_tokens = (
        torch.tensor(tokenizer(prompts, padding="max_length", truncation=True).input_ids)
        for prompts in (scene_prompts, portrait_prompts)
    )
    scene_latents = _encode_images(vae, [scene.image for scene in scenes]) * vae.config.scaling_factor
    portrait_latents = _encode_images(vae, [portrait[0] for portrait in portraits]) * vae.config.scaling_factor
    edges = torch.from_numpy(np.stack([cv2.Canny(scene.image, 100, 200) for scene in scenes]))

    unet, controlnet = architecture.build_unet(), architecture.build_controlnet()
    text_encoder, scheduler = architecture.build_text_encoder(tokenizer), architecture.build_scheduler()
    unet.set_attn_processor(AttnProcessor())  # On a CPU, its backward pass is faster than the fused kernel's.

    def compute_denoising_loss(latents: Tensor, tokens: Tensor, control: Tensor | None) -> Tensor:
        noise = torch.randn_like(latents)
        timesteps = ((torch.arange(BATCH_SIZE) + torch.rand(BATCH_SIZE)) * 999 / BATCH_SIZE).long()
        noisy, text = scheduler.add_noise(latents, noise, timesteps), text_encoder(tokens)[0]
        down, mid = (None, None) if control is None else controlnet(noisy, timesteps, text, control, return_dict=False)
        predicted = unet(
            noisy, timesteps, text, down_block_additional_residuals=down, mid_block_additional_residual=mid
        )
        return mse_loss(predicted.sample.float(), scheduler.get_velocity(latents, noise, timesteps))

    def compute_loss(step: int) -> Tensor:
        indices = torch.randint(IMAGE_COUNT, (BATCH_SIZE,))
        control = edges[indices, :, :, None].repeat(1, 1, 1, 3).permute(0, 3, 1, 2) / 255 if step % 8 else None
        scene_loss = compute_denoising_loss(scene_latents[indices], scene_tokens[indices], control)
        return scene_loss + 0.5 * compute_denoising_loss(portrait_latents[indices], portrait_tokens[indices], None)

    optimize(
        nn.ModuleList([unet, controlnet, text_encoder]),
        compute_loss,
        DIFFUSION_STEPS,
        2e-3,
        checkpoint_directory / "diffusion.pt",
    )
    controlnet.half().save_pretrained(output_directory / "controlnet")
    pipeline = StableDiffusionPipeline(
        vae.half(), text_encoder.half(), tokenizer, unet.half(), scheduler, None, None, requires_safety_checker=False
    )
    pipeline.save_pretrained(output_directory / "stable-diffusion")


@torch.no_grad()
def _encode_images(vae: AutoencoderKL, images: list[np.ndarray]) -> Tensor:
    with torch.autocast("cpu", torch.bfloat16):
        batches = (to_batch(images[start : start + 32]) * 2 - 1 for start in range(0, len(images), 32))
        return torch.cat([vae.encode(batch).latent_dist.mean.float() for batch in batches])


def describe_scene(scene: Scene, rng: np.random.Generator) -> str:
    names = [CLASS_NAMES[label] for label in scene.labels]
    count = f"An image with {describe_object_counts(names)}"
    bare_name = names[0] if len(set(names)) == 1 else count
    return str(
        rng.choice(["", bare_name, count, f"{count} in the {scene.background} background"], p=[0.1, 0.45, 0.25, 0.2])
    )


def describe_portrait(portrait: Portrait, rng: np.random.Generator) -> str:
    _, label, background, pose = portrait
    name = CLASS_NAMES[label]
    base_prompt = f"A photo of a {name}"
    in_context = f"{base_prompt} in the {background} background with the {pose} pose."
    if pose == "upright":  # Region attention prompts with the bare class name, and items in scenes are upright.
        return str(rng.choice(["", name, f"{base_prompt}.", in_context], p=[0.1, 0.55, 0.1, 0.25]))
    return str(rng.choice(["", f"{base_prompt}.", in_context], p=[0.1, 0.25, 0.65]))
