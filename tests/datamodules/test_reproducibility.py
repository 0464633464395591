"""Samples depend on the seed and the epoch, and not on workers, resumes or the Trainer's loader settings."""

import random
from types import ModuleType

import cv2
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler, ModelCheckpoint
from support import Recorder, create_noise_data, fit, summarize_batch
from torch.utils.data import DataLoader

from lightning_synth.callbacks import RefreshPool

pytestmark = pytest.mark.filterwarnings("ignore:You're resuming", "ignore:Be aware that when using `ckpt_path`")


class SlottedSampler:
    __slots__ = ("rng",)

    def __init__(self):
        self.rng = np.random.default_rng()

    def __call__(self):
        return self.rng.random()


def create_module_sampler():
    module = ModuleType("augmentation_utilities")
    module.rng = np.random.default_rng()
    return lambda: module.rng.random()


def create_albumentations_sampler():
    albumentations = pytest.importorskip("albumentations")
    pipeline = albumentations.Compose([albumentations.OneOf([albumentations.GaussNoise(p=1)], p=1)])
    return lambda: float(pipeline(image=np.full((4, 4, 3), 0.5, np.float32))["image"].mean())


# Each value creates a function that returns a random number from 0 to 1.
SAMPLER_FACTORIES = {
    "random": lambda: random.random,
    "random.Random": lambda: random.Random().random,
    "numpy": lambda: np.random.rand,
    "numpy.Generator": lambda: np.random.default_rng().random,
    "numpy.RandomState": lambda: np.random.RandomState().rand,
    "torch": lambda: lambda: float(torch.rand(())),
    "torch.Generator": lambda: lambda *, rng=torch.Generator(): float(torch.rand((), generator=rng)),  # noqa: B008
    "opencv": lambda: lambda: float(cv2.randu(np.zeros(1), 0, 1)[0]),
    "slots": SlottedSampler,
    "module attribute": create_module_sampler,
    "albumentations in a function": create_albumentations_sampler,
}


def create_transform(draw_number):
    return lambda image, target: (torch.full((3, 1, 1), draw_number()), target)


def read_samples(loader):
    return [sample for batch in loader for sample in summarize_batch(batch)]


def list_batches(module):
    return [batch for batches in module.batches.values() for batch in batches]


@pytest.mark.filterwarnings("error:.*different results for the same seed")
@pytest.mark.parametrize("name", SAMPLER_FACTORIES)
def test_random_draws_do_not_depend_on_workers(scenes, name):
    def load_samples(num_workers):
        transform = create_transform(SAMPLER_FACTORIES[name]())
        options = {"train_transform": transform, "eval_transform": transform, "num_workers": num_workers}
        data = create_noise_data(scenes, expansion=1, batch_size=3, **options)
        return read_samples(data.train_dataloader()) + read_samples(data.val_dataloader())

    expected = load_samples(0)
    assert len({pixels for pixels, _, _ in expected}) == 16
    assert load_samples(2) == expected


def test_random_collate_fn_does_not_depend_on_workers(scenes):
    rng = np.random.default_rng()

    def load_batches(num_workers):
        data = create_noise_data(scenes, num_workers=num_workers, collate_fn=lambda _: (rng.random(), random.random()))
        return list(data.train_dataloader())

    expected = load_batches(0)
    assert len(set(expected)) == 6
    assert load_batches(2) == expected


def test_loading_restores_the_random_state(scenes):
    rng = random.Random()
    transform = create_transform(lambda: rng.random() * random.random() * np.random.rand())
    loader = create_noise_data(scenes, expansion=1, train_transform=transform).train_dataloader()
    expected = rng.getstate(), random.getstate(), np.random.get_state()[1].tolist()
    read_samples(loader)
    assert (rng.getstate(), random.getstate(), np.random.get_state()[1].tolist()) == expected


def test_workers_of_a_custom_loader_do_not_repeat_each_others_draws(scenes):
    data = create_noise_data(scenes, expansion=1, train_transform=create_transform(np.random.default_rng().random))
    options = {"num_workers": 2, "collate_fn": data.collate_fn, "multiprocessing_context": "fork"}
    loader = DataLoader(data.train_dataset(), 3, **options)
    assert len({pixels for _ in range(2) for pixels, _, _ in read_samples(loader)}) == 24


