"""Selects the device that models run on, and measures peak memory."""

import os
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from threading import Event, Thread

import psutil
import torch

from lightning_synth.errors import get_first_line

_POLL_INTERVAL_SECONDS = 0.05


def select_device(requested: str | torch.device | None, trainer_device: torch.device | None) -> torch.device:
    """Resolve `"cuda"` without an index to this process's GPU, even before a Trainer has assigned one."""
    device = torch.device(requested or trainer_device or _get_default_device())
    if device.type == "cpu" and not requested:
        _warn_if_gpu_is_unusable()
    if device != torch.device("cuda"):
        return device
    if trainer_device and trainer_device.type == "cuda":
        return trainer_device
    if local_rank := os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID"):
        # A launcher may make only this process's GPU visible.
        return torch.device("cuda", int(local_rank) % max(1, torch.cuda.device_count()))
    return device


def _get_default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"


def _warn_if_gpu_is_unusable() -> None:
    if torch.cuda.is_available() or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return
    # `device_count` asks the driver's management library, which works where the CUDA runtime does not.
    if not (torch.cuda.device_count() or shutil.which("nvidia-smi")):
        return
    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:  # A build without CUDA raises AssertionError.
        warnings.warn(
            f"This machine has an NVIDIA GPU or driver, but torch {torch.__version__} cannot use it, so the models "
            f"run on the CPU, which is much slower. The cause: {get_first_line(error).rstrip('.')}. Update the driver, "
            "install a build of torch for the CUDA version that `nvidia-smi` shows, or pass device='cpu'.",
            stacklevel=1,
        )


@dataclass
class MemoryUsage:
    peak: int = 0
    """In bytes: the reserved GPU memory if any was used, and else the process's resident size."""


@contextmanager
def measure_peak_memory() -> Iterator[MemoryUsage]:
    """Yield a `MemoryUsage` whose `peak` is final when the context exits."""
    memory, done, process = MemoryUsage(psutil.Process().memory_info().rss), Event(), psutil.Process()

    def poll_resident_size() -> None:
        while not done.wait(_POLL_INTERVAL_SECONDS):
            memory.peak = max(memory.peak, process.memory_info().rss)

    for device in get_cuda_devices():
        torch.cuda.reset_peak_memory_stats(device)
    (poller := Thread(target=poll_resident_size, daemon=True)).start()
    try:
        yield memory
    finally:
        done.set()
        poller.join()
    memory.peak = sum(map(torch.cuda.max_memory_reserved, get_cuda_devices())) or memory.peak


def get_cuda_devices() -> range:
    """Return the CUDA device indices, or none before CUDA is initialized, because a query would initialize it."""
    return range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
