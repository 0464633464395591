"""Inputs and helper functions for the perception tests."""

import numpy as np
import pytest
from PIL import Image

from lightning_synth.generation import Loader, Workspace

DETR, SAM, SAM2 = "facebook/detr-resnet-50", "facebook/sam-vit-base", "facebook/sam2.1-hiera-tiny"


def create_noise_image(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def create_loader(dtype=None):
    return Loader(Workspace([]), "cpu", dtype)


def parametrize_model_path(fixture_names):
    """Run a test once per fixture in `fixture_names`, whose value it receives as `model_path`."""
    return pytest.mark.parametrize("model_path", fixture_names, indirect=True)


def compute_mask_iou(first, second):
    return (first & second).sum((1, 2)) / (first | second).sum((1, 2))


IMAGE = create_noise_image(90, 60)
