"""Generating and storing the samples that are missing from a pool, each on exactly one rank.

`fill_pool` is collective: all ranks call it together, with the same arguments.
"""

import logging
import statistics
from collections import abc, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import batched
from threading import Event

import torch
from tqdm.auto import tqdm

from lightning_synth.errors import PoolError
from lightning_synth.generation import DistributedContext, Request, derive_seed
from lightning_synth.generation.annotations import validate_annotations
from lightning_synth.generation.loaded_generator import LoadedGenerator
from lightning_synth.pool.store import GeneratedSample, Pool, PoolIndex, Variant

MAX_EXCESS_FAILURES = 8
"""Generation stops when the failed samples outnumber the usable ones by this many."""

_GENERATOR_THREAD_COUNT = 3  # One batch is in preprocessing, one on the device and one in postprocessing.
_WRITER_THREAD_COUNT = 4
_BATCHES_PER_SYNCHRONIZATION = 4
_MIN_IMAGES_FOR_COPY_WARNING = 16

log = logging.getLogger("lightning.pytorch.synth")  # As a child of Lightning's logger, it uses Lightning's handler.


class MostlyFailedError(PoolError):
    """Most of the generated samples have a `failure_reason`.

    Args:
        failures: Maps the name of each such sample that is not recorded in the pool to its reason.
    """

    def __init__(self, failures: Mapping[str, str]) -> None:
        super().__init__(failures)
        self.failures = failures

    def __str__(self) -> str:
        reason = statistics.mode(self.failures.values())
        return f"Most generated images cannot be used: {reason}. Check the generator's model and prompts."


class ProgressBar:
    """A tqdm bar that appears with its first images, and that several fills can extend."""

    def __init__(self, title: str, leave: bool = False) -> None:
        self._title, self._leave = title, leave
        self._bar: tqdm | None = None

    def add_images(self, image_count: int, context: DistributedContext) -> tqdm:
        if self._bar is None:
            title = f"{self._title} (rank 0 of {context.size})" if context.size > 1 else self._title
            options = {"unit": "image", "leave": self._leave, "smoothing": 0.05}
            self._bar = tqdm(desc=title, total=image_count, disable=context.rank > 0, **options)
        else:
            self._bar.total += image_count
        return self._bar

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def fill_pool(
    index: PoolIndex, generator: LoadedGenerator, variants: Sequence[Variant], progress: ProgressBar | None = None
) -> None:
    """Generate and store `variants`, which must be missing, and add them to every rank's `index`.

    Args:
        index: The index of the pool.
        generator: Generates the samples. Its workspace has the distributed context.
        variants: The samples to generate.
        progress: The bar of a larger operation. Without one, the fill shows its own and logs its size.

    Raises:
        PoolError: If the pool is read-only or not shared by all ranks, or if most samples fail.
    """
    context = generator.workspace.world
    if generator.workspace.read_only:
        raise PoolError(_describe_incomplete_pool(index.pool, variants))
    shard = variants[context.rank :: context.size]
    with generator.keep_loaded(), closing(ProgressBar("Generating", leave=True)) as default_progress:
        _load_and_lock_revisions(generator, index.pool)
        if not progress and context.rank == 0:
            log.info(f"Generating {len(variants):,} images into {index.pool.directory}")
        generator.review(len(variants))
        bar = (progress or default_progress).add_images(len(shard), context)
        failures = _FailureLog(index)
        with closing(_store_batches(failures, generator, shard, bar)) as batches:
            context.run_in_rounds(batches, _BATCHES_PER_SYNCHRONIZATION)
        counts_by_rank = context.gather(failures.get_counts())  # One rank's shard may be too small to decide by.
        context.run_on_all(lambda: failures.finish(counts_by_rank))
        # Another job on the same pool may have overwritten an image after this one wrote the record.
        context.run_on_all(
            lambda: _store_samples(index, generator, [shard[i] for i in index.find_missing_indices(shard)])
        )
        if not progress:
            generator.warn_if_mostly_copied()
    index.require_visible(variants, context)


