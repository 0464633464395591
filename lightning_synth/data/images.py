"""Image loading as 8-bit RGB, in the orientation that the annotations refer to."""

import io
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from lightning_synth.errors import DataError

Size = tuple[int, int]
ValueRange = tuple[float, float]
"""The values that map to black and white in an image of more than 8 bits."""
_Box = tuple[float, float, float, float]

MAX_PIXELS = 80_000_000
IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".mpo", ".png", ".bmp", ".webp", ".gif", ".tif", ".tiff", ".ppm", ".pgm", ".avif"}
)
UNSUPPORTED_SUFFIXES = frozenset(
    {".heic", ".heif", ".hif", ".jxl", ".jp2", ".j2k", ".exr", ".hdr", ".tga", ".dcm", ".dicom"}
    | {".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2"}
)
"""Image types that are recognized but not decoded."""
HIGH_DEPTH_SUFFIXES = (".png", ".tif", ".tiff", ".ppm", ".pgm")
FULL_RANGES = ((0.0, 1.0), (0.0, 255.0), (0.0, 65535.0))
SYNTHETIC_COMMENT = b"A synthetic image, made with lightning-synth."
"""The comment that an export writes into each synthetic image."""
_MAX_HEADER_BYTES = 2**16 + 100  # A JPEG's first segment, and the comment.
_OUTLIER_FRACTION = 0.001  # Of an image's pixels, at each end of its range: dead, hot or "no data" values.
_HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftypmif1")
# An explicit list, because some of Pillow's other decoders run external programs.
_DECODERS = ("JPEG", "PNG", "BMP", "WEBP", "GIF", "TIFF", "PPM", "AVIF")
_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# The orientations that swap width and height, each with the operation that restores the stored pixels.
_INVERSE_TRANSPOSES = {5: _EXIF_TRANSPOSES[5], 6: _EXIF_TRANSPOSES[8], 7: _EXIF_TRANSPOSES[7], 8: _EXIF_TRANSPOSES[6]}


def load_image(
    path: str | Path, size: Size | None = None, value_range: ValueRange | None = None, resize: Size | None = None
) -> Image.Image:
    """Load an image as 8-bit RGB.

    Args:
        path: The image file.
        size: The annotated width and height. The EXIF orientation is applied unless only the stored pixels match it.
        value_range: The scale of an image of more than 8 bits. By default it is computed from the image.
        resize: A width and height to resize to. A large JPEG is then decoded at a reduced scale.

    Raises:
        DataError: If the file is missing, corrupt or too large, or matches `size` in neither orientation.
    """
    with _open_image(path) as file:
        transpose = _select_transpose(file, path, size)
        if resize and transpose in _INVERSE_TRANSPOSES.values():
            resize = resize[1], resize[0]
        box = _request_reduced_scale(file, resize) if resize else None
        image = _decode_rgb(file, path, value_range)
    if resize:
        image = resize_image(image, resize, box)
    return image if transpose is None else image.transpose(transpose)


def decode_resized(data: bytes, size: Size) -> Image.Image | None:
    """Decode an RGB JPEG with no EXIF orientation at `size`. Return None if it is corrupt."""
    with suppress(OSError), Image.open(io.BytesIO(data), formats=["JPEG"]) as file:
        return resize_image(file, size, _request_reduced_scale(file, size))
    return None


def resize_image(image: Image.Image, size: Size, box: _Box | None = None) -> Image.Image:
    """Resize with antialiased bilinear interpolation, as torchvision does."""
    return image.resize(size, Image.Resampling.BILINEAR, box, reducing_gap=3)


def compute_downscaled_size(size: Size, max_size: int | None) -> Size:
    """Scale `size` down, keeping its aspect ratio, so that neither side exceeds `max_size`."""
    if not max_size or max(size) <= max_size:
        return size
    width, height = (max(1, round(side * max_size / max(size))) for side in size)
    return width, height


