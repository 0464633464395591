"""BOB: synthetic images for few-shot, fine-grained classes (Yang et al., 2025)."""

from lightning_synth.bob.class_check import ClassCheck
from lightning_synth.bob.generator import BOB

__all__ = ["BOB", "ClassCheck"]
