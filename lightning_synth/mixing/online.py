"""The synthetic samples of `mode="online"`."""

import itertools
from collections.abc import Iterator, Sequence

from lightning_synth.generation import DistributedContext
from lightning_synth.generation.loaded_generator import LARGE_JOB_IMAGE_COUNT
from lightning_synth.mixing.outcomes import Outcome
from lightning_synth.mixing.slots import (
    SourceOrdinal,
    find_online_candidates,
)
from lightning_synth.mixing.synthetic import OptionalSample, SyntheticSet
from lightning_synth.pool import GeneratedSample, Variant
from lightning_synth.pool.fill import (
    MAX_EXCESS_FAILURES,
    MostlyFailedError,
    generate_in_memory,
    get_failure_reasons,
)


class OnlineSet(SyntheticSet):
    """Samples that each rank generates for itself when they are requested. None is stored."""

    is_refreshable = False

    @property
    def _context(self) -> DistributedContext:
        return DistributedContext()

    def generate_missing(self, slot_indices: Sequence[int] | None = None) -> None:
        """Load the generator for `get_samples`."""
        image_count = len(self.slots if slot_indices is None else slot_indices)
        is_large = image_count >= LARGE_JOB_IMAGE_COUNT
        if image_count and (is_large or not self._loaded_generator.is_on_device):  # A Dataset calls this per sample.
            self.load_generator(image_count)

    def generate_pilot_samples(self, variants: Sequence[Variant]) -> list[Outcome]:
        self._rejections.clear_reasons()
        return self._get_outcomes(generate_in_memory(self._loaded_generator, variants))

    def get_samples(
        self, slot_indices: Sequence[int], sample_ids: Sequence[int] | None = None
    ) -> Iterator[OptionalSample]:
        """Yield the samples of these slots, and generate the next batch when the previous one is consumed."""
        positions = iter(self.slots.get_source_ordinals(slot_indices, sample_ids))
        while batch := list(itertools.islice(positions, self._loaded_generator.batch_size)):
            with self._loaded_generator.keep_loaded():
                self._loaded_generator.load()
                samples = self._generate_batch(batch)
            yield from samples

    def find_missing(self, positions: Sequence[SourceOrdinal]) -> list[Variant]:
        self._load_rejections(())
        return self.find_candidates(positions)

    def _find_candidate_indices(self, positions: Sequence[SourceOrdinal]) -> list[int]:
        return find_online_candidates(positions, self._rejections)

    def _generate_batch(self, positions: Sequence[SourceOrdinal]) -> list[OptionalSample]:
        samples: dict[Variant, GeneratedSample] = {}

        def generate_samples(variants: Sequence[Variant]) -> dict[Variant, GeneratedSample]:
            samples.update(new_samples := generate_in_memory(self._loaded_generator, variants))
            failures = get_failure_reasons(self.pool, new_samples)
            if failures and self.stats.failed_count >= self.stats.generated_count + MAX_EXCESS_FAILURES:
                raise MostlyFailedError(failures)
            return new_samples

        self._rejections.clear_reasons()
        self._warn_of_shortfall(self._run_selection_loop(positions, generate_samples).sources_with_shortfall)
        selected = map(samples.get, self.find_candidates(positions))
        return [sample if sample and not sample.sample.failure_reason else None for sample in selected]
