"""The torch Datasets of real and of mixed images, and the order of an epoch.

Sample indices cover the real images with objects, then the real images without any, then the synthetic slots.
"""

import math
import os
import warnings
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import pairwise
from multiprocessing.context import get_spawning_popen
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, get_worker_info
from torchvision.transforms.v2.functional import pil_to_tensor

from lightning_synth.data import Record
from lightning_synth.data.datasets.randomness import Seeder
from lightning_synth.data.images import Size
from lightning_synth.errors import PoolError, require, require_range
from lightning_synth.generation import DistributedContext, derive_seed
from lightning_synth.generation.forking import require_picklable
from lightning_synth.generation.protocol import apply_annotations
from lightning_synth.mixing.batches import LazyBatch, convert_to_float
from lightning_synth.mixing.images import ImageLoader
from lightning_synth.mixing.packing import PackedRecords
from lightning_synth.mixing.paste import ObjectBank
from lightning_synth.mixing.pilot import generate_missing_with_pilot
from lightning_synth.mixing.slots import NO_VARIANT, NOT_READY
from lightning_synth.mixing.synthetic import OptionalSample, SyntheticSet
from lightning_synth.mixing.transforms import ExampleBuilder
from lightning_synth.pool import GeneratedSample, StoredSample


class SampleKey(NamedTuple):
    """The sampler's complete description of one example."""

    record_index: int
    """The real image, or the source of the synthetic image."""
    synthetic: OptionalSample
    seed: int
    """Seeds pasting and the transform, so that neither the number of workers nor a resume changes the example."""
    should_paste: bool


def get_global_seed() -> int:
    """Return the seed of Lightning's `seed_everything`, or 0."""
    return int(os.environ.get("PL_GLOBAL_SEED", 0))


class RealDataset(Dataset):
    """Real images as model inputs.

    Args:
        records: The images.
        example_builder: Builds the example of each image.
        hashes: The hashes of the images, by which a model records what it has trained on.
        class_names: The name of each label, for a model to store in its checkpoints.
        pack_records: Whether to store the records in flat arrays, which forked workers do not copy.
        lazy_batches: Whether a DataLoader receives each batch of examples as a `LazyBatch`.
    """

    _transform_parameter = "eval_transform"

    def __init__(
        self,
        records: Sequence[Record],
        example_builder: ExampleBuilder,
        hashes: str,
        class_names: Sequence[str],
        *,
        pack_records: bool = False,
        lazy_batches: bool = False,
    ) -> None:
        pack_records = pack_records and not any(record.pixels for record in records)
        self.records: Any = PackedRecords(records, example_builder.reads_masks) if pack_records else records
        self.example_builder, self.hashes, self.class_names = example_builder, hashes, class_names
        self._lazy_batches = lazy_batches
        self._seeder, self._global_seed = Seeder(example_builder.transform), get_global_seed()

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, SampleKey):
            return self._load_batch([index])[0]
        if get_worker_info():
            self._seeder.seed_local_generators(_draw_seed())  # torch seeds only the global generators of each worker.
        return convert_to_float(self._load_example(index))

    @property
    def __getitems__(self) -> Callable[[Sequence[Any]], LazyBatch] | None:
        """torch's hook for loading a batch. It is opt-in, as it would bypass a wrapper that forwards attributes."""
        return self._load_batch if self._lazy_batches else None

    def __getstate__(self) -> dict[str, Any]:
        if get_spawning_popen():  # Another DataLoader is starting a worker without `fork`.
            require_picklable({self._transform_parameter: self.example_builder.transform})
        return vars(self).copy()

    @cached_property
    def _image_loader(self) -> ImageLoader:
        return ImageLoader(self.example_builder.max_size, len(self))

    def _load_batch(self, indices: Sequence[Any]) -> LazyBatch:
        seeds, examples = list(map(self._get_seed, indices)), []
        with self._seeder.preserve_state():
            for index, seed in zip(indices, seeds, strict=True):
                self._seeder.seed(seed)
                examples.append(self._load_example(index))
        return LazyBatch.wrap(examples, derive_seed("collate", seeds[0]))

    def _get_seed(self, index: Any) -> int:
        return derive_seed(self._global_seed, int(index))

    def _load_example(self, index: Any) -> Any:
        """Load an example without converting uint8 pixels to float32."""
        record = self.records[index]
        return self.example_builder(self._image_loader.load_real(record), record, False)


