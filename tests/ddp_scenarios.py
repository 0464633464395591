"""The functions that each process of a multi-process test runs. They write their results to JSON files."""

import json
import multiprocessing
import os
import resource
import time
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import DDPStrategy
from shapes import create_disc_paste
from support import Noise, Recorder, create_noise_data, create_quiet_trainer, fit

from lightning_synth import BOBFewShotDataModule, SynthError, miniature
from lightning_synth.callbacks import LogSamples, RefreshPool
from lightning_synth.generation import DistributedContext

TIMEOUT_SECONDS = 4


def run_in_environment(environment, function, *args):
    """A child of a fork server has the environment that the server started with, so replace it first."""
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(1)
    function(*args)


class SlowOnRankOne(Noise):
    """Its first `load` on rank 1 takes longer than the timeout of the trainer's process group."""

    def load(self, workspace):
        if workspace.world.rank == 1 and not self.loads:
            time.sleep(1.5 * TIMEOUT_SECONDS)
        super().load(workspace)


def is_dark(sample):
    return sample.image.getpixel((0, 0))[0] < 128


def train(root, mode, generator, **trainer_options):
    data = create_noise_data(root, generator, synthetic_ratio=0.5, batch_size=4, mode=mode, keep=is_dark)
    callbacks = [RefreshPool(0.25, policy="hardest"), LogSamples(sources=1)]
    return fit(data, max_epochs=3, callbacks=callbacks, **trainer_options)


def train_with_short_timeout(root, mode, node_count):
    dist.init_process_group("gloo")  # With the default timeout, because the processes start at different times.
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=TIMEOUT_SECONDS))
    # Online generation runs between training steps, whose collective operations have the short timeout.
    generator = (Noise if mode == "online" else SlowOnRankOne)(journal="journal")
    module = train(root, mode, generator, strategy=DDPStrategy(), num_nodes=node_count, devices=2 // node_count)
    Path(f"rank_{dist.get_rank()}.json").write_text(json.dumps(module.batches))


class MeanLabel(LightningModule):
    def validation_step(self, batch, batch_idx):
        self.log("mean", batch[1].float().mean(), batch_size=len(batch[1]), sync_dist=True)


class FailsOnRankOne(Noise):
    def generate(self, requests):
        reason = "flagged" if os.environ["RANK"] == "1" else None
        return [replace(sample, rejected=reason) for sample in super().generate(requests)]


def validate_and_fail(root):
    """Validate, validate on a missing dataset, fail one rank's samples, and then fine-tune on a full disk."""
    rank, results = int(os.environ["RANK"]), {"mean_labels": []}
    for batch_size in (1, 4):
        data = BOBFewShotDataModule(root, images_per_class=0, image_size=32, batch_size=batch_size)
        (scores,) = create_quiet_trainer(devices=2, strategy="ddp").validate(MeanLabel(), data, verbose=False)
        results["mean_labels"].append(scores["mean"])

    try:
        create_quiet_trainer(devices=2, strategy="ddp").validate(MeanLabel(), BOBFewShotDataModule("missing_directory"))
    except SynthError as error:
        results["data_error"] = str(error)

    data = BOBFewShotDataModule(root, FailsOnRankOne(), images_per_class=1)
    data.generate(world=DistributedContext(rank, 2))
    results["stored_and_failed"] = data.synthetic_set.count_known_samples()

    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    bob = miniature.bob(lora=replace(miniature.LORA, checkpoint_seconds=0))
    try:
        BOBFewShotDataModule(root, bob).generate(world=DistributedContext(rank, 2))
    except SynthError as error:
        results["disk_error"] = str(error)
    Path(f"rank_{rank}.json").write_text(json.dumps(results))


class EpochWriter(Recorder):
    def __init__(self, name):
        super().__init__()
        self.name = name

    def on_train_end(self):
        Path(f"{self.name}_{self.global_rank}.json").write_text(json.dumps(self.epochs))


def train_in_pickled_ranks(root):
    """Train on a used DataModule, and then on its loader alone. Like `spawn`, `forkserver` pickles both."""
    multiprocessing.set_forkserver_preload([__name__])
    for name in ("datamodule", "loader"):
        data = create_noise_data(root, paste=create_disc_paste() if name == "datamodule" else None)
        data.preview()
        strategy = DDPStrategy(start_method="forkserver")
        trainer = create_quiet_trainer(devices=2, strategy=strategy, max_epochs=2, limit_val_batches=0)
        trainer.fit(EpochWriter(name), data if name == "datamodule" else data.train_dataloader())
