"""The user's files as records, and back. Nothing here imports torch."""

from lightning_synth.data import images, masks
from lightning_synth.data.export import write_dataset
from lightning_synth.data.reading import read_dataset
from lightning_synth.data.record import Catalog, Record
from lightning_synth.data.summary import describe, summarise

__all__ = ["Catalog", "Record", "describe", "images", "masks", "read_dataset", "summarise", "write_dataset"]
