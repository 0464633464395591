"""Turns a catalog into the images that train, validate and test, and checks a model's provenance against them.

The provenance, `trained_on`, lists the images that trained the model. It must not be evaluated on those, or generate
samples for a run that holds them out.
"""

# `inspect` must not import torch.
__lazy_modules__ = ["lightning_synth.perception.checkpoints"]

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from lightning_synth.data import Catalog, Record
from lightning_synth.data.images import has_transposed_orientation
from lightning_synth.data.record import SPLITS
from lightning_synth.errors import DataError, ModelError, PoolError, format_error
from lightning_synth.generation import ModelName, derive_seed
from lightning_synth.perception.checkpoints import read_weights_only
from lightning_synth.pool.hashes import Hashes, ImageIndex, get_path
from lightning_synth.splits.grouping import (
    Group,
    Groups,
    compute_divided_fraction,
    compute_draw_values,
    compute_user_keys,
    group_images,
)
from lightning_synth.splits.holdout import Holdout, count_classes
from lightning_synth.splits.manifest import Manifest, Side, lock_manifests
from lightning_synth.splits.migration import TrainingLog, is_first_release_pool
from lightning_synth.splits.near_duplicates import PairSearch

TRAINED_ON_KEY = "trained_on"
"""The key in a DataModule's checkpoint state and in an adapter's metadata. Its value is concatenated hash prefixes."""

_PREFIX_LENGTH = 16
_MAX_DIVIDED_FRACTION = 0.25


@dataclass(frozen=True, kw_only=True)
class SplitSettings:
    """The DataModule arguments that the splits depend on."""

    pool_dir: Path
    read_only: bool = False
    seed: int = 0
    val_fraction: float = 0.2
    groups: Groups | None = None
    root: Path | None = None
    """The directory that a `groups` pattern is relative to. By default it is the images' common directory."""
    shots: int | None = None
    train_fraction: float = 1.0
    imbalance: float | None = None
    trained_on: str = ""
    """A model's provenance, which may be the only record of a split that an earlier release drew."""


@dataclass(frozen=True)
class Splits:
    records: dict[str, list[Record]]
    """The real images of `train`, `val` and `test`."""
    excluded: list[Record]
    """The real images that are in no split because they would leak or repeat another. Unselected ones do not count."""
    warnings: list[str]
    index: ImageIndex

    def hash_images(self, records: Sequence[Record]) -> str:
        """Return the images' hashes in the form that checkpoints and adapters store."""
        return _encode_hashes(self.index.get_hash_pairs(records))


def split_dataset(catalog: Catalog, hashes: Hashes, settings: SplitSettings) -> Splits:
    """Remove leaks from the given splits, draw `val` if there is none, and select the training images.

    Random choices are recorded in the data set's manifest, and follow it from then on.

    Raises:
        DataError: If a class has fewer images than `shots`, or an image cannot be read.
        PoolError: If a manifest is invalid.
        SettingError: If `groups` is invalid, fails or matches no path.
    """
    index, warnings = ImageIndex(hashes), []
    records = {name: [record for record in catalog.splits.get(name, []) if not record.is_synthetic] for name in SPLITS}
    if synthetic_count := sum(map(len, catalog.splits.values())) - sum(map(len, records.values())):
        warnings.append(
            f"{synthetic_count:,} images are an export's synthetic ones, and are left out: only real images are read."
        )
    all_records = [record for name in SPLITS for record in records[name]]
    user_keys = (
        compute_user_keys(all_records, settings.groups, settings.root)
        if settings.groups is not None and all_records
        else {}
    )
    leaks, leak_warnings = _find_leaks(records["train"], records["val"] + records["test"], user_keys, index)
    warnings += leak_warnings
    train = [record for record in records["train"] if record not in leaks]
    sides: dict[Record, Side] = {}
    if train:
        splitter = _Splitter(catalog, train, index, replace(settings, val_fraction=0) if records["val"] else settings)
        train, sides = splitter.split(user_keys)
        warnings += splitter.warnings
    val = records["val"] or [record for record, side in sides.items() if side == "val"]
    excluded = [record for record in records["train"] if sides.get(record, "excluded") == "excluded"]
    if errors := list_load_errors(train + val + records["test"], index):
        warnings.append(f"{len(errors):,} images cannot be loaded, and `inspect` lists them. The first: {errors[0]}")
    return Splits(records | {"train": train, "val": val}, excluded, warnings, index)


