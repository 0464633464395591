"""The methods that ReCon is compared with. None of them verifies that the labels stay valid."""

from lightning_synth.baselines.repainting import BackgroundInpainting, PlainControlNet, SDEdit

__all__ = ["BackgroundInpainting", "PlainControlNet", "SDEdit"]
