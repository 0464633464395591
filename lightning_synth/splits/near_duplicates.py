"""Finds the copies of images, and Roboflow's augmented versions.

A nearest-neighbor search over the thumbnails selects candidate pairs, and their pixels decide.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from scipy.fft import dctn

from lightning_synth.data import Record
from lightning_synth.generation import compute_digest
from lightning_synth.pool.hashes import ImageIndex, map_with_cache, read_pixels
from lightning_synth.splits import similarity

Pair = tuple[int, int]

MAX_VERSION_COUNT = 10
"""A Roboflow name that more files have is assumed to belong to several source images."""

_MAX_THUMBNAIL_DISTANCE = 8  # The root mean square difference, in gray levels, between the thumbnails of copies.
_NEIGHBOR_COUNT = 3
_TREE_COUNT = 6
_LEAF_SIZE = 512


def get_roboflow_name(record: Record) -> str | None:
    """Return the class and the source image's name. Roboflow names each version of `a.jpg` `a_jpg.rf.<hash>.jpg`."""
    name, marker, _ = record.file.name.partition(".rf.")
    return f"{record.label}/{name}" if marker else None


def get_objects(record: Record) -> similarity.NormalizedObjects:
    return similarity.NormalizedObjects(record.boxes / np.tile(record.size or (1, 1), 2), record.labels)


class PairSearch:
    """Finds pairs of related images, as indices into `records`."""

    def __init__(self, records: Sequence[Record], index: ImageIndex) -> None:
        self.records = records
        self._cache_keys = index.get_cache_keys(records)
        fingerprints = index.get_fingerprints(records)
        self.thumbnails, self._pixel_hashes = fingerprints["thumbnail"], fingerprints["pixel_hash"]
        self.is_readable = self._pixel_hashes != b""

    def find_copies(self, is_query: np.ndarray, is_candidate: np.ndarray) -> list[Pair]:
        """Return (query, candidate) pairs that differ only by format, size, compression or orientation."""
        hashes = np.where(self.is_readable, self._pixel_hashes, np.array(self._cache_keys, "S")).tolist()
        candidates = {hashes[index]: index for index in np.flatnonzero(is_candidate).tolist()}
        equal_pairs = [(query, candidates.get(hashes[query], query)) for query in np.flatnonzero(is_query).tolist()]
        equal_pairs = [(query, candidate) for query, candidate in equal_pairs if query != candidate]
        is_query = is_query & self.is_readable
        is_query[[query for query, _ in equal_pairs]] = False
        is_candidate = np.isin(np.arange(len(hashes)), list(candidates.values())) & self.is_readable
        pairs = find_neighbors(self.thumbnails, is_query, is_candidate, _MAX_THUMBNAIL_DISTANCE)
        pairs = [pair for pair in pairs if self._have_similar_thumbnails(*pair)]
        return equal_pairs + self._filter_pairs("Comparing similar images", pairs, _is_copy)

    def find_augmented_copies(self, is_query: np.ndarray, is_candidate: np.ndarray) -> list[Pair]:
        """Return (query, candidate) pairs that have one Roboflow name and show the same source image.

        The name alone proves nothing: merged data sets repeat names such as `image_jpg` and `10_jpg`.
        """
        pairs: list[Pair] = []
        for indices in self.group_by_roboflow_name():
            queries, candidates = ((flags[indices] & self.is_readable[indices]) for flags in (is_query, is_candidate))
            if len(indices) <= MAX_VERSION_COUNT:
                local_pairs = np.argwhere(np.outer(queries, candidates)).tolist()
            else:  # Cropping and rotation move pixels, but roughly preserve the sorted gray levels.
                thumbnails = self.thumbnails[indices]
                levels = np.sort(thumbnails.reshape(len(indices), -1)).reshape(thumbnails.shape)
                local_pairs = find_neighbors(levels, queries, candidates, max_distance=255)
            pairs += [(indices[query], indices[candidate]) for query, candidate in local_pairs]
        return self._filter_pairs("Comparing augmented versions", pairs, _is_version)

    def group_by_roboflow_name(self) -> list[list[int]]:
        indices_by_name = defaultdict(list)
        for index, record in enumerate(self.records):
            if name := get_roboflow_name(record):
                indices_by_name[name].append(index)
        return [indices for indices in indices_by_name.values() if len(indices) > 1]

    def compare_pairs(self, task: str, pairs: list[Pair], compare: Callable[[Record, Record], int]) -> list[int]:
        """Return `compare` of each pair of readable images. Results are cached under `task`."""

        def serialize(index: int) -> bytes:
            record = self.records[index]
            return self._cache_keys[index].encode() + record.boxes.tobytes() + record.labels.tobytes()

        keys = [compute_digest(serialize(first), serialize(second)) for first, second in pairs]
        items = {key: [self.records[index] for index in pair] for key, pair in zip(keys, pairs, strict=True)}
        results = map_with_cache(task, items, lambda records: compare(*records), np.dtype(np.uint8))
        result_by_key = dict(zip(items, results.tolist(), strict=True))
        return [result_by_key[key] for key in keys]

    def _filter_pairs(self, task: str, pairs: list[Pair], predicate: Callable[[Record, Record], bool]) -> list[Pair]:
        # A canonical order makes the result independent of which image is the query.
        ordered_pairs = [
            pair if self._cache_keys[pair[0]] < self._cache_keys[pair[1]] else pair[::-1] for pair in pairs
        ]
        results = self.compare_pairs(task, ordered_pairs, predicate)
        return [pair for pair, result in zip(pairs, results, strict=True) if result]

    def _have_similar_thumbnails(self, first: int, second: int) -> bool:
        differences = self.thumbnails[first].astype(int) - similarity.list_orientations(self.thumbnails[second])
        return bool(np.abs(differences).max(axis=(1, 2)).min() <= 4 * _MAX_THUMBNAIL_DISTANCE)


