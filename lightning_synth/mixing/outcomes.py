"""The outcomes of a pilot's samples, and for each class how many objects were confirmed, copied or rejected."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from lightning_synth.data import Record
from lightning_synth.generation.metadata import SampleMetadata
from lightning_synth.mixing.images import get_box_window
from lightning_synth.pool import GeneratedSample, Pool, StoredSample, Variant

BAD_MASK_REASON = "the mask does not fit the object"

_PROMPT_HINT = "describe the class in plain words with `class_prompts`"
_COPY_DIAGNOSES = {  # Maps each of `SampleMetadata.copy_causes` to an explanation and a hint.
    "small": ("the objects are too small to generate", "raise `resolution`, or rely on `paste` for them"),
    "unseen": ("the detector misses them in your real images too", f"{_PROMPT_HINT}, or give a `detector` for it"),
    "outline": ("their generated shapes do not fit their masks", "raise the ControlNet's scale, or train on boxes"),
    "covered": ("they lie under other objects that were copied", "fix the classes that they overlap"),
}
_DEFAULT_COPY_DIAGNOSIS = (
    "the detector did not find them in the generated image",
    f"{_PROMPT_HINT}, or fine-tune with `lightning-synth adapt`",
)
_FAILURE_HINT = "check the generator's model and prompts"
_UNCONFIRMED_HINT = f"{_PROMPT_HINT}, let the generator fine-tune, or give Paste a `detector` that knows it"
_BAD_MASK_HINT = "give Paste another `segmenter`, or a `detector` whose boxes fit the objects"
_REJECTION_HINT = "look at the saved images, and relax `keep` or the generator's check if they are good"

_PIXEL_TOLERANCE = 6  # In gray levels. JPEG noise stays below it.
_THUMBNAIL_SIZE = 128, 128
_NEAR_COPY_PIXEL_FRACTION = 0.95


@dataclass(frozen=True)
class Outcome:
    """The result of generating and filtering one sample. It has either a `record` or a `failure_reason`."""

    variant: Variant
    record: Record | None = None
    notes: dict[str, Any] = field(default_factory=dict)
    failure_reason: str | None = None
    rejection_reason: str | None = None
    file_size: int = 0

    @classmethod
    def from_sample(
        cls, pool: Pool, variant: Variant, sample: StoredSample | GeneratedSample, reason: str | None
    ) -> Self:
        """Build the outcome of a sample that the filters rejected for `reason`, or accepted if that is None."""
        if isinstance(sample, StoredSample):
            stored = pool.read_sample_metadata(variant)
            notes, failure_reason, file_size = stored.get("notes", {}), stored.get("failed"), stored.get("bytes", 0)
        else:
            notes, failure_reason, file_size = sample.sample.notes, sample.sample.failure_reason, 0
        if failure_reason:
            return cls(variant, failure_reason=failure_reason)
        return cls(variant, sample.to_record(variant.source.record), notes, None, reason, file_size)

    def is_near_copy(self) -> bool:
        """Return whether the sample has its source's labels and nearly its pixels, both overall and in the boxes."""
        source = self.variant.source.record
        if not (self.record and len(source.boxes) and self.record.boxes is source.boxes):
            return False
        pixels, source_pixels = (np.asarray(record.load(_THUMBNAIL_SIZE), int) for record in (self.record, source))
        is_unchanged = np.abs(pixels - source_pixels).max(2) <= _PIXEL_TOLERANCE
        boxes = source.boxes * np.divide(_THUMBNAIL_SIZE * 2, source.frame * 2)
        is_unchanged_in_boxes = np.concatenate([is_unchanged[get_box_window(box)].ravel() for box in boxes])
        return bool(min(is_unchanged.mean(), is_unchanged_in_boxes.mean()) >= _NEAR_COPY_PIXEL_FRACTION)


@dataclass(frozen=True)
class ClassOutcome:
    """The fractions of a class's objects, or in classification of its images. An unchecked one is in no fraction."""

    name: str
    count: int
    confirmed: float
    copied: float
    rejected: float
    cause: str | None
    """The most common reason for a copy or a rejection."""
    remedy: str | None
    """What to change to remove `cause`."""


class _ObjectOutcome(NamedTuple):
    label: int
    state: str
    diagnosis: tuple[str, str] | None
    """The cause and the hint, for a copied or rejected object."""


def summarize_by_class(
    outcomes: Sequence[Outcome], class_names: Sequence[str], is_filtered: bool
) -> list[ClassOutcome]:
    """Return a row for each class in `outcomes`. With `is_filtered`, an accepted class image counts as confirmed."""
    objects_by_label = defaultdict(list)
    for outcome in outcomes:
        for item in _iterate_object_outcomes(outcome, is_filtered):
            objects_by_label[item.label].append(item)
    rows = []
    for label, objects in sorted(objects_by_label.items()):
        state_counts = Counter(item.state for item in objects)
        diagnosis_counts = Counter(item.diagnosis for item in objects if item.diagnosis)
        fractions = {state: state_counts[state] / len(objects) for state in ("confirmed", "copied", "rejected")}
        cause, hint = diagnosis_counts.most_common(1)[0][0] if diagnosis_counts else (None, None)
        rows.append(ClassOutcome(class_names[label], len(objects), **fractions, cause=cause, remedy=hint))
    return rows


def _iterate_object_outcomes(outcome: Outcome, is_filtered: bool) -> Iterator[_ObjectOutcome]:
    record = outcome.record or outcome.variant.source.record
    metadata = SampleMetadata.from_notes(outcome.notes, record)
    rejection = _diagnose_rejection(outcome, metadata)
    if record.label is not None:
        yield _ObjectOutcome(record.label, "rejected" if rejection else "confirmed" if is_filtered else "", rejection)
        return
    for row in np.flatnonzero(~record.crowd).tolist():
        state = metadata.object_states[row] if metadata.object_states else ""
        cause = str(metadata.copy_causes[row]) if metadata.copy_causes else ""
        copy_diagnosis = _COPY_DIAGNOSES.get(cause, _DEFAULT_COPY_DIAGNOSIS) if state == "copied" else None
        yield _ObjectOutcome(int(record.labels[row]), "rejected" if rejection else state, rejection or copy_diagnosis)


def _diagnose_rejection(outcome: Outcome, metadata: SampleMetadata) -> tuple[str, str] | None:
    if outcome.failure_reason:
        return outcome.failure_reason, _FAILURE_HINT
    if unconfirmed_reason := metadata.notes.get("unconfirmed"):
        return str(unconfirmed_reason), _BAD_MASK_HINT if unconfirmed_reason == BAD_MASK_REASON else _UNCONFIRMED_HINT
    return (outcome.rejection_reason, _REJECTION_HINT) if outcome.rejection_reason else None
