"""Collating examples, and sending batches from loader workers to the training process.

Pixels stay uint8, a quarter of the size of float32, until they are on the device or user code reads them. A
DataModule's transfer hooks could convert them too, but Lightning would then skip those of the user's LightningModule.
"""

import io
import pickle
import warnings
from collections import UserList
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import accumulate
from multiprocessing.reduction import ForkingPickler
from typing import Any, Self

import numpy as np
import torch
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.utils.data import default_collate, get_worker_info

from lightning_synth.data.datasets.randomness import Seeder
from lightning_synth.errors import SettingError

_MIN_SHARED_BYTES = 2**14  # Smaller arrays are pickled in band, so that retained labels do not retain the pixels.
_ALIGNMENT_BYTES = 64
_SHARED_MEMORY_HINT = "Enlarge /dev/shm (Docker: --shm-size), or lower `num_workers` or `batch_size`."


def convert_to_float(batch: Sequence[Any]) -> Any:
    """Return a batch or an example, whose first item is its pixels, with those pixels as float32.

    uint8 is scaled to [0, 1]. Other types keep their values, because the transform may have normalized them.
    """

    def convert(image: Tensor) -> Tensor:
        return image.float().mul_(1 / 255) if image.dtype == torch.uint8 else image.float()

    pixels, *labels = batch
    pixels = list(map(convert, pixels)) if isinstance(pixels, list) else convert(pixels)
    return [pixels, *labels] if isinstance(batch, list) else (pixels, *labels)


class LazyBatch(UserList):
    """A batch with uint8 pixels. Reading it as a list, or moving it to a device, converts the pixels to float32."""

    raw: Any
    seed: int | None
    """Before collation, when `raw` is a list of examples: the seed for `collate_fn`. None afterward."""

    @classmethod
    def wrap(cls, raw: Any, seed: int | None = None) -> Self:
        batch = cls.__new__(cls)  # `UserList.__init__` would assign `data`.
        batch.raw, batch.seed = raw, seed
        return batch

    @cached_property
    def data(self) -> list[Any]:  # type: ignore[override]
        return list(convert_to_float(self.raw) if self.seed is None else map(convert_to_float, self.raw))

    def to(self, device: torch.device | str) -> Any:
        """Return a plain batch on `device`. Lightning calls this before it passes the batch to the module."""
        non_blocking = torch.device(device).type not in ("cpu", "mps")  # Asynchronous copies to these are unsafe.
        batch = self._map_tensors(lambda tensor: tensor.to(device, non_blocking=non_blocking))
        return batch if self._was_read else convert_to_float(batch)

    def pin_memory(self) -> Self:
        batch = self._map_tensors(Tensor.pin_memory)
        return type(self)(batch) if self._was_read else self.wrap(batch)

    def __copy__(self) -> Self:
        return self.copy()

    @property
    def _was_read(self) -> bool:
        """Once `data` exists, a hook may have modified it, and `raw` is out of date."""
        return "data" in vars(self)

    def _map_tensors(self, function: Callable[[Tensor], Tensor]) -> Any:
        return apply_to_collection(self.data if self._was_read else self.raw, Tensor, function)


def collate_lists(examples: Sequence[tuple[Tensor, dict[str, Any]]]) -> tuple[list[Tensor], list[dict[str, Any]]]:
    """Collate detection examples as a list of images and a list of targets."""
    images, targets = zip(*examples, strict=True)
    batch = list(images), list(targets)
    return _WorkerTuple(batch) if get_worker_info() else batch


def _collate_tensors(examples: Sequence[tuple[Any, ...]]) -> list[Tensor]:
    """Collate classification examples like `default_collate`, which would fail in a worker without shared memory."""
    images, *columns = zip(*examples, strict=True)
    return [torch.stack(images), *map(torch.tensor, columns)]