class MixedDataset(RealDataset):
    """Real and synthetic training images, for any DataLoader or trainer. One pass over it is one epoch's mix.

    As with any Dataset, its random transforms follow torch's global seed. Get it from `MixedData.train_dataset`.

    Example:
        ```python
        dataset = data.train_dataset()
        loader = torch.utils.data.DataLoader(dataset, batch_size=8, shuffle=True, collate_fn=data.collate_fn)
        dataset.refresh(0.25)  # between epochs
        ```
    """

    _transform_parameter = "train_transform"

    def __init__(
        self,
        records: Sequence[Record],
        example_builder: ExampleBuilder,
        hashes: str,
        class_names: Sequence[str],
        synthetic_set: SyntheticSet | None,
        bank: ObjectBank | None,
        ratio: float | None,
        *,
        pack_records: bool = False,
        lazy_batches: bool = False,
    ) -> None:
        is_empty = [bool(synthetic_set) and record.label is None and not len(record.boxes) for record in records]
        records = [records[index] for index in np.argsort(is_empty, kind="stable")]
        super().__init__(
            records, example_builder, hashes, class_names, pack_records=pack_records, lazy_batches=lazy_batches
        )
        self.synthetic_set, self.bank, self.ratio = synthetic_set, bank, ratio
        self.empty_count, self.slot_count = sum(is_empty), len(synthetic_set.slots) if synthetic_set else 0
        self._table = synthetic_set.table if synthetic_set else None
        self._is_read_only = bool(synthetic_set and synthetic_set.mode == "read_only")

        record_indices = {record: index for index, record in enumerate(records)}
        sources = synthetic_set.slots.sources if synthetic_set else ()
        self._source_records = np.array(
            [record_indices[record] for source in sources for record in source.records], int
        )
        self._source_offsets = np.cumsum([0, *(len(source.records) for source in sources)])

    def __len__(self) -> int:
        return _count_epoch_samples(len(self.records), self.slot_count, self.empty_count)

    def __getstate__(self) -> dict[str, Any]:
        # Workers need no generator, and it may not be picklable.
        return super().__getstate__() | {"synthetic_set": None}

    @property
    def sets(self) -> list[SyntheticSet]:
        """Everything that is generated for this Dataset: the images, and the objects and masks for pasting."""
        return [*filter(None, [self.synthetic_set]), *(self.bank.sets if self.bank else ())]

    def refresh(self, fraction: float = 0.25) -> None:
        """Replace the oldest `fraction` of the synthetic images and new objects. Call it between epochs.

        Persistent workers see the change. With several processes, call it on all of them: they divide the generation.

        Raises:
            SettingError: If `fraction` is outside [0, 1], or if this Dataset is a copy.
        """
        require_range("fraction", fraction, 0, 1)
        require(
            self.synthetic_set or not self.slot_count, "A copy of this Dataset cannot generate. Refresh the original."
        )
        for synthetic_set in self.sets:
            if synthetic_set.is_refreshable:
                synthetic_set.set_ranks(DistributedContext.current())
                synthetic_set.apply_refresh(synthetic_set.plan_refresh(fraction))
                generate_missing_with_pilot(synthetic_set)

    def get_source_record_indices(self, slots: Any, variant_indices: Any) -> Any:
        # The real image behind each variant. The variants of a source cycle through its records.
        assert self._table
        sources = self._table.source_indices[slots]
        starts, stops = self._source_offsets[sources], self._source_offsets[sources + 1]
        return self._source_records[starts + variant_indices % (stops - starts)]

    def get_sample_source_indices(self) -> np.ndarray:
        # The source index of each sample index. A real image that is not a source gets the number of sources.
        assert self._table
        sizes = np.diff(self._source_offsets)
        sources = np.full(len(self.records), len(sizes))
        sources[self._source_records] = np.repeat(np.arange(len(sizes)), sizes)
        return np.concatenate([sources, self._table.source_indices])

    @cached_property
    def _index_ranges(self) -> np.ndarray:
        return plan_index_ranges(len(self.records), self.slot_count, self.ratio, self.empty_count)

    def _get_seed(self, index: int | SampleKey) -> int:
        return index.seed if isinstance(index, SampleKey) else _draw_seed()

    def _load_example(self, index: int | SampleKey) -> Any:
        if isinstance(index, SampleKey):
            record_index, synthetic, _, should_paste = index
        else:
            (record_index, synthetic), should_paste = self._select_sample(index), self.ratio != 0
        record, bank = self.records[record_index], self.bank if should_paste else None
        if synthetic:
            annotated = apply_annotations(record, synthetic.annotations)
            if (pixels := self._load_synthetic_pixels(synthetic, annotated.size)) is not None:
                return self.example_builder(pixels, annotated, True, bank)
        return self.example_builder(self._image_loader.load_real(record), record, False, bank)

    def _select_sample(self, position: int) -> tuple[int, OptionalSample]:
        """Choose the record index and the synthetic sample for an integer index, which comes from another sampler."""
        start, stop = self._index_ranges[position].tolist()
        index = start if stop == start + 1 else int(torch.randint(start, stop, ()))
        if (slot := index - len(self.records)) < 0:
            return index, None
        assert self._table
        if (variant_index := self._table.variant_indices[slot]) != NOT_READY:
            if not (stored := self._table.find(slot)):
                self._report_corrupt_sample(f"{self._table.pool.get_sample_stem(self._table.get_variant(slot))}.*")
            # The slots of a source without a usable variant still cycle through its real images.
            record_index = self.get_source_record_indices(slot, slot if variant_index == NO_VARIANT else variant_index)
            return record_index, stored if stored and stored.image else None
        require(
            self.synthetic_set and not get_worker_info(),
            "A loader worker cannot generate images. Take the Dataset from `data.train_dataset()`, and with "
            "mode='online' use `num_workers=0` or `data.train_dataloader()`.",
        )
        assert self.synthetic_set
        if not self.synthetic_set.is_open:  # A later run or command of the DataModule has closed it.
            self.synthetic_set.open(DistributedContext())
        self.synthetic_set.generate_missing([slot])
        (sample,) = self.synthetic_set.get_samples([slot], [_draw_seed()])
        return self.get_source_record_indices(slot, self.synthetic_set.slots.ordinals[slot]), sample

    def _load_synthetic_pixels(self, synthetic: StoredSample | GeneratedSample, size: Size | None) -> Tensor | None:
        if isinstance(synthetic, GeneratedSample):
            return pil_to_tensor(synthetic.sample.image.convert("RGB"))
        if data := synthetic.read():
            return self._image_loader.load_synthetic(data, size)
        self._report_corrupt_sample(str(synthetic.image))
        synthetic.mark_for_verification()
        return None

    def _report_corrupt_sample(self, path: str) -> None:
        if self._is_read_only:
            raise PoolError(f"{path} is corrupt. Copy it again, or delete it and use mode='cache'.")
        warnings.warn(
            f"{path} is corrupt. Its source image replaces it until the next run regenerates it.", stacklevel=1
        )


