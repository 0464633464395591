import cv2
import numpy as np
import pytest
from PIL import Image

from lightning_synth.data import images, read_dataset, write_dataset
from lightning_synth.errors import DataError

GRAY = np.arange(256, dtype=np.uint8).reshape(8, 32)


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGB", "RGBA", "CMYK", "I", "F", "I;16"])
def test_every_mode_gives_the_same_pixels(tmp_path, mode):
    image = Image.fromarray(GRAY.astype(np.uint16) * 257) if mode == "I;16" else Image.fromarray(GRAY).convert(mode)
    image.save(tmp_path / "a.TIF")
    for rgb in images.load_image(tmp_path / "a.TIF"), images.to_rgb(image):
        assert np.array_equal(rgb, np.dstack([GRAY] * 3))


def test_transparent_pixels_become_white():
    assert images.to_rgb(Image.new("RGBA", (1, 1))).getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
def test_annotated_size_determines_the_orientation(tmp_path, save_rotated_image, suffix):
    upright = save_rotated_image(file := tmp_path / f"a.{suffix}")
    assert images.read_upright_size(file) == (100, 50)
    for size, expected in {None: upright, (100, 50): upright, (50, 100): np.rot90(upright)}.items():
        image = images.load_image(file, size)
        assert np.array_equal(np.asarray(image) > 127, expected > 127)
        assert 0x0112 not in image.getexif()
    with pytest.raises(DataError, match="is 100x50, but was annotated at 64x64"):
        images.load_image(file, (64, 64))


def test_jpeg_loads_if_pillows_private_method_fails(tmp_path, save_rotated_image, monkeypatch):
    expected = save_rotated_image(file := tmp_path / "a.jpg")
    original_method, failures = Image.Image._new, [TypeError()]

    def fail_once(image, core):  # Pillow's own calls must still work.
        if failures:
            raise failures.pop()
        return original_method(image, core)

    monkeypatch.setattr(Image.Image, "_new", fail_once)
    assert np.array_equal(np.asarray(images.load_image(file)) > 127, expected > 127)
    assert not failures


def test_real_images_load_upright_for_every_exif_orientation(shared_data):
    first, *others = (np.asarray(images.load_image(f), float) for f in shared_data.glob("exif_orientation/*.jpg"))
    assert [np.abs(other - first).mean() < 8 for other in others] == [True] * 8


@pytest.mark.parametrize(
    ("corrupt_file", "cause"),
    [
        (lambda file: file.unlink(), "is missing"),
        (lambda file: file.write_text("<html>"), "cannot be read"),
        (lambda file: file.write_bytes(file.read_bytes()[:-20]), "truncated"),
        (lambda file: file.write_bytes(b"P5 9000 9000 255 "), "more than 80,000,000 pixels"),
        (lambda file: file.write_bytes(b"P5 90000 90000 255 "), "more than 80,000,000 pixels"),
    ],
)
def test_invalid_image_is_named(write_files, corrupt_file, cause):
    corrupt_file(file := write_files({"a.jpg": None}) / "a.jpg")
    with pytest.raises(DataError, match=rf"a\.jpg .*{cause}"):
        images.load_image(file)


@pytest.mark.parametrize(
    ("low", "high", "dtype", "suffix", "channels"),
    [
        (0, 1.02, np.float32, "tif", 1),
        (-3, 3, np.float32, "tif", 1),
        (0, 4095, np.uint16, "png", 1),
        (7400, 8200, np.uint16, "tif", 1),
        (-1000, 3000, np.int16, "tif", 1),
        (0, 4095, np.uint16, "png", 3),
        (0, 1023, np.uint16, "tif", 3),
        (0, 65535, np.uint16, "png", 3),
    ],
)
def test_high_depth_images_share_one_value_range(tmp_path, low, high, dtype, suffix, channels):
    for name, fractions in ("dark", GRAY // 2 / 255), ("full", GRAY / 255):
        (tmp_path / "set" / name).mkdir(parents=True)
        values = np.dstack([fractions] * channels) * (high - low) + low
        cv2.imwrite(tmp_path / f"set/{name}/a.{suffix}", values.astype(dtype))
    catalog = read_dataset(tmp_path / "set")
    dark, full = (np.asarray(record.load(), int) for record in catalog.splits["train"])
    assert len(np.unique(full)) > 220
    assert np.array_equal(np.unique(dark), np.unique(full[:4]))
    write_dataset(catalog, tmp_path / "out", "folders")
    assert np.array_equal(Image.open(tmp_path / "out/train/dark/a.png"), dark)


def test_outlier_pixels_do_not_reduce_contrast():
    values = np.tile(7400 + 3 * GRAY.astype(np.uint16), (8, 2))
    values[0, :2] = 0, 65535
    assert len(np.unique(images.to_rgb(Image.fromarray(values)))) > 220


def test_heic_image_with_jpg_suffix_is_identified(write_files):
    with pytest.raises(DataError, match="HEIC"):
        images.load_image(write_files({"a.jpg": b"\0\0\0\x18ftypheic" + bytes(99)}) / "a.jpg")
