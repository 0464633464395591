"""A read-only summary of a pool's samples. It is the only report module that depends on the pool's file layout."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from lightning_synth.data import Record
from lightning_synth.datamodules import SyntheticDataModule
from lightning_synth.errors import PoolError
from lightning_synth.generation import DistributedContext, Source
from lightning_synth.generation.metadata import SampleMetadata
from lightning_synth.generation.protocol import apply_annotations
from lightning_synth.mixing import Mode, SyntheticSet
from lightning_synth.pool import StoredSample, Variant
from lightning_synth.rejections import MANUAL_REJECTION_REASON

_SAMPLE_RECORD_NAME = re.compile(r"(\w+)-(\d+)\.json")


@dataclass(slots=True, eq=False)
class SampleEntry:
    """A stored sample that has an image."""

    source: Source
    variant_index: int
    file: str
    byte_count: int
    crc32: int
    metadata: SampleMetadata
    record: Record
    """The labels that the sample trains with."""
    rejection_reason: str | None = None

    @property
    def name(self) -> str:
        return Path(self.file).name

    @property
    def image_record(self) -> Record:
        """A record that loads the sample's image."""
        return Record(Path(self.file))


@dataclass
class PoolSummary:
    directory: Path
    recipe: dict[str, Any]
    accepted: list[SampleEntry] = field(default_factory=list)
    rejected: list[SampleEntry] = field(default_factory=list)
    failures: dict[str, list[Variant]] = field(default_factory=dict)
    """The variants for which every attempt failed, by failure reason."""
    corrupt_count: int = 0
    missing_count: int = 0
    """Samples that the first epoch needs and that were never generated, including replacements of rejected ones."""
    outdated_count: int = 0
    """Samples whose source image, labels or caption are no longer in the training set."""
    pending_count: int = 0
    """Samples that the first epoch would generate: the missing ones, and the corrupt ones that it needs."""

    @property
    def failed_count(self) -> int:
        return sum(map(len, self.failures.values()))

    @property
    def rejected_by_reason(self) -> dict[str, list[SampleEntry]]:
        """The manual rejections first, and then the other reasons by decreasing frequency."""
        groups = defaultdict(list)
        for entry in self.rejected:
            groups[str(entry.rejection_reason)].append(entry)
        return dict(sorted(groups.items(), key=lambda group: (group[0] != MANUAL_REJECTION_REASON, -len(group[1]))))


def copy_read_only(data: SyntheticDataModule) -> SyntheticDataModule:
    """Return a copy with mode="read_only". In other modes, opening the pool saves hashes and may caption the shots."""
    read_only_data = copy(data)
    read_only_data.mode = "read_only"
    return read_only_data


def summarize_pool(synthetic_set: SyntheticSet) -> PoolSummary:
    """Summarize a read-only set's stored samples, with the rejections that a run would apply now."""
    pool, positions = synthetic_set.pool, synthetic_set.get_initial_positions()
    if not pool.directory.is_dir():
        return _summarize_empty_pool(synthetic_set)
    synthetic_set.open(DistributedContext())
    sources_by_key = {pool.get_source_key(source): source for source in synthetic_set.slots.sources}
    stored_keys = sorted(_list_sample_keys(pool.directory))
    variants = [Variant(sources_by_key[key], index) for key, index in stored_keys if key in sources_by_key]
    samples = {variant: stored for variant in variants if (stored := synthetic_set.find_stored_sample(variant))}
    reasons = synthetic_set.get_rejection_reasons(list(samples))
    summary = PoolSummary(pool.directory, pool.recipe, outdated_count=len(stored_keys) - len(variants))
    progress = tqdm(samples, "Reading the pool", unit="sample", delay=2, leave=False)
    for variant, reason in zip(progress, reasons, strict=True):
        _add_sample(summary, variant, samples[variant], pool.read_sample_metadata(variant), reason)
    # A manually rejected sample is never generated again, so users may delete its image.
    summary.corrupt_count = sum(
        not (variant in samples or synthetic_set.is_manually_rejected(variant)) for variant in variants
    )
    pending = set(synthetic_set.find_candidates(positions)) - set(samples)
    summary.missing_count, summary.pending_count = len(pending - set(variants)), len(pending)
    return summary


def summarize_partial_pool(synthetic_set: SyntheticSet) -> PoolSummary:
    """Call `summarize_pool`. If a caption is missing, report every sample as missing, since keys depend on captions."""
    try:
        return summarize_pool(synthetic_set)
    except PoolError:
        if synthetic_set.is_open:
            raise
        return _summarize_empty_pool(synthetic_set)


def summarize_nonempty_pool(synthetic_set: SyntheticSet, training_mode: Mode) -> PoolSummary:
    """Call `summarize_pool`, and raise `PoolError` if the pool has no image for the current training set."""
    directory, hint = synthetic_set.pool.directory, "Run `lightning-synth generate` with this config"
    if training_mode == "online":
        hint += " and mode='cache', since mode='online' stores nothing"
    if not directory.is_dir():
        raise PoolError(
            f"The pool {directory} does not exist. {hint}, or check that `pool_dir`, the generator's settings "
            "and the classes are those that the pool was generated with."
        )
    summary = summarize_pool(synthetic_set)
    if not (summary.accepted or summary.rejected):
        raise PoolError(
            f"The pool {directory} has no usable sample of this data ({summary.corrupt_count:,} corrupt, "
            f"{summary.failed_count:,} failed, {summary.outdated_count:,} outdated). {hint}."
        )
    return summary


def _summarize_empty_pool(synthetic_set: SyntheticSet) -> PoolSummary:
    pool, slot_count = synthetic_set.pool, len(synthetic_set.slots)
    return PoolSummary(pool.directory, pool.recipe, missing_count=slot_count, pending_count=slot_count)


def _list_sample_keys(directory: Path) -> Iterator[tuple[str, int]]:
    """Yield the source key and the variant index of each sample record in a pool directory."""

    def raise_unless_missing(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError):
            raise PoolError(f"Cannot list {error.filename}: {error.strerror}. Check its permissions.") from error

    for _, _, names in os.walk(directory / "samples", onerror=raise_unless_missing):
        for name in names:
            if match := _SAMPLE_RECORD_NAME.fullmatch(name):
                yield match[1], int(match[2])


def _add_sample(
    summary: PoolSummary, variant: Variant, stored: StoredSample, fields: dict[str, Any], rejection_reason: str | None
) -> None:
    """Add a sample to `summary`. `fields` is the content of its JSON record."""
    if stored.image is None:
        summary.failures.setdefault(str(fields.get("failed")), []).append(variant)
        return
    record = apply_annotations(variant.source.record, stored.annotations)
    metadata = SampleMetadata.from_notes(fields.get("notes"), record)
    entry = SampleEntry(*variant, stored.image, fields["bytes"], stored.crc32, metadata, record, rejection_reason)
    (summary.rejected if rejection_reason else summary.accepted).append(entry)
