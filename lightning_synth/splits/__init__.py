"""Assigns the real images to the training, validation and test splits."""

from lightning_synth.splits.grouping import Groups
from lightning_synth.splits.splitting import (
    TRAINED_ON_KEY,
    Splits,
    SplitSettings,
    find_duplicates,
    find_trained_images,
    group_by_class,
    list_load_errors,
    merge_hashes,
    read_checkpoint_provenance,
    read_generator_provenance,
    require_no_overlap,
    split_dataset,
)

__all__ = [
    "TRAINED_ON_KEY",
    "Groups",
    "SplitSettings",
    "Splits",
    "find_duplicates",
    "find_trained_images",
    "group_by_class",
    "list_load_errors",
    "merge_hashes",
    "read_checkpoint_provenance",
    "read_generator_provenance",
    "require_no_overlap",
    "split_dataset",
]