def generate_missing_samples(
    synthetic_set: SyntheticSet | None,
    bank: ObjectBank | None,
    slots: Sequence[int] | None = None,
    new_objects_per_class: int | None = None,
) -> None:
    """Generate what the pool lacks for `slots` and for pasting. None means all. All ranks call this together."""
    if synthetic_set and not (synthetic_set.mode == "cache" and synthetic_set.select_stored(slots)):
        generate_missing_with_pilot(synthetic_set, slots)
    if bank:
        bank.fill(new_objects_per_class)


def _draw_seed() -> int:
    return int(torch.randint(2**31, ()))


def _count_epoch_samples(real_count: int, slot_count: int, empty_count: int) -> int:
    """Count every sample once, plus the repeats that keep the fraction of empty images unchanged."""
    repeat_count = round(slot_count * empty_count / (real_count - empty_count)) if empty_count < real_count else 0
    return real_count + slot_count + repeat_count


def plan_epoch(
    real_count: int, slot_count: int, ratio: float | None, seed: int, epoch: int, rank_count: int, empty_count: int = 0
) -> np.ndarray:
    """Return the sample indices of an epoch, with a row per rank. It is a pure function of its arguments.

    Without a `ratio`, every sample appears once. With one, the length is the same, and every run of consecutive
    samples on a rank has that fraction of synthetic samples, to within one sample.
    """
    sample_count, first_empty = _count_epoch_samples(real_count, slot_count, empty_count), real_count - empty_count
    length = math.ceil(sample_count / rank_count)
    if ratio is None or not slot_count:
        order = _cycle_indices(sample_count, length * rank_count, [seed, 0], epoch)
        is_repeat = order >= real_count + slot_count
        order[is_repeat] = first_empty + _cycle_indices(empty_count, int(is_repeat.sum()), [seed, 3], epoch)
        return order.reshape(length, rank_count).T

    is_synthetic = np.diff(np.floor(np.arange(length + 1) * ratio + 0.5)).astype(bool)
    synthetic_total = int(is_synthetic.sum()) * rank_count
    real_total = length * rank_count - synthetic_total
    # If `ratio` leaves few positions for real images, the empty images take at most half of them.
    max_empty_total = round(real_total * max(empty_count / real_count, 0.5))
    empty_total = min(round(length * rank_count * empty_count / real_count), max_empty_total)
    is_empty = np.random.default_rng([seed, 4, epoch]).permutation(real_total) < empty_total
    real_order = np.empty(real_total, int)
    real_order[is_empty] = first_empty + _cycle_indices(empty_count, empty_total, [seed, 3], epoch)
    real_order[~is_empty] = _cycle_indices(first_empty, real_total - empty_total, [seed, 2], epoch)

    order = np.empty((length, rank_count), int)
    order[is_synthetic] = real_count + _cycle_indices(slot_count, synthetic_total, [seed, 1], epoch).reshape(
        -1, rank_count
    )
    order[~is_synthetic] = real_order.reshape(-1, rank_count)
    return order.T


