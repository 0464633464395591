"""Windows in which the small objects of a large image are generated at full resolution."""

from dataclasses import dataclass, replace
from itertools import product
from typing import Self

import numpy as np
from PIL import Image

from lightning_synth.data import Record
from lightning_synth.data.images import Size
from lightning_synth.data.masks import encode_mask
from lightning_synth.diffusion.detail import is_upscaled, resample_image
from lightning_synth.generation import Sample, Source
from lightning_synth.generation.metadata import CheckResult
from lightning_synth.recon.final_check import MIN_BOX_AREA
from lightning_synth.recon.patches import add_opacity, rasterize_patches
from lightning_synth.recon.reference import Reference

_MIN_OBJECT_CELLS = 2
_BORDER_FRACTION = 1 / 16  # Of a window's side: the minimum distance from its objects to its edges.


@dataclass(frozen=True)
class Window:
    box: tuple[int, int, int, int]
    """XYXY in the source image."""
    objects: np.ndarray
    """The indices of the objects that are generated in it."""

    def to_source(self, key: str, reference: Reference) -> Source:
        """Return the window as a source. Its objects come first, and any other visible objects are marked as crowds."""
        record, (left, top, right, bottom) = reference.record, self.box
        size, offset = (right - left, bottom - top), np.array([left, top] * 2, np.float32)
        boxes = (record.boxes - offset).clip(0, np.array(size * 2, np.float32))
        visible = np.flatnonzero((boxes[:, 2:] - boxes[:, :2] >= 1).all(1))
        rows = np.concatenate([self.objects, np.setdiff1d(visible, self.objects)])
        masks: list = [None] * len(rows)
        for row, index in enumerate(self.objects):
            if record.segmentations and record.segmentations[index]:
                patch = reference.object_masks[index]
                moved = replace(patch, box=(patch.box * (record.frame * 2) - offset) / (size * 2))
                masks[row] = encode_mask(rasterize_patches([moved], size))
        window_record = Record(
            record.file,
            size=size,
            boxes=boxes[rows],
            labels=record.labels[rows],
            crowd=np.arange(len(rows)) >= len(self.objects),
            segmentations=masks,
            pixels=lambda: reference.image(record.frame).crop(self.box),
        )
        return Source(f"{key}/{self.box}", [window_record])

    def merge(self, sample: Sample, window_sample: Sample) -> Sample:
        """Paste `window_sample` into `sample`, whose image and notes are modified in place."""
        if window_sample.failure_reason:
            return replace(sample, rejected=window_sample.failure_reason)
        sample.image.paste(window_sample.image, self.box)
        result, window_result = CheckResult.from_notes(sample.notes), CheckResult.from_notes(window_sample.notes)
        assert result is not None
        assert window_result is not None
        states, causes = list(result.object_states), list(result.copy_causes)
        for row, index in enumerate(self.objects):
            states[index], causes[index] = window_result.object_states[row], window_result.copy_causes[row]
        boxes = (np.reshape(window_result.copied_boxes, (-1, 4)) + self.box[:2] * 2).astype(int).tolist()
        added_fraction = window_result.copied_fraction * float(
            np.prod(window_sample.image.size) / np.prod(sample.image.size)
        )
        fraction = min(result.copied_fraction + added_fraction, 1.0)
        sample.notes.update(CheckResult(states, causes, [*result.copied_boxes, *boxes], fraction).to_notes())
        sample.notes.setdefault("windows", []).append(list(self.box))
        return sample


@dataclass(frozen=True)
class Inpainting:
    """A window of a finished image, in which only the window's objects are generated again."""

    background: Image.Image
    opacity: Image.Image
    """The opacity of the newly generated pixels."""

    @classmethod
    def from_reference(cls, background: Image.Image, window: Reference) -> Self:
        opacity = np.zeros(background.size[::-1], np.uint8)
        for index in np.flatnonzero(~window.record.crowd).tolist():
            add_opacity(opacity, window.object_masks[index], margin=2)
        return cls(background, Image.fromarray(opacity))

    def apply(self, sample: Sample) -> Sample:
        """Return `sample` with its objects composited onto the background."""
        return replace(
            sample,
            image=Image.composite(resample_image(sample.image, self.background.size), self.background, self.opacity),
        )


def select_windows(record: Record, size: Size, cell: int, max_windows: int, seed: int) -> list[Window]:
    """Return up to `max_windows` windows of `size` around the objects that are too small at the working size.

    If more are needed, `seed` selects among them, so that each variant generates different objects.
    """
    if not is_upscaled(size, record.frame):
        return []
    sides, window_size = record.boxes[:, 2:] - record.boxes[:, :2], np.minimum(size, record.frame)
    is_small = (sides * size / record.frame < _MIN_OBJECT_CELLS * cell).any(1) & ~record.crowd
    fits = (sides <= (1 - 2 * _BORDER_FRACTION) * window_size - 2).all(1) & (sides.prod(1) >= MIN_BOX_AREA)
    windows = _cover_objects(record, np.flatnonzero(is_small & fits), window_size)
    if len(windows) <= max_windows:
        return windows
    counts = np.array([len(window.objects) for window in windows])
    selected = np.random.default_rng(seed).choice(len(windows), max_windows, replace=False, p=counts / counts.sum())
    return [windows[index] for index in selected]


def exclude_window_objects(windows: list[Window], reference: Reference) -> Reference:
    """Return `reference` with the objects of `windows` marked as crowds, so that they are not verified."""
    crowd = reference.record.crowd.copy()
    for window in windows:
        crowd[window.objects] = True
    return replace(reference, record=replace(reference.record, crowd=crowd))


def _cover_objects(record: Record, objects: np.ndarray, size: np.ndarray) -> list[Window]:
    """Cover `objects` greedily: of nine windows around the first remaining object, take the one with most objects."""
    windows, border, frame = [], _BORDER_FRACTION * size, np.array(record.frame)
    alignments = np.array(list(product((0.5, 0, 1), repeat=2)))
    while len(objects):
        boxes = record.boxes[objects]
        # Each box plus its border, clipped to the image.
        starts, ends = np.floor(boxes[:, :2] - border).clip(0), np.minimum(np.ceil(boxes[:, 2:] + border), frame)
        corners = (starts[0] + alignments * (ends[0] - size - starts[0])).round().clip(0, frame - size)
        contains = ((starts >= corners[:, None]) & (ends <= corners[:, None] + size)).all(2)
        best = contains.sum(1).argmax()
        left, top, right, bottom = np.concatenate([corners[best], corners[best] + size]).astype(int).tolist()
        windows.append(Window((left, top, right, bottom), objects[contains[best]]))
        objects = objects[~contains[best]]
    return windows
