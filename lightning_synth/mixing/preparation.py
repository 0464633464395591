"""The immutable result of reading a DataModule's files and settings."""

from dataclasses import dataclass
from typing import Any

from lightning_synth.data import Catalog, Record
from lightning_synth.errors import DataError
from lightning_synth.generation import Generator
from lightning_synth.mixing.paste import ObjectBank
from lightning_synth.mixing.synthetic import SyntheticSet
from lightning_synth.pool import Hashes
from lightning_synth.splits import Splits, read_generator_provenance, require_no_overlap


@dataclass(frozen=True)
class PreparedData:
    """Everything that a run or a command derives from the files and the settings. `MixedData._prepare` builds it."""

    catalog: Catalog
    hashes: Hashes
    splits: Splits
    has_synthetic_sets: bool = False
    """Whether the next two fields are built. Evaluation does not need them, and must not depend on the generator."""
    synthetic_set: SyntheticSet | None = None
    bank: ObjectBank | None = None

    @property
    def sets(self) -> list[SyntheticSet]:
        """Everything that is generated: the images, and the objects and masks for pasting."""
        return [*filter(None, [self.synthetic_set]), *(self.bank.sets if self.bank else ())]

    def get_records(self, split: str) -> list[Record]:
        """Return the images of `split`, or raise `DataError` if it has none."""
        if not (records := self.splits.records[split]):
            others = ", ".join(name for name, records in self.splits.records.items() if records) or "none"
            raise DataError(
                f"The {split} split has no images (splits that have: {others}). Add some, or check `val_fraction`."
            )
        return records

    def describe_records(self) -> list[Any]:
        """Return a value that is equal for two readings only if they have the same images, labels and splits."""
        return [
            (split, key, record.file, record.image_id, record.label, record.areas.tobytes(), list(record.extras))
            for split, records in self.splits.records.items()
            for record, key in zip(records, self.hashes.hash_annotated_images(records), strict=True)
        ] + self.catalog.class_names

    def check_for_leaks(self) -> None:
        """Raise `DataError` if a model of one of the generators has trained on held-out images."""
        held_out = self.splits.records["val"] + self.splits.records["test"]
        for synthetic_set in self.sets:
            for file, trained_on in read_generator_provenance(synthetic_set.generator).items():
                require_no_overlap(file, trained_on, held_out, self.splits.hash_images(held_out))


def describe_setting(value: Any) -> object:
    """Return a value that changes when a setting is assigned or modified. Large objects are compared by identity."""
    is_dataset = hasattr(value, "__getitem__") and not isinstance(value, str | tuple) and type(value) is not dict
    return id(value) if is_dataset or isinstance(value, Generator) else repr(value)
