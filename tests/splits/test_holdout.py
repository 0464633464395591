"""The size of a drawn split, and its stability when images are added."""

import hashlib
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from split_support import create_image, get_names

from lightning_synth.data import Record
from lightning_synth.pool import Hashes


def create_noise_image(seed):
    return Image.frombytes("RGB", (12, 12), hashlib.shake_128(str(seed).encode()).digest(432))


def create_classification_records(count, classes=(0, 1, 2), name="{}_{}"):
    """The images are in memory, so that their hashes do not depend on an encoder's version."""
    return [
        Record(Path(name.format(class_id, index)), label=label, pixels=create_noise_image(100 * class_id + index).copy)
        for label, class_id in enumerate(classes)
        for index in range(count)
    ]


def create_detection_records(count):
    """Class 0 is common, class 1 is rare, and only the first image has class 2."""
    return [
        Record(
            Path(str(index)),
            size=(12, 12),
            boxes=np.array([[1, 1, 9, 9]], np.float32),
            labels=np.array([2 if index == 0 else index % 5 == 0], np.int64),
            crowd=np.zeros(1, bool),
            pixels=create_noise_image(index).copy,
        )
        for index in range(count)
    ]


def assert_stable(project, versions, **settings):
    train, val = set(), set()
    for records in versions:
        splits = project.split_records(records, val_fraction=0.4, **settings).records
        assert splits == project.split_records(records, val_fraction=0.4, **settings).records
        assert train.isdisjoint(get_names(splits["val"]))
        assert val <= get_names(splits["val"])
        train, val = train | get_names(splits["train"]), get_names(splits["val"])
    assert val


@pytest.mark.parametrize(("count", "fraction"), [(8, 0.2), (12, 0.5), (30, 0.1), (100, 0.2)])
@pytest.mark.parametrize("task", ["detection", "classification"])
def test_validation_size_is_near_the_fraction_for_every_seed(project, task, count, fraction):
    is_detection = task == "detection"
    records = create_detection_records(count) if is_detection else create_classification_records(count // 2, (0, 1))
    draws = [project.split_records(records, val_fraction=fraction, seed=seed).records for seed in range(12)]
    assert max(abs(len(splits["val"]) - fraction * count) for splits in draws) <= 1
    assert {len(splits["train"] + splits["val"]) for splits in draws} == {count}
    assert len({frozenset(splits["val"]) for splits in draws}) > 4


def test_validation_size_follows_a_growing_data_set(project):
    records = create_detection_records(40)
    for count in range(5, 40, 3):
        assert abs(len(project.split_records(records[:count]).records["val"]) - 0.2 * count) <= 1


@pytest.mark.parametrize("settings", [{}, {"shots": 2}, {"imbalance": 4}], ids=str)
@pytest.mark.parametrize("name", ["{}_{}", "{}_{}_jpg.rf.0"])
def test_adding_images_or_a_class_moves_no_image(project, settings, name):
    versions = [create_classification_records(count, (1, 2, 3), name) for count in (2, 3, 6, 12)]
    versions.append(create_classification_records(12, (0, 1, 2, 3), name))
    for seed in range(2):
        assert_stable(project, versions, seed=seed, **settings)


def test_image_that_was_restored_for_its_class_never_validates(project):
    records = create_detection_records(24)
    records[20:] = [replace(record, labels=np.array([2])) for record in records[20:]]
    for seed in range(8):
        assert_stable(project, [records[:6], records[:20], records], seed=seed)


def test_class_whose_training_images_are_removed_takes_one_from_validation(project):
    splits = project.split_records(create_classification_records(6), val_fraction=0.4).records
    remaining = splits["val"] + [record for record in splits["train"] if record.label]
    assert [record.label for record in project.split_records(remaining, val_fraction=0.4).records["train"]].count(
        0
    ) == 1


def test_new_copy_joins_the_side_of_its_original(project):
    originals = [project.add_image(f"image_{index}.png", create_image(index)) for index in range(12)]
    before = project.split_records(originals, val_fraction=0.4).records
    copies = {record: project.add_image(record.file.name[6:], record.load().resize((80, 60))) for record in originals}
    after = project.split_records([*originals, *copies.values()], val_fraction=0.4).records
    for name in ("train", "val"):
        assert set(after[name]) == {*before[name], *map(copies.get, before[name])}


# As version 0.1.0 drew them.
RELEASED_SPLITS = [
    (
        create_classification_records(6),
        {},
        "0_3 0_0 0_4 0_5 0_1 1_2 1_5 1_4 1_0 1_3 2_3 2_0 2_5 2_4",
        "0_2 1_1 2_2 2_1",
    ),
    (
        create_classification_records(6),
        {"val_fraction": 0.4, "seed": 1, "shots": 2},
        "0_3 0_1 1_5 1_1 2_5 2_3",
        "1_3 1_2 0_2 2_0",
    ),
    (
        create_classification_records(8),
        {"seed": 2, "imbalance": 3},
        "0_6 0_7 0_4 0_5 0_2 0_3 0_0 1_0 1_5 2_4",
        "0_1 1_1 2_1",
    ),
    (create_detection_records(16), {}, "0 1 3 4 5 7 9 10 12 13 14 15", "2 6 8 11"),
    (create_detection_records(16), {"val_fraction": 0.7, "seed": 1}, "5 7 11 12 0", "1 2 3 4 6 8 9 10 13 14 15"),
    (create_detection_records(16), {"val_fraction": 0.4, "seed": 2, "shots": 2}, "0 10 5 7 6", "1 2 9 11 13"),
]


@pytest.mark.parametrize(("records", "settings", "train", "val"), RELEASED_SPLITS)
def test_pool_of_the_first_release_keeps_its_split(project, records, settings, train, val):
    project.pool_dir.mkdir()
    (project.pool_dir / "hashes.json").write_text(
        json.dumps(dict(enumerate(Hashes(project.pool_dir).hash_images(records))))
    )
    project.split_records(records, seed=9)  # The first release may have used several seeds.
    for _ in range(2):
        splits = project.split_records(records, **settings).records
        assert [record.file.name for record in splits["train"]] == train.split()
        assert get_names(splits["val"]) == set(val.split())


def test_pool_of_this_release_does_not_prevent_the_size_correction(project):
    records = [project.add_image(f"{index}.png", create_noise_image(index)) for index in range(8)]
    (hashes := Hashes(project.pool_dir)).hash_images(records)
    hashes.save()
    sizes = {len(project.split_records(records, seed=seed, read_only=True).records["val"]) for seed in range(20)}
    assert sizes == {1, 2}
