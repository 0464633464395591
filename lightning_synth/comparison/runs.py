"""The runs of a comparison: training one arm with one seed, reusing its stored result, and describing the work left."""

import json
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping, ModelSummary, ProgressBar
from lightning.pytorch.cli import SaveConfigCallback

from lightning_synth.callbacks.progress import StepBar
from lightning_synth.datamodules import SyntheticDataModule
from lightning_synth.datamodules.sampler import count_steps_per_epoch
from lightning_synth.errors import PoolError, require
from lightning_synth.files import write_atomically
from lightning_synth.generation import compute_digest
from lightning_synth.mixing import SyntheticSet
from lightning_synth.reports.pool_summary import copy_read_only, summarize_partial_pool, summarize_pool

Split = Literal["val", "test"]


class SourceHashes:
    """Hashes Python files once each, so that an edit during a comparison is not attributed to the loaded code."""

    def __init__(self) -> None:
        self._hashes: dict[str, str] = {}

    def hash_files(self, files: list[str]) -> dict[str, str]:
        for file in set(files) - self._hashes.keys():
            self._hashes[file] = compute_digest(Path(file).read_bytes()) if Path(file).is_file() else ""
        return {file: self._hashes[file] for file in files}

    def hash_imported_files(self, model: LightningModule) -> dict[str, str]:
        """Hash every imported file that is not installed, and those of `model`'s package even if it is."""
        installed = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
        package = type(model).__module__.partition(".")[0]
        files = {
            name: str(vars(module).get("__file__"))
            for name, module in list(sys.modules.items())
            if hasattr(module, "__dict__")
        }
        return self.hash_files(
            [
                file
                for name, file in files.items()
                if file.endswith(".py")
                and (name.partition(".")[0] == package or not (file.startswith(installed) or "site-packages" in file))
            ]
        )


@dataclass(frozen=True)
class Run:
    """The instantiated objects of one arm and seed."""

    trainer: Trainer
    model: LightningModule
    data: SyntheticDataModule
    settings: str
    """The arm and the complete config, as text."""

    def count_steps(self) -> int:
        """Return the number of optimizer steps that the Trainer's limits allow. Nothing is generated."""
        trainer, data = self.trainer, self.data
        per_epoch = count_steps_per_epoch(len(data.create_unfilled_dataset()), data.batch_size, trainer)
        limits = [limit for limit in (trainer.max_steps, (trainer.max_epochs or 0) * per_epoch) if limit > 0]
        require(
            limits,
            f"max_epochs={trainer.max_epochs} and max_steps={trainer.max_steps} set no end to training. "
            "Set one of them, or pass `--steps`.",
        )
        return min(limits)

    def count_missing_images(self) -> dict[str, int | None]:
        """Return how many images the first epoch needs generated, by pool key. None stands for online mode."""
        if not self._synthetic_sets:
            return {}
        dataset = copy_read_only(self.data).create_unfilled_dataset()
        online_set = dataset.synthetic_set if self.data.mode == "online" else None
        return {
            synthetic_set.pool.key: None
            if synthetic_set is online_set
            else summarize_partial_pool(synthetic_set).pending_count
            for synthetic_set in dataset.sets
        }

    def load_metrics(self, directory: Path, split: Split, source_hashes: SourceHashes) -> dict[str, float] | None:
        """Return the stored metrics of an earlier run with the same settings, data, code and rejections, if any."""
        with suppress(OSError, ValueError, KeyError, PoolError):  # no result yet, or no captions for the pool key
            result = json.loads(self._get_result_path(directory, split, self._list_manual_rejections()).read_bytes())
            is_same_code = source_hashes.hash_files(list(result["code"])) == result["code"]
            if is_same_code and self._has_same_acceptance(result["kept"]):
                return result["metrics"]
        return None

    def train_and_score(self, directory: Path, split: Split, source_hashes: SourceHashes) -> dict[str, float]:
        """Return the metrics after the last step, and store them in `directory`."""
        source_hashes.hash_imported_files(self.model)
        manual_rejections = self._list_manual_rejections()  # a rejection during the run must invalidate its result
        # Stopping early or keeping the best epoch would give the arms unequal steps.
        excluded = Checkpoint | EarlyStopping | SaveConfigCallback | ModelSummary | ProgressBar
        callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
        progress_bars = [StepBar()] if self.trainer.progress_bar_callback else []
        callbacks[:] = [*(callback for callback in callbacks if not isinstance(callback, excluded)), *progress_bars]
        self.trainer.fit(self.model, self.data)
        acceptance = self._get_acceptance() if self.trainer.is_global_zero else {}
        evaluate = self.trainer.validate if split == "val" else self.trainer.test
        metrics = dict(next(iter(evaluate(self.model, self.data, verbose=False)), {}))
        if self.trainer.is_global_zero:
            code = source_hashes.hash_imported_files(self.model)
            result = {"settings": self.settings, "metrics": metrics, "code": code, "kept": acceptance}
            path = self._get_result_path(directory, split, manual_rejections)
            write_atomically(path, json.dumps(result, indent=2).encode())
        return metrics

    @property
    def _synthetic_sets(self) -> list[SyntheticSet]:
        return self.data.create_unfilled_dataset().sets

    def _list_manual_rejections(self) -> list[list[str]]:
        return [synthetic_set.pool.list_manual_rejections() for synthetic_set in self._synthetic_sets]

    def _has_same_acceptance(self, stored: dict[str, bool]) -> bool:
        """Newer samples are ignored, except in read-only mode, where the stored run may have needed them."""
        current = self._get_acceptance()
        return stored == current if self.data.mode == "read_only" else stored.items() <= current.items()

    def _get_acceptance(self) -> dict[str, bool]:
        """Return whether each stored sample is accepted. `keep` and filters run again: they may depend on files."""
        is_filtered = any(
            synthetic_set.keep is not None or synthetic_set.generator.filters()
            for synthetic_set in self._synthetic_sets
        )
        if not (is_filtered or self.data.mode == "read_only"):
            return {}
        pools = map(summarize_pool, copy_read_only(self.data).create_unfilled_dataset().sets)
        return {
            f"{pool.directory.name}/{entry.name}": not entry.rejection_reason
            for pool in pools
            for entry in (*pool.accepted, *pool.rejected)
        }

    def _get_result_path(self, directory: Path, split: Split, manual_rejections: list[list[str]]) -> Path:
        """The name hashes the settings, images, labels, captions and rejections, so that no stale result is found."""
        fingerprints = self.data.fingerprint("train"), self.data.fingerprint(split)
        inputs: list[Any] = [self.settings, split, *fingerprints, manual_rejections]
        for synthetic_set in self._synthetic_sets:
            workspace = replace(synthetic_set.workspace, read_only=True)
            inputs += [synthetic_set.pool.key, synthetic_set.generator.hash_editable_files(workspace)]
        return directory / f"{compute_digest(inputs)}.json"


