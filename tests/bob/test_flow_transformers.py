"""BOB on Stable Diffusion 3 and FLUX.2 klein, small and with random weights."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import DiffusionPipeline, FlowMatchEulerDiscreteScheduler
from PIL import Image
from pipelines.families import save_flux2_klein, save_sd3, save_z_image
from safetensors.torch import load_file
from support import list_pool_images, load_first_epoch

from lightning_synth import BOB, BOBFewShotDataModule, LoRA, SynthError, Workspace, miniature
from lightning_synth.cli import main
from lightning_synth.diffusion.flow_transformer import find_flow_class
from lightning_synth.diffusion.lora import Objective, create_example
from lightning_synth.generation import Loader

CLASSES = Path(__file__).with_name("released") / "classes"
CONFIG = Path(__file__).parents[2] / "examples/miniature_classification.yaml"
SIZE = {"height": 32, "width": 32}


@pytest.fixture(scope="module", params=[save_sd3, save_flux2_klein], ids=["sd3", "flux2-klein"])
def model(request, tmp_path_factory):
    return request.param(tmp_path_factory.mktemp("model"))


def make_datamodule(model, **options):
    defaults = {"captioner": miniature.Captioner(), "lora": None, "num_inference_steps": 2, "resolution": 32}
    bob = BOB(model, device="cpu", check=False, **defaults | options)
    return BOBFewShotDataModule(CLASSES, bob, images_per_class=1, val_fraction=0, image_size=32, return_origin=True)


def load_flow_transformer(model):
    return find_flow_class(DiffusionPipeline.load_config(model))(str(model), Loader(Workspace([]), "cpu"))


def compute_difference(pipeline, path, **options):
    """Return the maximum pixel difference between a stored image and the pipeline's output for its prompt and seed."""
    notes = json.loads(path.with_suffix(".json").read_text())["notes"]
    options = {"num_inference_steps": 2, "guidance_scale": 2, **SIZE} | options
    (image,) = pipeline(
        prompt=notes["prompt"], generator=torch.Generator().manual_seed(notes["seed"]), **options
    ).images
    return np.abs(np.asarray(image, int) - np.asarray(Image.open(path), int)).max()


def test_diffusers_loads_adapter_and_generates_same_image(model):
    lora = LoRA(rank=2, alpha=16, learning_rate=3e-2, warmup_steps=1, images_per_step=1, max_steps=3)
    assert any(is_synthetic for _, is_synthetic, _ in load_first_epoch(make_datamodule(model, lora=lora)))
    (adapter,) = Path("synth_pool").glob("lora-*/*.safetensors")

    pipeline = DiffusionPipeline.from_pretrained(model)
    assert compute_difference(pipeline, list_pool_images()[0]) > 5
    pipeline.load_lora_weights(adapter.parent)
    assert max(compute_difference(pipeline, path) for path in list_pool_images()) <= 1
    tuned = {name.split(".")[0] for name, weight in load_file(adapter).items() if "lora_B" in name and weight.any()}
    assert tuned == {"transformer", *["text_encoder", "text_encoder_2"] * hasattr(pipeline, "text_encoder_2")}


def test_cli_fine_tunes_and_generates(model):
    bob = {"model": model, "num_inference_steps": 1, "lora.max_steps": 1, "lora.images_per_step": 1}
    data = [f"--data.root={CLASSES}", "--data.shots=2", "--data.images_per_class=1", "--data.val_fraction=0"]
    main(
        ["generate", f"--config={CONFIG}", *data, *(f"--data.generator.{name}={value}" for name, value in bob.items())]
    )
    assert len(list_pool_images("demo/synth_pool")) == 2
    assert len(list(Path("demo/synth_pool").glob("lora-*/*.safetensors"))) == 1


