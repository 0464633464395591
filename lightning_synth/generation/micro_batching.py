"""Splitting a model's inputs into micro-batches that fit in the device's memory."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch

_MPS_OUT_OF_MEMORY_MESSAGES = ("MPS backend out of memory", "Invalid buffer size")
_FREE_MEMORY_FRACTION = 1 / 5
_MAX_BUDGET_BYTES = 8e9
_DEFAULT_BUDGET_BYTES = 1.6e9  # For an accelerator whose free memory is unknown.

log = logging.getLogger("lightning.pytorch.synth")


@dataclass
class MicroBatcher:
    """Applies a function in micro-batches, and halves their size when the device runs out of memory."""

    size: int
    """The maximum size of a micro-batch, in the unit of `item_size`."""
    activity: str | None = None
    """A word such as "captioning". If it is set, each reduction of `size` is logged."""

    @classmethod
    def for_pixels(cls, device: torch.device, bytes_per_pixel: int) -> Self:
        """Size the micro-batches in pixels. A GPU needs many images to be busy, and a CPU is fastest with one."""
        available_bytes = get_free_bytes(device)
        if available_bytes is None:
            return cls(1 if device.type == "cpu" else int(_DEFAULT_BUDGET_BYTES / bytes_per_pixel))
        return cls(int(min(_FREE_MEMORY_FRACTION * available_bytes, _MAX_BUDGET_BYTES) / bytes_per_pixel))

    def map[T](self, function: Callable[[Any], T], items: Any, item_size: int = 1) -> list[T]:
        """Return the result of `function` for each slice of `items`, which is a list or a tensor.

        Raises:
            RuntimeError: The out-of-memory error, if a single item does not fit.
        """
        results, start = [], 0
        while count := min(max(1, self.size // item_size), len(items) - start):
            try:
                results.append(function(items[start : start + count]))
                start += count
            except RuntimeError as error:
                if count == 1 or not is_out_of_memory(error):
                    raise
                self._reduce_size(count // 2 * item_size)
        return results

    def _reduce_size(self, size: int) -> None:
        if size < self.size:  # Another thread may have reduced it already.
            self.size = size
            if self.activity:
                log.warning("Out of memory while %s: the batch size is now %d.", self.activity, size)


def is_out_of_memory(error: RuntimeError) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or any(text in str(error) for text in _MPS_OUT_OF_MEMORY_MESSAGES)


def get_free_bytes(device: torch.device) -> float | None:
    """Return the memory that this process can still allocate on a CUDA device, or None for any other device."""
    if device.type != "cuda" or not torch.cuda.is_available():
        return None
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached_bytes
