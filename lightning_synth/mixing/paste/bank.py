"""The settings of pasting, and the bank of objects that it samples from."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lightning_synth.data import Record
from lightning_synth.data.images import compute_downscaled_size
from lightning_synth.data.instances import (
    Instance,
    collect_object_statistics,
    compute_mean_side,
    find_neighbors,
    has_mask,
)
from lightning_synth.errors import PoolError, require, require_count, require_range
from lightning_synth.generation import DiskCache, Generator, Source, compute_digest, to_model_name
from lightning_synth.generation.protocol import apply_annotations
from lightning_synth.mixing.images import (
    LabeledImage,
    compute_bounding_box,
    decode_pixels,
    get_box_window,
    read_pixels,
    to_array,
)
from lightning_synth.mixing.paste.generators import InstanceMasks, NewObjects
from lightning_synth.mixing.paste.new_objects import NewObjectSet, build_class_sources
from lightning_synth.mixing.pilot import generate_missing_with_pilot
from lightning_synth.mixing.slots import Slots
from lightning_synth.mixing.synthetic import Mode, SyntheticSet
from lightning_synth.perception import Detector, Segmenter
from lightning_synth.pool import PoolDirectory

_CACHE_NAME = "cut-outs-3"  # increment the version when the result of `extract_cutout` changes
_MIN_SCALE, _MAX_SCALE = 0.75, 1.33  # for a real object, which would otherwise be visibly too sharp or too blurred


@dataclass(eq=False)
class Paste:
    """Pastes objects at random positions as each training image loads. Their sizes and counts follow the data's.

    Args:
        new_objects: The number of objects to generate for each class, in addition to the real ones.
        generator: Generates the new objects from crops of the real ones. By default `BOB`, with ReCon's model.
        detector: Verifies the class of each new object. By default ReCon's detector.
        segmenter: Segments the objects that have no mask. Without one, real objects are pasted as whole boxes, and
            new objects are segmented by ReCon's segmenter.
        class_weights: The relative frequency with which each class is pasted, by name. An omitted class is never
            pasted. The default weight is the inverse square root of a class's object count, which favors rare classes.
        probability: The probability that an image receives any objects.
        max_objects: The maximum number of objects pasted into one image.

    Raises:
        SettingError: If an argument is out of range.

    Example:
        >>> paste = Paste(class_weights={"crack": 3, "dent": 1}, max_objects=4)
        >>> data = SyntheticCocoDataModule("data/coco", expansion=1, paste=paste)
    """

    new_objects: int = 0
    generator: Generator | None = None
    detector: str | Detector | Path | None = None
    segmenter: str | Segmenter | Path | None = None
    class_weights: dict[str, float] | None = None
    probability: float = 0.9
    max_objects: int = 8

    def __post_init__(self) -> None:
        self.detector, self.segmenter = to_model_name(self.detector), to_model_name(self.segmenter)
        self.validate()

    def validate(self) -> None:
        for name in ("new_objects", "probability", "max_objects"):
            require(getattr(self, name) is not None, f"Paste's `{name}` is None. Give a number.")
        require(
            isinstance(self.class_weights, Mapping | None),
            f"`class_weights` is {self.class_weights!r}. Give a mapping from class name to weight.",
        )
        require_count("new_objects", self.new_objects, 0)
        require_range("probability", self.probability, 0, 1)
        require_count("max_objects", self.max_objects, 1, 100)
        for name, weight in (self.class_weights or {}).items():
            require_range(f"class_weights[{name!r}]", weight, 0)


class Cutout(NamedTuple):
    """An object that was sampled for pasting."""

    label: int
    pixels: np.ndarray
    """(H, W, 4) uint8, with the mask as the alpha channel."""
    relative_size: float
    """The longer side after pasting, divided by `compute_mean_side` of the target image."""
    is_box: bool
    """Whether the object was cut out by its box, because it has no mask."""
    instance: Instance | None = None
    """The real object, or None for a generated one."""
    box_offsets: Sequence[float] = (0, 0, 0, 0)
    """From the edges of `pixels` to the object's subpixel XYXY box, in fractions of the width and height."""


