"""Training a classifier on real and synthetic images."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, one_hot
from torchmetrics.classification import MulticlassStatScores
from torchvision.transforms import v2
from tqdm.auto import tqdm

from lightning_synth.errors import SettingError, require, require_range
from lightning_synth.tasks.base import OptimizerName, Task, find_batch_norms
from lightning_synth.tasks.classifiers import Clip, ProbedNetwork, build_classifier
from lightning_synth.tasks.probe import select_probe_batches

_FEW_SHOT_THRESHOLD, _MANY_SHOT_THRESHOLD = 5, 20  # real training images per class
_DEFAULT_RATE = 1e-4
_RELATIVE_RATE = 0.004  # a fraction of the weights' root mean square
_PROBE_RATE = 0.3  # divided by the feature count, so that a step changes the logits equally for any backbone
_PROBE_SMOOTHING = 0.1  # a fitted probe already classifies its few images, and would only become overconfident
_LEGACY_PROMPT = "a photo of a {classname}."  # for checkpoints that store no prompt


class ClassificationTask(Task):
    """A classifier with BOB's loss, scored by `val_accuracy` and `val_mean_class_accuracy`.

    With a `BOBFewShotDataModule` it also scores the classes that have many (over 20), a medium number and few
    (under 5) real training images.

    Args:
        num_classes: The number of classes. The command line takes it from the data.
        model: A timm model; the Hub id or directory of a CLIP, or of a vision backbone of transformers such as
            DINOv2, which train LoRAs; or `tiny`, which needs no download.
        class_names: The name of each label. By default, those of the training data. CLIP requires them.
        pretrained: Whether a timm model starts from its published weights.
        model_options: Passed to `timm.create_model`. For a model of transformers, `lora_rank`.
        real_weight: The weight of the real images' mean loss. The synthetic images' has `1 - real_weight`.
        mix_probability: The fraction of batches with MixUp or CutMix, which never mix real and synthetic images.
        normalize: Whether images are normalized as the model expects. Disable it if your transform does that.
        optimizer: `adamw`, or `sgd` with momentum 0.9.
        learning_rate: The peak rate, after a warm-up and before a cosine decay. By default 1e-4, or for a pretrained
            network with batch norms 0.4% of its weights' magnitude. It applies to a probe only with `freeze_backbone`.
        weight_decay: The optimizer's weight decay.
        probe: Whether a pretrained timm model gets a head that is first fitted to the real training images, on features
            of several depths. False keeps timm's random head, and trains every layer at the same rate.
        freeze_backbone: Whether only the probe is trained.

    Raises:
        SettingError: If `num_classes` is missing, or an argument is out of range or unknown.
        ModelError: If the pretrained weights cannot be loaded.

    Example:
        ```python
        data = BOBFewShotDataModule("data/aircraft", shots=5, descriptor="aircraft")
        task = ClassificationTask(data.num_classes, "facebook/dinov2-small", freeze_backbone=True)
        Trainer(max_steps=100).fit(task, data)
        ```
    """

    requires_origin = True
    """Makes `BOBFewShotDataModule` add `is_synthetic` to each batch, because the loss weights images by it."""

    def __init__(
        self,
        num_classes: int | None = None,
        model: str = "resnet50.a1_in1k",
        class_names: list[str] | None = None,
        pretrained: bool = True,
        model_options: dict[str, Any] | None = None,
        real_weight: float = 0.5,
        mix_probability: float = 0.2,
        normalize: bool = True,
        optimizer: OptimizerName = "adamw",
        learning_rate: float | None = None,
        weight_decay: float = 1e-4,
        probe: bool = True,
        freeze_backbone: bool = False,
    ) -> None:
        super().__init__(
            class_names, optimizer, _DEFAULT_RATE if learning_rate is None else learning_rate, weight_decay
        )
        if not num_classes:
            raise SettingError(f"num_classes={num_classes!r} must be at least 1. Pass `data.num_classes`.")
        require_range("real_weight", real_weight, 0, 1)
        require_range("mix_probability", mix_probability, 0, 1)
        require_range("learning_rate", learning_rate, 0)
        require(
            not freeze_backbone or (pretrained and probe and model != "tiny"),
            f"freeze_backbone=True requires a pretrained model with a probe, got {model=}, {pretrained=}, {probe=}.",
        )
        self.save_hyperparameters()
        self.num_classes, self.real_weight, self.mix_probability = num_classes, real_weight, mix_probability
        self._build_classifier = partial(
            build_classifier, str(model), num_classes, class_names, model_options or {}, freeze_backbone
        )
        self.classifier, normalizer = self._build_classifier(pretrained, probe and pretrained)
        self._explicit_rate, self._default_rate = learning_rate, _estimate_learning_rate(self.classifier)
        self._is_frozen, self._has_prompt = freeze_backbone, False
        self.normalize = normalizer if normalize else torch.nn.Identity()
        self.mix = v2.RandomChoice([v2.MixUp(alpha=0.2, num_classes=num_classes), v2.CutMix(num_classes=num_classes)])
        self.score = MulticlassStatScores(num_classes, average=None)

    def setup(self, stage: str) -> None:
        self._class_counts = self._get_data_attribute("class_counts", None)
        if isinstance(self.classifier, Clip) and not self._has_prompt:
            descriptor, self._has_prompt = self._get_data_attribute("descriptor", "object"), True
            if descriptor != "object":
                self.classifier.set_prompt(f"a {descriptor} photo of a {{classname}}")

    def forward(self, images: Tensor) -> Tensor:
        with self._get_batch_norm_context():
            return self.classifier(self.normalize(images))

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if not self.global_step and isinstance(self.classifier, ProbedNetwork) and not self.classifier.probe.is_fitted:
            self._fit_probe(self.classifier, batch)

    def training_step(self, batch: Sequence[Tensor], batch_idx: int) -> Tensor:
        images, labels = batch[:2]
        is_synthetic = batch[2].bool() if len(batch) > 2 else torch.zeros_like(labels, dtype=torch.bool)
        targets = one_hot(labels, self.num_classes).float()
        if torch.rand(()) < self.mix_probability:
            images = images.clone()
            for rows in filter(torch.any, (~is_synthetic, is_synthetic)):
                images[rows], targets[rows] = self.mix(images[rows], labels[rows])
        smoothing = _PROBE_SMOOTHING if isinstance(self.classifier, ProbedNetwork) else 0
        losses = cross_entropy(self(images), targets, reduction="none", label_smoothing=smoothing)
        loss = (losses * _compute_loss_weights(is_synthetic, self.real_weight)).sum()
        self.log("train_loss", loss, prog_bar=True, batch_size=len(labels))
        return loss

    def sample_losses(self, batch: Sequence[Tensor]) -> Tensor:
        """Return one loss per image, for `RefreshPool(policy="hardest")`."""
        with self.freeze_batch_norms():
            return cross_entropy(self(batch[0]), batch[1], reduction="none")

    def validation_step(self, batch: Sequence[Tensor], batch_idx: int) -> None:
        self._evaluate(batch, "val")

    def test_step(self, batch: Sequence[Tensor], batch_idx: int) -> None:
        self._evaluate(batch, "test")

    def predict_step(self, batch: Sequence[Tensor], batch_idx: int) -> Tensor:
        """Return the class probabilities, of shape (images, classes)."""
        return self(batch[0]).softmax(-1)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        if isinstance(self.classifier, Clip):
            checkpoint["prompt"] = self.classifier.prompt

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Restore the type of head and the prompt that the checkpoint's weights were trained with."""
        super().on_load_checkpoint(checkpoint)
        has_probe = "classifier.probe.is_fitted" in checkpoint["state_dict"]
        if has_probe != isinstance(self.classifier, ProbedNetwork):
            self.classifier = self._rebuild_network(lambda: self._build_classifier(False, has_probe)[0])
        if isinstance(self.classifier, Clip):
            self.classifier.set_prompt(checkpoint.get("prompt", _LEGACY_PROMPT))
            self._has_prompt = True

    def _get_batch_norm_context(self) -> AbstractContextManager[None]:
        """Keep pretrained statistics, which few images estimate poorly, unless a high learning rate would diverge."""
        is_low_rate = self._is_frozen or (self._explicit_rate or 0) <= 1.5 * self._default_rate
        return (
            self.freeze_batch_norms() if is_low_rate and isinstance(self.classifier, ProbedNetwork) else nullcontext()
        )

    @torch.no_grad()
    def _fit_probe(self, network: ProbedNetwork, first_batch: Any) -> None:
        strategy, batches = self.trainer.strategy, select_probe_batches(self.trainer.train_dataloader)
        progress = tqdm(
            batches or (), "Fitting the probe", leave=False, disable=not (batches and strategy.is_global_zero)
        )
        on_device = (strategy.batch_to_device(strategy.precision_plugin.convert_input(batch)) for batch in progress)
        features, labels = [], []
        with self._get_batch_norm_context():
            for batch in on_device if batches else [first_batch]:
                features.append(network.extract_features(self.normalize(batch[0])).float().cpu())
                labels.append(batch[1].cpu())
        state = network.probe.compute_fitted_state(torch.cat(features), torch.cat(labels))
        network.probe.load_state_dict(strategy.broadcast(state))

    def _get_parameter_groups(self) -> list[dict[str, Any]]:
        if not isinstance(self.classifier, ProbedNetwork):
            return super()._get_parameter_groups()
        probe = self.classifier.probe
        head = {"params": list(probe.parameters()), "lr": _PROBE_RATE / probe.linear.in_features}
        head_parameters = set(probe.parameters())
        backbone_parameters = [
            parameter for parameter in self.parameters() if parameter.requires_grad and parameter not in head_parameters
        ]
        groups = [{"params": backbone_parameters, "lr": self._default_rate}, head] if backbone_parameters else [head]
        if self._explicit_rate is not None:
            groups[0]["lr"] = self._explicit_rate
        return groups

    def _evaluate(self, batch: Sequence[Tensor], stage: str) -> None:
        logits, labels = self(batch[0]), batch[1]
        self.score.update(logits.argmax(-1), labels)
        self.log(f"{stage}_loss", cross_entropy(logits, labels), batch_size=len(labels), sync_dist=True)

    def _compute_scores(self) -> dict[str, Tensor]:
        counts = self.score.compute()
        correct, total = counts[:, 0], counts[:, 4]
        groups = {"mean_class_accuracy": torch.ones_like(total, dtype=torch.bool)}
        if self._class_counts:
            shots = torch.tensor(self._class_counts, device=total.device)
            many, few = shots > _MANY_SHOT_THRESHOLD, shots < _FEW_SHOT_THRESHOLD
            groups |= {"accuracy_many": many, "accuracy_medium": ~many & ~few, "accuracy_few": few}
        per_class = {name: (correct / total)[members & (total > 0)] for name, members in groups.items()}
        means = {name: accuracies.mean() for name, accuracies in per_class.items() if len(accuracies)}
        return {"accuracy": correct.sum() / total.sum()} | means


def _compute_loss_weights(is_synthetic: Tensor, real_weight: float) -> Tensor:
    """Return each image's weight in the loss, without synchronizing with the device.

    A batch of only real or only synthetic images gets a plain mean.
    """
    group_sizes = torch.where(is_synthetic, is_synthetic.sum(), (~is_synthetic).sum())
    group_weights = torch.where(is_synthetic, 1.0 - real_weight, float(real_weight))
    return group_weights.where(group_sizes < len(is_synthetic), 1) / group_sizes


def _estimate_learning_rate(network: nn.Module) -> float:
    """Scale the rate with the weights: batch norms cancel their magnitude, so it differs tenfold between models."""
    if not find_batch_norms(network):
        return _DEFAULT_RATE
    sizes = [weight.detach().square().mean().sqrt() for weight in network.parameters() if weight.ndim > 1]
    return _RELATIVE_RATE * torch.stack(sizes).median().item()
