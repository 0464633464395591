"""Writes docs/cards.jpg, given the directory of the playing cards data set that docs/results.md names."""

import sys
import tempfile

from lightning_synth import SyntheticCocoDataModule

with tempfile.TemporaryDirectory() as pool_directory:
    data = SyntheticCocoDataModule(
        sys.argv[1], expansion=1, paste=True, train_fraction=0.122, seed=1, pool_dir=pool_directory
    )
    data.preview(sources=6, variants=1).save("docs/cards.jpg", quality=88)
