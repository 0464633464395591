"""The objects that the final check copies when the generated images are real ones, unchanged or corrupted."""

from collections import Counter
from pathlib import Path

import cv2
import numpy as np
from jsonargparse import auto_cli
from PIL import Image

from lightning_synth import Generator, Request, Sample, Workspace
from lightning_synth.data import read_dataset
from lightning_synth.generation import BatchRunner, Loader, Source
from lightning_synth.perception import load_detector
from lightning_synth.recon import Checked
from lightning_synth.recon.patches import Patch
from lightning_synth.recon.preparation import iterate_object_masks
from lightning_synth.recon.verification import LabelVerifier

CORRUPTION_INTERVAL = 3


class CorruptingGenerator(Generator):
    """Returns the source, with every third object `erased` or `swapped` for one of another class, or `untouched`."""

    def __init__(self, mode, records):
        self.mode, self.records = mode, records

    def recipe(self):
        return {"mode": self.mode}

    def generate(self, requests):
        return [self.corrupt_image(request.source.record, np.random.default_rng(request.seed)) for request in requests]

    def select_corrupted(self, record):
        return (np.arange(len(record.boxes)) % CORRUPTION_INTERVAL == 0) & ~record.crowd & (self.mode != "untouched")

    def corrupt_image(self, record, rng):
        image = record.load().copy()
        for box, label, mask, is_corrupted in zip(
            record.boxes, record.labels, iterate_object_masks(record), self.select_corrupted(record), strict=True
        ):
            if is_corrupted and self.mode == "erased":
                dilated = cv2.dilate(mask.astype(np.uint8), np.ones((5, 5), np.uint8))
                image = Image.fromarray(cv2.inpaint(np.asarray(image), dilated, 2, cv2.INPAINT_TELEA))
            elif is_corrupted:
                candidates = [
                    (source, row) for source in self.records for row in np.flatnonzero(source.labels != label)
                ]
                replacement, row = candidates[rng.integers(len(candidates))]
                left, top, right, bottom = Patch.from_box(box, image.size).to_pixel_box(image.size)
                crop = replacement.load().crop(
                    Patch.from_box(replacement.boxes[row], replacement.frame).to_pixel_box(replacement.frame)
                )
                image.paste(crop.resize((right - left, bottom - top)), (left, top))
        return Sample(image)


class CachedDetector:
    """Runs a detector once per distinct image."""

    def __init__(self, detector):
        self.detector, self.cache = detector, {}

    def __call__(self, images, class_names):
        for image in images:
            if image.tobytes() not in self.cache:
                (self.cache[image.tobytes()],) = self.detector([image], class_names)
        return [self.cache[image.tobytes()] for image in images]


def print_table(
    root: Path = Path("../shared/data/tiny_coco"),
    split: str = "val",
    photos: int = 50,
    detector: str = "facebook/detr-resnet-50",
    segmenter: str | None = None,
    drawings: tuple[str, ...] = ("untouched", "erased", "swapped"),
) -> None:
    """Print a Markdown table of the objects that are copied: of all if untouched, else of the corrupted ones.

    Args:
        root: A detection data set.
        split: The split to read.
        photos: The number of images.
        detector: A Hub id or a directory.
        segmenter: For objects that have no mask.
        drawings: The rows to measure.
    """
    catalog = read_dataset(root)
    records = [record for record in catalog.splits[split] if len(record.boxes)][:photos]
    workspace = Workspace(catalog.class_names)
    model = CachedDetector(load_detector(detector, Loader(workspace)))
    print("| Objects | Copied | Of those that the detector finds in the source | Of those that it misses |")
    print("|---" * 4 + "|")
    for mode in drawings:
        checked = Checked(generator := CorruptingGenerator(mode, records), model, segmenter)
        checked.load(workspace)
        samples = BatchRunner(checked).generate(
            [Request(Source("", [record]), seed) for seed, record in enumerate(records)]
        )
        verifier = LabelVerifier(model, None, catalog.class_names, checked.score_threshold)
        counts = Counter()
        for record, sample, errors in zip(
            records, samples, verifier.verify([source.load() for source in records], records), strict=True
        ):
            counted = ~record.crowd if mode == "untouched" else generator.select_corrupted(record)
            for row in np.flatnonzero(counted):
                counts[bool(errors.false_negatives[row]), sample.notes["objects"][row] == "copied"] += 1
        groups = [(False, True), (False,), (True,)]
        totals = [[sum(counts[missed, copied] for missed in group) for copied in (True, False)] for group in groups]
        cells = [
            f"{copied / max(copied + not_copied, 1):.1%} ({copied} of {copied + not_copied})"
            for copied, not_copied in totals
        ]
        print(f"| {mode} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    auto_cli(print_table)
