"""Deciding which samples may train: `keep`, the generator's filters and manual rejections."""

import io
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from itertools import batched, islice
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from PIL import Image
from tqdm.auto import tqdm

from lightning_synth.data import Record
from lightning_synth.data.masks import decode_mask
from lightning_synth.data.record import pause_garbage_collection
from lightning_synth.errors import PoolError, SettingError, SynthError, format_error
from lightning_synth.files import write_atomically
from lightning_synth.generation import DistributedContext, Filter, Sample, Source, Workspace
from lightning_synth.generation.loaded_generator import disable_grad_and_autocast, isolate_rng
from lightning_synth.generation.protocol import apply_annotations
from lightning_synth.pool.store import GeneratedSample, Pool, StoredSample, Variant
from lightning_synth.rejections import FILTER_RESULTS_DIRECTORY, MANUAL_REJECTION_REASON

Keep = Callable[[Sample], bool] | Filter
RejectionReason = str | None
"""Why a sample must not train, or None if it may."""

_KEEP_REASON = "`keep` rejected it"
_NO_OBJECT_REASON = "the detector did not confirm it"
_BATCH_SIZE = 32


class RejectionStore:
    """One run's accepted and rejected variants, and the filters that decide. It calls no collective operation.

    A sample that failed in its generator is neither: it keeps its slot, where the real image trains.

    Args:
        filters: Maps the name of each filter's results file to the filter, in the order in which they run.
        pool: The pool of the samples.
        workspace: The argument of `Filter.load`.
        requires_objects: Whether to reject every sample without boxes of its own, including the failed ones.
    """

    def __init__(self, filters: Mapping[str, Keep], pool: Pool, workspace: Workspace, requires_objects: bool) -> None:
        self.has_filters = bool(filters) or requires_objects
        self.reasons: dict[Source, dict[int, RejectionReason]] = defaultdict(dict)
        """The result for each evaluated variant, by source and variant index."""
        self.manual_rejections: dict[Source, set[int]] = {}
        self.accepted_counts, self.rejected_counts = Counter[Source](), Counter[Source]()
        self.reason_counts = Counter[RejectionReason]()
        """How often each result was recorded. Failures and manual rejections are in none of the three counters."""
        self._failed_variants: set[Variant] = set()
        self._pool, self._sources, self._requires_objects = pool, workspace.sources, requires_objects
        self._filters = [_FilterRunner(keep, name, pool, workspace) for name, keep in filters.items()]
        self._manual_names: Sequence[str] = []
        self._is_in_scope = False

    def is_evaluated(self, variant: Variant) -> bool:
        """Return whether the variant was filtered or manually rejected, so that it need not be generated."""
        return variant.variant_index in self.reasons[variant.source] or self.is_manually_rejected(variant)

    def is_manually_rejected(self, variant: Variant) -> bool:
        return variant.variant_index in self.manual_rejections.get(variant.source, ())

    def get_reason(self, variant: Variant) -> RejectionReason:
        """Return why the variant is rejected, or None if it is accepted or not evaluated."""
        return (
            MANUAL_REJECTION_REASON
            if self.is_manually_rejected(variant)
            else self.reasons[variant.source].get(variant.variant_index)
        )

    def get_rejected_indices(self, source: Source) -> set[int]:
        filtered_indices = {variant_index for variant_index, reason in self.reasons[source].items() if reason}
        return filtered_indices.union(self.manual_rejections.get(source, ()))

    def get_accepted_indices(self, source: Source) -> list[int]:
        indices = sorted(self.reasons[source].keys() - self.get_rejected_indices(source))
        return [index for index in indices if (source, index) not in self._failed_variants]

    def set_manual_rejections(self, sample_names: Sequence[str]) -> None:
        if sample_names == self._manual_names:
            return
        sources = {self._pool.get_source_key(source): source for source in self._sources}
        self._manual_names, self.manual_rejections = sample_names, {}
        for key, _, variant_index in (name.rpartition("-") for name in sample_names):
            if key in sources:
                self.manual_rejections.setdefault(sources[key], set()).add(int(variant_index))

    def run_filters(
        self, samples: Mapping[Variant, StoredSample | GeneratedSample]
    ) -> dict[int, list[RejectionReason]]:
        """Map the index of each sample that did not fail to its filters' results, up to the first rejection."""
        if not self._filters:
            return {}
        remaining = {index: item for index, item in enumerate(samples.items()) if _has_image(item[1])}
        results: dict[int, list[RejectionReason]] = {index: [] for index in remaining}
        for runner in self._filters:
            for index, reason in zip(list(remaining), runner.evaluate(dict(remaining.values())), strict=True):
                results[index].append(reason)
                if reason:
                    del remaining[index]
        return results

    @pause_garbage_collection()
    def record_results(
        self,
        samples: Mapping[Variant, StoredSample | GeneratedSample],
        results: Mapping[int, Sequence[RejectionReason]],
    ) -> None:
        """Record what `run_filters(samples)` returned, on this rank or another."""
        for index, (variant, sample) in enumerate(samples.items()):
            reason = None
            if index in results:
                for runner, reason in zip(self._filters, results[index], strict=False):
                    runner.cache_result(variant, sample, reason)
            if self._requires_objects and not (sample.annotations and sample.annotations["boxes"]):
                reason = _NO_OBJECT_REASON
            self.reasons[variant.source][variant.variant_index] = reason
            if reason or _has_image(sample):
                (self.rejected_counts if reason else self.accepted_counts)[variant.source] += 1
                self.reason_counts[reason] += 1
            else:
                self._failed_variants.add(variant)

    def clear_reasons(self) -> None:
        """Forget the results of single variants, and keep the counters."""
        self.reasons.clear()
        self._failed_variants.clear()

    @contextmanager
    def keep_loaded(self) -> Iterator[None]:
        """Keep the filters that the block loads until the outermost such block ends."""
        is_outermost, self._is_in_scope = not self._is_in_scope, True
        try:
            yield
        finally:
            if is_outermost:
                self._is_in_scope = False
                self.close()

    def close(self) -> None:
        """Unload the filters' models, and write their results to the pool."""
        for runner in self._filters:
            runner.close()


