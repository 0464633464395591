"""The typed form of `Sample.notes`. Only this module knows the keys under which the results of checks are stored."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from pycocotools import mask as coco_mask

from lightning_synth.data import Record
from lightning_synth.data.masks import to_rle

_OBJECT_STATES = ("confirmed", "copied", "crowd")
_STORED_KEYS = {
    "prompt": "prompt",
    "object_states": "objects",
    "copy_causes": "copy_causes",
    "copied_boxes": "copied_boxes",
    "copied_fraction": "copied_share",
    "rectified_fraction": "rectified_share",
    "rectified_rle": "rectified",
}


@dataclass(frozen=True, slots=True)
class SampleMetadata:
    """What a generator reports about a sample. A field is None where it reports nothing."""

    prompt: str | None = None
    object_states: Sequence[str] | None = None
    """For each box, `confirmed`, `copied` or `crowd`."""
    copy_causes: Sequence[str | None] | None = None
    """For each box, why the final check copied it from the source image."""
    copied_boxes: Sequence[Sequence[float]] | None = None
    """The XYXY boxes of the regions that were copied from the source image."""
    copied_fraction: float | None = None
    """The fraction of the image's area that was copied from the source image."""
    rectified_fraction: float | None = None
    """The fraction of the latent cells that were rectified."""
    rectified_rle: Any = None
    """The mask of the rectified latent cells, in COCO's run-length encoding."""
    notes: Mapping[str, Any] = field(default_factory=dict)
    """The notes that `from_notes` decoded, including the keys that have no field."""

    @classmethod
    def from_notes(cls, notes: object, record: Record | None = None) -> Self:
        """Decode `notes`. Any generator may use these keys, so a value of another type or range is ignored.

        Args:
            notes: A sample's `notes`.
            record: The sample's labels. If it is given, a list without one entry for each box is ignored too.
        """
        notes = notes if isinstance(notes, dict) else {}
        values = {name: notes.get(key) for name, key in _STORED_KEYS.items()}
        states = _parse_per_box_list(values["object_states"], record)
        return cls(
            prompt=values["prompt"] if isinstance(values["prompt"], str) else None,
            object_states=states if states and all(state in _OBJECT_STATES for state in states) else None,
            copy_causes=_parse_per_box_list(values["copy_causes"], record),
            copied_boxes=_parse_boxes(values["copied_boxes"]),
            copied_fraction=_parse_fraction(values["copied_fraction"]),
            rectified_fraction=_parse_fraction(values["rectified_fraction"]),
            rectified_rle=values["rectified_rle"],
            notes=notes,
        )

    def to_notes(self) -> dict[str, Any]:
        """Return the fields that are set, under their stored keys."""
        return {key: value for name, key in _STORED_KEYS.items() if (value := getattr(self, name)) is not None}

    @property
    def copied_count(self) -> int:
        return (self.object_states or ()).count("copied")

    @property
    def confirmed_count(self) -> int:
        return (self.object_states or ()).count("confirmed")

    @property
    def checked_count(self) -> int:
        return self.copied_count + self.confirmed_count

    @property
    def other_notes(self) -> dict[str, Any]:
        return {key: value for key, value in self.notes.items() if key not in _STORED_KEYS.values()}

    def decode_rectified_cells(self) -> np.ndarray | None:
        """Return the boolean grid of latent cells, or None if no valid mask is recorded."""
        match self.rectified_rle:
            case {"size": [int(rows), int(columns)]} as encoded if rle := to_rle(encoded, (columns, rows)):
                return np.asarray(coco_mask.decode(rle), bool)
        return None


@dataclass(frozen=True)
class CheckResult:
    """The complete result of the final check of one sample. See `SampleMetadata` for the fields."""

    object_states: Sequence[str]
    copy_causes: Sequence[str | None]
    copied_boxes: Sequence[Sequence[float]] = ()
    copied_fraction: float = 0.0

    @classmethod
    def from_notes(cls, notes: Mapping[str, Any], record: Record | None = None) -> Self | None:
        """Return the result in `notes`, or None if it is incomplete or describes other boxes than those of `record`."""
        metadata = SampleMetadata.from_notes(notes, record)
        if metadata.copy_causes is None or metadata.copied_boxes is None or metadata.copied_fraction is None:
            return None
        return cls(metadata.object_states or (), metadata.copy_causes, metadata.copied_boxes, metadata.copied_fraction)

    def to_notes(self) -> dict[str, Any]:
        return SampleMetadata(
            object_states=list(self.object_states),
            copy_causes=list(self.copy_causes),
            copied_boxes=list(map(list, self.copied_boxes)),
            copied_fraction=round(self.copied_fraction, 4),
        ).to_notes()


def _parse_per_box_list(value: object, record: Record | None) -> list[Any] | None:
    return value if isinstance(value, list) and (record is None or len(value) == len(record.boxes)) else None


def _parse_boxes(value: object) -> list[Any] | None:
    with suppress(TypeError, ValueError):
        if isinstance(value, list) and (not value or np.array(value, float).shape[1:] == (4,)):
            return value
    return None


def _parse_fraction(value: object) -> float | None:
    return value if isinstance(value, int | float) and 0 <= value <= 1 else None
