"""Similarity of synthetic to real images in a feature space: cosine distances, FID and KID.

FID is from Heusel et al. (2017), and KID from Binkowski et al. (2018).
"""

import math
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random
from statistics import fmean
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import normalize
from torchmetrics.image.fid import FrechetInceptionDistance
from torchmetrics.image.kid import KernelInceptionDistance
from tqdm.auto import tqdm

from lightning_synth.data import Record
from lightning_synth.errors import require
from lightning_synth.generation import Source
from lightning_synth.perception.features import (
    DEFAULT_FEATURE_MODEL,
    FeatureModel,
    compute_thumbnail_features,
    embed_images,
    load_feature_model,
)
from lightning_synth.reports.pool_summary import SampleEntry

_MIN_REALISM_IMAGES = 2
_KID_SUBSET_COUNT = 100
_MAX_KID_SUBSET_SIZE = 1000
_MAX_IMAGE_SIDE = 1000  # well above the input size of feature models, and much faster to decode than a camera's image


class Realism(NamedTuple):
    """Lower scores are closer to the real images. FID also rises as the sets get smaller, and KID does not."""

    fid: float
    kid: float
    kid_std: float
    """KID's standard deviation over random subsets, each half as large as the smaller set."""


@dataclass(frozen=True)
class Similarity:
    """Measurements on a random subset of a pool. All distances are cosine distances between features."""

    real_image_count: int
    distances: dict[SampleEntry, float]
    """From each measured sample to the nearest real image of its source."""
    nearest_records: dict[SampleEntry, Record]
    """The nearest real image of any source."""
    real_agreement: float | None
    """The fraction of shots whose nearest other shot has the same class, as a baseline for the samples' agreement."""
    mean_variant_distance: float | None
    """Between two samples of one source."""
    mean_real_distance: float | None
    """Between two shots of one class, or in detection between any two real images."""
    realism: Realism | None

    @property
    def mean_source_distance(self) -> float:
        return fmean(self.distances.values())


def measure_realism(
    real: Sequence[Image.Image],
    synthetic: Sequence[Image.Image],
    feature_model: str | FeatureModel | Path = DEFAULT_FEATURE_MODEL,
    seed: int = 0,
) -> Realism:
    """Compute FID and KID between two sets of images, without changing the global random state.

    Args:
        real: At least two images, of any sizes.
        synthetic: At least two images, of any sizes.
        feature_model: A Hub id, a directory, or a callable `images -> (N, D)` such as `load_feature_model` returns.
        seed: The seed of KID's subsets.

    Returns:
        FID, KID, and KID's standard deviation.

    Raises:
        SettingError: If `real` or `synthetic` has fewer than two images.
        ModelError: If `feature_model` cannot be loaded, or returns invalid features.
    """
    require(
        min(len(real), len(synthetic)) >= _MIN_REALISM_IMAGES,
        f"`real` has {len(real)} images and `synthetic` has {len(synthetic)}. FID and KID need at least "
        f"{_MIN_REALISM_IMAGES} of each.",
    )
    model = load_feature_model(feature_model)
    return _compute_realism(embed_images(real, model), embed_images(synthetic, model), seed)


