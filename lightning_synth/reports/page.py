"""The HTML report of a pool."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from random import Random
from statistics import fmean
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from lightning_synth.datamodules import SyntheticDataModule
from lightning_synth.errors import ModelError, PoolError, SettingError, require, require_count, resolve_path
from lightning_synth.files import write_atomically
from lightning_synth.perception.features import DEFAULT_FEATURE_MODEL, FeatureModel, get_model_name, load_feature_model
from lightning_synth.rejections import MANUAL_REJECTION_REASON
from lightning_synth.reports.gallery import build_cards, build_paste_section
from lightning_synth.reports.pool_summary import PoolSummary, copy_read_only, summarize_nonempty_pool
from lightning_synth.reports.similarity import measure_similarity
from lightning_synth.reports.tables import CSV_PREFIX, format_csv, rank_entries, tabulate_classes

_HTML_PREFIX = "<!DOCTYPE html>\n<!-- Written by lightning-synth report, which may replace it. -->\n"


def write_report(
    data: SyntheticDataModule,
    out: str | Path = "report.html",
    *,
    csv: str | Path | None = None,
    feature_model: str | FeatureModel | Path | None = DEFAULT_FEATURE_MODEL,
    feature_images: int = 256,
    sources: int = 24,
    seed: int = 0,
    device: str | None = None,
) -> Path:
    """Write a self-contained HTML page about a pool's samples. Nothing is generated, and the pool is only read.

    Args:
        data: The DataModule that the pool was generated for.
        out: A new file, or an earlier report.
        csv: A CSV file to also write each sample's path, status and scores to.
        feature_model: A Hub id, a directory or a callable `images -> (N, D)`. None omits FID and KID.
        feature_images: The maximum number of synthetic images to measure, and of real images.
        sources: The number of sources to show with their worst variants. Half as many more are sampled at random.
        seed: The seed that selects the measured images and the random sources.
        device: The device of the feature model. By default the fastest available.

    Returns:
        The path of the page.

    Raises:
        SettingError: If `data` has no synthetic images and no `paste`, or `out` or `csv` cannot be replaced.
        PoolError: If the pool has no usable sample.
        ModelError: If `feature_model` cannot be loaded.
    """
    require_count("feature_images", feature_images, 2)
    require_count("sources", sources, 1)
    html_file = _OutputFile("out", resolve_path("out", out), _HTML_PREFIX)
    csv_file = None if csv is None else _OutputFile("csv", resolve_path("csv", csv), CSV_PREFIX)
    if csv_file:
        require(csv_file.path.resolve() != html_file.path.resolve(), f"`out` and `csv` are both {out}. Change one.")
        csv_file.require_replaceable()
    html_file.require_replaceable()
    read_only_data = copy_read_only(data)
    dataset, train = read_only_data.create_unfilled_dataset(), read_only_data.splits["train"]
    require(
        dataset.synthetic_set or dataset.bank,
        "Training is real only, so there is no pool to report on. Enable synthetic images or `paste` first.",
    )
    summary = summarize_nonempty_pool(dataset.synthetic_set, data.mode) if dataset.synthetic_set else None
    pasting = build_paste_section(dataset.bank, train, sources // 2) if dataset.bank else None
    measurements: dict[str, Any] = {"similarity": None}
    if summary and summary.accepted:
        model = None if feature_model is None else _load_model(feature_model, device)
        measurements = _measure_pool(summary, read_only_data, model, feature_images, sources, seed)
    html = _render_page(
        generator=type(data.generator).__name__ if summary else "Paste",
        is_detection=read_only_data.catalog.task == "detection",
        class_names=read_only_data.class_names,
        real_image_count=len(train),
        summary=summary,
        rejected_cards=summary and build_cards(chain(*summary.rejected_by_reason.values()), sources),
        manual_reason=MANUAL_REJECTION_REASON,
        pasting=pasting,
        **measurements,
    )
    html_file.write_text(_HTML_PREFIX + html)
    if csv_file:
        entries = [*summary.accepted, *summary.rejected] if summary else []
        entries += pasting.entries if pasting else []
        csv_file.write_text(format_csv(entries, read_only_data.class_names, measurements["similarity"]))
    return Path(out).expanduser()


@dataclass(frozen=True)
class _OutputFile:
    """A report file, which may replace an earlier report but no other file."""

    parameter: str
    path: Path
    prefix: str
    """The text that starts such a report."""

    def require_replaceable(self) -> None:
        path, parameter, prefix = self.path, self.parameter, self.prefix.encode()
        try:
            if not path.exists():
                return
            require(path.is_file(), f"{path} is not a file. Give `{parameter}` a file name.")
            with path.open("rb") as file:
                is_report = file.read(len(prefix)) == prefix
        except OSError as error:
            raise SettingError(f"Cannot read {path}: {error.strerror}. Choose another `{parameter}`.") from error
        require(is_report, f"{path} exists and is not an earlier report. Move it, or choose another `{parameter}`.")

    def write_text(self, text: str) -> None:
        self.require_replaceable()
        try:
            write_atomically(self.path, text.encode(errors="replace"))  # a file name need not be valid Unicode
        except PoolError as error:
            cause = getattr(error.__cause__, "strerror", error)
            raise SettingError(f"Cannot write {self.path}: {cause}. Choose another `{self.parameter}`.") from error


def _measure_pool(
    summary: PoolSummary,
    data: SyntheticDataModule,
    model: FeatureModel | None,
    max_images: int,
    source_count: int,
    seed: int,
) -> dict[str, Any]:
    """Return the template variables that describe the accepted synthetic images."""
    entries = summary.accepted
    similarity = measure_similarity(entries, model, max_images, seed)
    ranking = rank_entries(entries, similarity)
    worst_cards = build_cards(ranking.worst_first, source_count)
    worst_entries = {entry for card in worst_cards for entry, _ in card.variants}
    other_entries = [entry for entry in entries if entry not in worst_entries]
    Random(seed).shuffle(other_entries)
    return {
        "failures": sorted(summary.failures.items(), key=lambda failure: -len(failure[1])),
        "recipe": json.dumps(summary.recipe, indent=2, ensure_ascii=False),
        "classes": tabulate_classes(data.class_names, data.splits["train"], entries, similarity),
        "duplicate_count": len(entries) - len({(entry.byte_count, entry.crc32) for entry in entries}),
        "prompt_count": len({entry.metadata.prompt for entry in entries} - {None}),
        "rectified_fraction": _compute_mean(entry.metadata.rectified_fraction for entry in entries),
        "copied_fraction": _compute_mean(entry.metadata.copied_fraction for entry in entries),
        "feature_model": None if model is None else get_model_name(model),
        "similarity": similarity,
        "ranking": ranking,
        "worst_cards": worst_cards,
        "random_cards": build_cards(other_entries, source_count // 2),
        "seed": seed,
    }


def _load_model(feature_model: str | FeatureModel | Path, device: str | None) -> FeatureModel:
    try:
        return load_feature_model(feature_model, device)
    except ModelError as error:
        hint = "For a report without FID and KID, pass `--feature_model null` (in Python, `feature_model=None`)."
        raise ModelError(f"{error} {hint}") from error


def _compute_mean(values: Iterable[float | None]) -> float | None:
    known_values = [value for value in values if value is not None]
    return fmean(known_values) if known_values else None


def _render_page(**variables: Any) -> str:
    environment = Environment(
        loader=PackageLoader("lightning_synth.reports"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"commas": "{:,}".format, "percent": "{:.1%}".format}
    return environment.get_template("report.html").render(variables)
