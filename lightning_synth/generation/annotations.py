"""Labels in generation: describing a source's labels in a prompt, and validating those of a sample."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from lightning_synth.data import Record
from lightning_synth.data.masks import encode_mask
from lightning_synth.errors import ModelError
from lightning_synth.generation.protocol import Annotations, Generator, Sample, Workspace
from lightning_synth.text import fill_template

_NUMBER_WORDS = ("no", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")


def validate_annotations(
    generator: Generator, sample: Sample, source: Record, workspace: Workspace
) -> Annotations | None:
    """Return the labels that `sample` provides, or None if it uses those of `source`.

    Raises:
        ModelError: If the labels are invalid. The message names `generator` and the source file.
    """
    try:
        return _build_annotations(sample, source, workspace)
    except (ValueError, TypeError) as error:
        name = type(generator).__name__
        raise ModelError(f"The sample that {name} made for {source.file} cannot be used: {error}.") from error


def _build_annotations(sample: Sample, source: Record, workspace: Workspace) -> Annotations | None:
    size = sample.image.size
    if sample.boxes is None and len(source.boxes) and size != source.size:
        raise ValueError(
            f"its size is {size}, and the source's boxes need {source.size}. Resize it, or give it its own `boxes`"
        )
    if sample.boxes is None and sample.labels is None and sample.masks is None:
        return None
    boxes = source.boxes if sample.boxes is None else _validate_boxes(_to_array(sample.boxes), size)
    labels = source.labels if sample.labels is None else _to_array(sample.labels)
    if labels.shape != (len(boxes),):
        raise ValueError(f"it has {len(boxes)} boxes and `labels` of shape {labels.shape}. Give one for each box")
    allowed = range(len(workspace.class_names)) if source.label is None else [source.label]
    if invalid_labels := [label for label in labels.tolist() if label not in allowed]:
        raise ValueError(
            f"it has the label {invalid_labels[0]!r}. Give class indices from {allowed[0]} to {allowed[-1]}"
        )

    masks = list(source.segmentations) if sample.boxes is None else []
    if sample.masks is not None and len(boxes):
        masks = _validate_masks(_to_array(sample.masks), boxes, size)
    if workspace.masks and len(masks) != len(boxes):
        raise ValueError("it has its own boxes and no `masks`, which masks=True needs. Give one for each box")
    return {"size": list(size), "boxes": boxes.tolist(), "labels": labels.astype(int).tolist(), "masks": masks}


def _to_array(values: Any) -> np.ndarray:
    return np.asarray(values.cpu() if isinstance(values, torch.Tensor) else values)


def _validate_boxes(values: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    if values.size and (values.ndim != 2 or values.shape[1] != 4):
        raise ValueError(f"its `boxes` have the shape {values.shape}. Give (N, 4)")
    corners = values.astype(np.float32).reshape(-1, 4)
    # Rounding can move a corner one pixel outside. A larger offset means that the box belongs to another image size.
    is_inside = ((corners >= -1) & (corners <= np.add(size * 2, 1))).all(1)
    boxes = corners.clip(0, np.array(size * 2, np.float32))
    is_valid = is_inside & (boxes[:, 2:] > boxes[:, :2]).all(1) & (boxes.max(1, initial=0) > 1)
    if not is_valid.all():
        box = corners[is_valid.argmin()].tolist()
        raise ValueError(f"it has the box {box}. Give XYXY pixels inside the image, whose size is {size}")
    return boxes


def _validate_masks(masks: np.ndarray, boxes: np.ndarray, size: tuple[int, int]) -> list[Any]:
    if masks.shape != (shape := (len(boxes), size[1], size[0])):
        raise ValueError(f"its `masks` have the shape {masks.shape}. Give {shape}")
    masks = masks > 0.5
    if not masks.any((1, 2)).all():
        raise ValueError("one of its `masks` is empty. Leave that object out")
    for mask, (left, top, right, bottom) in zip(masks, boxes.round().astype(int).tolist(), strict=True):
        if mask[max(top - 1, 0) : bottom + 1, max(left - 1, 0) : right + 1].sum() < mask.sum() / 2:
            raise ValueError(f"its mask for the box {[left, top, right, bottom]} lies outside it. Check their order")
    return [encode_mask(mask) for mask in masks]


def describe_scene(record: Record, class_prompts: Sequence[str], template: str, **values: str) -> str:
    """Substitute `{objects}`, `{caption}` and `values`. Without a dataset caption, `{caption}` lists the objects."""
    objects = describe_object_counts(class_prompts[label] for label in record.labels)
    caption = record.caption or (f"An image with {objects}" if objects else "An image")
    return fill_template(template, objects=objects, caption=caption, **values)


def describe_object_counts(names: Iterable[str]) -> str:
    """`["car", "bus", "car"]` becomes "two cars and one bus"."""
    phrases = [_format_count(name, count) for name, count in Counter(names).most_common()]
    return " and ".join(filter(None, [", ".join(phrases[:-1]), *phrases[-1:]]))


def _format_count(name: str, count: int) -> str:
    number = _NUMBER_WORDS[count] if count < len(_NUMBER_WORDS) else "many"
    if count == 1:
        return f"{number} {name}"
    return f"{number} {name}{'es' if name.endswith(('s', 'x', 'ch', 'sh')) else 's'}"
