"""How loader workers start, and how batches reach the training process."""

import multiprocessing
import subprocess
import sys
import threading
import time
import warnings
from pathlib import Path

import cv2
import pytest
import torch
from lightning import Fabric
from support import Noise, create_noise_data, fit, load_first_epoch
from torch.utils.data import ConcatDataset, DataLoader, Subset

from lightning_synth import BOBFewShotDataModule, SynthError
from lightning_synth.callbacks import RefreshPool

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers are forked only on Linux")

UNGUARDED_SCRIPT = """
import sys
from support import fit, create_noise_data

print("started")
data = create_noise_data(sys.argv[1], num_workers=2, train_transform=lambda image, target: (image, target))
print(len(fit(data, max_epochs=1).epochs[0]))
"""


def return_inputs(image, target):
    return image, target


def test_script_without_main_guard_trains_with_a_lambda(scenes):
    Path("train.py").write_text(UNGUARDED_SCRIPT)
    result = subprocess.run([sys.executable, "train.py", scenes], capture_output=True, text=True, timeout=300)
    assert result.stdout.split() == ["started", "36"], result.stderr


def test_workers_leave_the_global_start_method_unchanged_and_do_not_warn(scenes):
    start_method = multiprocessing.get_start_method()
    (timer := threading.Timer(60, print)).start()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert len(load_first_epoch(create_noise_data(scenes, num_workers=1))) == 36
    timer.cancel()
    assert not [warning for warning in caught if "fork" in str(warning.message)]
    assert multiprocessing.get_start_method() == start_method


def test_workers_do_not_inherit_a_lock_from_background_generation(scenes):
    lock, is_generating = threading.Lock(), threading.Event()

    class LockingGenerator(Noise):
        def generate(self, requests):
            with lock:
                if threading.current_thread() is not threading.main_thread():
                    is_generating.set()
                    time.sleep(0.5)
                return super().generate(requests)

    def transform(image, target):
        assert lock.acquire(timeout=5)
        lock.release()
        cv2.GaussianBlur(torch.zeros(1024, 1024).numpy(), (9, 9), 1)  # Large enough to use OpenCV's thread pool.
        return image, target

    class WaitForGeneration(RefreshPool):
        def on_validation_start(self, trainer, module):
            assert is_generating.wait(30)

    data = create_noise_data(scenes, LockingGenerator(), num_workers=2, eval_transform=transform)
    data.eval_dataset()[0]  # Starts OpenCV's threads before the fork.
    options = {"limit_train_batches": 1, "val_check_interval": 1, "callbacks": [WaitForGeneration(device="cpu")]}
    assert list(fit(data, max_epochs=2, **options).epochs) == [0, 1]


@pytest.mark.parametrize("parameter", ["train_transform", "eval_transform", "collate_fn"])
@pytest.mark.parametrize("context", ["spawn", multiprocessing.get_context("forkserver"), None])
def test_unpicklable_argument_is_named_before_generation(scenes, monkeypatch, parameter, context):
    if context is None:
        monkeypatch.setattr(multiprocessing, "get_all_start_methods", lambda: ["spawn"])
        monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none: None)
    data = create_noise_data(
        scenes, num_workers=1, multiprocessing_context=context, **{parameter: lambda *inputs: inputs}
    )
    with pytest.raises(SynthError, match=f"`{parameter}` cannot be pickled"):
        fit(data, max_epochs=1)
    assert data.generator.loads == 0


def test_notebook_function_is_rejected_without_fork(scenes, monkeypatch):
    monkeypatch.setattr(return_inputs, "__module__", "__main__")
    monkeypatch.setattr(sys.modules["__main__"], "return_inputs", return_inputs, raising=False)
    monkeypatch.delattr(sys.modules["__main__"], "__file__", raising=False)
    data = create_noise_data(scenes, num_workers=1, multiprocessing_context="spawn", train_transform=return_inputs)
    with pytest.raises(SynthError, match=r"`train_transform` .* interactive session"):
        data.train_dataloader()


def test_unknown_start_method_is_rejected(scenes):
    with pytest.raises(SynthError, match=r"`multiprocessing_context` is 'thread'\. Give one of: .*spawn"):
        create_noise_data(scenes, multiprocessing_context="thread")


def test_unpicklable_dataset_is_named(boots):
    class LocalDataset(list):
        pass

    records = BOBFewShotDataModule(boots, Noise()).splits["train"]
    root = LocalDataset((record.load(), record.label) for record in records)
    options = {"class_names": list("abcdef"), "num_workers": 1, "multiprocessing_context": "spawn"}
    with pytest.raises(SynthError, match="`root` cannot be pickled"):
        BOBFewShotDataModule(root, Noise(), **options).train_dataloader()


