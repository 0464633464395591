"""Writes small data sets of the miniature's scenes. Their items are from Fashion-MNIST's held-out test split."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from lightning_synth.data.masks import encode_mask
from lightning_synth.errors import DataError, resolve_path
from lightning_synth.miniature.perception import ASSETS
from lightning_synth.miniature.scenes import (
    BACKGROUNDS,
    CLASS_NAMES,
    POSES,
    SCENE_SIZE,
    Scene,
    render_portrait,
    render_scene,
)

BOOT_CLASSES = ("alder_boot", "birch_boot", "cedar_boot", "elm_boot", "maple_boot", "oak_boot")

_FILE_PREFIX = "miniature_"


def write_scenes(folder: str | Path, train: int = 80, val: int = 200, seed: int = 0) -> Path:
    """Write a COCO data set of 64 x 64 scenes with one to four items each. No item is in both splits.

    Returns:
        The absolute path of `folder`.

    Raises:
        DataError: If `folder` contains a data set that the miniature did not write.
    """
    root = resolve_path("folder", folder)
    _remove_previous_files(root, ["train", "val", "annotations"])
    for split_index, (split, count, items) in enumerate(
        zip(("train", "val"), (train, val), _split_items("items", seed), strict=True)
    ):
        if not count:
            continue
        rng, labels = np.random.default_rng([seed, split_index]), np.arange(len(items)).repeat(items.shape[1])
        scenes = [render_scene(items.reshape(-1, 28, 28), labels, rng) for _ in range(count)]
        names = [_save_image(scene.image, root / split, index) for index, scene in enumerate(scenes)]
        (root / "annotations").mkdir(exist_ok=True)
        (root / "annotations" / f"instances_{split}.json").write_text(json.dumps(_to_coco(scenes, names)))
    return root


def write_classes(folder: str | Path, train: int = 5, val: int = 50, seed: int = 0) -> Path:
    """Write class directories for six types of boot, with `train` and `val` images each. No boot is in both splits.

    Backgrounds and poses are random, so they correlate with the class by chance only in a small split.

    Returns:
        The absolute path of `folder`.

    Raises:
        DataError: If `folder` contains a data set that the miniature did not write.
    """
    root = resolve_path("folder", folder)
    _remove_previous_files(root, ["train", "val"])
    for split_index, (split, count, boots_by_class) in enumerate(
        zip(("train", "val"), (train, val), _split_items("boots", seed), strict=True)
    ):
        rng = np.random.default_rng([seed, split_index])
        for name, boots in zip(BOOT_CLASSES, boots_by_class, strict=True):
            for index in range(count):
                image = render_portrait(boots[index % len(boots)], rng.choice(BACKGROUNDS), rng.choice(POSES), rng)
                _save_image(image, root / split / name, index)
    return root


def _split_items(name: str, seed: int) -> list[np.ndarray]:
    """Return the training and validation items, each of shape (classes, items, 28, 28)."""
    items = np.load(ASSETS / "items.npz", allow_pickle=False)[name]
    return np.split(np.random.default_rng(seed).permutation(items, axis=1), 2, axis=1)


def _remove_previous_files(root: Path, subdirectories: Sequence[str]) -> None:
    """Delete the files of an earlier miniature data set, or raise `DataError` if there are any other files."""
    files = [path for name in subdirectories for path in (root / name).rglob("*") if path.is_file()]
    for path in files:
        if not (
            path.name.startswith(_FILE_PREFIX)
            or (path.suffix == ".json" and _FILE_PREFIX.encode() in path.read_bytes())
        ):
            raise DataError(f"{root} already contains other data, such as {path}. Choose a new directory.")
    for path in files:
        path.unlink()


def _save_image(image: np.ndarray, directory: Path, index: int) -> str:
    directory.mkdir(parents=True, exist_ok=True)
    Image.fromarray(image).save(path := directory / f"{_FILE_PREFIX}{directory.name}_{index:05}.png")
    return path.name


def _to_coco(scenes: Sequence[Scene], names: Sequence[str]) -> dict[str, Any]:
    annotations: list[dict[str, Any]] = []
    for image_id, scene in enumerate(scenes, 1):
        for (left, top, right, bottom), label, mask in zip(
            scene.boxes.tolist(), scene.labels, scene.masks, strict=True
        ):
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": image_id,
                    "category_id": int(label) + 1,
                    "bbox": [left, top, right - left, bottom - top],
                    "segmentation": encode_mask(mask),
                    "area": int(mask.sum()),
                    "iscrowd": 0,
                }
            )
    size = {"width": SCENE_SIZE, "height": SCENE_SIZE}
    return {
        "info": {"description": "Scenes of Fashion-MNIST items (Zalando Research, MIT license)"},
        "images": [{"id": image_id, "file_name": name, **size} for image_id, name in enumerate(names, 1)],
        "annotations": annotations,
        "categories": [{"id": category_id, "name": name} for category_id, name in enumerate(CLASS_NAMES, 1)],
    }
