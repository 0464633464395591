"""Every scheduler, and `speed="turbo"`, compared with diffusers' pipelines."""

import json
import shutil
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from jsonargparse import ArgumentParser
from PIL import Image
from random_models import save_lora, save_stable_diffusion
from upstream_pipelines import build_upstream_arguments, configure_lcm, load_upstream_pipeline

from lightning_synth import ControlNet, PlainControlNet, ReCon, Request, SDEdit, SynthError, Workspace, miniature
from lightning_synth.data import Record
from lightning_synth.diffusion import Scheduler, StableDiffusion, look_ahead
from lightning_synth.diffusion.sampling import add_noise
from lightning_synth.generation import BatchRunner, Source

IMAGE = Image.fromarray(np.random.default_rng(0).integers(256, size=(4, 4, 3), dtype=np.uint8)).resize((32, 32))
RECORD = Record(
    Path("a"), 0, (32, 32), np.float32([[4, 4, 20, 20]]), np.array([0]), np.array([False]), pixels=IMAGE.copy
)
SEEDS = (3, 4)
MINIATURE = ControlNet(miniature.MODEL, miniature.CONTROLNET)
SMALL = {"resolution": 32, "scene_prompt": "bag", "device": "cpu"}


@pytest.fixture
def generate_pixels(monkeypatch):
    """A function that returns a generator's pixels for one batch, before they are rounded to uint8."""
    decoded, decode = [], StableDiffusion.decode
    monkeypatch.setattr(StableDiffusion, "decode", lambda *args: decoded.append(decode(*args)) or decoded[-1])

    def generate_batch(generator):
        generator.load(Workspace(["bag"]))
        BatchRunner(generator).generate([Request(Source("", [RECORD]), seed) for seed in SEEDS])
        return decoded[-1].clamp(0, 1)

    return generate_batch


def assert_matches_reference(pixels, pipeline, **arguments):
    """Compare `pixels` with the images that `pipeline` generates one at a time."""
    for actual, seed in zip(pixels, SEEDS, strict=True):
        expected = pipeline("bag", generator=torch.Generator().manual_seed(seed), output_type="pt", **arguments).images[
            0
        ]
        assert expected.std() > 0.02
        torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


def build_control_arguments(backbone):
    return build_upstream_arguments(backbone, IMAGE, [], [])


def copy_with_scheduler(model, directory, name, **settings):
    """Copy `model` to `directory`, and replace its bundled scheduler with the class `name`."""
    shutil.copytree(model, directory)
    cls = getattr(diffusers, name)
    cls.from_config(cls.load_config(model / "scheduler"), **settings).save_pretrained(directory / "scheduler")
    index = json.loads((directory / "model_index.json").read_text())
    (directory / "model_index.json").write_text(json.dumps(index | {"scheduler": ["diffusers", name]}))
    return directory


@pytest.fixture(scope="module")
def get_reference():
    pipeline = load_upstream_pipeline(MINIATURE)
    config = pipeline.scheduler.config

    def replace_scheduler(name, **settings):
        pipeline.scheduler = getattr(diffusers, name).from_config(config, **settings)
        return pipeline

    return replace_scheduler


@pytest.mark.parametrize(
    ("name", "settings", "is_used"),
    [
        ("LCMScheduler", {}, True),
        ("TCDScheduler", {}, True),
        ("EulerAncestralDiscreteScheduler", {"timestep_spacing": "trailing"}, True),
        ("EulerDiscreteScheduler", {"rescale_betas_zero_snr": True}, True),
        ("EulerDiscreteScheduler", {}, False),
    ],
)
def test_bundled_scheduler_is_used_only_if_checkpoint_requires_it(
    tmp_path, generate_pixels, get_reference, name, settings, is_used
):
    backbone = ControlNet(
        copy_with_scheduler(miniature.MODEL, tmp_path / "model", name, **settings), miniature.CONTROLNET
    )
    pixels = generate_pixels(PlainControlNet(backbone, num_inference_steps=3, **SMALL))
    pipeline = get_reference(name, **settings) if is_used else get_reference("DDIMScheduler")
    assert_matches_reference(
        pixels, pipeline, num_inference_steps=3, guidance_scale=4, **build_control_arguments(backbone)
    )


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("DPMSolverMultistepScheduler", {"algorithm_type": "sde-dpmsolver++", "use_karras_sigmas": True}),
        ("HeunDiscreteScheduler", {}),
        ("PNDMScheduler", {"skip_prk_steps": True}),
        pytest.param("UniPCMultistepScheduler", {}, marks=pytest.mark.slow),
        pytest.param("DDPMScheduler", {}, marks=pytest.mark.slow),
        pytest.param("KDPM2AncestralDiscreteScheduler", {}, marks=pytest.mark.slow),
    ],
)
def test_selected_scheduler_matches_upstream_pipeline(generate_pixels, get_reference, name, settings):
    choice = {"class_path": name, "init_args": settings}
    pixels = generate_pixels(PlainControlNet(MINIATURE, scheduler=choice, num_inference_steps=3, **SMALL))
    assert_matches_reference(
        pixels,
        get_reference(name, **settings),
        num_inference_steps=3,
        guidance_scale=4,
        **build_control_arguments(MINIATURE),
    )


