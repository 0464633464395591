"""Building model inputs from an image and its record: pasting, the target, and the default or custom transform.

Pixels that the transform leaves as uint8 stay uint8 here. `batches` converts them.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import cv2
import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision import tv_tensors
from torchvision.transforms import v2
from torchvision.transforms.v2.functional import to_pil_image

from lightning_synth.data import Record
from lightning_synth.data.datasets.randomness import Seeder
from lightning_synth.errors import SettingError, SynthError, format_error, require, require_range
from lightning_synth.mixing.images import (
    LabeledImage,
    compute_bounding_box,
    from_array,
    get_box_window,
    read_pixels,
    to_array,
    to_contiguous_tensor,
)
from lightning_synth.mixing.paste import ObjectBank, paste_objects

_OBJECT_FIELDS = ("boxes", "labels", "masks", "iscrowd", "area", "is_pasted")
_TRIAL_COUNT = 4  # In one trial, a random transform may skip the step that fails.
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])
_PADDING_COLOR = (114, 114, 114)
_REPEATING_BORDERS = (cv2.BORDER_REFLECT, cv2.BORDER_REFLECT_101, cv2.BORDER_WRAP)
_SHIFT_CANDIDATE_COUNT = 8
_MIN_VISIBLE_FRACTION = 0.2  # Of a box's area. A smaller remainder may not contain any of its object.


@dataclass(frozen=True)
class DetectionExampleBuilder:
    """Builds `(image, target)`. Crowd regions are omitted in training."""

    transform: Callable | None
    training: bool
    max_size: int | None = None
    first_label: int = 1
    masks: bool = False
    has_paste: bool = False
    """Whether targets have `is_pasted`."""

    @property
    def reads_masks(self) -> bool:
        return self.masks or self.has_paste

    def __call__(
        self, pixels: Tensor, record: Record, is_synthetic: bool, bank: ObjectBank | None = None
    ) -> tuple[Tensor, dict[str, Any]]:
        image = LabeledImage.from_record(pixels, record, self.max_size)
        if bank:
            image = paste_objects(image, bank, np.random.default_rng(int(torch.randint(2**62, ()))))
        pixels, target = image.pixels, self._build_target(image) | {"is_synthetic": is_synthetic}
        if self.transform:
            pixels, target = self.transform(tv_tensors.Image(pixels), target)
            target = _drop_empty_objects(target)
        if not self.training:
            target = target | {"original_size": record.frame[::-1]}
        return to_contiguous_tensor(pixels), target

    def _build_target(self, image: LabeledImage) -> dict[str, Any]:
        record, (_, height, width) = image.record, image.pixels.shape
        rows = np.flatnonzero(~record.crowd) if self.training else np.arange(len(record.boxes))
        columns = {"labels": record.labels + self.first_label}
        if not self.training:
            columns |= {"iscrowd": record.crowd.astype(np.int64), "area": record.areas}
        if self.has_paste:
            columns["is_pasted"] = image.is_pasted
        target: dict[str, Any] = {"boxes": _to_bounding_boxes(torch.from_numpy(record.boxes[rows]), (height, width))}
        target |= {name: torch.from_numpy(column[rows]) for name, column in columns.items()}
        if self.masks:
            masks = np.array([image.compute_mask(row) for row in rows.tolist()], np.uint8).reshape(-1, height, width)
            target["masks"] = tv_tensors.Mask(torch.from_numpy(masks))
        return target | {"image_id": record.image_id}


@dataclass(frozen=True)
class ClassificationExampleBuilder:
    """Builds `(image, label)`, or with `return_origin` `(image, label, is_synthetic)`."""

    transform: Callable
    return_origin: bool
    reads_masks = False
    max_size = None

    def __call__(self, pixels: Tensor, record: Record, is_synthetic: bool, bank: object = None) -> tuple[Any, ...]:
        example = to_contiguous_tensor(self.transform(tv_tensors.Image(pixels))), record.label
        return (*example, is_synthetic) if self.return_origin else example


ExampleBuilder = DetectionExampleBuilder | ClassificationExampleBuilder


@dataclass(frozen=True)
class ClassicAugmentation:
    """A random flip, zoom, shift and color change for `(image, target)`. The image keeps its size.

    It never changes hue or rotates, so colors keep their meaning and boxes stay tight. It prefers a shift that leaves
    each box either mostly visible or outside the image, and drops an object if less than 20% of its box is visible.

    Args:
        scale: The minimum and the maximum zoom.
        translate: The maximum shift, as a fraction of each side.
        color: The maximum relative change of brightness, contrast and saturation.
        flip: The probability of a horizontal flip. Set it to 0 if left and right distinguish classes.

    Example:
        ```python
        data = SyntheticCocoDataModule("data/coco", train_transform=ClassicAugmentation(flip=0))
        ```
    """

    scale: tuple[float, float] = (0.75, 1.33)
    translate: float = 0.15
    color: float = 0.3
    flip: float = 0.5

    def __post_init__(self) -> None:
        require(0 < self.scale[0] <= self.scale[1], f"`scale` is {self.scale}. Give the minimum and maximum zoom.")
        for name in ("translate", "color", "flip"):
            require_range(name, getattr(self, name), 0, 1)

    def __call__(self, image: Tensor | Image.Image, target: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        array = np.asarray(image) if isinstance(image, Image.Image) else to_array(image)
        require(
            array.dtype == np.uint8,
            f"ClassicAugmentation takes uint8 images, got {array.dtype}. Put it before any conversion.",
        )
        uniforms = torch.rand(5 + 2 * _SHIFT_CANDIDATE_COUNT).numpy()
        array = cv2.transform(array, self._compute_color_matrix(array, uniforms[:3]))

        height, width = array.shape[:2]
        size = np.array([width, height])
        zoom = self.scale[0] * (self.scale[1] / self.scale[0]) ** uniforms[3]
        scale = np.array([-zoom if uniforms[4] < self.flip else zoom, zoom])
        offsets = size / 2 * (1 - scale) + size * self.translate * (2 * uniforms[5:].reshape(-1, 2) - 1)
        corners, visible_fractions, offset = _transform_boxes(target["boxes"].numpy(), scale, offsets, size)
        # OpenCV's origin is the center of the first pixel, and that of boxes is its corner.
        matrix = np.column_stack([np.diag(scale), offset + (scale - 1) / 2])
        array = cv2.warpAffine(array, matrix, (width, height), borderValue=_PADDING_COLOR)

        if "masks" in target:
            masks = [cv2.warpAffine(mask, matrix, (width, height)) for mask in target["masks"].numpy()]
            # A clipped mask can be smaller than its clipped box.
            for row in np.flatnonzero(visible_fractions < 0.999):
                corners[row] = compute_bounding_box(masks[row])
            stacked = np.array(masks, np.uint8).reshape(-1, height, width)
            target = target | {"masks": tv_tensors.Mask(torch.from_numpy(stacked))}
        target = target | {"boxes": _to_bounding_boxes(torch.from_numpy(corners).float(), (height, width))}
        if (visible_fractions < _MIN_VISIBLE_FRACTION).any():
            target = _select_objects(target, torch.from_numpy(visible_fractions >= _MIN_VISIBLE_FRACTION))
        return Image.fromarray(array) if isinstance(image, Image.Image) else tv_tensors.Image(from_array(array)), target

    def _compute_color_matrix(self, array: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
        brightness, contrast, saturation = 1 + self.color * (2 * uniforms - 1)
        saturation_matrix = saturation * np.eye(3) + (1 - saturation) * _LUMA_WEIGHTS
        mean_gray = array[::8, ::8].mean()
        return brightness * np.column_stack([contrast * saturation_matrix, np.full(3, (1 - contrast) * mean_gray)])


def _transform_boxes(
    boxes: np.ndarray, scale: np.ndarray, offsets: np.ndarray, size: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the boxes, their visible fractions, and the first of `offsets` with the fewest barely visible boxes."""
    scaled = np.sort(boxes.reshape(-1, 2, 2) * scale, 1)
    moved = np.minimum(np.maximum(scaled + offsets[:, None, None], 0), size)
    full_areas = np.maximum((scaled[:, 1] - scaled[:, 0]).prod(-1), 1e-9)
    visible_fractions = (moved[:, :, 1] - moved[:, :, 0]).prod(-1) / full_areas
    best_index = ((visible_fractions > 0) & (visible_fractions < 2 * _MIN_VISIBLE_FRACTION)).sum(1).argmin()
    return moved[best_index].reshape(-1, 4), visible_fractions[best_index], offsets[best_index]


