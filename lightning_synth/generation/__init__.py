"""What every method is built on: the `Generator` protocol, and the services that a generator is lent."""

# `inspect` needs only the cache and the hashes, and must not import torch.
__lazy_modules__ = [
    "lightning_synth.generation.device_lock",
    "lightning_synth.generation.distributed",
    "lightning_synth.generation.loader",
    "lightning_synth.generation.micro_batching",
    "lightning_synth.generation.protocol",
    "lightning_synth.generation.loaded_generator",
]

from lightning_synth.generation.cache import DiskCache
from lightning_synth.generation.device_lock import device_work, host_work
from lightning_synth.generation.distributed import DistributedContext
from lightning_synth.generation.hashing import (
    ModelName,
    compute_digest,
    derive_seed,
    get_recipe_name,
    get_recipe_settings,
    hashed_unless_default,
    to_model_name,
)
from lightning_synth.generation.loaded_generator import BatchRunner
from lightning_synth.generation.loader import Loader, Precision
from lightning_synth.generation.micro_batching import MicroBatcher
from lightning_synth.generation.protocol import Filter, Generator, Request, Sample, Source, Workspace

__all__ = [
    "BatchRunner",
    "DiskCache",
    "DistributedContext",
    "Filter",
    "Generator",
    "Loader",
    "MicroBatcher",
    "ModelName",
    "Precision",
    "Request",
    "Sample",
    "Source",
    "Workspace",
    "compute_digest",
    "derive_seed",
    "device_work",
    "get_recipe_name",
    "get_recipe_settings",
    "hashed_unless_default",
    "host_work",
    "to_model_name",
]
