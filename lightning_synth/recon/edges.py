"""Verifies objects that the detector misses on the source too, by comparing their edges with the real object's."""

import math

import cv2
import numpy as np
from scipy.ndimage import distance_transform_edt, gaussian_filter

_GRID_SIDE = 64  # Larger crops are downscaled to about this many cells squared.
_CONTRAST_EXPONENT = 0.75  # At 0.5 an edge is weighted by its contrast, and at 1 all edges are equal.
_BLUR_SIGMA = 0.8  # In grid cells: how far an edge may move.
_MIN_SIMILARITY = 0.55
_MIN_BOX_SIMILARITY = 0.7  # A box includes background, which matches even if the object changed.
_BORDER_FRACTION, _MIN_BORDER_WIDTH = 0.35, 2.5  # Of the distance from boundary to center, and in grid cells.
_MIN_PATTERN_STD = 2  # Of the orientations inside a patterned object, such as a playing card.
_MIN_INTERIOR_CELLS = 16


def have_same_edges(real: np.ndarray, generated: np.ndarray, mask: np.ndarray) -> bool:
    """Return whether two RGB crops have edges at the same positions and angles within `mask`, ignoring color.

    If the real object has a pattern, its interior must match too, because the pattern may determine its class.
    """
    height, width = mask.shape
    scale = min(_GRID_SIDE / math.sqrt(height * width), 1)
    size = max(round(width * scale), 2), max(round(height * scale), 2)
    expected, actual = _compute_orientations(real, size), _compute_orientations(generated, size)
    is_object = cv2.resize(mask.astype(np.float32), size, interpolation=cv2.INTER_AREA) > 0
    if _compute_similarity(expected[is_object], actual[is_object]) < (
        _MIN_BOX_SIMILARITY if mask.all() else _MIN_SIMILARITY
    ):
        return False
    depth = distance_transform_edt(np.pad(is_object, 1))[1:-1, 1:-1]
    is_interior = depth > max(_BORDER_FRACTION * depth.max(), _MIN_BORDER_WIDTH)
    has_pattern = is_interior.sum() >= _MIN_INTERIOR_CELLS and expected[is_interior].std() >= _MIN_PATTERN_STD
    return not has_pattern or _compute_similarity(expected[is_interior], actual[is_interior]) >= _MIN_SIMILARITY


def _compute_orientations(crop: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Return gradients as complex numbers of twice the angle, so that dark on light equals light on dark."""
    pixels = cv2.resize(crop, size, interpolation=cv2.INTER_AREA).astype(np.float32)
    gradients = (cv2.Sobel(pixels, -1, 1, 0) + 1j * cv2.Sobel(pixels, -1, 0, 1)) / 8
    squares = (gradients**2).mean(-1)
    return gaussian_filter(squares / (np.abs(squares) + 1) ** _CONTRAST_EXPONENT, _BLUR_SIGMA, mode="mirror")


def _compute_similarity(expected: np.ndarray, actual: np.ndarray) -> float:
    """Return 1 for equal orientations, and about 0 for unrelated ones or if either crop is uniform."""
    expected, actual = expected - expected.mean(), actual - actual.mean()  # Ignore a uniform orientation.
    return float(
        2 * np.vdot(expected, actual).real / (np.vdot(expected, expected).real + np.vdot(actual, actual).real + 1e-3)
    )
