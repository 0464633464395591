"""The processes of a run, and the collective operations that generation needs."""

import atexit
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cache, partial
from itertools import islice
from threading import current_thread, main_thread
from typing import Any, Self, cast

import torch
import torch.distributed as dist

from lightning_synth.errors import SynthError

_COLLECTIVE_TIMEOUT = timedelta(days=30)  # Lightning's process group times out after 30 minutes. A fill can take days.


class StopRequested(SystemExit):
    """The process received SIGTERM and reached a point where it can exit without losing finished work."""

    def __init__(self, code: int = 128 + signal.SIGTERM) -> None:
        super().__init__(code)


@dataclass(frozen=True)
class DistributedContext:
    """This process's rank and device. All ranks must call `gather` and the `run_*` methods together."""

    rank: int = 0
    size: int = 1
    device: torch.device | None = None
    """The accelerator that the trainer assigned to this process, if any."""
    should_stop: Callable[[], bool] = bool  # `bool()` is False, and unlike a lambda it can be pickled.

    @classmethod
    def current(cls) -> Self:
        """Return the context of torch's default process group, or of a single process if there is none."""
        return cls(dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else cls()

    def gather[T](self, value: T) -> list[T]:
        """Return every rank's `value`, in rank order."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=_get_long_timeout_group(dist.group.WORLD))
        return values

    def run_on_all[T](self, function: Callable[[], T]) -> T:
        """Call `function` on every rank. A `SynthError` or stop request on one rank is raised on all, so none hangs."""
        local_error: BaseException | None = None
        try:
            result = function()
        except (SynthError, StopRequested) as error:
            local_error = error
        if errors := list(filter(None, [local_error, *self.gather(local_error)])):
            raise min(errors, key=lambda error: isinstance(error, StopRequested))  # Prefer an error to a stop request.
        return result

    def run_on_rank_zero[T](self, function: Callable[[], T]) -> T:
        """Call `function` on rank 0, and return its result on every rank."""
        return cast(T, self.gather(self.run_on_all(lambda: function() if self.rank == 0 else None))[0])

    def run_in_rounds(self, steps: Iterator[Any], step_count: int) -> None:
        """Exhaust each rank's `steps`, and synchronize after every `step_count`, so that an error stops all soon."""
        while any(self.gather(self.run_on_all(lambda: len(list(islice(steps, step_count))) == step_count))):
            pass

    def raise_if_stop_requested(self) -> None:
        if self.should_stop():
            raise StopRequested


@contextmanager
def stop_on_sigterm(context: DistributedContext) -> Iterator[DistributedContext]:
    """Yield a copy of `context` whose `should_stop` reports SIGTERM, unless Lightning or the user handles it."""
    if current_thread() is not main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield context
        return
    received_signals: list[int] = []
    stoppable_context = replace(context, should_stop=partial(_is_stop_requested, received_signals, context))
    signal.signal(signal.SIGTERM, lambda signal_number, frame: received_signals.append(signal_number))
    try:
        yield stoppable_context
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    stoppable_context.raise_if_stop_requested()


def _is_stop_requested(received_signals: list[int], context: DistributedContext) -> bool:
    return bool(received_signals) or context.should_stop()


@cache
def _get_long_timeout_group(_default_group: object) -> Any:
    return dist.new_group(backend="gloo", timeout=_COLLECTIVE_TIMEOUT)


@atexit.register
def _destroy_long_timeout_group() -> None:
    """Join the group's thread, because a gloo thread that frees tensors during shutdown aborts the process."""
    if _get_long_timeout_group.cache_info().currsize and dist.is_initialized():
        dist.destroy_process_group(_get_long_timeout_group(dist.group.WORLD))
    _get_long_timeout_group.cache_clear()  # The thread is joined when the last reference is dropped.
