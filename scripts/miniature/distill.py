"""Distills the miniature's few-step LoRA with the LCM-LoRA method (Luo et al., 2023)."""

from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from corpus import Corpus, to_batch
from diffusers import ControlNetModel, LCMScheduler, StableDiffusionPipeline
from generative import describe_portrait, describe_scene
from jsonargparse import auto_cli
from optimization import optimize
from peft import LoraConfig, get_peft_model_state_dict
from torch import Tensor

STEPS = 560
SCENES_PER_STEP, PORTRAITS_PER_STEP = 8, 16
SCENE_GUIDANCE, PORTRAIT_GUIDANCE = 3.0, 2.0  # The presets' scales, which the LoRA learns to apply in one pass.
SOLVER_STEPS = 8
RANK = 16
LAYERS = ["to_q", "to_k", "to_v", "to_out.0", "proj_in", "proj_out", "net.0.proj", "net.2", "conv1", "conv2"]


class ConsistencyLoss:
    """The loss that makes the student predict the same clean latents all along the teacher's guided trajectory."""

    def __init__(self, pipeline: Any, controlnet: Any) -> None:
        self.pipeline, self.controlnet, self.student = pipeline, controlnet, pipeline.unet
        self.teacher = deepcopy(pipeline.unet).to(memory_format=torch.channels_last)
        scheduler = LCMScheduler.from_config(pipeline.scheduler.config)
        scheduler.set_timesteps(SOLVER_STEPS)
        self.timesteps = torch.cat([scheduler.timesteps, torch.tensor([0])])
        alphas = scheduler.alphas_cumprod[self.timesteps].view(-1, 1, 1, 1)
        self.signal_scale, self.noise_scale = alphas.sqrt(), (1 - alphas).sqrt()

    def __call__(self, images: list[np.ndarray], prompts: Sequence[str], guidance: float, controlled: bool) -> Tensor:
        pipeline, indices = self.pipeline, torch.arange(len(images)) % SOLVER_STEPS
        with torch.no_grad():
            clean = pipeline.vae.encode(to_batch(images) * 2 - 1).latent_dist.mean * pipeline.vae.config.scaling_factor
            text, no_text = pipeline.encode_prompt(list(prompts), "cpu", 1, do_classifier_free_guidance=True)
            edges = [cv2.Canny(image, 100, 200)[..., None].repeat(3, -1) for image in images] if controlled else None
            noisy = self.signal_scale[indices] * clean + self.noise_scale[indices] * torch.randn_like(clean)
            control = self._compute_residuals(noisy, indices, text, edges)  # This ControlNet ignores the text.
            unconditional, conditional = (
                self._predict_clean(self.teacher, noisy, indices, embedding, control) for embedding in (no_text, text)
            )
            guided = unconditional + guidance * (conditional - unconditional)
            noise = (noisy - self.signal_scale[indices] * guided) / self.noise_scale[indices]
            # One DDIM step.
            next_latents = self.signal_scale[indices + 1] * guided + self.noise_scale[indices + 1] * noise
            next_control = self._compute_residuals(next_latents, indices + 1, text, edges)
            target = self._predict_clean(self.student, next_latents, indices + 1, text, next_control)
            target[indices == SOLVER_STEPS - 1] = guided[indices == SOLVER_STEPS - 1]
        error = self._predict_clean(self.student, noisy, indices, text, control) - target
        return (error.square().mean((1, 2, 3)) + 1e-4).sqrt().mean()

    def _compute_residuals(
        self, latents: Tensor, index: Tensor, text: Tensor, edges: list[np.ndarray] | None
    ) -> dict[str, Any]:
        if edges is None:
            return {}
        down, mid = self.controlnet(latents, self.timesteps[index], text, to_batch(edges), return_dict=False)
        return {"down_block_additional_residuals": down, "mid_block_additional_residual": mid}

    def _predict_clean(
        self, unet: Any, latents: Tensor, index: Tensor, text: Tensor, control: dict[str, Any]
    ) -> Tensor:
        velocity = unet(latents, self.timesteps[index], text, **control).sample
        return self.signal_scale[index] * latents - self.noise_scale[index] * velocity


def distill_lora(
    fashion_mnist: Path = Path("/usr/share/datasets/fashion-mnist"),
    assets: Path = Path("lightning_synth/miniature/assets"),
    checkpoint_directory: Path = Path("miniature_checkpoints"),
    seed: int = 7,
) -> None:
    """Write `lcm-lora` beside the miniature's trained models, in about twelve minutes on one core.

    Args:
        fashion_mnist: The directory of Fashion-MNIST's four `.gz` files (Debian: `dataset-fashion-mnist`).
        assets: The directory of the miniature's weights.
        checkpoint_directory: The directory for training checkpoints.
        seed: Seeds the weights and the images.
    """
    checkpoint_directory.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(seed)
    corpus = Corpus(fashion_mnist, seed)
    pipeline = StableDiffusionPipeline.from_pretrained(assets / "stable-diffusion", dtype=torch.float32)
    consistency = ConsistencyLoss(pipeline, ControlNetModel.from_pretrained(assets / "controlnet", dtype=torch.float32))
    pipeline.unet.add_adapter(LoraConfig(r=RANK, lora_alpha=RANK, target_modules=LAYERS))

    def compute_loss(step: int) -> Tensor:
        scenes, portraits = corpus.sample_scenes(SCENES_PER_STEP), corpus.sample_portraits(PORTRAITS_PER_STEP)
        scene_prompts = [describe_scene(scene, corpus.rng) for scene in scenes]
        portrait_prompts = [describe_portrait(portrait, corpus.rng) for portrait in portraits]
        scene_loss = consistency([scene.image for scene in scenes], scene_prompts, SCENE_GUIDANCE, step % 8 > 0)
        portrait_images = [image for image, *_ in portraits]
        return scene_loss + consistency(portrait_images, portrait_prompts, PORTRAIT_GUIDANCE, False)

    optimize(pipeline.unet, compute_loss, STEPS, 2e-3, checkpoint_directory / "lcm-lora.pt", bfloat16=False)
    weights = {name: weight.half().contiguous() for name, weight in get_peft_model_state_dict(pipeline.unet).items()}
    pipeline.save_lora_weights(assets / "lcm-lora", unet_lora_layers=weights)


if __name__ == "__main__":
    auto_cli(distill_lora)
