"""The sources of Paste's new objects, and the limit on how often a class is generated."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from lightning_synth.data import Record
from lightning_synth.data.instances import Instance
from lightning_synth.generation import Source, compute_digest
from lightning_synth.mixing.slots import RetryLimit, SourceOrdinal
from lightning_synth.mixing.synthetic import SyntheticSet
from lightning_synth.pool import Hashes
from lightning_synth.pool.filtering import RejectionStore

_MAX_SHOTS = 16
_CROP_SCALE = 1.15  # The side of a shot, relative to the longer side of its object.
_TRIAL_SIZE = 32  # The number of images of a class that decide whether it is generated further.
_MIN_CONFIRMED_IN_TRIAL = 2
_MAX_ATTEMPTS_PER_OBJECT = 5


def build_class_sources(
    records: Sequence[Record], pasteable: Mapping[int, Sequence[Instance]], class_names: Sequence[str], hashes: Hashes
) -> list[Source]:
    """Return a source for each class, whose shots are crops of its largest objects.

    A class uses its `pasteable` instances, or all of its objects in `records` if it has none.
    """
    instances_by_label = defaultdict(list, {label: list(instances) for label, instances in pasteable.items()})
    for record in records:
        for row in np.flatnonzero(~record.crowd & ~np.isin(record.labels, list(pasteable))).tolist():
            instances_by_label[int(record.labels[row])].append(Instance(record, row))
    sources = []
    for label, instances in sorted(instances_by_label.items()):
        image_hashes = hashes.hash_images([instance.record for instance in instances])
        by_hash = {
            compute_digest(image_hash, instance.record.boxes[instance.row].tolist()): instance
            for image_hash, instance in zip(image_hashes, instances, strict=True)
        }
        shot_hashes = sorted(by_hash, key=lambda key: (-by_hash[key].longer_side, key))[:_MAX_SHOTS]
        shots = [_build_shot(by_hash[key], label) for key in shot_hashes]
        sources.append(Source(compute_digest(class_names[label], shot_hashes), shots, shot_hashes))
    return sources


class _NewObjectRetryLimit(RetryLimit):
    """Limits each class separately, and never stops the run: a class without new objects still has its real ones."""

    max_rejections_without_acceptance = max_pilot_rejection_rate = math.inf

    def get_variant_index_limit(self, rejections: RejectionStore, source: Source, required_count: int) -> float:
        attempt_count = len(rejections.reasons[source].keys() | rejections.manual_rejections.get(source, set()))
        return (
            _TRIAL_SIZE if attempt_count < _TRIAL_SIZE else max(_TRIAL_SIZE, _MAX_ATTEMPTS_PER_OBJECT * required_count)
        )

    def is_discarded(self, rejections: RejectionStore, source: Source) -> bool:
        """Return whether the class failed its trial. Its few accepted samples are then probably false positives."""
        reasons = rejections.reasons[source]
        return sum(not reasons.get(number) for number in range(_TRIAL_SIZE)) < _MIN_CONFIRMED_IN_TRIAL

    def describe_shortfall(self, source_names: str, is_read_only: bool) -> str:
        return (
            f"The detector confirms too few new objects of these classes: {source_names}. They get fewer than "
            "`new_objects`, or only their real objects. Describe them in the generator's `class_prompts`, let it "
            "fine-tune, or give Paste a `detector` that knows them. `lightning-synth report` shows the generated "
            "images, and whether the detector or the segmenter failed."
        )


class NewObjectSet(SyntheticSet):
    """The generated objects of `Paste`. Each source is a class, and only samples with a confirmed box are accepted."""

    requires_objects = True
    retry_limit = _NewObjectRetryLimit()

    def get_initial_positions(self, variant_count: int = 0) -> list[SourceOrdinal]:
        """Return the positions of `variant_count` times as many objects as are in use at a time."""
        return super().get_initial_positions(variant_count * max(self.slots.counts))

    def get_cycle_length(self, slot_count: int, max_variants: int | None) -> int:
        """Return the default length, because `max_variants` applies only to the synthetic images."""
        return super().get_cycle_length(slot_count, None)


def _build_shot(instance: Instance, label: int) -> Record:
    file = instance.record.file
    return Record(
        Path(file.parent, f"{file.name}#{instance.row}"), label=label, pixels=partial(_crop_instance, instance)
    )


def _crop_instance(instance: Instance) -> Image.Image:
    """Return a square crop around the object, clipped to the image."""
    box, frame = instance.record.boxes[instance.row], np.array(instance.record.frame)
    sides = np.minimum(math.ceil(_CROP_SCALE * instance.longer_side), frame)
    corner = ((box[:2] + box[2:] - sides) / 2).round().clip(0, frame - sides)
    return instance.record.load().crop(tuple(np.concatenate([corner, corner + sides]).astype(int).tolist()))
