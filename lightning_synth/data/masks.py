"""Conversion between COCO segmentations, masks and polygons. pycocotools does not validate its input, so this does."""

import re
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from pycocotools import mask as coco_mask

from lightning_synth.data.images import MAX_PIXELS, Size
from lightning_synth.data.record import Record

MAX_PERIMETER = 2_000_000  # In pixels, for each of which pycocotools allocates about 100 bytes.
_COMPRESSED_COUNTS = re.compile("(?:[P-o]{0,6}[0-O])++")
_PARSE_ERRORS = (LookupError, TypeError, ValueError, OverflowError)


def decode_mask(record: Record, index: int) -> np.ndarray | None:
    """Return the (H, W) boolean mask of object `index`, or None if it has no valid segmentation."""
    if not record.segmentations or record.size is None:
        return None
    mask = decode_resized_mask(record.segmentations[index], record.size, record.size)
    return None if mask is None else np.ascontiguousarray(mask)


def decode_resized_mask(segmentation: Any, image_size: Size, size: Size) -> np.ndarray | None:
    """Rasterize a segmentation of an image of `image_size` directly at `size`, which must not be larger.

    Returns:
        An (H, W) boolean mask, or None if the segmentation is invalid or empty. The mask is in column-major order,
        because a row-major copy would cost more than decoding.
    """
    if size != image_size and isinstance(segmentation, dict):
        segmentation = _resize_rle(segmentation, image_size, size)
    elif size != image_size:
        scale = np.divide(size, image_size)
        segmentation = [
            (np.reshape(part, (-1, 2)) * scale).ravel().tolist() for part in parse_polygons(segmentation, image_size)
        ]
    rle = to_rle(segmentation, size)
    return None if rle is None else coco_mask.decode(rle).view(bool)


def encode_mask(mask: np.ndarray) -> dict[str, Any]:
    """Encode a boolean mask as COCO's compressed RLE, in JSON-serializable values."""
    rle = coco_mask.encode(np.asfortranarray(mask, np.uint8))
    return {"size": list(mask.shape), "counts": rle["counts"].decode()}


def to_rle(segmentation: Any, size: Size) -> Any:
    """Return a compressed RLE that is safe to pass to pycocotools, or None if the segmentation is invalid or empty."""
    width, height = size
    if not segmentation or width * height > MAX_PIXELS:
        return None
    try:
        if isinstance(segmentation, dict):
            rle = coco_mask.frPyObjects(
                {"size": [height, width], "counts": _parse_run_lengths(segmentation, size)}, height, width
            )
        elif parts := parse_polygons(segmentation, size):
            rle = coco_mask.merge(coco_mask.frPyObjects(parts, height, width))
        else:
            return None
    except _PARSE_ERRORS:
        return None
    return rle if coco_mask.area(rle) else None


def parse_polygons(segmentation: Any, size: Size) -> list[list[float]]:
    """Return the polygons with at least three points, or none if any is invalid or far outside the image."""
    try:
        parts = segmentation if isinstance(segmentation[0], list) else [segmentation]
        point_arrays = [points for part in parts if len(points := np.array(part, float).reshape(-1, 2)) >= 3]
    except _PARSE_ERRORS:
        return []
    if not all((np.abs(points) <= 2 * max(size)).all() for points in point_arrays):
        return []
    perimeter = sum(np.abs(np.diff(points, axis=0, append=points[:1])).sum() for points in point_arrays)
    return [points.ravel().tolist() for points in point_arrays] if perimeter <= MAX_PERIMETER else []


def compute_segmentation_box(segmentation: Any, size: Size) -> list[float] | None:
    """Return the XYXY box around a segmentation, or None if it is invalid or empty."""
    if isinstance(segmentation, dict) and (rle := to_rle(segmentation, size)):
        left, top, width, height = coco_mask.toBbox(rle).tolist()
        return [left, top, left + width, top + height]
    return compute_polygon_box(np.concatenate(parts)) if (parts := parse_polygons(segmentation, size)) else None


def compute_polygon_box(polygon: ArrayLike) -> list[float]:
    points = np.reshape(polygon, (-1, 2))
    return [*points.min(0).tolist(), *points.max(0).tolist()]


def is_box_mismatched(box: ArrayLike, mask_box: ArrayLike) -> bool:
    """Whether an edge of `box` differs from that of `mask_box` by more than a quarter of its side plus 2 pixels."""
    limits = np.reshape(mask_box, (2, 2))
    return bool((np.abs(np.reshape(box, (2, 2)) - limits) > (limits[1] - limits[0]) / 4 + 2).any())


