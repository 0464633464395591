import shutil

import pytest
from PIL import Image
from split_support import get_names
from support import Noise

from lightning_synth import BOBFewShotDataModule, SynthError, miniature


def create_data(root, **options):
    return BOBFewShotDataModule(root, Noise(), **{"images_per_class": 4, "image_size": 32} | options)


@pytest.fixture
def unsplit_root(tmp_path):
    return miniature.write_classes(tmp_path / "all", train=20, val=0) / "train"


def test_shots_follow_the_seed_and_never_validate(unsplit_root):
    data = create_data(unsplit_root, shots=5)
    assert data.class_counts == [5] * 6
    assert {record.label for record in data.splits["val"]} == set(range(6))
    shots = get_names(data.splits["train"])
    assert not shots & get_names(data.splits["val"])
    assert (
        shots
        == get_names(create_data(unsplit_root, shots=5).splits["train"])
        < get_names(create_data(unsplit_root, shots=6).splits["train"])
    )
    assert shots != get_names(create_data(unsplit_root, shots=5, seed=1).splits["train"])


@pytest.mark.parametrize("shots", [None, 5])
def test_copies_of_an_image_stay_on_one_side(unsplit_root, shots):
    for path in list(unsplit_root.rglob("*.png")):
        shutil.copy(path, path.with_name(f"copy_{path.name}"))
    splits = create_data(unsplit_root, shots=shots).splits
    train, val = ({record.file.read_bytes() for record in splits[name]} for name in ("train", "val"))
    assert val
    assert not train & val


def test_class_without_validation_is_named(unsplit_root):
    for path in sorted((unsplit_root / "oak_boot").iterdir())[5:]:
        path.unlink()
    with pytest.warns(UserWarning, match="validate these classes: oak_boot."):
        assert create_data(unsplit_root, shots=5).class_counts == [5] * 6


def test_long_tail_of_two_classes(unsplit_root):
    for directory in sorted(unsplit_root.iterdir())[2:]:
        shutil.rmtree(directory)
    assert create_data(unsplit_root, imbalance=10, val_fraction=0).class_counts == [20, 2]


def test_too_few_images_names_the_class(boots):
    min((boots / "train/elm_boot").iterdir()).unlink()
    with pytest.raises(SynthError, match="'elm_boot' has 2 distinct training images, not 3"):
        create_data(boots, shots=3).prepare_data()
    for path in (boots / "train/elm_boot").iterdir():
        path.unlink()
    with pytest.raises(SynthError, match="elm_boot"):
        create_data(boots).prepare_data()


def get_pixels(records):
    return {record.load().tobytes() for record in records}


def get_roboflow_names(records):
    return {record.file.name.partition(".rf.")[0] for record in records}


@pytest.mark.parametrize("suffix", [".png", ".bmp"])
def test_reencoded_validation_image_never_trains(boots, suffix):
    for path in (boots / "val").rglob("*.png"):
        Image.open(path).save(boots / "train" / path.parent.name / f"reencoded_{path.stem}{suffix}", compress_level=0)
    with pytest.warns(UserWarning, match="12 training images are also"):
        assert len(BOBFewShotDataModule(boots).splits["train"]) == 18


@pytest.mark.parametrize("shots", [None, 1])
def test_random_split_separates_neither_copies_nor_roboflow_versions(tmp_path, shots):
    root = miniature.write_classes(tmp_path, train=8, val=0) / "train"
    for path in list(root.rglob("*.png")):
        image = Image.open(path)
        image.save(path.with_name(f"{path.stem}_png.rf.0.png"))
        image.rotate(90).save(path.with_name(f"{path.stem}_png.rf.1.png"))
        image.save(path.with_suffix(".bmp"))
        path.unlink()
    splits = BOBFewShotDataModule(root, shots=shots, val_fraction=0.4).splits
    assert len(splits["val"]) > 10
    assert not get_pixels(splits["train"]) & get_pixels(splits["val"])
    assert not get_roboflow_names(splits["train"]) & get_roboflow_names(splits["val"])
