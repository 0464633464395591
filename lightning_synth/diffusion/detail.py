"""Resizing generated images that have a lower resolution than their source.

Sharp source objects on a blurry generated background would be a shortcut feature for a detector.
"""

import cv2
import numpy as np
from PIL import Image

from lightning_synth.data.images import Size, compute_downscaled_size

MAX_VIEW_SIDE = 1333  # Pixels on the longer side, to which common detectors downscale an image.

_MIN_BLURRY_FACTOR = 1.5  # An image that is upscaled by at least this factor is visibly blurry.
_STRIP_HEIGHT = 32  # Rows per strip, few enough to stay in the CPU cache between Pillow and OpenCV.
_MIN_DETAIL_FRACTION = 0.4  # Below this fraction of the source's detail, a pyramid level counts as blurry.
_MIN_LEVEL_SIDE = 48  # Pixels on the shorter side. Coarser pyramid levels contain content, not detail.


def compute_view_size(frame: Size) -> Size:
    """Return the size at which models receive an image of size `frame`, and at which its masks are computed."""
    return compute_downscaled_size(frame, MAX_VIEW_SIDE)


def is_upscaled(size: Size, frame: Size) -> bool:
    return np.divide(frame, size).max() >= _MIN_BLURRY_FACTOR


def resample_image(image: Image.Image, size: Size) -> Image.Image:
    """Return `image` at `size`. The filter is Lanczos, except for large images, where that would stall the device."""
    if image.size == size:
        return image
    if max(size) >= MAX_VIEW_SIDE and is_upscaled(image.size, size):
        return Image.fromarray(cv2.resize(np.asarray(image), size, interpolation=cv2.INTER_CUBIC))
    if max(image.size) > 2 * MAX_VIEW_SIDE:
        return image.resize(size, Image.Resampling.BILINEAR, reducing_gap=1)
    return image.resize(size, Image.Resampling.LANCZOS)


def add_source_detail(
    generated: Image.Image, source: Image.Image, downscaled: Image.Image | None = None
) -> Image.Image:
    """Return `generated` upscaled to the size of `source`, with the high frequencies of `source` added.

    `downscaled` is `source` at the size of `generated`. Where those two are equal, the result equals `source`.
    """
    downscaled = downscaled or resample_image(source, generated.size)
    # The difference is halved and offset to fit in uint8.
    half_difference = cv2.addWeighted(np.asarray(generated), 0.5, np.asarray(downscaled), -0.5, 128)
    half_difference = cv2.resize(half_difference, source.size, interpolation=cv2.INTER_CUBIC)
    result = Image.new(source.mode, source.size, None)  # Uninitialized, because the loop writes every pixel.
    for top in range(0, source.height, _STRIP_HEIGHT):
        strip = np.asarray(source.crop((0, top, source.width, min(top + _STRIP_HEIGHT, source.height))))
        strip = cv2.addWeighted(strip, 1, half_difference[top : top + _STRIP_HEIGHT], 2, -256)
        result.paste(Image.fromarray(strip), (0, top))
    return result


def match_source_sharpness(source: Image.Image, generated: Image.Image) -> Image.Image:
    """Return `generated` at the size and sharpness of `source`, as a background for the source's objects."""
    return (
        add_source_detail(generated, source)
        if is_upscaled(generated.size, source.size)
        else resample_image(generated, source.size)
    )


def estimate_blur_factors(generated: Image.Image, source: Image.Image, objects: np.ndarray) -> tuple[int, int]:
    """Estimate by which power of two `generated` was upscaled, separately for its background and its objects.

    Both images and the boolean mask `objects` have the same size.
    """
    actual, reference = np.asarray(generated.getchannel("G")), np.asarray(source.getchannel("G"))
    inside = objects.view(np.uint8)
    factors, is_blurry = np.ones(2, int), np.ones(2, bool)
    while is_blurry.any() and min(actual.shape) >= 2 * _MIN_LEVEL_SIDE:
        regions = [region if region.any() else None for region in (1 - inside, inside)]
        is_blurry &= _measure_detail(actual, regions) < _MIN_DETAIL_FRACTION * _measure_detail(reference, regions)
        factors[is_blurry] *= 2
        actual, reference, inside = cv2.pyrDown(actual), cv2.pyrDown(reference), inside[::2, ::2].copy()
    return int(factors[0]), int(factors[1])


def _measure_detail(gray: np.ndarray, regions: list[np.ndarray | None]) -> np.ndarray:
    laplacian = cv2.Laplacian(gray, cv2.CV_16S)
    return np.array([cv2.norm(laplacian, cv2.NORM_L2, region) for region in regions])