@pytest.mark.parametrize("name", ["EulerAncestralDiscreteScheduler", "HeunDiscreteScheduler", "LCMScheduler"])
@torch.no_grad()
def test_sdedit_partial_schedule_matches_upstream_pipeline(generate_pixels, get_reference, name):
    pipeline = diffusers.StableDiffusionImg2ImgPipeline.from_pipe(get_reference(name))
    latent = pipeline.vae.encode(pipeline.image_processor.preprocess(IMAGE)).latent_dist.mean
    settings = {"num_inference_steps": 4, "guidance_scale": 1, "strength": 0.5}
    pixels = generate_pixels(SDEdit(miniature.MODEL, scheduler=name, **settings, **SMALL))
    assert_matches_reference(pixels, pipeline, image=latent * pipeline.vae.config.scaling_factor, **settings)


@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction"])
@pytest.mark.parametrize("name", ["DDIMScheduler", "EulerDiscreteScheduler", "DPMSolverMultistepScheduler"])
def test_look_ahead_with_exact_model_recovers_clean_latents(name, prediction):
    upstream = getattr(diffusers, name)(prediction_type=prediction, timestep_spacing="trailing")  # Integer timesteps.
    upstream.set_timesteps(5)
    torch.manual_seed(0)
    scheduler, (clean, noise) = Scheduler(upstream, 5, [0], [3]), torch.randn(2, 1, 3)

    def predict_exactly(inputs, index):
        alpha = upstream.alphas_cumprod[int(upstream.timesteps[index])]
        implied_noise = (inputs - alpha.sqrt() * clean) / (1 - alpha).sqrt()
        torch.testing.assert_close(implied_noise, noise, atol=1e-3, rtol=0)
        return noise if prediction == "epsilon" else alpha.sqrt() * noise - (1 - alpha).sqrt() * clean

    for stride in (1, 2, 3):
        actual = look_ahead(predict_exactly, scheduler, add_noise(scheduler, clean, noise, 1), 1, 3, stride)
        torch.testing.assert_close(actual, clean, atol=1e-3, rtol=0)


@pytest.mark.slow
def test_distilled_lcm_embeds_guidance_scale_and_needs_no_lora(tmp_path, generate_pixels):
    model, controlnet = save_stable_diffusion(tmp_path)
    config = diffusers.UNet2DConditionModel.load_config(model / "unet")
    diffusers.UNet2DConditionModel.from_config(config, time_cond_proj_dim=8).save_pretrained(model / "unet")
    backbone = ControlNet(copy_with_scheduler(model, tmp_path / "lcm", "LCMScheduler"), controlnet)
    pipeline = load_upstream_pipeline(backbone)
    pipeline.scheduler = diffusers.LCMScheduler.from_pretrained(tmp_path / "lcm" / "scheduler")
    settings = {"num_inference_steps": 2, "guidance_scale": 8}
    pixels = generate_pixels(PlainControlNet(backbone, speed="turbo", **settings, **SMALL))
    assert_matches_reference(pixels, pipeline, **settings, **build_control_arguments(backbone))


@pytest.mark.parametrize("version", [None, *(pytest.param(name, marks=pytest.mark.slow) for name in (1, "xl"))])
def test_turbo_with_adapter_matches_upstream_lcm_pipeline(tmp_path, generate_pixels, version):
    model, controlnet = save_stable_diffusion(tmp_path, version) if version else (miniature.MODEL, miniature.CONTROLNET)
    backbone, loras = ControlNet(model, controlnet), [save_lora(tmp_path / str(n), model, seed=n) for n in range(2)]
    pixels = generate_pixels(PlainControlNet(backbone, speed="turbo", turbo_lora=loras[0], adapter=loras[1], **SMALL))
    pipeline = configure_lcm(load_upstream_pipeline(backbone), *loras)
    assert_matches_reference(
        pixels, pipeline, num_inference_steps=4, guidance_scale=1, **build_control_arguments(backbone)
    )


def test_equivalent_scheduler_arguments_have_same_recipe():
    parser = ArgumentParser()
    parser.add_class_arguments(SDEdit, "generator")

    def parse_yaml(text):
        return parser.instantiate(parser.parse_string(f"generator:\n  scheduler: {text}")).generator

    generators = [
        SDEdit(scheduler=value) for value in ("LCMScheduler", diffusers.LCMScheduler, diffusers.LCMScheduler())
    ]
    generators += [parse_yaml("LCMScheduler"), parse_yaml("{class_path: diffusers.LCMScheduler}")]
    assert [generator.recipe()["scheduler"] for generator in generators] == ["LCMScheduler"] * 5
    configured = parse_yaml("{class_path: diffusers.LCMScheduler, init_args: {timestep_scaling: 5}}")
    assert configured.recipe() == SDEdit(scheduler=diffusers.LCMScheduler(timestep_scaling=5)).recipe()
    assert not {"scheduler", "turbo_lora", "safety_checker"} & set(SDEdit().recipe())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"scheduler": "Euler"}, "diffusers has no scheduler Euler"),
        ({"scheduler": 3}, "Name one of diffusers' schedulers"),
        ({"scheduler": "FlowMatchEulerDiscreteScheduler"}, "cannot sample"),
        ({"scheduler": {"class_path": "DDIMScheduler", "init_args": {"order": 2}}}, "has no setting order"),
        ({"scheduler": "LCMScheduler", "num_inference_steps": 60}, "Change `scheduler` or `num_inference_steps`"),
        ({"speed": "turbo", "num_inference_steps": 25}, "at most 8 steps"),
        ({"turbo_lora": "some/lora"}, "turbo_lora='some/lora' requires speed='turbo', got speed='exact'"),
        ({"speed": "turbo", "turbo_lora": miniature.CONTROLNET}, "There is no adapter.*`turbo_lora`"),
    ],
)
def test_invalid_settings_are_rejected(settings, message):
    with pytest.raises(SynthError, match=message):
        ReCon(MINIATURE, miniature.Detector(), None, **settings).load(Workspace(["bag"]))
