"""Callbacks that refresh, schedule and log the synthetic images during training."""

from lightning_synth.callbacks.log_samples import LogSamples
from lightning_synth.callbacks.ratio_schedule import RatioSchedule
from lightning_synth.callbacks.refresh_pool import RefreshPool

__all__ = ["LogSamples", "RatioSchedule", "RefreshPool"]
