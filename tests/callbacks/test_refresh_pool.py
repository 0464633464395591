import gc
import threading
import tracemalloc
from collections import Counter
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint
from support import Noise, Recorder, create_noise_data, fit, get_synthetic_hashes, list_pool_images, read_directory
from torchvision.transforms import v2

from lightning_synth import BOBFewShotDataModule, SynthError
from lightning_synth.callbacks import RatioSchedule, RefreshPool


def count_replaced(epochs):
    return [
        len(get_synthetic_hashes(after) - get_synthetic_hashes(before)) for before, after in pairwise(epochs.values())
    ]


@pytest.mark.parametrize(("workers", "reload"), [(0, 0), (2, 1), (2, 0)], ids=["none", "restarted", "persistent"])
def test_refresh_replaces_exactly_its_fraction_and_a_second_run_generates_nothing(scenes, workers, reload):
    def run_training():
        data = create_noise_data(scenes, num_workers=workers)
        options = {"callbacks": [RefreshPool(0.25)], "reload_dataloaders_every_n_epochs": reload}
        return fit(data, max_epochs=5, **options).epochs, data.generator

    epochs, generator = run_training()
    assert count_replaced(epochs) == [6] * 4
    assert all(len(epoch) == 36 and len(get_synthetic_hashes(epoch)) == 24 for epoch in epochs.values())
    assert not get_synthetic_hashes(epochs[0]) & get_synthetic_hashes(epochs[4])  # The oldest are replaced first.
    assert len(generator.seeds) == 24 + 4 * 6  # There is no refresh after the last epoch.
    second_epochs, generator = run_training()
    assert (second_epochs, generator.loads) == (epochs, 0)


def test_refresh_is_balanced_across_classes(boots):
    options = {"images_per_class": 4, "synthetic_ratio": None, "train_transform": v2.Identity(), "return_origin": True}
    data = BOBFewShotDataModule(boots, Noise(), **options)
    epochs = fit(data, max_epochs=5, callbacks=[RefreshPool(0.5, every_n_epochs=2)]).epochs
    assert count_replaced(epochs) == [0, 12, 0, 12]
    assert Counter(label for _, _, label in set(epochs[2]) - set(epochs[1])) == dict.fromkeys(range(6), 2)


def test_max_variants_bounds_the_disk(scenes):
    epochs = fit(create_noise_data(scenes), max_epochs=6, callbacks=[RefreshPool(0.5, max_variants=3)]).epochs
    assert count_replaced(epochs) == [12] * 5
    assert all(len(get_synthetic_hashes(epoch)) == 24 for epoch in epochs.values())
    assert len(list_pool_images()) == 36
    with pytest.raises(SynthError, match="max_variants"):
        fit(create_noise_data(scenes), max_epochs=2, callbacks=[RefreshPool(max_variants=2)])


def test_read_only_rotates_through_the_stored_variants(scenes):
    create_noise_data(scenes).generate(variants=4)
    before = read_directory("synth_pool")
    epochs = fit(create_noise_data(scenes, mode="read_only"), max_epochs=6, callbacks=[RefreshPool(0.5)]).epochs
    assert count_replaced(epochs) == [12] * 5
    assert len(set.union(*map(get_synthetic_hashes, epochs.values()))) == 48
    assert read_directory("synth_pool") == before


def test_read_only_without_spare_variants_warns(scenes):
    create_noise_data(scenes).generate()
    data = create_noise_data(scenes, mode="read_only")
    with pytest.warns(UserWarning, match="--variants"):
        assert count_replaced(fit(data, max_epochs=2, callbacks=[RefreshPool()]).epochs) == [0]


def test_hardest_policy_refreshes_the_sources_with_the_highest_loss(scenes):
    epochs = fit(create_noise_data(scenes), max_epochs=3, callbacks=[RefreshPool(0.25, policy="hardest")]).epochs
    for before, after in pairwise(epochs.values()):  # The recorder's loss is the image id.
        assert sorted(image_id for _, _, image_id in set(after) - set(before)) == [10, 10, 11, 11, 12, 12]


