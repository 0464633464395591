"""Synthetic samples on disk, and generating them across processes. It depends on no specific generator."""

# `inspect` needs only `Hashes`, and must not import torch.
__lazy_modules__ = ["lightning_synth.pool.filtering", "lightning_synth.pool.store"]

from lightning_synth.pool.filtering import Keep
from lightning_synth.pool.hashes import Hashes
from lightning_synth.pool.store import GeneratedSample, Pool, PoolDirectory, StoredSample, Variant

__all__ = ["GeneratedSample", "Hashes", "Keep", "Pool", "PoolDirectory", "StoredSample", "Variant"]
