"""Five-shot classification on real images: the accuracy of classifier settings, and the effect of the class check.

Each command takes a directory with a subdirectory per class. A seed selects the shots and seeds the training.
"""

import logging
import random
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import mean, stdev
from typing import Any

import torch
from jsonargparse import auto_cli
from lightning.pytorch import Trainer, seed_everything
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize
from torchvision.transforms import v2

from lightning_synth import BOBFewShotDataModule, ClassCheck, Generator, Sample
from lightning_synth.generation import Request, compute_digest
from lightning_synth.perception.features import DEFAULT_FEATURE_MODEL, embed_images, load_feature_model
from lightning_synth.tasks import ClassificationTask

QUIET_TRAINER_OPTIONS = dict.fromkeys(
    ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
)
POOL_DIRECTORY = tempfile.TemporaryDirectory()


def measure_classifier(
    root: Path,
    model: str = "resnet18.a1_in1k",
    task: dict[str, Any] | None = None,
    image_size: int = 96,
    steps: int = 300,
    batch_size: int = 8,
    seeds: tuple[int, ...] = (0, 1, 2),
) -> None:
    """Train on the real shots. `task` contains arguments of `ClassificationTask`."""
    scores = defaultdict(list)
    for seed in seeds:
        data = create_datamodule(root, seed, image_size=image_size, batch_size=batch_size)
        scores[model].append(train_and_score(ClassificationTask(data.num_classes, model, **task or {}), data, steps))
        print_scores(seed, scores)


def measure_linear_probe(root: Path, image_size: int = 154, seeds: tuple[int, ...] = (0, 1, 2)) -> None:
    """Logistic regression on frozen DINOv2's class token, of unit length, at two strengths of regularization."""
    encoder: Any = load_feature_model(DEFAULT_FEATURE_MODEL)
    encoder.processor.size = {"shortest_edge": image_size}
    encoder.processor.crop_size = {"height": image_size, "width": image_size}
    model, scores = CachedFeatures(encoder), defaultdict(list)
    for seed in seeds:
        splits = create_datamodule(root, seed).splits
        (train, labels), (test_features, test_labels) = (
            (
                normalize(embed_images((record.load() for record in records), model)),
                torch.tensor([record.label for record in records]),
            )
            for records in (splits["train"], splits["val"] or splits["test"])
        )
        for inverse_strength in (1, 100):
            predicted = fit_logistic_regression(train, labels, inverse_strength)(test_features).argmax(1)
            scores[f"C={inverse_strength}"].append(100 * (predicted == test_labels).float().mean().item())
        print_scores(seed, scores)


def measure_class_check(
    root: Path, steps: int = 100, images_per_class: int = 10, seeds: tuple[int, ...] = (0, 1, 2, 3, 4)
) -> None:
    """Two generators that return unused training images, with and without `ClassCheck`.

    The classifier is a frozen ResNet-18, so it shares no features with the check. It trains on center crops with no
    MixUp, so that each image passes through it once.
    """
    create_task = partial(ClassificationTask, model="resnet18.a1_in1k", freeze_backbone=True, mix_probability=0)
    check_model = CachedFeatures(load_feature_model(DEFAULT_FEATURE_MODEL))
    backbone = CachedFeatures(create_task(2).classifier.eval().extract_features)
    scores = defaultdict(list)
    options = {"image_size": 96, "train_transform": v2.Compose([v2.Resize(96), v2.CenterCrop(96)]), "batch_size": 28}
    for seed in seeds:
        for name, wrong_fraction in {"perfect": 0, "half wrong": 0.5}.items():
            generator = UnusedImages(create_datamodule(root, seed), wrong_fraction)
            for arm, keep in {name: None, f"{name}, checked": ClassCheck(check_model)}.items():
                data = create_datamodule(root, seed, generator, images_per_class, keep=keep, **options)
                task = create_task(data.num_classes)
                task.classifier.extract_features = backbone
                scores[arm].append(train_and_score(task, data, steps))
        print_scores(seed, scores)


class UnusedImages(Generator):
    """Returns a training image that is not a shot. With probability `wrong_fraction`, it is of another class."""

    def __init__(self, data: BOBFewShotDataModule, wrong_fraction: float) -> None:
        shots = {record.file for record in data.splits["train"]}
        self.unused_records = [record for record in data.catalog.splits["train"] if record.file not in shots]
        self.wrong_fraction = wrong_fraction

    def recipe(self) -> dict[str, Any]:
        return {"wrong_fraction": self.wrong_fraction}

    def generate(self, requests: Sequence[Request]) -> list[Sample]:
        return [self._select_image(request.source.record.label, random.Random(request.seed)) for request in requests]

    def _select_image(self, label: int | None, rng: random.Random) -> Sample:
        is_wrong = rng.random() < self.wrong_fraction
        return Sample(
            rng.choice([record for record in self.unused_records if (record.label != label) == is_wrong]).load()
        )


class CachedFeatures:
    """A frozen network's features, computed once for each image."""

    def __init__(self, function: Callable[[Any], Tensor]) -> None:
        self.function, self.cache = function, dict[str, Tensor]()

    def recipe(self) -> dict[str, Any]:
        return {}

    def __call__(self, images: Any) -> Tensor:
        are_tensors = isinstance(images, Tensor)
        keys = [compute_digest((image.cpu().numpy() if are_tensors else image).tobytes()) for image in images]
        if new := {key: image for key, image in zip(keys, images, strict=True) if key not in self.cache}:
            features = self.function(torch.stack([*new.values()]) if are_tensors else [*new.values()])
            self.cache |= zip(new, features, strict=True)
        return torch.stack([self.cache[key] for key in keys])


def create_datamodule(
    root: Path, seed: int, generator: Generator | None = None, images_per_class: int = 0, **options: Any
) -> BOBFewShotDataModule:
    seed_everything(seed, verbose=False)
    options |= {"shots": 5, "val_fraction": 0, "seed": seed, "pool_dir": POOL_DIRECTORY.name}
    return BOBFewShotDataModule(root, generator, images_per_class=images_per_class, **options)


def train_and_score(task: ClassificationTask, data: BOBFewShotDataModule, steps: int) -> float:
    trainer = Trainer(devices=1, max_steps=steps, limit_val_batches=0, **QUIET_TRAINER_OPTIONS)
    trainer.fit(task, data)
    loader = data.val_dataloader() if data.splits["val"] else data.test_dataloader()
    return 100 * trainer.test(task, loader, verbose=False)[0]["test_accuracy"]


def fit_logistic_regression(features: Tensor, labels: Tensor, inverse_strength: float) -> torch.nn.Linear:
    head = torch.nn.Linear(features.shape[1], int(labels.max()) + 1, dtype=features.dtype)
    optimizer = torch.optim.LBFGS(head.parameters(), max_iter=200, line_search_fn="strong_wolfe")

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        loss = inverse_strength * cross_entropy(head(features), labels, reduction="sum") + head.weight.norm() ** 2 / 2
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    return head


def print_scores(seed: int, scores: dict[str, list[float]]) -> None:
    for name, values in scores.items():
        deviation = stdev(values) if len(values) > 1 else 0
        print(f"seed {seed}, {name}: {values[-1]:.1f} (so far {mean(values):.1f} ± {deviation:.1f})", flush=True)


if __name__ == "__main__":
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module="lightning")
    auto_cli({"recipe": measure_classifier, "probe": measure_linear_probe, "check": measure_class_check})
