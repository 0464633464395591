"""The synthetic part of a dataset: one generator's samples, and the loop that selects, generates and filters them."""

import itertools
import warnings
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import torch

from lightning_synth.errors import PoolError
from lightning_synth.generation import (
    DistributedContext,
    Filter,
    Generator,
    Source,
    Workspace,
    compute_digest,
    get_recipe_name,
)
from lightning_synth.generation.loaded_generator import LoadedGenerator
from lightning_synth.mixing.estimates import join_names
from lightning_synth.mixing.outcomes import Outcome
from lightning_synth.mixing.slots import (
    NOT_READY,
    Assignment,
    RetryLimit,
    Selection,
    Slots,
    SlotTable,
    SourceOrdinal,
    find_stored_candidates,
    select_variants,
)
from lightning_synth.pool import GeneratedSample, Keep, Pool, PoolDirectory, StoredSample, Variant
from lightning_synth.pool.fill import (
    BackgroundFill,
    MostlyFailedError,
    ProgressBar,
    fill_pool,
)
from lightning_synth.pool.filtering import RejectionReason, RejectionStore, filter_on_all_ranks
from lightning_synth.pool.store import PoolIndex

Mode = Literal["cache", "online", "read_only"]
OptionalSample = StoredSample | GeneratedSample | None
"""A sample in the pool, a sample in memory, or None for a slot without a sample that may train."""

_VARIANTS_PER_SLOT = 5  # The default length of a source's refresh cycle.


