import shutil
from pathlib import Path

import pytest
import yaml
from random_models import save_clip
from support import create_noise_data, list_pool_images

from lightning_synth import BOB, ReCon
from lightning_synth.cli.training import SynthCLI

EXAMPLES = Path(__file__).parents[2] / "examples"


def instantiate(path, *args):
    return SynthCLI([f"--config={path}", *args], run=False)


def get_data_root(path):
    return Path(yaml.safe_load(path.read_text())["data"]["init_args"]["root"])


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("detection/*.yaml")), ids=lambda path: path.stem)
def test_detection_config_instantiates(path, scenes):
    if path.stem == "voc":
        for year in ("VOC2007", "VOC2012"):
            create_noise_data(scenes, expansion=1).export(get_data_root(path) / year, "voc")
            sets = get_data_root(path) / year / "ImageSets/Main"
            (sets / "train.txt").replace(sets / "trainval.txt")
            (sets / "val.txt").replace(sets / "test.txt")
    else:
        shutil.copytree(scenes, get_data_root(path))
    run = instantiate(path, "--model.pretrained_backbone=false")
    assert isinstance(run.datamodule.generator, ReCon)
    assert run.model.hparams.num_classes == run.datamodule.num_classes
    assert len(run.datamodule.synthetic_set.slots) > 0
    assert len(run.datamodule.splits["val"]) == 4


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("classification/*.yaml")), ids=lambda path: path.stem)
def test_classification_config_instantiates(path, tmp_path):
    from lightning_synth import miniature

    miniature.write_classes(get_data_root(path), train=11, val=1)
    offline = "--model.pretrained=false" if "long_tail" in path.stem else f"--model.model={save_clip(tmp_path)}"
    run = instantiate(path, offline)
    assert isinstance(run.datamodule.generator, BOB)
    assert run.model.hparams.class_names == run.datamodule.class_names
    assert len(run.datamodule.synthetic_set.slots) >= 600


def test_miniature_configs_fit(cli, scenes, boots):
    quick = ["--trainer.max_epochs=1", "--trainer.accelerator=cpu", "--data.generator.num_inference_steps=2"]
    cli(
        "fit", f"--config={EXAMPLES}/miniature_detection.yaml", f"--data.root={scenes}", "--data.expansion=1.25", *quick
    )
    assert len(list_pool_images("demo/synth_pool")) == 3
    few = ["--data.shots=2", "--data.images_per_class=1", "--data.generator.lora.max_steps=2"]
    cli("fit", f"--config={EXAMPLES}/miniature_classification.yaml", f"--data.root={boots}", *quick, *few)
    assert len(list_pool_images("demo/synth_pool")) == 3 + 6


@pytest.mark.parametrize("name", ["bccd", "tiny_coco"])
def test_real_data_fits_and_second_run_generates_nothing(cli, shared_data, name):
    args = [f"--config={EXAMPLES}/miniature_detection.yaml", f"--data.root={shared_data / name}"]
    args += [
        "--data.train_fraction=0.2",
        "--data.expansion=1.1",
        "--data.generator.num_inference_steps=2",
        "--trainer.accelerator=cpu",
    ]
    cli("fit", *args, "--trainer.max_epochs=1", "--trainer.limit_val_batches=1")
    assert list_pool_images("demo/synth_pool")
    assert "Generated 0 images" in cli("generate", *args)