def _to_bounding_boxes(corners: Tensor, canvas_size: tuple[int, int]) -> tv_tensors.BoundingBoxes:
    return tv_tensors.BoundingBoxes(corners, format=tv_tensors.BoundingBoxFormat.XYXY, canvas_size=canvas_size)


def _select_objects(target: dict[str, Any], rows: Tensor) -> dict[str, Any]:
    """Return `target` with only `rows`. Plain indexing drops a tv_tensor's type, and transforms then skip it."""
    with tv_tensors.set_return_type("TVTensor"):
        return target | {name: target[name][rows] for name in _OBJECT_FIELDS if name in target}


def _drop_empty_objects(target: dict[str, Any]) -> dict[str, Any]:
    """Drop the objects that a crop has left without area, because detectors reject them."""
    boxes, fields = target["boxes"], [name for name in _OBJECT_FIELDS if name in target]
    require(
        all(len(target[name]) == len(boxes) for name in fields),
        f"The transform dropped boxes but not all of their {fields}. Filter them all, or none: boxes with "
        "no area are dropped for you.",
    )
    if getattr(boxes, "format", None) != tv_tensors.BoundingBoxFormat.XYXY:
        return target
    corners = boxes.as_subclass(Tensor).numpy()  # Operations on a tensor subclass are slow.
    visible = (corners[:, 2:] > corners[:, :2]).all(1)
    if "masks" in target:
        visible &= target["masks"].as_subclass(Tensor).numpy().any((1, 2))
    return target if visible.all() else _select_objects(target, torch.from_numpy(visible))


