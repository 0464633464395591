"""The program that wrote `pool` in format 1, which hashed these callables' source. Editing them changes the keys."""

from functools import partial

import torch
from PIL import Image, ImageFilter

from lightning_synth import Generator, Sample

LABELS = {"found": 0}


def sees(images, class_names, score=0.9):
    return [{"boxes": [[1, 2, 9, 9]], "labels": [LABELS["found"]], "scores": [score]} for _ in images]


class Network(torch.nn.Module):
    def __init__(self, side):
        super().__init__()
        self.side, self.threshold, self.weight = side, 0.25, torch.nn.Parameter(torch.ones(2))

    def forward(self, images, class_names):
        return sees(images, class_names)

    def predict(self, images, class_names):
        return sees(images, class_names)


def describes(images, question):
    return [f"spot {LABELS['found']}" for _ in images]


def blurs(image):
    return image.filter(ImageFilter.BoxBlur(LABELS["found"] + 1))


class Grey(Generator):
    def __init__(self, **settings):
        self.settings, self.generated_count = settings, 0

    def recipe(self):
        return self.settings

    def hash_editable_files(self, workspace):
        self.bank = workspace.get_artifact_directory("captions", {"captioner": describes})
        return ""

    def generate(self, requests):
        self.generated_count += len(requests)
        return [Sample(Image.linear_gradient("L").resize(one.source.record.frame).convert("RGB")) for one in requests]


GENERATORS = {
    "function": Grey(detector=sees),
    "partial": Grey(detector=partial(sees, score=0.8)),
    "module": Grey(detector=Network(64)),
    "method": Grey(detector=Network(64).predict),
    "nested": Grey(inner=Grey(captioner=describes), steps=[blurs]),
}
