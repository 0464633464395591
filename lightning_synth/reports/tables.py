"""The tables of a report: the counts of each class, the ranking of the samples, and the CSV file."""

import csv
import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from lightning_synth.data import Record
from lightning_synth.reports.pool_summary import SampleEntry
from lightning_synth.reports.similarity import Similarity
from lightning_synth.text import escape_csv_cell

_CSV_COLUMNS = ("file", "source", "variant", "verdict", "reason", "distance", "nearest_class", "confirmed", "copied")
CSV_PREFIX = ",".join(f'"{name}"' for name in _CSV_COLUMNS[:5])


@dataclass
class ClassRow:
    """A class's counts: of non-crowd boxes in detection, and of images in classification."""

    name: str
    real_count: int = 0
    synthetic_count: int = 0
    agreed_count: int = 0
    """Boxes that the detector confirmed, or images whose nearest shot has this class."""
    disagreed_count: int = 0

    @property
    def agreement(self) -> float | None:
        checked_count = self.agreed_count + self.disagreed_count
        return self.agreed_count / checked_count if checked_count else None


class Ranking(NamedTuple):
    criterion: Literal["copied", "rectified", "distance"]
    worst_first: list[SampleEntry]


def tabulate_classes(
    class_names: Sequence[str], train: Sequence[Record], entries: Sequence[SampleEntry], similarity: Similarity
) -> list[ClassRow]:
    """Return a row for each class in use, sorted by agreement and then by real count."""
    rows = [ClassRow(name) for name in class_names]
    for record in train:
        for label in _get_labels(record):
            rows[label].real_count += 1
    for entry in entries:
        for label in _get_labels(entry.record):
            rows[label].synthetic_count += 1
        for label, state in zip(entry.record.labels.tolist(), entry.metadata.object_states or (), strict=False):
            rows[label].agreed_count += state == "confirmed"
            rows[label].disagreed_count += state == "copied"
    for entry, nearest in similarity.nearest_records.items():
        if (source_label := entry.source.record.label) is not None:
            rows[source_label].agreed_count += nearest.label == source_label
            rows[source_label].disagreed_count += nearest.label != source_label
    used_rows = (row for row in rows if row.real_count or row.synthetic_count)
    return sorted(used_rows, key=lambda row: (row.agreement is None, row.agreement or 0, row.real_count))


def rank_entries(entries: Sequence[SampleEntry], similarity: Similarity) -> Ranking:
    """Rank all `entries` by the repairs in their notes. If there are none, rank the measured ones by distance."""
    if any(entry.metadata.copied_count for entry in entries):
        return Ranking("copied", sorted(entries, key=_compute_repair_fractions, reverse=True))
    if any(entry.metadata.rectified_fraction for entry in entries):
        return Ranking(
            "rectified", sorted(entries, key=lambda entry: entry.metadata.rectified_fraction or 0, reverse=True)
        )
    return Ranking("distance", sorted(similarity.distances, key=similarity.distances.__getitem__, reverse=True))


def format_csv(entries: Iterable[SampleEntry], class_names: Sequence[str], similarity: Similarity | None) -> str:
    """Return CSV text with a row for each sample: `_CSV_COLUMNS`, and a column for each numeric or text note."""
    rows = [_build_csv_row(entry, class_names, similarity) for entry in entries]
    columns = list(dict.fromkeys([*_CSV_COLUMNS, *(name for row in rows for name in row)]))
    # Quote all text, because some spreadsheets also split cells at semicolons.
    writer = csv.writer(buffer := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(escape_csv_cell, columns))
    for row in rows:
        writer.writerow([escape_csv_cell(cell) if isinstance(cell, str) else cell for cell in map(row.get, columns)])
    return buffer.getvalue()


def _build_csv_row(entry: SampleEntry, class_names: Sequence[str], similarity: Similarity | None) -> dict[str, Any]:
    source, metadata = entry.source.record, entry.metadata
    row: dict[str, Any] = {
        "file": entry.file,
        "source": source.file.name if source.label is None else class_names[source.label],
        "variant": entry.variant_index,
        "verdict": "rejected" if entry.rejection_reason else "kept",
        "reason": entry.rejection_reason,
    }
    if similarity and entry in similarity.distances:
        nearest_label = similarity.nearest_records[entry].label
        row["distance"] = round(similarity.distances[entry], 6)
        row["nearest_class"] = None if nearest_label is None else class_names[nearest_label]
    if metadata.object_states:
        row |= {"confirmed": metadata.confirmed_count, "copied": metadata.copied_count}
    scalars = {name: value for name, value in metadata.notes.items() if isinstance(value, str | int | float)}
    return row | {f"notes.{name}" if name in _CSV_COLUMNS else name: value for name, value in scalars.items()}


def _get_labels(record: Record) -> list[int]:
    return record.labels[~record.crowd].tolist() if record.label is None else [record.label]


def _compute_repair_fractions(entry: SampleEntry) -> tuple[float, float, float]:
    metadata = entry.metadata
    return (
        metadata.copied_count / max(metadata.checked_count, 1),
        metadata.copied_fraction or 0,
        metadata.rectified_fraction or 0,
    )