def list_load_errors(records: Sequence[Record], index: ImageIndex) -> list[str]:
    """Return the error of each image that is corrupt, or does not have its annotated size."""
    errors = []
    for record, (width, height) in zip(records, index.get_fingerprints(records)["size"].tolist(), strict=True):
        is_transposed = record.size == (height, width) != (width, height) and not record.pixels
        if is_transposed and has_transposed_orientation(record.file):
            continue
        if not width or record.size not in (None, (width, height)):
            try:
                record.load((8, 8))
            except DataError as error:
                errors.append(str(error))
    return errors


def find_duplicates(queries: Sequence[Record], candidates: Sequence[Record], index: ImageIndex) -> dict[Record, Record]:
    """Map each query that is a copy or an augmented version of a candidate to that candidate."""
    if not queries or not candidates:
        return {}
    records = [*queries, *candidates]

    def compute() -> dict[str, np.ndarray]:
        search, is_query = PairSearch(records, index), np.arange(len(records)) < len(queries)
        return {
            "pairs": np.array(
                search.find_augmented_copies(is_query, ~is_query) + search.find_copies(is_query, ~is_query)
            )
        }

    pairs = index.get_or_compute(records, ["duplicates", len(queries)], compute)["pairs"].tolist()
    return {records[query]: records[candidate] for query, candidate in pairs}


def group_by_class(
    records: Sequence[Record], seed: int, content_hashes: Sequence[str]
) -> dict[int | None, list[Record]]:
    """Return each class's images in the order in which shots are selected."""
    order = {record: derive_seed("shots", seed, value) for record, value in zip(records, content_hashes, strict=True)}
    classes: dict[int | None, list[Record]] = {record.label: [] for record in records}
    for record in sorted(records, key=order.__getitem__):
        classes[record.label].append(record)
    return classes