def test_hardest_policy_requires_sample_losses(scenes):
    class ModuleWithoutLosses(LightningModule):
        training_step, configure_optimizers = Recorder.training_step, Recorder.configure_optimizers

    with pytest.raises(SynthError, match=r"ModuleWithoutLosses\.sample_losses"):
        fit(create_noise_data(scenes), ModuleWithoutLosses(), max_epochs=2, callbacks=[RefreshPool(policy="hardest")])


def test_spare_device_generates_the_same_images_during_the_epoch(scenes):
    prefetch_started = threading.Event()

    class ThreadCheckingNoise(Noise):
        def generate(self, requests):
            if len(self.seeds) >= 24:
                assert threading.current_thread() is not threading.main_thread()
                prefetch_started.set()
            return super().generate(requests)

    class WaitingRecorder(Recorder):
        def on_validation_start(self):
            assert prefetch_started.wait(30)

    data = create_noise_data(scenes, ThreadCheckingNoise())
    prefetched_epochs = fit(data, WaitingRecorder(), max_epochs=3, callbacks=[RefreshPool(device="cpu:1")]).epochs
    assert prefetched_epochs == fit(create_noise_data(scenes), max_epochs=3, callbacks=[RefreshPool()]).epochs
    assert (len(data.generator.seeds), data.generator.device) == (36, torch.device("cpu:1"))


@pytest.mark.filterwarnings("ignore:You're resuming")
@pytest.mark.parametrize(("workers", "estimates_steps"), [(0, False), (2, False), (2, True)])
@pytest.mark.parametrize(
    ("checkpoint_options", "step"),
    [
        ({}, 12),
        ({"save_on_train_epoch_end": False}, 12),
        ({"every_n_train_steps": 4}, 12),
        ({"every_n_train_steps": 4}, 8),
    ],
    ids=["epoch end", "validation end", "last batch", "mid-epoch"],
)
@pytest.mark.parametrize("mode", ["cache", "online"])
def test_resumed_run_gets_the_batches_of_an_uninterrupted_run(
    scenes, mode, checkpoint_options, step, workers, estimates_steps
):
    def run_training(*callbacks, ckpt_path=None):
        data = create_noise_data(scenes, mode=mode, num_workers=workers, train_transform=None)
        callbacks = [RefreshPool(0.25, policy="hardest"), RatioSchedule("linear", 0.7, 0.3), *callbacks]
        options = {"max_epochs": 4, "callbacks": callbacks, "enable_checkpointing": ckpt_path is None}
        module = fit(data, Recorder(estimates_steps), ckpt_path, **options)
        return [batch for batches in module.batches.values() for batch in batches]

    expected_batches = run_training(ModelCheckpoint("saved", "{step}", save_top_k=-1, **checkpoint_options))
    assert run_training(ckpt_path=Path(f"saved/step={step}.ckpt")) == expected_batches[step:]


def test_reused_datamodule_gives_two_runs_the_same_samples(scenes):
    data = create_noise_data(scenes)
    first, second = (fit(data, max_epochs=3, callbacks=[RefreshPool()]).epochs for _ in range(2))
    assert first == second
    assert count_replaced(fit(data, max_epochs=2).epochs) == [0]


@pytest.mark.slow
def test_memory_is_constant_over_fifty_refreshes(scenes):
    memory_sizes = []

    class MemoryRecorder(Callback):
        def on_train_epoch_end(self, trainer, module):
            module.batches.clear()
            if trainer.current_epoch in (10, 50):
                gc.collect()
                memory_sizes.append(tracemalloc.get_traced_memory()[0])

    tracemalloc.start()
    try:
        data = create_noise_data(scenes, batch_size=36)
        fit(data, max_epochs=51, limit_val_batches=0, callbacks=[RefreshPool(0.25, max_variants=999), MemoryRecorder()])
    finally:
        tracemalloc.stop()
    assert len(list_pool_images()) == 24 + 50 * 6
    assert memory_sizes[1] - memory_sizes[0] < 300_000  # Retaining the images would take 3 MB.
