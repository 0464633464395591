"""The adapter for torch Datasets and lists. It decodes no image if the labels are available without it."""

import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch.utils.data import Dataset
from torchvision.datasets import CocoDetection, DatasetFolder, VisionDataset, VOCDetection
from torchvision.datasets.vision import StandardTransform
from torchvision.models.segmentation import FCN_ResNet50_Weights
from torchvision.transforms.v2.functional import to_pil_image
from tqdm.auto import tqdm

from lightning_synth.data.datasets.boxes import add_target
from lightning_synth.data.datasets.items import (
    IMAGE_KEYS,
    LABEL_KEYS,
    DatasetAnnotations,
    ItemError,
    Label,
    ReadContext,
    describe_value,
    find_key,
    parse_label,
    sample_evenly,
    translate_item_errors,
)
from lightning_synth.data.datasets.randomness import (
    find_generators,
    list_transforms,
    remove_random_transforms,
    use_seed,
)
from lightning_synth.data.formats import coco, voc
from lightning_synth.data.images import ValueRange, is_high_depth_gray, to_rgb
from lightning_synth.data.scan import Scan
from lightning_synth.errors import DataError

_VOC_NAMES = FCN_ResNet50_Weights.DEFAULT.meta["categories"]  # torchvision's only public list of VOC's classes.
_GEOMETRY_PRESERVING_TRANSFORMS = {
    *("ToTensor", "PILToTensor", "ToImage", "ToDtype", "ConvertImageDtype", "ToPureTensor", "RGB"),
    *("SanitizeBoundingBoxes", "ClampBoundingBoxes", "ConvertBoundingBoxFormat"),
}
_SKIPPED_TRANSFORMS = "transforms of the Dataset that are skipped (put augmentation in `train_transform`)"
_REPEAT_COUNT = 3
_MAX_LOAD_ATTEMPTS = 10  # Another thread can advance a global generator while it is seeded.


@dataclass(frozen=True, slots=True)
class ItemLoader:
    """Loads an item's image, and checks that the item has not changed since its annotations were read."""

    dataset: Any
    split: str
    index: int
    value_range: ValueRange | None
    seed: int | None = None
    """Set if the item uses random numbers."""
    origin: Path | bytes | None = None
    """The file that the image is decoded from, or else the image's checksum."""
    decoding: str = ""
    """A description of the Dataset's loader and transforms."""
    label: Label | None = None
    """Set if the label came from `samples` or `targets`, and not from the item."""

    def __call__(self) -> Image.Image:
        with translate_item_errors(self.index, self.split):
            for _ in range(_MAX_LOAD_ATTEMPTS):
                image, target = self.load_item()
                if self.label is not None and (label := _parse_class_target(target)) != self.label:
                    raise ItemError(
                        f"has the label {label!r}, but had {self.label!r} in `targets`. Correct or delete `targets`."
                    )
                if not isinstance(self.origin, bytes) or _compute_checksum(image) == self.origin:
                    return image
            raise ItemError("has changed since it was read. Edit a Dataset between runs, and not during one.")

    def load_item(self) -> tuple[Image.Image, Any]:
        with nullcontext() if self.seed is None else use_seed(find_generators(self.dataset), self.seed):
            return _load_item(self.dataset, self.index, self.value_range)

    def get_origin(self) -> tuple[str, Path | bytes | None]:
        """Return `decoding` and `origin`, which together key the cached pixel hash."""
        return self.decoding, self.origin


class _SelectedFilesScan(Scan):
    """A `Scan` that lists only the XML files that a Dataset uses."""

    def __init__(self, xml_files: list[Path]) -> None:
        super().__init__(xml_files[0].parent.parent)
        self.xml_files = xml_files

    def list_files(self, directory: Path, *suffixes: str) -> list[Path]:
        return self.xml_files if suffixes == (".xml",) else super().list_files(directory, *suffixes)


def load_high_depth_images(dataset: Any, indices: Sequence[int], task: str) -> Iterator[Image.Image]:
    """Yield the images at `indices`, up to the first that is not grayscale with more than 8 bits."""
    if task == "detection" and _can_read_from_files(dataset):
        return
    generators = find_generators(dataset)
    with suppress(Exception):  # The Dataset's errors are reported when its items are read.
        for index in indices:
            with use_seed(generators, 0):
                image, _ = _parse_item(dataset[index])
            if not is_high_depth_gray(image):
                return
            yield image


