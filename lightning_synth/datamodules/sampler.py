"""The training sampler and its DataLoader, and what they read from a Trainer.

The sampler makes every decision about an epoch in the main process, so loader workers have no state.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from lightning.pytorch import Callback, Trainer
from torch.utils.data import DataLoader, DistributedSampler, SequentialSampler

from lightning_synth.generation import DistributedContext
from lightning_synth.mixing import MixedDataset
from lightning_synth.mixing.dataset import SampleKey, generate_missing_samples, get_global_seed, plan_epoch

_MAX_REPLICATED_IMAGE_COUNT = 2000


class EpochCallback(Callback):
    """A callback that changes the training mix. The sampler calls it when it plans an epoch.

    The first epoch is planned in `train_dataloader`, before any of Lightning's epoch hooks. An epoch can be planned
    more than once.
    """

    def on_plan_epoch(self, epoch: int) -> None:
        """Update the slots before the samples of `epoch` are chosen."""

    def get_synthetic_ratio(self, trainer: Trainer, epoch: int, default: float | None) -> float | None:
        """Return the `synthetic_ratio` of `epoch`."""
        return default


@dataclass
class Progress:
    """A position in training. A DataModule shares one among the loaders that it creates outside a Trainer."""

    epoch: int = 0
    """The epoch of the next pass over the sampler."""
    resumed_at: tuple[int, int] = (0, 0)
    """The epoch and the batch index at which the run began."""
    next_batch: tuple[int, int] = (0, 0)
    """The epoch and the batch index that follow the last batch delivered."""


class MixingSampler(DistributedSampler, SequentialSampler):
    """Yields this rank's `SampleKey` for each sample of an epoch, and first generates the samples that are missing.

    The base classes keep Lightning and Fabric from replacing it: they reshuffle anything but a `DistributedSampler`,
    and with `overfit_batches` Lightning discards anything but a `SequentialSampler`.

    Args:
        dataset: The training Dataset.
        batch_size: Per process.
        progress: Where to start.
        trainer: Its callbacks and limits apply, so that only samples that will train are generated. Without a Trainer,
            each pass is the next epoch, unless `set_epoch` selects another.
    """

    dataset: MixedDataset

    def __init__(self, dataset: MixedDataset, batch_size: int, progress: Progress, trainer: Trainer | None) -> None:
        super().__init__(dataset, 1, 0, seed=get_global_seed())
        self.batch_size, self.progress, self.trainer = batch_size, progress, trainer
        # A pickled Dataset omits these, but a sampler that is sent to a spawned rank must still generate.
        self._synthetic_set, self._sets = dataset.synthetic_set, dataset.sets
        self._ratio, self._order = dataset.ratio, np.zeros((1, 0), int)

    def __len__(self) -> int:
        # The world size is not cached, because a loader can be created before the other processes start.
        return math.ceil(len(self.dataset) / get_distributed_context(self.trainer).size)

    def set_epoch(self, epoch: int) -> None:
        self.progress.epoch = epoch

    @property
    def first_batch_index(self) -> int:
        """The number of batches of the next pass that trained before the run was resumed."""
        epoch, batch_index = self.progress.resumed_at
        return batch_index if epoch == self.progress.epoch else 0

    def get_batch_indices(self, batch_index: int) -> np.ndarray:
        """Return the `plan_epoch` indices of a batch of the current epoch, with a row per rank."""
        return self._order[:, batch_index * self.batch_size : (batch_index + 1) * self.batch_size]

    def prepare_epoch(self) -> slice:
        """Plan the next pass and generate its missing samples. Return the positions in it that will train."""
        dataset, trainer, epoch = self.dataset, self.trainer, self.progress.epoch
        context, real_count = get_distributed_context(trainer), len(dataset.records)
        for synthetic_set in self._sets:
            synthetic_set.set_ranks(context)
        self._ratio = dataset.ratio
        for callback in getattr(trainer, "callbacks", ()):
            if trainer and isinstance(callback, EpochCallback):
                callback.on_plan_epoch(epoch)
                self._ratio = callback.get_synthetic_ratio(trainer, epoch, self._ratio)

        order_epoch = 0 if trainer and trainer.overfit_batches else epoch  # type: ignore[attr-defined]
        self._order = plan_epoch(
            real_count, dataset.slot_count, self._ratio, self.seed, order_epoch, context.size, dataset.empty_count
        )
        span = self._get_span()
        if self._ratio != 0:
            slots = self._order[:, span] - real_count
            generate_missing_samples(
                self._synthetic_set,
                dataset.bank,
                slots=None if span.stop >= len(self) else np.unique(slots[slots >= 0]).tolist(),
                new_objects_per_class=1 if getattr(trainer, "fast_dev_run", False) else None,
            )
        return span

    def __iter__(self) -> Iterator[Any]:
        span, epoch, context = self.prepare_epoch(), self.progress.epoch, get_distributed_context(self.trainer)
        if not self.trainer:  # A Trainer calls `set_epoch`, and may start an epoch twice.
            self.progress.epoch += 1
        dataset, real_count = self.dataset, len(self.dataset.records)
        seeds = np.random.default_rng([self.seed, epoch, context.rank]).integers(2**63, size=len(self))[span]
        indices = self._order[context.rank, span].copy()
        is_slot = indices >= real_count
        samples: Iterator[Any] = iter(())
        if self._synthetic_set:
            slots, positions = indices[is_slot] - real_count, span.start + np.flatnonzero(is_slot)
            sample_ids = (epoch * len(self) + positions) * context.size + context.rank  # Unique across the run.
            indices[is_slot] = dataset.get_source_record_indices(slots, self._synthetic_set.slots.ordinals[slots])
            samples = self._synthetic_set.get_samples(slots.tolist(), sample_ids.tolist())

        synthetic_count = 0
        for position, (record_index, seed) in enumerate(zip(indices.tolist(), seeds.tolist(), strict=True)):
            sample = next(samples) if is_slot[position] else None
            synthetic_count += sample is not None
            if position == len(indices) - 1:  # Lightning does not exhaust the iterator, so code after the loop is lost.
                self._log_metrics(synthetic_count, len(indices))
            yield SampleKey(record_index, sample, seed, self._ratio != 0)

    def _get_span(self) -> slice:
        trainer, start = self.trainer, self.first_batch_index
        if not trainer:
            return slice(start * self.batch_size, len(self))
        stop = _count_batches_per_epoch(len(self.dataset), self.batch_size, trainer)
        if trainer.max_steps > 0 and trainer.lightning_module.automatic_optimization:
            stop = min(stop, start + (trainer.max_steps - trainer.global_step) * trainer.accumulate_grad_batches)
        return slice(start * self.batch_size, stop * self.batch_size)

    def _log_metrics(self, synthetic_count: int, sample_count: int) -> None:
        trainer, sets = self.trainer, self._sets
        if not (sets and trainer and trainer.training):
            return
        local = synthetic_count, sample_count, [synthetic_set.stats for synthetic_set in sets]
        synthetic_counts, sample_counts, stats_by_rank = zip(
            *get_distributed_context(trainer).gather(local), strict=True
        )
        metrics = {"synth/ratio": sum(synthetic_counts) / sum(sample_counts)} | _summarize_generation(stats_by_rank)
        for logger in trainer.loggers:
            logger.log_metrics(metrics, step=trainer.global_step)


def _summarize_generation(stats_by_rank: Sequence[Sequence[Any]]) -> dict[str, float]:
    all_stats = [stats for rank_stats in stats_by_rank for stats in rank_stats]
    metrics = {
        "synth/images_made": sum(stats.generated_count for stats in all_stats),
        "synth/images_failed": sum(stats.failed_count for stats in all_stats),
        "synth/seconds": sum(stats.seconds for stats in all_stats) / len(stats_by_rank),
    }
    for name in sorted({name for stats in all_stats for name in stats.fraction_sums}):
        reporting = [stats for stats in all_stats if name in stats.fraction_sums]
        total = sum(stats.fraction_sums[name] for stats in reporting)
        metrics[f"synth/{name}"] = total / sum(stats.generated_count for stats in reporting)
    return metrics


class MixedDataLoader(DataLoader):
    """Starts a pass when its first batch is requested, whatever the number of workers.

    A DataLoader with workers reads its sampler inside `iter()`. Lightning calls that before `set_epoch` and before
    the hooks that start the first epoch, so workers would change the samples.
    """

    sampler: MixingSampler

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        progress, batch_count = self.sampler.progress, len(self)
        epoch = progress.epoch
        for next_index, batch in enumerate(super().__iter__(), self.sampler.first_batch_index + 1):
            progress.next_batch = (epoch, next_index) if next_index < batch_count else (epoch + 1, 0)
            yield batch


class _ReplicatedSampler(DistributedSampler):
    """Gives every index to every rank."""

    dataset: Any

    def __iter__(self) -> Iterator[Any]:
        return iter(self.dataset)

    def __len__(self) -> int:
        return len(self.dataset)


def create_evaluation_sampler(image_count: int, context: DistributedContext) -> DistributedSampler | None:
    """Return a sampler that replicates a small set that the ranks cannot shard evenly, or None for any other set.

    Lightning pads shards with repeated images, which changes the score of a small set. Unequal shards do not help,
    because its mean over ranks rounds their sizes down.
    """
    if image_count % context.size == 0 or image_count >= _MAX_REPLICATED_IMAGE_COUNT:
        return None
    indices: Any = range(image_count)
    return _ReplicatedSampler(indices, context.size, context.rank, shuffle=False)


def get_distributed_context(trainer: Trainer | None) -> DistributedContext:
    """Return the ranks of `trainer`, or without one those of torch's process group."""
    if trainer is None:
        return DistributedContext.current()
    should_stop = partial(getattr, trainer, "received_sigterm")
    return DistributedContext(trainer.global_rank, trainer.world_size, trainer.strategy.root_device, should_stop)


def count_steps_per_epoch(sample_count: int, batch_size: int, trainer: Trainer) -> int:
    """Return the number of optimizer steps in an epoch that has `sample_count` samples over all ranks."""
    return math.ceil(_count_batches_per_epoch(sample_count, batch_size, trainer) / trainer.accumulate_grad_batches)


def _count_batches_per_epoch(sample_count: int, batch_size: int, trainer: Trainer) -> int:
    batch_count, limit = math.ceil(sample_count / trainer.world_size / batch_size), trainer.limit_train_batches
    return min(batch_count, limit if isinstance(limit, int) else int(batch_count * limit))


def get_next_batch(trainer: Trainer | None) -> tuple[int, int]:
    """Return the epoch and the batch index at which `trainer` would continue, from Lightning's loop counters."""
    if trainer is None:
        return 0, 0
    epochs: Any = trainer.fit_loop.epoch_progress.current
    batches: Any = trainer.fit_loop.epoch_loop.batch_progress.current
    if epochs.started == epochs.processed:
        return epochs.processed, 0
    if batches.processed >= trainer.num_training_batches:
        return epochs.processed + 1, 0
    return epochs.processed, batches.processed