@dataclass
class PlannedRun:
    """A summary of a `Run` that, unlike it, keeps no model or dataset in memory."""

    arm_name: str
    seed: int
    scored_image_count: int
    score: float | None = None
    missing_images: Mapping[str, int | None] = field(default_factory=dict)
    """The result of `Run.count_missing_images`."""


def describe_plan(runs: Sequence[PlannedRun], steps: int) -> str:
    """Describe the runs, steps and images that remain. Call it before training, when only reused runs have a score."""
    lines = [f"{_format_count(len(runs), 'run')} of {_format_count(steps, 'step')}."]
    if reused := describe_reused_runs(runs):
        lines.append(reused)
    if not (pending := [run for run in runs if run.score is None]):
        return "\n".join([*lines, "Nothing is left to train or generate."])
    total_steps = _format_count(len(pending) * steps, "step")
    lines += [f"To train: {_format_count(len(pending), 'run')}, {total_steps} in all.", _describe_generation(pending)]
    if online_arms := dict.fromkeys(run.arm_name for run in pending if None in run.missing_images.values()):
        lines.append(f"These arms also generate new images in every epoch: {', '.join(online_arms)}.")
    return "\n".join(lines)


def describe_reused_runs(runs: Sequence[PlannedRun]) -> str:
    seeds_by_arm = defaultdict(list)
    for run in runs:
        if run.score is not None:
            seeds_by_arm[run.arm_name].append(str(run.seed))
    arms = [f"{name} (seed{'s' * (len(seeds) > 1)} {', '.join(seeds)})" for name, seeds in seeds_by_arm.items()]
    return f"Reused, each from an earlier run: {'; '.join(arms)}." if arms else ""


def _describe_generation(runs: Sequence[PlannedRun]) -> str:
    missing_by_pool: dict[str, int] = {}
    for run in runs:
        for pool_key, count in run.missing_images.items():  # arms and seeds may share a pool
            missing_by_pool[pool_key] = max(missing_by_pool.get(pool_key, 0), count or 0)
    if not (total := sum(missing_by_pool.values())):
        return "To generate: 0 images."
    arm_names = dict.fromkeys(run.arm_name for run in runs if any(run.missing_images.values()))
    return (
        f"To generate: {_format_count(total, 'image')} for {', '.join(arm_names)}, and more for any that are rejected "
        "or refreshed. `lightning-synth pilot` measures the time."
    )


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