def filter_on_all_ranks(
    rejections: RejectionStore, samples: Mapping[Variant, StoredSample | GeneratedSample], context: DistributedContext
) -> None:
    """Run the filters on `samples`, each on one rank, and record the results in every rank's `rejections`.

    All ranks call this together.
    """
    shards = [dict(islice(samples.items(), rank, None, context.size)) for rank in range(context.size)]
    local_results = context.run_on_all(lambda: rejections.run_filters(shards[context.rank]))
    for shard, results in zip(shards, context.gather(local_results), strict=True):
        rejections.record_results(shard, results)


class _FilterRunner:
    """Runs one `keep` function or `Filter`, and caches its results for stored samples in the pool's file `name`.

    The name of a `Filter`'s file contains its recipe's hash, so later runs reuse the results. A function may have been
    edited, so its file is only written.
    """

    def __init__(self, keep: Keep, name: str, pool: Pool, workspace: Workspace) -> None:
        self._keep, self._pool, self._workspace = keep, pool, workspace
        self._path = pool.directory / FILTER_RESULTS_DIRECTORY / f"{name}.json"
        self._cached_results = _read_results(self._path) if isinstance(keep, Filter) else {}
        self._is_loaded = self._is_modified = False

    def evaluate(self, samples: Mapping[Variant, StoredSample | GeneratedSample]) -> list[RejectionReason]:
        keys = {variant: self._get_cache_key(variant, sample) for variant, sample in samples.items()}
        reasons = {variant: self._cached_results[key] for variant, key in keys.items() if key in self._cached_results}
        uncached = [variant for variant in samples if variant not in reasons]
        is_hidden = self._workspace.world.rank > 0
        with (
            isolate_rng(),
            tqdm(desc="Filtering", total=len(uncached), delay=2, leave=False, disable=is_hidden) as bar,
        ):
            for batch in batched(uncached, _BATCH_SIZE):
                filter_inputs = [_LazySample(self._pool, variant, samples[variant]) for variant in batch]
                reasons.update(zip(batch, self._evaluate_batch(filter_inputs), strict=True))
                bar.update(len(batch))
        return [reasons[variant] or None for variant in samples]

    def cache_result(self, variant: Variant, sample: StoredSample | GeneratedSample, reason: RejectionReason) -> None:
        if (key := self._get_cache_key(variant, sample)) and key not in self._cached_results:
            self._cached_results[key], self._is_modified = reason, True

    def close(self) -> None:
        if self._is_loaded and isinstance(self._keep, Filter):
            self._keep.unload()
        may_write = self._workspace.world.rank == 0 and not self._workspace.read_only
        if self._is_modified and may_write and self._cached_results != _read_results(self._path):
            with suppress(PoolError):  # A complete pool must be usable on a disk that is not writable.
                write_atomically(self._path, json.dumps(self._cached_results, indent=0, sort_keys=True).encode())
        self._is_loaded = self._is_modified = False

    def _get_cache_key(self, variant: Variant, sample: StoredSample | GeneratedSample) -> str | None:
        return f"{self._pool.get_sample_name(variant)} {sample.crc32}" if isinstance(sample, StoredSample) else None

    def _evaluate_batch(self, samples: Sequence["_LazySample"]) -> list[RejectionReason]:
        if not isinstance(self._keep, Filter):
            return [None if _call_keep_function(self._keep, sample) else _KEEP_REASON for sample in samples]
        with _wrap_filter_errors(type(self._keep).__name__, samples[0]):
            if not self._is_loaded:
                local_context = DistributedContext(device=self._workspace.world.device)
                self._keep.load(replace(self._workspace, world=local_context, models=[]))
                self._is_loaded = True
            with disable_grad_and_autocast():
                reasons = self._keep.judge(samples)
            if len(reasons) != len(samples) or not all(isinstance(reason, str | None) for reason in reasons):
                raise TypeError("`judge` must return a reason or None for each sample")
            return reasons


