"""Pixel-level comparisons of two images. Images are (H, W, 3) uint8 arrays, and differences are in gray levels."""

from enum import IntEnum
from itertools import product
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

FRAME_SIZE = 64
"""The width and height at which video frames are compared."""

_MAX_CAMERA_SHIFT = 10  # Between consecutive frames, in pixels at FRAME_SIZE.
_MAX_OBJECT_SHIFT = 6  # The same for an object, relative to the view.
_PATCH_SIZE = 8
_VISIBLE_DIFFERENCE = 6
_MAX_COLOR_OFFSET = 3.5  # Between the mean colors of copies.
_MAX_EXPOSURE_CHANGE = 20  # Between consecutive frames.
_MIN_NOISE_LEVEL = 0.4
_MAX_FLAT_COLOR_COUNT = 16  # Compression or interpolation leaves an image with more colors.
_MIN_INLIER_COUNT = 10
_MIN_TEXTURED_KEYPOINT_COUNT = 100  # With fewer keypoints, too few may survive an augmentation.
_MIN_ALIGNED_CORRELATION = 0.85


class NormalizedObjects(NamedTuple):
    boxes: np.ndarray
    """(N, 4) XYXY, as fractions of the image's width and height."""
    labels: np.ndarray


class Continuity(IntEnum):
    NONE = 0
    SCENE = 1
    """The same view, in which an object has appeared, disappeared or jumped, as in stills from a fixed camera."""
    MOTION = 2
    """The same view, in which everything is at or near its previous position."""


def list_orientations(image: np.ndarray) -> list[np.ndarray]:
    """Return the eight mirrorings and right-angle rotations of `image`, starting with the identity."""
    return [np.rot90(mirrored, rotation) for mirrored in (image, image[:, ::-1]) for rotation in range(4)]


def is_copy(first: np.ndarray, second: np.ndarray, max_size: int, unmatched_boxes: np.ndarray | None = None) -> bool:
    """Return whether resizing, compression and orientation explain the difference in every region.

    Args:
        first: An image.
        second: The image to compare it with.
        max_size: The largest width and height at which to compare.
        unmatched_boxes: Normalized boxes that only one of the images has. The tolerance is lower inside them.
    """
    first_small, second_small = _resize(first, 32, 32), _resize(second, 32, 32)
    # A single object on a plain background can coincide with the mirror image of another one.
    if np.mean(np.abs(first_small - np.median(first_small, axis=(0, 1))).max(axis=2) > _VISIBLE_DIFFERENCE) > 0.1:
        errors = [cv2.norm(first_small, np.ascontiguousarray(view)) for view in list_orientations(second_small)]
        second = list_orientations(second)[np.argmin(errors)]
    if np.array_equal(first, second):
        return True
    has_same_size = first.shape == second.shape
    if has_same_size and _has_flat_colors(first) and _has_flat_colors(second):
        return False  # Neither image was compressed or resized, so every difference is in the content.
    height, width = np.minimum(np.minimum(first.shape[:2], second.shape[:2]), max_size).tolist()
    first, second = (cv2.cvtColor(_resize(image, width, height), cv2.COLOR_RGB2YCrCb) for image in (first, second))
    if np.abs(np.subtract(cv2.mean(first), cv2.mean(second))).max() > _MAX_COLOR_OFFSET:
        return False
    if _has_different_noise(_apply_band_pass(first[..., 0]), _apply_band_pass(second[..., 0])):
        return False

    difference = np.abs(cv2.GaussianBlur(first.astype(np.float32) - second, (0, 0), 2))
    luma_edge_range = (0.04, 0.15 if has_same_size else 0.3)  # Resizing can shift edges.
    luma_error = _divide_by_tolerance(difference[..., 0], _compute_contrast(first, second, 9), 5, luma_edge_range)
    # JPEG stores chroma at a lower resolution and precision.
    chroma_difference = np.maximum(difference[..., 1], difference[..., 2])
    chroma_error = _divide_by_tolerance(chroma_difference, _compute_contrast(first, second, 21), 14, (0.12, 0.3))
    error = np.maximum(luma_error, chroma_error)
    in_box = np.zeros(error.shape, bool)
    for box in () if unmatched_boxes is None else unmatched_boxes * [width, height, width, height]:
        left, top, right, bottom = (box + np.array([-2, -2, 3, 3])).clip(0).astype(int)
        in_box[top:bottom, left:right] = True
    differs_in_box = not in_box.all() and error[in_box].max(initial=0) > max(0.5, 2 * error[~in_box].max())
    return bool(error.max() <= 1 and not differs_in_box)


