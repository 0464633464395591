"""Running a generator: loading and offloading its models, retries, batch halving and statistics."""

import gc
import logging
import random
import re
import sys
import time
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from itertools import chain, product
from threading import Lock

import numpy as np
import torch
from PIL import Image

from lightning_synth.errors import ModelError, format_error
from lightning_synth.generation.cache import DiskCache
from lightning_synth.generation.device_lock import use_device_lock
from lightning_synth.generation.devices import get_cuda_devices
from lightning_synth.generation.forking import delay_forks
from lightning_synth.generation.hashing import compute_digest, derive_seed
from lightning_synth.generation.metadata import SampleMetadata
from lightning_synth.generation.micro_batching import MicroBatcher, is_out_of_memory
from lightning_synth.generation.protocol import Generator, Request, Sample, Workspace

LARGE_JOB_IMAGE_COUNT = 100

_MAX_RESIDUAL_BYTES = 2**28  # More on the device after offloading means that `Workspace.models` omits a model.
_MAX_COPIED_FRACTION = 0.5
_MAX_ATTEMPTS = 3  # For a sample that has a `failure_reason`.
_RETRY_DELAYS = (1, 2, 4, 8, 16, 32)  # In seconds, after a transient error.
# HTTP clients have no common error classes, so transient errors are recognized by their class names.
_TRANSIENT_ERROR_NAMES = re.compile(
    r"Timeout|Connect|RateLimit|Throttl|Unavailable|NetworkError|ProtocolError|ChunkedEncoding"
)
_LABEL_ARRAYS = ("boxes", "labels", "crowd", "areas")
_THUMBNAIL_SIZE = 32, 32

log = logging.getLogger("lightning.pytorch.synth")
_device_lock = Lock()  # Global, because a `LoadedGenerator` is pickled for spawned ranks.


@dataclass
class GenerationStats:
    """Totals over the samples that one process has generated."""

    generated_count: int = 0
    failed_count: int = 0
    seconds: float = 0
    setup_seconds: float = 0
    """The time spent on `Generator.prepare`, fine-tuning, loading and `Generator.review`."""
    fraction_sums: Counter[str] = field(default_factory=Counter)
    """The sums of the images' copied and rectified area fractions, under the names of their logged metrics."""
    checked_object_count: int = 0
    copied_object_count: int = 0
    _last_end_time: float = 0

    def add_batch(self, samples: Sequence[Sample], start_time: float) -> None:
        usable_samples = [sample for sample in samples if not sample.failure_reason]
        self.generated_count += len(usable_samples)
        self.failed_count += len(samples) - len(usable_samples)
        end_time = time.monotonic()
        self.seconds += end_time - max(start_time, self._last_end_time)  # Overlapping batches count once.
        self._last_end_time = end_time
        for sample in usable_samples:
            metadata = SampleMetadata.from_notes(sample.notes)
            fractions = {"copied_share": metadata.copied_fraction, "rectified_share": metadata.rectified_fraction}
            self.fraction_sums.update({name: value for name, value in fractions.items() if value is not None})
            self.checked_object_count += metadata.checked_count
            self.copied_object_count += metadata.copied_count


