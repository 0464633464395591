"""An image that is decoded at a reduced scale still matches its labels."""

import json
import os
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from shapes import CLASSES, assert_labels_match_pixels, create_ellipse_mask
from torchvision.transforms import v2

from lightning_synth import Generator, Sample, SynthError, SyntheticCocoDataModule
from lightning_synth.data import Record
from lightning_synth.data.masks import decode_resized_mask, encode_mask

STORED_TRANSPOSITIONS = {
    1: None,
    3: Image.Transpose.ROTATE_180,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
}


class CopyGenerator(Generator):
    def recipe(self):
        return {}

    def generate(self, requests):
        return [Sample(request.source.record.load()) for request in requests]


def create_exif(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def write_oriented_images(root, size):
    """Write an image per EXIF orientation, with an ellipse as an RLE and a rectangle as a polygon."""
    (root / "train").mkdir(parents=True)
    width, height = size
    coco = {"images": [], "annotations": [], "categories": [{"id": i, "name": n} for i, n in enumerate(CLASSES)]}
    for index, (orientation, transposition) in enumerate(STORED_TRANSPOSITIONS.items()):
        pixels, mask = np.zeros((height, width, 3), np.uint8), np.zeros((height, width), bool)
        mask[40 + 8 * index : 160 + 8 * index, 48:208] = create_ellipse_mask(160, 120)
        left, top, right, bottom = width - 170, height - 130, width - 26, height - 18
        pixels[mask], pixels[top:bottom, left:right] = (255, 0, 0), (0, 255, 0)
        image = Image.fromarray(pixels) if transposition is None else Image.fromarray(pixels).transpose(transposition)
        image.save(root / f"train/{index}.jpg", quality=95, subsampling=0, exif=create_exif(orientation))
        coco["images"].append({"id": index, "file_name": f"{index}.jpg", "width": width, "height": height})
        objects = [
            ([48, 40 + 8 * index, 160, 120], encode_mask(mask)),
            ([left, top, right - left, bottom - top], [[left, top, right, top, right, bottom, left, bottom]]),
        ]
        coco["annotations"] += [
            {"image_id": index, "category_id": label, "bbox": box, "segmentation": segmentation}
            for label, (box, segmentation) in enumerate(objects)
        ]
    (root / "train.json").write_text(json.dumps(coco))
    return root


def create_downscaling_data(root, **options):
    return SyntheticCocoDataModule(
        root,
        CopyGenerator(),
        max_size=120,
        masks=True,
        first_label=0,
        val_fraction=0,
        train_transform=v2.Identity(),
        **options,
    )


@pytest.mark.parametrize("paste", [False, True])
@pytest.mark.parametrize("size", [(960, 720), (969, 705), (601, 451)], ids=str)
def test_real_and_synthetic_images_keep_their_boxes_and_masks(tmp_path, size, paste):
    examples = list(
        create_downscaling_data(write_oriented_images(tmp_path / "images", size), paste=paste).train_dataset()
    )
    assert sum(target["is_synthetic"] for _, target in examples) == 4
    assert any(len(target["boxes"]) > 2 for _, target in examples) == paste
    for image, target in examples:
        assert image.shape == (3, round(size[1] * 120 / size[0]), 120)
        assert_labels_match_pixels(image, target["boxes"], target["labels"], slack=2 if paste else 1)
        for mask, label in zip(target["masks"].bool(), target["labels"], strict=True):
            assert (image[label][mask] > 0.4).float().mean() > 0.95
        assert (image.amax(0) > 0.7)[~target["masks"].bool().any(0)].sum() <= 4 * paste


def test_cached_pixels_are_identical_until_the_image_is_edited(tmp_path):
    def load_epoch(**options):
        torch.manual_seed(0)
        return torch.stack([image for image, _ in create_downscaling_data(root, **options).train_dataset()])

    root = write_oriented_images(tmp_path / "images", (960, 720))
    first, pasted = load_epoch(), load_epoch(paste=True)
    assert torch.equal(load_epoch(), first)
    shutil.rmtree(os.environ["LIGHTNING_SYNTH_CACHE"])
    assert torch.equal(load_epoch(paste=True), pasted)
    assert torch.equal(load_epoch(), first)
    Image.new("RGB", (960, 720), "white").save(root / "train/0.jpg")
    assert sum(image.min() > 0.99 for image in load_epoch()) == 2


@pytest.mark.parametrize("size", [(960, 720), (969, 705)], ids=str)
@pytest.mark.parametrize("suffix_bytes", [b"", b"\xff\xd9"], ids=["cut off", "no image"])
def test_corrupt_image_is_named(tmp_path, size, suffix_bytes):
    dataset = create_downscaling_data(
        root := write_oriented_images(tmp_path / "images", size), expansion=1
    ).train_dataset()
    file = root / "train/0.jpg"
    file.write_bytes(file.read_bytes()[: 300 if suffix_bytes else -999] + suffix_bytes)
    with pytest.raises(SynthError, match=r"0\.jpg cannot be read"):
        list(dataset)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_loading_at_a_size_equals_resizing(tmp_path, suffix, orientation):
    coarse = np.random.default_rng(0).integers(256, size=(5, 7, 3), dtype=np.uint8)
    Image.fromarray(coarse).resize((329, 201)).save(file := tmp_path / f"a{suffix}", exif=create_exif(orientation))
    for frame in {None, (329, 201), *[(201, 329)] * (orientation > 4)}:
        full_size = (record := Record(file, size=frame)).load()
        assert ImageOps.exif_transpose(full_size).tobytes() == full_size.tobytes()
        expected = full_size.resize((40, 25), Image.Resampling.BILINEAR)
        assert np.abs(np.asarray(record.load((40, 25)), int) - expected).mean() < 3
        assert record.thumbnail(33).size == ((33, 20) if full_size.width > full_size.height else (20, 33))
        assert record.thumbnail(400).tobytes() == full_size.tobytes()


@given(st.integers(0, 99), st.integers(1, 40), st.integers(1, 30))
def test_resized_mask_samples_each_pixel_center(seed, width, height):
    mask = np.random.default_rng(seed).random((6, 8)).repeat(5, 0).repeat(5, 1) < 0.6
    rows, columns = ((2 * np.arange(new) + 1) * old // (2 * new) for old, new in [(30, height), (40, width)])
    expected, actual = mask[rows][:, columns], decode_resized_mask(encode_mask(mask), (40, 30), (width, height))
    assert np.array_equal(actual, expected) if expected.any() else actual is None
