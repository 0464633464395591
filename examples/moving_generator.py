"""A Generator that returns new boxes and labels: it pastes the objects onto a gray canvas, in random order."""

import numpy as np
from lightning import Trainer
from PIL import Image

from lightning_synth import Generator, Sample, SyntheticCocoDataModule, miniature
from lightning_synth.tasks import DetectionTask


class ObjectShuffler(Generator):
    def recipe(self):
        return {}

    def generate(self, requests):
        return [
            self.shuffle_objects(request.source.record, np.random.default_rng(request.seed)) for request in requests
        ]

    def shuffle_objects(self, record, rng):
        image, order = record.load(), rng.permutation(np.flatnonzero(~record.crowd))
        crops = [image.crop(record.boxes[row].round().tolist()) for row in order]
        canvas, boxes, left = Image.new("RGB", (sum(crop.width + 4 for crop in crops), image.height), "gray"), [], 2
        for crop in crops:
            top = int(rng.integers(image.height - crop.height + 1))
            canvas.paste(crop, (left, top))
            boxes.append([left, top, left + crop.width, top + crop.height])
            left += crop.width + 4
        return Sample(canvas, boxes=boxes, labels=record.labels[order])


if __name__ == "__main__":
    data = SyntheticCocoDataModule(
        miniature.write_scenes("demo/shuffled", train=16, val=4), ObjectShuffler(), expansion=3
    )
    Trainer(max_epochs=2).fit(DetectionTask(data.num_classes, model="tiny"), data)
