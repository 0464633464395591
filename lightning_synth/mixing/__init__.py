"""Real and synthetic images as one torch Dataset, with pasting. Nothing here imports Lightning."""

from lightning_synth.mixing.data import MixedData
from lightning_synth.mixing.dataset import MixedDataset, RealDataset
from lightning_synth.mixing.paste import NewObjects, Paste
from lightning_synth.mixing.slots import Slots
from lightning_synth.mixing.synthetic import Mode, SyntheticSet
from lightning_synth.mixing.transforms import ClassicAugmentation

__all__ = [
    "ClassicAugmentation",
    "MixedData",
    "MixedDataset",
    "Mode",
    "NewObjects",
    "Paste",
    "RealDataset",
    "Slots",
    "SyntheticSet",
]
