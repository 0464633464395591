import json
import shutil
from pathlib import Path

from instance_diffusion.published_layout import WEIGHTS, save_instance_diffusion
from mock_hub import FIRST_COMMIT, hub  # noqa: F401

from lightning_synth import InstanceDiffusion, SyntheticCocoDataModule, miniature

DEFAULT_MODEL = "kyeongry/instancediffusion_sd15"


def test_default_model_downloads_one_variant_and_works_offline(hub, tmp_path):  # noqa: F811
    hub.repositories[DEFAULT_MODEL] = model = save_instance_diffusion(tmp_path / "model")
    shutil.copy(model / WEIGHTS, (model / WEIGHTS).with_suffix(".fp16.safetensors"))
    shutil.copy(model / WEIGHTS, (model / WEIGHTS).with_suffix(".bin"))
    scenes = miniature.write_scenes(tmp_path / "scenes", train=2, val=1, seed=0)
    data = SyntheticCocoDataModule(scenes, miniature.recon(backbone=InstanceDiffusion(), num_inference_steps=1))

    data.download()
    hub.set_offline(True)
    data.generate()

    assert not hub.requested_commits
    unet_files = hub.cache_directory.glob("*/snapshots/*/unet/diffusion*")
    assert [file.name for file in unet_files] == ["diffusion_pytorch_model.fp16.safetensors"]
    (recipe,) = Path("synth_pool").glob("*/recipe.json")
    assert json.loads(recipe.read_text())["revisions"] == {DEFAULT_MODEL: FIRST_COMMIT}
