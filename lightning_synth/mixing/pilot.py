"""The pilot: generating a few images to predict the cost of a run and to detect a useless setup.

This module is above `SyntheticSet` and only calls it. Use the `*_with_pilot` functions to start a fill.
"""

import logging
import statistics
import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain, count, islice, starmap, zip_longest
from pathlib import Path

from lightning_synth.data.visualization import Tile, render_columns
from lightning_synth.errors import PoolError, SettingError, resolve_path
from lightning_synth.generation import Source
from lightning_synth.generation.devices import measure_peak_memory
from lightning_synth.generation.loaded_generator import LARGE_JOB_IMAGE_COUNT
from lightning_synth.mixing.estimates import Estimate, Pilot, format_bytes, format_duration, store_seconds_per_image
from lightning_synth.mixing.outcomes import Outcome, summarize_by_class
from lightning_synth.mixing.slots import SourceOrdinal
from lightning_synth.mixing.synthetic import SyntheticSet
from lightning_synth.pool import Variant
from lightning_synth.pool.fill import MostlyFailedError
from lightning_synth.rejections import MANUAL_REJECTION_REASON

DEFAULT_IMAGE_COUNT = 20

_MIN_IMAGES_BEFORE_FILL = 40  # Enough to distinguish a `keep` that rejects 70% from one that rejects all.
_TIMED_FRACTION = 0.8  # The first images warm up the device.
_MAX_CONSECUTIVE_VARIANTS = 4
_MIN_ASSUMED_ACCEPTANCE_RATE = 0.1
_MAX_SECONDS_FOR_NEAR_COPIES = 60  # A longer fill of near-copies is stopped. A shorter one gets a warning.
_MAX_SOURCES_CONSIDERED = 2000
_PREVIEW_COLUMNS, _PREVIEW_ROWS = 10, 4

log = logging.getLogger("lightning.pytorch.synth")


def generate_missing_with_pilot(synthetic_set: SyntheticSet, slot_indices: Sequence[int] | None = None) -> None:
    """Call `SyntheticSet.generate_missing`, after a pilot if the fill is long. All ranks call this together."""
    if synthetic_set.mode != "cache":
        synthetic_set.generate_missing(slot_indices)
        return
    with synthetic_set.keep_loaded():
        _run_pilot_if_long(synthetic_set, synthetic_set.slots.get_source_ordinals(slot_indices))
        synthetic_set.generate_missing(slot_indices)


def generate_variants_with_pilot(synthetic_set: SyntheticSet, variant_count: int) -> None:
    """Generate `get_initial_positions(variant_count)`, after a pilot if that is long. All ranks call this together."""
    positions = synthetic_set.get_initial_positions(variant_count)
    with synthetic_set.keep_loaded():
        _run_pilot_if_long(synthetic_set, positions)
        synthetic_set.generate_source_ordinals(positions)


def run_pilot(
    later_image_counts: Mapping[SyntheticSet, int], image_count: int, output_path: str | Path | None
) -> Pilot:
    """Generate about `image_count` images of each set, and estimate the whole run.

    Args:
        later_image_counts: Maps each set, which must be open, to the number of images that it generates after the
            first epoch.
        image_count: The number of images to generate of each set. Stored ones are shown if fewer are missing.
        output_path: Where to save the images beside their sources.
    """
    resolved_path = resolve_path("picture", output_path) if output_path else None
    estimates, columns = [], []
    with measure_peak_memory() as memory:
        for synthetic_set, later_image_count in later_image_counts.items():
            with synthetic_set.keep_loaded():
                missing, required_count = _find_remaining_work(synthetic_set, later_image_count)
                new_variants = _choose_representatives(missing, image_count)
                stored_variants = _choose_stored_variants(synthetic_set, image_count - len(new_variants))
                estimate, outcomes = _measure_trial(synthetic_set, new_variants, required_count, stored_variants)
                if new_variants:  # A small run skips the review, so its time is not in the estimate.
                    synthetic_set.load_generator(LARGE_JOB_IMAGE_COUNT)
            if not synthetic_set.has_new_images:
                estimate, outcomes = replace(estimate, classes=[]), []
            estimates.append(estimate)
            columns += _build_preview_columns(outcomes)
    if not (resolved_path and columns):
        return Pilot(estimates, memory.peak, None)
    try:
        resolved_path.parent.mkdir(parents=True, exist_ok=True)
        render_columns(columns, next(iter(later_image_counts)).workspace.class_names).save(resolved_path)
    except (OSError, ValueError) as error:
        raise SettingError(f"Cannot save picture='{output_path}': {error}. Use a path such as pilot.png.") from error
    return Pilot(estimates, memory.peak, str(resolved_path))


