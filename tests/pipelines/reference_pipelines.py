"""Running a generator without a pool, and the diffusers pipeline that is its reference."""

from pathlib import Path

import diffusers
import numpy as np
import torch
from PIL import Image

from lightning_synth import Request, Workspace
from lightning_synth.data import Record
from lightning_synth.generation import Source

CLASSES = ["boot", "traffic_cone"]


def make_image(size=(64, 64), seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(size[1], size[0], 3), dtype=np.uint8))


def make_detection_source(boxes=((8, 8, 32, 40),), labels=None, size=(64, 64), seed=0, crowd=None, **fields):
    boxes = np.array(boxes, np.float32)
    labels = np.array(labels or [0] * len(boxes))
    crowd = np.array(crowd or [False] * len(boxes))
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
    record = Record(
        Path(f"{seed}.png"), seed, size, boxes, labels, crowd, areas, pixels=lambda: make_image(size, seed), **fields
    )
    return Source(str(seed), [record])


def make_class_source(label):
    return Source(f"class {label}", [Record(Path(f"{label}.png"), label=label, pixels=lambda: make_image(seed=label))])


def run_generator(generator, *sources, classes=CLASSES, **workspace_fields):
    """Return one sample per source, generated in one batch with seeds 0, 1, 2 and so on."""
    generator.load(Workspace(classes, sources, **workspace_fields))
    try:
        return generator.generate([Request(source, seed) for seed, source in enumerate(sources)])
    finally:
        generator.unload()


def load_reference(directory, class_name="DiffusionPipeline"):
    pipeline = getattr(diffusers, class_name).from_pretrained(directory, dtype=torch.float32)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def run_reference(pipeline, seed=0, **arguments):
    return pipeline(generator=torch.Generator().manual_seed(seed), **arguments).images[0]


def compute_difference(first, second):
    """Return the maximum pixel difference. A batch may round differently from a single image."""
    assert first.size == second.size
    return np.abs(np.asarray(first, int) - np.asarray(second, int)).max()
