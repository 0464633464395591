"""Measures the miniature's models on held-out scenes and boots."""

import math
import tempfile

import numpy as np
import torch
from PIL import Image

from lightning_synth import Workspace, miniature
from lightning_synth.data import read_dataset
from lightning_synth.data.masks import decode_mask
from lightning_synth.diffusion import StableDiffusion
from lightning_synth.generation import Loader
from lightning_synth.miniature.perception import ASSETS
from lightning_synth.miniature.scenes import BACKGROUNDS, POSES, render_portrait
from lightning_synth.perception.segmenters import fill_boxes
from lightning_synth.recon.verification import LabelVerifier


@torch.no_grad()
def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        catalog = read_dataset(miniature.write_scenes(directory, train=400, val=0, seed=2))
        records = catalog.splits["train"]
        images = [record.load() for record in records]

    diffusion = StableDiffusion(str(miniature.MODEL), Loader(Workspace([]), "cpu"))
    error = np.subtract(
        [sample.image for sample in diffusion.decode_samples(diffusion.encode(images))], images, dtype=float
    )
    print(f"VAE: {20 * math.log10(255 / math.sqrt((error**2).mean())):.1f} dB")

    object_count = sum(len(record.boxes) for record in records)
    for name, detector in {"Detector": miniature.Detector(), "Judge": miniature.judge()}.items():
        errors = LabelVerifier(detector, fill_boxes, catalog.class_names, 0.35).verify(images, records)
        recall = 1 - sum(image_errors.false_negatives.sum() for image_errors in errors) / object_count
        print(f"{name}: finds {recall:.0%} of {object_count} objects")

    boxes = [torch.from_numpy(record.boxes) for record in records]
    masks = np.array([decode_mask(record, index) for record in records for index in range(len(record.boxes))])
    for name, segmenter in {
        "Segmenter": miniature.Segmenter(),
        "Mask judge": miniature.Segmenter("mask_judge"),
    }.items():
        predicted_masks = np.concatenate(list(map(segmenter, images, boxes)))
        ious = (predicted_masks & masks).sum((1, 2)) / (predicted_masks | masks).sum((1, 2))
        print(f"{name}: mean IoU {ious.mean():.3f}, and {(ious >= 0.7).mean():.1%} of objects at 0.7")

    rng, boots = np.random.default_rng(2), np.load(ASSETS / "items.npz")["boots"].reshape(-1, 28, 28)
    expected_answers = {"background": rng.choice(BACKGROUNDS, len(boots)), "pose": rng.choice(POSES, len(boots))}
    portraits = [
        Image.fromarray(render_portrait(*row, rng)) for row in zip(boots, *expected_answers.values(), strict=True)
    ]
    for question, expected in expected_answers.items():
        print(f"Captioner: {(miniature.Captioner()(portraits, question) == expected).mean():.0%} of {question}s")


if __name__ == "__main__":
    main()