def adapt_transform(builder: ExampleBuilder, record: Record, parameter: str) -> ExampleBuilder:
    """Return `builder` with its transform adapted to tensors, or to PIL images if tensors fail.

    The transform is tried on `record`, so that it does not fail only after a long generation.

    Raises:
        SettingError: If it fails on both. The message names `parameter`.
    """
    if builder.transform is None:
        return builder
    transform, pixels = _to_v2_transform(builder.transform), read_pixels(record, builder.max_size)
    seeder, fallback, errors = Seeder(transform), None, []
    for adapted in (transform, partial(_apply_to_pil, transform)):
        candidate, images = replace(builder, transform=adapted), []
        try:
            with seeder.preserve_state():
                for seed in (*range(_TRIAL_COUNT), 0):
                    seeder.seed(seed)
                    images.append(candidate(pixels.clone(), record, False)[0])
        except SynthError:
            raise
        except Exception as error:  # A user's transform can raise anything.
            errors.append(error)
            continue
        if not torch.equal(images[0].nan_to_num(), images[-1].nan_to_num()):
            warnings.warn(
                f"`{parameter}` gives different results for the same seed, so samples depend on `num_workers` and "
                "on resuming. Use a random generator that outlives the call, and keep no other state.",
                stacklevel=1,
            )
        if images[0].shape[-3:-2] in ((1,), (3,)):  # Code for PIL images can accept a tensor and permute its axes.
            return candidate
        fallback = fallback or candidate
    if fallback:
        return fallback
    causes = "; in PIL, ".join(dict.fromkeys(format_error(error)[:200] for error in errors))
    inputs = "an image" if record.label is not None else "`(image, target)`, as torchvision's v2 transforms do,"
    raise SettingError(
        f"`{parameter}` fails on {record.file} ({causes}). It must take {inputs} and return the same."
    ) from errors[0]


