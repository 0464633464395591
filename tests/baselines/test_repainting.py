from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from random_models import save_stable_diffusion
from upstream_pipelines import configure_ddim

from lightning_synth import BackgroundInpainting, Request, SDEdit, SynthError, SyntheticCocoDataModule, Workspace
from lightning_synth.data import Record, read_dataset
from lightning_synth.data.masks import decode_mask
from lightning_synth.generation import BatchRunner, Source
from lightning_synth.miniature import MODEL

SETTINGS = {"num_inference_steps": 5, "guidance_scale": 4.0}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_stable_diffusion(tmp_path_factory.mktemp("sd"))[0]


@pytest.fixture
def record(scenes):
    file = read_dataset(scenes).splits["train"][0].file
    return Record(file, 0, (64, 64), np.float32([[8, 12, 40, 44]]), np.array([0]), np.array([False]))


def run_generator(generator, record):
    generator.load(Workspace(["bag"]))
    return np.asarray(BatchRunner(generator).generate([Request(Source("", [record]), 3)])[0].image, float)


@torch.no_grad()
def run_reference(pipeline_class, model, record, **options):
    """Pass the source's mean latent, as the generators do. The pipelines would sample one at random."""
    pipeline = configure_ddim(pipeline_class.from_pretrained(model))
    latent = pipeline.vae.encode(pipeline.image_processor.preprocess(record.load())).latent_dist.mean
    latent *= pipeline.vae.config.scaling_factor
    if "mask_image" in options:
        options["masked_image_latents"] = latent
    generator = torch.Generator().manual_seed(3)
    return 255 * pipeline("a", image=latent, generator=generator, output_type="np", **SETTINGS, **options).images[0]


def test_sdedit_matches_image_to_image_pipeline(model, record):
    expected = run_reference(diffusers.StableDiffusionImg2ImgPipeline, model, record, strength=0.6)
    actual = run_generator(SDEdit(model, scene_prompt="a", strength=0.6, device="cpu", **SETTINGS), record)
    assert np.abs(actual - expected).max() <= 0.6


def test_inpainting_matches_inpaint_pipeline_outside_objects(model, record):
    outside = np.ones((64, 64), bool)
    outside[12:44, 8:40] = False
    mask = Image.fromarray(outside).convert("L")
    expected = run_reference(diffusers.StableDiffusionInpaintPipeline, model, record, mask_image=mask)
    actual = run_generator(BackgroundInpainting(model, scene_prompt="a", device="cpu", **SETTINGS), record)
    assert np.abs(actual - expected)[outside].max() <= 0.6


def test_inpainting_preserves_object_pixels_and_changes_background(scenes):
    data = SyntheticCocoDataModule(scenes, BackgroundInpainting(MODEL, **SETTINGS))
    for record, (variant,) in data.pairs(4):
        objects = np.any([decode_mask(record, index) for index in range(len(record.boxes))], 0)
        change = np.abs(np.subtract(variant, record.load(), dtype=float))
        assert change[objects].max() == 0
        assert change[~objects].mean() > 5


def test_sdedit_changes_more_at_higher_strength(scenes):
    changes = []
    for strength in (0.2, 1):
        pairs = SyntheticCocoDataModule(scenes, SDEdit(MODEL, strength=strength, **SETTINGS)).pairs(4)
        changes.append(
            np.mean([np.abs(np.subtract(pair.variants[0], pair.record.load(), dtype=float)) for pair in pairs])
        )
    assert changes[0] < 0.5 * changes[1]
    with pytest.raises(SynthError, match="strength"):
        SDEdit(strength=0)


def test_inpainting_background_is_as_sharp_as_objects_in_large_image():
    noise = Image.fromarray(np.random.default_rng(0).integers(96, 160, size=(320, 320, 3), dtype=np.uint8))
    box = np.float32([[0, 0, 80, 80]])
    record = Record(Path("large"), 0, noise.size, box, np.array([0]), np.array([False]), pixels=noise.copy)
    actual = run_generator(BackgroundInpainting(MODEL, num_inference_steps=2), record)
    object_gradient, background_gradient = (
        np.abs(np.diff(region, axis=0)).mean() for region in (actual[:80, :80], actual[100:, 100:])
    )
    assert background_gradient > 0.7 * object_gradient