def _run_pilot_if_long(synthetic_set: SyntheticSet, positions: Sequence[SourceOrdinal]) -> None:
    """Check the first images of a set's first long fill."""
    if synthetic_set.mode != "cache" or synthetic_set.has_run_pilot or len(positions) < LARGE_JOB_IMAGE_COUNT:
        return
    if len(missing := synthetic_set.find_missing(positions)) >= LARGE_JOB_IMAGE_COUNT:
        _check_first_images(synthetic_set, missing)


def _check_first_images(synthetic_set: SyntheticSet, missing: Sequence[Variant]) -> None:
    """Generate a few of `missing`, raise `PoolError` if they are useless, and log the estimate."""
    context, name = synthetic_set.workspace.world, type(synthetic_set.generator).__name__
    variants = _choose_representatives(missing, max(_MIN_IMAGES_BEFORE_FILL, DEFAULT_IMAGE_COUNT * context.size))
    estimate, outcomes = _measure_trial(synthetic_set, variants, len(missing))
    failures = {
        synthetic_set.pool.get_sample_name(item.variant): item.failure_reason
        for item in outcomes
        if item.failure_reason
    }
    if 2 * len(failures) > len(outcomes):
        raise MostlyFailedError(failures)
    synthetic_set.check_pilot_rejection_rate()
    if estimate.near_copy_share > 0.5:
        message = (
            f"{estimate.near_copy_share:.0%} of {name}'s images are near-copies of their sources, which add no "
            "information. Make the generator change them more, for example with a higher `strength`."
        )
        if context.run_on_rank_zero(lambda: estimate.seconds_left > _MAX_SECONDS_FOR_NEAR_COPIES):  # Timings differ.
            raise PoolError(message)
        warnings.warn(message, stacklevel=1)
    if context.rank > 0:
        return
    log.info(
        f"{name} takes {estimate.seconds_per_image:.3g} s per image here. The other {estimate.images_left:,} need "
        f"about {format_duration(estimate.seconds_left)}, and {format_bytes(estimate.disk_bytes)} of disk in total."
    )
    for row in estimate.classes:
        if row.copied + row.rejected > 0.5:
            log.warning(f"  {row.name}: {row.copied:.0%} copied, {row.rejected:.0%} rejected: {row.cause}.")


def _find_remaining_work(synthetic_set: SyntheticSet, later_image_count: int) -> tuple[Sequence[Variant], int]:
    """Return the variants that the run would generate first, and its total image count if none is rejected."""
    slots, positions = synthetic_set.slots, synthetic_set.get_initial_positions()
    if synthetic_set.mode == "read_only":
        synthetic_set.generate_source_ordinals(positions)  # It raises an error that says what the pool is missing.
        return [], 0
    missing = synthetic_set.find_missing(positions)
    if synthetic_set.mode == "online":
        return missing, len(missing) + later_image_count
    slot_counts = [(source, size) for source, size in zip(slots.sources, slots.counts, strict=True) if size]
    later_positions = (SourceOrdinal(source, size + offset) for offset in count() for source, size in slot_counts)
    all_missing = synthetic_set.find_missing([*positions, *islice(later_positions, later_image_count)])
    return missing or all_missing, len(all_missing)


def _choose_stored_variants(synthetic_set: SyntheticSet, image_count: int) -> list[Variant]:
    """Return stored variants to show instead of new ones, including those that a filter rejects."""
    if not image_count or synthetic_set.mode == "online":
        return []
    variants = starmap(Variant, synthetic_set.get_initial_positions())
    allowed_variants = (variant for variant in variants if not synthetic_set.is_manually_rejected(variant))
    return _choose_representatives(list(filter(synthetic_set.find_stored_sample, allowed_variants)), image_count)


