"""The adapter for Hugging Face Datasets. It reads their columns, and never imports the `datasets` package."""

import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from PIL import Image

from lightning_synth.data.datasets.boxes import BOX_KEYS, add_target, get_column, to_columns
from lightning_synth.data.datasets.items import (
    IMAGE_KEYS,
    LABEL_KEYS,
    DatasetAnnotations,
    ItemError,
    ReadContext,
    find_key,
    parse_label,
    translate_item_errors,
)
from lightning_synth.data.images import (
    Size,
    ValueRange,
    is_high_depth_gray,
    read_high_depth_type,
    read_upright_size,
    to_rgb,
)
from lightning_synth.errors import DataError

_UNLABELED = -1


@dataclass(frozen=True, slots=True)
class RowLoader:
    """Loads a row's image as the Dataset would, and converts it to RGB."""

    column: Any
    """The Dataset with only its image column, in Arrow format."""
    feature: Any
    split: str
    index: int
    value_range: ValueRange | None = None

    def __call__(self) -> Image.Image:
        return to_rgb(self.decode_image(), self.value_range)

    def decode_image(self) -> Image.Image:
        with translate_item_errors(self.index, self.split):
            try:
                return self.feature.decode_example(self.read_cell())
            except (OSError, ValueError, TypeError, Image.DecompressionBombError) as error:
                raise ItemError(f"has no readable image ({error}). Replace it, or filter it out.") from error

    def read_cell(self) -> dict[str, Any]:
        """Return the stored image: its encoded `bytes` and its `path`, either of which may be None."""
        return self.column[self.index].column(0)[0].as_py() or {"bytes": None, "path": None}

    def get_origin(self) -> tuple[str, Path | bytes | None]:
        """Return a description of the decoding and the encoded image, which together key the cached pixel hash."""
        cell = self.read_cell()
        return repr(self.feature), cell["bytes"] or _get_local_file(cell)


def is_dataset(value: Any) -> bool:
    return any(cls.__module__ == "datasets.arrow_dataset" for cls in type(value).__mro__)


def load_high_depth_images(dataset: Any, indices: Sequence[int], task: str) -> Iterator[Image.Image]:
    """Yield the images at `indices`, up to the first that is not grayscale with more than 8 bits."""
    column, feature = _select_image_column(dataset)
    with suppress(DataError):  # A corrupt image is reported when it is loaded.
        for index in indices:
            loader = RowLoader(column, feature, "", index)
            file = _get_encoded_file(loader.read_cell())
            if not (file and read_high_depth_type(file) and is_high_depth_gray(image := loader.decode_image())):
                return
            yield image


def read(dataset: Any, indices: Sequence[int], context: ReadContext) -> DatasetAnnotations:
    """Read the annotations of the labeled rows among `indices`, without decoding their images."""
    split, task, value_range, problems = context
    if dataset.format["type"] == "custom":
        problems.add("`with_transform` is not applied (use `map` for labels, `train_transform` for images)", split)
    features, raw = dataset.features, context.create_annotations()
    if task == "detection":
        target_key = next((key for key in features if find_key(_get_fields(features[key]), BOX_KEYS)), None)
        fields = _get_fields(features[target_key]) if target_key else features  # The boxes may be a top-level column.
        label_key = find_key(fields, LABEL_KEYS) if find_key(fields, BOX_KEYS) else None
    else:
        fields = features
        label_key = target_key = _find_label_column(features)
    if not label_key:
        expected = "`objects`, with `bbox` and `category`" if task == "detection" else "`label`"
        if split == "train":
            raise DataError(f"The Dataset has no labels for {task} among {list(features)}. Add the column {expected}.")
        return raw

    raw.names_by_label = dict(enumerate(getattr(_get_element_feature(fields[label_key]), "names", ())))
    column, feature = _select_image_column(dataset)
    rows = dataset.with_format(None).remove_columns(_list_columns(features, "Image")).select(indices)
    for index, row in zip(indices, rows, strict=True):
        if (target := row[target_key] if target_key else row) is None:
            continue
        loader = RowLoader(column, feature, split, index, value_range)
        cell = loader.read_cell()
        file = _get_local_file(cell) or (Path(split, Path(cell["path"]).name) if cell["path"] else None)
        with translate_item_errors(index, split):
            if task == "classification":
                if (label := parse_label(target)) != _UNLABELED:
                    raw.add_image(index, loader, file)
                    raw.dataset_labels.append(label)
            elif _UNLABELED not in get_column(to_columns(target), label_key):
                raw.add_image(index, loader, file, _read_size(loader, cell, row))
                add_target(raw, target, {}, problems)
                if isinstance(row.get("image_id"), int):
                    raw.image_ids[-1] = row["image_id"]
    return raw


def _select_image_column(dataset: Any) -> tuple[Any, Any]:
    """Return the Dataset with only its image column, in Arrow format, and the feature that decodes it."""
    keys = _list_columns(dataset.features, "Image")
    key = find_key(keys, IMAGE_KEYS) or _get_only_column(dataset.features, "Image", "image")
    return dataset.with_format("arrow").select_columns([key]), replace(dataset.features[key], decode=True)


def _read_size(loader: RowLoader, cell: Mapping[str, Any], row: Mapping[str, Any]) -> Size:
    """Read the image's size, from its header if possible, and check it against the row's `width` and `height`."""
    size = None
    with suppress(DataError):
        if file := _get_encoded_file(cell):
            size = read_upright_size(file)
    size = size or loader().size
    if row.get("width") and row.get("height") and (row["width"], row["height"]) != size:
        raise ItemError(
            f"is {size[0]}x{size[1]}, but its `width` and `height` are {row['width']}x{row['height']}. "
            "Correct them, and check that the boxes fit the image."
        )
    return size


def _get_encoded_file(cell: Mapping[str, Any]) -> Any:
    """Return a stream or path that Pillow can open, or None."""
    return io.BytesIO(cell["bytes"]) if cell["bytes"] else _get_local_file(cell)


def _get_local_file(cell: Mapping[str, Any]) -> Path | None:
    return None if cell["bytes"] or not cell["path"] or "://" in cell["path"] else Path(cell["path"]).absolute()


def _find_label_column(features: Mapping[str, Any]) -> str | None:
    class_label_keys = _list_columns(features, "ClassLabel")
    if key := find_key(features, ("label", "labels")) or find_key(class_label_keys or features, LABEL_KEYS):
        return key
    return _get_only_column(features, "ClassLabel", "label") if class_label_keys else None


def _get_only_column(features: Mapping[str, Any], type_name: str, default_key: str) -> str:
    if len(keys := _list_columns(features, type_name)) != 1:
        raise DataError(
            f"The Dataset has {len(keys)} {type_name} columns among {list(features)}. "
            f"Name the column to use `{default_key}`, and cast it to `datasets.{type_name}`."
        )
    return keys[0]


def _list_columns(features: Mapping[str, Any], type_name: str) -> list[str]:
    return [key for key, feature in features.items() if type(feature).__name__ == type_name]


def _get_element_feature(feature: Any) -> Any:
    """Return the feature of a list's elements, or `feature` itself if it is not a list."""
    return feature[0] if isinstance(feature, list) else getattr(feature, "feature", feature)


def _get_fields(feature: Any) -> Mapping[str, Any]:
    return element if isinstance(element := _get_element_feature(feature), Mapping) else {}
