"""The part of a DataModule that does not depend on Lightning: preparing the data, Datasets, and commands."""

import logging
import math
import multiprocessing
import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from copy import copy
from dataclasses import replace
from multiprocessing.context import BaseContext
from pathlib import Path
from typing import Any, ClassVar

from PIL import Image

from lightning_synth import rejections
from lightning_synth.data import Catalog, Record, write_dataset
from lightning_synth.data.export import validate_export
from lightning_synth.data.record import pause_garbage_collection
from lightning_synth.data.visualization import Pair, Tile, render_columns
from lightning_synth.errors import require, require_choice, require_count, require_range, resolve_path
from lightning_synth.generation import DistributedContext, Filter, Generator, compute_digest
from lightning_synth.generation.distributed import stop_on_sigterm
from lightning_synth.generation.forking import patch_default_worker_context
from lightning_synth.mixing.dataset import MixedDataset, RealDataset, generate_missing_samples
from lightning_synth.mixing.estimates import Pilot
from lightning_synth.mixing.online import OnlineSet
from lightning_synth.mixing.paste import ObjectBank
from lightning_synth.mixing.pilot import DEFAULT_IMAGE_COUNT, generate_variants_with_pilot, run_pilot
from lightning_synth.mixing.preparation import PreparedData, describe_setting
from lightning_synth.mixing.records import build_export_catalog, build_preview_columns
from lightning_synth.mixing.slots import Slots
from lightning_synth.mixing.synthetic import Mode, SyntheticSet
from lightning_synth.mixing.transforms import ExampleBuilder, adapt_transform
from lightning_synth.pool import Hashes, Keep, PoolDirectory
from lightning_synth.splits import Groups, Splits, SplitSettings

_PATH_SETTINGS = ("root", "pool_dir")


