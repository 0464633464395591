"""Summaries of a catalog, as JSON data and as a text table."""

from typing import Any

import numpy as np

from lightning_synth.data.instances import collect_object_statistics, has_mask
from lightning_synth.data.record import Catalog, Record

_MIN_INSTANCE_COUNT = 20  # A class with fewer objects that can be pasted is listed.
_SIZE_NAMES, _SIZE_LIMITS = ("small (under 32x32)", "medium", "large (96x96 and over)"), (32**2, 96**2)  # As in COCO.


def summarise(catalog: Catalog) -> dict[str, Any]:
    """Summarize a data set as JSON data.

    Returns:
        The `format`, the `problems`, and for each of the `splits` its `images`, its `boxes` without crowds, and the
        `classes` that occur in it.
    """
    splits = {}
    for split, records in catalog.splits.items():
        counts = _count_by_class(catalog, records)
        splits[split] = {
            "images": len(records),
            "boxes": int(counts.sum()) if catalog.task == "detection" else 0,
            "classes": sorted(catalog.class_names[label] for label in np.flatnonzero(counts)),
        }
    return {"format": catalog.format, "splits": splits, "problems": list(catalog.problems)}


def describe(catalog: Catalog) -> str:
    """Summarize a data set as text.

    Returns:
        A table of each split's counts, by class and by box size, followed by the problems.
    """
    splits = catalog.splits.values()
    counts = np.stack([_count_by_class(catalog, records) for records in splits], axis=1)
    rows: list[tuple[str, Any]] = [("", catalog.splits), ("Images", map(len, splits))]
    if any(synthetic := [sum(record.is_synthetic for record in records) for records in splits]):
        rows += [("  synthetic", synthetic)]
    if catalog.task == "detection":
        sizes = np.stack([_count_by_size(records) for records in splits], axis=1)
        rows += [("Boxes", counts.sum(0)), *zip([f"  {name}" for name in _SIZE_NAMES], sizes, strict=True)]
        if any(masks := [_count_masks(records) for records in splits]):
            rows += [("With a mask", masks)]
        rows += [("Crowd or difficult", [sum(record.crowd.sum() for record in records) for records in splits])]
    rows += [("Classes", (counts > 0).sum(0))]
    rows += [
        (f"  {escape_unprintable(name)}", row)
        for name, row in zip(catalog.class_names, counts, strict=True)
        if row.any()
    ]
    width = max(len(title) for title, _ in rows)
    lines = [f"Format: {catalog.format} ({catalog.task})"]
    lines += [title.ljust(width) + "".join(f"{cell:>9}" for cell in cells) for title, cells in rows]
    if unused := [name for name, row in zip(catalog.class_names, counts, strict=True) if not row.any()]:
        lines.append(f"Declared but not used: {escape_unprintable(', '.join(unused))}")
    train = [record for record in catalog.splits.get("train", ()) if not record.is_synthetic]
    if catalog.task == "detection" and train:
        instances, sizes_by_class, _ = collect_object_statistics(train, has_segmenter=False, limit=_MIN_INSTANCE_COUNT)
        instance_counts = {catalog.class_names[label]: len(instances.get(label, ())) for label in sizes_by_class}
        rare_classes = (
            ", ".join(f"{name} ({count})" for name, count in instance_counts.items() if count < _MIN_INSTANCE_COUNT)
            or "none"
        )
        title = f"Classes with under {_MIN_INSTANCE_COUNT} objects that are fit to paste"
        lines.append(f"{title}: {escape_unprintable(rare_classes)}")
    lines.append("Problems:" if catalog.problems else "Problems: none")
    return "\n".join(lines + [f"  {escape_unprintable(problem)}" for problem in catalog.problems])


def _count_by_class(catalog: Catalog, records: list[Record]) -> np.ndarray:
    labels = [record.labels[~record.crowd] if record.label is None else [record.label] for record in records]
    return np.bincount(np.concatenate([np.zeros(0, int), *labels]), minlength=len(catalog.class_names))


def _count_masks(records: list[Record]) -> int:
    masked_records = (record for record in records if record.segmentations)
    return sum(has_mask(record, row) for record in masked_records for row in np.flatnonzero(~record.crowd).tolist())


def _count_by_size(records: list[Record]) -> np.ndarray:
    boxes = np.concatenate([np.zeros((0, 4)), *(record.boxes[~record.crowd] for record in records)])
    return np.bincount(np.digitize((boxes[:, 2:] - boxes[:, :2]).prod(1), _SIZE_LIMITS), minlength=len(_SIZE_NAMES))


def escape_unprintable(text: str) -> str:
    """Escape control characters, so that text from a data set cannot control the terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
