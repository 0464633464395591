"""The lock that lets one batch's host work overlap another batch's device work, and copies to and from the device.

`Generator.generate` starts with the lock held, and `host_work` releases it. Every function that calls a model, such as
`sample`, `detect_objects` and `segment_image`, acquires it with `device_work`, so it can be called inside or outside
`host_work`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from threading import Lock

import torch
from torch import Tensor

_MAX_PINNED_BYTES = 2**26  # An asynchronous copy allocates pinned memory, which torch never frees.

_lock_state: ContextVar["tuple[Lock | None, bool]"] = ContextVar("lock_state", default=(None, False))
"""The lock that this thread shares with other batches, and whether this thread holds it."""


@contextmanager
def use_device_lock(lock: "Lock | None") -> Iterator[None]:
    """Hold `lock`, except inside `host_work`. With None, `host_work` does nothing, and a held lock stays held."""
    with _set_lock_state(lock, False), device_work():
        yield


@contextmanager
def host_work() -> Iterator[None]:
    """Mark a section of `generate` that calls no model, such as decoding or resizing, so that another batch can run.

    That batch runs in another thread, so a generator that uses this must not store a batch's state on itself. Do not
    enter it while holding a lock of your own, which can deadlock. Leaving it blocks until the other batch releases the
    device, so put a loop inside it and not around it.
    """
    yield from _switch_lock(False)


@contextmanager
def device_work() -> Iterator[None]:
    """Mark the call of a model. As a context manager or a decorator, it acquires the lock unless it is already held."""
    yield from _switch_lock(True)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy `tensor` to `device`. On CUDA, the copy does not wait for the queued kernels."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def to_host(*tensors: Tensor) -> list[Tensor]:
    """Copy `tensors` to the CPU with one synchronization, during which another batch can queue kernels."""
    copies = [
        tensor.to("cpu", non_blocking=tensor.is_cuda and tensor.nbytes <= _MAX_PINNED_BYTES) for tensor in tensors
    ]
    if get_cuda_devices := [tensor.device for tensor in tensors if tensor.is_cuda]:
        copy_event = torch.cuda.current_stream(get_cuda_devices[0]).record_event()
        with host_work():
            copy_event.synchronize()
    return copies


def to_uint8(pixels: Tensor) -> Tensor:
    """Convert floats in [0, 1], which need not be finite, to uint8. Integer pixels are returned unchanged."""
    return (pixels.float().nan_to_num().clamp(0, 1) * 255).round().byte() if pixels.is_floating_point() else pixels


def _switch_lock(should_hold: bool) -> Iterator[None]:
    lock, is_held = _lock_state.get()
    if lock is None or is_held == should_hold:
        yield
        return
    switch, switch_back = (lock.acquire, lock.release) if should_hold else (lock.release, lock.acquire)
    switch()
    try:
        with _set_lock_state(lock, should_hold):
            yield
    finally:
        switch_back()


@contextmanager
def _set_lock_state(lock: "Lock | None", is_held: bool) -> Iterator[None]:
    token = _lock_state.set((lock, is_held))
    try:
        yield
    finally:
        _lock_state.reset(token)
