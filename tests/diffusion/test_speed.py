import json
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import diffusers
import numpy as np
import pytest
import torch
from diffusers.models.attention_processor import Attention
from diffusers.models.autoencoders import vae
from PIL import Image
from support import list_pool_images
from upstream_pipelines import configure_lcm

from lightning_synth import BOBFewShotDataModule, ControlNet, SDEdit, SynthError, SyntheticCocoDataModule, miniature
from lightning_synth.data import Record
from lightning_synth.diffusion import Layout, StableDiffusion, sample
from lightning_synth.diffusion.attention import RegionAttention
from lightning_synth.generation import Loader, Source, Workspace

BOX = [8, 8, 40, 40]
VGA = (640, 480)
MID_BLOCK = diffusers.models.unets.unet_2d_blocks.UNetMidBlock2DCrossAttn  # Only a full pass runs this block.
NO_CORRECTIONS = {"rectify_at": (), "final_check": False, "erase_false_positives": False}


@pytest.fixture
def image(scenes):
    return Image.open(min((scenes / "train").iterdir()))


def generate_pixels(image, **settings):
    return np.asarray(miniature.recon(**settings).augment(image, [BOX], ["bag"]).image, float)


def skip_without_device(device):
    if device != "cpu" and not getattr(torch, device).is_available():
        pytest.skip(f"there is no {device} device")


def record_batch_sizes(layer_class, function):
    """Run `function`, and return the batch size of each completed call of a `layer_class` module."""
    sizes = []

    def record_batch_size(module, arguments, output):
        if isinstance(module, layer_class):
            sizes.append(len(output[-1] if isinstance(output, tuple) else output))

    with torch.nn.modules.module.register_module_forward_hook(record_batch_size):
        function()
    return sizes


def test_fast_approximates_exact_with_six_full_passes(image):
    assert (
        record_batch_sizes(MID_BLOCK, lambda: generate_pixels(image, num_inference_steps=5, **NO_CORRECTIONS))
        == [2] * 5
    )
    for steps in (10, 25):  # Rectification adds no full pass.
        assert record_batch_sizes(
            MID_BLOCK, partial(generate_pixels, image, num_inference_steps=steps, speed="fast")
        ) == [2, 2, 1, 1, 1, 1]
    exact, fast, other = (
        generate_pixels(image, **NO_CORRECTIONS),
        generate_pixels(image, speed="fast", **NO_CORRECTIONS),
        generate_pixels(image, seed=1, **NO_CORRECTIONS),
    )
    assert np.abs(fast - exact).mean() < 0.4 * np.abs(other - exact).mean()


def test_fast_guides_first_steps_of_partial_schedule(scenes):
    sdedit = SDEdit(miniature.MODEL, strength=0.5, speed="fast", resolution=64, batch_size=1)
    data = SyntheticCocoDataModule(scenes, sdedit, expansion=2)
    assert record_batch_sizes(MID_BLOCK, data.generate)[:3] == [2, 1, 1]


def test_fast_runs_at_most_25_steps(image):
    below_limit, at_limit, above_limit = (
        generate_pixels(image, num_inference_steps=steps, speed="fast", **NO_CORRECTIONS) for steps in (24, 25, 50)
    )
    assert np.array_equal(above_limit, at_limit)
    assert not np.array_equal(below_limit, at_limit)


def test_fast_rectifies_twice_with_tiny_autoencoder_and_no_segmenter(image, tmp_path):
    widths, blocks = (8, 8, 8), (1, 1, 1)
    diffusers.AutoencoderTiny(
        3, 3, widths, widths, num_encoder_blocks=blocks, num_decoder_blocks=blocks
    ).save_pretrained(tmp_path)
    segmented = []

    def segment_boxes(image, boxes):
        segmented.append(boxes)
        return torch.ones(len(boxes), image.height, image.width)

    def detect_false_positive(images, class_names):
        return [{"boxes": [BOX, [44, 44, 60, 60]], "labels": [0, 0], "scores": [1.0, 1.0]}]

    settings = {
        "speed": "fast",
        "preview_decoder": tmp_path,
        "detector": detect_false_positive,
        "segmenter": segment_boxes,
    }
    assert len(record_batch_sizes(vae.DecoderTiny, lambda: generate_pixels(image, **settings))) == 2
    assert len(segmented) == 1  # Only the source image is segmented.
    assert record_batch_sizes(vae.EncoderTiny, lambda: generate_pixels(image, **settings)) == [1]
    assert not record_batch_sizes(vae.Encoder, lambda: generate_pixels(image, **settings))


def test_speed_changes_pool_key_but_compile_does_not(scenes):
    def get_pool_directory(**settings):
        return SyntheticCocoDataModule(scenes, miniature.recon(**settings)).synthetic_set.pool.directory

    assert get_pool_directory() == get_pool_directory(compile=True) != get_pool_directory(speed="fast")
    assert not list_pool_images()
    with pytest.raises(SynthError, match="exact, fast"):
        get_pool_directory(speed="quick")


