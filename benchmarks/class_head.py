"""Compares a pretrained detector whose class layers start from the published rows with one whose layers are random."""

import tempfile
from pathlib import Path

import torch
from jsonargparse import auto_cli
from lightning import Trainer, seed_everything

from lightning_synth import SyntheticCocoDataModule
from lightning_synth.tasks import DetectionTask


def train_and_score(
    root: Path, model: str, is_random: bool, image_count: int, size: int, steps: int, seed: int
) -> float:
    with tempfile.TemporaryDirectory() as pool_directory:
        data = SyntheticCocoDataModule(root, expansion=1, batch_size=4, seed=seed, pool_dir=pool_directory)
        data.train_fraction = image_count / len(data.splits["train"])
        seed_everything(seed, verbose=False)
        task = DetectionTask(data.num_classes, model, model_options={"size": {"height": size, "width": size}})
        if is_random:  # as transformers initializes a layer whose shape differs from the published one
            classifier = task.detector.model.class_labels_classifier
            torch.nn.init.normal_(classifier.weight, std=task.detector.model.config.init_std)
            torch.nn.init.zeros_(classifier.bias)
        quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
        Trainer(devices=1, max_steps=steps, limit_val_batches=0, **quiet).fit(task, data)
        return 100 * Trainer(devices=1, **quiet).validate(task, data, verbose=False)[0]["val_map"]


def compare_class_heads(
    roots: list[Path],
    model: str = "facebook/detr-resnet-50",
    images: int = 36,
    size: int = 224,
    steps: int = 45,
    seed: int = 0,
) -> None:
    """Print one Markdown row of validation mAP for each data set.

    Args:
        roots: The directories of the data sets.
        model: A DETR on the Hub.
        images: The number of training images.
        size: The side of the model's input.
        steps: The number of optimizer steps, of four images each.
        seed: Selects the images, and seeds the training.
    """
    print("| Data set | Random class layer | Published rows |\n|---|---|---|")
    for root in roots:
        scores = [train_and_score(root, model, is_random, images, size, steps, seed) for is_random in (True, False)]
        print(f"| {root.name} | {scores[0]:.1f} | {scores[1]:.1f} |", flush=True)


if __name__ == "__main__":
    auto_cli(compare_class_heads)
