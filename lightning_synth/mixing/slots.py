"""Slots, which index a dataset's synthetic samples, and the pure functions that select a variant for each.

A refresh assigns a slot another position of its source. Nothing in this module generates or filters a sample.
"""

import math
import warnings
from bisect import bisect_right
from collections.abc import Callable, Container, Iterable, Sequence
from functools import cache
from operator import itemgetter
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch

from lightning_synth.data.record import pause_garbage_collection
from lightning_synth.generation import Source, compute_digest, derive_seed
from lightning_synth.pool import Pool, StoredSample, Variant
from lightning_synth.pool.filtering import RejectionStore

NOT_READY = -1
"""In a `SlotTable`, marks a slot for which no variant has been selected yet."""
NO_VARIANT = -2
"""In a `SlotTable`, marks a slot whose source has no variant that may train."""

Assignment = tuple[int, int]
"""A slot index and its new ordinal."""

_MAX_REJECTIONS = 25  # Per source, while none of its samples is accepted.
_EXTRA_REJECTIONS_PER_ACCEPTED_SAMPLE = 10


class SourceOrdinal(NamedTuple):
    """The sample of `source` that is at index `ordinal` among its variants that are not rejected."""

    source: Source
    ordinal: int


class Slots:
    """The position of each slot. It is independent of rejections, and it is all that a checkpoint needs to resume.

    Args:
        sources: The sources of the samples.
        counts: The number of slots of each source.
    """

    def __init__(self, sources: Sequence[Source], counts: Sequence[int]) -> None:
        self.sources, self.counts = sources, counts
        self.source_indices = np.repeat(np.arange(len(sources)), counts)
        self.layout = compute_digest([source.key for source in sources], list(counts))
        self._start_indices = np.cumsum([0, *counts])
        self.reset()

    def __len__(self) -> int:
        return len(self.source_indices)

    def reset(self) -> None:
        self.ordinals = np.arange(len(self)) - self._start_indices[self.source_indices]
        self.refresh_epochs = np.zeros(len(self), int)
        """The epoch in which each slot was last assigned an ordinal."""
        self._latest_ordinals = np.array(self.counts, int) - 1

    @pause_garbage_collection()
    def get_source_ordinals(
        self, slot_indices: Sequence[int] | None = None, ordinals: Any = None
    ) -> list[SourceOrdinal]:
        """Return the positions of these slots, or of all. `ordinals`, one for each, replace the current ones."""
        indices = np.arange(len(self)) if slot_indices is None else np.array(slot_indices, int)
        sources = [self.sources[source_index] for source_index in self.source_indices[indices].tolist()]
        return list(map(SourceOrdinal, sources, self.ordinals[indices].tolist() if ordinals is None else ordinals))

    def get_source_slots(self, source_index: int) -> range:
        return range(self._start_indices[source_index], self._start_indices[source_index + 1])

    def get_first_slots(self, count: int | None) -> list[int]:
        """Return the first `count` slots of each source, or all slots for None."""
        return [
            slot for source_index in range(len(self.sources)) for slot in self.get_source_slots(source_index)[:count]
        ]

    def count_refreshed_slots(self, fraction: float) -> int:
        return max(round(fraction * len(self)), fraction > 0)

    def plan_refresh(
        self, count: int, get_max_ordinals: Callable[[int], int], difficulty: np.ndarray | None = None
    ) -> list[Assignment]:
        """Assign up to `count` slots the next ordinal of their source that is not in use.

        Args:
            count: The number of slots to refresh.
            get_max_ordinals: Maps a source index to the number of ordinals that the source cycles through.
            difficulty: A value for each source. The highest go first, and among equal ones the oldest slots.
        """
        order = np.lexsort((self.source_indices, self.ordinals, self.refresh_epochs))
        if difficulty is not None:
            order = order[np.argsort(-difficulty[self.source_indices[order]], kind="stable")]
        latest_ordinals = self._latest_ordinals.tolist()
        ordinals_in_use: dict[int, set[int]] = {}
        exhausted_sources: set[int] = set()
        assignments: list[Assignment] = []
        for slot, source in zip(order.tolist(), self.source_indices[order].tolist(), strict=True):
            if len(assignments) == count:
                break
            if source in exhausted_sources:
                continue
            if source not in ordinals_in_use:
                ordinals_in_use[source] = set(self.ordinals[self.get_source_slots(source)].tolist())
            in_use, limit, start = ordinals_in_use[source], get_max_ordinals(source), latest_ordinals[source] + 1
            unused = (n % limit for n in range(start, start + limit) if n % limit not in in_use)
            if (ordinal := next(unused, None)) is None:
                exhausted_sources.add(source)
                continue
            in_use.discard(self.ordinals[slot])
            in_use.add(ordinal)
            latest_ordinals[source] = ordinal
            assignments.append((slot, int(ordinal)))
        return assignments

    def assign_ordinals(self, assignments: Iterable[Assignment], epoch: int) -> None:
        for slot, ordinal in assignments:
            self.ordinals[slot] = self._latest_ordinals[self.source_indices[slot]] = ordinal
            self.refresh_epochs[slot] = epoch

    def state_dict(self) -> dict[str, Any]:
        return {
            "layout": self.layout,
            "numbers": self.ordinals.tolist(),
            "filled_in": self.refresh_epochs.tolist(),
            "latest": self._latest_ordinals.tolist(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["layout"] != self.layout:
            warnings.warn(
                "The data or the number of synthetic images differ from the checkpoint's: refreshes restart.",
                stacklevel=2,
            )
            return
        self.ordinals = np.array(state["numbers"], int)
        self.refresh_epochs = np.array(state["filled_in"], int)
        self._latest_ordinals = np.array(state["latest"], int)


class SlotTable:
    """The selected variant index of each slot, in shared memory, so that persistent loader workers see a refresh."""

    def __init__(self, slots: Slots, pool: Pool) -> None:
        self.pool, self.source_indices = pool, slots.source_indices
        self._source_keys = np.array([source.key for source in slots.sources])
        self._variant_indices = torch.full((len(slots),), NOT_READY).share_memory_()

    @property
    def variant_indices(self) -> np.ndarray:
        return self._variant_indices.numpy()

    def set_variant_indices(self, slot_indices: Sequence[int] | None, variant_indices: Sequence[int]) -> None:
        """Store the variant index of each of these slots, or of all."""
        self.variant_indices[slice(None) if slot_indices is None else np.array(slot_indices, int)] = variant_indices

    def get_variant(self, slot: int) -> Variant:
        source = Source(str(self._source_keys[self.source_indices[slot]]), ())
        return Variant(source, int(self.variant_indices[slot]))

    def find(self, slot: int) -> StoredSample | None:
        """Return the slot's sample, which has no image if it must not train, or None if it is corrupt."""
        variant = self.get_variant(slot)
        # A custom training loop may never update the table, so check for a manual rejection on every access.
        is_rejected = variant.variant_index == NO_VARIANT or self.pool.is_manually_rejected(variant)
        return StoredSample(None) if is_rejected else self.pool.find(variant)


class RetryLimit:
    """Decides how many variants of a source may be generated to replace the rejected ones."""

    max_rejections_without_acceptance: ClassVar[float] = 2 * _MAX_REJECTIONS
    """The run stops above this many, which is more than two unusable sources explain."""
    max_pilot_rejection_rate: ClassVar[float] = 0.9
    """A long fill stops after its pilot if this fraction of the evaluated samples is rejected."""

    def get_variant_index_limit(self, rejections: RejectionStore, source: Source, required_count: int) -> float:
        """Return the exclusive upper bound on the variant indices of `source`, which needs `required_count` samples."""
        max_rejections = _MAX_REJECTIONS + _EXTRA_REJECTIONS_PER_ACCEPTED_SAMPLE * rejections.accepted_counts[source]
        return math.inf if rejections.rejected_counts[source] < max_rejections else 0

    def is_discarded(self, rejections: RejectionStore, source: Source) -> bool:
        """Return whether even the accepted samples of `source`, which has rejected ones, must not train."""
        return False

    def describe_shortfall(self, source_names: str, is_read_only: bool) -> str:
        spare_hint = "Add spare variants with `generate --variants N`"
        hint = spare_hint if is_read_only else "Relax `keep` or the generator's check"
        return (
            f"Too few samples of these sources are accepted: {source_names}. Their stored accepted samples are "
            f"repeated, and a source without any trains with its real image. {hint}."
        )


class Selection(NamedTuple):
    variant_indices: list[int]
    """The variant index for each position: `NOT_READY` if it is pending, `NO_VARIANT` if none is usable."""
    pending: list[Variant]
    """The variants to generate and filter next."""
    sources_with_shortfall: list[Source]
    """The sources with fewer usable variants than positions. They repeat those that they have."""


@pause_garbage_collection()
def select_variants(
    positions: Sequence[SourceOrdinal],
    candidates: Sequence[int],
    rejections: RejectionStore,
    retry_limit: RetryLimit,
    unavailable: Container[Variant] = (),
) -> Selection:
    """Assign each position its candidate if that is accepted, and otherwise request it or substitute another variant.

    Args:
        positions: The samples that are required.
        candidates: The preferred variant index for each position. One that `rejections` has evaluated is final.
        rejections: The results so far.
        retry_limit: Bounds the candidates that become pending.
        unavailable: Candidates that are missing from the pool and cannot be generated.
    """
    discarded = {source for source in rejections.rejected_counts if retry_limit.is_discarded(rejections, source)}
    unresolved_indices = [
        index
        for index, ((source, _), variant_index) in enumerate(zip(positions, candidates, strict=True))
        if variant_index not in rejections.reasons[source] or source in discarded
    ]
    if not unresolved_indices:
        return Selection(list(candidates), [], [])
    max_attempts = {
        source: 0 if source in discarded else retry_limit.get_variant_index_limit(rejections, source, last_ordinal + 1)
        for source, last_ordinal in dict(sorted(positions, key=itemgetter(1))).items()
    }
    get_substitutes = cache(lambda source: [] if source in discarded else rejections.get_accepted_indices(source))

    variant_indices, pending, sources_with_shortfall = list(candidates), [], []
    for index in unresolved_indices:
        source, ordinal = positions[index]
        variant = Variant(source, variant_index := candidates[index])
        if variant_index < max_attempts[source] and variant not in unavailable:
            variant_indices[index] = NOT_READY
            pending.append(variant)
        else:
            substitutes = get_substitutes(source) or [NO_VARIANT]
            variant_indices[index] = substitutes[ordinal % len(substitutes)]
            sources_with_shortfall.append(source)
    return Selection(variant_indices, list(dict.fromkeys(pending)), list(dict.fromkeys(sources_with_shortfall)))


def find_stored_candidates(positions: Sequence[SourceOrdinal], rejections: RejectionStore) -> list[int]:
    """Return for each position with ordinal n the index of the n-th variant that is not known to be rejected."""
    # A rejected variant shifts the ordinal that it would have had, and all later ones, by one variant.
    shifted_ordinals = {
        source: [
            variant_index - count for count, variant_index in enumerate(sorted(rejections.get_rejected_indices(source)))
        ]
        for source in {source for source, _ in positions}
        if source in rejections.rejected_counts or source in rejections.manual_rejections
    }
    return [
        n + bisect_right(shifted_ordinals[source], n) if source in shifted_ordinals else n for source, n in positions
    ]


def find_online_candidates(positions: Sequence[SourceOrdinal], rejections: RejectionStore) -> list[int]:
    """Return each ordinal as the variant index, or replace a rejected one with an index derived from it.

    The replacement depends on no other position, so an online sample is the same after a resume.
    """
    candidates = []
    for source, variant_index in positions:
        while rejections.get_reason(Variant(source, variant_index)):
            variant_index = derive_seed(variant_index, "rejected")
        candidates.append(variant_index)
    return candidates