def compute_corners(box: ArrayLike, degrees: float = 0) -> np.ndarray:
    """Return the (4, 2) corners of an XYXY box, rotated clockwise about its center by `degrees`."""
    left, top, right, bottom = np.asarray(box, float)
    points = np.array([[left, top], [right, top], [right, bottom], [left, bottom]])
    if not degrees:
        return points
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return ((points - points.mean(0)) @ [[cos, sin], [-sin, cos]] + points.mean(0)).round(6)


def is_rectangle(polygon: Sequence[float]) -> bool:
    """Whether a polygon is an axis-aligned rectangle."""
    return len(polygon) == 8 and len(set(polygon[::2])) == len(set(polygon[1::2])) == 2


def to_polygon(segmentation: Any, size: Size) -> np.ndarray | None:
    """Return one (N, 2) polygon that covers the same pixels. Zero-width edges connect its components and holes."""
    parts = [np.reshape(part, (-1, 2)) for part in parse_polygons(segmentation, size)]
    if len(parts) == 1 and (len(parts[0]) == 4 or (np.abs(parts[0] - parts[0].clip(0, size)) <= 1).all()):
        return parts[0]  # An oriented box keeps its four corners, even outside the image.
    if (rle := to_rle(segmentation, size)) is None:
        return None
    if parts:
        joined = reduce(_join_polygons, parts).clip(0, size)
        if (new_rle := to_rle([joined.ravel().tolist()], size)) and coco_mask.iou([new_rle], [rle], [0]).item() > 0.99:
            return joined
    return reduce(_join_polygons, _trace_contours(coco_mask.decode(rle)))


def _trace_contours(mask: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the contours of a mask's components and holes. OpenCV traces pixel centers, so the mask is doubled."""
    import cv2  # It is slow to import, and only exports need it.

    doubled = np.ascontiguousarray(mask.repeat(2, 0).repeat(2, 1))
    for contour in cv2.findContours(doubled, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]:
        points = (contour[:, 0] + 1) // 2
        yield points[(points != np.roll(points, 1, 0)).any(1)].astype(float)


def _join_polygons(polygon: np.ndarray, part: np.ndarray) -> np.ndarray:
    """Insert `part` into `polygon` at a nearby vertex, connected by one edge that is traversed both ways."""
    exit_index = np.abs(polygon - part.mean(0)).sum(1).argmin()
    entry_index = np.abs(part - polygon[exit_index]).sum(1).argmin()
    return np.concatenate(
        [polygon[: exit_index + 1], part[entry_index:], part[: entry_index + 1], polygon[exit_index:]]
    )


def _parse_run_lengths(rle: dict[str, Any], size: Size) -> list[int]:
    """Return an RLE's run lengths, and raise `ValueError` unless they cover an image of `size`."""
    counts = rle["counts"]
    runs = _decompress_counts(counts) if isinstance(counts, str) else [int(run) for run in counts]
    if list(map(int, rle["size"])) != [size[1], size[0]] or min(runs) < 0 or sum(runs) != size[0] * size[1]:
        raise ValueError("not an RLE of this image")
    return runs


def _resize_rle(rle: dict[str, Any], image_size: Size, size: Size) -> dict[str, Any] | None:
    """Resize by nearest neighbor: a run's new length is the number of new pixel centers that it contains."""
    try:
        run_ends = np.cumsum(_parse_run_lengths(rle, image_size))
    except _PARSE_ERRORS:
        return None
    columns, rows = (
        ((np.arange(new) + 0.5) * old / new).astype(int) for old, new in zip(image_size, size, strict=True)
    )
    centers = (columns[:, None] * image_size[1] + rows).ravel()
    return {"size": [size[1], size[0]], "counts": np.diff(np.searchsorted(centers, run_ends), prepend=0).tolist()}


def _decompress_counts(text: str) -> list[int]:
    """Decode COCO's run lengths: signed, 5 bits per character, and from the fourth on relative to the second last."""
    if not _COMPRESSED_COUNTS.fullmatch(text):
        raise ValueError("not a compressed RLE")
    codes = np.frombuffer(text.encode(), np.uint8).astype(np.int64) - 48
    last_indices = np.flatnonzero(codes < 32)
    lengths = np.diff(last_indices, prepend=-1)
    first_indices = last_indices - lengths + 1
    digit_indices = np.arange(len(codes)) - np.repeat(first_indices, lengths)
    runs = np.add.reduceat((codes & 31) << 5 * digit_indices, first_indices) - (codes[last_indices] >> 4 << 5 * lengths)
    runs[1::2], runs[2::2] = runs[1::2].cumsum(), runs[2::2].cumsum()
    return runs.tolist()
