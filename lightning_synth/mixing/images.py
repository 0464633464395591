"""Loading images as uint8 tensors, downscaled to `max_size`, with their labels in the same coordinates."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import cv2
import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2.functional import pil_to_tensor, resize

from lightning_synth.data import Record
from lightning_synth.data.images import Size, compute_downscaled_size, decode_resized, get_portable_suffix
from lightning_synth.data.masks import decode_resized_mask
from lightning_synth.generation import DiskCache, compute_digest

BoxSlices = tuple[slice, slice]
"""Rows and columns."""

_JPEG_START, _JPEG_END = b"\xff\xd8", b"\xff\xd9"
# Despite their names, these flags set only the scale. OpenCV's flags for color would also request BGR.
_SCALE_FLAGS = {8: cv2.IMREAD_REDUCED_GRAYSCALE_8, 4: cv2.IMREAD_REDUCED_GRAYSCALE_4, 2: cv2.IMREAD_REDUCED_GRAYSCALE_2}
_CACHE_NAMESPACE = "shrunk-1"  # Increment the version when decoding or resizing changes.
_MAX_CACHED_BYTES = 8 * 2**30  # Half of the cache. A larger set would evict its images before the next epoch.
# In pixels. Above the error of YOLO's six decimals in a 10,000-pixel image, and below the step of COCO's two decimals.
_BOX_TOLERANCE = 0.008


class ImageLoader:
    """Decodes images, and keeps large ones downscaled in the host's cache. The cache never changes the pixels.

    Even at a reduced scale, a JPEG decoder must decompress the whole file, which is half the work of a full decode.

    Args:
        max_size: The longer side that the images will be downscaled to, if any.
        image_count: The number of images in an epoch.
    """

    def __init__(self, max_size: int | None, image_count: int) -> None:
        self.max_size, self._cache = max_size, DiskCache(_CACHE_NAMESPACE)
        self._min_cached_side = math.inf
        if max_size and 3 * max_size**2 * image_count <= _MAX_CACHED_BYTES:
            self._min_cached_side = 2 * max_size

    def load_real(self, record: Record) -> Tensor:
        if record.size and max(record.size) >= self._min_cached_side and not record.pixels:
            with suppress(OSError):  # `read_pixels` reports what is wrong with the file.
                content_hash = compute_digest(record.file.read_bytes(), record.value_range)
                return self._load_cached(content_hash, record.size, partial(read_pixels, record, self.max_size))
        return read_pixels(record, self.max_size)

    def load_synthetic(self, data: bytes, size: Size | None) -> Tensor | None:
        if size and max(size) >= self._min_cached_side:
            return self._load_cached(compute_digest(data), size, partial(decode_pixels, data, size, self.max_size))
        return decode_pixels(data, size, self.max_size)

    def _load_cached(self, content_hash: str, full_size: Size, load: Callable[[], Tensor | None]) -> Any:
        width, height = size = compute_downscaled_size(full_size, self.max_size)
        key = f"{content_hash}/{full_size}/{size}"
        if len(data := self._cache.get(key)) == 3 * width * height:
            writable_data = bytearray(data)  # Pasting modifies the pixels.
            return from_array(np.frombuffer(writable_data, np.uint8).reshape(height, width, 3))
        if (pixels := load()) is not None:
            pixels = _resize_pixels(pixels, size)
            self._cache.store(key, to_array(pixels).tobytes())
        return pixels


@dataclass(frozen=True)
class LabeledImage:
    """Pixels, with a record whose labels are in their coordinates."""

    pixels: Tensor
    """(3, H, W) uint8."""
    record: Record
    compute_mask: Callable[[int], np.ndarray]
    """Returns the (H, W) bool mask of an object, or its box if it has none. Most masks are never needed."""
    is_pasted: np.ndarray

    @classmethod
    def from_record(cls, pixels: Tensor, record: Record, max_size: int | None = None) -> Self:
        """Downscale both if the longer side exceeds `max_size`. `pixels` may have been decoded at a reduced scale."""
        size, scaled = compute_downscaled_size(record.frame, max_size), record
        if size != record.frame:
            scale = np.tile(np.divide(size, record.frame), 2).astype(np.float32)
            scaled = replace(record, size=size, boxes=record.boxes * scale, areas=record.areas * scale[:2].prod())
        compute_mask = partial(_compute_mask, record, scaled.boxes, size)
        return cls(_resize_pixels(pixels, size), scaled, compute_mask, np.zeros(len(record.boxes), bool))


def read_pixels(record: Record, max_size: int | None = None) -> Tensor:
    """Return `record.load()` as a (3, H, W) uint8 tensor. OpenCV decodes a plain JPEG identically, with no copy.

    With `max_size`, the result may have any scale down to that size. `LabeledImage.from_record` does the rest.
    """
    is_jpeg = not record.pixels and record.file.name.lower().endswith((".jpg", ".jpeg"))
    if is_jpeg and get_portable_suffix(record.file, record.size) == ".jpg":
        data = record.file.read_bytes()
        if data.endswith(_JPEG_END) and (pixels := decode_pixels(data, record.size, max_size)) is not None:
            return pixels
    return pil_to_tensor(record.thumbnail(max_size) if max_size else record.load())


def decode_pixels(data: bytes, size: Size | None = None, max_size: int | None = None) -> Tensor | None:
    """Decode an RGB file, or return None if it is corrupt.

    A JPEG of `size` is decoded at the smallest scale whose longer side is at least `max_size`.
    """
    flags = cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION
    if size and max_size and max(size) >= 2 * max_size and data.startswith(_JPEG_START):
        scale = next(scale for scale in _SCALE_FLAGS if max(size) >= scale * max_size)
        if size[0] % scale or size[1] % scale:  # The last row or column is partial, and only Pillow corrects for that.
            image = decode_resized(data, compute_downscaled_size(size, max_size))
            return None if image is None else pil_to_tensor(image)
        flags |= _SCALE_FLAGS[scale]
    array = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    return None if array is None else from_array(array)


def to_contiguous_tensor(image: Tensor | Image.Image) -> Tensor:
    """Convert the output of a transform to a plain, contiguous tensor."""
    image = pil_to_tensor(image) if isinstance(image, Image.Image) else image.as_subclass(Tensor)
    if image.dtype != torch.uint8 or image.ndim != 3 or image.stride(0) != 1 or len(image) != 3:
        return image.contiguous()
    planes = np.empty(image.shape, np.uint8)
    cv2.split(image.numpy().transpose(1, 2, 0), list(planes))  # Four times as fast as `contiguous`.
    return torch.from_numpy(planes)


def to_array(image: Tensor) -> np.ndarray:
    """Convert to OpenCV's (H, W, 3) layout. A decoded image already has that memory layout, and is not copied."""
    array = image.as_subclass(Tensor).numpy().transpose(1, 2, 0)
    return array if array.flags.c_contiguous else cv2.merge(list(array.transpose(2, 0, 1)))