def read(dataset: Any, indices: Sequence[int], context: ReadContext) -> DatasetAnnotations:
    """Read the annotations of the items at `indices`, with the Dataset's random transforms skipped."""
    dataset, skipped_names = remove_random_transforms(dataset, sample_evenly(indices, 3), context.task == "detection")
    context.problems.add_all(_SKIPPED_TRANSFORMS, skipped_names)
    if context.task == "detection":
        return _read_detection(dataset, indices, context)
    labels = _get_listed_labels(dataset, indices)
    raw = _read_listed_labels(dataset, labels, context) or _read_items(dataset, indices, context)
    raw.is_relabeled = any(raw.dataset_labels[raw.rows[index]] != label for index, label in labels.items())
    raw.ordered_names = _get_class_names(dataset)
    return raw


def _get_listed_labels(dataset: Any, indices: Sequence[int]) -> dict[int, Label]:
    """Return the labels in `samples` or `targets`, before any `target_transform`."""
    base = _unwrap_dataset(dataset)
    labels: Any = [s[1] for s in base.samples] if isinstance(base, DatasetFolder) else getattr(base, "targets", ())
    try:
        return {index: _parse_class_target(labels[index]) for index in indices} if len(labels) == len(dataset) else {}
    except (ItemError, LookupError, TypeError):  # The items may still be valid.
        return {}


def _read_listed_labels(dataset: Any, labels: Mapping[int, Label], context: ReadContext) -> DatasetAnnotations | None:
    """Build the annotations from `labels`. Return None if they may differ from the items', or if items are random."""
    base, split, value_range = _unwrap_dataset(dataset), context.split, context.value_range
    getter_count = sum("__getitem__" in vars(cls) for cls in type(base).__mro__ if cls not in (Dataset, VisionDataset))
    if not labels or getter_count > 1:  # A subclass that overrides `__getitem__` may relabel any item.
        return None
    has_files, target_transform = isinstance(base, DatasetFolder), getattr(dataset, "target_transform", None)
    probe_indices, raw = sample_evenly(list(labels), 2), context.create_annotations()
    if not has_files:
        probe_indices += {label: index for index, label in labels.items()}.values()
    decoding = re.sub(r" at 0x\w+", "", repr([getattr(base, "loader", None), list_transforms(dataset)]))
    with use_seed(find_generators(dataset), 0) as has_advanced:
        for index, label in labels.items():
            file = Path(base.samples[index][0]).absolute() if has_files else None
            with translate_item_errors(index, split):
                label = _parse_class_target(target_transform(label)) if target_transform else label
            raw.add_image(index, ItemLoader(dataset, split, index, value_range, None, file, decoding, label), file)
            raw.dataset_labels.append(label)
        for index in dict.fromkeys(probe_indices):
            with translate_item_errors(index, split):
                label = _parse_class_target(_load_item(dataset, index, value_range)[1])
            if label != raw.dataset_labels[raw.rows[index]] or has_advanced():
                return None
    if not type(base).__getitem__.__module__.startswith("torchvision"):
        _require_deterministic(raw.loaders)
    return raw


def _read_detection(dataset: Any, indices: Sequence[int], context: ReadContext) -> DatasetAnnotations:
    base = _unwrap_dataset(dataset)
    if _can_read_from_files(dataset):
        context.problems.add_all(_SKIPPED_TRANSFORMS, _list_image_changing_transforms(dataset))
        raw = (_read_coco if isinstance(base, CocoDetection) else _read_voc)(base, indices, context)
    else:
        raw = _read_items(dataset, indices, context)
        raw.names_by_label = _get_coco_names(base, raw) if isinstance(base, CocoDetection) else {}
        raw.ordered_names = _get_class_names(dataset)
    is_wrapped_voc = isinstance(base, VOCDetection) and base is not dataset  # The wrapper numbers VOC's classes.
    if is_wrapped_voc and {*raw.dataset_labels} <= {*_VOC_NAMES, *range(len(_VOC_NAMES))}:
        raw.names_by_label = dict(enumerate(_VOC_NAMES))
    return raw


