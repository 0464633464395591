"""Copy-paste augmentation with real and newly generated objects (after X-Paste, Zhao et al., 2023)."""

from lightning_synth.mixing.paste.bank import ObjectBank, Paste
from lightning_synth.mixing.paste.compositing import paste_objects
from lightning_synth.mixing.paste.generators import NewObjects

__all__ = ["NewObjects", "ObjectBank", "Paste", "paste_objects"]
