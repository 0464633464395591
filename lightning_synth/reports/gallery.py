"""The images of a report: sources with their variants, and the objects and results of pasting."""

import base64
import io
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps
from scipy.ndimage import binary_erosion
from torchvision.transforms.v2.functional import pil_to_tensor

from lightning_synth.data import Record
from lightning_synth.data.images import Size, compute_downscaled_size, resize_image
from lightning_synth.generation import DistributedContext, Source
from lightning_synth.mixing.images import LabeledImage, to_array
from lightning_synth.mixing.paste import ObjectBank
from lightning_synth.mixing.paste.bank import extract_cutout
from lightning_synth.mixing.records import retry_composite
from lightning_synth.rejections import MANUAL_REJECTION_REASON
from lightning_synth.reports.pool_summary import SampleEntry, summarize_pool
from lightning_synth.reports.similarity import get_real_records

_MAX_SHOTS_PER_CARD = 4
_MAX_VARIANTS_PER_CARD = 5
_MAX_BOXES_PER_THUMBNAIL = 300
_THUMBNAIL_SIDE = 384
_MAX_LOSSLESS_SIDE = 128
_CUTOUT_SIDE = 64
_CUTOUTS_PER_CLASS = 4  # of real objects, and of rejected new objects
_MAX_ACCEPTED_CUTOUTS = 500  # of accepted new objects, divided among the classes


class Box(NamedTuple):
    rectangle: list[float]
    """Left, top, width and height, in percent of the image."""
    label: int = 0
    state: str = ""
    """The box's CSS class."""


class Thumbnail(NamedTuple):
    """An embedded image with its overlays."""

    uri: str
    size: tuple[int, int]
    boxes: list[Box]
    copied_boxes: Sequence[Box] = ()
    rectified_mask_uri: str | None = None


class Card(NamedTuple):
    """A source's real images and some of its variants."""

    record: Record
    real: list[Thumbnail]
    variants: list[tuple[SampleEntry, Thumbnail]]


class CutoutThumbnail(NamedTuple):
    uri: str
    entry: SampleEntry | None = None
    """The sample, for a generated object."""


class PasteClassRow(NamedTuple):
    name: str
    probability: float
    instance_count: int
    generated_count: int
    accepted_count: int
    top_rejection_reason: str
    cutouts_by_heading: dict[str, list[CutoutThumbnail]]


class PasteSection(NamedTuple):
    has_new_objects: bool
    classes: list[PasteClassRow]
    composites: list[Thumbnail]
    entries: list[SampleEntry]
    """All stored new objects, accepted or rejected."""


def build_cards(entries: Iterable[SampleEntry], source_count: int) -> list[Card]:
    """Return a card for each of the first `source_count` sources in `entries`, with its first variants there."""
    groups: dict[Source, list[SampleEntry]] = {}
    for entry in entries:
        if entry.source in groups or len(groups) < source_count:
            groups.setdefault(entry.source, []).append(entry)
    cards = []
    for source, group in groups.items():
        records = get_real_records(source)[:_MAX_SHOTS_PER_CARD]
        real = [_build_thumbnail(record.thumbnail(_THUMBNAIL_SIDE), record) for record in records]
        variants = [(entry, _build_variant_thumbnail(entry)) for entry in group[:_MAX_VARIANTS_PER_CARD]]
        cards.append(Card(source.record, real, variants))
    return cards


