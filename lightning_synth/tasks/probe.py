"""A linear head that is fitted in closed form before training, on a backbone's features at several depths.

A random head's first gradients distort pretrained features (Kumar et al., 2022). The last layer has often discarded
what distinguishes fine-grained classes, such as color and texture, which earlier layers keep (Evci et al., 2022).
"""

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, one_hot
from torch.utils.data import DataLoader, IterableDataset

from lightning_synth.mixing import MixedDataset
from lightning_synth.mixing.dataset import SampleKey

_MAX_IMAGES, _MAX_IMAGES_PER_CLASS = 2048, 16
_EARLY_WEIGHTS = (0.25, 0.5, 1, 2)  # the candidate weights of the earlier stages, relative to the last
_FOLD_COUNT = 5
_SHRINKAGE = 1.5  # added to the covariance's diagonal, in units of the mean variance
_MARGIN = 4  # the true class's logit minus the mean logit: confident, but with a nonzero gradient


class Probe(nn.Module):
    """Standardizes the features of each stage, the last stage first, and maps them all to logits."""

    mean: Tensor
    scale: Tensor
    is_fitted: Tensor

    def __init__(self, widths: Sequence[int], num_classes: int) -> None:
        super().__init__()
        self.widths, self.linear = list(widths), nn.Linear(sum(widths), num_classes)
        self.register_buffer("mean", torch.zeros(sum(widths)))
        self.register_buffer("scale", torch.ones(sum(widths)))
        self.register_buffer("is_fitted", torch.tensor(False))

    def forward(self, features: Tensor) -> Tensor:
        return self.linear((features - self.mean) * self.scale)

    def compute_fitted_state(self, features: Tensor, labels: Tensor) -> dict[str, Tensor]:
        """Return the state dict of a linear discriminant. Cross-validation selects the earlier stages' weight."""
        mean, classes = features.mean(0), self.linear.out_features
        features = features - mean
        spreads = [stage.square().mean().sqrt().item() or 1 for stage in features.split(self.widths, 1)]
        unit_scale = 1 / torch.tensor(spreads).repeat_interleave(torch.tensor(self.widths))
        is_early = torch.arange(len(mean)) >= self.widths[0]
        weights = [torch.where(is_early, float(weight), 1.0) for weight in _EARLY_WEIGHTS]
        scales = [unit_scale * weight / weight.square().mean().sqrt() for weight in weights]
        scale = max(scales, key=lambda scale: _cross_validate(features * scale, labels, classes))

        weight, bias = _fit_discriminant(features * scale, labels, classes)
        logits = linear(features * scale, weight, bias)
        margin = (logits.gather(1, labels[:, None]) - logits).mean().item()
        temperature = max(margin / _MARGIN, 1)
        head = {"linear.weight": weight / temperature, "linear.bias": bias / temperature}
        return head | {"mean": mean, "scale": scale, "is_fitted": torch.tensor(True)}


def select_probe_batches(loader: Any) -> Iterable[Any] | None:
    """Return a subset of the batches of `loader` without advancing it, or None if it is a stream.

    From a `MixedDataset`, only real images are selected.
    """
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset) or not loader.batch_sampler:
        return None
    batches: Any = loader.batch_sampler  # a custom sampler may be what excludes the validation images
    size = loader.batch_size or 32
    if isinstance(loader.dataset, MixedDataset):
        records = loader.dataset.records
        order = torch.randperm(len(records), generator=torch.Generator().manual_seed(0))
        indices_within_class = _get_indices_within_class(torch.tensor([record.label for record in records])[order])
        selected = order[indices_within_class.argsort(stable=True)][
            : (indices_within_class < _MAX_IMAGES_PER_CLASS).sum()
        ]
        batches = ([SampleKey(index, None, index, False) for index in batch.tolist()] for batch in selected.split(size))
    batches = list(islice(batches, max(_MAX_IMAGES // size, 1)))
    return DataLoader(loader.dataset, batch_sampler=batches, collate_fn=loader.collate_fn)


def _fit_discriminant(features: Tensor, labels: Tensor, num_classes: int) -> tuple[Tensor, Tensor]:
    """Return the weight and bias of linear discriminant analysis with shrinkage, for features of unit variance."""
    members = one_hot(labels, num_classes).to(features)
    counts = members.sum(0)
    means = members.T @ features / counts.clamp(min=1)[:, None]
    residuals = features - means[labels]
    ridge = _SHRINKAGE * residuals.square().mean().clamp(min=0.05)  # one shot leaves no residual
    # Woodbury's identity inverts a matrix of the size of the image count, which is usually below the feature count.
    gram = residuals @ residuals.T + len(labels) * ridge * torch.eye(len(labels))
    weight = (means - torch.linalg.solve(gram, residuals @ means.T).T @ residuals) / ridge
    bias = -(weight * means).sum(1) / 2
    return weight, bias.where(counts > 0, bias[counts > 0].mean())


def _cross_validate(features: Tensor, labels: Tensor, num_classes: int) -> float:
    """Return the sum of the reciprocal ranks of held-out images' classes, which varies less than their accuracy."""
    folds, class_has_others, total = _get_indices_within_class(labels) % _FOLD_COUNT, labels.bincount()[labels] > 1, 0.0
    for fold in folds[class_has_others].unique():
        held_out = (folds == fold) & class_has_others
        logits = linear(features[held_out], *_fit_discriminant(features[~held_out], labels[~held_out], num_classes))
        total += (1 / (logits >= logits.gather(1, labels[held_out, None])).sum(1)).sum().item()
    return total


def _get_indices_within_class(labels: Tensor) -> Tensor:
    """Return, for each image, the number of earlier images of the same class."""
    ordered, order = labels.sort(stable=True)
    return (torch.arange(len(labels)) - torch.searchsorted(ordered, ordered))[order.argsort()]
