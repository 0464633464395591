import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from lightning_synth import LoRA, Workspace, miniature
from lightning_synth.diffusion import StableDiffusion
from lightning_synth.diffusion.adapters import ADAPTER_FILE
from lightning_synth.diffusion.lora import Objective, create_cropped_examples
from lightning_synth.generation import Loader


@pytest.mark.parametrize(
    ("lora", "images", "classes", "expected_image_count"),
    [
        (LoRA(), 500, 100, 200_000),  # The paper's Aircraft experiment, with five shots.
        (LoRA(images_per_step=80), 500, 100, 200_000),
        (LoRA(), 1000, 200, 400_000),
        (LoRA(), 30, 6, 12_000),
        (LoRA(), 5000, 2, 24_000),
        (LoRA(max_steps=10), 500, 100, 80),
    ],
)
def test_step_count_scales_with_class_count(lora, images, classes, expected_image_count):
    assert lora.count_steps(images, classes) * lora.images_per_step == expected_image_count


class TestTrainingSample:
    @pytest.fixture
    def diffusion(self):
        return StableDiffusion(str(miniature.MODEL), Loader(Workspace([]), "cpu"))

    def sample_latents(self, diffusion, size, indices):
        """Return the clean latent of each sample of a gray gradient image, and the crops that the VAE encoded."""
        ramp, encoded, clean = Image.linear_gradient("L").convert("RGB").resize(size), [], []
        objective = Objective(diffusion, create_cropped_examples(diffusion, [(lambda: ramp, "ramp")], (8, 8)), seed=0)
        add_noise = objective.scheduler.add_noise
        objective.scheduler.add_noise = lambda latents, *rest: clean.append(latents) or add_noise(latents, *rest)
        with diffusion.vae.encoder.register_forward_pre_hook(lambda _, inputs: encoded.extend(inputs[0])):
            objective(indices)
        return clean[0], encoded

    def test_crops_are_random_and_encoded_once(self, diffusion):
        _, encoded = self.sample_latents(diffusion, (16, 64), range(150))
        gray_levels = np.array([127.5 * (1 + crop.mean().item()) for crop in encoded])
        np.testing.assert_allclose(np.sort(gray_levels), np.linspace(32, 224, 16), atol=2)

    def test_latent_is_sampled_from_posterior_independently_of_batch(self, diffusion):
        latents, (square,) = self.sample_latents(diffusion, (8, 8), range(150))
        posterior = diffusion.vae.encode(square[None]).latent_dist
        standardized = (latents / diffusion.vae.config.scaling_factor - posterior.mean) / posterior.std
        assert (standardized.mean().item(), standardized.std().item()) == pytest.approx((0, 1), abs=0.1)
        torch.testing.assert_close(self.sample_latents(diffusion, (8, 8), [7])[0][0], latents[7])


@pytest.mark.skipif(sys.platform != "linux", reason="the ranks are forked")
@pytest.mark.slow
def test_adapter_is_independent_of_ranks_and_rank_failure_stops_training():
    subprocess.run([sys.executable, Path(__file__).with_name("lora_ranks.py")], check=True, timeout=300)
    for images in (2, 5):
        shared, alone = (load_file(Path(f"{prefix}-{images}", ADAPTER_FILE)) for prefix in ("shared", "alone"))
        assert max(weight.abs().max() for name, weight in alone.items() if "lora_B" in name) > 0.01
        torch.testing.assert_close(shared, alone, atol=1e-3, rtol=0)
    assert not Path("failed", ADAPTER_FILE).exists()
