"""A fast generator, a module that records its batches, and helpers. All of them use only the public API."""

import hashlib
import json
import time
from pathlib import Path

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from PIL import Image
from torchvision.transforms import v2

from lightning_synth import BOB, Generator, LoRA, Sample, SyntheticCocoDataModule


class Noise(Generator):
    """Generates noise from each request's seed, and records every seed in `seeds` and in the file `journal`."""

    def __init__(self, style: str = "plain", journal: str | None = None, seconds: float = 0):
        self.style, self.journal, self.seconds = style, journal, seconds
        self.seeds, self.loads = [], 0

    def recipe(self):
        return {"style": self.style}

    def load(self, workspace):
        self.loads += 1
        self.device = workspace.world.device

    def generate(self, requests):
        time.sleep(self.seconds * len(requests))
        self.seeds += [request.seed for request in requests]
        if self.journal:
            with Path(self.journal).open("a") as journal:
                journal.write("".join(f"{request.seed}\n" for request in requests))
        return [self.generate_sample(request) for request in requests]

    def generate_sample(self, request):
        width, height = request.source.record.frame
        rng = np.random.default_rng([request.seed, *self.style.encode()])
        return Sample(Image.fromarray(rng.integers(256, size=(height, width, 3), dtype=np.uint8)))


def hash_pixels(image):
    return hashlib.md5(image.contiguous().numpy().tobytes()).hexdigest()


def summarize_batch(batch):
    """Summarize each sample of either task as (pixel hash, is synthetic, image ID or label)."""
    if len(batch) == 3:
        return [(hash_pixels(image), bool(flag), int(label)) for image, label, flag in zip(*batch, strict=True)]
    return [
        (hash_pixels(image), target["is_synthetic"], target["image_id"]) for image, target in zip(*batch, strict=True)
    ]


def load_first_epoch(data):
    data.prepare_data()
    data.setup("fit")
    return [sample for batch in data.train_dataloader() for sample in summarize_batch(batch)]


def get_synthetic_hashes(samples):
    return {pixels for pixels, is_synthetic, _ in samples if is_synthetic}


class Recorder(LightningModule):
    def __init__(self, estimates_steps: bool = False):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
        self.estimates_steps = estimates_steps
        self.batches = {}

    @property
    def epochs(self):
        return {epoch: [sample for batch in batches for sample in batch] for epoch, batches in self.batches.items()}

    def training_step(self, batch, batch_idx):
        self.batches.setdefault(self.current_epoch, []).append(summarize_batch(batch))
        return self.layer.weight.sum() + self.layer.bias.sum()

    def validation_step(self, batch, batch_idx):
        assert not get_synthetic_hashes(summarize_batch(batch))

    def sample_losses(self, batch):
        return torch.tensor([float(image_id) for _, _, image_id in summarize_batch(batch)])

    def configure_optimizers(self):
        if self.estimates_steps:  # Lightning then requests the loader before it restores its counters.
            assert self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), 0.1)


def create_noise_data(root, generator=None, **options):
    defaults = {"expansion": 3, "batch_size": 6, "train_transform": v2.Identity()}
    return SyntheticCocoDataModule(root, generator or Noise(), **defaults | options)


def create_format_1_bob():
    """Return a BOB with the defaults of the first release, which the changelog lists."""
    return BOB(
        captioner="Qwen/Qwen2.5-VL-3B-Instruct",
        template="A photo of a {classname} in the {background} background with the {pose} pose.",
        plain_template="A photo of a {classname}.",
        lora=LoRA(max_steps=3000),
        check=False,
    )


def create_quiet_trainer(**options):
    disabled = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    return Trainer(**{"accelerator": "cpu", "num_sanity_val_steps": 0} | disabled | options)


def fit(data, module=None, ckpt_path=None, **options):
    module = module or Recorder()
    create_quiet_trainer(**options).fit(module, data, ckpt_path=ckpt_path)
    return module


def edit_coco(root, split, change):
    path = root / f"annotations/instances_{split}.json"
    coco = json.loads(path.read_text())
    change(coco)
    path.write_text(json.dumps(coco))


def read_directory(directory):
    return {path.relative_to(directory): path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def list_pool_images(directory="synth_pool"):
    return sorted(path for path in Path(directory).glob("*/samples/*/*") if path.suffix in (".png", ".jpg"))
