"""Saving the final weights of `fit`, and resolving `--ckpt_path last`."""

from pathlib import Path
from typing import Any

import torch
import yaml
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_info

from lightning_synth.errors import require


class FinalCheckpoint(Callback):
    """Saves the weights that training ends with, and prints the checkpoint's path.

    `ModelCheckpoint` saves only on its own schedule, so it loses the steps after its last trigger. Add this callback
    last, because others may replace the weights in `on_train_end`.
    """

    def __init__(self) -> None:
        self._has_trained = False
        self._path = ""

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._has_trained = True
        callbacks = [callback for callback in trainer.checkpoint_callbacks if isinstance(callback, ModelCheckpoint)]
        if not callbacks or trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        paths = [path for callback in callbacks if (path := _save_final_step(trainer, callback))]
        self._path = paths[0] if paths else _save_final_step(trainer, ModelCheckpoint(callbacks[0].dirpath, "last"))

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        path = self._path if self._has_trained else trainer.ckpt_path  # a resumed run may have no steps left
        if path:
            trainer.print(f"The final weights (step {trainer.global_step:,}) are in {path}")
        elif self._has_trained:
            trainer.print("The final weights are not saved, because the Trainer's settings disable ModelCheckpoint.")


def _save_final_step(trainer: Trainer, callback: ModelCheckpoint) -> str:
    """Trigger `callback` outside its schedule, for which Lightning has no public method.

    Returns:
        The path of its checkpoint of the current step, or "" if its `monitor` or `save_top_k` excludes that step.
    """
    callback.setup(trainer, trainer.lightning_module, "final")
    # The epoch counter has already advanced. The previous value names the file as `on_train_epoch_end` would.
    metrics = callback._monitor_candidates(trainer) | {"epoch": torch.tensor(trainer.current_epoch - 1)}
    if callback.monitor is None:
        callback._save_topk_checkpoint(trainer, metrics)
    callback._save_last_checkpoint(trainer, metrics)
    return callback._last_checkpoint_saved if callback._last_global_step_saved == trainer.global_step else ""


def find_last_checkpoint(trainer: Trainer, config: dict[str, Any], required: bool) -> str | None:
    """Resolve `--ckpt_path last`. Lightning searches only the log directory of the current run, which is new.

    Returns:
        The newest checkpoint in the checkpoint callback's `dirpath` if it has one, and otherwise that of any logged
        run with the `model` and `data` of `config`. None if there is no such checkpoint.

    Raises:
        SettingError: If there is no such checkpoint and `required` is true.
    """
    callback, logger = trainer.checkpoint_callback, trainer.logger
    if dirpath := getattr(callback, "dirpath", None):
        problem, checkpoints = f"{dirpath} has no checkpoint", list(Path(dirpath).glob("*.ckpt"))
    else:
        root = Path(getattr(logger, "save_dir", None) or trainer.default_root_dir, getattr(logger, "name", None) or "")
        problem = f"No run in {root} has a checkpoint and this config's `model` and `data`"
        checkpoints = [
            checkpoint
            for path in root.glob("*/config.yaml" if logger else "config.yaml")
            if _is_same_experiment(path, config)
            for checkpoint in path.parent.glob("checkpoints/*.ckpt")
        ]
    if getattr(callback, "save_last", None) and (dirpath or not checkpoints):
        return "last"  # Lightning also searches remote directories, and loggers that store configs elsewhere
    if checkpoints:
        return str(max(checkpoints, key=lambda checkpoint: checkpoint.stat().st_mtime_ns))
    require(not required, f"{problem}. Pass the checkpoint's path as `--ckpt_path`.")
    rank_zero_info(f"{problem}, so training starts from the beginning.")
    return None


def _is_same_experiment(config_path: Path, config: dict[str, Any]) -> bool:
    try:
        saved = yaml.safe_load(config_path.read_bytes())
    except yaml.YAMLError:  # truncated by a killed process
        return False
    return isinstance(saved, dict) and all(saved.get(key) == config.get(key) for key in ("model", "data"))
