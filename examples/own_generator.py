"""A custom Generator. Pooling, mixing, refreshing and reporting work with it as with the built-in ones."""

import numpy as np
from lightning import Trainer
from PIL import Image

from lightning_synth import Generator, Sample, SyntheticCocoDataModule, miniature
from lightning_synth.callbacks import RefreshPool
from lightning_synth.reports import write_report
from lightning_synth.tasks import DetectionTask


class Fog(Generator):
    def __init__(self, density: float = 0.5):
        self.density = density

    def recipe(self):  # Every setting that affects the generated images.
        return {"density": self.density}

    def generate(self, requests):
        return [self.add_fog(request.source.record.load(), request.seed) for request in requests]

    def add_fog(self, image, seed):  # All randomness comes from `seed`, and the size is unchanged.
        patches = np.random.default_rng(seed).uniform(0, 255 * self.density, (4, 4)).astype(np.uint8)
        fog = Image.fromarray(patches).resize(image.size, Image.Resampling.BICUBIC)
        return Sample(Image.composite(Image.new("RGB", image.size, "white"), image, fog))


if __name__ == "__main__":
    data = SyntheticCocoDataModule(miniature.write_scenes("demo/fog", train=16, val=4), Fog(), expansion=3)
    Trainer(max_epochs=2, callbacks=[RefreshPool()]).fit(DetectionTask(data.num_classes, model="tiny"), data)
    write_report(data, "demo/fog.html", feature_model=None)