def to_rgb(image: Image.Image, value_range: ValueRange | None = None) -> Image.Image:
    """Return an 8-bit RGB copy without metadata. Transparent pixels become white."""
    if is_high_depth_gray(image):  # Pillow's conversion clips such values at 255.
        values = np.asarray(image)
        image = Image.fromarray(_convert_to_8_bits(values, value_range or compute_value_range([values])))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    image.info = {}  # A remaining EXIF orientation would be applied a second time.
    return image


def map_by_size[Item, Result](
    function: Callable[[list[Item], Size], Sequence[Result]], items: Sequence[Item], sizes: Sequence[Size]
) -> list[Result]:
    """Call `function(group, size)` on each group of items that share a size. The results keep the items' order."""
    groups = defaultdict(list)
    for item, size in zip(items, sizes, strict=True):
        groups[size].append(item)
    results = {size: iter(function(group, size)) for size, group in groups.items()}
    return [next(results[size]) for size in sizes]


def read_upright_size(path: Path) -> Size:
    """Read the width and height after the EXIF orientation, from the header only."""
    with _open_image(path) as file:
        return _get_upright_size(file)


def has_transposed_orientation(path: Path) -> bool:
    """Whether the EXIF orientation swaps the stored width and height."""
    with _open_image(path) as file:
        return _get_orientation(file) in _INVERSE_TRANSPOSES