def from_array(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array).permute(2, 0, 1)


def get_box_window(box: np.ndarray) -> BoxSlices:
    """Return the rows and columns that an XYXY box touches by more than a rounding error."""
    left, top, right, bottom = box.tolist()
    return _get_pixel_span(top, bottom), _get_pixel_span(left, right)


def compute_bounding_box(mask: np.ndarray) -> np.ndarray:
    """Return the XYXY box of `mask`."""
    left, top, width, height = cv2.boundingRect(np.ascontiguousarray(mask).view(np.uint8))
    return np.array([left, top, left + width, top + height], np.float32)


def _get_pixel_span(start: float, stop: float) -> slice:
    first = min(int(start + _BOX_TOLERANCE), math.ceil(stop) - 1)
    return slice(first, max(math.ceil(stop - _BOX_TOLERANCE), first + 1))


def _resize_pixels(pixels: Tensor, size: Size) -> Tensor:
    return pixels if pixels.shape[1:] == size[::-1] else resize(pixels, [size[1], size[0]])


def _compute_mask(record: Record, boxes: np.ndarray, size: Size, index: int) -> np.ndarray:
    raster_size = compute_downscaled_size(
        record.frame, 2 * max(size)
    )  # Supersampling preserves the shape of a small object.
    mask = decode_resized_mask(record.segmentations[index], record.frame, raster_size) if record.segmentations else None
    if mask is not None:
        if raster_size != size:
            mask = (cv2.resize(mask.T.view(np.uint8) * 255, size[::-1]).T >> 7).view(bool)
        if mask[get_box_window(boxes[index])].any():
            return mask
    mask = np.zeros(size[::-1], bool)
    mask[get_box_window(boxes[index])] = True
    return mask
