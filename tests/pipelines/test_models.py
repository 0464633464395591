"""Directories, Hub ids and instances; schedulers, LoRAs and offloading."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import diffusers
import pytest
import torch
from devices.simulated_gpu import run_on_simulated_gpu
from pipelines.reference_pipelines import (
    CLASSES,
    compute_difference,
    load_reference,
    make_class_source,
    run_generator,
    run_reference,
)
from safetensors.torch import save_file
from support import list_pool_images

from lightning_synth import PipelineGenerator, SynthError, SyntheticCocoDataModule, Workspace, miniature
from lightning_synth.cli.training import SynthCLI

CALL = {"prompt": "A photo of a boot.", "num_inference_steps": 2}


def generate_image(model, **settings):
    return run_generator(PipelineGenerator(model, num_inference_steps=2, **settings), make_class_source(0))[0].image


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def model_copy(tmp_path):
    return shutil.copytree(miniature.MODEL, tmp_path / "model")


def test_checkpoint_scheduler_is_used_unless_overridden(model_copy):
    edit_json(model_copy / "model_index.json", scheduler=["diffusers", "LCMScheduler"])
    pipeline = load_reference(model_copy)
    assert isinstance(pipeline.scheduler, diffusers.LCMScheduler)
    assert compute_difference(generate_image(model_copy), default_image := run_reference(pipeline, **CALL)) == 0
    pipeline.scheduler = diffusers.EulerDiscreteScheduler.from_config(pipeline.scheduler.config)
    assert (
        compute_difference(
            generate_image(model_copy, scheduler="EulerDiscreteScheduler"),
            euler_image := run_reference(pipeline, **CALL),
        )
        == 0
    )
    assert compute_difference(default_image, euler_image) > 10


def test_stochastic_flow_scheduler_is_seeded(get_model):
    pipeline = load_reference(get_model("sd3"))
    pipeline.scheduler.register_to_config(stochastic_sampling=True)
    batch = run_generator(
        PipelineGenerator(pipeline, num_inference_steps=2), make_class_source(0), make_class_source(1)
    )
    assert compute_difference(batch[0].image, generate_image(pipeline)) <= 1
    assert compute_difference(batch[0].image, generate_image(get_model("sd3"))) > 3


def test_loras_are_fused_at_scale_without_modifying_instance(get_model, lora):
    plain, tuned = load_reference(get_model("sd3")), load_reference(get_model("sd3"))
    before = run_reference(plain, **CALL)
    tuned.load_lora_weights(lora, adapter_name="style")
    assert compute_difference(generate_image(get_model("sd3"), loras=[lora]), run_reference(tuned, **CALL)) <= 1
    tuned.set_adapters("style", 0.5)
    assert (
        compute_difference(generate_image(plain, loras={str(lora): 0.5}), expected := run_reference(tuned, **CALL)) <= 1
    )
    assert compute_difference(expected, before) > 3
    assert compute_difference(run_reference(plain, **CALL), before) == 0


@pytest.mark.parametrize("defect", ["for another model", "no LoRA", "truncated"])
def test_ineffective_lora_raises(get_model, lora, defect):
    file = Path(shutil.copy(lora / "pytorch_lora_weights.safetensors", "style.safetensors"))
    if defect == "no LoRA":
        save_file({"weight": torch.ones(1)}, file)
    elif defect == "truncated":
        file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(SynthError, match=r"style\.safetensors is .*Pass a LoRA for this"):
        generate_image(miniature.MODEL if defect == "for another model" else get_model("sd3"), loras=[file])


@pytest.mark.parametrize("offload", ["model", "sequential"])
def test_offload_is_delegated_to_diffusers_and_skipped_on_cpu(get_model, offload):
    pipeline, workspace = load_reference(get_model("sd3")), Workspace(CLASSES)
    with patch.object(diffusers.DiffusionPipeline, f"enable_{offload}_cpu_offload") as enable:
        assert (
            compute_difference(generate_image(pipeline, offload=offload, device="cpu"), run_reference(pipeline, **CALL))
            == 0
        )
        PipelineGenerator(pipeline, offload=offload, device="cuda:1").load(workspace)
    enable.assert_called_once_with(device=torch.device("cuda:1"))
    assert not workspace.models  # Models in this list would be moved to the device whole.


@pytest.mark.slow
def test_gpu_uses_half_precision_unet_and_restores_instance_device(get_model, lora):
    def run_on_gpu():
        pipeline, workspace = load_reference(get_model("sd3")), Workspace(CLASSES)
        generator = PipelineGenerator(pipeline, device="cuda")
        generator.load(workspace)
        devices = [pipeline.device.type]
        generator.unload()
        PipelineGenerator(miniature.MODEL, device="cuda").load(half := Workspace(CLASSES))
        dtypes = {model.dtype for model in half.models}
        return (
            [*devices, pipeline.device.type],
            dtypes,
            generate_image(get_model("sd3"), device="cuda", dtype="float32", loras=[lora]),
        )

    devices, dtypes, image = run_on_simulated_gpu(run_on_gpu)
    assert devices == ["cuda", "cpu"]
    assert dtypes == {torch.float16}
    assert compute_difference(image, generate_image(get_model("sd3"), loras=[lora])) <= 1


def test_instance_recipe_depends_only_on_weights_and_configs(get_model, lora, tmp_path):
    def get_key(pipeline):
        return json.dumps(PipelineGenerator(pipeline).recipe())

    pipeline = load_reference(get_model("sd3"))
    keys = [get_key(pipeline)]
    generate_image(pipeline, scheduler="FlowMatchHeunDiscreteScheduler")
    generate_image(pipeline, dtype="bfloat16")
    assert (
        get_key(pipeline) == get_key(load_reference(shutil.copytree(get_model("sd3"), tmp_path / "moved"))) == keys[0]
    )
    for change in (
        lambda: pipeline.vae.decoder.conv_out.weight.data[0, 0, 0, 0].add_(1e-4),
        lambda: pipeline.scheduler.register_to_config(shift=1.0),
        lambda: pipeline.tokenizer.add_tokens("<mine>"),
        lambda: pipeline.load_lora_weights(lora, adapter_name="style"),
        lambda: pipeline.set_adapters("style", 0.5),
        pipeline.disable_lora,
    ):
        change()
        keys.append(get_key(pipeline))
    assert len(set(keys)) == len(keys)


def test_pool_key_ignores_settings_that_do_not_affect_images(two_scenes):
    def get_key(prompt="{caption}", **settings):
        return SyntheticCocoDataModule(
            two_scenes, PipelineGenerator(miniature.MODEL, prompt, **settings)
        ).synthetic_set.pool.key

    assert get_key() == get_key(offload="model", batch_size=1, device="cpu", allow_pickle=True, loras=[])
    others = [
        get_key("x"),
        get_key(lambda _: "x"),
        get_key(lambda _: "y"),
        get_key(arguments={"eta": 1}),
        get_key(seed=1),
        get_key(strength=1),
    ]
    assert len({get_key(), *others}) == 1 + len(others)


def test_cli_and_python_give_same_recipe(two_scenes, lora):
    settings = {"prompt": "{caption}", "loras": {str(lora): 0.5}, "scheduler": "DDIMScheduler", "arguments": {"eta": 1}}
    argv = [
        f"--data.generator.{name}={json.dumps(value) if isinstance(value, dict) else value}"
        for name, value in settings.items()
    ]
    common = [f"--data.root={two_scenes}", "--model.model=tiny", "--data.generator=PipelineGenerator"]
    parsed = SynthCLI([*common, f"--data.generator.model={miniature.MODEL}", *argv], run=False).datamodule
    built = SyntheticCocoDataModule(two_scenes, PipelineGenerator(miniature.MODEL, **settings))
    assert parsed.synthetic_set.pool.recipe == built.synthetic_set.pool.recipe


def test_pickles_are_read_only_when_allowed(model_copy):
    shutil.rmtree(model_copy / "unet")
    load_reference(miniature.MODEL).unet.save_pretrained(model_copy / "unet", safe_serialization=False)
    with pytest.raises(SynthError, match="allow_pickle"):
        generate_image(model_copy)
    assert compute_difference(generate_image(model_copy, allow_pickle=True), generate_image(miniature.MODEL)) == 0


@pytest.mark.parametrize("settings", [{}, {"pipeline_class": "StableDiffusionPipeline"}])
@pytest.mark.parametrize(("file", "entry"), [("custom.py", "_class_name"), ("unet/custom.py", "unet")])
def test_code_in_model_directory_is_never_run(model_copy, file, entry, settings):
    (model_copy / file).write_text("open('ran', 'w')")
    edit_json(model_copy / "model_index.json", **{entry: ["custom", "Custom"]})
    with pytest.raises(SynthError):
        generate_image(model_copy, **settings)
    assert not Path("ran").exists()


@pytest.mark.slow
def test_two_ranks_generate_pool_and_training_imports_no_model_library(scenes):
    settings = ["--data.generator=PipelineGenerator", f"--data.generator.model={miniature.MODEL}"]
    settings += ["--data.generator.num_inference_steps=4", f"--data.root={scenes}", "--trainer.accelerator=cpu"]
    subprocess.run([sys.executable, "-m", "lightning_synth", "generate", *settings, "--trainer.devices=2"], check=True)
    assert len(list_pool_images()) == 12
    program = f"""
import sys, lightning, torchmetrics
before = set(sys.modules)
from lightning_synth.cli import main
main(["fit", *{settings}, "--model.model=tiny", "--trainer.max_epochs=1"])
assert not [name for name in set(sys.modules) - before if name.startswith(("diffusers", "transformers"))]
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    assert len(list_pool_images()) == 12