class _LazySample(Sample):
    """The input of a filter. It has the labels that it trains with, and decodes its image and masks on first access."""

    name: str
    _record: Record
    _sample: StoredSample | GeneratedSample

    def __init__(self, pool: Pool, variant: Variant, sample: StoredSample | GeneratedSample) -> None:
        record = apply_annotations(variant.source.record, sample.annotations)
        if isinstance(sample, StoredSample):
            name, notes = sample.image, pool.read_sample_metadata(variant).get("notes", {})
        else:
            name, notes = f"a sample of {record.file}", sample.sample.notes
        labels = record.labels.copy() if record.label is None else np.array([record.label])
        vars(self).update(notes=notes, boxes=record.boxes.copy(), labels=labels)
        vars(self).update(name=name, _record=record, _sample=sample)

    @cached_property
    def image(self) -> Image.Image:
        if isinstance(self._sample, GeneratedSample):
            return self._sample.sample.image.convert("RGB")
        if data := self._sample.read():
            return Image.open(io.BytesIO(data)).convert("RGB")
        self._sample.mark_for_verification()
        raise PoolError(f"{self.name} is corrupt. Run again with mode='cache', which regenerates it.")

    @cached_property
    def masks(self) -> Any:
        masks = [decode_mask(self._record, row) for row in range(len(self._record.segmentations))]
        return np.array(masks) if masks and all(mask is not None for mask in masks) else None


def _has_image(sample: StoredSample | GeneratedSample) -> bool:
    return sample.image is not None if isinstance(sample, StoredSample) else not sample.sample.failure_reason


def _call_keep_function(keep: Callable[[Sample], Any], sample: _LazySample) -> bool:
    with _wrap_filter_errors("`keep`", sample), disable_grad_and_autocast():
        if isinstance(result := keep(sample), str | None):
            raise TypeError(f"it returned {result!r}, not True or False")
        return bool(result)


@contextmanager
def _wrap_filter_errors(filter_name: str, sample: _LazySample) -> Iterator[None]:
    try:
        yield
    except SynthError:
        raise
    except Exception as error:  # The user's code can raise any exception.
        hint = f" Its notes are: {', '.join(sample.notes) or 'none'}." if isinstance(error, KeyError) else ""
        raise SettingError(
            f"{filter_name} failed on {sample.name} ({format_error(error)}).{hint} Correct it and run again: stored "
            "samples are kept."
        ) from error


def _read_results(path: Path) -> dict[Any, RejectionReason]:
    """Return no results for a missing or corrupt file, because they can be computed again."""
    try:
        return msgspec.json.decode(path.read_bytes(), type=dict[str, RejectionReason])
    except (OSError, msgspec.DecodeError):
        return {}
