"""The two experiments on the miniature that the demo runs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer, seed_everything
from PIL import Image
from torchvision.transforms import v2

from lightning_synth import miniature
from lightning_synth.callbacks.progress import StepBar
from lightning_synth.data import Record
from lightning_synth.datamodules import BOBFewShotDataModule, SyntheticCocoDataModule, SyntheticDataModule
from lightning_synth.miniature.scenes import PORTRAIT_SIZE
from lightning_synth.perception.segmenters import fill_boxes
from lightning_synth.recon import ReCon
from lightning_synth.recon.verification import LabelVerifier
from lightning_synth.tasks import ClassificationTask, DetectionTask


@dataclass(frozen=True)
class Experiment:
    write_data: Callable[..., Path]
    create_datamodule: Callable[..., SyntheticDataModule]
    create_arms: Callable[[], dict[str, dict[str, Any]]]
    """Returns the DataModule's arguments by arm name. Only the last arm generates images."""
    create_task: Callable[[int], LightningModule]
    steps: int
    metric: str
    score_name: str

    def train_and_score(self, data: SyntheticDataModule, steps: int, seed: int) -> float:
        """Train a new model for `steps` optimizer steps, and return its validation score in percent."""
        seed_everything(seed)
        task = self.create_task(data.num_classes)
        quiet_settings: dict[str, Any] = dict.fromkeys(
            ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
        )
        Trainer(devices=1, max_steps=steps, limit_val_batches=0, callbacks=[StepBar()], **quiet_settings).fit(
            task, data
        )
        return 100 * Trainer(devices=1, **quiet_settings).validate(task, data, verbose=False)[0][self.metric]


def count_label_errors(
    images: Sequence[Image.Image], records: Sequence[Record], class_names: Sequence[str]
) -> tuple[int, int]:
    """Return the counts of false negatives and false positives of `miniature.judge()` on `images`."""
    errors = LabelVerifier(miniature.judge(), fill_boxes, class_names, ReCon.score_threshold).verify(images, records)
    false_negative_count = sum(int(image_errors.false_negatives.sum()) for image_errors in errors)
    return false_negative_count, sum(len(image_errors.false_positives) for image_errors in errors)


EXPERIMENTS = {
    "detection": Experiment(
        miniature.write_scenes,
        partial(SyntheticCocoDataModule, batch_size=16),
        lambda: {
            "real only": {"expansion": 1, "train_transform": v2.RandomHorizontalFlip()},
            "classic": {"expansion": 1},
            "full recipe": {"generator": miniature.recon(), "expansion": 3, "paste": miniature.paste(new_objects=25)},
        },
        partial(DetectionTask, model="tiny", learning_rate=5e-3),
        steps=600,
        metric="val_map",
        score_name="mAP",
    ),
    "classification": Experiment(
        miniature.write_classes,
        partial(BOBFewShotDataModule, shots=5, descriptor="boot", image_size=PORTRAIT_SIZE, batch_size=30),
        lambda: {"real only": {"images_per_class": 0}, "real + BOB": {"generator": miniature.bob()}},
        partial(ClassificationTask, model="tiny", learning_rate=5e-3),
        steps=1000,
        metric="val_accuracy",
        score_name="Accuracy",
    ),
}