class Collator:
    """The `collate_fn` of the DataModule's loaders.

    Args:
        collate_fn: The DataModule's. A custom one receives float32 pixels, and its random draws are seeded.
        is_lazy: Whether to return a `LazyBatch`, which only a Trainer resolves, instead of a plain batch.
    """

    def __init__(self, collate_fn: Callable | None, is_lazy: bool) -> None:
        self.collate_fn = collate_fn or _collate_tensors
        self._seeder, self._is_lazy = Seeder(collate_fn), is_lazy

    def __call__(self, examples: Sequence[Any]) -> Any:
        if not get_worker_info():
            batch, finalize = self._collate(examples)
            return finalize(batch) if finalize else batch
        try:
            return _WorkerMessage(*self._collate(examples))
        except RuntimeError as error:
            if "</torch_" not in str(error):  # The prefix of torch's shared memory files.
                raise
            raise SettingError(f"A loader worker ran out of shared memory ({error}). {_SHARED_MEMORY_HINT}") from error

    def _collate(self, examples: Sequence[Any]) -> tuple[Any, Callable | None]:
        """Return the batch, and the function that the training process must apply to it."""
        if not isinstance(examples, LazyBatch):
            return self.collate_fn(examples), None
        if self.collate_fn in (collate_lists, _collate_tensors):
            is_uint8 = all(example[0].dtype == torch.uint8 for example in examples.raw)
            batch = self.collate_fn(examples.raw if is_uint8 else examples.data)
            return batch, LazyBatch.wrap if self._is_lazy else convert_to_float
        with self._seeder.preserve_state():
            self._seeder.seed(examples.seed or 0)
            return self.collate_fn(examples.data), None


class _WorkerMessage:
    """A pickled batch. It unpickles as the batch itself, after `finalize`.

    The queue between processes drops an item that fails to pickle, and the loader then waits for it forever. So the
    batch is pickled here, where errors propagate. All large arrays share one block of shared memory, because a
    block per tensor costs more than decoding the image. If the block cannot be allocated, they go through the pipe.
    """

    def __init__(self, batch: Any, finalize: Callable | None = None) -> None:
        arrays: list[np.ndarray] = []

        def is_in_band(buffer: pickle.PickleBuffer) -> bool:
            if not (is_small := buffer.raw().nbytes < _MIN_SHARED_BYTES):
                arrays.append(np.frombuffer(buffer.raw(), np.uint8))
            return is_small

        stream = io.BytesIO()
        _BatchPickler(stream, 5, True, is_in_band).dump(tuple(batch) if isinstance(batch, _WorkerTuple) else batch)
        *offsets, byte_count = accumulate((len(array) + -len(array) % _ALIGNMENT_BYTES for array in arrays), initial=0)
        slices = [slice(offset, offset + len(array)) for offset, array in zip(offsets, arrays, strict=True)]
        block = _allocate_block(byte_count)
        for span, array in zip(slices, arrays, strict=True):
            np.asarray(block)[span] = array
        self._arguments = stream.getvalue(), block, slices, finalize

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_message, self._arguments


class _WorkerTuple(tuple):
    """Makes another DataLoader, which has `collate_lists` as its `collate_fn`, send a `_WorkerMessage` too."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _WorkerMessage(self).__reduce__()


class _BatchPickler(ForkingPickler):
    """Pickles tensors as NumPy arrays, which support out-of-band buffers."""

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Tensor) or value.layout != torch.strided or value.is_shared():
            return NotImplemented
        try:
            array = value.as_subclass(Tensor).numpy()
        except (TypeError, RuntimeError):  # NumPy cannot represent it, as with bfloat16 or a gradient.
            return NotImplemented
        return _load_tensor, (type(value), array, vars(value))


def _allocate_block(byte_count: int) -> Tensor | np.ndarray:
    if byte_count:
        try:
            # The only public way to allocate shared memory without a copy is to collate in a worker.
            return default_collate([torch.zeros(1, dtype=torch.uint8).expand(byte_count)])[0]
        except RuntimeError:
            warnings.warn(f"Shared memory is full, so batches load more slowly. {_SHARED_MEMORY_HINT}", stacklevel=1)
    return np.empty(byte_count, np.uint8)


def _load_message(data: bytes, block: Tensor | np.ndarray, slices: list[slice], finalize: Callable | None) -> Any:
    batch = pickle.loads(data, buffers=[np.asarray(block)[span] for span in slices])
    return finalize(batch) if finalize else batch


def _load_tensor(cls: type[Tensor], array: np.ndarray, attributes: dict[str, Any]) -> Tensor:
    tensor = torch.from_numpy(array).as_subclass(cls)
    vars(tensor).update(attributes)
    return tensor