class _Splitter:
    """Divides the training images of a catalog into `train` and a drawn `val`, and applies the selection settings."""

    def __init__(self, catalog: Catalog, records: list[Record], index: ImageIndex, settings: SplitSettings) -> None:
        self.warnings: list[str] = []
        self._class_names, self._index, self._settings = catalog.class_names, index, settings
        self._is_classification = catalog.task == "classification"
        self._class_shots = settings.shots if self._is_classification else None
        self._selects_subset = bool(settings.shots or settings.imbalance or settings.train_fraction < 1)
        self._content_hashes = dict(zip(records, index.hashes.hash_images(records), strict=True))
        self._records = self._list_distinct_images() if self._is_classification else records

    def split(self, user_keys: Mapping[Record, Hashable]) -> tuple[list[Record], dict[Record, Side]]:
        """Return the selected training images in order, and the side of every distinct image."""
        settings = self._settings
        if not (settings.val_fraction or self._selects_subset):
            return self._order_records(self._content_hashes, set()), dict.fromkeys(self._records, "train")
        groups = group_images(self._records, self._index, user_keys) if settings.val_fraction else []
        with lock_manifests(settings.pool_dir, settings.read_only):
            manifest = Manifest(settings.pool_dir, self._records, self._index)
            train, sides = self._split_by_manifest(manifest, groups)
            try:
                if not settings.read_only:
                    manifest.save()
            except PoolError as error:
                self.warnings.append(
                    f"The split is not recorded, so it can change when the files do. Cannot write {manifest.path}: "
                    f"{format_error(error.__cause__ or error)}. Choose a writable `pool_dir`."
                )
        return train, sides

    def _split_by_manifest(self, manifest: Manifest, groups: list[Group]) -> tuple[list[Record], dict[Record, Side]]:
        draw_name, recorded_sides = self._find_draw(manifest, groups)
        first_hashes = {record: entry.hashes[0] for record, entry in manifest.entries.items()}
        draw_values = compute_draw_values(groups, first_hashes, self._settings.seed)
        held_out: dict[Record, Side] = {}
        if groups:
            recorded_sides, held_out = self._draw(manifest, recorded_sides, first_hashes, draw_values)
        trained = {record for record, side in recorded_sides.items() if side == "train"}
        records = self._order_records(first_hashes, trained)
        candidates = [record for record in records if record not in held_out]
        if self._is_classification:
            train = self._select_per_class(candidates)
        else:
            # Images that were drawn but train come last. Checkpoints depend on this order.
            sampled_groups = [group for group, value in draw_values.items() if value < self._settings.val_fraction]
            restored_records = {record for group in sampled_groups if group.type == "still" for record in group.records}
            train = self._select_subset(sorted(candidates, key=restored_records.__contains__), manifest)
        trained.update(train if self._class_shots else candidates)
        manifest.set_sides(
            draw_name,
            {record: held_out.get(record, "train" if record in trained else "unused") for record in self._records},
        )
        sides = {record: manifest.entries[record].sides[draw_name] for record in records}
        val = [record for record, side in sides.items() if side == "val"]
        if groups and (labels := count_classes(train).keys() - count_classes(val).keys()):
            names = ", ".join(self._class_names[label] for label in sorted(labels))
            self.warnings.append(f"No image is left to validate these classes: {names}.")
        return train, sides

    def _draw(
        self,
        manifest: Manifest,
        recorded_sides: dict[Record, Side],
        first_hashes: Mapping[Record, str],
        draw_values: Mapping[Group, float],
    ) -> tuple[dict[Record, Side], dict[Record, Side]]:
        """Return `recorded_sides` with those of earlier releases, and the sides of the held-out images."""
        settings = self._settings

        def draw(sides: Mapping[Record, Side], correct_size: bool) -> dict[Record, Side]:
            records = self._order_records(first_hashes, {record for record in sides if sides[record] == "train"})
            return Holdout(records, draw_values, sides, settings.val_fraction, self._class_shots or 1).draw(
                correct_size
            )

        is_complete, is_released = len(recorded_sides) == len(self._records), False
        if settings.groups is None and (settings.trained_on or not recorded_sides):
            released_sides, is_released = self._read_released_sides(manifest, draw({}, False), draw_values)
            recorded_sides = recorded_sides | released_sides
        held_out = draw(recorded_sides, correct_size=not is_released)
        if not is_complete:  # Dividing a clip can separate copies, and grouping compares only the nearest neighbors.
            val = [record for record in self._records if held_out.get(record) == "val"]
            others = [record for record in self._records if record not in held_out]
            held_out |= dict.fromkeys(find_duplicates(val, others, self._index), "excluded")
        return recorded_sides, held_out

    def _read_released_sides(
        self, manifest: Manifest, original_sides: dict[Record, Side], groups: Mapping[Group, float]
    ) -> tuple[dict[Record, Side], bool]:
        """Return the sides that earlier releases recorded, and whether they drew a split of these images."""
        settings, hash_pairs = self._settings, self._index.get_hash_pairs(self._records)
        image_hashes = _encode_hashes(hash_pairs)
        trained = find_trained_images(settings.trained_on, self._records, image_hashes)
        # Earlier releases stored one hash for each image. A model with both was trained with a manifest.
        prefixes = set(_decode_hashes(settings.trained_on))
        has_both = any(
            pair[0] != pair[1] and prefixes.issuperset(_decode_hashes(_encode_hashes([pair]))) for pair in hash_pairs
        )
        if trained and not has_both and original_sides.keys().isdisjoint(trained):
            return dict.fromkeys(trained, "train"), True
        if self._find_draw(manifest, [])[1]:
            return {}, False
        if self._is_classification:
            key = [
                "classification",
                settings.seed,
                settings.val_fraction,
                settings.shots,
                float(settings.imbalance or 0),
            ]
        else:
            key = ["detection", settings.seed, settings.val_fraction, float(settings.train_fraction), settings.shots]
        log = TrainingLog(settings.pool_dir, key, self._content_hashes)
        sides = log.get_sides([*groups], original_sides, trains_on_all=not self._selects_subset)
        return sides, log.has_version or is_first_release_pool(settings.pool_dir, hash_pairs, not manifest.is_new)

    def _find_draw(self, manifest: Manifest, groups: list[Group]) -> tuple[str, dict[Record, Side]]:
        """Return the key of these settings' draw in the manifest, and the sides that it starts from."""
        name = f"seed={self._settings.seed} val_fraction={self._settings.val_fraction:g}"
        name += f" shots={self._class_shots}" if self._class_shots else ""
        if self._settings.groups is None or not groups:
            return name, manifest.get_sides(name)
        # A function has no stable name, so groupings are numbered, and the first draw that divides no group applies.
        # A new draw starts from a copy of one that divides only a few, as after an edit or an added near-duplicate.
        number, similar_sides = 1, dict[Record, Side]()
        while fraction := compute_divided_fraction(groups, sides := manifest.get_sides(f"{name} groups={number}")):
            number, similar_sides = number + 1, sides if fraction <= _MAX_DIVIDED_FRACTION else similar_sides
        return f"{name} groups={number}", sides or similar_sides

    def _list_distinct_images(self) -> list[Record]:
        distinct: dict[tuple[int | None, str], Record] = {}
        for record, content_hash in self._content_hashes.items():
            distinct.setdefault((record.label, content_hash), record)
        counts, min_count = Counter(label for label, _ in distinct), self._class_shots or 1
        for label, name in enumerate(self._class_names):
            if counts[label] < min_count:
                hint = f"lower shots={min_count}" if counts[label] else "remove the class"
                raise DataError(
                    f"The class {name!r} has {counts[label]} distinct training images, not {min_count}. Add images, "
                    f"or {hint}."
                )
        return list(distinct.values())

    def _order_records(self, hashes: Mapping[Record, str], trained: set[Record]) -> list[Record]:
        """Return classification images by class and in shot order, in which earlier shots come first."""
        if not self._is_classification:
            return self._records
        classes = group_by_class(self._records, self._settings.seed, [hashes[record] for record in self._records])
        records = [record for label in range(len(self._class_names)) for record in classes[label]]
        return (
            sorted(records, key=lambda record: (record.label, record not in trained)) if self._class_shots else records
        )

    def _select_per_class(self, records: list[Record]) -> list[Record]:
        classes: list[list[Record]] = [[] for _ in self._class_names]
        for record in records:
            classes[record.label or 0].append(record)
        sizes = [self._class_shots or len(images) for images in classes]
        if self._settings.imbalance:
            sizes = _compute_long_tail(sizes, self._settings.imbalance)
        return [record for images, size in zip(classes, sizes, strict=True) for record in images[:size]]

    def _select_subset(self, records: list[Record], manifest: Manifest) -> list[Record]:
        """Apply `train_fraction` and `shots` in detection. With one seed, a smaller fraction is inside a larger one."""
        settings = self._settings
        if not self._selects_subset:
            return records
        records = sorted(
            records, key=lambda record: derive_seed("subset", settings.seed, manifest.entries[record].first_name)
        )
        records = records[: max(1, round(settings.train_fraction * len(records)))]
        return _select_object_shots(records, settings.shots) if settings.shots else records


