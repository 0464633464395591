"""Scenarios for the split records of the last release without a manifest.

`splits/released/` holds what that release wrote when it ran this file as a script. Do not record it again.
"""

import hashlib
import json
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer

from lightning_synth import BOBFewShotDataModule, SyntheticCocoDataModule

RELEASED_DIRECTORY = Path(__file__).with_name("splits") / "released"
SCENARIOS = {  # The layout, the image count of each version of the data set, and the DataModule's settings.
    **{f"stills_seed_{seed}": ("stills", [8], {"seed": seed, "val_fraction": 0.3}) for seed in range(6)},
    "stills_too_few": ("stills", [20], {"seed": 13}),
    "stills_grown": ("stills", [6, 20], {"val_fraction": 0.4}),
    "subset": ("stills", [20], {"train_fraction": 0.5, "seed": 3}),
    "clip": ("clip", [30], {}),
    "classes_grown": ("classes", [6, 12, 24], {"val_fraction": 0.4}),
    "shots_grown": ("classes", [6, 24], {"shots": 2, "val_fraction": 0.4}),
    "imbalance": ("classes", [24], {"imbalance": 3, "seed": 1}),
}
CHECKPOINT_SCENARIO = "stills_too_few"


class CountingModule(LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.val_count = torch.nn.Linear(1, 1), 0

    def training_step(self, batch, batch_idx):
        return self.layer.weight.sum()

    def validation_step(self, batch, batch_idx):
        self.val_count += len(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def create_trainer(max_epochs=1):
    options = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"], False)
    return Trainer(max_epochs=max_epochs, accelerator="cpu", num_sanity_val_steps=0, **options)


def create_noise(seed, width, height):
    values = hashlib.shake_128(str(seed).encode()).digest(3 * width * height)
    return np.frombuffer(values, np.uint8).reshape(height, width, 3)


def write_dataset(root, layout, count):
    """Write PPM files, whose bytes do not depend on an encoder's version."""
    for index in range(count):
        pixels = create_noise(index, 12, 12)
        if layout == "clip":
            pixels = create_noise(0, 16, 8).repeat(12, 0).repeat(12, 1)[:, 2 * index : 2 * index + 96]
        path = root / (f"class{index % 3}" if layout == "classes" else "images") / f"{index}.ppm"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(f"P6 {pixels.shape[1]} {pixels.shape[0]} 255\n".encode() + pixels.tobytes())
        if layout != "classes":
            (root / "labels").mkdir(exist_ok=True)
            (root / "labels" / f"{index}.txt").write_text("0 0.5 0.5 0.5 0.5")
            (root / "classes.txt").write_text("cat")


def create_data(root, name, **settings):
    layout, _, scenario_settings = SCENARIOS[name]
    if layout == "classes":
        return BOBFewShotDataModule(root, images_per_class=0, **scenario_settings | settings)
    return SyntheticCocoDataModule(root, expansion=1, **scenario_settings | settings)


def get_split_names(data):
    return {split: " ".join(record.file.stem for record in data.splits[split]) for split in ("train", "val")}


def record_scenarios():
    expected = {}
    for name, (layout, counts, _) in SCENARIOS.items():
        with tempfile.TemporaryDirectory() as directory:
            root, pool_dir = Path(directory, "data"), Path(directory, "pool")
            pool_dir.mkdir()
            os.environ["LIGHTNING_SYNTH_CACHE"] = str(Path(directory, "cache"))
            for count in counts:
                write_dataset(root, layout, count)
                data = create_data(root, name, pool_dir=pool_dir)
                expected[name] = get_split_names(data)
            (log,) = pool_dir.glob("trained-*.txt")
            expected[name]["log"] = Path(shutil.copy(log, RELEASED_DIRECTORY)).name
            if name == CHECKPOINT_SCENARIO:
                (trainer := create_trainer()).fit(CountingModule(), data)
                trainer.save_checkpoint(RELEASED_DIRECTORY / "model.ckpt")
    (RELEASED_DIRECTORY / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    record_scenarios()