def _measure_trial(
    synthetic_set: SyntheticSet,
    new_variants: Sequence[Variant],
    required_count: int,
    stored_variants: Sequence[Variant] = (),
) -> tuple[Estimate, list[Outcome]]:
    """Generate `new_variants`, filter them and `stored_variants`, and estimate the cost of `required_count` images."""
    if new_variants:
        synthetic_set.load_generator(required_count)
    timed_variants = new_variants[-max(1, int(_TIMED_FRACTION * len(new_variants))) :]
    outcomes, durations = [], []
    for variants in (new_variants[: -len(timed_variants)], timed_variants, stored_variants):
        start_time = time.monotonic()
        outcomes += synthetic_set.generate_pilot_samples(variants) if variants else []
        durations.append(time.monotonic() - start_time)
    warmup_seconds, timed_seconds, _ = durations
    seconds_per_image = timed_seconds / max(len(timed_variants), 1)
    if timed_variants:
        store_seconds_per_image(synthetic_set.pool.key, seconds_per_image * synthetic_set.workspace.world.size)

    acceptance_rate = statistics.fmean([not outcome.rejection_reason for outcome in outcomes] or [1])
    total_count = max(round(required_count / max(acceptance_rate, _MIN_ASSUMED_ACCEPTANCE_RATE)), len(new_variants))
    bytes_per_image = statistics.fmean([outcome.file_size for outcome in outcomes if outcome.record] or [0])
    artifact_paths = (path for directory in synthetic_set.artifact_directories for path in directory.glob("[!.]*"))
    estimate = Estimate(
        generator=type(synthetic_set.generator).__name__,
        pool=str(synthetic_set.pool.directory),
        images=len(new_variants),
        images_left=total_count - len(new_variants),
        seconds_per_image=seconds_per_image,
        seconds_to_set_up=synthetic_set.stats.setup_seconds,
        seconds_drawing=warmup_seconds + timed_seconds,
        disk_bytes=sum(path.stat().st_size for path in artifact_paths) + round(bytes_per_image * total_count),
        near_copy_share=statistics.fmean([outcome.is_near_copy() for outcome in outcomes[:DEFAULT_IMAGE_COUNT]] or [0]),
        classes=summarize_by_class(outcomes, synthetic_set.workspace.class_names, synthetic_set.has_filters),
    )
    return estimate, outcomes


def _choose_representatives(variants: Sequence[Variant], image_count: int) -> list[Variant]:
    """Return up to `image_count` of `variants` that cover as many classes as possible.

    A detection source gets several, as in the run, because its later variants reuse work and cost less.
    """
    variants_by_source = defaultdict(list)
    for variant in variants:
        variants_by_source[variant.source].append(variant)
    sources = _choose_sources(list(variants_by_source)[:_MAX_SOURCES_CONSIDERED], image_count)
    groups = [variants_by_source[source] for source in sources]
    is_detection = bool(sources) and sources[0].record.label is None
    consecutive = [variant for group in groups for variant in group[:_MAX_CONSECUTIVE_VARIANTS]] if is_detection else []
    interleaved = (variant for row in zip_longest(*groups) for variant in row if variant)
    return list(dict.fromkeys(chain(consecutive, interleaved)))[:image_count]


def _choose_sources(sources: Sequence[Source], max_count: int) -> list[Source]:
    """Greedily choose the source that contains the class with the lowest count among the sources chosen before."""
    labels = {source: set(source.record.labels.tolist()) or {source.record.label} for source in sources}
    chosen, label_counts = [], Counter[int | None]()
    for _ in range(min(max_count, len(sources))):
        chosen.append(min(labels, key=lambda source: min(label_counts[label] for label in labels[source])))
        label_counts.update(labels.pop(chosen[-1]))
    return chosen


def _build_preview_columns(outcomes: Sequence[Outcome]) -> list[list[Tile]]:
    columns: dict[Source, list[Tile]] = {}
    for outcome in outcomes:
        source = outcome.variant.source
        tiles = columns.setdefault(source, [Tile("real", source.record)])
        if outcome.record and outcome.rejection_reason != MANUAL_REJECTION_REASON:
            tiles.append(Tile("rejected" if outcome.rejection_reason else "synthetic", outcome.record))
    return [tiles[: _PREVIEW_ROWS + 1] for tiles in columns.values()][:_PREVIEW_COLUMNS]