def test_transform_that_cannot_be_seeded_warns(scenes):
    data = create_noise_data(
        scenes, expansion=1, train_transform=create_transform(lambda: np.random.default_rng().random())
    )
    with pytest.warns(UserWarning, match="`train_transform` gives different results for the same seed"):
        data.train_dataloader()


@pytest.mark.parametrize("mode", ["cache", "online"])
def test_each_pass_outside_a_trainer_is_the_next_epoch(scenes, mode):
    def create_data():
        return create_noise_data(scenes, expansion=2, mode=mode, train_transform=None)

    expected = list(fit(create_data(), max_epochs=3).epochs.values())
    data = create_data()
    assert [read_samples(data.train_dataloader()) for _ in range(3)] == expected
    data = create_data()
    first, second = data.train_dataloader(), data.train_dataloader()
    assert list(map(read_samples, [first, second, first])) == expected


@pytest.mark.parametrize("batch_count", [2, 6, 8])
def test_state_dict_resumes_a_custom_loop(scenes, batch_count):
    def iterate_batches(data, epoch_count):
        return (summarize_batch(batch) for _ in range(epoch_count) for batch in data.train_dataloader())

    original, resumed = (create_noise_data(scenes, train_transform=None) for _ in range(2))
    batches = iterate_batches(original, 3)
    for _ in range(batch_count):
        next(batches)
    resumed.load_state_dict(original.state_dict())
    assert list(iterate_batches(resumed, 3 - batch_count // 6)) == list(batches)


@pytest.mark.parametrize(
    "options",
    [
        {"reload_dataloaders_every_n_epochs": 1},
        {"reload_dataloaders_every_n_epochs": 2, "limit_train_batches": 3},
        {"use_distributed_sampler": False, "limit_train_batches": 0.75},
        {"val_check_interval": 3, "check_val_every_n_epoch": None},
        {"max_steps": 10},
        {"overfit_batches": 3},
    ],
    ids=str,
)
def test_workers_and_resumes_do_not_change_the_batches(scenes, options):
    def train(num_workers, *callbacks, ckpt_path=None, estimates_steps=False, **options):
        transform = create_transform(np.random.default_rng().random)
        data = create_noise_data(scenes, expansion=2, train_transform=transform, num_workers=num_workers)
        options |= {"callbacks": [RefreshPool(), *callbacks], "enable_checkpointing": bool(callbacks)}
        return list_batches(fit(data, Recorder(estimates_steps), ckpt_path, max_epochs=3, **options))

    expected = train(0, ModelCheckpoint("saved", "{step}", save_top_k=-1, every_n_train_steps=1), **options)
    assert train(1, **options) == expected
    assert train(0, ckpt_path="saved/step=5.ckpt", **options) == expected[5:]
    for step in (2, 3, 4, 5):
        assert train(step % 2, ckpt_path=f"saved/step={step}.ckpt", estimates_steps=True, **options) == expected[step:]


def test_reloading_does_not_change_the_batches(scenes):
    def train(**options):
        return fit(
            create_noise_data(scenes, train_transform=None), max_epochs=3, callbacks=[RefreshPool()], **options
        ).epochs

    assert train(reload_dataloaders_every_n_epochs=1) == train()


def test_overfitting_repeats_the_same_samples(scenes):
    epochs = fit(create_noise_data(scenes, num_workers=1), max_epochs=2, overfit_batches=2).epochs
    assert (epochs[0], len(epochs[0])) == (epochs[1], 12)


def test_accumulation_that_a_callback_sets_applies_with_workers(scenes):
    module = fit(
        create_noise_data(scenes, num_workers=1), max_steps=2, callbacks=[GradientAccumulationScheduler({0: 2})]
    )
    assert {epoch: len(batches) for epoch, batches in module.batches.items()} == {0: 4}


def test_loader_that_is_passed_to_a_trainer_resumes_at_its_epoch(scenes):
    def train(**options):
        return fit(create_noise_data(scenes, num_workers=1).train_dataloader(), max_epochs=2, **options).epochs

    expected = train(enable_checkpointing=True, callbacks=[ModelCheckpoint("saved", "{epoch}", save_top_k=-1)])
    assert train(ckpt_path="saved/epoch=0.ckpt") == {1: expected[1]}