def _find_leaks(
    train: list[Record], held_out: list[Record], user_keys: Mapping[Record, Hashable], index: ImageIndex
) -> tuple[set[Record], list[str]]:
    """Return the training images that duplicate a held-out image or share its group, and a warning for each cause."""
    duplicates = find_duplicates(train, held_out, index)
    held_out_by_key = {user_keys[record]: record for record in held_out if record in user_keys}
    group_members = {record: other for record in train if (other := held_out_by_key.get(user_keys.get(record)))}
    warnings = []
    for leaks, cause in (
        (duplicates, "are also validation or test images, or other versions of them,"),
        (group_members, "share a group (by `groups`) with a validation or test image,"),
    ):
        if leaks:
            example = min(leaks, key=get_path)
            warnings.append(
                f"{len(leaks)} training images {cause} and are left out of training, such as {get_path(example)} "
                f"(matching {get_path(leaks[example])})."
            )
    return {*duplicates, *group_members}, warnings


def _select_object_shots(records: Sequence[Record], shots: int) -> list[Record]:
    """Select images until each class has `shots` objects, starting with the rarest class."""
    records_by_label = defaultdict(list)
    for record in records:
        for label in np.unique(record.labels[~record.crowd]):
            records_by_label[label].append(record)
    selected: dict[Record, None] = {}
    object_counts: Counter[int] = Counter()
    for label in sorted(records_by_label, key=lambda label: (len(records_by_label[label]), label)):
        for record in records_by_label[label]:
            if object_counts[label] < shots and record not in selected:
                selected[record] = None
                object_counts.update(record.labels[~record.crowd])
    return list(selected)


