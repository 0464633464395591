"""Reads torch and Hugging Face Datasets into a `Catalog`. Unlike the rest of `data`, this package imports torch."""

import hashlib
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

import numpy as np
from torch.utils.data import ConcatDataset, IterableDataset, Subset

from lightning_synth.data.annotations import (
    apply_split_fields,
    assign_unique_ids,
    build_records,
    merge_class_extras,
    merge_classes,
)
from lightning_synth.data.datasets import hugging_face, torch_datasets
from lightning_synth.data.datasets.boxes import convert_boxes_to_xyxy
from lightning_synth.data.datasets.classes import resolve_classes
from lightning_synth.data.datasets.items import DatasetAnnotations, ReadContext, describe_value, sample_evenly
from lightning_synth.data.images import compute_value_range
from lightning_synth.data.reading import add_image_metadata, find_synthetic_files
from lightning_synth.data.record import SPLITS, Catalog, Problems, Record, RecordsBySplit
from lightning_synth.data.scan import SAMPLE_SIZE, parse_split_name
from lightning_synth.errors import DataError

_ItemLocation = tuple[Any, int]
"""A Dataset that is neither a `Subset` nor a `ConcatDataset`, and an index into it."""


def read_dataset_objects(
    datasets: Mapping[str, Any],
    task: Literal["detection", "classification"],
    class_names: Sequence[str] | None,
    *,
    first_label: int = 1,
) -> Catalog:
    """Read each split's Dataset, with the validation that annotation files get.

    Args:
        datasets: The Dataset of `train`, which may be a `DatasetDict`, and of `val` and `test`, which may be None.
        task: Whether the targets are boxes or class labels.
        class_names: The names of the labels, if the Datasets have none or theirs are to be replaced.
        first_label: The label of the first detection class, if the labels could count from 0 or from 1.

    Returns:
        The records of each split, in the order of its items.

    Raises:
        DataError: If an item cannot be read, or if its class or box format is ambiguous.
    """
    problems = Problems()
    locations = {split: _locate_items(data, split) for split, data in _group_by_split(datasets, problems).items()}
    annotations = _read_annotations(locations, task, problems)
    raws = list(annotations.values())
    if not any(index in annotations[id(dataset)].rows for dataset, index in locations["train"]):
        raise DataError("The train Dataset has no labeled item. Pass a Dataset with labels as `root`.")
    class_extras = merge_class_extras(raws)
    names, category_ids = resolve_classes(raws, class_names, task, first_label, problems)

    if task == "detection":
        convert_boxes_to_xyxy([raw for raw in raws if raw.box_formats], problems)
        classes = merge_classes(raws[:1], problems)
        names, category_ids = list(classes), list(classes.values())
    records = {key: _build_dataset_records(raw, names, task, problems) for key, raw in annotations.items()}
    splits = {
        split: _select_records(split, items, annotations, records, problems) for split, items in locations.items()
    }

    # A Dataset may consist of an export, whose synthetic images must not be treated as real.
    synthetic_files = find_synthetic_files([file for raw in raws for file in raw.files if file.is_absolute()])
    synthetic_files = synthetic_files.union(*(raw.synthetic for raw in raws))
    splits = add_image_metadata(
        splits, synthetic_files, [file for raw in raws if not raw.loaders for file in raw.files]
    )
    if task == "classification":
        splits = _replace_unique_roboflow_names(_remove_held_out_files(splits, problems))
    else:
        if splits.get("test") and not any(len(record.boxes) for record in splits["test"]):
            problems.add("splits with no objects, skipped", "test")
            del splits["test"]
        splits = apply_split_fields(raws, splits, problems)
    splits = {split: split_records for split, split_records in splits.items() if split_records}
    class_extras = {name: entry for name, entry in class_extras.items() if name in names}
    format = "coco" if task == "detection" else "folders"
    return Catalog(format, task, names, category_ids, splits, problems.format_lines(), class_extras)


def _group_by_split(datasets: Mapping[str, Any], problems: Problems) -> dict[str, Any]:
    """Expand a `DatasetDict`, and omit the splits that have no Dataset."""
    by_split = {split: dataset for split, dataset in datasets.items() if dataset is not None}
    if isinstance(by_split.get("train"), Mapping):
        for name, dataset in by_split.pop("train").items():
            if (split := parse_split_name(str(name))) in SPLITS and split not in by_split:
                by_split[split] = dataset
            else:
                problems.add("splits of the DatasetDict that are not used", repr(name))
    if "train" not in by_split:
        raise DataError("`root` has no split named `train`. Pass the Dataset to train on as `root`.")
    return {split: by_split[split] for split in SPLITS if split in by_split}


def _locate_items(dataset: Any, split: str) -> list[_ItemLocation]:
    is_indexable = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if not is_indexable or isinstance(dataset, IterableDataset | Mapping | str):
        raise DataError(
            f"The {split} Dataset is {describe_value(dataset)}, whose items cannot be read by index. Pass a map-style "
            "Dataset: load it without `streaming`, or collect an iterable Dataset in a list."
        )
    return [_locate_item(dataset, index) for index in range(len(dataset))]


