"""Small data sets of records, for the tests of splits."""

import cv2
import numpy as np
from PIL import Image

from lightning_synth.data import Catalog, Record
from lightning_synth.pool import Hashes
from lightning_synth.splits import SplitSettings, split_dataset


def create_image(seed, width=160, height=120):
    """Return an image with detail at several scales, like a photograph."""
    rng = np.random.default_rng(seed)
    layers = [rng.normal(0, 28, (height // cell + 1, width // cell + 1, 3)) for cell in (40, 14, 5)]
    pixels = 128 + sum(cv2.resize(layer, (width, height), interpolation=cv2.INTER_CUBIC) for layer in layers)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def create_smooth_image(seed, size=96):
    """Return an image with too little texture for keypoints."""
    pixels = np.random.default_rng(seed).integers(0, 255, (6, 6, 3), np.uint8)
    return Image.fromarray(pixels).resize((size, size), Image.Resampling.BICUBIC)


def write_classes(root, indices, suffix="png", seed=0):
    """Write one image for each index into each of three class directories."""
    for label in range(3):
        (root / f"class{label}").mkdir(parents=True, exist_ok=True)
        for index in indices:
            create_smooth_image([seed, label, index], 48).save(root / f"class{label}" / f"{label}_{index}.{suffix}")
    return root


def get_names(records):
    return {record.file.name for record in records}


def get_last_digit(path):
    return path.stem[-1]


class Project:
    """A directory with images and a `pool_dir`."""

    def __init__(self, path):
        path.mkdir(exist_ok=True)
        self.path, self.pool_dir = path, path / "pool"

    def add_image(self, name, image, boxes=(), **options):
        image.save(self.path / name, **options)
        columns = {"labels": np.zeros(len(boxes), np.int64), "crowd": np.zeros(len(boxes), bool)}
        return Record(self.path / name, size=image.size, boxes=np.array(boxes, np.float32).reshape(-1, 4), **columns)

    def split_records(self, train, val=(), test=(), **settings):
        splits = {"train": list(train), "val": list(val), "test": list(test)}
        if labels := {record.label for record in train} - {None}:
            catalog = Catalog("folders", "classification", list(map(str, sorted(labels))), [], splits, [])
        else:
            catalog = Catalog("coco", "detection", ["a", "b", "c"], [], splits, [])
        return split_dataset(catalog, Hashes(self.pool_dir), SplitSettings(pool_dir=self.pool_dir, **settings))