def is_augmented_version(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether one image is the other after cropping, rotation, shearing, mirroring or a color change."""
    first, second = (
        _resize(image, *(max(1, 320 * length // max(image.shape[:2])) for length in image.shape[1::-1]))
        for image in (first, second)
    )
    sift = cv2.SIFT.create(500)
    keypoints, descriptors = sift.detectAndCompute(_to_gray(first), None)
    for mirrored in (second, second[:, ::-1]):
        other_keypoints, other_descriptors = sift.detectAndCompute(_to_gray(mirrored), None)
        if (keypoint_count := min(len(keypoints), len(other_keypoints))) < _MIN_INLIER_COUNT:
            break
        # Keyed by position, because false matches often share one keypoint.
        matches = {
            other_keypoints[nearest.trainIdx].pt: keypoints[nearest.queryIdx].pt
            for nearest, second_nearest in cv2.BFMatcher().knnMatch(descriptors, other_descriptors, k=2)
            if nearest.distance < 0.75 * second_nearest.distance
        }
        if len(matches) >= _MIN_INLIER_COUNT:
            _, inliers = cv2.estimateAffine2D(np.array(list(matches.values())), np.array(list(matches)))
            if inliers.sum() >= _MIN_INLIER_COUNT:
                return True
    return keypoint_count < _MIN_TEXTURED_KEYPOINT_COUNT and _is_correlated_after_alignment(first, second)


def classify_continuity(
    first: np.ndarray, second: np.ndarray, first_objects: NormalizedObjects, second_objects: NormalizedObjects
) -> Continuity:
    """Return how well `second` fits as the video frame after `first`."""
    if first.shape != second.shape:
        return Continuity.NONE
    if _has_flat_colors(first) and _has_flat_colors(second) and np.array_equal(_find_edges(first), _find_edges(second)):
        return Continuity.NONE  # The same shapes in other colors.
    before, after = _downscale_frame(first), _downscale_frame(second)
    correlation, shift = find_best_shift(
        _apply_band_pass(_to_gray(before)), _apply_band_pass(_to_gray(after)), _MAX_CAMERA_SHIFT
    )
    exposure_change = np.median(before - after, axis=(0, 1))
    if correlation < 0.5 or np.abs(exposure_change).max() > _MAX_EXPOSURE_CHANGE:
        return Continuity.NONE
    after += exposure_change
    if np.quantile(np.abs(before - after), 0.75) < _VISIBLE_DIFFERENCE / 4:
        shift = np.zeros(2, int)  # An object on a plain background has moved, and not the camera.
    change, residual = _measure_change(before, after, shift)
    if (
        np.median(np.abs(before - after)) > _VISIBLE_DIFFERENCE / 2
        and shift.any()
        and residual < 2 * _VISIBLE_DIFFERENCE
    ):
        return Continuity.MOTION  # Only the camera has moved.

    untracked_count = min(
        len(find_unmatched_boxes(first_objects, second_objects, offset, _MAX_OBJECT_SHIFT / FRAME_SIZE))
        for offset in (0, np.tile(shift, 2) / FRAME_SIZE)
    )
    object_counts = len(first_objects.labels), len(second_objects.labels)
    if all(object_counts) and untracked_count == sum(object_counts):
        return Continuity.NONE
    moving_count = len(find_unmatched_boxes(first_objects, second_objects)) - untracked_count
    # A moving object also changes shape. Boxes that track it are evidence of motion, so the residual may be larger.
    max_residual_ratio = 0.9 if moving_count else 0.7
    if change <= _VISIBLE_DIFFERENCE and not shift.any() and not object_counts[0]:  # Too small for FRAME_SIZE.
        before, after = map(_downscale_frame, _crop_largest_difference(first, second))
        change, residual = _measure_change(before, after + exposure_change, shift)
        max_residual_ratio = 0.52  # In the crop, a shift explains a small motion well.
    is_explained = residual <= max(_VISIBLE_DIFFERENCE, max_residual_ratio * change)
    return Continuity.MOTION if is_explained and 2 * untracked_count <= moving_count else Continuity.SCENE


def are_stills_on_plain_background(thumbnails: np.ndarray, class_sample: np.ndarray) -> bool:
    """Return whether `thumbnails` have a plain background, and are no nearer to the next than to `class_sample`."""
    mean_image = thumbnails.mean(axis=0)
    if np.mean(np.abs(mean_image - np.median(mean_image)) > _VISIBLE_DIFFERENCE) > 0.5:
        return False
    points = _to_points(thumbnails)
    distances = cdist(points, _to_points(class_sample))
    return bool(distances.any() and _compute_mean_distance(points, 1) >= 0.7 * distances[distances > 0].mean())


def changes_gradually(thumbnails: np.ndarray, lag: int) -> bool:
    """Return whether consecutive thumbnails are clearly nearer to each other than those that are `lag` apart."""
    points = _to_points(thumbnails)
    return _compute_mean_distance(points, 1) < 0.7 * _compute_mean_distance(points, lag)


def find_best_shift(first: np.ndarray, second: np.ndarray, max_shift: int) -> tuple[float, np.ndarray]:
    """Return the highest correlation of the center of `first` with a region of `second`, and its (x, y) offset."""
    center = first[max_shift:-max_shift, max_shift:-max_shift]
    if first.std() < 0.05:
        return 0, np.zeros(2, int)
    unshifted = float(cv2.matchTemplate(second, first, cv2.TM_CCOEFF_NORMED).item())
    _, shifted, _, corner = cv2.minMaxLoc(cv2.matchTemplate(second, center, cv2.TM_CCOEFF_NORMED))
    has_moved = shifted > unshifted and center.std() > first.std() / 4  # A blank center matches anywhere.
    return (shifted, np.subtract(corner, max_shift)) if has_moved else (unshifted, np.zeros(2, int))


def find_unmatched_boxes(
    first: NormalizedObjects, second: NormalizedObjects, shift: np.ndarray | int = 0, tolerance: float = 0.01
) -> np.ndarray:
    """Return the boxes of both images for which the other has no box of the same class within `tolerance`."""
    # With the label as a fifth coordinate, boxes of different classes are at least 1 apart.
    first_points = np.column_stack([first.boxes + shift, first.labels])
    second_points = np.column_stack([second.boxes, second.labels])
    first_distances, _ = KDTree(second_points).query(first_points, p=np.inf)
    second_distances, _ = KDTree(first_points).query(second_points, p=np.inf)
    return np.concatenate([first.boxes[first_distances > tolerance], second.boxes[second_distances > tolerance]])


def _is_correlated_after_alignment(first: np.ndarray, second: np.ndarray) -> bool:
    """Search mirrorings, rotations, scales and shifts for a match of the center of `first` in `second`."""
    first, second = (_apply_band_pass(_resize(image, 40, 40)) for image in (first, second))
    for mirrored, angle, scale in product((first, cv2.flip(first, 1)), range(0, 360, 6), (1, 0.88, 1.14, 0.77, 1.3)):
        matrix = cv2.getRotationMatrix2D((19.5, 19.5), angle, scale) - np.array([[0, 0, 6], [0, 0, 6]])
        center = cv2.warpAffine(mirrored, matrix, (28, 28), borderMode=cv2.BORDER_REPLICATE)
        if (
            center.std() > 0.05
            and cv2.matchTemplate(second, center, cv2.TM_CCOEFF_NORMED).max() > _MIN_ALIGNED_CORRELATION
        ):
            return True
    return False


def _resize(image: np.ndarray, width: int, height: int) -> np.ndarray:
    return cv2.resize(np.ascontiguousarray(image), (width, height), interpolation=cv2.INTER_AREA)


def _to_gray(image: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(np.ascontiguousarray(image), cv2.COLOR_RGB2GRAY)


def _to_points(thumbnails: np.ndarray) -> np.ndarray:
    """Blur each thumbnail, subtract its mean, and flatten it."""
    points = gaussian_filter(thumbnails.astype(np.float32), 1, axes=(1, 2)).reshape(len(thumbnails), -1)
    return points - points.mean(axis=1, keepdims=True)


def _compute_mean_distance(points: np.ndarray, lag: int) -> float:
    return float(np.linalg.norm(points[lag:] - points[:-lag], axis=1).mean())


def _apply_band_pass(image: np.ndarray) -> np.ndarray:
    """Remove the lighting, and the highest frequencies, which resizing does not preserve."""
    image = image.astype(np.float32)
    return cv2.GaussianBlur(image, (0, 0), 1) - cv2.GaussianBlur(image, (0, 0), 3)


def _has_flat_colors(image: np.ndarray) -> bool:
    return Image.fromarray(image).getcolors(_MAX_FLAT_COLOR_COUNT) is not None


def _find_edges(image: np.ndarray) -> np.ndarray:
    return cv2.morphologyEx(image, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)).any(axis=2)


def _has_different_noise(first: np.ndarray, second: np.ndarray) -> bool:
    """Distinguish plain surfaces by their noise, which copying can attenuate but not decorrelate."""
    if (first - second).std() + 0.01 > max(first.std(), second.std()):
        return True
    # The edges of a shared object would dominate the global statistic, so also compare local windows.
    first_variance, second_variance, covariance = (
        cv2.blur(moment, (12, 12)) for moment in (first * first, second * second, first * second)
    )
    has_noise = np.minimum(first_variance, second_variance) > _MIN_NOISE_LEVEL**2
    is_uncorrelated = covariance < 0.3 * np.sqrt(np.abs(first_variance * second_variance))
    return bool((has_noise & is_uncorrelated).mean() > 0.2)


def _compute_contrast(first: np.ndarray, second: np.ndarray, window_size: int) -> np.ndarray:
    """Return the smaller of the images' local value ranges, so that a new object does not raise the tolerance."""
    kernel = np.ones((window_size, window_size), np.uint8)
    ranges = np.minimum(*(cv2.morphologyEx(image, cv2.MORPH_GRADIENT, kernel) for image in (first, second)))
    return np.maximum.reduce(cv2.split(ranges)).astype(np.float32)


def _divide_by_tolerance(
    difference: np.ndarray, contrast: np.ndarray, max_flat_error: float, edge_range: tuple[float, float]
) -> np.ndarray:
    """Return each difference as a fraction of the error that resizing and compression can cause at that pixel.

    That error is up to `max_flat_error` anywhere, plus a fraction in `edge_range` of the local contrast. Resizing and
    compression affect the whole image, so both tolerances grow with the mean difference.
    """
    mean_difference = difference.mean()
    flat_tolerance = min(max_flat_error, max_flat_error / 2 + 5 * mean_difference)
    edge_tolerance = min(edge_range[1], edge_range[0] + 15 * mean_difference / (contrast.mean() + 1))
    return difference / (flat_tolerance + edge_tolerance * contrast)


def _downscale_frame(image: np.ndarray) -> np.ndarray:
    return cv2.GaussianBlur(_resize(image, FRAME_SIZE, FRAME_SIZE).astype(np.float32), (0, 0), 0.7)


def _crop_largest_difference(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Crop both images to a quarter of their width and height, around their largest difference."""
    x, y = cv2.minMaxLoc(cv2.blur(_to_gray(cv2.absdiff(first, second)), (5, 5)))[3]
    size = np.maximum(np.array(first.shape[:2]) // 4, 1)
    top, left = np.clip((y, x) - size // 2, 0, first.shape[:2] - size)
    window = np.s_[top : top + size[0], left : left + size[1]]
    return first[window], second[window]


def _measure_change(first: np.ndarray, second: np.ndarray, shift: np.ndarray) -> np.ndarray:
    """Return the largest patch difference after the camera's `shift`, and the residual after local motion too."""
    return np.maximum(_compare_patches(first, second, shift), _compare_patches(second, first, -shift))


def _compare_patches(first: np.ndarray, second: np.ndarray, shift: np.ndarray) -> tuple[float, float]:
    """`_measure_change` for the patches of `first` only."""
    margin, kernel = _MAX_CAMERA_SHIFT + _MAX_OBJECT_SHIFT, np.ones((3, 3), np.uint8)
    padded = np.pad(second, ((margin, margin), (margin, margin), (0, 0)), mode="edge")
    # Accept any value that a further shift by half a pixel could produce.
    low, high = (padded + cv2.erode(padded, kernel)) / 2, (padded + cv2.dilate(padded, kernel)) / 2
    border = _PATCH_SIZE // 2
    columns, rows = (slice(max(0, -step) + border, FRAME_SIZE - max(0, step) - border) for step in shift)

    def compute_errors(offset: np.ndarray) -> np.ndarray:
        x, y = margin + offset
        window = np.s_[y : y + FRAME_SIZE, x : x + FRAME_SIZE]
        excess = np.maximum(np.maximum(first - high[window], low[window] - first), 0)
        return cv2.blur(cv2.transform(excess, np.full((1, 3), 1 / 3)), (_PATCH_SIZE, _PATCH_SIZE))[rows, columns]

    change = compute_errors(shift).max()
    if change <= _VISIBLE_DIFFERENCE:
        return change, change
    steps = product(range(-_MAX_OBJECT_SHIFT, _MAX_OBJECT_SHIFT + 1), repeat=2)
    return change, np.min([compute_errors(shift + step) for step in steps], axis=0).max()
