"""The detection DataModule."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from multiprocessing.context import BaseContext
from pathlib import Path
from typing import Any

from torch.utils.data import Dataset

from lightning_synth.bob import BOB
from lightning_synth.data import Catalog, Record, read_dataset
from lightning_synth.data.datasets import read_dataset_objects
from lightning_synth.data.instances import has_mask
from lightning_synth.datamodules.base import SyntheticDataModule
from lightning_synth.diffusion import ControlNet, DiffusionGenerator
from lightning_synth.errors import DataError, require, require_count, require_range
from lightning_synth.generation import Generator, Source
from lightning_synth.mixing import ClassicAugmentation, Mode, NewObjects, Paste, Slots
from lightning_synth.mixing.batches import collate_lists
from lightning_synth.mixing.paste import ObjectBank
from lightning_synth.mixing.preparation import PreparedData
from lightning_synth.mixing.transforms import DetectionExampleBuilder
from lightning_synth.pool import Hashes, Keep, PoolDirectory
from lightning_synth.recon import Checked, ReCon
from lightning_synth.splits import Groups, Splits, SplitSettings, split_dataset

# The settings of the image generator that also apply to generating new objects.
_INHERITED_SETTINGS = ("model", "class_prompts", "speed", "turbo_lora", "safety_checker", "seed", "device", "dtype")


class SyntheticCocoDataModule(SyntheticDataModule):
    """Real and synthetic detection images. A batch is two lists, `(images, targets)`.

    Args:
        root: A COCO, Pascal VOC or YOLO directory, a torch Dataset of `(image, target)`, or a Hugging Face `datasets`
            object.
        generator: Generates the synthetic images. The default is `ReCon()`.
        expansion: Each eligible image gets `expansion - 1` synthetic ones, which may be fractional. 1 is real only.
        paste: Whether objects are pasted into images as they load. True means `Paste()`, which pastes real objects.
        masks: Whether targets have instance `masks`.
        max_size: Downscales real and synthetic images whose longer side exceeds it.
        first_label: The label of the first class: 1 for torchvision's detectors, 0 for most others.
        min_objects: Images with fewer objects get no synthetic images.
        max_objects: Images with more objects get no synthetic images.
        train_fraction: The fraction of the training images to train on.
        shots: Train on the fewest images that contain this many objects of each class.
        format: `coco`, `voc` or `yolo`, if the directory can be read in more than one way.
        annotations: The annotation files of `train`, `val` and `test`, for layouts that are not recognized.
        images: The image directories of those splits.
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
            The default is `ClassicAugmentation()`.
        eval_transform: The transform for validation, test and prediction.
        collate_fn: Replaces the default collation.
        batch_size: The batch size of each process.
        num_workers: The number of loader processes. They persist between epochs.
        multiprocessing_context: How workers start: `fork`, `spawn`, `forkserver` or a context. The default is `fork` on
            Linux, which accepts lambdas and scripts with no `__main__` guard, and `spawn` elsewhere.

    Raises:
        SettingError: If an argument is invalid. The data is not read until it is used.

    Example:
        ```python
        data = SyntheticCocoDataModule("data/coco", expansion=3, num_workers=4)
        Trainer(max_epochs=10).fit(DetectionTask(data.num_classes), data)
        ```
    """

    _PREPARATION_SETTINGS = (
        *SyntheticDataModule._PREPARATION_SETTINGS,
        *("format", "annotations", "images", "first_label", "train_fraction", "shots"),
        *("expansion", "paste", "masks", "max_size", "min_objects", "max_objects"),
    )

    def __init__(
        self,
        root: str | Dataset | Path = "data/coco",
        generator: Generator | None = None,
        *,
        expansion: float = 2.0,
        paste: Paste | bool | None = None,
        masks: bool = False,
        max_size: int | None = None,
        first_label: int = 1,
        min_objects: int = 1,
        max_objects: int | None = None,
        train_fraction: float = 1.0,
        shots: int | None = None,
        format: str | None = None,
        annotations: dict[str, str | Path | list[str | Path]] | None = None,
        images: dict[str, str | Path] | None = None,
        synthetic_ratio: float | None = None,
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
        self.format, self.annotations, self.images = format, annotations, images
        self.expansion, self.min_objects, self.max_objects = expansion, min_objects, max_objects
        self.paste, self.masks, self.max_size, self.first_label = paste, masks, max_size, first_label
        self.train_fraction, self.shots = train_fraction, shots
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
    def num_labels(self) -> int:
        return self.num_classes + self.first_label

    def _get_default_factories(self) -> dict[str, Callable[[], Any]]:
        return {"generator": ReCon, "train_transform": ClassicAugmentation, "collate_fn": lambda: collate_lists}

    def _validate_settings(self) -> None:
        super()._validate_settings()
        require_range("expansion", self.expansion, 1)
        require(
            self.expansion > 1 or not self.synthetic_ratio,
            f"`synthetic_ratio` is {self.synthetic_ratio}, which needs an `expansion` above 1. Got expansion=1.",
        )
        if isinstance(self.paste, Paste):
            self.paste.validate()
        require_range("train_fraction", self.train_fraction, 0, 1)
        for name in ("max_size", "min_objects", "shots"):
            require_count(name, getattr(self, name), 1)
        require_count("max_objects", self.max_objects, self.min_objects)
        require_count("first_label", self.first_label, 0, 1)
        require(
            isinstance(self.paste, Paste | bool | None), f"`paste` is {self.paste!r}. Give True, or a `Paste(...)`."
        )

    def _read_catalog(self) -> Catalog:
        if not isinstance(self.root, Path):
            datasets = self._get_dataset_objects()
            return read_dataset_objects(datasets, "detection", self._class_names, first_label=self.first_label)
        catalog = read_dataset(self.root, format=self.format, annotations=self.annotations, images=self.images)
        if catalog.task != "detection":
            raise DataError(f"{self.root} has class directories and no boxes. Use BOBFewShotDataModule for those.")
        return catalog

    def _split_catalog(self, catalog: Catalog, hashes: Hashes, settings: SplitSettings) -> Splits:
        splits = split_dataset(catalog, hashes, replace(settings, shots=self.shots, train_fraction=self.train_fraction))
        if self.masks:
            _require_masks([record for records in splits.records.values() for record in records])
        return splits

    def _create_slots(self, prepared: PreparedData) -> Slots:
        if self.expansion == 1:
            return Slots([], [])
        train = prepared.get_records("train")
        eligible = [record for record in train if self._is_eligible(record.crowd.tolist().count(False))]
        require(
            eligible,
            f"None of the {len(train):,} training images has an object count between min_objects={self.min_objects} "
            f"and max_objects={self.max_objects}. Widen the range.",
        )
        count_per_image, remainder = divmod(round((self.expansion - 1) * len(eligible)), len(eligible))
        keyed = sorted(
            zip(prepared.hashes.hash_annotated_images(eligible), eligible, strict=True), key=lambda pair: pair[0]
        )
        records_by_key, counts = defaultdict(list), defaultdict[str, int](int)  # Identical images share a source.
        for index, (key, record) in enumerate(keyed):
            if count := count_per_image + (index < remainder):
                records_by_key[key].append(record)
                counts[key] += count
        return Slots([Source(key, records) for key, records in records_by_key.items()], list(counts.values()))

    def _is_eligible(self, object_count: int) -> bool:
        return self.min_objects <= object_count <= (self.max_objects or object_count)

    def _get_task_recipe(self, slots: Slots) -> dict[str, Any]:
        return {"masks": True} if self.masks else {}

    def _create_example_builder(self, training: bool) -> DetectionExampleBuilder:
        transform = self.train_transform if training else self.eval_transform
        has_paste = training and bool(self.paste)
        return DetectionExampleBuilder(transform, training, self.max_size, self.first_label, self.masks, has_paste)

    def _create_bank(self, prepared: PreparedData, directory: PoolDirectory) -> ObjectBank | None:
        if not self.paste:
            return None
        paste = self.paste if isinstance(self.paste, Paste) else Paste()
        new_objects = _create_new_objects(paste, self.generator, self.masks) if paste.new_objects else None
        require(
            not (self.masks and new_objects and new_objects.segmenter is None),
            "With masks=True, new objects need a `segmenter`. Give Paste one.",
        )
        bank = ObjectBank(paste, new_objects, prepared.get_records("train"), directory, self.mode, self.max_size)
        if names := ", ".join(bank.never_pasted):
            self._report_once(
                self._warn,
                "These classes are never pasted, because each of their objects is cut off, tiny or overlaps another: "
                f"{names}. Ask for `new_objects`, or where they overlap give Paste a `segmenter`.",
            )
        return bank

    def _has_stale_sets(self, prepared: PreparedData) -> bool:
        # The generator of new objects copies the image generator's settings, so later changes do not reach it.
        if prepared.bank and prepared.bank.new_objects and isinstance(self.paste, Paste):
            expected = _create_new_objects(self.paste, self.generator, self.masks)
            if repr(expected) != repr(prepared.bank.new_objects.generator):
                return True
        return super()._has_stale_sets(prepared)


def _require_masks(records: Sequence[Record]) -> None:
    objects = [(record, row) for record in records for row, crowd in enumerate(record.crowd.tolist()) if not crowd]
    if unmasked := [record for record, row in objects if not has_mask(record, row)]:
        raise DataError(
            f"An object in {unmasked[0].file} has no mask ({len(unmasked):,} of the {len(objects):,} objects have "
            "none). Add the masks, or train on boxes with masks=False."
        )


def _create_new_objects(paste: Paste, generator: Any, masks: bool) -> NewObjects:
    """Create the generator of new objects. It inherits what `paste` does not set from the image `generator`."""
    overrides = {name: model for name in ("detector", "segmenter") if (model := getattr(paste, name)) is not None}
    if isinstance(paste.generator, NewObjects):
        return replace(paste.generator, **overrides)
    unwrapped = generator.generator if isinstance(generator, Checked) else generator
    settings = vars(unwrapped) if isinstance(unwrapped, DiffusionGenerator) else {}
    inherited = {name: settings[name] for name in _INHERITED_SETTINGS if name in settings}
    if isinstance(backbone := settings.get("backbone"), ControlNet):
        inherited["model"] = backbone.model
    if unwrapped is not generator:
        settings = vars(generator)
        inherited["class_prompts"] = generator.class_prompts or getattr(unwrapped, "class_prompts", None)
    checks = {name: settings[name] for name in ("detector", "segmenter", "score_threshold") if name in settings}
    if masks and checks.get("segmenter") is None:
        checks.pop("segmenter", None)  # Use the default segmenter, because a box cannot serve as a mask.
    return NewObjects(paste.generator or BOB(**inherited), **checks | overrides)