class SyntheticSet:
    """The samples of one generator, stored in a pool. It is the interface to everything in `lightning_synth.pool`.

    Every method that may generate or filter is a collective operation: all ranks must call it together.

    Args:
        generator: Generates the samples.
        slots: The sources, and the number of samples that each has at a time.
        task: The data's entries of the recipe: `classes`, and whatever else all samples depend on.
        directory: Contains the pool.
        mode: The DataModule's `mode`.
        keep: The DataModule's `keep`.
    """

    is_refreshable: ClassVar[bool] = True
    """Whether refreshes assign its slots other variants."""
    has_new_images: ClassVar[bool] = True
    """False if its samples only add labels to the source images."""
    requires_objects: ClassVar[bool] = False
    """Whether a sample without boxes of its own is rejected."""
    retry_limit: ClassVar[RetryLimit] = RetryLimit()

    def __init__(
        self,
        generator: Generator,
        slots: Slots,
        task: dict[str, Any],
        directory: PoolDirectory,
        mode: Mode,
        keep: Keep | None = None,
    ) -> None:
        self.generator, self.slots, self.mode, self.keep = generator, slots, mode, keep
        self._task, self._directory = task, directory
        self.pool = self._find_pool()
        self.table = SlotTable(slots, self.pool)
        self.workspace = Workspace(
            task["classes"],
            slots.sources,
            task.get("descriptor", "object"),
            self._get_artifact_directory,
            read_only=mode == "read_only",
            masks=task.get("masks", False),
        )
        self.artifact_directories: set[Path] = set()
        """The directories of the generator's captions and fine-tune."""
        self.is_open = False
        self._loaded_generator = LoadedGenerator(generator, self.workspace, self.pool.key)
        self.stats = self._loaded_generator.stats
        self._background_fill: BackgroundFill | None = None
        self._reset_state({})

    @property
    def has_filters(self) -> bool:
        return self._rejections.has_filters

    @property
    def _context(self) -> DistributedContext:
        """The ranks that select, generate and filter together."""
        return self.workspace.world

    # Lifecycle

    def is_stale(self) -> bool:
        """Return whether the generator's settings were edited, so that its samples belong in another pool."""
        return self._find_pool().key != self.pool.key

    def open(self, context: DistributedContext) -> None:
        """Discard what is known of the pool, and let the generator update its editable files."""
        self._rejections.close()
        self.workspace.world = context
        self.workspace.revisions.update(self.pool.read_revisions())
        with self._directory.preserve_keys():
            files_hash = self._loaded_generator.prepare()
        if files_hash != self.pool.editable_files_hash:
            self._loaded_generator.unload()
            self.table.variant_indices[:] = NOT_READY
        self.pool.editable_files_hash, self.is_open = files_hash, True
        self._reset_state({self._get_filter_name(keep): keep for keep in self._get_filters()})

    def set_ranks(self, context: DistributedContext) -> None:
        """Distribute generation over the ranks of `context`, which may have started after `open`."""
        self.workspace.world = replace(self.workspace.world, rank=context.rank, size=context.size)

    def close(self) -> None:
        self.stop_refreshing()
        self._rejections.close()
        self._loaded_generator.unload()
        self.is_open = False

    def download(self) -> None:
        self.workspace.revisions.update(self.pool.read_revisions())
        self.generator.download(self.workspace)
        for keep in self._get_filters():
            if isinstance(keep, Filter):
                keep.load(self.workspace)
                keep.unload()
        self.workspace.models.clear()

    @contextmanager
    def keep_loaded(self) -> Iterator[None]:
        """Keep the models of the generator and the filters that the block loads until it ends."""
        with self._loaded_generator.keep_loaded(), self._rejections.keep_loaded():
            yield

    def load_generator(self, image_count: int) -> None:
        """Load the generator, and let it review the sources if a job of `image_count` images is large."""
        with self._directory.preserve_keys():
            self._loaded_generator.load()
            self._loaded_generator.review(image_count)

    # Generation

    def generate_missing(self, slot_indices: Sequence[int] | None = None) -> None:
        """Select a variant for these slots, or for all, and generate those that the pool is missing."""
        variant_indices = self.generate_source_ordinals(self.slots.get_source_ordinals(slot_indices))
        self.table.set_variant_indices(slot_indices, variant_indices)

    def select_stored(self, slot_indices: Sequence[int] | None = None) -> bool:
        """Select stored variants for these slots, or for all, without generating. Return whether none is missing."""
        with self._rejections.keep_loaded():
            selection = self._run_selection_loop(
                self.slots.get_source_ordinals(slot_indices), self._read_stored_samples
            )
        self.table.set_variant_indices(slot_indices, selection.variant_indices)
        return not selection.sources_with_shortfall

    def generate_source_ordinals(self, positions: Sequence[SourceOrdinal]) -> list[int]:
        """Generate and filter the missing samples of `positions`, and return the variant index for each."""
        with self.keep_loaded(), closing(ProgressBar("Replacing rejected images")) as retry_progress:
            if self.workspace.read_only:
                self._require_initial_variants_stored(positions)
                selection = self._run_selection_loop(positions, self._read_stored_samples)
            else:
                bars = itertools.chain([None], itertools.repeat(retry_progress))  # The first fill shows its own.
                selection = self._run_selection_loop(positions, lambda batch: self._store_samples(batch, next(bars)))
        self._warn_of_shortfall(selection.sources_with_shortfall)
        return selection.variant_indices

    def generate_pilot_samples(self, variants: Sequence[Variant]) -> list[Outcome]:
        """Generate and filter exactly `variants` for a pilot. Failures are returned, even if all samples fail."""
        self.has_run_pilot, failures = True, dict[str, str]()
        try:
            with closing(ProgressBar(f"Pilot of {type(self.generator).__name__}")) as progress:
                self._store_samples(variants, progress)
        except MostlyFailedError as error:
            for rank_failures in self._context.gather(error.failures):
                failures |= rank_failures
        outcomes = self._get_outcomes(samples := self._read_stored_samples(variants))
        for variant in variants:
            if variant not in samples and (reason := failures.get(self.pool.get_sample_name(variant))):
                outcomes.append(Outcome(variant, failure_reason=reason))
        return outcomes

    def get_samples(
        self, slot_indices: Sequence[int], sample_ids: Sequence[int] | None = None
    ) -> Iterator[OptionalSample]:
        """Return the samples of slots that `generate_missing` has prepared. It is a local operation.

        Args:
            slot_indices: The slots.
            sample_ids: A number for each that is unique in the run. Only online samples depend on it.
        """
        variant_indices = self.table.variant_indices[np.array(slot_indices, int)].tolist()
        variants = itertools.starmap(Variant, self.slots.get_source_ordinals(slot_indices, variant_indices))
        samples = list(map(self._index.samples.get, variants))  # Not lazily: `open` replaces the index.
        return (sample if sample and sample.image else None for sample in samples)

    # Queries, which may filter stored samples but generate nothing

    def get_initial_positions(self, variant_count: int = 0) -> list[SourceOrdinal]:
        """Return the positions of the first epoch, and for refreshes at least `variant_count` of each source."""
        min_count = variant_count if self.is_refreshable else 0
        pairs = zip(self.slots.sources, self.slots.counts, strict=True)
        return [SourceOrdinal(source, n) for source, count in pairs if count for n in range(max(count, min_count))]

    def find_candidates(self, positions: Sequence[SourceOrdinal]) -> list[Variant]:
        """Return the variant for each position, assuming that no more samples are rejected."""
        variant_indices = self._find_candidate_indices(positions)
        return [
            Variant(source, variant_index)
            for (source, _), variant_index in zip(positions, variant_indices, strict=True)
        ]

    def find_missing(self, positions: Sequence[SourceOrdinal]) -> list[Variant]:
        """Return the variants to generate for `positions`, except for the sources that reached the retry limit."""
        self._load_rejections(position.source for position in positions)
        pending_sources = {variant.source for variant in self._select_variants(positions).pending}
        candidates = self.find_candidates([position for position in positions if position.source in pending_sources])
        required = [variant for variant in candidates if not self._rejections.is_evaluated(variant)]
        return self._index.find_missing_on_all_ranks(required, self._context)

    def find_stored_sample(self, variant: Variant) -> StoredSample | None:
        """Return the sample, or None if it is missing or corrupt. It is a local operation."""
        return self._index.find_sample(variant)

    def get_rejection_reasons(self, variants: Sequence[Variant]) -> list[RejectionReason]:
        """Return why each of these stored samples must not train, or None where it may."""
        self._load_rejections(())
        with self._rejections.keep_loaded():
            self._filter_samples(self._read_stored_samples(variants))
        return list(map(self._rejections.get_reason, variants))

    def is_manually_rejected(self, variant: Variant) -> bool:
        return self._rejections.is_manually_rejected(variant)

    def count_known_samples(self) -> tuple[int, int]:
        """Return how many stored samples were looked up since `open`, and how many of them failed or are rejected."""
        rejected_count = sum(len(self._rejections.get_rejected_indices(source)) for source in self.slots.sources)
        return len(self._index.samples), rejected_count + len(self._index.samples) - self._index.image_count

    def check_pilot_rejection_rate(self) -> None:
        """Raise `PoolError` if the filters have rejected nearly all samples so far."""
        counts = self._rejections.reason_counts
        if counts and counts.total() - counts[None] >= self.retry_limit.max_pilot_rejection_rate * counts.total():
            raise self._build_rejection_error()

    # Refreshes

    def start_refreshing(self, device: torch.device | None = None) -> None:
        """Keep idle models in host memory until `stop_refreshing`, and generate on `device` if it is given."""
        self._loaded_generator.set_placement(device, offload=True)

    def stop_refreshing(self) -> None:
        if self._background_fill:
            self._background_fill.cancel()
            self._background_fill = None
        self._loaded_generator.set_placement(None, offload=False)

    def get_cycle_length(self, slot_count: int, max_variants: int | None) -> int:
        """Return the number of samples after which the refreshes of a source with `slot_count` slots repeat."""
        return max_variants or _VARIANTS_PER_SLOT * slot_count

    def plan_refresh(
        self, fraction: float, max_variants: int | None = None, difficulty: np.ndarray | None = None
    ) -> list[Assignment]:
        """Return new ordinals for `fraction` of the slots. See `Slots.plan_refresh` for `difficulty`."""
        slots = self.slots
        if self.workspace.read_only:
            self._load_rejections(slots.sources)  # A resumed run refreshes before it selects any variant.

        @cache
        def get_max_ordinals(source_index: int) -> int:
            source, slot_count = slots.sources[source_index], slots.counts[source_index]
            if not self.workspace.read_only:
                return self.get_cycle_length(slot_count, max_variants)
            usable_count = len(set(self._list_stored_indices(source)) - self._rejections.get_rejected_indices(source))
            return min(max(usable_count, slot_count), max_variants or usable_count + slot_count)

        count = slots.count_refreshed_slots(fraction)
        assignments = slots.plan_refresh(count, get_max_ordinals, difficulty)
        if len(assignments) < count and self._context.rank == 0:
            warnings.warn(
                "The pool has too few spare variants to refresh. Add some with `generate --variants N`.", stacklevel=1
            )
        return assignments

    def start_prefetch(self, assignments: Sequence[Assignment]) -> None:
        """Start generating the samples of a planned refresh in a background thread."""
        positions = self.slots.get_source_ordinals([slot for slot, _ in assignments], [n for _, n in assignments])
        if missing := self.find_missing(positions):
            self._background_fill = BackgroundFill(self._index, self._loaded_generator, missing)

    def apply_refresh(self, assignments: Sequence[Assignment], epoch: int | None = None) -> None:
        """Wait for any prefetch, and assign the slots their new ordinals. `epoch` defaults to that of the last + 1."""
        if background_fill := self._background_fill:
            self._background_fill = None
            background_fill.wait()
        self.slots.assign_ordinals(assignments, self.slots.refresh_epochs.max() + 1 if epoch is None else epoch)

    # The selection loop

    def _run_selection_loop(
        self,
        positions: Sequence[SourceOrdinal],
        get_samples: Callable[[Sequence[Variant]], Mapping[Variant, StoredSample | GeneratedSample]],
    ) -> Selection:
        """Select, generate and filter variants until each position has one or its source reaches the retry limit.

        Args:
            positions: The samples that are required.
            get_samples: Generates or reads variants, and omits those that it cannot provide.
        """
        self._load_rejections(position.source for position in positions)
        unavailable: set[Variant] = set()
        for attempt in itertools.count():
            selection = self._select_variants(positions, unavailable)
            if selection.pending or attempt:  # Also before the first, as a new `keep` may reject a whole pool.
                self._check_some_accepted()
            if not selection.pending:
                break
            samples = get_samples(selection.pending)
            if len(samples) < len(selection.pending):
                unavailable.update(variant for variant in selection.pending if variant not in samples)
            if samples:
                filter_on_all_ranks(self._rejections, samples, self._context)
        return selection

    def _select_variants(self, positions: Sequence[SourceOrdinal], unavailable: Container[Variant] = ()) -> Selection:
        candidates = self._find_candidate_indices(positions)
        return select_variants(positions, candidates, self._rejections, self.retry_limit, unavailable)

    def _find_candidate_indices(self, positions: Sequence[SourceOrdinal]) -> list[int]:
        return find_stored_candidates(positions, self._rejections)

    def _require_initial_variants_stored(self, positions: Sequence[SourceOrdinal]) -> None:
        """Raise unless a read-only pool has the variants of `positions`. Only their replacements may be missing."""
        self._load_rejections(position.source for position in positions)
        allowed = [position for position in positions if not self.is_manually_rejected(Variant(*position))]
        variant_indices = [ordinal for _, ordinal in allowed]
        self._store_samples(select_variants(allowed, variant_indices, self._rejections, self.retry_limit).pending)

    def _store_samples(
        self, variants: Sequence[Variant], progress: ProgressBar | None = None
    ) -> dict[Variant, StoredSample]:
        if missing := self._index.find_missing_on_all_ranks(variants, self._context):
            with self._directory.preserve_keys():
                fill_pool(self._index, self._loaded_generator, missing, progress)
        return {variant: self._index.samples[variant] for variant in variants}

    def _read_stored_samples(self, variants: Sequence[Variant]) -> dict[Variant, StoredSample]:
        if missing := set(self._index.find_missing_on_all_ranks(variants, self._context)):
            variants = [variant for variant in variants if variant not in missing]
        return {variant: self._index.samples[variant] for variant in variants}

    def _filter_samples(self, samples: Mapping[Variant, StoredSample | GeneratedSample]) -> None:
        new_samples = {
            variant: sample for variant, sample in samples.items() if not self._rejections.is_evaluated(variant)
        }
        if new_samples:
            filter_on_all_ranks(self._rejections, new_samples, self._context)

    def _load_rejections(self, sources: Iterable[Source]) -> None:
        """Reread the manual rejections, and filter the stored samples of `sources` that this run has not yet seen.

        An ordinal skips all rejected variants before it, including those that only an earlier run selected.
        """
        self._rejections.set_manual_rejections(self._context.run_on_rank_zero(self.pool.list_manual_rejections))
        if not self.has_filters or self.mode == "online":
            return
        if new_sources := [source for source in dict.fromkeys(sources) if source not in self._loaded_sources]:
            self._loaded_sources.update(new_sources)
            index_lists = self._context.run_on_rank_zero(lambda: list(map(self._list_stored_indices, new_sources)))
            pairs = zip(new_sources, index_lists, strict=True)
            variants = [
                Variant(source, variant_index) for source, variant_indices in pairs for variant_index in variant_indices
            ]
            with self._rejections.keep_loaded():
                self._filter_samples(self._read_stored_samples(variants))

    def _list_stored_indices(self, source: Source) -> list[int]:
        """Return the stored variant indices up to the first gap, without manual rejections, which may be deleted."""
        variants = (Variant(source, variant_index) for variant_index in itertools.count())
        variants = (variant for variant in variants if not self.is_manually_rejected(variant))
        return [variant.variant_index for variant in itertools.takewhile(self._index.find_sample, variants)]

    def _check_some_accepted(self) -> None:
        counts = self._rejections.reason_counts
        if counts and not counts[None]:
            self._load_rejections(self.slots.sources)  # A short run may have selected only unusable sources.
        if not counts[None] and counts.total() > self.retry_limit.max_rejections_without_acceptance:
            raise self._build_rejection_error()

    def _build_rejection_error(self) -> PoolError:
        counts = self._rejections.reason_counts
        reason = next(reason for reason, _ in counts.most_common() if reason)
        return PoolError(
            f"{counts.total() - counts[None]:,} of {counts.total():,} generated images were rejected ({reason}). Relax "
            "`keep` or the generator's check, which regenerates no stored image, or improve the generator's settings."
        )

    def _warn_of_shortfall(self, sources_with_shortfall: Sequence[Source]) -> None:
        new_sources = [source for source in sources_with_shortfall if source not in self._reported_sources]
        self._reported_sources.update(new_sources)
        if new_sources and self._context.rank == 0:
            names = join_names(list(map(self._describe_acceptance, new_sources)))
            warnings.warn(self.retry_limit.describe_shortfall(names, self.workspace.read_only), stacklevel=1)

    def _describe_acceptance(self, source: Source) -> str:
        record, rejections = source.record, self._rejections
        name = record.file if record.label is None else self.workspace.class_names[record.label]
        accepted_count = rejections.accepted_counts[source]
        return (
            f"{name} (the filters accepted {accepted_count} of {accepted_count + rejections.rejected_counts[source]})"
        )

    def _get_outcomes(self, samples: Mapping[Variant, StoredSample | GeneratedSample]) -> list[Outcome]:
        self._filter_samples(samples)
        get_reason = self._rejections.get_reason
        return [
            Outcome.from_sample(self.pool, variant, sample, get_reason(variant)) for variant, sample in samples.items()
        ]

    # Setup

    def _reset_state(self, filters: Mapping[str, Keep]) -> None:
        self.has_run_pilot = False
        self._index = PoolIndex(self.pool)
        self._rejections = RejectionStore(filters, self.pool, self.workspace, self.requires_objects)
        self._loaded_sources: set[Source] = set()
        self._reported_sources: set[Source] = set()

    def _get_filters(self) -> list[Keep]:
        return [*self.generator.filters(), *([] if self.keep is None else [self.keep])]

    def _get_filter_name(self, keep: Keep) -> str:
        if not isinstance(keep, Filter):
            return "keep"
        recipe = {"filter": keep, "sources": compute_digest([source.key for source in self.slots.sources])}
        return self._directory.find_pool(get_recipe_name(keep), recipe).directory.name

    def _find_pool(self) -> Pool:
        recipe = {"generator": self.generator, "seed": self.generator.seed, **self._task}
        return self._directory.find_pool(get_recipe_name(self.generator), recipe)

    def _get_artifact_directory(self, name: str, settings: Mapping[str, Any]) -> Path:
        artifact_pool = self._directory.find_pool(name, settings)
        if self.mode != "read_only":
            artifact_pool.write_recipe({})
        self.artifact_directories.add(artifact_pool.directory)
        return artifact_pool.directory
