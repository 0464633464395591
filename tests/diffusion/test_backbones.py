from importlib.util import find_spec

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter
from random_models import save_controlnet_xs, save_stable_diffusion
from upstream_pipelines import build_upstream_arguments, load_upstream_pipeline

from lightning_synth import GLIGEN, ControlNet, ControlNetXS, PlainControlNet, ReCon, SynthError, miniature
from lightning_synth.diffusion import Layout, StableDiffusion, look_ahead, sample
from lightning_synth.diffusion.schedulers import create_unet_scheduler
from lightning_synth.generation import Loader, Workspace

BOXES, NAMES = [[4, 8, 28, 40], [36, 8, 60, 44]], ["bag", "ankle boot"]
SIZE = (80, 48)


def blur_image(image):
    return image.convert("L").filter(ImageFilter.GaussianBlur(2))


BACKBONES = {
    "sd1-epsilon": lambda directory: ControlNet(*save_stable_diffusion(directory), conditioning_scale=0.8),
    "sd2-v-prediction-custom-map": lambda directory: ControlNet(
        *save_stable_diffusion(directory, 2), control_map=blur_image
    ),
    "sdxl": lambda directory: ControlNet(*save_stable_diffusion(directory, "xl")),
    "xs": lambda directory: ControlNetXS(*save_controlnet_xs(directory), conditioning_scale=0.8),
    "xs-sdxl": lambda directory: ControlNetXS(*save_controlnet_xs(directory, "xl")),
    "gligen": lambda directory: GLIGEN(save_stable_diffusion(directory, "gligen")[0], grounded_share=0.6),
}


@pytest.fixture(scope="module", params=BACKBONES)
def backbone(request, tmp_path_factory):
    return BACKBONES[request.param](tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="module")
def loaded(backbone):
    loader = Loader(Workspace([]), "cpu")
    diffusion = StableDiffusion(backbone.model, loader)
    return backbone, diffusion, backbone.attach(diffusion, loader)


@pytest.fixture(scope="module")
def generate_reference(backbone):
    pipeline = load_upstream_pipeline(backbone)

    def generate_image(image, prompt, seed, **options):
        arguments = build_upstream_arguments(backbone, image, BOXES, NAMES) | options
        return pipeline(prompt, generator=torch.Generator().manual_seed(seed), output_type="pt", **arguments).images[0]

    return generate_image


def create_image(size=SIZE, seed=0):
    blocks = np.random.default_rng(seed).integers(256, size=(4, 4, 3), dtype=np.uint8)
    return Image.fromarray(blocks).resize(size, Image.Resampling.NEAREST)


def build_denoiser(loaded, images, prompts, **settings):
    backbone, diffusion, create_network = loaded
    boxes = np.float32(BOXES) / np.float32(SIZE * 2)
    network = create_network(
        [Layout(backbone.preprocess(image, np.zeros(SIZE[::-1], bool)), boxes, NAMES) for image in images]
    )
    text = diffusion.text.encode_prompts([[prompt] for prompt in prompts], SIZE)
    return diffusion, *ReCon(**settings).sampling.create_denoiser(
        diffusion, network, text, SIZE, seeds=[3, 4][: len(images)]
    )


@pytest.mark.parametrize("guidance", [1.0, 4.0])
@torch.no_grad()
def test_sampling_matches_upstream_pipeline(loaded, generate_reference, guidance):
    images, prompts = [create_image(), create_image(seed=1)], ["two bags", "a coat on grass"]
    settings = {"num_inference_steps": 4, "guidance_scale": guidance, "negative_prompt": "sand"}
    expected = torch.stack([generate_reference(*row, **settings) for row in zip(images, prompts, [3, 4], strict=True)])

    diffusion, denoiser, scheduler = build_denoiser(loaded, images, prompts, **settings)
    latents = sample(denoiser, scheduler, diffusion.create_noise([3, 4], SIZE))

    assert expected.std() > 0.05
    torch.testing.assert_close(diffusion.decode(latents).clamp(0, 1), expected, atol=1e-3, rtol=0)


def test_plain_controlnet_matches_upstream_pipeline(backbone, generate_reference):
    image = create_image((64, 64))
    expected = (
        generate_reference(image, "a scene", 7, num_inference_steps=3, guidance_scale=4).permute(1, 2, 0).numpy() * 255
    )
    plain = PlainControlNet(backbone, num_inference_steps=3, device="cpu")  # It loads no detector or segmenter.
    assert np.abs(plain.augment(image, BOXES, NAMES, seed=7, caption="a scene").image - expected).max() <= 0.6


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
@pytest.mark.parametrize("speed", ["exact", "fast"])
def test_half_precision_cuda_approximates_cpu(backbone, speed):
    generators = (
        PlainControlNet(backbone, num_inference_steps=13, speed=speed, device=device) for device in ("cpu", "cuda")
    )
    on_cpu, on_gpu = (
        np.asarray(plain.augment(create_image((64, 64)), BOXES, NAMES).image, float) for plain in generators
    )
    assert np.abs(on_gpu - on_cpu).mean() < 1


@pytest.mark.slow
@torch.no_grad()
def test_fused_layers_match_upstream_in_triton_interpreter(backbone, monkeypatch):
    def generate_image():
        plain = PlainControlNet(backbone, num_inference_steps=1, guidance_scale=1, resolution=32, device="cpu")
        return np.asarray(plain.augment(create_image((64, 64)), BOXES, NAMES).image, float)

    if torch.cuda.is_available() or not find_spec("triton"):
        pytest.skip("it needs Triton and no GPU")
    expected = generate_image()
    monkeypatch.setattr("lightning_synth.diffusion.stable_diffusion.supports_triton", lambda device: True)
    assert np.abs(generate_image() - expected).max() <= 1


