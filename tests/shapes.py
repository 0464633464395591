"""A detection set whose pixels say where every object is, so that any label can be checked against them."""

import json

import numpy as np
import torch
from PIL import Image

from lightning_synth import Generator, NewObjects, Paste, Sample
from lightning_synth.data.masks import encode_mask

CLASSES = ["red", "green", "blue"]


def write_shapes(root, images=10, masks=True, labels=(0, 0, 0, 1, 1, 2), empty=0):
    """Two ellipses (or, without masks, rectangles) an image, each in its class's channel, on dark noise.

    A validation object is white, which no training object is.
    """
    rng = np.random.default_rng(0)
    for split, count in {"train": images + empty, "val": 3}.items():
        (root / split).mkdir(parents=True)
        coco = {"images": [], "annotations": [], "categories": [{"id": i, "name": n} for i, n in enumerate(CLASSES)]}
        for index in range(count):
            pixels = rng.integers(40, size=(80, 120, 3), dtype=np.uint8)
            for side in range(2 * (index < images)):
                (width, height), label = rng.integers(14, 26, 2).tolist(), labels[(2 * index + side) % len(labels)]
                left, top = 60 * side + int(rng.integers(2, 30)), int(rng.integers(2, 50))
                mask = np.zeros((80, 120), bool)
                mask[top : top + height, left : left + width] = create_ellipse_mask(width, height) if masks else True
                pixels[mask] = 255 * np.eye(3)[label] if split == "train" else 255
                entry = {"image_id": index, "category_id": label, "bbox": [left, top, width, height]}
                coco["annotations"].append(entry | {"segmentation": encode_mask(mask) if masks else []})
            Image.fromarray(pixels).save(root / split / f"{split}{index}.png")
            coco["images"].append({"id": index, "file_name": f"{split}{index}.png", "width": 120, "height": 80})
        (root / f"{split}.json").write_text(json.dumps(coco))
    return root


def edit_shapes(root, change):
    coco = json.loads((root / "train.json").read_text())
    change(coco)
    (root / "train.json").write_text(json.dumps(coco))


def create_ellipse_mask(width, height):
    rows, columns = np.ogrid[:height, :width]
    return ((2 * rows + 1) / height - 1) ** 2 + ((2 * columns + 1) / width - 1) ** 2 <= 1


def compute_mask_box(mask):
    rows, columns = np.nonzero(mask)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


def assert_labels_match_pixels(image, boxes, labels, slack=1):
    """Each box is tight around pixels of its class, and no object's pixel lies outside the boxes of its class."""
    pixels = np.asarray(image)
    is_bright = (pixels - pixels.min(0) > 0.4) & (pixels == pixels.max(0))
    assert not (pixels.min(0) > 0.8).any(), "a validation object"
    unexplained = is_bright.copy()
    for (left, top, right, bottom), label in zip(np.asarray(boxes).round().astype(int), labels, strict=True):
        inside = is_bright[label, top:bottom, left:right]
        assert np.abs(np.subtract(compute_mask_box(inside), [0, 0, right - left, bottom - top])).max() <= slack
        unexplained[label, max(top - 1, 0) : bottom + 1, max(left - 1, 0) : right + 1] = False
    assert not unexplained.any()


class Discs(Generator):
    """Generates a disc in a shade that no real object has. Classes in `fails` get another color at `failure_rate`."""

    def __init__(self, fails=(), failure_rate=1.0):
        self.fails, self.failure_rate, self.generated_labels, self.shots = list(fails), failure_rate, [], []

    def recipe(self):
        return {"fails": self.fails, "failure_rate": self.failure_rate}

    def load(self, workspace):
        self.shots = [shot.load() for source in workspace.sources for shot in source.records]

    def generate(self, requests):
        return [
            self.generate_disc(request.source.record.label, np.random.default_rng(request.seed)) for request in requests
        ]

    def generate_disc(self, label, rng):
        self.generated_labels.append(label)
        pixels = rng.integers(40, size=(32, 32, 3), dtype=np.uint8)
        channel = (label + (label in self.fails and rng.random() < self.failure_rate)) % 3
        pixels[4:28, 4:28][create_ellipse_mask(24, 24)] = rng.integers(180, 220) * np.eye(3)[channel]
        return Sample(Image.fromarray(pixels))


class ByColor:
    """A detector of one object a class."""

    def recipe(self):
        return {}

    def __call__(self, images, class_names):
        results = []
        for is_bright in (np.asarray(image) > 128 for image in images):
            labels = np.flatnonzero(is_bright.any((0, 1))).tolist()
            boxes = np.array([compute_mask_box(is_bright[..., label]) for label in labels])
            results.append({"boxes": boxes, "labels": labels, "scores": [1.0] * len(labels)})
        return results


class Bright:
    """A segmenter."""

    calls = 0

    def recipe(self):
        return {}

    def __call__(self, image, boxes):
        self.calls += 1
        return torch.from_numpy(np.asarray(image).max(2) > 128).expand(len(boxes), -1, -1)


def create_disc_paste(count=4, generator=None, **options):
    return Paste(count, NewObjects(generator or Discs(), ByColor(), Bright()), **options)
