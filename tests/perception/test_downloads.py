"""Downloading real models into an empty cache."""

from pathlib import Path

import pytest
from huggingface_hub import constants
from perception.inputs import DETR, SAM, SAM2, create_loader

from lightning_synth import perception


@pytest.mark.slow
@pytest.mark.parametrize(
    ("role", "name"),
    [("detector", DETR), ("segmenter", SAM), ("segmenter", SAM2), ("captioner", "HuggingFaceTB/SmolVLM-256M-Instruct")],
)
def test_download_fetches_one_weight_file_and_loads_offline(role, name, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(Path("hub").resolve()))
    getattr(perception, f"download_{role}")(name, create_loader())
    files = [file for file in Path("hub").glob("*/snapshots/**/*") if file.stat().st_size > 20e6]
    assert [file.name for file in files] == ["model.safetensors"]

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert callable(getattr(perception, f"load_{role}")(name, create_loader()))
