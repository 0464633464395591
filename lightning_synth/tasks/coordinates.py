"""Mapping predictions from the pixels of the model's input back to those of the original image."""

from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor

from lightning_synth.data import Record
from lightning_synth.data.masks import encode_mask
from lightning_synth.errors import SettingError
from lightning_synth.mixing import RealDataset

_MARKER_BOXES = np.array([[-1, -1, 0, 0], [0, -1, 1, 0], [-1, 0, 0, 1]], np.float32)  # XYXY, from the image's center.
# As fractions of the image. A center crop keeps small markers whole, and a minimum box size keeps large ones.
_MARKER_SIZES = (0.05, 0.25)


def get_inverse_transform(
    dataset: RealDataset | None, input_size: tuple[int, int], original_size: tuple[int, int]
) -> np.ndarray:
    """Return the (2, 3) affine matrix from input pixels to original pixels. Sizes are (height, width).

    A transform may pad or crop as well as resize, so the matrix is measured: three marker boxes pass through the
    preprocessing of `dataset`. Without a `dataset`, the input is taken to be the whole image, resized.

    Raises:
        SettingError: If the transform crops a marker or changes the output size, so that it cannot be inverted.
    """
    height, width = original_size
    if dataset is None or dataset.example_builder.transform is None:
        return np.array([[width / input_size[1], 0, 0], [0, height / input_size[0], 0]])
    for marker_size in _MARKER_SIZES:
        markers = (0.5 + marker_size * _MARKER_BOXES) * np.array([width, height] * 2, np.float32)
        areas = np.full(3, width * height * marker_size**2, np.float32)
        record = Record(Path("markers"), 0, (width, height), markers, np.zeros(3, np.int64), np.zeros(3, bool), areas)
        image, target = dataset.example_builder(torch.zeros(3, height, width, dtype=torch.uint8), record, False)
        moved = np.asarray(target["boxes"], np.float32)
        is_clipped = (moved <= 0).any() or (moved[:, 2:] >= input_size[::-1]).any()
        if tuple(image.shape[-2:]) == input_size and len(moved) == 3 and not is_clipped:
            return cv2.getAffineTransform(*((boxes[:, :2] + boxes[:, 2:]) / 2 for boxes in (moved, markers)))
    description = " ".join(repr(dataset.example_builder.transform).split())
    raise SettingError(
        f"Predictions cannot be mapped back to a {width}x{height} image through eval_transform={description}. Use a "
        "deterministic transform that keeps the center of the image."
    )


def transform_boxes(boxes: Tensor, matrix: np.ndarray, size: tuple[int, int]) -> Tensor:
    """Apply an affine `matrix` to XYXY `boxes`, and clip them to `size`, which is (height, width)."""
    affine = boxes.new_tensor(matrix)
    corners = boxes[:, [[0, 1], [2, 1], [0, 3], [2, 3]]] @ affine[:, :2].T + affine[:, 2]
    corners = corners.clamp(min=0).minimum(boxes.new_tensor(size[::-1]))
    return torch.cat([corners.amin(1), corners.amax(1)], 1)


def transform_masks(probabilities: Tensor, matrix: np.ndarray, size: tuple[int, int]) -> list[dict[str, Any]]:
    """Apply an affine `matrix` to (N, H, W) mask `probabilities`, and return COCO RLEs of `size`: (height, width)."""
    # OpenCV's coordinates are those of pixel centers, half a pixel from the boxes' coordinates.
    centered = np.column_stack([matrix[:, :2], matrix @ [0.5, 0.5, 1] - 0.5])
    masks = probabilities.float().cpu().numpy()
    return [encode_mask(cv2.warpAffine(mask, centered, size[::-1]) > 0.5) for mask in masks]