class LoadedGenerator:
    """Loads a generator's models on demand, runs it, and frees or offloads the models afterwards.

    All ranks must call `prepare`, `load`, `review` and `keep_loaded` together. `generate` is local.

    Args:
        generator: The generator to run.
        workspace: The argument of its hooks.
        recipe_key: The key of its pool, which also names its namespace in the host cache.
    """

    def __init__(self, generator: Generator, workspace: Workspace, recipe_key: str) -> None:
        self.generator, self.workspace, self.stats = generator, workspace, GenerationStats()
        self._recipe_key, self._batch_runner = recipe_key, BatchRunner(generator)
        self._is_loaded = self._is_in_scope = self._is_reviewed = self._has_warned = self._offloads = False
        self._device: torch.device | None = None
        self._loaded_device: torch.device | None = None
        self._offloaded_models: dict[torch.nn.Module, torch.device] = {}
        """The models in host memory, each with the device that it returns to."""
        self._allocated_bytes_before_load = 0

    @property
    def batch_size(self) -> int:
        return self._batch_runner.batch_size

    @property
    def is_on_device(self) -> bool:
        return self._is_loaded and not self._offloaded_models

    def set_placement(self, device: torch.device | None, offload: bool) -> None:
        """Choose where the models are from the next `load` on.

        Args:
            device: Replaces the trainer's device, unless it is None.
            offload: Whether idle models move to host memory instead of being unloaded.
        """
        self._device, self._offloads = device, offload

    def prepare(self) -> str:
        """Let the generator write its missing editable files on rank 0, and return the hash of all of them."""
        generator, workspace = self.generator, self.workspace
        with self._time_setup(), isolate_rng():
            if not workspace.read_only:
                workspace.world.run_on_rank_zero(lambda: generator.prepare(workspace))
            files_hash = workspace.world.run_on_rank_zero(lambda: generator.hash_editable_files(workspace))
        if not self._is_loaded:
            workspace.models.clear()  # `prepare` may have loaded a captioner.
        return files_hash

    def load(self) -> None:
        if self.is_on_device:
            return
        self._allocated_bytes_before_load = _get_allocated_bytes()
        if self._offloaded_models and self._loaded_device == self._device:
            for model, device in self._offloaded_models.items():
                model.to(device)
        else:
            self.unload()
            self._fine_tune_and_load()
        self._is_loaded, self._offloaded_models, self._loaded_device = True, {}, self._device

    def unload(self) -> None:
        if self._is_loaded:
            self.generator.unload()
            self.workspace.models.clear()
            self._is_loaded, self._offloaded_models = False, {}
            _free_memory()

    @contextmanager
    def keep_loaded(self) -> Iterator[None]:
        """Keep the models that the block loads until the outermost such block ends. Restore the global random state."""
        is_outermost = not (self.is_on_device or self._is_in_scope)
        self._is_in_scope |= is_outermost
        try:
            with isolate_rng():
                yield
            if is_outermost and self.is_on_device and self._offloads and self.workspace.models:
                self._offload_models()
        finally:
            if is_outermost:
                self._is_in_scope = False
                if self.is_on_device:
                    self.unload()

    def review(self, image_count: int) -> None:
        """Call `Generator.review` on rank 0, once, if a job of `image_count` images is large."""
        if image_count >= LARGE_JOB_IMAGE_COUNT and not self._is_reviewed:
            self._is_reviewed = True
            with self._time_setup(), torch.no_grad():
                self.workspace.world.run_on_rank_zero(lambda: self.generator.review(self.workspace.sources))

    def generate(self, requests: Sequence[Request]) -> list[Sample]:
        """Return one sample for each request. It is thread-safe, and requires `load`."""
        with delay_forks(), use_device_lock(_device_lock):
            start_time = time.monotonic()
            samples = self._batch_runner.generate(requests)
            self.stats.add_batch(samples, start_time)
        return samples

    def warn_if_mostly_copied(self) -> None:
        """Warn once, on rank 0, if most of the generated objects or pixels were copied from the sources."""
        stats = self.stats
        object_fraction = stats.copied_object_count / max(stats.checked_object_count, 1)
        area_fraction = stats.fraction_sums["copied_share"] / max(stats.generated_count, 1)
        is_mostly_copied = max(object_fraction, area_fraction) > _MAX_COPIED_FRACTION
        if is_mostly_copied and self.workspace.world.rank == 0 and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{object_fraction:.0%} of the new images' objects, and {area_fraction:.0%} of their area, are copied "
                "from their sources. `lightning-synth pilot` shows the cause and a hint for each class.",
                stacklevel=1,
            )

    def _fine_tune_and_load(self) -> None:
        workspace, context = self.workspace, self.workspace.world
        try:
            workspace.world = replace(context, device=self._device or context.device)
            with self._time_setup(), isolate_rng():
                context.run_on_all(lambda: self.generator.fine_tune(workspace))
                if workspace.models:  # `load` needs the memory of the fine-tune's models.
                    workspace.models.clear()
                    _free_memory()
                context.run_on_all(lambda: self.generator.load(workspace))
        finally:
            workspace.world = context
        workspace.cache = DiskCache(compute_digest(self._recipe_key, workspace.revisions))

    def _offload_models(self) -> None:
        """Move the models to host memory. If that does not free the device, the caller unloads them."""
        devices = {model: _get_device(model) for model in self.workspace.models}
        for model in devices:
            model.cpu()
        _free_memory()
        residual_bytes = _get_allocated_bytes() - self._allocated_bytes_before_load
        # All ranks must decide the same, because loading again is a collective operation.
        if max(self.workspace.world.gather(residual_bytes)) <= _MAX_RESIDUAL_BYTES:
            self._offloaded_models = devices

    @contextmanager
    def _time_setup(self) -> Iterator[None]:
        start_time = time.monotonic()
        yield
        self.stats.setup_seconds += time.monotonic() - start_time


