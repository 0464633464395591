"""The data model that every format and Dataset is read into."""

import gc
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from PIL import Image

from lightning_synth.data.images import (
    Size,
    ValueRange,
    compute_downscaled_size,
    load_image,
    read_upright_size,
    resize_image,
)

Segmentation = list[list[float]] | dict[str, Any]  # COCO's polygons or RLE
SPLITS = ("train", "val", "test")
_MAX_EXAMPLES = 10


@dataclass(frozen=True, slots=True, eq=False)
class Record:
    """An image and its annotations. A classification record has `label` set and no boxes."""

    file: Path
    image_id: int = 0
    size: tuple[int, int] | None = None
    """The width and height that the box coordinates refer to. Always set for detection."""
    boxes: np.ndarray = field(default_factory=lambda: np.zeros((0, 4), np.float32))
    """(N, 4) float32 XYXY in pixels, inside the image and of positive size."""
    labels: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    """(N,) int64 indices into the class names."""
    crowd: np.ndarray = field(default_factory=lambda: np.zeros(0, bool))
    """(N,) True for COCO's crowd regions and VOC's difficult objects."""
    areas: np.ndarray = field(default_factory=lambda: np.zeros(0, np.float32))
    """(N,) float32: the annotated area, or else the box's area."""
    segmentations: Sequence[Segmentation | None] = ()
    """One per box, or empty if the image has none."""
    caption: str | None = None
    label: int | None = None
    pixels: Callable[[], Image.Image] | None = None
    """Returns the RGB image if it is not on disk. `file` is then only a name."""
    is_synthetic: bool = False
    """Whether an export marks the image as generated."""
    extras: Sequence[dict[str, Any] | None] = ()
    """Each box's additional COCO fields, such as `keypoints`, or empty if no box has any."""
    value_range: ValueRange | None = None
    """For an image of more than 8 bits, the values that load as black and white. One range applies per data set."""

    @property
    def frame(self) -> Size:
        """`size`, or if that is None, the width and height of the upright image."""
        return self.size or (self.pixels().size if self.pixels else read_upright_size(self.file))

    def load(self, size: Size | None = None) -> Image.Image:
        """Load the image as RGB, in the orientation of its boxes.

        Args:
            size: A width and height to resize to. For a large JPEG, this is much faster than resizing after loading.

        Raises:
            DataError: If the file is missing or corrupt, or does not have the annotated size.
        """
        if self.pixels:
            return resize_image(self.pixels(), size) if size else self.pixels()
        return load_image(self.file, self.size, self.value_range, size)

    def thumbnail(self, max_size: int) -> Image.Image:
        """Load the image, downscaled so that neither side exceeds `max_size`."""
        if self.pixels:
            return resize_image(image := self.pixels(), compute_downscaled_size(image.size, max_size))
        return self.load(compute_downscaled_size(self.frame, max_size))

    def select(self, rows: np.ndarray) -> Self:
        """Return a copy with only the objects that `rows` selects, as indices or as a boolean mask."""
        columns = {name: getattr(self, name)[rows] for name in ("boxes", "labels", "crowd", "areas")}
        indices = np.arange(len(self.boxes))[rows]
        masks, extras = (
            [column[row] for row in indices] if column else () for column in (self.segmentations, self.extras)
        )
        return replace(self, **columns, segmentations=masks, extras=extras)

    def boxes_and_masks(self) -> Self:
        """Return a copy without `extras`, since keypoints and attributes are invalid for regenerated objects."""
        return replace(self, extras=())


RecordsBySplit = dict[str, list[Record]]


@dataclass(frozen=True)
class Catalog:
    """A data set as it is stored, before any validation split is sampled."""

    format: str
    task: Literal["detection", "classification"]
    class_names: list[str]
    category_ids: list[int | str]
    splits: RecordsBySplit
    """Keyed by `train`, `val` and `test`. A data set with no splits has only `train`."""
    problems: list[str]
    """What was repaired or not read: one line per type of problem, with its count and examples."""
    class_extras: Mapping[str, dict[str, Any]] = field(default_factory=dict)
    """Each class's additional COCO fields, such as `skeleton`, keyed by class name."""


class Problems:
    """What was repaired or skipped while reading: a count and examples for each description."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._examples: dict[str, dict[Hashable, object]] = {}

    def add(self, description: str, example: object, count: int = 1, key: Hashable = None) -> None:
        """Count a problem. The first example of each `key` is kept, up to `_MAX_EXAMPLES`."""
        self._counts[description] += count
        if len(examples := self._examples.setdefault(description, {})) < _MAX_EXAMPLES:
            examples.setdefault(key, example)

    def add_all(self, description: str, examples: list) -> None:
        if examples:
            self.add(description, examples[0], len(examples))

    def format_lines(self) -> list[str]:
        return [
            f"{description}: {count} (such as {', '.join(map(str, self._examples[description].values()))})"
            for description, count in self._counts.items()
        ]


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Disable the garbage collector, which would repeatedly traverse the millions of objects of a large data set."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
