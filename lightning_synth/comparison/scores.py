"""The scores of a comparison as a Markdown table, a CSV file and a plot."""

import csv
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import mean, stdev
from typing import NamedTuple

from scipy.stats import ttest_ind_from_stats

from lightning_synth.data import Record
from lightning_synth.text import escape_csv_cell

HEADLINE_METRICS = ("val_map", "val_accuracy", "test_map", "test_accuracy")

_SIGNIFICANCE = 0.05
_CHANCE_MAP_THRESHOLD = 0.02
_CHANCE_ACCURACY_MARGIN = 0.05


class ChanceLevel(NamedTuple):
    score: float
    """The expected score of a model that has learned nothing."""
    threshold: float
    """The highest score that is reported as near chance."""


def estimate_chance_level(metric: str, records: Sequence[Record]) -> ChanceLevel | None:
    """Return the chance level of a mAP or an accuracy on `records`, or None for any other metric."""
    words = set(re.split(r"[^a-z]+", metric.lower()))
    counts = Counter(record.label for record in records)
    if None in counts:
        return ChanceLevel(0, _CHANCE_MAP_THRESHOLD) if words & {"map", "ap"} else None
    if not words & {"acc", "accuracy"} or words & {"top", "many", "medium", "few"}:
        return None
    score = 1 / len(counts) if "class" in words else max(counts.values()) / len(records)  # the majority class
    sampling_error = 2 * math.sqrt(score * (1 - score) / len(records))
    return ChanceLevel(score, score + min(max(sampling_error, min(score, _CHANCE_ACCURACY_MARGIN)), (1 - score) / 3))


@dataclass(frozen=True)
class Scores:
    metric: str
    steps: int
    by_arm: Mapping[str, Sequence[float]]
    """Each arm's score for seed 0, 1 and so on."""
    chance: ChanceLevel | None = None

    def format_table(self) -> str:
        """Compare every arm with the first, and with `classic` and `paste`, which generate nothing."""
        (title, by_arm), digits = self._get_displayed_scores(), 1 if self.metric in HEADLINE_METRICS else 4
        references = [arm for index, arm in enumerate(by_arm) if index == 0 or arm in ("classic", "paste")]
        rows = [["Arm", title, "Spread", *(f"Against {arm}" for arm in references)]]
        for arm, scores in by_arm.items():
            gaps = ["" if other == arm else _format_gap(scores, by_arm[other], digits) for other in references]
            spread = f"{stdev(scores):.{digits}f}" if len(scores) > 1 else ""
            rows.append([arm, f"{mean(scores):.{digits}f}", spread, *gaps])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        rows.insert(1, ["-" * width for width in widths])
        lines = [f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows]
        method = f"Mean and standard deviation over the seeds, at {self.steps:,} steps. Noise is Welch's p >= 0.05."
        return "\n".join([*lines, "", method, *self._describe_arms_near_chance()])

    def write_csv(self, path: Path) -> None:
        with path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file)
            writer.writerow(["arm", "seed", "steps", escape_csv_cell(self.metric)])
            for arm, scores in self.by_arm.items():
                writer.writerows([escape_csv_cell(arm), seed, self.steps, score] for seed, score in enumerate(scores))

    def write_plot(self, path: Path) -> None:
        from matplotlib.figure import Figure

        figure = Figure((7, 1.2 + 0.4 * len(self.by_arm)), dpi=150, layout="constrained")
        axes = figure.subplots()
        title, by_arm = self._get_displayed_scores()
        for row, scores in enumerate(by_arm.values()):
            axes.scatter(scores, [row] * len(scores), color="0.7", s=14)
            axes.errorbar(
                mean(scores), row, xerr=stdev(scores) if len(scores) > 1 else 0, fmt="o", color="C0", capsize=4
            )
        axes.set_yticks(range(len(self.by_arm)), list(self.by_arm), parse_math=False)
        axes.set_ylim(len(self.by_arm) - 0.5, -0.5)
        axes.set_xlabel(f"{title}: each seed, the mean and its standard deviation", parse_math=False)
        axes.grid(axis="x", alpha=0.3)
        figure.savefig(path)

    def _describe_arms_near_chance(self) -> list[str]:
        chance = self.chance
        if not (chance and (arms := [arm for arm, scores in self.by_arm.items() if mean(scores) <= chance.threshold])):
            return []
        return [
            f"Near chance, which is {chance.score:.1%}: {', '.join(arms)}. Such an arm has learned almost nothing, and "
            "its gaps say little about the images. Train for more `--steps`, or start from pretrained weights."
        ]

    def _get_displayed_scores(self) -> tuple[str, Mapping[str, Sequence[float]]]:
        if self.metric not in HEADLINE_METRICS:
            return self.metric, self.by_arm
        return f"{self.metric} x 100", {arm: [100 * score for score in scores] for arm, scores in self.by_arm.items()}


def _format_gap(scores: Sequence[float], reference: Sequence[float], digits: int) -> str:
    gap = f"{mean(scores) - mean(reference):+.{digits}f}"
    if len(scores) < 2:
        return f"{gap} (one seed: the noise is unknown)"
    summaries = [value for side in (scores, reference) for value in (mean(side), stdev(side), len(side))]
    is_significant = ttest_ind_from_stats(*summaries, equal_var=False).pvalue < _SIGNIFICANCE
    return gap if is_significant else f"{gap} (within the noise)"