def _can_read_from_files(dataset: Any) -> bool:
    """Whether this is torchvision's COCO or VOC class, with no override or transform that changes the annotations."""
    base = _unwrap_dataset(dataset)
    upstream = next((cls for cls in (CocoDetection, VOCDetection) if isinstance(base, cls)), None)
    methods = ("__getitem__", "_load_image", "_load_target", "parse_voc_xml")
    if not upstream or any(getattr(type(base), name, None) is not getattr(upstream, name, None) for name in methods):
        return False
    if isinstance(dataset.transforms, StandardTransform):  # An image transform leaves the boxes matching the file.
        return dataset.transforms.target_transform is None
    return not _list_image_changing_transforms(dataset)


def _list_image_changing_transforms(dataset: Any) -> list[str]:
    names = (type(transform).__name__ for transform in list_transforms(dataset))
    return [name for name in names if name not in _GEOMETRY_PRESERVING_TRANSFORMS]


def _read_coco(dataset: CocoDetection, indices: Sequence[int], context: ReadContext) -> DatasetAnnotations:
    """Run the COCO reader on the annotations in memory, which the user may have edited."""
    row_by_id = {id_: row for row, id_ in enumerate(dict.fromkeys(dataset.ids[index] for index in indices))}
    document = {
        "images": dataset.coco.loadImgs(list(row_by_id)),
        "annotations": dataset.coco.loadAnns(dataset.coco.getAnnIds(list(row_by_id))),
        "categories": [category for _, category in sorted(dataset.coco.cats.items())],
    }
    scan = Scan(Path(dataset.root).absolute())
    scan.problems, scan.read_json = context.problems, lambda _: document
    (raw,) = coco.read(scan, scan.root / f"<the {context.split} Dataset>", context.split, scan.root)
    return DatasetAnnotations(
        **vars(raw),
        rows={index: row_by_id[dataset.ids[index]] for index in indices},
        dataset_labels=[raw.category_ids[label] for label in raw.labels],
        names_by_label=dict(zip(raw.category_ids, raw.class_names, strict=True)),
    )


def _read_voc(dataset: VOCDetection, indices: Sequence[int], context: ReadContext) -> DatasetAnnotations:
    """Run the VOC reader on the XML files of the items at `indices`."""
    files = [Path(dataset.annotations[index]).absolute() for index in indices]
    if missing_files := [file for file in files if not file.is_file()]:
        raise DataError(f"{missing_files[0]} is missing. Restore it, or correct the list in ImageSets.")
    scan = _SelectedFilesScan(files)
    scan.problems = context.problems
    (raw,) = voc.read(scan, files[0].parent, context.split, Path(dataset.images[indices[0]]).absolute().parent)
    if other_files := set(files).difference(raw.label_files):
        raise DataError(f"{min(other_files)} of the {context.split} Dataset is not a VOC file. Correct it.")
    rows = {index: row for row, index in enumerate(indices)}
    return DatasetAnnotations(**vars(raw), rows=rows, dataset_labels=[raw.class_names[label] for label in raw.labels])


def _get_coco_names(dataset: CocoDetection, raw: DatasetAnnotations) -> dict[Label, str]:
    """Map the category ids to names, unless a subclass or a transform has renumbered them."""
    entries = [dataset.coco.imgToAnns.get(dataset.ids[index], ()) for index in raw.rows]
    category_ids = [{entry["category_id"] for entry in image_entries} for image_entries in entries]
    if any(label not in category_ids[row] for row, label in zip(raw.image_indices, raw.dataset_labels, strict=True)):
        return {}
    return {id_: category["name"] for id_, category in sorted(dataset.coco.cats.items())}


def _read_items(dataset: Any, indices: Sequence[int], context: ReadContext) -> DatasetAnnotations:
    """Load every item. A random item gets a fixed seed."""
    split, task, value_range, problems = context
    generators, raw = find_generators(dataset), context.create_annotations()
    key_formats = {"boxes": "xyxy"} | ({"bbox": "xywh"} if isinstance(dataset, CocoDetection) else {})
    for index in tqdm(indices, desc="Reading the Dataset", unit="item", delay=2, leave=False):
        with translate_item_errors(index, split):
            with use_seed(generators, 0) as has_advanced:
                image, target = _load_item(dataset, index, value_range)
                checksum = _compute_checksum(image)
                # A seed from the pixels differs between images, and is unaffected by adding or reordering items.
                seed = int.from_bytes(checksum[:4]) if has_advanced() else None
            if seed is not None:
                with use_seed(generators, seed):
                    image, target = _load_item(dataset, index, value_range)
                first_checksum, checksum = checksum, _compute_checksum(image)
                if checksum != first_checksum:
                    problems.add("random items, each given a fixed seed (put augmentation in `train_transform`)", index)
            raw.add_image(index, ItemLoader(dataset, split, index, value_range, seed, checksum), None, image.size)
            if task == "detection":
                add_target(raw, target, key_formats, problems)
            else:
                raw.dataset_labels.append(_parse_class_target(target))
    _require_deterministic(raw.loaders)
    return raw