def _compute_long_tail(sizes: Sequence[int], imbalance: float) -> list[int]:
    """Return each class's new size. The largest class gets the mean size, and the others decay exponentially."""
    ranks = np.argsort(np.argsort(np.negative(sizes), kind="stable"))
    new_sizes = np.floor(np.mean(sizes) * (1 / imbalance) ** (ranks / max(len(sizes) - 2, 1)) + 1e-9)
    return np.clip(new_sizes, 1, sizes).astype(int).tolist()


def _encode_hashes(hash_pairs: Iterable[tuple[str, str]]) -> str:
    """Concatenate the prefixes of each image's two hashes. A match of either one identifies the image."""
    return "".join(value[:_PREFIX_LENGTH] for pair in hash_pairs for value in pair)


def merge_hashes(first: str, second: str) -> str:
    return "".join(sorted({*_decode_hashes(first), *_decode_hashes(second)}))


def read_generator_provenance(generator: Any) -> dict[str, str]:
    """Return `trained_on` of each checkpoint and adapter in a generator's recipe that has one, by file name."""
    return {name: hashes for name in _iterate_model_names(generator) if (hashes := _read_file_provenance(Path(name)))}


def read_checkpoint_provenance(checkpoint: Mapping[str, Any]) -> str:
    """Search all states, because a DataModule's is stored under the name of its class, which may be a subclass."""
    return next(
        (state[TRAINED_ON_KEY] for state in checkpoint.values() if isinstance(state, dict) and TRAINED_ON_KEY in state),
        "",
    )


def find_trained_images(trained_on: str, records: Sequence[Record], image_hashes: str) -> list[Record]:
    """Return the records that `trained_on` lists. `image_hashes` is `Splits.hash_images` of all `records`."""
    trained_hashes = set(_decode_hashes(trained_on))
    indices = {index // 2 for index, value in enumerate(_decode_hashes(image_hashes)) if value in trained_hashes}
    return [records[index] for index in sorted(indices)]


def require_no_overlap(model_name: str, trained_on: str, held_out: Sequence[Record], image_hashes: str) -> None:
    """Raise `DataError` if the model has trained on a held-out image. The arguments are as in `find_trained_images`."""
    if trained := find_trained_images(trained_on, held_out, image_hashes):
        raise DataError(
            f"{model_name} has trained on {len(trained):,} of the {len(held_out):,} images that are held out now, such "
            f"as {trained[0].file}. Use the `seed`, `val_fraction`, `pool_dir` and splits that it was trained with, or "
            "train it again."
        )


def _decode_hashes(text: str) -> list[str]:
    return re.findall(f".{{{_PREFIX_LENGTH}}}", text)


def _iterate_model_names(value: Any) -> Iterator[str]:
    if isinstance(value, ModelName):
        yield value
    elif hasattr(value, "recipe"):
        yield from _iterate_model_names(value.recipe())
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _iterate_model_names(item)


def _read_file_provenance(path: Path) -> str:
    with suppress(OSError, SafetensorError, ModelError, AttributeError):  # Loading the model reports an invalid file.
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                return (file.metadata() or {}).get(TRAINED_ON_KEY, "")
        if path.suffix == ".ckpt":
            return read_checkpoint_provenance(read_weights_only(str(path)))
    return ""
