import shutil
from pathlib import Path

import diffusers
import numpy as np
import peft
import pytest
import torch
import yaml
from instance_diffusion.published_layout import UNET, WEIGHTS, sample_normal, save_instance_diffusion
from PIL import Image
from safetensors.torch import load_file, save_file
from support import list_pool_images

from lightning_synth import GLIGEN, PlainControlNet, ReCon, SynthError, SyntheticCocoDataModule, miniature
from lightning_synth.cli import main
from lightning_synth.diffusion import InstanceDiffusion, Layout, LoRA, sample
from lightning_synth.diffusion.schedulers import create_unet_scheduler
from lightning_synth.generation import Loader, Workspace
from lightning_synth.recon.adaptation import adapt

SIZE, PROMPTS = (80, 48), ["two bags", "a coat on grass"]
LAYOUTS = [
    Layout(None, np.float32([[0.05, 0.2, 0.35, 0.8], [0.45, 0.1, 0.9, 0.95]]), ["bag", "ankle boot"]),
    Layout(None, np.float32([[0.3, 0.0, 1.0, 0.6]]), ["coat"]),
]
BOXES, NAMES = [[4, 8, 28, 40], [36, 8, 60, 44]], ["bag", "ankle boot"]
IMAGE = Image.effect_mandelbrot((64, 64), (-2, -1, 1, 1), 10).convert("RGB")
# The outputs of the authors' network and DDIM sampler (github.com/frank-xwang/InstanceDiffusion at 722900e, with
# configs/test_box.yaml at these widths) for the weights of `published_layout` and the inputs above.
REFERENCE_OUTPUTS = {
    "grounded": [0.0273, 0.1583, -0.2448, 0.4253, 1.361, -0.6824, -1.9865, 2.3582],
    "ungrounded": [0.0049, 0.4659, 0.0521, 0.322, 0.4716, 1.8775, -2.7199, 0.5701],
    "sampled": [-3.008, 0.6135, -4.3539, -1.588, 6.0664, 3.0405, 7.5088, -7.9791],
}


def project_latents(latents):
    """Return four random projections of each image's latents, scaled to the magnitude of one element."""
    values = latents.flatten(1)
    return (values @ sample_normal("projections", (values.shape[1], 4)) / values.shape[1] ** 0.5).flatten().tolist()


def load_backbone(backbone, dtype=None, **settings):
    loader = Loader(Workspace([]), "cpu", dtype)
    diffusion = ReCon(**settings).load_diffusion(backbone.model, loader, options=backbone.load_pipeline_options(loader))
    return diffusion, backbone.attach(diffusion, loader)


def build_denoiser(loaded, layouts=LAYOUTS, prompts=PROMPTS, size=SIZE, **settings):
    diffusion, create_network = loaded
    text = diffusion.text.encode_prompts([[prompt] for prompt in prompts], size)
    sampling = ReCon(**{"num_inference_steps": 5, "guidance_scale": 4.0} | settings).sampling
    return diffusion, *sampling.create_denoiser(
        diffusion, create_network(layouts), text, size, seeds=range(len(layouts))
    )


def generate_pixels(backbone, boxes=BOXES, names=NAMES, device="cpu", **settings):
    plain = PlainControlNet(backbone, segmenter=None, num_inference_steps=2, device=device, **settings)
    return np.asarray(plain.augment(IMAGE, boxes, names, caption="a scene").image, float)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_instance_diffusion(tmp_path_factory.mktemp("models") / "instance-diffusion")


@pytest.fixture(scope="module")
def loaded(model):
    return load_backbone(InstanceDiffusion(model))


@pytest.fixture
def latents():
    with torch.no_grad():
        yield sample_normal("latents", (2, 4, 12, 20))


@pytest.mark.parametrize(("stage", "step"), [("grounded", 3), ("ungrounded", 4)])
def test_full_and_shallow_passes_match_reference(loaded, latents, stage, step):
    _, denoiser, _ = build_denoiser(loaded)
    assert project_latents(denoiser.run_full_pass(latents, step)) == pytest.approx(REFERENCE_OUTPUTS[stage], abs=1e-3)
    assert project_latents(denoiser.run_shallow_pass(latents, step)) == pytest.approx(
        REFERENCE_OUTPUTS[stage], abs=1e-3
    )


