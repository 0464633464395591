"""The few-shot classification DataModule."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.context import BaseContext
from pathlib import Path
from typing import Any

from torch.utils.data import Dataset
from torchvision.transforms import v2

from lightning_synth.bob import BOB
from lightning_synth.data import Catalog, read_dataset
from lightning_synth.data.datasets import read_dataset_objects
from lightning_synth.datamodules.base import SyntheticDataModule
from lightning_synth.errors import require, require_count, require_range
from lightning_synth.generation import Generator, Source, compute_digest
from lightning_synth.mixing import Mode, Slots
from lightning_synth.mixing.preparation import PreparedData
from lightning_synth.mixing.transforms import ClassificationExampleBuilder
from lightning_synth.pool import Hashes, Keep
from lightning_synth.pool.hashes import serialize_value_range
from lightning_synth.splits import Groups, Splits, SplitSettings, group_by_class, split_dataset


class BOBFewShotDataModule(SyntheticDataModule):
    """A few real images per class, mixed with synthetic ones. A batch is `(images, labels)`.

    Args:
        root: A directory of class directories, with or without split directories above them, a torch Dataset of
            `(image, label)`, or a Hugging Face `datasets` object.
        generator: Generates the synthetic images. The default is `BOB()`.
        shots: The number of real training images per class. By default, all of them train.
        descriptor: A generic word for all the classes, such as "aircraft". The captioner is told nothing else.
        images_per_class: The number of synthetic images per class. With 0, training is real only.
        top_up: Whether `images_per_class` includes the real images, so that every class has the same size.
        imbalance: Reduces the training set to a long tail, whose largest class is this many times the smallest.
        image_size: The side length that the default transforms crop to.
        return_origin: Whether a batch is `(images, labels, is_synthetic)`.
        synthetic_ratio: The synthetic fraction of every batch. With None, an epoch has every sample once.
        mode: `cache` generates the samples that are missing from the pool, and trains from disk. `online` generates new
            images every epoch and stores none. `read_only` trains from a pool generated elsewhere, and loads no model.
        pool_dir: The directory that stores the synthetic images.
        keep: Takes each synthetic `Sample`, and returns whether it may train. The source's next variant replaces a
            rejected sample. Changing it regenerates no stored sample.
        class_names: The names of a Dataset's labels, if it does not define them.
        val_dataset: The validation split, if `root` is a Dataset.
        test_dataset: The test split, if `root` is a Dataset.
        val_fraction: The fraction that is held out for validation if the data has no such split.
        groups: A regular expression or a function of the image path. Images with the same match or return value stay
            on one side of the split.
        seed: Seeds the split and the shots. The generator has a separate seed, and shuffling follows Lightning's.
        train_transform: A torchvision, timm or Albumentations transform for both real and synthetic images.
            The default is a random crop and a flip.
        eval_transform: The transform for validation, test and prediction. The default is a resize and a center crop.
        collate_fn: Replaces the default collation.
        batch_size: The batch size of each process.
        num_workers: The number of loader processes. They persist between epochs.
        multiprocessing_context: How workers start: `fork`, `spawn`, `forkserver` or a context. The default is `fork` on
            Linux, which accepts lambdas and scripts with no `__main__` guard, and `spawn` elsewhere.

    Raises:
        SettingError: If an argument is invalid. The data is not read until it is used.

    Example:
        ```python
        data = BOBFewShotDataModule("data/aircraft", shots=5, descriptor="aircraft")
        Trainer(max_epochs=10).fit(ClassificationTask(data.num_classes), data)
        ```
    """

    _PREPARATION_SETTINGS = (
        *SyntheticDataModule._PREPARATION_SETTINGS,
        *("shots", "imbalance", "descriptor", "images_per_class", "top_up"),
    )

    def __init__(
        self,
        root: str | Dataset | Path,
        generator: Generator | None = None,
        *,
        shots: int | None = None,
        descriptor: str = "object",
        images_per_class: int = 100,
        top_up: bool = False,
        imbalance: float | None = None,
        image_size: int = 224,
        return_origin: bool = False,
        synthetic_ratio: float | None = 0.5,
        mode: Mode = "cache",
        pool_dir: str | Path = "synth_pool",
        keep: Keep | None = None,
        class_names: list[str] | None = None,
        val_dataset: Dataset | None = None,
        test_dataset: Dataset | None = None,
        val_fraction: float = 0.2,
        groups: Groups | None = None,
        seed: int = 0,
        train_transform: Callable | None = None,
        eval_transform: Callable | None = None,
        collate_fn: Callable | None = None,
        batch_size: int = 8,
        num_workers: int = 0,
        multiprocessing_context: str | BaseContext | None = None,
    ) -> None:
        require_count("image_size", image_size, 1)
        self.shots, self.imbalance, self.image_size, self.return_origin = shots, imbalance, image_size, return_origin
        self.descriptor, self.images_per_class, self.top_up = descriptor, images_per_class, top_up
        super().__init__(
            root,
            generator,
            synthetic_ratio=synthetic_ratio,
            mode=mode,
            pool_dir=pool_dir,
            keep=keep,
            class_names=class_names,
            val_dataset=val_dataset,
            test_dataset=test_dataset,
            val_fraction=val_fraction,
            groups=groups,
            seed=seed,
            train_transform=train_transform,
            eval_transform=eval_transform,
            collate_fn=collate_fn,
            batch_size=batch_size,
            num_workers=num_workers,
            multiprocessing_context=multiprocessing_context,
        )
        self._validate_settings()

    @property
    def class_counts(self) -> list[int]:
        """The number of real training images of each class."""
        counts = Counter(record.label for record in self.splits["train"])
        return [counts[label] for label in range(self.num_classes)]

    def _get_default_factories(self) -> dict[str, Callable[[], Any]]:
        size = self.image_size
        train_steps = [v2.RandomResizedCrop(size, scale=(0.6, 1)), v2.RandomHorizontalFlip()]
        return {
            "generator": BOB,
            "train_transform": lambda: v2.Compose(train_steps),
            "eval_transform": lambda: v2.Compose([v2.Resize(size), v2.CenterCrop(size)]),
        }

    def _validate_settings(self) -> None:
        super()._validate_settings()
        require_count("shots", self.shots, 1)
        require_range("imbalance", self.imbalance, 1)
        require_count("images_per_class", self.images_per_class, 0)
        require(
            not (self.shots and self.imbalance),
            f"Give `shots` or `imbalance`, not both. Got shots={self.shots} and imbalance={self.imbalance}.",
        )

    def _read_catalog(self) -> Catalog:
        if isinstance(self.root, Path):
            return read_dataset(self.root, format="folders")
        return read_dataset_objects(self._get_dataset_objects(), "classification", self._class_names)

    def _split_catalog(self, catalog: Catalog, hashes: Hashes, settings: SplitSettings) -> Splits:
        return split_dataset(catalog, hashes, replace(settings, shots=self.shots, imbalance=self.imbalance))

    def _create_slots(self, prepared: PreparedData) -> Slots:
        if not self.images_per_class:
            return Slots([], [])
        hash_images, sources, counts = prepared.hashes.hash_images, [], []
        train = prepared.get_records("train")
        records_by_label = group_by_class(train, self.seed, hash_images(train))
        for label, name in enumerate(prepared.catalog.class_names):
            records = records_by_label[label]
            image_hashes = hash_images(records)
            sources.append(
                Source(compute_digest(name + serialize_value_range(records[0]), image_hashes), records, image_hashes)
            )
            counts.append(max(0, self.images_per_class - self.top_up * len(records)))
        return Slots(sources, counts)

    def _get_task_recipe(self, slots: Slots) -> dict[str, Any]:
        return {"descriptor": self.descriptor, "shots": compute_digest([source.key for source in slots.sources])}

    def _create_example_builder(self, training: bool) -> ClassificationExampleBuilder:
        transform: Any = self.train_transform if training else self.eval_transform
        module = self._running_trainer and self._running_trainer.lightning_module
        return ClassificationExampleBuilder(transform, self.return_origin or getattr(module, "requires_origin", False))