class ObjectBank:
    """The real and generated objects that can be pasted.

    It keeps no pixels in memory. An object is cut out when it is first sampled, and then read from the host cache.
    """

    def __init__(
        self,
        paste: Paste,
        generator: NewObjects | None,
        records: Sequence[Record],
        directory: PoolDirectory,
        mode: Mode,
        max_size: int | None,
    ) -> None:
        self.probability, self.max_objects, self.max_size = paste.probability, paste.max_objects, max_size
        self.class_names = class_names = directory.class_names
        statistics = collect_object_statistics(records, paste.segmenter is not None)
        self._relative_sizes, self._object_counts = statistics.relative_sizes, statistics.object_counts
        self.weights = _compute_class_weights(paste, records, class_names)
        self.instances = {label: members for label, members in statistics.instances.items() if self.weights[label]}
        all_instances = [instance for members in self.instances.values() for instance in members]
        source_records = list(dict.fromkeys(instance.record for instance in all_instances))
        self._record_keys = dict(
            zip(source_records, directory.hashes.hash_annotated_images(source_records), strict=True)
        )
        self._cache = DiskCache(_CACHE_NAME)

        # Each object is pasted many times, so it is stored in online mode too.
        storage_mode: Mode = "read_only" if mode == "read_only" else "cache"
        unmasked = {self._record_keys[record]: record for record, row in all_instances if not has_mask(record, row)}
        self.masks = _build_mask_set(paste, unmasked, directory, storage_mode)
        self._mask_slots = {key: slot for slot, key in enumerate(unmasked)}
        sources = build_class_sources(records, self.instances, class_names, directory.hashes) if generator else []
        sources = [source for source in sources if self.weights[source.record.label]]
        self.new_objects = _build_new_object_set(paste, generator, sources, directory, storage_mode)
        self._new_slot_ranges: dict[Any, range] = {
            source.record.label: range(index * paste.new_objects, (index + 1) * paste.new_objects)
            for index, source in enumerate(sources)
        }
        self._are_new_objects_boxes = bool(generator and generator.segmenter is None)
        self._mask_table = self.masks.table if self.masks else None
        self._new_table = self.new_objects.table if self.new_objects else None

        empty_labels = [label for label in np.flatnonzero(self.weights).tolist() if label not in self.instances]
        self.never_pasted = [] if generator else [class_names[label] for label in empty_labels]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"masks": None, "new_objects": None}  # workers need only the slot tables

    @property
    def sets(self) -> list[SyntheticSet]:
        return list(filter(None, [self.masks, self.new_objects]))

    def fill(self, new_objects: int | None = None) -> None:
        """Generate the missing masks, and up to `new_objects` objects of each class. All ranks must call this."""
        if self.masks:
            generate_missing_with_pilot(self.masks)
        if self.new_objects:
            generate_missing_with_pilot(self.new_objects, self.new_objects.slots.get_first_slots(new_objects))

    def get_new_object_slots(self, label: int) -> np.ndarray:
        """Return a slot for each distinct new object of a class."""
        if not (self._new_table and (slots := self._new_slot_ranges.get(label))):
            return np.zeros(0, int)
        variant_numbers, offsets = np.unique(
            self._new_table.variant_indices[slots.start : slots.stop], return_index=True
        )
        return slots.start + offsets[variant_numbers >= 0]

    def compute_class_probabilities(self) -> np.ndarray:
        """Return the probability that a pasted object has each class. All are 0 if there is nothing to paste."""
        is_available = np.zeros(len(self.weights), bool)
        is_available[list(self.instances)] = True
        if self._new_table:  # every class has the same number of slots
            is_ready = self._new_table.variant_indices.reshape(len(self._new_slot_ranges), -1) >= 0
            is_available[list(self._new_slot_ranges)] |= is_ready.any(1)
        return self.weights * is_available / (self.weights @ is_available or 1)

    def sample_cutouts(self, rng: np.random.Generator, is_empty: bool) -> list[Cutout]:
        """Sample the objects for one image. `is_empty` halves the probability, because detectors need negatives."""
        cumulative = np.cumsum(self.compute_class_probabilities())
        if rng.random() >= self.probability / (1 + is_empty) or not cumulative[-1]:
            return []
        count = min(_sample_value(self._object_counts, rng), self.max_objects)
        labels = np.searchsorted(cumulative, rng.random(count) * cumulative[-1], "right").tolist()
        return [cutout for label in labels if (cutout := self._sample_cutout(label, rng))]

    def _sample_cutout(self, label: int, rng: np.random.Generator) -> Cutout | None:
        instances, slots = self.instances.get(label, []), self.get_new_object_slots(label)
        size = _sample_value(self._relative_sizes[label], rng)
        if (index := int(rng.integers(len(instances) + len(slots)))) >= len(instances):
            pixels = self.load_new_object(slots[index - len(instances)])
            return None if pixels is None else Cutout(label, pixels, size, self._are_new_objects_boxes)
        instance = instances[index]
        if (pixels := self.load_real_object(instance)) is None:
            return None
        original_size = instance.longer_side / compute_mean_side(instance.record.frame)
        size = min(max(size, original_size * _MIN_SCALE), original_size * _MAX_SCALE)
        if has_mask(*instance) or (self._mask_table and not pixels[..., 3].all()):
            return Cutout(label, pixels, size, False, instance)
        return Cutout(label, pixels, size, True, instance, _compute_box_offsets(instance, pixels, self.max_size))

    def load_real_object(self, instance: Instance) -> np.ndarray | None:
        """Return a real object's RGBA pixels, or None if its neighbors cover too much of it."""
        key, table = self._record_keys[instance.record], self._mask_table
        stored = table.find(self._mask_slots[key]) if table and key in self._mask_slots else None

        def load_image() -> LabeledImage:
            record = apply_annotations(instance.record, stored and stored.annotations)
            return LabeledImage.from_record(read_pixels(instance.record, self.max_size), record, self.max_size)

        masks_hash = stored and compute_digest(stored.annotations)
        return self._get_or_extract_cutout(f"{key}/{masks_hash}/{self.max_size}", instance.row, load_image)

    def load_new_object(self, slot: int) -> np.ndarray | None:
        """Return a generated object's RGBA pixels, or None if it was rejected after the slot was assigned."""
        assert self._new_table
        stored, directory = self._new_table.find(slot), self._new_table.pool.directory
        if stored and not stored.image:
            return None

        def load_image() -> LabeledImage:
            if stored and (data := stored.read()) and (pixels := decode_pixels(data)) is not None:
                return LabeledImage.from_record(pixels, apply_annotations(Record(Path()), stored.annotations))
            if stored:
                stored.mark_for_verification()
            raise PoolError(f"A new object in {directory} is corrupt. Run again with mode='cache' to regenerate it.")

        return self._get_or_extract_cutout(compute_digest(stored and stored[1:]), 0, load_image)

    def _get_or_extract_cutout(self, key: str, row: int, load_image: Callable[[], LabeledImage]) -> np.ndarray | None:
        # An entry is the height followed by the raw pixels, because decoding would take longer than pasting.
        if not (data := self._cache.get(f"{key}/{row}")):
            pixels = extract_cutout(load_image(), row)
            data = bytes(4) if pixels is None else len(pixels).to_bytes(4) + pixels.tobytes()
            self._cache.store(f"{key}/{row}", data)
        height = int.from_bytes(data[:4])
        return np.frombuffer(data, np.uint8, offset=4).reshape(height, -1, 4) if height else None


