"""A pipeline and its LoRA by Hub id, from a mock Hub on loopback."""

import json
from pathlib import Path
from unittest.mock import patch

from diffusers import DiffusionPipeline
from mock_hub import FIRST_COMMIT, SECOND_COMMIT, hub  # noqa: F401

from lightning_synth import GeoDiffusion, PipelineGenerator, SyntheticCocoDataModule


def test_downloaded_pipelines_work_offline_at_locked_revision(hub, get_model, lora, two_scenes):  # noqa: F811
    hub.repositories |= {
        "mini/sd3": get_model("sd3"),
        "mini/lora": lora,
        "mini/geodiffusion": get_model("geodiffusion"),
    }

    def download_and_generate(expansion):
        tuned = PipelineGenerator("mini/sd3", loras=["mini/lora"], num_inference_steps=4)
        for generator in (tuned, GeoDiffusion("mini/geodiffusion", num_inference_steps=2)):
            data = SyntheticCocoDataModule(two_scenes, generator, expansion=expansion)
            with patch.object(DiffusionPipeline, "from_pretrained", side_effect=AssertionError):
                data.download()
            with patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
                data.generate()

    download_and_generate(expansion=2)
    recipes = [json.loads(path.read_text()) for path in sorted(Path("synth_pool").glob("*/recipe.json"))]
    assert [recipe["revisions"] for recipe in recipes] == [
        {"mini/geodiffusion": FIRST_COMMIT},
        {"mini/sd3": FIRST_COMMIT, "mini/lora": FIRST_COMMIT},
    ]
    hub.head = SECOND_COMMIT
    hub.requested_commits.clear()
    hub.set_cache_directory("empty_cache")
    download_and_generate(expansion=3)
    assert set(hub.requested_commits) == {FIRST_COMMIT}
    assert len(list(Path("synth_pool").glob("*/samples/*/*.png"))) == 8