def test_custom_loader_names_an_unpicklable_transform(scenes):
    data = create_noise_data(scenes, train_transform=lambda image, target: (image, target))
    options = {"num_workers": 1, "collate_fn": data.collate_fn}
    with pytest.raises(SynthError, match=r"`train_transform` cannot be pickled.*multiprocessing_context='fork'"):
        list(DataLoader(data.train_dataset(), multiprocessing_context="spawn", **options))


class Wrapper:
    def __init__(self, dataset):
        self.dataset, self.owner = dataset, self

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        return self.dataset[index]


@pytest.mark.parametrize("split", ["train", "val"])
@pytest.mark.parametrize("trainer", ["loop", "fabric", "accelerate"])
def test_custom_loader_forks_its_workers(scenes, split, trainer):
    transforms = dict.fromkeys(["train_transform", "eval_transform"], lambda image, target: (image, target))
    data = create_noise_data(scenes, **transforms)
    dataset = data.train_dataset() if split == "train" else data.eval_dataset()
    dataset = Wrapper(ConcatDataset([Subset(dataset, range(3))]))
    loader = DataLoader(dataset, num_workers=1, collate_fn=data.collate_fn)
    if trainer == "fabric":
        loader = Fabric(accelerator="cpu").setup_dataloaders(loader)
    elif trainer == "accelerate":
        loader = pytest.importorskip("accelerate.data_loader").prepare_data_loader(loader)
    assert len(list(loader)) == 3


def test_loader_of_another_dataset_keeps_the_default_context(scenes, monkeypatch):
    create_noise_data(scenes).eval_dataset()
    monkeypatch.setattr(DataLoader, "_get_iterator", lambda loader: iter([loader.multiprocessing_context]))
    assert list(DataLoader(Wrapper([1]), num_workers=1)) == [None]


def test_spawned_worker_loads_the_same_samples(scenes):
    options = {"paste": True, "train_transform": None}
    actual = load_first_epoch(create_noise_data(scenes, num_workers=1, multiprocessing_context="spawn", **options))
    assert actual == load_first_epoch(create_noise_data(scenes, **options))


def load_without_shared_memory(loader):
    """Limit the file size in the workers, which makes allocations fail as a full /dev/shm does."""
    import resource

    loader.worker_init_fn = lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
    loader.timeout = 60
    return list(loader)


@pytest.mark.parametrize("loader_type", ["detection", "classification", "custom collate_fn", "custom loader"])
def test_training_continues_when_shared_memory_is_full(scenes, boots, loader_type):
    def create_loader(num_workers):
        if loader_type == "classification":
            return BOBFewShotDataModule(boots, Noise(), images_per_class=1, num_workers=num_workers).train_dataloader()
        collate_fn = (lambda examples: [image for image, _ in examples]) if "collate_fn" in loader_type else None
        data = create_noise_data(scenes, masks=True, num_workers=num_workers, collate_fn=collate_fn)
        if loader_type != "custom loader":
            return data.train_dataloader()
        context = "fork" if num_workers else None
        options = {"num_workers": num_workers, "collate_fn": data.collate_fn, "multiprocessing_context": context}
        return DataLoader(data.train_dataset(), 6, **options)

    torch.testing.assert_close(load_without_shared_memory(create_loader(1)), list(create_loader(0)), rtol=0, atol=0)


def test_collate_fn_that_needs_shared_memory_reports_the_cause(boots):
    data = BOBFewShotDataModule(boots, images_per_class=0, num_workers=1, collate_fn=torch.utils.data.default_collate)
    with pytest.raises(SynthError, match=r"out of shared memory.*--shm-size"):
        load_without_shared_memory(data.train_dataloader())


def test_unpicklable_batch_raises_instead_of_hanging(scenes):
    loader = create_noise_data(scenes, num_workers=1, collate_fn=lambda examples: threading.Lock()).train_dataloader()
    loader.timeout = 60
    with pytest.raises(TypeError, match="cannot pickle"):
        list(loader)


def test_any_tensor_of_a_collate_fn_arrives_unchanged(scenes):
    def collate(examples):
        images = torch.stack([image for image, _ in examples])
        channels_last = images.contiguous(memory_format=torch.channels_last)
        return [images.bfloat16(), images[:, :, ::2], channels_last, images[:0], images.sum(), images > 0.5]

    expected, actual = (
        next(iter(create_noise_data(scenes, num_workers=count, collate_fn=collate).train_dataloader()))
        for count in (0, 1)
    )
    torch.testing.assert_close(actual, expected)
    assert actual[2].is_contiguous(memory_format=torch.channels_last)