def extract_cutout(image: LabeledImage, row: int) -> np.ndarray | None:
    """Return an object as RGBA with a binary alpha that excludes its neighbors, or None if under half of it remains."""
    boxes = image.record.boxes
    window = get_box_window(boxes[row])
    mask = image.compute_mask(row)[window].copy()
    full_area, by_mask = mask.sum(), not mask.all()
    for neighbor in find_neighbors(boxes, row, by_mask):
        mask &= ~image.compute_mask(neighbor)[window]
    if mask.sum() < full_area / 2:
        return None
    return np.dstack([to_array(image.pixels)[window], mask * np.uint8(255)])[get_box_window(compute_bounding_box(mask))]


def _compute_box_offsets(instance: Instance, pixels: np.ndarray, max_size: int | None) -> Sequence[float]:
    """Return `Cutout.box_offsets`. A cutout has whole pixels, so it can be up to two pixels wider than its box."""
    frame = instance.record.frame
    box = instance.record.boxes[instance.row] * np.divide(compute_downscaled_size(frame, max_size) * 2, frame * 2)
    rows, columns = get_box_window(box)
    height, width = pixels.shape[:2]
    if (height, width) != (rows.stop - rows.start, columns.stop - columns.start):  # a neighbor was cut away
        return 0, 0, 0, 0
    margins = box - [columns.start, rows.start, columns.stop, rows.stop]
    return (margins.round(2).clip([0, 0, -1, -1], [1, 1, 0, 0]) / [width, height, width, height]).tolist()


class _MaskSet(SyntheticSet):
    """The segmenter's masks for real images. Segmentation is deterministic, so each image has one variant."""

    is_refreshable = has_new_images = False


def _build_mask_set(
    paste: Paste, records: Mapping[str, Record], directory: PoolDirectory, mode: Mode
) -> SyntheticSet | None:
    if paste.segmenter is None or not records:
        return None
    slots = Slots([Source(key, [record]) for key, record in records.items()], [1] * len(records))
    return _MaskSet(InstanceMasks(paste.segmenter), slots, {"classes": directory.class_names}, directory, mode)


def _build_new_object_set(
    paste: Paste, generator: NewObjects | None, sources: Sequence[Source], directory: PoolDirectory, mode: Mode
) -> NewObjectSet | None:
    if not (generator and sources):
        return None
    task = {"classes": directory.class_names, "shots": compute_digest([source.key for source in sources])}
    return NewObjectSet(generator, Slots(sources, [paste.new_objects] * len(sources)), task, directory, mode)


def _compute_class_weights(paste: Paste, records: Sequence[Record], class_names: Sequence[str]) -> np.ndarray:
    labels = np.concatenate([record.labels[~record.crowd] for record in records])
    counts = np.bincount(labels, minlength=len(class_names))
    if paste.class_weights is None:
        return (counts > 0) / np.sqrt(counts.clip(1))
    unknown = [name for name in paste.class_weights if name not in class_names]
    require(not unknown, f"`class_weights` names {unknown}, but the classes are {list(class_names)}. Correct it.")
    weights = (counts > 0) * np.array([paste.class_weights.get(name, 0) for name in class_names], float)
    require(
        weights.any(),
        f"class_weights={paste.class_weights!r} has no positive weight for a class with training objects. Add one.",
    )
    return weights


def _sample_value(values: np.ndarray, rng: np.random.Generator) -> Any:
    return values[rng.integers(len(values))].item()