def _locate_item(dataset: Any, index: int) -> _ItemLocation:
    getter = type(dataset).__getitem__  # A subclass that overrides it may change the items.
    if getter is Subset.__getitem__:
        return _locate_item(dataset.dataset, range(len(dataset.dataset))[dataset.indices[index]])
    if getter is ConcatDataset.__getitem__:
        child = bisect_right(dataset.cumulative_sizes, index)
        return _locate_item(dataset.datasets[child], index - (dataset.cumulative_sizes[child - 1] if child else 0))
    return dataset, index


def _read_annotations(
    locations: Mapping[str, list[_ItemLocation]], task: str, problems: Problems
) -> dict[int, DatasetAnnotations]:
    """Map the `id` of each Dataset to its annotations. A Dataset that several splits share is read once."""
    requests: dict[int, tuple[Any, str, set[int]]] = {}
    for split, items in locations.items():
        for dataset, index in items:
            requests.setdefault(id(dataset), (dataset, split, set()))[2].add(index)
    arrays = (
        np.asarray(image)
        for dataset, _, indices in requests.values()
        for image in _get_adapter(dataset).load_high_depth_images(
            dataset, sample_evenly(sorted(indices), SAMPLE_SIZE), task
        )
    )
    first_array = next(arrays, None)
    value_range = None if first_array is None else compute_value_range(chain([first_array], arrays))
    return {
        key: _get_adapter(dataset).read(dataset, sorted(indices), ReadContext(split, task, value_range, problems))
        for key, (dataset, split, indices) in requests.items()
    }


def _get_adapter(dataset: Any) -> ModuleType:
    return hugging_face if hugging_face.is_dataset(dataset) else torch_datasets


def _build_dataset_records(raw: DatasetAnnotations, names: list[str], task: str, problems: Problems) -> list[Record]:
    if task == "detection":
        return build_records([raw], names, problems)
    # `build_records` would merge classes that share a name, as two of ImageNet's do.
    return [Record(file, label=label) for file, label in zip(raw.files, raw.image_labels, strict=True)]


def _select_records(
    split: str,
    locations: Sequence[_ItemLocation],
    annotations: Mapping[int, DatasetAnnotations],
    records: Mapping[int, list[Record]],
    problems: Problems,
) -> list[Record]:
    """Return the records of a split's labeled items, each with its loader and an image id that is unique there."""
    selected, stated_ids = [], []
    for position, (dataset, index) in enumerate(locations):
        raw = annotations[id(dataset)]
        if (row := raw.rows.get(index)) is None:
            problems.add("unlabeled items, skipped", f"item {position} of {split}")
            continue
        record = records[id(dataset)][row]
        file = Path(f"{split}_{position}") if record.file in raw.placeholder_files else record.file
        selected.append(replace(record, file=file, pixels=raw.loaders[row] if raw.loaders else None))
        stated_ids.append(position if raw.image_labels else raw.image_ids[row] if raw.image_ids else None)
    return [replace(record, image_id=id_) for record, id_ in zip(selected, assign_unique_ids(stated_ids), strict=True)]


def _remove_held_out_files(splits: RecordsBySplit, problems: Problems) -> RecordsBySplit:
    """Remove copies of val and test files from train, if different transforms prevent finding them by their pixels."""
    train_decodings, held_out_decodings = (
        _get_file_decodings(records) for records in (splits["train"], splits.get("val", []) + splits.get("test", []))
    )
    if not held_out_decodings or len({*train_decodings.values(), *held_out_decodings.values()}) < 2:
        return splits
    sizes = {file: file.stat().st_size for file in train_decodings | held_out_decodings if file.is_file()}
    shared_sizes = set(map(sizes.get, train_decodings)) & set(map(sizes.get, held_out_decodings))
    hashes = {file: hashlib.sha256(file.read_bytes()).digest() for file, size in sizes.items() if size in shared_sizes}
    held_out_hashes = {hashes[file] for file in held_out_decodings if file in hashes}
    leaked_files = {file for file in train_decodings if hashes.get(file) in held_out_hashes}
    problems.add_all("images in both train and val or test, dropped from train", sorted(leaked_files))
    return splits | {"train": [record for record in splits["train"] if record.file not in leaked_files]}


def _get_file_decodings(records: Iterable[Record]) -> dict[Path, str]:
    """Map each file that a torch Dataset decodes to the description of its loader and transforms."""
    loaders = (record.pixels for record in records if isinstance(record.pixels, torch_datasets.ItemLoader))
    return {loader.origin: loader.decoding for loader in loaders if isinstance(loader.origin, Path)}


def _replace_unique_roboflow_names(splits: RecordsBySplit) -> RecordsBySplit:
    """Replace Roboflow's file names with positional ones, unless some image has several augmented versions.

    The names keep an image's versions in one split. Without versions they would only change the split, which stored
    pools expect to follow from the pixels.
    """
    files = {record.file for records in splits.values() for record in records if ".rf." in record.file.name}
    if len({file.name.partition(".rf.")[0] for file in files}) < len(files):
        return splits
    return {
        split: [replace(r, file=Path(f"{split}_{r.image_id}")) if r.file in files else r for r in records]
        for split, records in splits.items()
    }
