"""Copies of a held-out image never train, and images that are only similar are not treated as copies."""

import errno
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageEnhance
from split_support import create_image, create_smooth_image

from lightning_synth import SynthError
from lightning_synth.data import Record, read_dataset

COPY_TRANSFORMS = {
    "recompressed": (lambda image: image, "jpg", 40),
    "halved": (lambda image: image.resize((80, 60)), "png", 0),
    "halved and recompressed": (lambda image: image.resize((80, 60), Image.Resampling.BILINEAR), "jpg", 70),
    "enlarged": (lambda image: image.resize((400, 300)), "webp", 70),
    "stretched": (lambda image: image.resize((128, 128), Image.Resampling.NEAREST), "jpg", 85),
    "mirrored": (lambda image: image.transpose(Image.Transpose.FLIP_LEFT_RIGHT), "jpg", 85),
    "rotated": (lambda image: image.transpose(Image.Transpose.ROTATE_90), "bmp", 0),
}


def add_copies(project, records):
    return [
        project.add_image(f"{record.file.stem} {name}.{suffix}", transform(record.load()), quality=quality)
        for record in records
        for name, (transform, suffix, quality) in COPY_TRANSFORMS.items()
    ]


def augment_image(image):
    width, height = image.size
    image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT).rotate(12, Image.Resampling.BILINEAR)
    return ImageEnhance.Brightness(image.crop((10, 8, width - 10, height - 5))).enhance(1.2)


@pytest.mark.parametrize("split", ["val", "test"])
def test_copy_of_held_out_image_never_trains(project, split):
    originals = [project.add_image(f"{index}.png", create_image(index)) for index in range(9)]
    copies = add_copies(project, originals[:3])
    splits = project.split_records(originals[4:] + copies, **{"val": originals[3:4]} | {split: originals[:3]})
    assert (splits.records["train"], splits.excluded) == (originals[4:], copies)
    assert "21 training images are also validation or test images" in splits.warnings[0]
    assert f"0 enlarged.webp (matching {originals[0].file})" in splits.warnings[0]


def test_random_split_keeps_copies_with_their_original(project):
    originals = [project.add_image(f"{index}.png", create_image(index)) for index in range(10)]
    splits = project.split_records(originals + add_copies(project, originals), val_fraction=0.5).records
    train, val = ({record.file.name[0] for record in splits[name]} for name in ("train", "val"))
    assert train.isdisjoint(val)
    assert (len(splits["train"]), len(splits["val"])) == (40, 40)


def test_equal_pixels_are_found_among_more_images_than_one_leaf_has(project):
    rng = np.random.default_rng(0)
    images = [Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8)) for _ in range(1200)]
    records = [Record(project.path / str(index), pixels=image.copy) for index, image in enumerate(images)]
    train, val = records[:600], records[600:]
    val += [project.add_image(f"{index}.bmp", images[index]) for index in range(5)]
    val += [project.add_image(f"{index}.png", images[index].rotate(180)) for index in range(5, 10)]
    assert project.split_records(train, val).records["train"] == train[10:]


@pytest.mark.parametrize("create", [create_image, create_smooth_image])
def test_roboflow_versions_of_held_out_image_never_train(project, create):
    val = [project.add_image(f"p{index}_jpg.rf.a.jpg", create(index)) for index in range(3)]
    val += [project.add_image(f"image_jpg.rf.a{index}.jpg", create(index)) for index in (3, 4)]
    versions = [
        project.add_image(record.file.name.replace(".rf.a", ".rf.b"), augment_image(record.load())) for record in val
    ]
    distinct = [project.add_image(f"image_jpg.rf.c{index}.jpg", create(index)) for index in range(5, 11)]
    assert project.split_records(versions + distinct, val).records["train"] == distinct


@pytest.mark.parametrize("create", [create_image, create_smooth_image])
@pytest.mark.parametrize("stem", ["{}_jpg", "IMG_{:04}_JPG"])
def test_distinct_images_with_one_roboflow_name_all_train(project, create, stem):
    val, train = (
        [project.add_image(f"{stem.format(index)}.rf.{source}.jpg", create([source, index])) for index in range(5)]
        for source in range(2)
    )
    assert project.split_records(train, val).records["train"] == train


