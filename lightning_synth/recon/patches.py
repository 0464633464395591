"""Image regions stored as a box and a mask inside it, so that their memory does not depend on the image's size."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

import cv2
import numpy as np

from lightning_synth.data.images import Size, compute_downscaled_size

Slices = tuple[slice, slice]

_MAX_MASK_SIDE = 640  # In pixels.
_MARGIN = 1
_FADE_PATCH_FRACTION, _FADE_IMAGE_FRACTION, _MIN_FADE_PIXELS = 1 / 8, 1 / 80, 2


@dataclass(frozen=True, eq=False)
class Patch:
    box: np.ndarray
    """XYXY, from 0 to 1."""
    mask: np.ndarray = field(default_factory=lambda: np.ones((1, 1), bool))
    """Of any size. It is resized to the box."""

    @classmethod
    def from_box(cls, box: np.ndarray, frame: Size) -> Self:
        return cls(np.divide(box, frame * 2, dtype=float))

    @classmethod
    def from_mask(cls, mask: np.ndarray) -> Self:
        """Create a patch from a nonempty mask of the whole image."""
        rows, columns = np.flatnonzero(mask.any(1)), np.flatnonzero(mask.any(0))
        left, top, right, bottom = columns[0], rows[0], columns[-1] + 1, rows[-1] + 1
        size = compute_downscaled_size((int(right - left), int(bottom - top)), _MAX_MASK_SIDE)
        box = np.divide([left, top, right, bottom], mask.shape[::-1] * 2)
        return cls(box, _resize_mask(mask[top:bottom, left:right], size))

    def to_pixel_box(self, size: Size) -> tuple[int, int, int, int]:
        """Return the XYXY box, of at least one pixel, that the patch covers in an image of `size`."""
        scaled = (self.box * (size * 2)).round(3)
        start = np.floor(scaled[:2]).clip(0, np.subtract(size, 1))
        return tuple(np.concatenate([start, np.ceil(scaled[2:]).clip(start + 1, size)]).astype(int).tolist())

    def rasterize(self, size: Size) -> tuple[Slices, np.ndarray]:
        """Return the slices of the box in an image of `size`, and the mask at that size."""
        left, top, right, bottom = self.to_pixel_box(size)
        return np.s_[top:bottom, left:right], _resize_mask(self.mask, (right - left, bottom - top))

    def select_values(self, image: np.ndarray) -> np.ndarray:
        """Return the values of an (H, W) array under the mask."""
        box, mask = self.rasterize((image.shape[1], image.shape[0]))
        return image[box][mask]


def rasterize_patches(patches: Iterable[Patch], size: Size) -> np.ndarray:
    """Return the (H, W) union of the patches."""
    canvas = np.zeros(size[::-1], bool)
    for patch in patches:
        box, mask = patch.rasterize(size)
        canvas[box] |= mask
    return canvas


def add_opacity(opacity: np.ndarray, patch: Patch, margin: int = _MARGIN) -> None:
    """Raise an (H, W) uint8 `opacity` to 255 on `patch` and its `margin`, with a linear falloff around them."""
    height, width = opacity.shape
    (rows, columns), mask = patch.rasterize((width, height))
    fade = max(
        min(_FADE_PATCH_FRACTION * math.sqrt(mask.size), _FADE_IMAGE_FRACTION * max(width, height)), _MIN_FADE_PIXELS
    )
    padding = margin + math.ceil(fade)
    above, below = min(padding, rows.start), min(padding, height - rows.stop)
    before, after = min(padding, columns.start), min(padding, width - columns.stop)
    solid = np.pad(mask, ((above, below), (before, after))).view(np.uint8)
    solid = cv2.dilate(solid, np.ones((2 * margin + 1, 2 * margin + 1), np.uint8))
    distance = cv2.distanceTransform(1 - solid, cv2.DIST_L2, 3)
    neighborhood = opacity[rows.start - above : rows.stop + below, columns.start - before : columns.stop + after]
    np.maximum(neighborhood, 255 - cv2.convertScaleAbs(np.minimum(distance, fade), alpha=255 / fade), out=neighborhood)


def _resize_mask(mask: np.ndarray, size: Size) -> np.ndarray:
    if mask.size == 1:
        return np.full(size[::-1], mask.item())
    return cv2.resize(np.ascontiguousarray(mask) * np.uint8(255), size, interpolation=cv2.INTER_AREA) > 0