@pytest.mark.parametrize("speed", ["exact", "fast", "turbo"])
@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_half_precision_accelerator_approximates_cpu(image, device, speed):
    skip_without_device(device)
    expected = generate_pixels(image, device="cpu", speed=speed, **NO_CORRECTIONS)
    assert np.abs(generate_pixels(image, device=device, speed=speed, **NO_CORRECTIONS) - expected).mean() < 4
    assert miniature.recon(device=device, speed=speed).augment(image, [BOX], ["bag"]).notes["objects"]


@pytest.mark.parametrize(
    ("device", "mode"), [("cuda", True), ("cuda", "reduce-overhead"), pytest.param("cpu", True, marks=pytest.mark.slow)]
)
def test_compiled_passes_match_eager_passes(image, device, mode):
    skip_without_device(device)
    settings = {"device": device, "dtype": "float32", "speed": "fast", "num_inference_steps": 10, **NO_CORRECTIONS}
    settings["guidance_scale"] = 1  # Only one full pass and one shallow pass are then compiled.
    assert np.abs(generate_pixels(image, compile=mode, **settings) - generate_pixels(image, **settings)).max() <= 2


@pytest.mark.parametrize("speed", ["exact", "fast"])
@torch.no_grad()
def test_sampling_never_synchronizes_cuda(image, speed):
    skip_without_device("cuda")
    backbone, loader = ControlNet(miniature.MODEL, miniature.CONTROLNET), Loader(Workspace([]), "cuda")
    diffusion = StableDiffusion(backbone.model, loader)
    layout = Layout(backbone.preprocess(image, np.zeros((64, 64), bool)), np.zeros((0, 4)), [])
    prompts = diffusion.text.encode_prompts([["a scene", "bag"]], image.size, torch.eye(16, dtype=torch.long)[None])
    network, noise = backbone.attach(diffusion, loader)([layout]), diffusion.create_noise([0], image.size)
    denoiser, scheduler = miniature.recon(speed=speed).sampling.create_denoiser(
        diffusion, network, prompts, image.size, seeds=[0]
    )

    torch.cuda.set_sync_debug_mode("error")
    try:
        latents = sample(denoiser, scheduler, noise)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert latents.isfinite().all()


@torch.no_grad()
def test_long_bfloat16_self_attention_matches_upstream():
    torch.manual_seed(0)
    layer, states = Attention(80, heads=2, dim_head=40), 3 * torch.randn(2, 1100, 80)
    expected = layer(states)
    layer.bfloat16().set_processor(RegionAttention())
    assert (layer(states.bfloat16()) - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize(
    ("gigabytes", "source_size", "batch_size", "expected"),
    [(1, VGA, None, 1), (6, VGA, None, 8), (70, VGA, None, 32), (70, (4000, 3000), None, 8), (70, VGA, 4, 4)],
)
def test_default_batch_size_depends_on_free_memory(monkeypatch, gigabytes, source_size, batch_size, expected):
    return_values = {
        "is_available": True,
        "mem_get_info": (gigabytes * 1e9, 0),
        "memory_reserved": 0,
        "memory_allocated": 0,
    }
    for name, value in return_values.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=12e9))
    on_gpu = SimpleNamespace(device=torch.device("cuda"), dtype=torch.float16, get_working_size=lambda **_: (512, 512))
    generator = SDEdit(batch_size=batch_size)
    generator.fit_batch_size(on_gpu, [Source("image", [Record(Path("image.jpg"), size=source_size)])])
    assert generator.batch_size == expected


def test_turbo_runs_four_unguided_passes_with_rectification_and_final_check(image):
    batch_sizes, detector = [], miniature.Detector()

    def detect_and_count(images, class_names):
        batch_sizes.append(len(images))
        return detector(images, class_names)

    recon, samples = miniature.recon(speed="turbo", detector=detect_and_count), []
    passes = record_batch_sizes(
        diffusers.UNet2DConditionModel, lambda: samples.append(recon.augment(image, [BOX], ["bag"]))
    )
    assert passes == [1] * 4
    assert len(batch_sizes) >= 3  # The source, a preview and the final image.
    assert samples[0].notes["objects"]


@pytest.mark.slow
def test_turbo_bob_matches_upstream_lcm_pipeline_with_both_loras(boots):
    lora = replace(miniature.LORA, max_steps=2, warmup_steps=0, images_per_step=2)
    data = BOBFewShotDataModule(boots, miniature.bob(speed="turbo", lora=lora), shots=1, images_per_class=1)
    data.generate()
    (adapter,), file = Path("synth_pool").glob("lora-*"), min(Path("synth_pool").glob("bob-*/samples/*/*.png"))
    notes = json.loads(file.with_suffix(".json").read_text())["notes"]

    pipeline = diffusers.StableDiffusionPipeline.from_pretrained(miniature.MODEL, dtype=torch.float32)
    upstream = configure_lcm(pipeline, adapter, miniature.TURBO_LORA)
    settings = {"num_inference_steps": 4, "guidance_scale": 1, "width": 32, "height": 32, "output_type": "np"}
    expected = upstream(notes["prompt"], generator=torch.Generator().manual_seed(notes["seed"]), **settings).images[0]
    assert np.abs(Image.open(file) - 255 * expected).max() <= 0.6
