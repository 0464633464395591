"""Train a custom LightningModule on real and synthetic images, and refresh the samples with the highest loss.

python examples/own_module.py data/pets --descriptor pet --shots 5
"""

import torch
from jsonargparse import auto_cli
from lightning import LightningModule, Trainer, seed_everything
from torch import Tensor
from torch.nn.functional import cross_entropy
from torchvision.models import resnet18

from lightning_synth import BOB, BOBFewShotDataModule, Generator
from lightning_synth.callbacks import RefreshPool


class Classifier(LightningModule):
    """An ordinary LightningModule, with no special handling of synthetic images. A batch is `(images, labels)`."""

    def __init__(self, num_classes: int) -> None:
        super().__init__()
        self.network = resnet18(num_classes=num_classes)

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        images, labels = batch
        losses = cross_entropy(self.network(images), labels, reduction="none")
        self._losses = losses.detach()
        self.log("train_loss", losses.mean(), batch_size=len(labels))
        return losses.mean()

    def sample_losses(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        """Return one loss per image. `RefreshPool` calls this right after the step, so no forward pass is needed."""
        return self._losses

    def validation_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> None:
        images, labels = batch
        accuracy = (self.network(images).argmax(1) == labels).float().mean()
        self.log("val_accuracy", accuracy, prog_bar=True, batch_size=len(labels), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 1e-3)


def main(
    root: str,
    generator: Generator | None = None,
    descriptor: str = "object",
    shots: int | None = None,
    images_per_class: int = 100,
    image_size: int = 224,
    max_epochs: int = 20,
) -> Trainer:
    """Fit a ResNet-18 on the class directories in `root`."""
    seed_everything(0)
    data = BOBFewShotDataModule(
        root,
        generator or BOB(),
        descriptor=descriptor,
        shots=shots,
        images_per_class=images_per_class,
        image_size=image_size,
    )
    trainer = Trainer(max_epochs=max_epochs, callbacks=[RefreshPool(fraction=0.25, policy="hardest")])
    trainer.fit(Classifier(data.num_classes), data)
    return trainer


if __name__ == "__main__":
    auto_cli(main)