def plan_index_ranges(real_count: int, slot_count: int, ratio: float | None, empty_count: int = 0) -> np.ndarray:
    """Return, for each position in an epoch, the `[start, stop)` range to draw its sample index from.

    This serves loaders that do not count epochs. A range has one index, unless an epoch uses a group of samples (with
    objects, empty or synthetic) a fractional number of times. The remaining positions then partition that group, so
    that every sample can be drawn and none is drawn twice.
    """
    (order,) = plan_epoch(real_count, slot_count, ratio, 0, 0, 1, empty_count)
    ranges = np.column_stack([order, order + 1])
    for start, stop in pairwise([0, real_count - empty_count, real_count, real_count + slot_count]):
        positions = np.flatnonzero((order >= start) & (order < stop))
        if len(positions):
            pass_count, remainder = divmod(len(positions), stop - start)
            edges = np.linspace(start, stop, remainder + 1).astype(int)
            starts = np.concatenate([np.tile(np.arange(start, stop), pass_count), edges[:-1]])
            stops = np.concatenate([starts[: len(starts) - remainder] + 1, edges[1:]])
            ranges[np.random.default_rng(0).permutation(positions)] = np.column_stack([starts, stops])
    return ranges


def _cycle_indices(size: int, count: int, seed: list[int], epoch: int) -> np.ndarray:
    """Return `count` indices below `size`. None repeats before all have appeared, within an epoch or across epochs."""
    if not count:
        return np.zeros(0, int)
    permutation = np.random.default_rng(seed).permutation(size)
    indices = permutation[np.arange(epoch * count, (epoch + 1) * count) % size]
    rng = np.random.default_rng([*seed, epoch + 1])
    return np.concatenate([rng.permutation(cycle) for cycle in np.split(indices, range(size, count, size))])