def test_missed_object_is_replaced_with_source_latent(backbone):
    def detect_only_boot(images, class_names):
        return [{"boxes": BOXES[1:], "labels": NAMES[1:], "scores": [1.0]}]

    image, inputs = create_image((64, 64)), []
    settings = {"num_inference_steps": 4, "dilation": 1, "final_check": False, "device": "cpu"}
    recon = ReCon(backbone, detect_only_boot, None, rectify_at=[0.5], **settings)

    def record_latents(module, arguments, output):
        if isinstance(module, torch.nn.Conv2d) and (module.in_channels, module.out_channels) == (4, 16):
            inputs.append(arguments[0][-1].clone())

    with torch.nn.modules.module.register_module_forward_hook(record_latents):
        recon.augment(image, BOXES, NAMES, seed=5)

    diffusion = StableDiffusion(backbone.model, Loader(Workspace([]), "cpu"))
    scheduler, noise = (
        create_unet_scheduler(diffusion.scheduler_config, "DDIMScheduler", 4),
        diffusion.create_noise([5], image.size),
    )
    source = scheduler.add_noise(diffusion.encode([image]), noise, scheduler.timesteps[2:3])[0]
    missed = torch.zeros(16, 16, dtype=torch.bool)
    missed[2:10, 1:7] = True
    assert any(torch.equal(((latents - source).abs() < 1e-5).all(0), missed) for latents in inputs)


def test_region_attention_changes_output(backbone):
    images = [
        PlainControlNet(backbone, segmenter=None, region_attention=is_enabled, num_inference_steps=2, device="cpu")
        .augment(create_image((64, 64)), BOXES, NAMES)
        .image
        for is_enabled in (False, True)
    ]
    assert np.abs(np.subtract(*images, dtype=float)).mean() > 0.1


@pytest.mark.parametrize("step", [1, 3])
@torch.no_grad()
def test_shallow_pass_on_current_features_matches_full_pass(loaded, step):
    diffusion, denoiser, _ = build_denoiser(loaded, [create_image()], ["a bag"], num_inference_steps=4)
    latents = diffusion.create_noise([0], SIZE)
    full = denoiser.run_full_pass(latents, step)
    torch.testing.assert_close(denoiser.run_shallow_pass(latents, step), full, atol=1e-4, rtol=0)
    assert not torch.allclose(
        denoiser.run_shallow_pass(-latents, step), denoiser.run_full_pass(-latents, step), atol=1e-3
    )


@torch.no_grad()
def test_look_ahead_preserves_trajectory_and_stops_at_last_step(loaded):
    def run_sampling(look_aheads):
        diffusion, denoiser, scheduler = build_denoiser(
            loaded, [create_image()], ["a"], num_inference_steps=12, speed="fast"
        )

        def record_shallow_pass(latents, index):
            shallow_steps.append(index)
            return denoiser.run_shallow_pass(latents, index)

        def run_look_ahead(latents, index):
            if index in look_aheads:
                look_ahead(record_shallow_pass, scheduler, latents, index, *look_aheads[index])
            return latents

        return sample(denoiser, scheduler, diffusion.create_noise([0], SIZE), run_look_ahead)

    shallow_steps = []
    assert torch.equal(run_sampling(look_aheads={1: (2, 1), 4: (5, 5), 10: (2, 1)}), run_sampling(look_aheads={}))
    assert shallow_steps == [1, 2, 3, 4, 9, 10, 11]


def test_gligen_drops_smallest_boxes_beyond_slot_count(tmp_path):
    gligen = GLIGEN(save_stable_diffusion(tmp_path, "gligen")[0], grounded_share=1)
    plain = PlainControlNet(gligen, num_inference_steps=1, scene_prompt="a scene")
    large = [[index, index, index + 20, index + 20] for index in range(30)]
    first, second = (
        plain.augment(create_image(), boxes, ["bag"] * len(boxes)) for boxes in (large, [[0, 0, 2, 2], *large])
    )
    assert first.image == second.image


def test_unlabeled_object_is_inpainted_in_custom_control_map():
    depth = np.full((64, 64), 90, np.uint8)
    depth[20:40, 20:40] = 250
    control_map = ControlNet(control_map=lambda image: Image.fromarray(depth)).preprocess(
        create_image((64, 64)), depth > 90
    )
    assert np.abs(control_map - 90.0).max() < 10


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda directory: ControlNet(save_stable_diffusion(directory)[0], miniature.CONTROLNET), "does not fit"),
        (lambda directory: ControlNetXS(miniature.MODEL, save_controlnet_xs(directory)[1]), "does not fit"),
        (lambda directory: GLIGEN(miniature.MODEL), "not a GLIGEN"),
        (
            lambda directory: ControlNet(miniature.MODEL, miniature.CONTROLNET, control_map=np.asarray),
            "8-bit PIL image",
        ),
        (lambda directory: ControlNet(*save_stable_diffusion(directory, reject_all_images=True)), "safety checker"),
    ],
    ids=["controlnet", "xs", "gligen", "custom-map", "flagged"],
)
def test_unusable_models_are_rejected(tmp_path, build, message):
    with pytest.raises(SynthError, match=message):
        PlainControlNet(build(tmp_path), num_inference_steps=1).augment(create_image(), BOXES, NAMES)
