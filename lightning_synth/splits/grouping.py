"""Groups the images that must stay on one side of a drawn split: near-duplicates, video clips and user groups."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any, Literal

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from lightning_synth.data import Record
from lightning_synth.errors import SettingError, format_error, require
from lightning_synth.generation import derive_seed
from lightning_synth.pool.hashes import ImageIndex, get_path, read_pixels
from lightning_synth.splits import similarity
from lightning_synth.splits.near_duplicates import MAX_VERSION_COUNT, Pair, PairSearch, get_objects, get_roboflow_name
from lightning_synth.splits.similarity import Continuity

# With a class as the return type, jsonargparse would accept only functions that are annotated with a subclass.
Groups = Callable[[Path], Any] | str

_SEED_RANGE = 16**15  # Of `derive_seed`.
_MIN_CLIP_LENGTH = 4
_MIN_INTERLEAVED_LENGTH = 6  # Longer, because short chains of similar stills occur by chance.
_MAX_CAMERA_COUNT = 32
_MIN_THUMBNAIL_CORRELATION = 0.6
_NAME_PREFIX = re.compile(r"^([\da-f-]{36}|[^\W_]+)[-_ ]")  # A UUID, or any other first field.
_MAX_LAG = 8  # The distance, in frames, of the pairs that consecutive frames are compared with.


@dataclass(frozen=True, eq=False)
class Group:
    records: list[Record]
    """In the order of `_sort_frames`."""
    type: Literal["still", "clip", "user"]
    """A still is one image with its near-duplicates. Only a clip can be divided between the sides."""


def group_images(records: Sequence[Record], index: ImageIndex, user_keys: Mapping[Record, Hashable]) -> list[Group]:
    """Partition `records`. Images with a key in `user_keys` are grouped by it, and are not searched for clips."""
    search, count = PairSearch(records, index), len(records)
    indices_by_key = defaultdict(list)
    for position, record in enumerate(records):
        if record in user_keys:
            indices_by_key[user_keys[record]].append(position)

    def compute() -> dict[str, np.ndarray]:
        order = _sort_frames(search)
        copies = search.find_copies(np.ones(count, bool), np.ones(count, bool))
        sequence = [
            position for position in order if search.is_readable[position] and records[position] not in user_keys
        ]
        frames = _ClipSearch(search, sequence, _label_components(copies, count)).find_consecutive_frames()
        user_pairs = [pair for indices in indices_by_key.values() for pair in pairwise(indices)]
        labels = _label_components(copies + frames + user_pairs + _link_versions(search), count)
        return {"order": np.array(order), "labels": labels, "clip_labels": labels[[first for first, _ in frames]]}

    result = index.get_or_compute(records, ["groups", list(indices_by_key.values())], compute)
    members, clip_labels = defaultdict(list), set(result["clip_labels"].tolist())
    for position, label in zip(result["order"].tolist(), result["labels"][result["order"]].tolist(), strict=True):
        members[label].append(records[position])
    return [
        Group(group, "user" if any(map(user_keys.__contains__, group)) else "clip" if label in clip_labels else "still")
        for label, group in members.items()
    ]


def compute_draw_values(groups: Sequence[Group], hashes: Mapping[Record, str], seed: int) -> dict[Group, float]:
    """Return a seeded number in [0, 1) for each group. It follows from the file with the shortest name."""
    records = {group: min(group.records, key=lambda record: len(record.file.name)) for group in groups}
    name_counts = Counter(map(get_roboflow_name, records.values()))
    values = {}
    for group, record in records.items():
        name = get_roboflow_name(record)
        key = name if name and name_counts[name] == 1 else hashes[record]
        values[group] = derive_seed("validation", seed, key) / _SEED_RANGE
    return values


def compute_user_keys(records: list[Record], groups: Groups, root: Path | None) -> dict[Record, Hashable]:
    """Apply `groups` to each image's path. An image without a match, or with the result None, has no key."""
    paths = [get_path(record) for record in records]
    get_key = groups if callable(groups) else _compile_groups(groups, root, paths)
    keys = {}
    for record, path in zip(records, paths, strict=True):
        try:
            hash(key := get_key(path))
        except Exception as error:
            raise SettingError(f"groups={groups!r} failed for {path}: {format_error(error)}") from error
        if key is not None:
            keys[record] = key
    require(keys, f"groups={groups!r} matches none of the {len(paths):,} image paths, such as {paths[0]}.")
    return keys


