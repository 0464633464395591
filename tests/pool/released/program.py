"""Writes `synth_pool` with custom callables. Two released commits ran it under Python 3.11 to write the pools here.

Format 1 hashed the source text of these callables, so an edit changes the keys of `ff4f764/`.
"""

from functools import partial
from pathlib import Path

import torch
from PIL import Image

import lightning_synth
from lightning_synth import BOBFewShotDataModule, LoRA, SyntheticCocoDataModule, miniature

DATA_DIRECTORY = Path(__file__).parent
OUTPUTS = {"label": 0, "caption": "sandy"}


def detect(images, class_names, score=0.9):
    return [{"boxes": [[1, 1, 5, 4]], "labels": [OUTPUTS["label"]], "scores": [score]} for _ in images]


def segment(image, boxes):
    return torch.ones(len(boxes), image.height, image.width, dtype=torch.bool)


class Captioner:
    def __init__(self):
        self.call_count = 0

    def __call__(self, images, question):
        self.call_count += 1
        return [OUTPUTS["caption"] for _ in images]


class Gradient(lightning_synth.Generator):
    def __init__(self, **settings):
        self.settings = settings

    def recipe(self):
        return self.settings

    def generate(self, requests):
        sizes = [request.source.record.frame for request in requests]
        return [lightning_synth.Sample(Image.linear_gradient("L").resize(size).convert("RGB")) for size in sizes]


def build_detection(detector=None, **options):
    generator = Gradient(detector=detector or partial(detect, score=0.8), segmenter=segment)
    return SyntheticCocoDataModule(DATA_DIRECTORY / "boxes", generator, expansion=2, val_fraction=0, **options)


def build_classification(root=DATA_DIRECTORY / "../format_1/classes", **options):
    lora = LoRA(rank=1, alpha=1, max_steps=1, images_per_step=1)
    generator = miniature.bob(captioner=Captioner(), lora=lora, num_inference_steps=1)
    return BOBFewShotDataModule(root, generator, images_per_class=1, val_fraction=0, **options)


def build_paste(**options):
    return build_detection(paste=lightning_synth.Paste(new_objects=0, segmenter=segment), **options)


if __name__ == "__main__":
    build_detection().generate()
    build_classification().generate()
    if hasattr(lightning_synth, "Paste"):
        build_paste().generate()
