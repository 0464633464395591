"""Runs the manual's code, with the miniature in place of each default model and with shortened training."""

import json
import re
import runpy
import shlex
import shutil
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import yaml
from lightning import Trainer
from PIL import Image

import lightning_synth
from lightning_synth import miniature, reports
from lightning_synth.cli import main
from lightning_synth.data import read_dataset, write_dataset
from lightning_synth.datamodules import classification, detection
from lightning_synth.perception.trainable import build_detector
from lightning_synth.tasks.classifiers import build_classifier

ROOT = Path(__file__).parents[1]
CODE_BLOCK = re.compile(r"^```(python|bash)\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if CODE_BLOCK.search(page.read_text())]
FAST_SETTINGS = {"num_inference_steps": 2, "guidance_scale": 1}
FAST_ARGUMENTS = {
    "adapt": ["--lora.max_steps=1"],
    "compare": ["--steps=1", "--seeds=2"],
    "report": ["--feature_model=null"],
}


def create_small_recon(backbone=None, **settings):
    return miniature.recon(backbone=backbone, **FAST_SETTINGS | settings)


def create_small_bob(model=None, **settings):
    return miniature.bob(model=model, **FAST_SETTINGS | {"lora": replace(miniature.LORA, max_steps=1)} | settings)


@pytest.fixture
def miniature_defaults(monkeypatch):
    for module in (lightning_synth, detection):
        monkeypatch.setattr(module, "ReCon", create_small_recon)
    for module in (lightning_synth, classification, detection):
        monkeypatch.setattr(module, "BOB", create_small_bob)
    monkeypatch.setattr(
        "lightning_synth.tasks.detection.build_detector", lambda _, *args: build_detector("tiny", *args)
    )
    monkeypatch.setattr(
        "lightning_synth.tasks.classification.build_classifier", lambda _, *args: build_classifier("tiny", *args)
    )
    limits = {"max_epochs": 2, "limit_train_batches": 1, "limit_val_batches": 1, "accelerator": "cpu"}
    monkeypatch.setattr("lightning.Trainer", lambda **settings: Trainer(**settings | limits))
    monkeypatch.setattr(reports, "write_report", partial(reports.write_report, feature_model=None))
    monkeypatch.setattr(reports, "load_feature_model", lambda name: lambda images: torch.rand(len(images), 4))


@pytest.fixture
def input_files():
    """Create the files that the manual's code reads."""
    miniature.write_scenes("data/coco", train=4, val=2)
    miniature.write_classes("data/aircraft", train=5, val=1)
    Image.open(min(Path("data/coco/train").iterdir())).save("photo.jpg")
    shutil.copytree(ROOT / "callbacks", "callbacks")
    shutil.copytree(min(ROOT.glob("tests/pool/format_1/pool/shade-*")), "synth_pool/recon-55600c8614e30ae6")
    for year in ("VOC2007", "VOC2012"):
        write_dataset(read_dataset("data/coco"), f"VOCdevkit/{year}", "voc")
        for split, voc_split in (("train", "trainval"), ("val", "test")):
            Path(f"VOCdevkit/{year}/ImageSets/Main/{split}.txt").rename(
                f"VOCdevkit/{year}/ImageSets/Main/{voc_split}.txt"
            )
    for name, task, root in (("run", "detection", "coco"), ("few_shot", "classification", "aircraft")):
        config = yaml.safe_load((ROOT / f"examples/miniature_{task}.yaml").read_text())
        config["trainer"] = {"max_epochs": 2, "accelerator": "cpu", "enable_progress_bar": False}
        config["data"]["init_args"] |= {"root": f"data/{root}", "pool_dir": "synth_pool"}
        config["data"]["init_args"]["generator"]["init_args"] = FAST_SETTINGS
        Path(f"{name}.yaml").write_text(yaml.safe_dump(config))


@pytest.mark.usefixtures("miniature_defaults", "input_files")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_blocks_run(page):
    namespace, has_skipped_block = {}, False
    for language, code in CODE_BLOCK.findall(page.read_text()):
        if "import albumentations" in code and not find_spec("albumentations"):
            has_skipped_block = True
        elif language == "python":
            exec(re.sub(r"(new_objects|images_per_class)=100\b", r"\1=2", code), namespace)
        for line in code.splitlines() if language == "bash" else ():
            program, *args = shlex.split(line, comments=True)
            assert program == "lightning-synth"
            main([*args, *FAST_ARGUMENTS.get(args[0], ())])
    if has_skipped_block:
        pytest.skip("The blocks that need albumentations did not run. The others passed.")


def test_custom_generator_example_writes_a_pool_and_a_report():
    runpy.run_path(ROOT / "examples/own_generator.py", run_name="__main__")
    assert len(list(Path("synth_pool").glob("fog-*/samples/*/*.png"))) == 32 + 8
    assert "data:image" in Path("demo/fog.html").read_text()


@pytest.mark.slow
def test_the_notebook_runs():
    import nbclient
    import nbformat

    notebook = nbformat.read(ROOT / "examples/tour.ipynb", as_version=4)
    notebook.cells[1].source += "\nSCENES, STEPS = 4, 2"
    nbclient.NotebookClient(notebook, timeout=300).execute()
    outputs = json.dumps([cell.get("outputs") for cell in notebook.cells])
    assert "image/png" in outputs
    assert "ReCon + pasting" in outputs