def _compile_groups(groups: str, root: Path | None, paths: list[Path]) -> Callable[[Path], Hashable]:
    try:
        pattern = re.compile(groups)
    except (re.error, TypeError) as error:
        raise SettingError(f"groups={groups!r} is neither a function nor a regular expression: {error}.") from error
    directory = Path(root.expanduser() if root else os.path.commonpath([path.absolute().parent for path in paths]))
    prefix = f"{directory.absolute().as_posix()}/"

    def get_key(path: Path) -> Hashable:
        name_match = "/" not in pattern.pattern and pattern.search(path.name)
        match = name_match or pattern.search(path.absolute().as_posix().removeprefix(prefix))
        return (match.groups() or match[0]) if match else None

    return get_key


def compute_divided_fraction(groups: Sequence[Group], sides: Mapping[Record, str]) -> float:
    """Return the fraction of the validation images in user groups whose group also has an image that can train."""
    counts = [Counter(map(sides.get, group.records)) for group in groups if group.type == "user"]
    divided_count = sum(counter["val"] for counter in counts if counter["train"] or counter["unused"])
    return divided_count and divided_count / sum(counter["val"] for counter in counts)


def _link_versions(search: PairSearch) -> list[Pair]:
    """Link the files of each Roboflow name. Only a frequent name needs a comparison, since grouping drops no image."""
    pairs, has_frequent_name = list[Pair](), np.zeros(len(search.records), bool)
    for indices in search.group_by_roboflow_name():
        if len(indices) <= MAX_VERSION_COUNT:
            pairs += pairwise(indices)
        else:
            has_frequent_name[indices] = True
    return pairs + search.find_augmented_copies(has_frequent_name, has_frequent_name)


