"""The example configs, with a small model of the same family in place of each published one."""

from pathlib import Path

import pytest
import yaml
from support import list_pool_images

from lightning_synth.cli import main
from lightning_synth.cli.training import SynthCLI

EXAMPLES = sorted(Path(__file__).parents[2].glob("examples/pipelines/*.yaml"))
PERCEPTION_MODELS = {"detector": {"class_path": "lightning_synth.miniature.Detector"}, "segmenter": None}


@pytest.mark.slow
@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_example_config_generates_pool(path, get_model, scenes, boots):
    config = yaml.safe_load(path.read_text())
    family, _, task = path.stem.replace("new_objects", "paste").rpartition("_")
    data = config["data"]["init_args"]
    data |= {"root": str(boots), "shots": 2, "images_per_class": 1} if task == "classification" else {}
    wrapper = data
    if task != "classification":
        data |= {"root": str(scenes), "expansion": 1.1 if task == "detection" else 1}
        wrapper = data["generator" if task == "detection" else "paste"]["init_args"]
        wrapper |= PERCEPTION_MODELS
    if task == "detection":
        wrapper["score_threshold"] = 1  # Otherwise false positives in the noise make every image a copy.
    if task == "paste":
        wrapper |= {
            "new_objects": 1,
            "class_weights": {"bag": 1},
            "segmenter": {"class_path": "lightning_synth.miniature.Segmenter"},
        }
    overrides = {"model": str(get_model(family)), "num_inference_steps": 2}
    wrapper["generator"]["init_args"] |= overrides if family == "geodiffusion" else overrides | {"resolution": 64}
    Path("run.yaml").write_text(yaml.safe_dump(config))
    main(["generate", "--config=run.yaml"])
    assert list_pool_images()
    if "model" in config:
        offline = "--model.model=tiny"
        assert SynthCLI(["--config=run.yaml", offline], run=False).datamodule.synthetic_set.pool.directory.is_dir()
