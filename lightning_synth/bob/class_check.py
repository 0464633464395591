"""A filter that rejects synthetic images whose features are closer to another class than to their label."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from scipy.special import bdtrc
from torch import Tensor
from torch.nn.functional import normalize, one_hot
from tqdm.auto import tqdm

from lightning_synth.errors import require, require_range
from lightning_synth.generation import Filter, Sample, Workspace, get_recipe_settings, to_model_name
from lightning_synth.perception.features import DEFAULT_FEATURE_MODEL, FeatureModel, embed_images, load_feature_model

_MAX_SHOTS_PER_CLASS = 32  # More shots barely change the mean feature.
_SIGNIFICANCE_LEVEL = 0.02  # For the binomial test that the shots are classified better than by chance.
_MIN_AUC = 0.75  # The mean fraction of other classes that a class's shots must rank below their label.

log = logging.getLogger("lightning.pytorch.synth")


@dataclass(eq=False)
class ClassCheck(Filter):
    """Rejects an image whose features are closer to another class's shots than to its label's, by more than a margin.

    The margins are calibrated on the real shots, by leave-one-out: an image may deviate as far as any shot of its class
    does. The check accepts every image of a class that has one shot, or whose shots the model cannot classify.

    Args:
        model: A vision model of transformers (a Hub id or directory), or a callable `images -> (images, features)`.
        leniency: The quantile of all shots' deviations that is the minimum margin. Higher values reject fewer images.
        device: The model's device. By default, the Trainer's device or else the best available one.

    Example:
        ```python
        generator = BOB(check=ClassCheck(leniency=0.95))
        ```
    """

    model: str | FeatureModel | Path = DEFAULT_FEATURE_MODEL
    leniency: float = 0.9
    device: str | None = None
    _loaded: "tuple[FeatureModel, _Prototypes, Sequence[str]] | None" = field(default=None, init=False, repr=False)

    _recipe_name = "ClassCheck"
    _unhashed_fields = ("device",)

    def __post_init__(self) -> None:
        self.model = to_model_name(self.model)
        require_range("leniency", self.leniency, 0, 1)

    def recipe(self) -> Mapping[str, Any]:
        return get_recipe_settings(self) | {"model": to_model_name(self.model)}

    def load(self, workspace: Workspace) -> None:
        shots = [record for source in workspace.sources for record in source.records[:_MAX_SHOTS_PER_CLASS]]
        require(
            all(record.label is not None for record in shots),
            "`ClassCheck` needs one label per image, but these images have boxes. Use it for classification.",
        )
        labels, class_names = torch.tensor([record.label for record in shots], dtype=torch.long), workspace.class_names
        self._loaded, unchecked_count = None, len(class_names)
        if 1 < len(labels.unique()) < len(labels):  # It needs two classes, and a class with two shots.
            model = load_feature_model(self.model, self.device, workspace)
            progress_bar = tqdm(
                shots, "Embedding the shots", unit="image", leave=False, disable=workspace.world.rank > 0
            )
            features = embed_images((record.load() for record in progress_bar), model)
            prototypes = _Prototypes(features, labels, len(class_names), self.leniency)
            unchecked_count = int(prototypes.margins.isinf().sum())
            self._loaded = (model, prototypes, class_names) if unchecked_count < len(class_names) else None
        if unchecked_count:
            message = "The class check keeps all images of %d of the %d classes: it cannot classify their shots."
            log.info(message, unchecked_count, len(class_names))

    def judge(self, samples: Sequence[Sample]) -> list[str | None]:
        if not (self._loaded and samples):
            return [None] * len(samples)
        model, prototypes, class_names = self._loaded
        labels = [int(sample.labels[0]) for sample in samples]
        features = embed_images((sample.image for sample in samples), model)
        predictions = prototypes.predict_labels(features, torch.tensor(labels))
        return [
            None if predicted == label else f"it looks more like {class_names[predicted]} than {class_names[label]}"
            for label, predicted in zip(labels, predictions.tolist(), strict=True)
        ]

    def unload(self) -> None:
        self._loaded = None


class _Prototypes:
    """Each class's mean feature, and the margin in cosine similarity by which another class must exceed it."""

    def __init__(self, features: Tensor, labels: Tensor, num_classes: int, leniency: float) -> None:
        features, membership = normalize(features), one_hot(labels, num_classes)
        sums, counts = membership.T.to(features) @ features, membership.sum(0)
        self.means, self.is_absent = normalize(sums), counts == 0

        has_other_shots = counts[labels] > 1
        features, labels = features[has_other_shots], labels[has_other_shots]
        leave_one_out = (features * normalize(sums[labels] - features)).sum(1, keepdim=True)
        similarities = self._compute_similarities(features).scatter(1, labels[:, None], leave_one_out)
        gaps = similarities.amax(1) - leave_one_out[:, 0]
        self.margins = gaps.quantile(leniency).repeat(num_classes).scatter_reduce(0, labels, gaps, "amax")

        class_count = int((~self.is_absent).sum())
        auc = (similarities[:, ~self.is_absent] < leave_one_out).sum(1) / (class_count - 1)
        mean_auc = torch.zeros(num_classes).scatter_reduce(0, labels, auc, "mean", include_self=False)
        beats_chance = bdtrc(int((auc == 1).sum()) - 1, len(labels), 1 / class_count) < _SIGNIFICANCE_LEVEL
        self.margins[(mean_auc < _MIN_AUC) | (not beats_chance)] = torch.inf

    def predict_labels(self, features: Tensor, labels: Tensor) -> Tensor:
        """Return each image's label, or the nearest class if its similarity is higher by more than the margin."""
        similarities = self._compute_similarities(normalize(features))
        max_similarities, nearest = similarities.max(1)
        gaps = max_similarities - similarities.gather(1, labels[:, None])[:, 0]
        return torch.where(gaps > self.margins[labels], nearest, labels)

    def _compute_similarities(self, features: Tensor) -> Tensor:
        return (features @ self.means.T).masked_fill(self.is_absent, -torch.inf)