class _ClipSearch:
    """Finds video clips in `sequence`, the sorted record indices. Copies share a value in `copy_labels`."""

    def __init__(self, search: PairSearch, sequence: list[int], copy_labels: np.ndarray) -> None:
        self._search, self._sequence, self._copy_labels = search, sequence, copy_labels
        self._indices_by_class = defaultdict(list)
        for index in sequence:
            self._indices_by_class[search.records[index].label].append(index)

    def find_consecutive_frames(self) -> list[Pair]:
        thumbnails, frames = self._search.thumbnails, []
        for stream in [self._sequence, *self._find_interleaved_streams()]:
            pairs = list(pairwise(stream))
            min_length = _MIN_CLIP_LENGTH if stream is self._sequence else _MIN_INTERLEAVED_LENGTH
            correlations = [
                similarity.find_best_shift(thumbnails[first], thumbnails[second], max_shift=2)[0]
                for first, second in pairs
            ]
            for run in _find_runs(pairs, np.greater(correlations, _MIN_THUMBNAIL_CORRELATION), min_length):
                if self._has_temporal_order([run[0][0], *(second for _, second in run)]):
                    frames += self._confirm_frames(run, min_length)
        return frames

    def _find_interleaved_streams(self) -> list[list[int]]:
        """Chain each image to the latest of the preceding images that is about as near as the nearest of them.

        This separates cameras whose files alternate. Only chains that skip files are returned.
        """
        points = self._search.thumbnails[self._sequence].astype(np.float32)
        distances = np.full((len(points), _MAX_CAMERA_COUNT), np.inf)
        for lag in range(1, min(_MAX_CAMERA_COUNT + 1, len(points))):
            distances[lag:, lag - 1] = np.linalg.norm(points[lag:] - points[:-lag], axis=(1, 2))
        lags = 1 + np.argmax(distances <= 2 * distances.min(axis=1, keepdims=True), axis=1)
        step_distances = distances[np.arange(len(points)), lags - 1]
        # The nearest successor is assigned last, and overwrites the others. Position 0 has no predecessor.
        successors = {int(last - lags[last]): last for last in np.argsort(-step_distances).tolist() if last}
        streams = []
        for start in sorted(successors.keys() - successors.values()):
            stream = [start]
            while stream[-1] in successors:
                stream.append(successors[stream[-1]])
            if _MIN_INTERLEAVED_LENGTH <= len(stream) <= stream[-1] - start:
                streams.append([self._sequence[position] for position in stream])
        return streams

    def _has_temporal_order(self, run: list[int]) -> bool:
        """Return whether consecutive images are more similar than distant ones, which independent stills are not."""
        thumbnails = self._search.thumbnails
        class_indices = self._indices_by_class[self._search.records[run[len(run) // 2]].label]
        class_sample = thumbnails[class_indices[:: 1 + len(class_indices) // 32]]
        if similarity.are_stills_on_plain_background(thumbnails[run], class_sample):
            return False
        lag = min(_MAX_LAG, max(_MIN_CLIP_LENGTH - 1, len(run) // 2))
        if similarity.changes_gradually(thumbnails[run], lag):
            return True
        # A thumbnail does not show the motion of a small object, so compare a sample of the images themselves.
        starts = range(0, len(run) - lag, 1 + len(run) // 32)
        near_count, far_count = (
            self._compare_frames([(run[start], run[start + offset]) for start in starts]).count(Continuity.MOTION)
            for offset in (1, lag)
        )
        return near_count > 2 * far_count

    def _confirm_frames(self, run: list[Pair], min_length: int) -> list[Pair]:
        pairs = [(first, second) for first, second in run if self._copy_labels[first] != self._copy_labels[second]]
        continuities = dict(zip(pairs, self._compare_frames(pairs), strict=True))
        is_motion = [continuities.get(pair) == Continuity.MOTION for pair in run]
        # An object that enters or leaves the view does not end a clip, if the surrounding frames are continuous.
        is_linked = [
            is_motion[index]
            or pair not in continuities
            or (continuities[pair] == Continuity.SCENE and sum(is_motion[max(0, index - 3) : index + 4]) >= 3)
            for index, pair in enumerate(run)
        ]
        return [pair for clip in _find_runs(run, is_linked, min_length) for pair in clip if pair in continuities]

    def _compare_frames(self, pairs: list[Pair]) -> list[int]:
        return self._search.compare_pairs("Comparing frames", pairs, _classify_continuity)


def _classify_continuity(first: Record, second: Record) -> Continuity:
    first_image, second_image = (read_pixels(record, 4 * similarity.FRAME_SIZE) for record in (first, second))
    return similarity.classify_continuity(first_image, second_image, get_objects(first), get_objects(second))


def _find_runs(pairs: list[Pair], flags: Iterable[bool], min_length: int) -> list[list[Pair]]:
    """Return the runs of consecutive flagged pairs that span at least `min_length` images."""
    runs = [list(run) for flag, run in groupby(zip(pairs, flags, strict=True), key=lambda item: item[1]) if flag]
    return [[pair for pair, _ in run] for run in runs if len(run) >= min_length - 1]


def _label_components(pairs: list[Pair], count: int) -> np.ndarray:
    rows, columns = np.array(pairs, int).reshape(-1, 2).T
    return connected_components(coo_array((np.ones(len(rows)), (rows, columns)), (count, count)), directed=False)[1]


def _sort_frames(search: PairSearch) -> list[int]:
    """Return the record indices in natural path order, unless neighbors are clearly more similar in another order.

    Text order suits decimal fractions and hexadecimal counters. Ignoring a name's first field suits the random prefixes
    that labeling tools add, and `<time>_<camera>`.
    """
    paths = list(map(get_path, search.records))
    natural_order = sorted(range(len(paths)), key=lambda index: _get_natural_sort_key(paths[index]))
    text_keys = [str(path).removesuffix(path.suffix) for path in paths]
    suffix_keys = [_get_natural_sort_key(path.parent / _NAME_PREFIX.sub("", path.name)) for path in paths]

    def compute_total_distance(order: list[int]) -> float:
        return float(np.abs(np.diff(search.thumbnails[order].astype(np.int16), axis=0)).sum())

    other_orders = (sorted(natural_order, key=keys.__getitem__) for keys in (text_keys, suffix_keys))
    other_order = min(other_orders, key=compute_total_distance)
    is_better = compute_total_distance(other_order) < 0.8 * compute_total_distance(natural_order)
    return other_order if is_better else natural_order


def _get_natural_sort_key(path: Path) -> list[str | int]:
    """Sort `frame_9` before `frame_10`."""
    return [int(token) if index % 2 else token for index, token in enumerate(re.split(r"(\d+)", str(path)))]