def measure_similarity(entries: Sequence[SampleEntry], model: FeatureModel | None, limit: int, seed: int) -> Similarity:
    """Measure up to `limit` samples and up to `limit` real images. Without `model`, FID and KID are omitted."""
    rng = Random(seed)
    entry_groups = _sample_entry_groups(entries, limit, rng)
    record_groups = [
        _sample_at_most(get_real_records(group[0].source), limit // len(entry_groups), rng) for group in entry_groups
    ]
    measured_entries = [entry for group in entry_groups for entry in group]
    records = [record for group in record_groups for record in group]

    images = tqdm(
        [*(entry.image_record for entry in measured_entries), *records],
        desc="Measuring",
        unit="image",
        delay=2,
        leave=False,
    )
    features = embed_images((image.thumbnail(_MAX_IMAGE_SIDE) for image in images), model or compute_thumbnail_features)
    synthetic, real = features.split([len(measured_entries), len(records)])
    synthetic_groups = synthetic.split(list(map(len, entry_groups)))
    real_groups = real.split(list(map(len, record_groups)))
    source_distances = [_compute_distances(*pair).amin(1) for pair in zip(synthetic_groups, real_groups, strict=True)]
    nearest_records = [records[index] for index in _compute_distances(synthetic, real).argmin(1).tolist()]
    has_realism = model is not None and min(len(measured_entries), len(records)) >= _MIN_REALISM_IMAGES
    return Similarity(
        real_image_count=len(records),
        distances=dict(zip(measured_entries, torch.cat(source_distances).tolist(), strict=True)),
        nearest_records=dict(zip(measured_entries, nearest_records, strict=True)),
        real_agreement=_compute_agreement(real, records),
        mean_variant_distance=_compute_mean_pair_distance(synthetic_groups),
        mean_real_distance=_compute_mean_pair_distance([real] if records[0].label is None else real_groups),
        realism=_compute_realism(real, synthetic, seed) if has_realism else None,
    )


def get_real_records(source: Source) -> Sequence[Record]:
    """Return a class's shots, or the first record of a detection source, whose records are identical copies."""
    return source.records[:1] if source.record.label is None else source.records


def _sample_entry_groups(entries: Sequence[SampleEntry], limit: int, rng: Random) -> list[list[SampleEntry]]:
    """Sample up to `limit` entries, grouped by source. Groups have two or more where possible, to measure diversity."""
    entries_by_source = defaultdict(list)
    for entry in entries:
        entries_by_source[entry.source].append(entry)
    group_size = limit if len(entries) <= limit else max(2, math.ceil(limit / len(entries_by_source)))
    groups, remaining_count = [], limit
    for variants in _sample_at_most(list(entries_by_source.values()), limit, rng):
        if remaining_count:
            groups.append(_sample_at_most(variants, min(group_size, remaining_count), rng))
            remaining_count -= len(groups[-1])
    return groups


def _sample_at_most[T](items: Sequence[T], count: int, rng: Random) -> list[T]:
    return rng.sample(items, min(count, len(items)))


def _compute_distances(features: Tensor, other_features: Tensor) -> Tensor:
    return (1 - normalize(features) @ normalize(other_features).T).clamp(min=0)


def _compute_agreement(features: Tensor, records: Sequence[Record]) -> float | None:
    labels = [record.label for record in records]
    shot_counts = Counter(labels)
    nearest = _compute_distances(features, features).fill_diagonal_(math.inf).argmin(1).tolist()
    matches = [labels[index] == label for label, index in zip(labels, nearest, strict=True) if shot_counts[label] > 1]
    return fmean(matches) if matches and None not in shot_counts else None


def _compute_mean_pair_distance(groups: Iterable[Tensor]) -> float | None:
    means = [
        float(_compute_distances(group, group).sum()) / (len(group) * (len(group) - 1))
        for group in groups
        if len(group) > 1
    ]
    return fmean(means) if means else None


def _compute_realism(real: Tensor, synthetic: Tensor, seed: int) -> Realism:
    extractor = _IdentityExtractor(real.shape[1])
    subset_size = min(max(min(len(real), len(synthetic)) // 2, _MIN_REALISM_IMAGES), _MAX_KID_SUBSET_SIZE)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*will save all extracted features")
        # Not synchronized, so that a single rank of a training run can call this.
        fid = FrechetInceptionDistance(extractor, sync_on_compute=False)
        kid = KernelInceptionDistance(extractor, _KID_SUBSET_COUNT, subset_size, sync_on_compute=False)
    for metric in (fid, kid):
        metric.update(real, real=True)
        metric.update(synthetic, real=False)
    with torch.random.fork_rng(devices=[]):  # torchmetrics samples the subsets with the global generator
        torch.default_generator.manual_seed(seed)
        mean, deviation = kid.compute()
    return Realism(max(float(fid.compute()), 0.0), float(mean), float(deviation))


class _IdentityExtractor(torch.nn.Identity):
    """A torchmetrics feature extractor for inputs that are features already."""

    def __init__(self, num_features: int) -> None:
        super().__init__()
        self.num_features = num_features