def _require_deterministic(loaders: Sequence[Any]) -> None:
    """Reject a Dataset that seeding does not control, such as one that creates an unseeded generator per item."""
    for loader in sample_evenly(loaders, 2):
        with translate_item_errors(loader.index, loader.split):
            if len({_compute_checksum(loader.load_item()[0]) for _ in range(_REPEAT_COUNT)}) > 1:
                raise ItemError("differs between reads with the same seed. Move augmentation to `train_transform`.")


def _load_item(dataset: Any, index: int, value_range: ValueRange | None) -> tuple[Image.Image, Any]:
    try:
        image, target = _parse_item(dataset[index])
        return to_rgb(image, value_range), target
    except ItemError:
        raise
    except Exception as error:  # The Dataset's exception does not name the item.
        cause = f"{type(error).__name__}: {' '.join(str(error).split())}"
        raise ItemError(f"cannot be read ({cause}). Correct the Dataset, or exclude the item.") from error


def _parse_item(item: Any) -> tuple[Image.Image, Any]:
    """Return the image and the target of a tuple, or of a dict such as a Hugging Face row."""
    if isinstance(item, Mapping) and (key := find_key(item, IMAGE_KEYS)):
        return _parse_image(item[key]), item.get("objects", item.get("target", item))
    if not isinstance(item, tuple | list) or len(item) < 2:
        raise ItemError(f"is {describe_value(item)}. Return `(image, target)`.")
    return _parse_image(item[0]), item[1]


def _parse_image(image: Any) -> Image.Image:
    """Convert to a PIL image. Pool keys hash these pixels, so the rounding must not change."""
    if isinstance(image, Image.Image):
        return image
    try:
        if "float" in str(image.dtype) and not 0 <= image.min() <= image.max() <= 1:
            raise ItemError("is normalized, or not scaled to 0..1. Move normalization to `train_transform`.")
        return to_pil_image(image)
    except (AttributeError, TypeError, ValueError, RuntimeError) as error:
        raise ItemError(
            f"has {describe_value(image)} as its image. Return a PIL image, a (C, H, W) tensor or an (H, W, C) array, "
            "of uint8 or of floats from 0 to 1."
        ) from error


def _parse_class_target(target: Any) -> Label:
    if isinstance(target, Mapping) and not target.keys().isdisjoint(("boxes", "bbox", "annotation")):
        raise ItemError("has boxes. Use SyntheticCocoDataModule for detection.")
    if isinstance(target, Mapping) and (key := find_key(target, LABEL_KEYS)):
        target = target[key]
    return parse_label(target)


def _compute_checksum(image: Image.Image) -> bytes:
    return hashlib.sha256(f"{image.size}".encode() + image.tobytes()).digest()


def _unwrap_dataset(dataset: Any) -> Any:
    """Return the Dataset inside a `wrap_dataset_for_transforms_v2` result, or `dataset` itself.

    The wrapper's names are private. If they change, it is read item by item, like any other subclass.
    """
    is_wrapper = any(cls.__name__ == "VisionDatasetTVTensorWrapper" for cls in type(dataset).__mro__)
    return vars(dataset).get("_dataset", dataset) if is_wrapper else dataset


def _get_class_names(dataset: Any) -> list[str]:
    """Return the names that `dataset` or the Dataset that it wraps declares. ImageNet's are tuples of synonyms."""
    for owner in (dataset, getattr(dataset, "dataset", None)):
        for attribute in ("classes", "class_names"):
            if isinstance(names := getattr(owner, attribute, None), list | tuple | np.ndarray):
                return [name[0] if isinstance(name, tuple) else str(name) for name in names]
    return []
