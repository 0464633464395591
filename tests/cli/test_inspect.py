"""The `inspect` command."""

import json
import re
import shutil
from pathlib import Path

import pytest
from PIL import Image
from support import list_pool_images, read_directory

from lightning_synth import miniature

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"


def test_stored_and_missing_samples_are_counted_and_nothing_is_written(cli, config):
    def get_counts(*args):
        (pool,) = json.loads(cli("inspect", config, "--json", *args))["pools"]
        return [pool[name] for name in ("kept", "rejected", "damaged", "to_generate")]

    output = cli("inspect", "-c", "run.yaml", "--data.train_fraction=0.5")
    assert all(text in output for text in ("Format: coco", "6 train, 4 val", "To generate: 12 images"))
    assert not Path("synth_pool").exists()
    cli("generate", config)
    assert "Nothing is left to generate" in cli("inspect", config)

    first, second, *_ = list_pool_images()
    cli("reject", first)
    second.write_bytes(b"")
    before = read_directory("synth_pool")
    assert (get_counts(), get_counts("--data.expansion=4")) == ([22, 1, 1, 2], [22, 1, 1, 14])
    assert "1: rejected by hand" in cli("inspect", config)
    assert read_directory("synth_pool") == before
    first.unlink()
    assert get_counts() == [22, 0, 1, 2]


@pytest.mark.parametrize(
    ("option", "line"),
    [("--data.mode=online", "24 images in every epoch"), ("--data.expansion=1", "generates nothing")],
)
def test_config_without_a_pool_is_described(cli, config, option, line):
    assert line in cli("inspect", config, option)


def test_bob_is_inspected_before_it_has_captions(cli, boots):
    options = [f"--data.root={boots}", "--data.shots=1", "--data.pool_dir=pool", "--data.images_per_class=3", "--json"]
    summary = json.loads(cli("inspect", f"--config={EXAMPLES_DIRECTORY}/miniature_classification.yaml", *options))
    assert [pool["to_generate"] for pool in summary["pools"]] == [3 * summary["images_used"]["train"]]
    assert not Path("pool").exists()


def test_wrapped_generator_is_inspected(cli, config):
    wrapped_generator = {
        "class_path": "lightning_synth.PipelineGenerator",
        "init_args": {"model": str(miniature.MODEL), "num_inference_steps": 4},
    }
    checks = {"detector": {"class_path": "lightning_synth.miniature.Detector"}, "segmenter": None}
    generator = {"class_path": "lightning_synth.recon.Checked", "init_args": {"generator": wrapped_generator, **checks}}
    options = [config, f"--data.generator={json.dumps(generator)}", "--data.train_fraction=0.1"]
    assert "To generate: 2 images" in cli("inspect", *options)
    cli("generate", *options)
    assert "Stored: 2 kept" in cli("inspect", *options)


def test_missing_config_is_named(get_cli_error):
    assert "absent.yaml" in get_cli_error("inspect", "-c", "absent.yaml")


def test_boxes_with_a_mask_are_counted(cli):
    Path("mixed/labels").mkdir(parents=True)
    Path("mixed/images").mkdir()
    Image.new("RGB", (32, 32)).save("mixed/images/a.png")
    Path("mixed/labels/a.txt").write_text("0 .5 .5 .2 .2\n")
    Path("mixed/classes.txt").write_text("cat")
    assert "With a mask" not in cli("inspect", "mixed")
    Path("mixed/labels/a.txt").write_text("0 .5 .5 .2 .2\n0 .1 .1 .4 .1 .4 .4 .2 .5 .1 .4\n")
    assert re.search(r"(?s)Boxes +2\n.*With a mask +1\n", cli("inspect", "mixed"))


@pytest.mark.filterwarnings("ignore:1 training images are also")
@pytest.mark.parametrize("use_config", [False, True])
def test_problems_that_fit_would_find_are_listed(cli, scenes, use_config):
    train, val = (sorted((scenes / split).iterdir()) for split in ("train", "val"))
    options = [f"--data.root={scenes}", "--data.expansion=1"] if use_config else [scenes]
    assert json.loads(cli("inspect", *options, "--json"))["problems"] == []

    shutil.copy(val[0], train[1])
    train[2].write_bytes(train[2].read_bytes()[:200])
    Image.open(val[1]).resize((50, 40)).save(val[1])
    problems = json.loads(cli("inspect", *options, "--json"))["problems"]
    assert len(problems) == 3
    assert problems[0].startswith(f"{train[2]} cannot be read as an image")
    assert problems[1].startswith(f"{val[1]} is 50x40, but")
    assert problems[2] == f"The training image {train[1]} duplicates the held-out image {val[0]}."
    output = cli("inspect", *options)
    assert all(problem in output for problem in problems)


@pytest.mark.filterwarnings("ignore:No image is left")
@pytest.mark.parametrize("groups", [r"_\d{4}(\d)", r"([0-9])[.]png$", "split_support.get_last_digit"])
@pytest.mark.parametrize("source", ["option", "yaml"])
def test_groups_are_read_from_the_config(cli, groups, source):
    root = miniature.write_scenes(Path("scenes"), train=30, val=0)
    Path("run.yaml").write_text(f"data:\n  init_args:\n    groups: '{groups}'")
    option = f"--data.groups={groups}" if source == "option" else "--config=run.yaml"
    summary = json.loads(cli("inspect", f"--data.root={root}", option, "--data.val_fraction=0.04", "--json"))
    assert summary["images_used"] == {"train": 27, "val": 3, "test": 0}
