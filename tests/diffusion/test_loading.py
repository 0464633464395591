"""Models and adapters that are rejected before any image is generated."""

import json
import shutil

import diffusers
import pytest
import torch
from random_models import save_controlnet_xs, save_lora, save_stable_diffusion
from safetensors.torch import save_file

from lightning_synth import (
    ControlNetXS,
    PlainControlNet,
    SDEdit,
    SynthError,
    SyntheticCocoDataModule,
    Workspace,
    miniature,
)
from lightning_synth.diffusion import StableDiffusion


def copy_with_config(directory, file, **changes):
    """Copy the miniature model without its weights, and apply `changes` to the config `file`."""
    path = shutil.copytree(miniature.MODEL, directory, ignore=shutil.ignore_patterns("*.safetensors")) / file
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return directory


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("model_index.json", {"_class_name": "FluxPipeline", "unet": [None, None]}, "FluxPipeline has no UNet2D"),
        ("model_index.json", {"text_encoder": [None, None]}, "has no CLIPTextModel"),
        ("unet/config.json", {"in_channels": 9}, "takes 9 channels"),
        ("unet/config.json", {"class_embed_type": "projection"}, "class_embed_type"),
        ("vae/config.json", {"latents_mean": [1, 1, 1, 1]}, "has a `latents_mean`"),
        ("unet/config.json", {"cross_attention_dim": 1024}, "no LCM-LoRA is published"),
    ],
)
def test_unsupported_architecture_is_rejected_from_configs(tmp_path, file, changes, message):
    with pytest.raises(SynthError, match=message):
        SDEdit(copy_with_config(tmp_path / "model", file, **changes), speed="turbo").load(Workspace(["bag"]))


@pytest.fixture(scope="module")
def flagging_model(tmp_path_factory):
    return save_stable_diffusion(tmp_path_factory.mktemp("flagging_model"), reject_all_images=True)[0]


def test_safety_checker_that_flags_real_images_raises_unless_disabled(flagging_model, scenes, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(StableDiffusion, "__init__")
        with pytest.raises(SynthError, match=r"flags 12 of 12 real images.*safety_checker=False"):
            SyntheticCocoDataModule(scenes, SDEdit(flagging_model)).generate()
    assert (
        SyntheticCocoDataModule(scenes, SDEdit(flagging_model, num_inference_steps=2, safety_checker=False))
        .pairs(1)[0]
        .variants
    )


def test_out_of_memory_while_fusing_is_not_reported_as_adapter_error(tmp_path, monkeypatch):
    def raise_out_of_memory(*arguments, **options):
        raise torch.OutOfMemoryError("CUDA out of memory")

    adapter = save_lora(tmp_path, miniature.MODEL)
    monkeypatch.setattr(diffusers.StableDiffusionPipeline, "load_lora_weights", raise_out_of_memory)
    with pytest.raises(torch.OutOfMemoryError):
        SDEdit(miniature.MODEL, adapter=adapter).load(Workspace(["bag"]))


def test_lora_that_matches_no_layer_is_rejected(tmp_path):
    weights = {f"transformer.blocks.0.to_q.lora_{matrix}.weight": torch.ones(4, 4) for matrix in "AB"}
    save_file(weights, tmp_path / "pytorch_lora_weights.safetensors")
    with pytest.raises(SynthError, match="tuned for another model"):
        SDEdit(miniature.MODEL, adapter=tmp_path).load(Workspace(["bag"]))


def test_workspace_models_exclude_replaced_unet(tmp_path):
    workspace = Workspace(["bag"])
    PlainControlNet(ControlNetXS(*save_controlnet_xs(tmp_path))).load(workspace)
    expected = ["AutoencoderKL", "CLIPTextModel", "ControlNetConditioningEmbedding", "UNetControlNetXSModel"]
    assert sorted(type(model).__name__ for model in workspace.models) == expected
