"""The LightningDataModules: a base class, its sampler, and a subclass for each task."""

from lightning_synth.datamodules.base import SyntheticDataModule
from lightning_synth.datamodules.classification import BOBFewShotDataModule
from lightning_synth.datamodules.detection import SyntheticCocoDataModule

__all__ = ["BOBFewShotDataModule", "SyntheticCocoDataModule", "SyntheticDataModule"]
