"""The optimized loading paths return the same batches as the plain path, and never stale or corrupt data."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import Noise, create_noise_data, get_synthetic_hashes, list_pool_images, load_first_epoch, read_directory
from torchvision import tv_tensors
from torchvision.transforms import v2

from lightning_synth import BOBFewShotDataModule, SynthError


def overwrite_preserving_metadata(path, data):
    """Preserve the size and the modification time, as a restored backup or a failing disk can."""
    status = path.stat()
    assert len(data) == status.st_size
    path.write_bytes(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_every_jpeg_encoding_loads_the_pixels_of_its_record(tmp_path):
    source_image = Image.fromarray(np.random.default_rng(0).integers(256, size=(21, 34, 3), dtype=np.uint8))
    exif = Image.Exif()
    exif[0x0112] = 6
    (directory := tmp_path / "set/val/cat").mkdir(parents=True)
    for index, options in enumerate(
        [{}, {"subsampling": 0}, {"progressive": True}, {"keep_rgb": True}, {"exif": exif}]
    ):
        source_image.save(directory / f"{index}.jpg", **options)
    for mode in ("L", "CMYK"):
        source_image.convert(mode).save(directory / f"{mode}.jpg")
    (directory / "padded.jpg").write_bytes((directory / "0.jpg").read_bytes() + bytes(9))
    shutil.copytree(directory, directory.with_name("dog"))
    data = BOBFewShotDataModule(tmp_path / "set", Noise(), batch_size=1, eval_transform=v2.Identity())
    for (image, _), record in zip(data.val_dataloader(), data.splits["val"], strict=True):
        assert np.array_equal((255 * image[0].permute(1, 2, 0)).round(), record.load())

    (directory / "0.jpg").write_bytes((directory / "0.jpg").read_bytes()[:-99])
    with pytest.raises(SynthError, match=r"0\.jpg .*truncated"):
        list(data.val_dataloader())


@pytest.mark.parametrize(
    "options",
    [
        {"train_transform": v2.RandomResizedCrop(40)},
        {"train_transform": v2.RandomApply([v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5], [0.5])])},
        {"collate_fn": lambda examples: tuple(map(list, zip(*examples, strict=True)))},
    ],
    ids=["bytes", "bytes and floats", "own collate_fn"],
)
def test_workers_change_nothing(scenes, options):
    def load_batches(num_workers):
        data = create_noise_data(scenes, num_workers=num_workers, **options)
        return [*data.train_dataloader(), *data.val_dataloader()]

    for expected, actual in zip(load_batches(0), load_batches(1), strict=True):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
        assert all(image.is_contiguous() for image in actual[0])
        for expected_target, actual_target in zip(expected[1], actual[1], strict=True):
            assert (type(actual_target["boxes"]), vars(actual_target["boxes"])) == (
                tv_tensors.BoundingBoxes,
                vars(expected_target["boxes"]),
            )


def test_albumentations_draws_do_not_depend_on_workers(scenes):
    A = pytest.importorskip("albumentations")
    crop = A.Compose([A.RandomCrop(32, 32)], A.BboxParams("pascal_voc"))
    expected, actual = (
        load_first_epoch(create_noise_data(scenes, train_transform=crop, num_workers=count)) for count in (0, 2)
    )
    assert actual == expected


@pytest.mark.parametrize("changed", ["image", "mask"])
def test_edit_that_preserves_size_and_time_is_detected(scenes, changed):
    path = scenes / "annotations/instances_train.json"
    coco = json.loads(path.read_text())
    x, y, width, height = coco["annotations"][0]["bbox"]
    coco["annotations"][0]["segmentation"] = [[x, y, x + width, y + 0.25, x + width, y + height]]
    path.write_text(json.dumps(coco))
    before, generator = load_first_epoch(create_noise_data(scenes)), Noise()
    if changed == "mask":
        overwrite_preserving_metadata(path, path.read_bytes().replace(b".25,", b".75,", 1))
    else:
        path = min((scenes / "train").iterdir())
        overwrite_preserving_metadata(path, path.read_bytes()[:-1] + b"\0")
    assert (
        len(get_synthetic_hashes(load_first_epoch(create_noise_data(scenes, generator))) - get_synthetic_hashes(before))
        == len(generator.seeds)
        == 2
    )


def test_reformatted_annotation_file_reuses_its_pool(scenes):
    path = scenes / "annotations/instances_train.json"
    coco = json.loads(path.read_text())
    for annotation in coco["annotations"][:6]:
        x, y, width, height = map(int, annotation["bbox"])
        annotation["segmentation"] = [[x, y, x + width, y, x + width, y + height]]
    coco["annotations"][-1]["segmentation"] = [["not", "numbers"]]
    path.write_text(json.dumps(coco))
    before = load_first_epoch(create_noise_data(scenes))
    for annotation in coco["annotations"][:6]:
        annotation["segmentation"] = np.array(annotation["segmentation"], float).tolist()
    for encoding in ("utf-8-sig", "utf-16"):
        path.write_text(json.dumps(coco, indent=2, sort_keys=True), encoding, newline="\r\n")
        assert load_first_epoch(create_noise_data(scenes, mode="read_only")) == before


def test_corruption_that_preserves_size_and_time_never_trains(scenes):
    expected, image = load_first_epoch(create_noise_data(scenes)), list_pool_images()[0]
    overwrite_preserving_metadata(image, image.read_bytes()[:-1] + b"\0")
    with pytest.raises(SynthError, match=f"{image.name} is corrupt"):
        load_first_epoch(create_noise_data(scenes, mode="read_only"))
    with pytest.warns(UserWarning, match="is corrupt"):
        assert len(get_synthetic_hashes(load_first_epoch(create_noise_data(scenes)))) == 23
    assert load_first_epoch(create_noise_data(scenes)) == expected


@pytest.mark.parametrize("cache", ["corrupt", "unusable"])
def test_host_cache_is_optional_and_data_is_not_modified(scenes, cache):
    before, first = read_directory(scenes), load_first_epoch(create_noise_data(scenes))
    directory = Path(os.environ["LIGHTNING_SYNTH_CACHE"])
    shutil.rmtree(directory)
    if cache == "corrupt":
        directory.mkdir()
    (directory / "cache.db" if cache == "corrupt" else directory).write_bytes(b"not a database" * 99)
    assert load_first_epoch(create_noise_data(scenes, mode="read_only")) == first
    assert read_directory(scenes) == before


def test_reading_problems_are_reported_once(scenes):
    path = scenes / "annotations/instances_train.json"
    coco = json.loads(path.read_text())
    coco["annotations"][0]["bbox"][2] = 0
    path.write_text(json.dumps(coco))
    data = create_noise_data(scenes)
    with pytest.warns(UserWarning, match="dropped: 1") as caught:
        load_first_epoch(data), list(data.val_dataloader())
    assert sum("While reading" in str(warning.message) for warning in caught) == 1
