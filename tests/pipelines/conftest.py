from functools import cache

import pytest
import torch
from peft import LoraConfig, get_peft_model_state_dict
from pipelines import families
from pipelines.reference_pipelines import load_reference

from lightning_synth import miniature


@pytest.fixture(scope="session")
def get_model(tmp_path_factory):
    """`get_model("sd3")` returns that family's model directory. Tests must not modify it."""
    return cache(lambda family: getattr(families, f"save_{family}")(tmp_path_factory.mktemp(family)))


@pytest.fixture
def two_scenes(tmp_path):
    return miniature.write_scenes(tmp_path / "scenes", train=2, val=1, seed=0)


@pytest.fixture
def forbid_pipeline_loading(monkeypatch):
    def fail(*args, **kwargs):
        pytest.fail("a pipeline was built")

    monkeypatch.setattr("diffusers.DiffusionPipeline.from_pretrained", fail)


@pytest.fixture(scope="session")
def lora(get_model, tmp_path_factory):
    torch.manual_seed(0)
    pipeline, directory = load_reference(get_model("sd3")), tmp_path_factory.mktemp("lora")
    pipeline.transformer.add_adapter(
        LoraConfig(r=2, target_modules=["to_q", "to_v", "proj_out"], init_lora_weights=False)
    )
    pipeline.save_lora_weights(directory, transformer_lora_layers=get_peft_model_state_dict(pipeline.transformer))
    return directory
