"""LightningModules for detection and classification. The DataModules also work with any other module."""

from lightning_synth.tasks.classification import ClassificationTask
from lightning_synth.tasks.detection import DetectionTask

__all__ = ["ClassificationTask", "DetectionTask"]
