"""Recording which networks a run calls, on which inputs, and for how long."""

import time
from collections import Counter
from typing import Any, NamedTuple

import torch


class Call(NamedTuple):
    stage: str
    input_shape: torch.Size
    start: Any
    end: Any


class Stages:
    """Times the calls of networks. A GPU runs behind the host, so on CUDA this reads the device's clock."""

    def __init__(self, device):
        self.on_cuda, self.calls = device == "cuda", []

    def wrap_function(self, stage, function):
        """Return `function` with each call recorded. Its first tensor argument is taken to be the batch."""

        def run_timed(*args, **kwargs):
            start, result = self._read_clock(), function(*args, **kwargs)
            values = [value["sample"] if isinstance(value, dict) else value for value in args] + [*kwargs.values()]
            batch = next(value for value in values if isinstance(value, torch.Tensor))
            self.calls.append(Call(stage, batch.shape, start, self._read_clock()))
            return result

        return run_timed

    def sum_seconds(self):
        """Return the seconds of each stage. The device must have finished its work."""
        seconds = Counter()
        for stage, _, start, end in self.calls:
            seconds[stage] += start.elapsed_time(end) / 1000 if self.on_cuda else end - start
        return seconds

    def count_inputs(self):
        """Return how many batch rows each stage processed, by input width."""
        row_counts = Counter()
        for call in self.calls:
            row_counts[f"{call.stage} at {call.input_shape[-1]}"] += call.input_shape[0]
        return row_counts

    def _read_clock(self):
        if self.on_cuda:
            return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))
        return time.perf_counter()