def find_neighbors(
    thumbnails: np.ndarray, is_query: np.ndarray, is_candidate: np.ndarray, max_distance: float
) -> list[tuple[int, int]]:
    """Return (query, candidate) index pairs: each query's nearest few candidates, whatever their orientation.

    A forest of random projection trees keeps the cost per image constant, even if all images are similar.

    Args:
        thumbnails: (N, size, size) gray levels.
        is_query: (N,) flags of the thumbnails to find neighbors for.
        is_candidate: (N,) flags of the thumbnails that can be a neighbor.
        max_distance: The largest root mean square difference of a pair, in gray levels.
    """
    size = thumbnails.shape[1]
    # Mirroring changes only the signs of a cosine transform, and rotation by 90 degrees also transposes it.
    spectra = np.abs(dctn(thumbnails.astype(np.float32), axes=(1, 2), norm="ortho")) / size
    triangle, transposed = np.tri(size, dtype=bool), spectra.transpose(0, 2, 1)
    points = np.where(triangle, np.maximum(spectra, transposed), np.minimum(spectra, transposed)).reshape(-1, size**2)
    rng, neighbors = np.random.default_rng(0), defaultdict[int, dict[int, float]](dict)
    for _ in range(_TREE_COUNT if min(is_query.sum(), is_candidate.sum()) > _LEAF_SIZE else 1):
        for rows, columns in _iterate_leaves(points, np.flatnonzero(is_query), np.flatnonzero(is_candidate), rng):
            center = points[rows[0]]  # Centering preserves float32 precision.
            queries, candidates = points[rows] - center, points[columns] - center
            distances = np.square(queries).sum(axis=1)[:, None] + np.square(candidates).sum(axis=1)
            distances -= 2 * queries @ candidates.T
            distances[rows[:, None] == columns] = np.inf
            for _ in range(min(_NEIGHBOR_COUNT, len(columns))):
                nearest = distances.argmin(axis=1)
                for row in np.flatnonzero(distances[np.arange(len(rows)), nearest] <= max_distance**2).tolist():
                    neighbors[int(rows[row])][int(columns[nearest[row]])] = float(distances[row, nearest[row]])
                distances[np.arange(len(rows)), nearest] = np.inf
    return [
        (query, candidate)
        for query, distance_by_candidate in neighbors.items()
        for candidate in sorted(distance_by_candidate, key=distance_by_candidate.__getitem__)[:_NEIGHBOR_COUNT]
    ]


def _iterate_leaves(
    points: np.ndarray, rows: np.ndarray, columns: np.ndarray, rng: np.random.Generator
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield blocks of nearby rows and columns, each small enough for a full distance matrix."""
    if min(len(rows), len(columns)) > _LEAF_SIZE:
        # Unlike a uniformly random direction, a random combination of centered points follows their variance.
        sample = points[rng.choice(columns, 64)]
        direction = rng.standard_normal(len(sample), np.float32) @ (sample - sample.mean(axis=0))
        row_projections, column_projections = points[rows] @ direction, points[columns] @ direction
        lower, upper = np.array_split(np.argsort(column_projections, kind="stable"), 2)
        is_lower = row_projections < (column_projections[lower[-1]] + column_projections[upper[0]]) / 2
        yield from _iterate_leaves(points, rows[is_lower], columns[lower], rng)
        yield from _iterate_leaves(points, rows[~is_lower], columns[upper], rng)
    elif len(columns):
        step = max(1, 16 * _LEAF_SIZE**2 // len(columns))
        yield from ((rows[start : start + step], columns) for start in range(0, len(rows), step))


def _is_copy(first: Record, second: Record) -> bool:
    unmatched_boxes = similarity.find_unmatched_boxes(get_objects(first), get_objects(second))
    return all(  # Most candidates already differ at the small size, which decodes faster.
        similarity.is_copy(read_pixels(first, size), read_pixels(second, size), size, boxes)
        for size, boxes in ((128, None), (1024, unmatched_boxes))
    )


def _is_version(first: Record, second: Record) -> bool:
    return similarity.is_augmented_version(read_pixels(first, 256), read_pixels(second, 256))
