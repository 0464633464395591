"""Starting DataLoader workers, with `fork` where possible, in a process that also runs generation threads and CUDA.

A forked child has only the forking thread, so a lock that another thread holds at that moment is never released. Torch,
NumPy, OpenCV, SQLite and the import system all have such locks. Workers therefore start between generator calls.
"""

import functools
import gc
import itertools
import multiprocessing
import os
import pickle
import sys
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from multiprocessing.context import BaseContext
from pathlib import Path
from threading import Condition, get_ident
from types import FunctionType
from typing import Any

import cv2
from torch.utils.data import DataLoader, Dataset

from lightning_synth.errors import SettingError, format_error

_CALL_TIMEOUT_SECONDS = 30  # A longer generator call is assumed to wait for a device or a server, not to hold a lock.
_RESUME_DELAY_SECONDS = 0.2  # Keeps generation paused between the forks of one DataLoader.
_MAX_WRAPPED_DATASETS = 16  # Only this many items of a list are searched, because it may hold a whole data set.


class _ForkBarrier:
    """A readers-writer lock: any number of generator calls, or one fork."""

    def __init__(self) -> None:
        self._condition = Condition()
        self._call_start_times: dict[int, float] = {}
        self._pending_fork_count = 0
        self._resume_time = 0.0

    @contextmanager
    def delay_forks(self) -> Iterator[None]:
        """Make workers wait to start until the block ends. It is not reentrant."""
        with self._condition:
            while self._pending_fork_count or time.monotonic() < self._resume_time:
                self._condition.wait(_RESUME_DELAY_SECONDS)
            self._call_start_times[get_ident()] = time.monotonic()
        try:
            yield
        finally:
            with self._condition:
                del self._call_start_times[get_ident()]
                self._condition.notify_all()

    @contextmanager
    def pause_generation(self) -> Iterator[None]:
        """Wait for the running generator calls, and keep new ones from starting until the block ends."""
        with self._condition:
            self._pending_fork_count += 1
            try:
                deadline = max(self._call_start_times.values(), default=0) + _CALL_TIMEOUT_SECONDS
                self._condition.wait_for(lambda: not self._call_start_times, deadline - time.monotonic())
                yield
            finally:
                self._pending_fork_count -= 1
                self._resume_time = time.monotonic() + _RESUME_DELAY_SECONDS


_barrier = _ForkBarrier()
delay_forks = _barrier.delay_forks

if sys.platform != "win32":
    from multiprocessing.context import ForkContext, ForkProcess

    class _WorkerProcess(ForkProcess):
        def start(self) -> None:
            with _barrier.pause_generation(), warnings.catch_warnings():
                # Python warns about any other thread, including the idle pools of OpenMP and OpenCV.
                warnings.filterwarnings("ignore", "This process .* is multi-threaded", DeprecationWarning)
                super().start()

        def run(self) -> None:
            gc.freeze()  # Finalizing inherited garbage, such as CUDA tensors and SQLite connections, is unsafe.
            cv2.setNumThreads(0)  # The pool's threads were not inherited. Unlike 1, 0 does not try to join them.
            super().run()

    class _WorkerContext(ForkContext):
        Process = _WorkerProcess


def get_worker_context(requested: str | BaseContext | None) -> BaseContext:
    """Resolve a `multiprocessing_context` argument.

    None means `fork` on Linux, unless the program has set the start method to `spawn`, and Python's default elsewhere.
    A global `forkserver` is not treated as a choice, because Python sets it as soon as any library creates a lock.
    """
    if isinstance(requested, BaseContext):
        return requested
    start_methods, global_method = multiprocessing.get_all_start_methods(), multiprocessing.get_start_method(True)
    prefers_fork = sys.platform == "linux" and "fork" in start_methods and global_method != "spawn"
    method = requested or ("fork" if prefers_fork else global_method or start_methods[0])
    return _WorkerContext() if method == "fork" else multiprocessing.get_context(method)


@functools.cache
def patch_default_worker_context(dataset_class: type[Dataset]) -> None:
    """Make `get_worker_context(None)` the default of every DataLoader that reads an instance of `dataset_class`.

    Other trainers build their DataLoaders themselves, and a Dataset has no hook that runs before workers start. The
    global start method, other DataLoaders, and those that have a `multiprocessing_context` are unchanged.
    """
    upstream_iter = DataLoader.__iter__

    @functools.wraps(upstream_iter)
    def iterate(loader: DataLoader) -> Any:
        uses_default = loader.num_workers > 0 and loader.multiprocessing_context is None
        if uses_default and _contains_dataset(loader.dataset, dataset_class, set()):
            loader.multiprocessing_context = get_worker_context(None)
        return upstream_iter(loader)

    DataLoader.__iter__ = iterate  # type: ignore[method-assign]


def _contains_dataset(value: Any, dataset_class: type[Dataset], visited_ids: set[int]) -> bool:
    """Whether `value` is an instance of `dataset_class` or wraps one, as `Subset` and `ConcatDataset` do."""
    if isinstance(value, dataset_class):
        return True
    if not (isinstance(value, Dataset) or hasattr(type(value), "__getitem__")) or id(value) in visited_ids:
        return False
    visited_ids.add(id(value))
    if isinstance(value, list | tuple | dict):
        children: Iterable[Any] = itertools.islice(
            value.values() if isinstance(value, dict) else value, _MAX_WRAPPED_DATASETS
        )
    else:
        children = getattr(value, "__dict__", {}).values()
    return any(_contains_dataset(child, dataset_class, visited_ids) for child in children)


def require_picklable(arguments: Mapping[str, Any]) -> None:
    """Check that a worker that is not forked can receive each of `arguments`, which are keyed by parameter name.

    Raises:
        SettingError: If one cannot be pickled, or is defined in a notebook, which the worker cannot import.
    """
    for parameter, value in arguments.items():
        try:
            with Path(os.devnull).open("wb") as sink:
                _CheckingPickler(sink).dump(value)
        except Exception as error:  # A user's object can raise anything.
            alternative = ", or pass multiprocessing_context='fork'" if sys.platform == "linux" else ""
            raise SettingError(
                f"`{parameter}` cannot be pickled ({format_error(error)}), and loader workers that start with spawn or "
                f"forkserver need that. Define it at the top level of a Python file, set num_workers=0{alternative}."
            ) from error


class _CheckingPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value).__module__.startswith("multiprocessing."):  # Locks and queues pickle only as a worker starts.
            return int, ()
        is_in_main = isinstance(value, type | FunctionType) and value.__module__ == "__main__"
        if is_in_main and not Path(getattr(sys.modules["__main__"], "__file__", "")).is_file():
            raise pickle.PicklingError(f"{value.__qualname__} is defined in an interactive session")
        return NotImplemented