def build_paste_section(bank: ObjectBank, train: Sequence[Record], composite_count: int) -> PasteSection:
    """Describe each class's objects, and paste into `composite_count` images. Only stored objects are used."""
    for synthetic_set in bank.sets:
        if synthetic_set.pool.directory.is_dir():
            synthetic_set.open(DistributedContext())
            synthetic_set.select_stored()
    summary = summarize_pool(bank.new_objects) if bank.new_objects else None
    entries, entries_by_label = [*summary.accepted, *summary.rejected] if summary else [], defaultdict(list)
    for entry in entries:
        if entry.rejection_reason != MANUAL_REJECTION_REASON and (cause := entry.metadata.notes.get("unconfirmed")):
            entry.rejection_reason = str(cause)
        entries_by_label[entry.source.record.label].append(entry)
    labels = np.flatnonzero(bank.weights).tolist()
    max_accepted = max(_CUTOUTS_PER_CLASS, _MAX_ACCEPTED_CUTOUTS // max(len(labels), 1))
    rows = [_build_paste_row(bank, label, entries_by_label[label], max_accepted) for label in labels]
    composites = [_build_composite_thumbnail(bank, *pair) for pair in enumerate(train[:composite_count])]
    return PasteSection(bank.new_objects is not None, rows, composites, entries)


def _build_paste_row(bank: ObjectBank, label: int, entries: Sequence[SampleEntry], max_accepted: int) -> PasteClassRow:
    instances, accepted = bank.instances.get(label, []), [entry for entry in entries if not entry.rejection_reason]
    rejected = sorted(
        (entry for entry in entries if entry.rejection_reason),
        key=lambda entry: entry.rejection_reason != MANUAL_REJECTION_REASON,
    )
    reason_counts = Counter(str(entry.rejection_reason) for entry in rejected)
    real_pixels = [
        pixels for pixels in map(bank.load_real_object, instances[:_CUTOUTS_PER_CLASS]) if pixels is not None
    ]
    cutouts_by_heading = {
        "Real objects": [_build_cutout_thumbnail(Image.fromarray(pixels)) for pixels in real_pixels],
        "New objects": [_build_cutout_thumbnail(_load_cutout(entry), entry) for entry in accepted[:max_accepted]],
        "Rejected objects": [
            _build_cutout_thumbnail(entry.image_record.thumbnail(_CUTOUT_SIDE), entry)
            for entry in rejected[:_CUTOUTS_PER_CLASS]
        ],
    }
    return PasteClassRow(
        name=bank.class_names[label],
        probability=bank.compute_class_probabilities()[label],
        instance_count=len(instances),
        generated_count=len(entries),
        accepted_count=len(accepted),
        top_rejection_reason=max(reason_counts, key=reason_counts.__getitem__, default=""),
        cutouts_by_heading=cutouts_by_heading,
    )


def _load_cutout(entry: SampleEntry) -> Image.Image:
    image = entry.image_record.thumbnail(max(entry.record.frame))
    pixels = extract_cutout(LabeledImage.from_record(pil_to_tensor(image), entry.record), 0)
    return image if pixels is None else Image.fromarray(pixels)


def _build_cutout_thumbnail(image: Image.Image, entry: SampleEntry | None = None) -> CutoutThumbnail:
    return CutoutThumbnail(_encode_data_uri(ImageOps.contain(image, (_CUTOUT_SIDE, _CUTOUT_SIDE)), "png"), entry)


def _build_composite_thumbnail(bank: ObjectBank, index: int, record: Record) -> Thumbnail:
    composite, _ = retry_composite(record, bank, (index, 0))
    if not composite:
        return _build_thumbnail(record.thumbnail(_THUMBNAIL_SIDE), record)
    states = ["pasted" if is_pasted else "" for is_pasted in composite.image.is_pasted]
    return _build_thumbnail(Image.fromarray(to_array(composite.image.pixels)), composite.image.record, states)


def _build_variant_thumbnail(entry: SampleEntry) -> Thumbnail:
    image, metadata = entry.image_record.thumbnail(_THUMBNAIL_SIDE), entry.metadata
    copied_rectangles = _convert_to_percent(
        np.reshape(metadata.copied_boxes or [], (-1, 4)).astype(float), entry.record.size or image.size
    )
    cells = metadata.decode_rectified_cells()
    return _build_thumbnail(image, entry.record, metadata.object_states)._replace(
        copied_boxes=list(map(Box, copied_rectangles)),
        rectified_mask_uri=None if cells is None else _encode_data_uri(_render_region_mask(cells), "png"),
    )


def _build_thumbnail(image: Image.Image, record: Record, states: Sequence[str] | None = None) -> Thumbnail:
    states = states or ["crowd" if crowd else "" for crowd in record.crowd]
    boxes = list(map(Box, _convert_to_percent(record.boxes, record.size or image.size), record.labels.tolist(), states))
    downscaled = resize_image(image, compute_downscaled_size(image.size, _THUMBNAIL_SIDE))
    uri = _encode_data_uri(downscaled, "png" if max(downscaled.size) <= _MAX_LOSSLESS_SIDE else "jpeg")
    return Thumbnail(uri, image.size, boxes)


def _render_region_mask(cells: np.ndarray) -> Image.Image:
    """Return a mask that is opaque on the region's border and translucent inside, so that the image stays visible."""
    scale = max(_THUMBNAIL_SIDE // 2 // max(cells.shape), 1)
    region = cells.repeat(scale, 0).repeat(scale, 1)
    alpha = (255 * region - 215 * binary_erosion(region, iterations=2)).astype(np.uint8)
    return Image.fromarray(np.dstack([alpha, alpha]))


def _convert_to_percent(boxes: np.ndarray, image_size: Size) -> list[list[float]]:
    """Convert XYXY boxes in pixels to `Box.rectangle` values."""
    corners = 100 * boxes[:_MAX_BOXES_PER_THUMBNAIL].astype(float) / (image_size * 2)
    return np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]]).round(2).tolist()


def _encode_data_uri(image: Image.Image, format: str) -> str:
    buffer = io.BytesIO()
    image.save(buffer, format, quality=80)
    return f"data:image/{format};base64,{base64.b64encode(buffer.getvalue()).decode()}"
