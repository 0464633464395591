"""Fine-tune a transformers detector on real and synthetic images.

python examples/transformers_detector.py data/coco --model facebook/detr-resnet-50
"""

from typing import Any

import torch
from jsonargparse import auto_cli
from lightning import LightningModule, Trainer, seed_everything
from torch import Tensor
from torchmetrics.detection import MeanAveragePrecision
from torchvision.ops import box_convert
from transformers import AutoImageProcessor, AutoModelForObjectDetection

from lightning_synth import Generator, ReCon, SyntheticCocoDataModule

Batch = tuple[list[Tensor], list[dict[str, Any]]]


class Detector(LightningModule):
    def __init__(self, model: str, class_names: list[str]) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.processor = AutoImageProcessor.from_pretrained(model)
        self.model = AutoModelForObjectDetection.from_pretrained(
            model,
            id2label=dict(enumerate(class_names)),
            label2id={name: label for label, name in enumerate(class_names)},
            ignore_mismatched_sizes=True,
        ).train()
        self.metric = MeanAveragePrecision()

    def forward(self, images: list[Tensor], labels: list[dict[str, Tensor]] | None = None) -> Any:
        inputs = self.processor(images, do_rescale=False, return_tensors="pt")  # The images are already in [0, 1].
        return self.model(**inputs.to(self.device), labels=labels)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        images, targets = batch
        loss = self(images, list(map(to_detr_labels, images, targets))).loss
        self.log("train_loss", loss, prog_bar=True, batch_size=len(images))
        return loss

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        images, targets = batch
        sizes = [image.shape[1:] for image in images]
        detections = self.processor.post_process_object_detection(self(images), threshold=0, target_sizes=sizes)
        self.metric.update(detections, targets)

    def on_validation_epoch_end(self) -> None:
        self.log("val_map", self.metric.compute()["map"].to(self.device), prog_bar=True, sync_dist=True)
        self.metric.reset()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 2e-5, weight_decay=1e-4)


def to_detr_labels(image: Tensor, target: dict[str, Any]) -> dict[str, Tensor]:
    """Convert the boxes to CXCYWH as fractions of the unpadded image, which resizing does not change."""
    height, width = image.shape[1:]
    corners = target["boxes"] / torch.tensor([width, height, width, height], device=image.device)
    return {"class_labels": target["labels"], "boxes": box_convert(corners, "xyxy", "cxcywh")}


def main(
    root: str,
    model: str = "facebook/detr-resnet-50",
    generator: Generator | None = None,
    expansion: float = 2,
    batch_size: int = 4,
    max_epochs: int = 10,
) -> Trainer:
    """Fit `model`, a Hub id or a directory, on the COCO, VOC or YOLO data set in `root`."""
    seed_everything(0)
    # These detectors number their classes from 0.
    data = SyntheticCocoDataModule(
        root, generator or ReCon(), expansion=expansion, first_label=0, batch_size=batch_size
    )
    trainer = Trainer(max_epochs=max_epochs, gradient_clip_val=0.1)
    trainer.fit(Detector(model, data.class_names), data)
    return trainer


if __name__ == "__main__":
    auto_cli(main)
