"""What the adapters share: the annotations that they produce, and the parsing of an item's image and label."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from lightning_synth.data.annotations import RawAnnotations
from lightning_synth.data.images import Size, ValueRange
from lightning_synth.data.record import Problems
from lightning_synth.errors import DataError

Label = int | str
"""A label as the Dataset returns it: an integer or a class name."""

IMAGE_KEYS = ("image", "img")
LABEL_KEYS = ("labels", "label", "category", "category_id", "categories", "class", "classes", "class_labels")


@dataclass
class DatasetAnnotations(RawAnnotations):
    """The annotations of one Dataset's labeled items, with what is needed to load them and to name their classes.

    `resolve_classes` sets the inherited label and class columns, and `convert_boxes_to_xyxy` converts `boxes`.
    """

    rows: dict[int, int] = field(default_factory=dict)
    """Maps an item's index in the Dataset to its index in `files`."""
    loaders: list[Callable[[], Image.Image]] = field(default_factory=list)
    """One per image, or empty if the images are loaded from `files`."""
    placeholder_files: set[Path] = field(default_factory=set)
    """The entries of `files` that only identify an item in messages."""
    dataset_labels: list[Label] = field(default_factory=list)
    """One per box, or one per image for classification."""
    box_formats: list[str | None] = field(default_factory=list)
    """One per box, with None for an unknown format. Empty if a format reader has already converted the boxes."""
    names_by_label: dict[Label, str] = field(default_factory=dict)
    ordered_names: list[str] = field(default_factory=list)
    """Class names in label order, if the Dataset does not state the label of each."""
    is_relabeled: bool = False
    """Whether the Dataset changes the labels that `ordered_names` describes."""

    def add_image(self, index: int, loader: Callable[[], Image.Image], file: Path | None, size: Size = (0, 0)) -> None:
        """Append the image of the Dataset's item `index`."""
        if file is None:
            self.placeholder_files.add(file := Path(f"item {index}"))
        self.rows[index] = len(self.files)
        self.files.append(file)
        self.loaders.append(loader)
        self.sizes.append(size)


class ReadContext(NamedTuple):
    """The settings for reading one Dataset."""

    split: str
    task: str
    value_range: ValueRange | None
    """The scale that the images of more than 8 bits share in all Datasets."""
    problems: Problems

    def create_annotations(self) -> DatasetAnnotations:
        return DatasetAnnotations(Path(f"the {self.split} Dataset"))


class ItemError(Exception):
    """An invalid item. The message completes a sentence that starts with "Item 3 of the train Dataset"."""


@contextmanager
def translate_item_errors(index: int, split: str) -> Iterator[None]:
    """Convert an `ItemError` into a `DataError` that names the item."""
    try:
        yield
    except ItemError as error:
        raise DataError(f"Item {index} of the {split} Dataset {error}") from error


def parse_label(value: Any) -> Label:
    label = value.tolist() if isinstance(value, torch.Tensor | np.ndarray | np.generic) else value
    if isinstance(label, list | tuple) and len(label) == 1:
        return parse_label(label[0])
    if isinstance(label, str):
        return label
    if isinstance(label, Real) and float(label).is_integer():
        return int(float(label))
    raise ItemError(
        f"has {describe_value(label)} as a label. Return one class, as an integer or a name: "
        "one-hot, multi-hot and soft labels are not supported."
    )


def find_key(keys: Any, candidates: Sequence[str]) -> str | None:
    """Return the first of `candidates` that is in `keys`."""
    return next((key for key in candidates if key in keys), None)


def sample_evenly[T](values: Sequence[T], count: int) -> list[T]:
    """Select up to `count` evenly spaced values, including the first and the last."""
    return [values[round(index)] for index in np.linspace(0, len(values) - 1, min(count, len(values)))]


def describe_value(value: Any) -> str:
    """Summarize `value` in one short line, for a message."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return f"an array of shape {tuple(value.shape)} and type {value.dtype}"
    if isinstance(value, Mapping):
        return f"a dict of {', '.join(map(repr, value))[:80]}"
    return " ".join(repr(value).split())[:60]