class MixedData(ABC):
    """Trains on real and synthetic images together. Validation and test are real only.

    This is the base of both DataModules, which describe the arguments. Each is also an attribute that you can assign
    between runs. A run or a command (`train_dataset`, `generate`, `pilot`, `preview`, `pairs`, `export`) reads the
    files again when it starts. So does `train_dataloader` outside a run, if `root` is a directory. Properties,
    `eval_dataset` and the other loaders use the latest reading.

    Example:
        ```python
        data = SyntheticCocoDataModule("data/coco", expansion=3)
        data.preview().save("preview.png")
        data.generate()
        data.export("exported", "yolo")
        ```
    """

    _PREPARATION_SETTINGS: ClassVar[tuple[str, ...]] = (
        *("root", "_class_names", "val_dataset", "test_dataset", "val_fraction", "groups", "seed"),
        *("generator", "mode", "pool_dir", "keep"),
    )
    """The attributes that `PreparedData` depends on."""

    _warn: Callable[[str], object] = staticmethod(warnings.warn)
    _log_info: Callable[[str], object] = staticmethod(logging.getLogger(__name__).info)

    def __init__(
        self,
        root: Any,
        generator: Any,
        *,
        synthetic_ratio: float | None,
        mode: Mode,
        pool_dir: str | Path,
        keep: Keep | None,
        class_names: list[str] | None,
        val_dataset: Any,
        test_dataset: Any,
        val_fraction: float,
        groups: Groups | None,
        seed: int,
        train_transform: Callable | None,
        eval_transform: Callable | None,
        collate_fn: Callable | None,
        batch_size: int,
        num_workers: int,
        multiprocessing_context: str | BaseContext | None,
    ) -> None:
        super().__init__()
        self.root, self._class_names, self.val_dataset, self.test_dataset = root, class_names, val_dataset, test_dataset
        self.generator: Generator = generator
        self.synthetic_ratio, self.mode, self.keep = synthetic_ratio, mode, keep
        self.pool_dir = resolve_path("pool_dir", pool_dir)
        self.val_fraction, self.groups, self.seed = val_fraction, groups, seed
        self.train_transform, self.eval_transform, self.collate_fn = train_transform, eval_transform, collate_fn
        self.batch_size, self.num_workers = batch_size, num_workers
        self.multiprocessing_context = multiprocessing_context
        self._catalog: Catalog | None = None
        self._prepared: PreparedData | None = None
        self._settings: list[object] = []
        self._reported_messages: frozenset[str] = frozenset()

    def __setattr__(self, name: str, value: Any) -> None:
        is_path = name in _PATH_SETTINGS and isinstance(value, str | os.PathLike)
        super().__setattr__(name, resolve_path(name, value) if is_path else value)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_catalog": None, "_prepared": None}  # A copy or a spawned process prepares its own.

    @property
    def catalog(self) -> Catalog:
        """The dataset as it is on disk."""
        if not self._is_running:
            self._check_settings()
        self._catalog = self._catalog or self._read_catalog()
        if problems := self._catalog.problems:
            self._report_once(self._warn, f"While reading the data: {'; '.join(problems)}")
        return self._catalog

    @property
    def class_names(self) -> list[str]:
        return self.catalog.class_names

    @property
    def num_classes(self) -> int:
        """The number of classes, without the background."""
        return len(self.class_names)

    @property
    def num_labels(self) -> int:
        """The number of outputs of a head that takes these labels."""
        return self.num_classes

    @property
    def category_ids(self) -> list[int | str]:
        """Each class's ID in the annotation files."""
        return self.catalog.category_ids

    @property
    def splits(self) -> dict[str, list[Record]]:
        """The real images of `train`, `val` and `test` that the settings select."""
        return self._prepare(with_synthetic_sets=False).splits.records

    @property
    def synthetic_set(self) -> SyntheticSet | None:
        """The synthetic images, or None if the settings request none."""
        return self._prepare().synthetic_set

    def train_dataset(self) -> MixedDataset:
        """Generate the samples that are missing from the pool. With several processes, call it on all of them.

        Returns:
            The mix as a map-style Dataset, for any trainer.

        Raises:
            SynthError: If the data, a setting, a model or the pool cannot be used.
        """
        patch_default_worker_context(RealDataset)
        self._start_command()
        dataset = self.create_unfilled_dataset()
        with stop_on_sigterm(DistributedContext.current()) as context:
            self._open_sets(context)
            if dataset.ratio != 0:
                generate_missing_samples(dataset.synthetic_set, dataset.bank)
        return dataset

    def create_unfilled_dataset(self, lazy_batches: bool = False) -> MixedDataset:
        # For the loader, and for callbacks and commands that inspect the mix. Its samples may not exist yet.
        prepared = self._prepare()
        records = prepared.get_records("train")
        return MixedDataset(
            records,
            adapt_transform(self._create_example_builder(training=True), records[0], "train_transform"),
            prepared.splits.hash_images(records),
            prepared.catalog.class_names,
            prepared.synthetic_set,
            prepared.bank,
            self.synthetic_ratio,
            pack_records=self.num_workers > 0,
            lazy_batches=lazy_batches,
        )

    def eval_dataset(self, split: str = "val") -> RealDataset:
        """Get the real images of `val` or `test`.

        Returns:
            A map-style Dataset, for any trainer.

        Raises:
            DataError: If the split has no images.
        """
        require(split in ("val", "test"), f"`split` is {split!r}. Give one of: val, test.")
        patch_default_worker_context(RealDataset)
        return self._create_eval_dataset(split, lazy_batches=False)

    def generate(self, variants: int | None = None, world: DistributedContext | None = None) -> None:
        """Fill the pool without training.

        Args:
            variants: The minimum number of variants per source, which covers later refreshes.
            world: The processes that divide the work. By default, this process does all of it.

        Raises:
            SettingError: If `mode="online"` leaves nothing to store.
        """
        require_count("variants", variants, 1)
        stored_sets = [synthetic_set for synthetic_set in self._start_command().sets if synthetic_set.mode != "online"]
        require(stored_sets or self.mode != "online", "mode='online' stores nothing. Use mode='cache' to fill a pool.")
        self._open_sets(world or DistributedContext())
        for synthetic_set in stored_sets:
            generate_variants_with_pilot(synthetic_set, variants or 0)

    def pilot(
        self,
        images: int = DEFAULT_IMAGE_COUNT,
        picture: str | Path | None = "pilot.png",
        epochs: int = 1,
        callbacks: Iterable[Any] = (),
    ) -> Pilot:
        """Generate a few images, which stay in the pool, to measure the cost and the quality of the whole run.

        Args:
            images: The approximate number of synthetic images to generate, and also of new objects.
            picture: Where to save them next to their sources.
            epochs: The length of the run, for the cost of refreshes and of `mode="online"`.
            callbacks: The callbacks of the run, for the same costs.

        Returns:
            The measurements and the estimates.

        Raises:
            SettingError: If the settings generate nothing.
        """
        require_count("images", images, 2)
        require_count("epochs", epochs, 1)
        sets = self._start_command().sets
        require(sets, "This config generates nothing. Ask for synthetic images or new objects first.")
        refreshers = [callback for callback in callbacks if hasattr(callback, "count_refresh_images")]

        def count_later_images(synthetic_set: SyntheticSet) -> int:
            if synthetic_set.mode == "online":
                ratio, slot_count = self.synthetic_ratio, len(synthetic_set.slots)
                count_per_epoch = slot_count if ratio is None else round(ratio * len(self.create_unfilled_dataset()))
                return epochs * count_per_epoch - slot_count
            counts = (callback.count_refresh_images(synthetic_set, epochs) for callback in refreshers)
            return sum(counts) if synthetic_set.is_refreshable else 0

        self._open_sets(DistributedContext())
        return run_pilot({synthetic_set: count_later_images(synthetic_set) for synthetic_set in sets}, images, picture)

    def reject(self, files: str | Path | Iterable[str | Path], undo: bool = False) -> None:
        """Exclude samples from all later training, logs and exports. Their pixels stay in the pool.

        Args:
            files: Their paths, or the names that the report shows.
            undo: Whether to include them again instead.

        Raises:
            SynthError: If a file is not a sample of this DataModule's pools.
        """
        files = [files] if isinstance(files, str | Path) else files
        rejections.reject(files, [synthetic_set.pool.directory for synthetic_set in self._prepare().sets], undo)

    def download(self) -> None:
        """Download the generators' models to the Hugging Face cache, at the revisions that the pool has locked.

        Raises:
            ModelError: If a model cannot be downloaded.
        """
        for synthetic_set in self._prepare().sets:
            synthetic_set.download()

    def export(
        self,
        out: str | Path,
        format: str | None = None,
        synthetic_only: bool = False,
        boxes_only: bool = False,
        pasted_copies: int = 1,
    ) -> None:
        """Write the real and synthetic images as a dataset for any trainer. Missing samples are generated first.

        Args:
            out: A new or empty directory.
            format: `coco`, `yolo`, `voc` or `folders`. By default, the format of the data.
            synthetic_only: Whether to omit the real images of every split.
            boxes_only: Whether to omit masks, keypoints and other labels that are not boxes.
            pasted_copies: With `paste`, how many times each training image is also written with objects pasted in.

        Raises:
            SynthError: If `out` is not empty, if `format` cannot store the labels, or with `mode="online"`.
        """
        require(self.mode != "online", "mode='online' stores nothing to export. Use mode='cache'.")
        require_count("pasted_copies", pasted_copies, 0)
        if any(synthetic_set.workspace.world.size > 1 for synthetic_set in self._built_synthetic_sets):
            # One rank alone must not change the state of sets that all ranks share.
            copy(self).export(out, format, synthetic_only, boxes_only, pasted_copies)
            return
        prepared = self._start_command()
        catalog, splits = prepared.catalog, prepared.splits.records
        format, real_splits = format or catalog.format, {} if synthetic_only else splits
        excluded = [] if synthetic_only else prepared.splits.excluded
        validate_export(replace(catalog, splits=real_splits), out, format, boxes_only=boxes_only, excluded=excluded)
        self._open_sets(DistributedContext())
        catalog, origins = build_export_catalog(prepared, real_splits, pasted_copies)
        write_dataset(catalog, out, format, origins, boxes_only=boxes_only, excluded=excluded)

    def pairs(self, sources: int = 8, variants: int = 2) -> list[Pair]:
        """Get a few real images with their current synthetic images. Only those are generated.

        With several processes, call it on all of them.

        Returns:
            Up to `sources` pairs, each with up to `variants` synthetic images.

        Raises:
            SettingError: If training is real only.
        """
        columns = self._build_preview_columns(sources, variants, always_paste=False)
        return [Pair(real.record, [tile.record.load() for tile in tiles]) for real, *tiles in columns]

    def preview(self, sources: int = 8, variants: int = 2) -> Image.Image:
        """Render `pairs` with their labels. With `paste`, images with pasted objects are shown too.

        Returns:
            An image with a column per source.

        Raises:
            SettingError: If training is real only.
        """
        return render_columns(self._build_preview_columns(sources, variants, always_paste=True), self.class_names)

    def fingerprint(self, split: str) -> str:
        """Hash the images and the labels of a split.

        Returns:
            A hexadecimal digest.
        """
        prepared = self._prepare(with_synthetic_sets=False)
        records = prepared.splits.records[split]
        return compute_digest(prepared.hashes.hash_annotated_images(records), [record.label for record in records])

    def image_hashes(self, split: str) -> str:
        """Hash each image of a split.

        Returns:
            The concatenated hashes, as checkpoints and adapters record them.
        """
        prepared = self._prepare(with_synthetic_sets=False)
        return prepared.splits.hash_images(prepared.splits.records[split])

    # What each task defines

    @abstractmethod
    def _read_catalog(self) -> Catalog: ...

    @abstractmethod
    def _split_catalog(self, catalog: Catalog, hashes: Hashes, settings: SplitSettings) -> Splits: ...

    @abstractmethod
    def _create_slots(self, prepared: PreparedData) -> Slots: ...

    @abstractmethod
    def _get_task_recipe(self, slots: Slots) -> dict[str, Any]:
        """Return the settings of the task that every sample depends on, apart from the class names."""

    @abstractmethod
    def _create_example_builder(self, training: bool) -> ExampleBuilder: ...

    def _create_bank(self, prepared: PreparedData, directory: PoolDirectory) -> ObjectBank | None:
        return None

    def _has_stale_sets(self, prepared: PreparedData) -> bool:
        """Return whether a generator was modified in place, so that its samples now belong in another pool."""
        return any(synthetic_set.is_stale() for synthetic_set in prepared.sets)

    def _validate_settings(self) -> None:
        require(
            isinstance(self.generator, Generator),
            f"`generator` must be a lightning_synth.Generator, not {self.generator!r}.",
        )
        require(
            self.keep is None or callable(self.keep) or isinstance(self.keep, Filter),
            f"`keep` is {self.keep!r}. Give a function of a Sample that returns whether it may train.",
        )
        require_choice("mode", self.mode, Mode)
        for name in ("synthetic_ratio", "val_fraction"):
            require_range(name, getattr(self, name), 0, 1)
        for name, minimum in {"batch_size": 1, "num_workers": 0, "seed": -math.inf}.items():
            require_count(name, getattr(self, name), minimum)
        for name in ("_class_names", "val_dataset", "test_dataset"):
            require(
                getattr(self, name) is None or not isinstance(self.root, Path),
                f"`{name.lstrip('_')}` requires a Dataset as `root`, but `root` is a directory.",
            )
        context, start_methods = self.multiprocessing_context, multiprocessing.get_all_start_methods()
        require(
            context in (None, *start_methods) or isinstance(context, BaseContext),
            f"`multiprocessing_context` is {context!r}. Give one of: {', '.join(start_methods)}.",
        )

    # Preparation

    @property
    def _is_running(self) -> bool:
        """Whether a trainer is using the prepared data, which must then stay as it is."""
        return False

    @property
    def _built_synthetic_sets(self) -> list[SyntheticSet]:
        return self._prepared.sets if self._prepared else []

    def _start_command(self) -> PreparedData:
        return self._prepare(reread=not self._is_running)

    def _prepare(self, *, reread: bool = False, with_synthetic_sets: bool = True) -> PreparedData:
        """Return the prepared data, and build it first if there is none for the current settings.

        Args:
            reread: Whether to read the files again. A run or a command does so when it starts.
            with_sets: Whether the caller needs the synthetic sets.
        """
        may_change = reread or not self._is_running
        if may_change:
            self._check_settings()
        if reread:
            self._catalog = self._read_catalog()
        prepared, catalog = self._prepared, self.catalog
        if prepared is None or prepared.catalog is not catalog:
            previous, prepared = prepared, self._prepare_splits(catalog)
            if previous and previous.sets and previous.describe_records() == prepared.describe_records():
                prepared = replace(previous, catalog=catalog)  # Refreshed slots and Datasets in use stay valid.
        if with_synthetic_sets and (not prepared.has_synthetic_sets or (may_change and self._has_stale_sets(prepared))):
            prepared = self._prepare_sets(prepared)
        if prepared.sets != self._built_synthetic_sets:
            self._close_sets()
        self._prepared = prepared
        return prepared

    def _check_settings(self) -> None:
        """Validate the settings, and discard what was prepared with other values."""
        self._validate_settings()
        values = [getattr(self, name) for name in self._PREPARATION_SETTINGS]
        if (settings := list(map(describe_setting, values))) != self._settings:
            self._close_sets()
            self._settings, self._catalog, self._prepared = settings, None, None

    @pause_garbage_collection()
    def _prepare_splits(self, catalog: Catalog, trained_on: str = "") -> PreparedData:
        hashes = Hashes(self.pool_dir)
        settings = SplitSettings(
            pool_dir=self.pool_dir,
            read_only=self.mode == "read_only",
            seed=self.seed,
            val_fraction=self.val_fraction,
            groups=self.groups,
            root=self.root if isinstance(self.root, Path) else None,
            trained_on=trained_on,
        )
        splits = self._split_catalog(catalog, hashes, settings)
        for message in splits.warnings:
            self._report_once(self._warn, message)
        if not catalog.splits.get("val") and (count := len(splits.records["val"])):
            message = f"The data has no validation split: {count:,} images are held out, by `val_fraction`."
            self._report_once(self._log_info, message)
        return PreparedData(catalog, hashes, splits)

    @pause_garbage_collection()
    def _prepare_sets(self, prepared: PreparedData) -> PreparedData:
        class_names, hashes = prepared.catalog.class_names, prepared.hashes
        directory = PoolDirectory(self.pool_dir, hashes, class_names, writable=self.mode != "read_only")
        synthetic_set = None
        if len(slots := self._create_slots(prepared)):
            cls = OnlineSet if self.mode == "online" else SyntheticSet
            task = {"classes": class_names} | self._get_task_recipe(slots)
            synthetic_set = cls(self.generator, slots, task, directory, self.mode, self.keep)
        bank = self._create_bank(prepared, directory)
        prepared = replace(prepared, has_synthetic_sets=True, synthetic_set=synthetic_set, bank=bank)

        prepared.check_for_leaks()
        if any(synthetic_set.mode == "cache" for synthetic_set in prepared.sets):
            hashes.save()
        return prepared

    def _open_sets(self, context: DistributedContext | None = None) -> None:
        """Open the prepared sets. Without a `context`, an open set keeps its ranks, and any other has one rank."""
        for synthetic_set in self._built_synthetic_sets:
            if not synthetic_set.is_open:
                synthetic_set.open(context or DistributedContext())
            elif not self._is_running:  # A callback must not change the sets of its run.
                synthetic_set.open(context or synthetic_set.workspace.world)

    def _close_sets(self) -> None:
        for synthetic_set in self._built_synthetic_sets:
            synthetic_set.close()

    def _report_once(self, report: Callable[[str], object], message: str) -> None:
        if message not in self._reported_messages:
            self._reported_messages |= {message}
            report(message)

    def _create_eval_dataset(self, split: str, lazy_batches: bool) -> RealDataset:
        prepared = self._prepare(with_synthetic_sets=False)
        records = prepared.get_records(split)
        return RealDataset(
            records,
            adapt_transform(self._create_example_builder(training=False), records[0], "eval_transform"),
            prepared.splits.hash_images(records),
            prepared.catalog.class_names,
            pack_records=self.num_workers > 0,
            lazy_batches=lazy_batches,
        )

    def _build_preview_columns(self, sources: int, variants: int, always_paste: bool) -> list[list[Tile]]:
        require_count("sources", sources, 1)
        require_count("variants", variants, 0)
        prepared = self._start_command()
        self._open_sets()
        return build_preview_columns(prepared, sources, variants, always_paste)