def _to_v2_transform(transform: Any) -> Callable:
    """Give a transform the calling convention of torchvision v2, and make it filter every per-object field."""
    if type(transform) is v2.Compose:
        return v2.Compose([_to_v2_transform(step) for step in transform.transforms])
    if type(transform) is v2.SanitizeBoundingBoxes and transform.labels_getter == "default":  # Filters only `labels`.
        return v2.SanitizeBoundingBoxes(transform.min_size, transform.min_area, _get_per_object_tensors)
    is_albumentations = any(cls.__module__.startswith("albumentations") for cls in type(transform).__mro__)
    if not is_albumentations:
        return transform
    for step in _list_steps(transform):
        if inputs := set(getattr(step, "targets_as_params", ())) - {"image", "bboxes", "masks"}:
            raise SettingError(
                f"Albumentations' {type(step).__name__} is not supported: it needs the inputs {sorted(inputs)}, and a "
                "transform gets only one image with its boxes and masks."
            )
    return partial(_apply_albumentations, transform)


def _get_per_object_tensors(example: tuple[Any, dict[str, Any]]) -> tuple[Tensor, ...]:
    return tuple(value for value in example[1].values() if type(value) is Tensor)


def _apply_to_pil(transform: Callable, image: Tensor, *target: dict[str, Any]) -> Any:
    return transform(to_pil_image(to_array(image)), *target)


def _apply_albumentations(pipeline: Any, image: Tensor, target: dict[str, Any] | None = None) -> Any:
    pipeline.set_random_seed(int(torch.randint(2**31, ())))
    array = to_array(image)
    if target is None:
        return _to_channels_first(pipeline(image=array)["image"])

    processor = getattr(pipeline, "processors", {}).get("bboxes")
    require(
        processor and processor.params.format == "pascal_voc",
        "Boxes would not follow the pixels. Build the transform as "
        "`A.Compose([...], bbox_params=A.BboxParams(format='pascal_voc'))`.",
    )
    assert processor
    # A fifth column carries each box's row index, which identifies the boxes that the pipeline keeps.
    rows = np.arange(len(target["boxes"]))
    boxes = np.column_stack([target["boxes"].numpy().clip(0, array.shape[1::-1] * 2), rows])
    masks = {"masks": target["masks"].numpy()} if len(target.get("masks", ())) else {}
    result = pipeline(image=array, bboxes=boxes, **masks, **dict.fromkeys(processor.params.label_fields or (), rows))

    pixels = _to_channels_first(result["image"])
    size = pixels.shape[1], pixels.shape[2]
    if "masks" in target:
        moved_masks = np.array(result["masks"], np.uint8) if masks else np.zeros((0, *size), np.uint8)
        target = target | {"masks": tv_tensors.Mask(torch.from_numpy(moved_masks))}
    moved = torch.from_numpy(np.array(result["bboxes"], np.float32).reshape(-1, 5))
    target = _select_objects(target, moved[:, 4].long()) | {"boxes": _to_bounding_boxes(moved[:, :4], size)}
    if masks and any(getattr(step, "border_mode", None) in _REPEATING_BORDERS for step in _list_steps(pipeline)):
        # Each copy of an object in the border gets a box, but all copies are in the same mask.
        for mask, box in zip(target["masks"].numpy(), moved[:, :4].numpy(), strict=True):
            is_outside = np.ones(size, bool)
            is_outside[get_box_window(box)] = False
            mask[is_outside] = 0
    return pixels, target


def _list_steps(pipeline: Any) -> list[Any]:
    """Return the transforms of an Albumentations pipeline, including those in nested compositions."""
    return [step for child in getattr(pipeline, "transforms", ()) for step in (child, *_list_steps(child))]


def _to_channels_first(image: np.ndarray | Tensor) -> Tensor:
    return image if isinstance(image, Tensor) else from_array(np.ascontiguousarray(image))