class BatchRunner:
    """Regenerates failed samples, retries after transient errors, and halves the batch size when memory runs out."""

    def __init__(self, generator: Generator) -> None:
        self.generator = generator
        self._micro_batcher = MicroBatcher(sys.maxsize, "generating")

    @property
    def batch_size(self) -> int:
        """The current size. A generator may change its own `batch_size` in `load`."""
        return min(self._micro_batcher.size, self.generator.batch_size)

    def generate(self, requests: Sequence[Request]) -> list[Sample]:
        """Return one sample for each request. A sample with a `failure_reason` has failed every attempt."""
        with disable_grad_and_autocast():
            samples = self._generate_in_batches(requests)
            for attempt in range(1, _MAX_ATTEMPTS):
                failed_indices = [index for index, sample in enumerate(samples) if sample.failure_reason]
                retries = [replace(requests[i], seed=derive_seed(requests[i].seed, attempt)) for i in failed_indices]
                for index, sample in zip(failed_indices, self._generate_in_batches(retries), strict=True):
                    samples[index] = sample
        return samples

    def _generate_in_batches(self, requests: Sequence[Request]) -> list[Sample]:
        samples: list[Sample] = []
        try:
            while batch := requests[len(samples) : len(samples) + self.batch_size]:
                samples += chain.from_iterable(self._micro_batcher.map(self._generate_with_retries, batch))
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise ModelError(
                "Out of memory while generating one image. Lower the generator's `resolution`, give it another "
                "`device`, or fill the pool first with `lightning-synth generate`."
            ) from error
        return samples

    def _generate_with_retries(self, requests: Sequence[Request]) -> list[Sample]:
        name, delays = type(self.generator).__name__, iter(_RETRY_DELAYS)
        while True:
            try:
                return call_generator(self.generator, requests)
            except Exception as error:
                if not _is_transient_error(error):
                    raise
                if (delay := next(delays, None)) is None:
                    raise ModelError(
                        f"{name} still fails after {sum(_RETRY_DELAYS)} seconds of retries ({format_error(error)}). "
                        "Finished samples are kept: run again when it is available."
                    ) from error
                log.warning("%s failed (%s). Retrying in %d s.", name, format_error(error), delay)
                time.sleep(delay)


def _is_transient_error(error: BaseException) -> bool:
    for owner, name in product((error, getattr(error, "response", None)), ("status_code", "status", "code")):
        if isinstance(status := getattr(owner, name, None), int) and 400 <= status < 600:
            return status in (408, 429) or status >= 500
    if any(_TRANSIENT_ERROR_NAMES.search(cls.__name__) for cls in type(error).__mro__):
        return True
    cause = error.__cause__ or getattr(error, "reason", None)  # urllib stores the cause in `reason`.
    return isinstance(cause, BaseException) and _is_transient_error(cause)


def call_generator(generator: Generator, requests: Sequence[Request]) -> list[Sample]:
    """Call `generator.generate`, and return one sample for each request.

    Raises:
        ModelError: If the generator returns another number of samples, or modifies the labels of a source.
    """
    name = type(generator).__name__
    with nullcontext() if generator.overlaps else use_device_lock(None), _protect_labels(requests, name):
        samples = list(generator.generate(requests))
    if len(samples) != len(requests):
        raise ModelError(f"{name} returned {len(samples)} samples for {len(requests)} requests. Return one for each.")
    for index in _find_overwritten_samples(samples, requests):
        (samples[index],) = call_generator(generator, [requests[index]])
    return samples


def _find_overwritten_samples(samples: Sequence[Sample], requests: Sequence[Request]) -> list[int]:
    """Return the indices of the samples that have the pixels of a later sample, but possibly other labels.

    This happens when a generator renders a whole batch into one buffer before it constructs any `Sample`.
    """
    overwritten_indices, last_index_by_thumbnail = [], dict[bytes, int]()
    for index, sample in reversed(list(enumerate(samples))):
        thumbnail = sample.image.resize(_THUMBNAIL_SIZE, Image.Resampling.NEAREST).tobytes()
        last_index = last_index_by_thumbnail.setdefault(thumbnail, index)
        labels_may_differ = sample.boxes is not None or requests[index].source is not requests[last_index].source
        is_suspect = last_index != index and labels_may_differ and not sample.failure_reason
        if is_suspect and sample.image == samples[last_index].image:
            overwritten_indices.append(index)
    return overwritten_indices


@contextmanager
def _protect_labels(requests: Sequence[Request], generator_name: str) -> Iterator[None]:
    """Restore the label arrays of the sources and raise `ModelError` if the block modifies them in place."""
    records = {request.source.record for request in requests}
    originals = {(record, name): getattr(record, name).copy() for record in records for name in _LABEL_ARRAYS}
    try:
        yield
    finally:
        modified = [key for key, original in originals.items() if not np.array_equal(getattr(*key), original)]
        for key in modified:
            getattr(*key)[:] = originals[key]
    if modified:
        record, name = modified[0]
        raise ModelError(
            f"{generator_name} modified `request.source.record.{name}` of {record.file} in place. These are the labels "
            f"of the real image: use `record.{name}.copy()`."
        )


@contextmanager
def isolate_rng() -> Iterator[None]:
    """Restore the global random state of Python, NumPy and torch at the end of the block."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def disable_grad_and_autocast() -> Iterator[None]:
    """Disable gradients and the trainer's autocast in the block."""
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        for device_type in ("cpu", "cuda", "mps"):
            if torch.is_autocast_enabled(device_type):
                stack.enter_context(torch.autocast(device_type, enabled=False))
        yield


def _get_device(model: torch.nn.Module) -> torch.device:
    return next(chain(model.parameters(), model.buffers()), torch.empty(0)).device


def _get_allocated_bytes() -> int:
    return sum(map(torch.cuda.memory_allocated, get_cuda_devices()))


def _free_memory() -> None:
    gc.collect()
    # `torch.accelerator.empty_cache` raises on MPS before torch 2.13.
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        torch.get_device_module(accelerator).empty_cache()
