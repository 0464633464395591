"""Records in a few flat arrays, for loader workers.

Reading a Python object writes its reference count, so copy-on-write would duplicate every record in each forked worker.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from lightning_synth.data import Record
from lightning_synth.data.parsing import LazySegmentations

_BOX_FIELDS = ("boxes", "labels", "crowd", "areas")
_NO_LABEL = -1


class PackedRecords:
    """The fields that examples need: no captions, and segmentations only with `masks`. Images must be on disk."""

    def __init__(self, records: Sequence[Record], masks: bool) -> None:
        files = [str(record.file) for record in records]
        self._files = "".join(files)
        self._rows = np.array(
            [
                (record.image_id, *(record.size or (0, 0)), _NO_LABEL if record.label is None else record.label)
                for record in records
            ]
        )
        lengths = [(len(file), len(record.labels)) for file, record in zip(files, records, strict=True)]
        self._offsets = np.cumsum([(0, 0), *lengths], axis=0)
        self._columns = [np.concatenate([getattr(record, name) for record in records]) for name in _BOX_FIELDS]
        self._value_ranges = np.array([record.value_range or (0, 0) for record in records], float)
        segmentations = [_encode_json(record.segmentations) if masks else b"" for record in records]
        self._segmentations = b"".join(segmentations)
        self._segmentation_offsets = np.cumsum([0, *map(len, segmentations)])

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Record:
        index = range(len(self))[index]
        image_id, width, height, label = self._rows[index].tolist()
        characters, rows = map(slice, *self._offsets[index : index + 2].tolist())
        boxes, labels, crowd, areas = (column[rows] for column in self._columns)
        file, size = Path(self._files[characters]), (width, height) if width else None
        low, high = self._value_ranges[index].tolist()
        label, value_range = None if label == _NO_LABEL else label, (low, high) if low < high else None
        text = self._segmentations[slice(*self._segmentation_offsets[index : index + 2].tolist())]
        segmentations = LazySegmentations(tuple(msgspec.json.decode(text, type=list[msgspec.Raw]))) if text else ()
        return Record(
            file, image_id, size, boxes, labels, crowd, areas, segmentations, label=label, value_range=value_range
        )


def _encode_json(segmentations: Sequence[Any]) -> bytes:
    entries = segmentations.entries if isinstance(segmentations, LazySegmentations) else segmentations
    return msgspec.json.encode(list(entries)) if entries else b""