def test_frequent_roboflow_name_is_not_one_group(project):
    records = [project.add_image(f"image_jpg.rf.{index}.jpg", create_image(index)) for index in range(15)]
    splits = project.split_records(records).records
    assert 2 <= len(splits["val"]) == 15 - len(splits["train"]) <= 4


def test_plain_surfaces_are_distinguished_by_their_noise(project):
    rng = np.random.default_rng(0)
    images = [Image.fromarray(rng.normal(120, 3, (96, 96)).astype(np.uint8)) for _ in range(6)]
    records = [project.add_image(f"{index}.png", image) for index, image in enumerate(images)]
    train = [*records[2:], project.add_image("copy.jpg", images[0], quality=90)]
    assert project.split_records(train, records[:2]).records["train"] == records[2:]


def test_same_box_on_different_noise_is_not_a_copy(project):
    rng, records = np.random.default_rng(0), []
    for index in range(6):
        image = Image.fromarray(rng.integers(110, 130, (80, 100, 3), np.uint8))
        image.paste("red", (10, 20, 40, 60))
        records.append(project.add_image(f"{index}.png", image, [[10, 20, 40, 60]]))
    train = [*records[2:], *add_copies(project, records[:1])[:1]]
    assert project.split_records(train, records[:2]).records["train"] == records[2:]


def test_readable_image_is_decoded_once_and_corrupt_one_is_retried(project, monkeypatch):
    records = [project.add_image(f"{index}.jpg", create_image(index)) for index in range(7)]
    records[0].file.write_bytes(records[0].file.read_bytes()[:200])
    assert project.split_records(records[:4], records[4:6]).records["train"] == records[:4]
    opened_files, open_image = [], Image.open
    monkeypatch.setattr(Image, "open", lambda file, **options: opened_files.append(file) or open_image(file, **options))
    project.split_records(records[:4], records[4:])
    assert set(opened_files) == {records[0].file, records[6].file}


@pytest.mark.parametrize("successful_read_count", [0, 1])
def test_transient_read_error_is_raised_and_not_cached(project, monkeypatch, successful_read_count):
    train = [project.add_image(f"{index}.png", create_image(index)) for index in range(3)]
    val = [project.add_image("copy.jpg", create_image(0).resize((80, 60)))]
    remaining_reads, open_image = iter(range(successful_read_count)), Image.open

    def open_or_fail(file, **options):
        if file == val[0].file and next(remaining_reads, None) is None:
            raise OSError(errno.EMFILE, "Too many open files")
        return open_image(file, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Image, "open", open_or_fail)
        with pytest.raises(SynthError, match=r"copy\.jpg.*Too many open files"):
            project.split_records(train, val)
    assert project.split_records(train, val).records["train"] == train[1:]


@pytest.mark.parametrize("name", ["roboflow_coco_chess", "roboflow_yolo_potato"])
def test_real_images_with_one_camera_or_one_name_all_train(shared_data, project, name):
    splits = read_dataset(shared_data / name).splits
    assert project.split_records(**splits).records["train"] == splits["train"]


def test_copy_is_found_among_real_images_of_a_fixed_camera(shared_data, project):
    splits = read_dataset(shared_data / "roboflow_coco_chess").splits
    train, test = splits["train"], splits["test"]
    copies = [
        project.add_image(f"{index}.jpg", record.load().resize((416, 416)), quality=60)
        for index, record in enumerate(test)
    ]
    copies.append(replace(test[0], file=shutil.copy(test[0].file, project.path / "same.jpg")))
    assert project.split_records(train + copies, splits["val"], test).records["train"] == train


def test_images_that_cannot_be_loaded_are_reported_before_training(project):
    (exif := Image.Exif())[0x0112] = 6
    rotated, transposed, resized = (
        replace(project.add_image(f"{index}.jpg", create_image(index), **options), size=size)
        for index, (size, options) in enumerate([((120, 160), {"exif": exif}), ((120, 160), {}), ((80, 60), {})])
    )
    (warning,) = project.split_records([rotated, transposed], [resized]).warnings
    assert warning.startswith("2 images cannot be loaded")
    assert str(transposed.file) in warning
