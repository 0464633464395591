"""Training a detector on real and synthetic images."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Self

import torch
from lightning.pytorch import Callback
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor
from torch.optim import Optimizer
from torchmetrics.detection import MeanAveragePrecision
from torchvision.models.detection import MaskRCNN

from lightning_synth.datamodules import SyntheticDataModule
from lightning_synth.errors import SettingError, require
from lightning_synth.perception.class_heads import PublishedHead
from lightning_synth.perception.trainable import (
    COCO_DETECTION_LIMIT,
    TransformersDetector,
    build_detector,
    get_detection_limit,
    raise_detection_limits,
    read_pretrained,
    resolve_pretrained,
)
from lightning_synth.tasks.base import OptimizerName, Task, get_library_datasets
from lightning_synth.tasks.coordinates import get_inverse_transform, transform_boxes, transform_masks

Batch = tuple[list[Tensor], list[dict[str, Any]]]

# The published recipes of DETR and its successors use these values, and training can diverge without them.
_DETR_GRADIENT_NORM, _DETR_BACKBONE_RATE_FACTOR = 0.1, 0.1
_MISSING_MASKS_MESSAGE = "Mask R-CNN requires masks, but the targets have none. Pass `masks=True` to the DataModule."

_should_download = ContextVar("downloads", default=True)


@contextmanager
def skip_pretrained_download() -> Iterator[None]:
    """Construct a `DetectionTask` without downloading pretrained weights, which a checkpoint is about to replace."""
    token = _should_download.set(False)
    try:
        yield
    finally:
        _should_download.reset(token)


class DetectionTask(Task):
    """A detector, scored by COCO's `val_map`, `val_map_50`, `val_map_75`, `val_mar_100` and `val_ap/<class name>`.

    Mask R-CNN's masks get the same scores, as `val_mask_map` and so on.

    Args:
        num_classes: The number of classes, without the background. The command line takes it from the data.
        model: One of torchvision's box or mask detectors; the Hub id or directory of a DETR, RT-DETR, D-FINE or
            RF-DETR; or `tiny`, a small FCOS for 64-pixel images that needs no download.
        pretrained_backbone: False starts every layer from random weights, and downloads none.
        model_options: Arguments of torchvision's builder, such as `min_size`, or settings of a transformers model's
            image processor or config, such as `size`. `tiny` also takes a timm `backbone`.
        optimizer: `adamw`, or `sgd` with momentum 0.9.
        learning_rate: The peak rate, after a warm-up and before a cosine decay.
        weight_decay: The optimizer's weight decay.
        class_names: The names of labels 1 and up, for the scores per class. By default, those of the data.
        pretrained_detector: Start from the whole published detector, whose class layers are adapted to your classes.
            False starts from an ImageNet backbone only, which an experiment on COCO itself requires.

    Raises:
        SettingError: If `num_classes` is missing, or `model` or `optimizer` is unknown.
        ModelError: If the pretrained weights cannot be loaded.

    Example:
        ```python
        data = SyntheticCocoDataModule("data/coco", expansion=2)
        task = DetectionTask(data.num_classes, "fasterrcnn_resnet50_fpn")
        trainer = Trainer(max_epochs=6)
        trainer.fit(task, data)
        batches_of_predictions = trainer.predict(task, data)
        ```
    """

    def __init__(
        self,
        num_classes: int | None = None,
        model: str = "fasterrcnn_resnet50_fpn",
        pretrained_backbone: bool = True,
        model_options: dict[str, Any] | None = None,
        optimizer: OptimizerName = "adamw",
        learning_rate: float = 1e-4,
        weight_decay: float = 1e-4,
        class_names: list[str] | None = None,
        pretrained_detector: bool = True,
    ) -> None:
        super().__init__(class_names, optimizer, learning_rate, weight_decay)
        if not num_classes:
            raise SettingError(f"num_classes={num_classes!r} must be at least 1. Pass `data.num_classes`.")
        self.save_hyperparameters()
        self.num_classes, self._max_object_count = num_classes, 0
        self._model_name, self._model_options = str(model), model_options or {}
        self._pretrained = resolve_pretrained(model, pretrained_backbone, pretrained_detector, self._model_options)
        self.detector, self._published_head = self._build_detector(download=_should_download.get())
        if self._published_head:
            self._published_head.initialize(self.class_names)
        self.has_masks = isinstance(self.detector, MaskRCNN)
        # The extended summary has each class's precision. `class_metrics` would match every box a second time.
        iou_type: Any = ("bbox", "segm") if self.has_masks else "bbox"
        self.score = MeanAveragePrecision(iou_type=iou_type, extended_summary=True)
        self.score.warn_on_many_detections = False

    @classmethod
    def load_from_checkpoint(cls, *args: Any, **kwargs: Any) -> Self:
        """Load the task as Lightning does, but without downloading pretrained weights."""
        with skip_pretrained_download():
            return super().load_from_checkpoint(*args, **kwargs)

    def configure_callbacks(self) -> list[Callback]:
        """Check the DataModule's settings in the first hook that runs, before any generation. Add no callbacks."""
        require(
            self._get_data_attribute("first_label", 1) == 1, "DetectionTask requires first_label=1, got first_label=0."
        )
        needs_masks = self.has_masks and self.trainer.state.fn != "predict"
        require(self._get_data_attribute("masks", True) or not needs_masks, _MISSING_MASKS_MESSAGE)
        return []

    def setup(self, stage: str) -> None:
        """Set the detection limits before the first batch, so that scores do not depend on the order of the images."""
        if isinstance(data := getattr(self.trainer, "datamodule", None), SyntheticDataModule):
            self._update_detection_limits(len(record.boxes) for records in data.splits.values() for record in records)

    def on_train_start(self) -> None:
        """Match the data's class names to the published rows, unless the class layers were loaded or trained."""
        super().on_train_start()
        if self._published_head and self._published_head.is_at_mean():
            self._published_head.initialize(self.class_names)
        self._published_head = None

    def forward(self, images: list[Tensor]) -> list[dict[str, Tensor]]:
        """Detect objects in (3, H, W) `images` with values in [0, 1].

        Returns:
            Each image's XYXY `boxes`, `labels` and `scores`. Mask R-CNN adds `masks`: (N, 1, H, W) probabilities.
        """
        # Detectors decode boxes in their heads' precision, and above 512, bfloat16 has a step of 4 pixels.
        with torch.autocast(self.device.type, enabled=False):
            results = self.detector(images)
        # FCOS and RetinaNet score the unused label 0 like any other.
        return [
            {name: values[detections["labels"] > 0] for name, values in detections.items()} for detections in results
        ]

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        self._update_detection_limits(len(target["boxes"]) for target in batch[1])
        loss = self._compute_loss(*batch)
        self.log("train_loss", loss, prog_bar=True, batch_size=len(batch[0]))
        return loss

    def sample_losses(self, batch: Batch) -> Tensor:
        """Return one loss per image, for `RefreshPool(policy="hardest")`."""
        with self.freeze_batch_norms():
            return torch.stack([self._compute_loss([image], [target]) for image, target in zip(*batch, strict=True)])

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        images, targets = batch
        self._update_detection_limits(len(target["boxes"]) for target in targets)
        results = self(images)
        if self.has_masks:
            results = [detections | {"masks": _binarize_masks(detections)} for detections in results]
        self.score.update(results, self._select_target_fields(targets, "iscrowd", "area"))

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self.validation_step(batch, batch_idx)

    def predict_step(self, batch: Batch, batch_idx: int) -> list[dict[str, Any]]:
        """Return the output of `forward` in each original image's pixels, with its `image_id`.

        Masks are COCO RLEs, so that those of a whole dataset fit in memory.
        """
        images, targets = batch
        dataset = next(iter(get_library_datasets(self.trainer.predict_dataloaders)), None)
        predictions = []
        for image, target, detections in zip(images, targets, self(images), strict=True):
            input_size = image.shape[-2], image.shape[-1]
            height, width = map(int, target.get("original_size", input_size))
            matrix = get_inverse_transform(dataset if "original_size" in target else None, input_size, (height, width))
            prediction = detections | {"image_id": target["image_id"]}
            prediction["boxes"] = transform_boxes(detections["boxes"], matrix, (height, width))
            if self.has_masks:
                prediction["masks"] = transform_masks(detections["masks"][:, 0], matrix, (height, width))
            predictions.append(prediction)
        return predictions

    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        if gradient_clip_val is None and isinstance(self.detector, TransformersDetector):
            gradient_clip_val = _DETR_GRADIENT_NORM
        self.clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Store what the checkpoint needs to load without a download, and to serve as ReCon's `detector`."""
        super().on_save_checkpoint(checkpoint)
        checkpoint["max_object_count"] = self._max_object_count
        checkpoint["pretrained"] = self._pretrained
        if isinstance(self.detector, TransformersDetector):
            checkpoint["hyper_parameters"] |= {
                "model": self._model_name,
                "model_options": self.detector.export_options(),
            }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Restore the detection limits, and rebuild the detector if other layers were pretrained in the checkpoint."""
        super().on_load_checkpoint(checkpoint)
        self._published_head = None
        if (pretrained := read_pretrained(checkpoint)) != self._pretrained:
            self._pretrained = pretrained
            self.detector = self._rebuild_network(lambda: self._build_detector(download=False)[0])
            raise_detection_limits(self.detector, self._max_object_count, self._model_options)
        self._update_detection_limits([checkpoint.get("max_object_count", 0)])

    def _update_detection_limits(self, object_counts: Iterable[int]) -> None:
        """Raise the detector's limits if an image has more objects than any earlier one."""
        if (object_count := max(object_counts, default=0)) <= self._max_object_count:
            return
        self._max_object_count = object_count
        limits = raise_detection_limits(self.detector, object_count, self._model_options)
        for option in (option for option, limit in limits.items() if limit < object_count):
            rank_zero_warn(
                f"An image has {object_count:,} objects, but {option}={limits[option]} limits the detections of "
                f"model={self._model_name!r}, which lowers its scores. Pass model_options="
                f"{ {option: 2 * object_count} }, or split the images into tiles."
            )

    def _build_detector(self, download: bool) -> tuple[torch.nn.Module, PublishedHead | None]:
        return build_detector(self._model_name, self.num_classes, self._pretrained, self._model_options, download)

    def _get_parameter_groups(self) -> list[dict[str, Any]]:
        if not isinstance(self.detector, TransformersDetector):
            return super()._get_parameter_groups()
        trained = {name: parameter for name, parameter in self.named_parameters() if parameter.requires_grad}
        backbone = [trained.pop(name) for name in list(trained) if ".backbone." in name]
        rate_factor = _DETR_BACKBONE_RATE_FACTOR if self._pretrained == "detector" else 1
        return [
            {"params": list(trained.values())},
            {"params": backbone, "lr": rate_factor * self._optimizer_options["lr"]},
        ]

    def _select_target_fields(self, targets: list[dict[str, Any]], *extras: str) -> list[dict[str, Tensor]]:
        """Keep only the fields that the detector uses, because a box detector would needlessly resize masks."""
        require(not self.has_masks or all("masks" in target for target in targets), _MISSING_MASKS_MESSAGE)
        names = ("boxes", "labels", *extras, *(["masks"] if self.has_masks else []))
        return [{name: target[name] for name in names if name in target} for target in targets]

    def _compute_loss(self, images: list[Tensor], targets: list[dict[str, Any]]) -> Tensor:
        return torch.stack([*self.detector(images, self._select_target_fields(targets)).values()]).sum()

    def _compute_scores(self) -> dict[str, Tensor]:
        # With a loader that is not from a DataModule of this library, each rank has seen different images.
        gathered: Any = self.all_gather(torch.tensor(self._max_object_count))
        limit = max(get_detection_limit(int(gathered.max())), COCO_DETECTION_LIMIT)
        self.score.max_detection_thresholds = sorted({1, 10, COCO_DETECTION_LIMIT, limit})[-3:]
        scores, logged = self.score.compute(), dict[str, Tensor]()
        names = _get_metric_names(self.class_names or self._get_data_attribute("class_names", ()))
        for logged_prefix, metric_prefix in ({"": "bbox_", "mask_": "segm_"} if self.has_masks else {"": ""}).items():
            # pycocotools computes `map` at 100 detections, and the other scores at the last threshold.
            precisions = scores[metric_prefix + "precision"][..., 0, -1]
            if len(valid := precisions[precisions >= 0]):
                scores[metric_prefix + "map"] = valid.mean().float()
            summary = ("map", "map_50", "map_75", "mar_100", f"mar_{limit}")
            logged |= {logged_prefix + name: scores[metric_prefix + name] for name in summary}
            for index, label in enumerate(scores["classes"].reshape(-1).tolist()):
                precision = precisions[:, :, index]  # at every IoU threshold and recall threshold
                if precision.min() >= 0:  # -1 for a class with no object in the split
                    logged[f"{logged_prefix}ap/{names.get(label, label)}"] = precision.mean().float()
        return logged


def _binarize_masks(detections: dict[str, Tensor]) -> Tensor:
    return detections["masks"][:, 0] > 0.5


def _get_metric_names(class_names: Sequence[str]) -> dict[int, str]:
    """Return a distinct name for each label that every logger accepts, including those that use it as a file name."""
    names: dict[int, str] = {}
    for label, class_name in enumerate(class_names, 1):
        name = re.sub(r"[^\w\-. ]|^\.|\.$", "_", class_name)[:200] or str(label)
        while name in names.values():
            name += f"_{label}"
        names[label] = name
    return names