@torch.no_grad()
def test_training_latents_and_velocity_match_pipeline(model):
    flow, image = load_flow_transformer(model), Image.open(next(CLASSES.rglob("*.png")))
    latents = flow.vae.encode(flow.pipeline.image_processor.preprocess(image)).latent_dist.mean
    clean = flow.normalize_latents(latents)
    # A single step of the pipeline follows the velocity for the whole of the scheduler's sigma.
    arguments = {"prompt": "a boot", "sigmas": [0.5], "guidance_scale": 1, "output_type": "pt", **SIZE}
    flow.pipeline(latents=clean, **arguments)
    sigma, timesteps = flow.pipeline.scheduler.sigmas[0], flow.pipeline.scheduler.timesteps
    start = torch.randn(clean.shape, generator=torch.Generator().manual_seed(0))
    actual = start - sigma * flow.predict_velocity(start, timesteps, ["a boot"])

    def decode_with_pipeline(latents):
        """Run the pipeline for one step of zero length, so that it only decodes."""
        return flow.pipeline(latents=latents, **arguments | {"sigmas": [1e-9]}).images

    torch.testing.assert_close(
        decode_with_pipeline(actual), flow.pipeline(latents=start, **arguments).images, atol=1e-4, rtol=0
    )
    torch.testing.assert_close(
        decode_with_pipeline(clean), (flow.vae.decode(latents).sample / 2 + 0.5).clamp(0, 1), atol=1e-4, rtol=0
    )


def test_exact_velocity_has_zero_loss(model):
    flow = load_flow_transformer(model)
    example = create_example(flow, Image.open(next(CLASSES.rglob("*.png"))), (32, 32), ["a boot"])
    mean, deviation = example.crops[0]()
    deviation.zero_()
    clean = flow.normalize_latents(mean[None])
    flow.predict_velocity = lambda noisy, times, _: (noisy - clean) / (times / 1000).view(-1, 1, 1, 1)
    assert Objective(flow, [example], seed=0)(range(16)) < 1e-6


@torch.no_grad()
def test_strength_runs_end_of_pipeline_schedule_from_noised_shot(model):
    data = make_datamodule(model, num_inference_steps=4, strength=0.5, guidance_scale=1)
    data.generate()
    flow, path = load_flow_transformer(model), list_pool_images()[0]
    notes = json.loads(path.with_suffix(".json").read_text())["notes"]

    def compute_difference_from(shot):
        clean = flow.normalize_latents(
            flow.vae.encode(flow.pipeline.image_processor.preprocess(shot.load())).latent_dist.mean
        )
        noise = torch.randn(clean.shape, generator=torch.Generator().manual_seed(notes["seed"]))

        def replace_latents_at_midpoint(pipeline, index, timestep, tensors):
            noisy = pipeline.scheduler.scale_noise(clean, pipeline.scheduler.timesteps[2:3], noise)
            return {"latents": noisy if tensors["latents"].ndim == 4 else noisy.flatten(2).mT} if index == 1 else {}

        return compute_difference(
            flow.pipeline,
            path,
            num_inference_steps=4,
            guidance_scale=1,
            callback_on_step_end=replace_latents_at_midpoint,
        )

    shots = [shot for shot in data.splits["train"] if shot.file.parent.name.replace("_", " ") in notes["prompt"]]
    nearest, other = sorted(map(compute_difference_from, shots))
    assert nearest <= 1 < other


def test_negative_prompt_and_scheduler_settings_are_applied(model):
    settings = {"use_dynamic_shifting": False, "shift": 0.5}
    scheduler = {"class_path": "FlowMatchEulerDiscreteScheduler", "init_args": settings}
    make_datamodule(model, negative_prompt="blurred", guidance_scale=30, scheduler=scheduler).generate()
    pipeline = DiffusionPipeline.from_pretrained(model, scheduler=FlowMatchEulerDiscreteScheduler(**settings))
    negative = {"negative_prompt": "blurred"}
    if not hasattr(pipeline, "text_encoder_2"):
        negative = {"negative_prompt_embeds": pipeline.encode_prompt("blurred")[0]}
    path = list_pool_images()[0]
    assert (
        compute_difference(pipeline, path, guidance_scale=30, **negative)
        <= 1
        < compute_difference(pipeline, path, guidance_scale=30)
    )


@pytest.mark.parametrize(
    ("save", "options", "message"),
    [
        (save_z_image, {}, "Stable Diffusion .* or FLUX.2 klein"),
        (save_sd3, {"scheduler": "DDIMScheduler"}, "only with FlowMatchEuler"),
        (save_sd3, {"speed": "fast"}, "needs a UNet"),
        (lambda directory: save_flux2_klein(directory, is_distilled=True), {"lora": LoRA()}, "Pass its base model"),
        (lambda directory: directory, {}, "model_index.json"),
    ],
    ids=["another-family", "scheduler", "fast", "distilled", "empty-directory"],
)
def test_unsupported_model_raises_before_captioning(save, options, message, tmp_path):
    with pytest.raises(SynthError, match=message):
        make_datamodule(save(tmp_path), **options).generate()
    assert not list(Path("synth_pool").rglob("captions.json"))
