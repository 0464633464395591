"""The first release wrote `released/defaults`, with `BOB()` and `miniature.bob()` as they were then.

The miniature replaced the default models, whose names are in the keys. The adapters' weights are omitted.
"""

import shutil
from pathlib import Path

import pytest
from support import create_format_1_bob, load_first_epoch, read_directory

from lightning_synth import BOB, BOBFewShotDataModule, Paste, SyntheticCocoDataModule, miniature
from lightning_synth.diffusion.adapters import ADAPTER_FILE

RELEASED = Path(__file__).with_name("released")


class LoadCalled(BaseException):
    pass


@pytest.mark.parametrize("generator", [create_format_1_bob, miniature.bob])
def test_first_release_pool_captions_and_adapter_open(generator, monkeypatch):
    def make_datamodule(**options):
        settings = {"descriptor": "boot", "val_fraction": 0, "image_size": 32, "return_origin": True}
        return BOBFewShotDataModule(RELEASED / "classes", generator(), **settings | options)

    def read_stored_files():
        return {directory: read_directory(directory) for directory in Path("synth_pool").glob("*-*")}

    def load(bob, workspace):
        raise LoadCalled

    shutil.copytree(RELEASED / "defaults", "synth_pool")
    for directory in Path("synth_pool").glob("lora-*"):
        (directory / ADAPTER_FILE).touch()
    before = read_stored_files()
    monkeypatch.setattr(BOB, "load", load)

    for mode in ("read_only", "cache"):
        assert any(
            is_synthetic for _, is_synthetic, _ in load_first_epoch(make_datamodule(images_per_class=1, mode=mode))
        )
    with pytest.raises(LoadCalled):
        make_datamodule(images_per_class=2).generate()
    assert read_stored_files() == before


def test_former_default_arguments_open_first_release_new_objects():
    stored = RELEASED.parents[1] / "pool/format_1/boxes"  # Keys hash file bytes, which vary with Pillow's version.
    data = SyntheticCocoDataModule(stored, val_fraction=0, expansion=1, paste=Paste(100, create_format_1_bob()))
    assert [synthetic_set.pool.directory.name for synthetic_set in data.create_unfilled_dataset().sets] == [
        "newobjects-b9e214e0ff8a52cd"
    ]