@pytest.mark.slow
def test_compiled_passes_match_reference(model, latents):
    _, denoiser, _ = build_denoiser(load_backbone(InstanceDiffusion(model), compile=True))
    assert project_latents(denoiser.run_full_pass(latents, 3)) == pytest.approx(REFERENCE_OUTPUTS["grounded"], abs=1e-3)
    assert project_latents(denoiser.run_shallow_pass(latents, 3)) == pytest.approx(
        REFERENCE_OUTPUTS["grounded"], abs=1e-3
    )


def test_sampling_matches_reference_on_training_noise_schedule(loaded, latents):
    _, denoiser, scheduler = build_denoiser(loaded)
    assert project_latents(sample(denoiser, scheduler, latents)) == pytest.approx(
        REFERENCE_OUTPUTS["sampled"], abs=1e-3
    )


def test_boxes_condition_steps_after_guidance_ends(loaded, latents):
    _, unguided, _ = build_denoiser(loaded, guidance_scale=1)
    _, fast, _ = build_denoiser(loaded, speed="fast")
    _, swapped, _ = build_denoiser(loaded, LAYOUTS[::-1], speed="fast")
    expected = unguided.run_full_pass(latents, 3)
    torch.testing.assert_close(fast.run_full_pass(latents, 3), expected)
    assert (swapped.run_full_pass(latents, 3) - expected).abs().max() > 1e-3


def test_smallest_boxes_beyond_slot_count_are_dropped(loaded, latents):
    def predict_noise(boxes):
        layout = Layout(None, np.float32(boxes) / 64, ["bag"] * len(boxes))
        return build_denoiser(loaded, [layout], PROMPTS[:1])[1].run_full_pass(latents[:1], 0)

    large = [[index, index, index + 20, index + 20] for index in range(30)]
    assert torch.equal(predict_noise([[0, 0, 2, 2], *large]), predict_noise(large))
    assert not torch.equal(predict_noise([[0, 0, 40, 40], *large]), predict_noise(large))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_approximates_float32(model, loaded, latents, dtype):
    half, single = (
        build_denoiser(variant, LAYOUTS[:1], PROMPTS[:1], (32, 16), guidance_scale=1)[1].run_full_pass(
            latents[:1, :, :4, :8], 0
        )
        for variant in (load_backbone(InstanceDiffusion(model), dtype), loaded)
    )
    assert (half - single).std() < 0.1 * single.std()


def test_region_attention_changes_output(model):
    plain, aligned = (
        generate_pixels(InstanceDiffusion(model), region_attention=is_enabled) for is_enabled in (False, True)
    )
    assert np.abs(plain - aligned).mean() > 0.1


def test_missed_object_is_replaced_with_source_latent(model, loaded):
    def detect_only_boot(images, class_names):
        return [{"boxes": BOXES[1:], "labels": NAMES[1:], "scores": [1.0]}]

    def record_latents(module, arguments, output):
        if isinstance(module, torch.nn.Conv2d) and module.weight.shape == unet_stem:
            inputs.append(arguments[0][-1].clone())

    (diffusion, _), inputs, unet_stem = loaded, [], (32, 4, 3, 3)
    settings = {"num_inference_steps": 4, "dilation": 1, "final_check": False, "device": "cpu"}
    recon = ReCon(InstanceDiffusion(model), detect_only_boot, None, rectify_at=[0.5], **settings)
    with torch.nn.modules.module.register_module_forward_hook(record_latents):
        recon.augment(IMAGE, BOXES, NAMES, seed=5)

    scheduler, noise = (
        create_unet_scheduler(diffusion.scheduler_config, "DDIMScheduler", 4),
        diffusion.create_noise([5], IMAGE.size),
    )
    source = scheduler.add_noise(diffusion.encode([IMAGE]), noise, scheduler.timesteps[2:3])[0]
    missed = torch.zeros(16, 16, dtype=torch.bool)
    missed[2:10, 1:7] = True
    assert any(torch.equal(((latents - source).abs() < 1e-5).all(0), missed) for latents in inputs)


