"""A pool and a checkpoint as format 1 wrote them, and a pool of format 2.

If these fail, users' pools would be regenerated or their runs would not resume. Undo the change, or raise
`FORMAT` and add a pool beside this one.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import create_format_1_bob, read_directory
from torchvision.transforms import v2

from lightning_synth import (
    GLIGEN,
    BackgroundInpainting,
    BOBFewShotDataModule,
    Generator,
    PlainControlNet,
    ReCon,
    Sample,
    SDEdit,
    SyntheticCocoDataModule,
    miniature,
)

PINNED = Path(__file__).with_name("format_1")
STATE = {
    "next_batch": [0, 0],
    "slots": {
        "layout": "aec7b78832c539adc9aa51a0f6be9f2a",
        "numbers": [0, 0],
        "filled_in": [0, 0],
        "latest": [0, 0],
    },
}
KEYS = {
    "recon-4ca23e2a69a17ace": ReCon,
    "recon-60e52d3743d4b503": lambda: ReCon(GLIGEN(), speed="fast"),
    "bob-18b17489d555de15": create_format_1_bob,
    "plaincontrolnet-9249da4461d754e6": PlainControlNet,
    "sdedit-75a8c0bd04a16f05": SDEdit,
    "backgroundinpainting-fc78cc87ebdc261f": BackgroundInpainting,
    "recon-8a3a757fc7702e6a": miniature.recon,
    "bob-2d81b4973e057ddf": miniature.bob,
}


class Shade(Generator):
    """Generates a half black, half gray image whose gray level encodes the seed. The larger source's is a JPEG."""

    def __init__(self, captions=""):
        self.captions = captions

    def recipe(self):
        return {"strength": 0.5}

    def hash_editable_files(self, workspace):
        return self.captions

    def generate(self, requests):
        samples = []
        for request in requests:
            width, height = request.source.record.frame
            image = Image.new("RGB", (width, height))
            image.paste((50 + request.seed % 200,) * 3, (0, 0, width // 2, height))
            samples.append(Sample(image, {"prompt": "grey"}))
        return samples


class Corner(Shade):
    """Provides labels with each sample, which requires format 2."""

    def generate(self, requests):
        image = Image.linear_gradient("L").resize((8, 6)).convert("RGB")
        return [
            Sample(image, boxes=[[1, 2, 4, 6]], labels=[0], masks=[np.tri(6, 8, -1) * (np.arange(8) % 4 > 0)])
            for _ in requests
        ]


def create_detection_data(generator=None, **options):
    return SyntheticCocoDataModule(
        PINNED / "boxes", generator or Shade(), val_fraction=0, train_transform=v2.Identity(), **options
    )


def create_classification_data(**options):
    options |= {"images_per_class": 1, "val_fraction": 0, "return_origin": True}
    return BOBFewShotDataModule(PINNED / "classes", Shade("edited"), train_transform=v2.Identity(), **options)


def read_gray_levels(data):
    ((images, targets),) = data.train_dataloader()
    pairs = zip(images, targets, strict=True)
    return {target["image_id"]: round(255 * image[0, 0, 0].item()) for image, target in pairs if target["is_synthetic"]}


def read_layout(directory):
    files = {path: data for path, data in read_directory(directory).items() if path.name != "hashes.json"}
    encoder_dependent = {"bytes": 0, "crc32": 0}
    return {path: path.suffix == ".json" and json.loads(data) | encoder_dependent for path, data in files.items()}


@pytest.fixture
def read_only_options(tmp_path):
    return {"mode": "read_only", "pool_dir": shutil.copytree(PINNED / "pool", tmp_path / "pool")}


def test_a_format_1_pool_serves_all_samples(read_only_options):
    assert read_gray_levels(create_detection_data(**read_only_options)) == {1: 199, 2: 218}
    ((images, labels, is_synthetic),) = create_classification_data(**read_only_options).train_dataloader()
    served = zip(labels[is_synthetic].tolist(), (255 * images[is_synthetic, 0, 0, 0]).round().tolist(), strict=True)
    assert dict(served) == {0: 60, 1: 127}
    assert read_directory(read_only_options["pool_dir"]) == read_directory(PINNED / "pool")


def test_a_new_pool_has_the_same_files_and_records():
    create_detection_data().generate(variants=2)
    create_classification_data().generate()
    assert read_layout("synth_pool") == read_layout(PINNED / "pool")
    assert read_gray_levels(create_detection_data()) == {1: 199, 2: 218}


@pytest.mark.filterwarnings("error:.*differ from the checkpoint")
def test_a_format_1_checkpoint_state_resumes(read_only_options):
    data = create_detection_data(**read_only_options)
    data.prepare_data(), data.train_dataloader()
    assert data.state_dict() == STATE | {"trained_on": ""}

    refreshed = {"numbers": [1, 1], "filled_in": [1, 1], "latest": [1, 1]}
    data.load_state_dict({"next_batch": [1, 0], "slots": STATE["slots"] | refreshed})
    assert read_gray_levels(data) == {1: 86, 2: 232}
    assert data.state_dict()["slots"] == STATE["slots"] | refreshed


@pytest.mark.parametrize("name", KEYS)
def test_the_built_in_generators_keep_their_keys(name):
    assert (
        SyntheticCocoDataModule(PINNED / "boxes", KEYS[name](), val_fraction=0).synthetic_set.pool.directory.name
        == name
    )


def test_the_seed_is_in_the_key_even_if_the_recipe_omits_it():
    first, second = create_detection_data(), create_detection_data()
    second.generator.seed = 1
    assert read_gray_levels(first) != read_gray_levels(second)


def test_a_pool_with_sample_annotations_has_format_2():
    pinned = PINNED.with_name("format_2")
    ((_, targets),) = create_detection_data(Corner(), mode="read_only", pool_dir=pinned).train_dataloader()
    assert [target["boxes"].tolist() for target in targets if target["is_synthetic"]] == [[[1, 2, 4, 6]]] * 2
    create_detection_data(Corner()).generate()
    assert read_layout("synth_pool") == read_layout(pinned)
    assert json.loads(next(pinned.glob("*/recipe.json")).read_text())["format"] == 2
