"""Images of red and green discs on a noisy background, with a detector and a generator for any image size."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from lightning_synth import Generator, Request, Sample, Workspace
from lightning_synth.data import Record
from lightning_synth.data.masks import encode_mask
from lightning_synth.generation import BatchRunner, Source

NAMES = ["red", "green"]
COLORS = [(220, 30, 30), (30, 220, 30)]


def create_disc_mask(box, size):
    mask, (left, top, right, bottom) = np.zeros(size[::-1], bool), map(int, box)
    rows, columns = np.indices((bottom - top, right - left)) + 0.5
    mask[top:bottom, left:right] = (2 * columns / (right - left) - 1) ** 2 + (2 * rows / (bottom - top) - 1) ** 2 <= 1
    return mask


def render_discs(size, objects, gray_level=120, seed=0):
    """`objects` are pairs of a box and a label. A white cross gives each disc interior edges."""
    pixels = (
        np.random.default_rng(seed).integers(gray_level - 12, gray_level + 12, (*size[::-1], 1), np.uint8).repeat(3, -1)
    )
    for box, label in objects:
        pixels[create_disc_mask(box, size)] = np.add(COLORS[label], seed)
        center, side = ((box[0] + box[2]) // 2, (box[1] + box[3]) // 2), box[2] - box[0]
        cv2.drawMarker(pixels, center, (255, 255, 255), cv2.MARKER_CROSS, side // 2, max(side // 12, 1))
    return Image.fromarray(pixels)


def create_record(size, objects, masks=False):
    image, (boxes, labels) = render_discs(size, objects), zip(*objects, strict=True)
    segmentations = [encode_mask(create_disc_mask(box, size)) for box in boxes] if masks else ()
    columns = np.float32(boxes), np.array(labels), np.zeros(len(boxes), bool), np.ones(len(boxes), np.float32)
    return Record(Path("discs.png"), 0, size, *columns, segmentations, pixels=lambda: image)


def find_class_pixels(image, label):
    pixels = np.asarray(image).astype(np.int16)
    return pixels[..., label] - pixels[..., 1 - label] > 100


@dataclass
class DiscDetector:
    labels: tuple = (0, 1)

    def recipe(self):
        return {"labels": self.labels}

    def __call__(self, images, class_names):
        return list(map(self.detect_discs, images))

    def detect_discs(self, image):
        boxes, labels = [], []
        for label in self.labels:
            for x, y, width, height, _ in cv2.connectedComponentsWithStats(np.uint8(find_class_pixels(image, label)))[
                2
            ][1:]:
                if min(width, height) >= 8:
                    boxes.append([x, y, x + width, y + height])
                    labels.append(label)
        return {"boxes": boxes, "labels": labels, "scores": [0.9] * len(labels)}


@dataclass(eq=False)
class CallableGenerator(Generator):
    """Generates with `function(record)`, which returns an image or a `Sample`."""

    function: Callable

    def recipe(self):
        return {}

    def generate(self, requests):
        outputs = [self.function(request.source.record) for request in requests]
        return [output if isinstance(output, Sample) else Sample(output) for output in outputs]


def generate_sample(generator, record, masks=False, names=NAMES, seed=1):
    generator.load(Workspace(names, masks=masks))
    (sample,) = BatchRunner(generator).generate([Request(Source("", [record]), seed)])
    return sample


def find_source_pixels(sample, record):
    return (np.asarray(sample.image) == np.asarray(record.load())).all(-1)