def test_datamodule_and_config_share_pool(model, tmp_path):
    root = miniature.write_scenes(tmp_path / "scenes", train=3, val=1, seed=0)
    settings = {"num_inference_steps": 3, "speed": "fast", "rectify_at": [0.5]}
    SyntheticCocoDataModule(
        root, miniature.recon(backbone=InstanceDiffusion(model), **settings), expansion=2
    ).generate()
    first = list_pool_images()

    backbone = {"class_path": "InstanceDiffusion", "init_args": {"model": str(model)}}
    generator = {"class_path": "lightning_synth.miniature.recon", "init_args": {"backbone": backbone, **settings}}
    Path("run.yaml").write_text(yaml.safe_dump({"data": {"root": str(root), "generator": generator, "expansion": 3}}))
    main(["generate", "--config=run.yaml"])

    assert len(first) >= 3
    assert set(first) < set(list_pool_images())
    (recipe,) = Path("synth_pool").glob("*/recipe.json")
    assert "InstanceDiffusion" in recipe.read_text()


@pytest.mark.filterwarnings("ignore:While injecting the PEFT adapters")  # It has no gated layer weights.
def test_adapter_without_gated_layers_is_fused(model, tmp_path):
    unet = diffusers.UNet2DConditionModel(**UNET)
    unet.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q", "to_v", "conv1"], init_lora_weights=False))
    diffusers.StableDiffusionPipeline.save_lora_weights(
        tmp_path,
        peft.get_peft_model_state_dict(unet),
        unet_lora_adapter_metadata=unet.peft_config["default"].to_dict(),
    )
    plain, tuned = (generate_pixels(InstanceDiffusion(model), adapter=adapter) for adapter in (None, tmp_path))
    assert np.abs(plain - tuned).mean() > 0.1


def test_adapt_trains_adapter_that_changes_output(model, tmp_path):
    data = SyntheticCocoDataModule(miniature.write_scenes(tmp_path / "scenes", train=2, val=1, seed=0))
    recon = miniature.recon(backbone=InstanceDiffusion(model))
    lora = LoRA(max_steps=2, images_per_step=1, warmup_steps=0, learning_rate=0.01)
    adapt(recon, data.splits["train"], Workspace(data.class_names), lora, Path("adapter"))
    assert np.abs(generate_pixels(recon.backbone) - generate_pixels(recon.backbone, adapter="adapter")).mean() > 0.1


def test_loading_preserves_global_random_state(model):
    before = torch.get_rng_state()
    InstanceDiffusion(model).load_pipeline_options(Loader(Workspace([]), "cpu"))
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scaleu_s_3": None}, "`scaleu_s_3` is missing. Pass"),
        ({"conv_in.bias": None, "scaleu_b_0": None}, "is missing, and 1 more"),
        ({"position_net.linears_list.0.0.bias": None}, "`position_net.linears_list.0.0.bias` is missing"),
        ({"position_net.linears.0.bias": torch.zeros(4)}, "`position_net.linears.0.bias` is unknown"),
        ({"position_net.null_point_feature": torch.zeros(32)}, r"has the shape \[32\], not \[64\]"),
    ],
)
def test_weight_layout_mismatch_raises_one_line_error(model, tmp_path, change, message):
    directory = shutil.copytree(model, tmp_path / "changed")
    weights = load_file(model / WEIGHTS) | change
    save_file({name: weight for name, weight in weights.items() if weight is not None}, directory / WEIGHTS)
    with pytest.raises(SynthError, match=message) as error:
        generate_pixels(InstanceDiffusion(directory))
    assert str(directory / "unet") in str(error.value)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize("component", ["unet", "vae"])
def test_pickled_weights_are_not_read(model, tmp_path, component):
    directory = shutil.copytree(model, tmp_path / "pickled")
    (file,) = (directory / component).glob("*.safetensors")
    torch.save(load_file(file), file.with_suffix(".bin"))
    file.unlink()
    with pytest.raises(SynthError, match=file.name):
        generate_pixels(InstanceDiffusion(directory))


def test_backbone_rejects_checkpoint_of_other_type(model):
    with pytest.raises(SynthError, match="is not an InstanceDiffusion model"):
        generate_pixels(InstanceDiffusion(miniature.MODEL))
    with pytest.raises(SynthError, match="is not a GLIGEN"):
        generate_pixels(GLIGEN(model))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
def test_half_precision_cuda_approximates_cpu(model):
    backbone = InstanceDiffusion(model)
    assert np.abs(generate_pixels(backbone, device="cuda") - generate_pixels(backbone)).mean() < 1