def has_synthetic_comment(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as stream:  # A missing image is reported when it is loaded.
        return SYNTHETIC_COMMENT in stream.read(_MAX_HEADER_BYTES)
    return False


def read_high_depth_type(path: Path) -> str | None:
    """Return `float` or `integer` for an image of more than 8 bits, and otherwise None. Only the header is read."""
    with _open_image(path) as file:
        if file.mode == "F":
            return "float"
        return "integer" if is_high_depth_gray(file) or _is_high_depth_color(file) else None


def read_high_depth_values(path: Path) -> np.ndarray:
    with _open_image(path) as file:
        return _read_high_depth_color(path) if _is_high_depth_color(file) else np.asarray(file)


def compute_value_range(images: Iterable[np.ndarray]) -> ValueRange:
    """Return one of `FULL_RANGES` if the values fill a quarter of it, and otherwise their span without outliers."""
    quantiles, candidates = [], list(FULL_RANGES)
    levels = [0, _OUTLIER_FRACTION, 1 - _OUTLIER_FRACTION, 1]
    for values in images:
        if values.dtype.kind != "f":
            candidates = [full for full in candidates if full[1] >= (65535 if values.dtype.kind == "u" else 255)]
        if (finite := values[np.isfinite(values)]).size:
            quantiles.append(np.quantile(finite, levels, method="nearest").astype(float))
    quantiles = quantiles or [np.zeros(4)]
    (minimum, low, _, _), (_, _, high, maximum) = np.min(quantiles, 0), np.max(quantiles, 0)
    full_range = next((full for full in candidates if minimum >= 0 and maximum <= full[1]), None)
    tolerance = (high - low) or math.inf  # An extreme value within this distance is not an outlier.
    low, high = minimum if low - minimum <= tolerance else low, maximum if maximum - high <= tolerance else high
    if full_range and (high - low >= full_range[1] / 4 or high == low):
        return full_range
    step = 2.0 ** math.floor(math.log2((high - low) / 16 or 1))  # Rounding keeps the range stable as images are added.
    return math.floor(low / step) * step, max(math.ceil(high / step), math.floor(low / step) + 1) * step


def _convert_to_8_bits(values: np.ndarray, value_range: ValueRange) -> np.ndarray:
    low, high = value_range
    inside = np.nan_to_num(values.astype(np.float32), nan=low).clip(low, high)
    return ((inside - low) * (255 / (high - low))).round().astype(np.uint8)


def get_portable_suffix(path: str | Path, size: Size | None) -> str | None:
    """Return `.jpg` or `.png` if other libraries decode this file as `load_image` does, and otherwise None."""
    with _open_image(path) as file:
        is_plain_rgb = file.mode == "RGB" and not file.has_transparency_data and size in (None, file.size)
        is_plain_rgb &= not _is_high_depth_color(file)  # This must precede `getexif`, which loads a PNG.
        if is_plain_rgb and file.getexif().get(ExifTags.Base.Orientation) not in _EXIF_TRANSPOSES:
            return {"JPEG": ".jpg", "PNG": ".png"}.get(file.format or "")
    return None


def build_unsupported_type_error(path: str | Path, suffix: str) -> DataError:
    return DataError(f"{path} is a {suffix[1:].upper()} image, which is not supported. Convert it to JPEG or PNG.")


def _get_upright_size(file: Image.Image) -> Size:
    is_transposed = _get_orientation(file) in _INVERSE_TRANSPOSES and file.format != "TIFF"
    return (file.height, file.width) if is_transposed else file.size


def _select_transpose(file: Image.Image, path: str | Path, size: Size | None) -> Image.Transpose | None:
    """Return the operation that gives the decoded pixels the orientation of `size`."""
    orientation, upright = _get_orientation(file), _get_upright_size(file)
    loads_upright = file.format == "TIFF"
    if size is None or upright == tuple(size):
        return None if loads_upright else _EXIF_TRANSPOSES.get(orientation)
    if orientation in _INVERSE_TRANSPOSES and upright[::-1] == tuple(size):
        return _INVERSE_TRANSPOSES[orientation] if loads_upright else None
    raise DataError(
        f"{path} is {upright[0]}x{upright[1]}, but was annotated at {size[0]}x{size[1]}. "
        "Restore the original image, or correct its size and boxes in the annotations."
    )


def _request_reduced_scale(file: Image.Image, size: Size) -> _Box | None:
    """Make a JPEG decode at the smallest scale that covers `size`, and return the image's box at that scale."""
    drafted = file.draft(None, size)
    return drafted[1] if drafted else None


def _decode_rgb(file: Image.Image, path: str | Path, value_range: ValueRange | None) -> Image.Image:
    is_high_depth_color = _is_high_depth_color(file)
    file.load()
    if file.mode == "RGB" and file.format in ("JPEG", "MPO"):
        # Pillow's only public way to detach pixels from their file is a copy, which adds half to the decoding time.
        with suppress(AttributeError, TypeError):  # If this private method changes, `to_rgb` makes that copy.
            image = file._new(file.im)
            image.info = {}
            return image
    if is_high_depth_color and value_range != FULL_RANGES[-1]:
        values = _read_high_depth_color(path)
        if (value_range := value_range or compute_value_range([values])) != FULL_RANGES[-1]:
            image = Image.fromarray(_convert_to_8_bits(values, value_range))
            if "A" in file.mode:
                image.putalpha(file.getchannel("A"))
            return to_rgb(image)
    return to_rgb(file, value_range)


def is_high_depth_gray(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _is_high_depth_color(file: Any) -> bool:
    """Whether `file` has 16-bit color, of which Pillow decodes 8 bits. `tile` shows this only before loading."""
    return file.format in ("PNG", "TIFF") and file.mode in ("RGB", "RGBA") and ";16" in str(file.tile[:1])


def _read_high_depth_color(path: str | Path) -> np.ndarray:
    import cv2  # It is slow to import and rarely needed.

    flags = cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION
    return np.asarray(cv2.imdecode(np.fromfile(path, np.uint8), flags))[..., ::-1]


def _get_orientation(file: Image.Image) -> int:
    return Image.Image.getexif(file).get(ExifTags.Base.Orientation, 1)  # PNG's override decodes every pixel.


@contextmanager
def _open_image(path: str | Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path, formats=_DECODERS) as file:
            if file.width * file.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield file
    except DataError:
        raise
    except FileNotFoundError:
        raise DataError(f"{path} is missing. Restore the image, or correct its name in the annotations.") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise DataError(f"{path} has more than {MAX_PIXELS:,} pixels. Downscale or tile it.") from None
    except Exception as error:  # Pillow's decoders raise many exception types for corrupt files.
        if isinstance(error, UnidentifiedImageError) and np.fromfile(path, "S12", 1).tobytes()[4:] in _HEIC_BRANDS:
            raise build_unsupported_type_error(path, ".heic") from error
        raise DataError(f"{path} cannot be read as an image ({error}). Replace it with an intact copy.") from error