def generate_in_memory(generator: LoadedGenerator, variants: Sequence[Variant]) -> dict[Variant, GeneratedSample]:
    """Generate `variants` in this process, and validate their labels."""
    seed = generator.generator.seed
    requests = [Request(source, derive_seed(seed, source.key, variant_index)) for source, variant_index in variants]
    samples = {}
    for variant, sample in zip(variants, generator.generate(requests), strict=True):
        arguments = generator.generator, sample, variant.source.record, generator.workspace
        samples[variant] = GeneratedSample(sample, None if sample.failure_reason else validate_annotations(*arguments))
    return samples


class BackgroundFill:
    """Generates and stores `variants` in a thread while training continues.

    The constructor and `wait` are collective operations. The thread itself calls none.
    """

    def __init__(self, index: PoolIndex, generator: LoadedGenerator, variants: Sequence[Variant]) -> None:
        self._context = context = generator.workspace.world
        _load_and_lock_revisions(generator, index.pool)
        self._executor, self._cancelled = ThreadPoolExecutor(1, "lightning-synth"), Event()
        shard = variants[context.rank :: context.size]
        self._future = self._executor.submit(_store_samples, index, generator, shard, self._cancelled)

    def wait(self) -> None:
        self._executor.shutdown()
        self._context.run_on_all(self._future.result)

    def cancel(self) -> None:
        self._cancelled.set()
        self._executor.shutdown()


class _FailureLog:
    """Records failed samples only while they are a minority of the pool, so a broken setup leaves no records."""

    def __init__(self, index: PoolIndex) -> None:
        self.pool, self._initial_usable_count = index.pool, index.image_count
        self._usable_count = self._recorded_count = 0
        self._unrecorded: dict[Variant, GeneratedSample] = {}

    def get_counts(self) -> tuple[int, int]:
        """Return the numbers of new usable samples and of unrecorded failures."""
        return self._usable_count, len(self._unrecorded)

    def add_batch(self, samples: Mapping[Variant, GeneratedSample]) -> None:
        failures = {variant: sample for variant, sample in samples.items() if sample.sample.failure_reason}
        self._unrecorded |= failures
        self._usable_count += len(samples) - len(failures)
        max_count = self._initial_usable_count + self._usable_count
        while self._unrecorded and self._recorded_count + len(self._unrecorded) <= max_count:
            self.pool.write(*self._unrecorded.popitem())
            self._recorded_count += 1
        if len(self._unrecorded) >= MAX_EXCESS_FAILURES:
            raise MostlyFailedError(get_failure_reasons(self.pool, self._unrecorded))

    def finish(self, counts_by_rank: Sequence[tuple[int, int]]) -> None:
        """Record the remaining failures, unless by each rank's `get_counts` they outnumber the usable samples."""
        usable_count, failure_count = map(sum, zip(*counts_by_rank, strict=True))
        if self._unrecorded and failure_count > self._initial_usable_count + usable_count:
            raise MostlyFailedError(get_failure_reasons(self.pool, self._unrecorded))
        for variant, sample in self._unrecorded.items():
            self.pool.write(variant, sample)


def _load_and_lock_revisions(generator: LoadedGenerator, pool: Pool) -> None:
    generator.load()
    generator.workspace.world.run_on_rank_zero(lambda: pool.write_recipe(generator.workspace.revisions))


def _store_samples(
    index: PoolIndex, generator: LoadedGenerator, variants: Sequence[Variant], cancelled: Event | None = None
) -> None:
    """Generate and store `variants` in this process, without a progress bar."""
    failures = _FailureLog(index)
    with closing(_store_batches(failures, generator, variants, tqdm(total=len(variants), disable=True))) as batches:
        for _ in batches:
            if cancelled and cancelled.is_set():
                return
    failures.finish([failures.get_counts()])


