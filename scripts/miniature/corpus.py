"""Training images for the miniature, rendered from Fashion-MNIST's training split."""

import gzip
from pathlib import Path

import cv2
import numpy as np
import torch
from PIL import Image
from torch import Tensor

from lightning_synth.miniature.networks import MaskNet
from lightning_synth.miniature.scenes import BACKGROUNDS, POSE_ANGLES, POSES, Scene, render_portrait, render_scene

Portrait = tuple[np.ndarray, int, str, str]  # image, label, background, pose


def read_fashion_mnist(directory: Path, split: str) -> tuple[np.ndarray, np.ndarray]:
    images = gzip.decompress((directory / f"{split}-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((directory / f"{split}-labels-idx1-ubyte.gz").read_bytes())
    return np.frombuffer(images, np.uint8, offset=16).reshape(-1, 28, 28), np.frombuffer(labels, np.uint8, offset=8)


class Corpus:
    def __init__(self, directory: Path, seed: int) -> None:
        self.items, self.labels = read_fashion_mnist(directory, "train")
        self.rng = np.random.default_rng(seed)

    def sample_scenes(self, count: int) -> list[Scene]:
        return [render_scene(self.items, self.labels, self.rng) for _ in range(count)]

    def sample_portraits(self, count: int) -> list[Portrait]:
        portraits = []
        for index in self.rng.integers(len(self.items), size=count):
            background = str(self.rng.choice(BACKGROUNDS))
            pose = str(self.rng.choice(POSES, p=[0.46, 0.18, 0.18, 0.18]))
            image = render_portrait(self.items[index], background, pose, self.rng)
            portraits.append((image, int(self.labels[index]), background, pose))
        return portraits

    def sample_crops(self, count: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return input crops for the segmenter, each with its mask (0 to 255)."""
        crops = []
        while len(crops) < count:
            (scene,) = self.sample_scenes(1)
            crops += [self._crop_object(scene.image, mask) for mask in scene.masks]
        return crops[:count]

    def _crop_object(self, pixels: np.ndarray, visible: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rng = self.rng
        if rng.random() < 0.5:  # Generated images are blurry.
            pixels = cv2.GaussianBlur(pixels, (5, 5), rng.uniform(0.3, 1))
        pair = [Image.fromarray(pixels), Image.fromarray(visible * np.uint8(255))]
        box = np.array(pair[1].getbbox(), float)
        if rng.random() < 0.3:  # Imitate a portrait: a rotated object that fills a square.
            angle, center = POSE_ANGLES[rng.choice(POSES)], (box[:2] + box[2:]) / 2
            radius = (box[2:] - box[:2]).max() * rng.uniform(0.5, 0.6)
            frame = tuple(np.r_[center - radius, center + radius])
            pair = [image.rotate(angle, Image.Resampling.BILINEAR, center=tuple(center)).crop(frame) for image in pair]
            box = np.array((0, 0, *pair[0].size) if rng.random() < 0.3 else pair[1].getbbox(), float)
        box += rng.normal(0, rng.uniform(0, 0.08), 4) * np.tile(box[2:] - box[:2], 2)  # Box prompts are inexact.
        crop, mask = (
            np.array(image.crop(MaskNet.compute_crop_box(box)).resize((MaskNet.side, MaskNet.side))) for image in pair
        )
        return crop, mask


def to_batch(images: list[np.ndarray]) -> Tensor:
    """Return a channels-last batch of floats in [0, 1]."""
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2) / 255
