"""Splits that the last release without a manifest recorded. Its files are in `released/`."""

import json
import os
import shutil

import diskcache
import pytest
from released_splits import (
    CHECKPOINT_SCENARIO,
    RELEASED_DIRECTORY,
    SCENARIOS,
    CountingModule,
    create_data,
    create_trainer,
    get_split_names,
    write_dataset,
)
from support import create_noise_data

from lightning_synth import SynthError
from lightning_synth.callbacks import RefreshPool

pytestmark = pytest.mark.filterwarnings("ignore:No image is left")

EXPECTED = json.loads((RELEASED_DIRECTORY / "expected.json").read_text())
CHECKPOINT = RELEASED_DIRECTORY / "model.ckpt"


def write_last_version(root, name):
    layout, counts, _ = SCENARIOS[name]
    write_dataset(root, layout, counts[-1])


def store_log_in_host_cache(name):
    log = RELEASED_DIRECTORY / EXPECTED[name]["log"]
    with diskcache.Cache(os.environ["LIGHTNING_SYNTH_CACHE"]) as cache:
        cache.set(f"trained-1/{log.stem.removeprefix('trained-')}", log.read_bytes())


@pytest.mark.parametrize("location", ["pool_dir", "host cache"])
@pytest.mark.parametrize("name", SCENARIOS)
def test_recorded_split_carries_over_to_the_manifest(tmp_path, monkeypatch, name, location):
    write_last_version(root := tmp_path / "data", name)
    (pool_dir := tmp_path / "pool").mkdir()
    if location == "pool_dir":
        shutil.copy(RELEASED_DIRECTORY / EXPECTED[name]["log"], pool_dir)
    else:
        store_log_in_host_cache(name)
    expected = {split: EXPECTED[name][split] for split in ("train", "val")}
    assert get_split_names(create_data(root, name, pool_dir=pool_dir, mode="read_only")) == expected
    assert get_split_names(create_data(root, name, pool_dir=pool_dir)) == expected

    (pool_dir / EXPECTED[name]["log"]).unlink(missing_ok=True)
    monkeypatch.setenv("LIGHTNING_SYNTH_CACHE", str(tmp_path / "empty cache"))
    assert get_split_names(create_data(root, name, pool_dir=pool_dir)) == expected


@pytest.mark.parametrize("name", ["stills_seed_1", "stills_too_few", "classes_grown", "shots_grown"])
def test_logged_images_do_not_validate_after_images_are_added(tmp_path, name):
    write_dataset(root := tmp_path / "data", SCENARIOS[name][0], 45)
    pool_dir = shutil.copytree(RELEASED_DIRECTORY, tmp_path / "pool")
    data = create_data(root, name, pool_dir=pool_dir)
    val = get_split_names(data)["val"].split()
    assert set(val).isdisjoint(EXPECTED[name]["train"].split())
    assert abs(len(val) - 45 * data.val_fraction) <= 1


def test_host_log_of_another_data_set_is_ignored(tmp_path):
    write_dataset(root := tmp_path / "data", "clip", 20)
    expected = get_split_names(create_data(root, "clip", pool_dir="first"))
    store_log_in_host_cache("clip")
    assert get_split_names(create_data(root, "clip", pool_dir="second")) == expected


@pytest.mark.parametrize("mode", ["cache", "read_only"])
@pytest.mark.parametrize("stage", ["validate", "fit"])
def test_checkpoint_alone_restores_its_split(tmp_path, stage, mode):
    write_last_version(root := tmp_path / "data", CHECKPOINT_SCENARIO)
    data, module = create_data(root, CHECKPOINT_SCENARIO, mode=mode), CountingModule()
    assert len(data.splits["val"]) == 3
    getattr(create_trainer(max_epochs=2), stage)(module, datamodule=data, ckpt_path=CHECKPOINT)
    assert module.val_count == 1
    assert get_split_names(data).items() <= EXPECTED[CHECKPOINT_SCENARIO].items()


def test_checkpoint_split_is_recorded_for_a_second_fit_with_refreshes(tmp_path):
    write_last_version(root := tmp_path / "data", CHECKPOINT_SCENARIO)

    def resume():
        data = create_noise_data(root, **SCENARIOS[CHECKPOINT_SCENARIO][2])
        (trainer := create_trainer(max_epochs=2)).callbacks.append(RefreshPool())
        trainer.fit(CountingModule(), data, ckpt_path=CHECKPOINT)
        return get_split_names(data)

    with pytest.raises(SynthError, match="Run `fit` again"):
        resume()
    assert resume().items() <= EXPECTED[CHECKPOINT_SCENARIO].items()


def test_checkpoint_is_rejected_for_another_seed(tmp_path):
    write_last_version(root := tmp_path / "data", CHECKPOINT_SCENARIO)
    with pytest.raises(SynthError, match="has trained on"):
        create_trainer().validate(CountingModule(), create_data(root, CHECKPOINT_SCENARIO, seed=0), CHECKPOINT)