def _store_batches(
    failures: _FailureLog, generator: LoadedGenerator, variants: Sequence[Variant], bar: tqdm
) -> abc.Generator[None]:
    """Generate and store `variants` in this process, and yield after each batch."""
    context = generator.workspace.world
    with closing(_generate_and_write(failures.pool, generator, sorted(variants, key=_get_sort_key))) as batches:
        for samples, bytes_per_image in batches:
            failures.add_batch(samples)
            if generator.stats.generated_count >= _MIN_IMAGES_FOR_COPY_WARNING:
                generator.warn_if_mostly_copied()
            if total_bytes := bytes_per_image * bar.total * context.size:
                bar.set_postfix_str(f"needs {tqdm.format_sizeof(total_bytes, 'B')} of disk", refresh=False)
            bar.update(len(samples))
            yield


def _generate_and_write(
    pool: Pool, generator: LoadedGenerator, variants: Sequence[Variant]
) -> abc.Generator[tuple[dict[Variant, GeneratedSample], float]]:
    """Yield each generated batch with the mean file size so far, while threads write its usable samples.

    The generator runs in the calling thread unless it sets `overlaps`. Closing the iterator waits for started batches.
    """
    # The current CUDA device and torch function modes, such as `with torch.device(...)`, are thread-local.
    set_device = partial(torch.cuda.set_device, torch.cuda.current_device()) if torch.cuda.is_initialized() else None
    is_threaded = generator.generator.overlaps and not torch.overrides.has_torch_function((torch.empty(0),))

    def iterate_batches() -> Iterator[Sequence[Variant]]:
        for batch in batched(variants, generator.batch_size):
            generator.workspace.world.raise_if_stop_requested()
            yield batch

    def run_batch(batch: Sequence[Variant]) -> tuple[dict[Variant, GeneratedSample], list[Future[int]]]:
        samples = generate_in_memory(generator, batch)
        usable_items = [(variant, sample) for variant, sample in samples.items() if not sample.sample.failure_reason]
        return samples, [writer_threads.submit(pool.write, *item) for item in usable_items]

    with (
        ThreadPoolExecutor(_WRITER_THREAD_COUNT, "lightning-synth-write") as writer_threads,
        ThreadPoolExecutor(_GENERATOR_THREAD_COUNT, "lightning-synth-generate", set_device) as generator_threads,
    ):
        if is_threaded:
            futures = (generator_threads.submit(run_batch, batch) for batch in iterate_batches())
            results = (future.result() for future in _read_ahead(futures, _GENERATOR_THREAD_COUNT - 1))
        else:
            results = (run_batch(batch) for batch in iterate_batches())
        pending_writes: list[Future[int]] = []
        written_count = written_bytes = 0
        for samples, writes in results:
            written_bytes += sum(write.result() for write in pending_writes)
            written_count, pending_writes = written_count + len(pending_writes), writes
            yield samples, written_bytes / max(written_count, 1)
        for write in pending_writes:
            write.result()


def get_failure_reasons(pool: Pool, samples: Mapping[Variant, GeneratedSample]) -> dict[str, str]:
    """Map the name of each failed sample to its `failure_reason`."""
    reasons = {pool.get_sample_name(variant): sample.sample.failure_reason for variant, sample in samples.items()}
    return {name: reason for name, reason in reasons.items() if reason}


def _read_ahead[T](items: Iterable[T], count: int) -> Iterator[T]:
    """Yield each item after the next `count` items have been taken from `items`."""
    queue = deque[T]()
    for item in items:
        queue.append(item)
        if len(queue) > count:
            yield queue.popleft()
    yield from queue


def _get_sort_key(variant: Variant) -> tuple[int, float, str]:
    """Order by variant index, so that a partial fill covers all sources, and then batch similar aspect ratios."""
    width, height = variant.source.record.size or (1, 1)
    return variant.variant_index, width / height, variant.source.key


def _describe_incomplete_pool(pool: Pool, missing: Sequence[Variant]) -> str:
    if pool.directory.is_dir():
        source, index = missing[0]
        cause = f"lacks {len(missing):,} samples (missing or corrupt), such as variant {index} of {source.record.file}"
    elif nearest := pool.find_nearest_pool():
        cause = f"does not exist. {nearest[0]} differs from it in {', '.join(nearest[1])}"
    else:
        cause = "does not exist: `pool_dir`, the generator's settings or the classes differ from the fill's"
    return f"The pool {pool.directory} {cause}. Run `lightning-synth generate` for it, or use mode='cache'."
