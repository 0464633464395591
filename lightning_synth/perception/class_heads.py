"""Initializes a pretrained detector's class layers for new classes, from the published layers."""

import re
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from lightning_synth.text import normalize_class_name

_CLASS_LAYER = re.compile(
    r"\b(cls_score|bbox_pred|mask_fcn_logits|cls_logits|classification_head\.module_list"  # torchvision
    r"|class_labels_classifier|\w*class_embed|enc_score_head)\b"  # transformers
)
_BACKGROUND_NAME = "__background__"
_UNUSED_NAME = "N/A"  # COCO's category ids have gaps, whose rows were never trained as a class.


class PublishedHead:
    """The class layers of a published detector.

    A class starts from the published row of the same name. Any other class starts from the mean of the published
    classes' rows, which already distinguishes objects from background. A background or no-object row is kept.

    Args:
        state_dict: The published weights, under the detector's parameter names.
        published_names: The name of each published label. In torchvision, the first is the background.
        detector: The detector with new class layers, which `initialize` modifies.
        class_count: The number of classes of `detector`, without the background.
    """

    def __init__(
        self, state_dict: Mapping[str, Tensor], published_names: Sequence[str], detector: nn.Module, class_count: int
    ) -> None:
        self._published_names, self._class_count = published_names, class_count
        self._first_label = int(published_names[0] == _BACKGROUND_NAME)
        self._parameters, self._published = {}, {}
        for key, parameter in detector.named_parameters():
            published = state_dict.get(key, parameter)
            is_resized = published.shape != parameter.shape and published.shape[1:] == parameter.shape[1:]
            if is_resized and _CLASS_LAYER.search(key):
                self._parameters[key], self._published[key] = parameter, published.to(torch.float32, copy=True)

    @torch.no_grad()
    def initialize(self, class_names: Sequence[str] = ()) -> None:
        """Set the detector's class layers. Without `class_names`, every class starts from the mean row."""
        for key, weight in self._compute_weights(class_names).items():
            self._parameters[key].copy_(weight)

    def is_at_mean(self) -> bool:
        """Return whether the class layers are still as `initialize()` set them, and were not trained or loaded."""
        weights = self._compute_weights(())
        return all(torch.equal(value, weights[key].to(value)) for key, value in self._parameters.items())

    def _compute_weights(self, class_names: Sequence[str]) -> dict[str, Tensor]:
        mixture, weights = self._compute_mixture(class_names), {}
        new_count, old_count = mixture.shape
        for key, published in self._published.items():
            rows_per_label = (len(published) - len(self._parameters[key])) // (old_count - new_count)
            label_rows, extra_rows = published[: rows_per_label * old_count], published[rows_per_label * old_count :]
            # Box regression has adjacent rows for each label. The other layers repeat all labels for each anchor.
            label_rows = label_rows.reshape(1 if "bbox_pred" in key else rows_per_label, old_count, -1)
            new_rows = (mixture @ label_rows).reshape(-1, *published.shape[1:])
            weights[key] = torch.cat([new_rows, extra_rows])  # DETR's last row stands for no object.
        return weights

    def _compute_mixture(self, class_names: Sequence[str]) -> Tensor:
        """Return the (new labels, published labels) matrix that maps the published rows to the new ones."""
        identity = torch.eye(len(self._published_names), dtype=torch.float32)
        rows_by_name = {
            normalize_class_name(name).lower(): row
            for name, row in zip(self._published_names, identity, strict=True)
            if name not in (_BACKGROUND_NAME, _UNUSED_NAME)
        }
        mixture = torch.stack(list(rows_by_name.values())).mean(0).repeat(self._class_count, 1)
        for row, name in zip(mixture, class_names, strict=False):
            row.copy_(rows_by_name.get(normalize_class_name(name).lower(), row))
        return torch.cat([identity[: self._first_label], mixture])
