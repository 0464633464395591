"""The Trainer's console output in the commands: progress bars, and filters for Lightning's messages."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import Callback, Trainer
from tqdm.auto import tqdm

from lightning_synth.logs import suppress_log_messages

_STARTUP_LOGGERS = ("lightning.pytorch.utilities.rank_zero", "lightning.fabric.utilities.seed")
_TIP_PATTERN = "💡 Tip|TPU available: False|Loading `train_dataloader` to estimate"
_IGNORED_WARNINGS = (
    "No seed found",  # Lightning's next message gives the seed.
    "Starting from v1.9.0, `tensorboardX`",
    r"The number of training batches \(\d+\) is smaller than the logging interval",  # The interval spans epochs.
    "The '(val|test|predict)_dataloader' does not have many workers",  # All loaders share one `num_workers`.
    r"`isinstance\(treespec, LeafSpec\)` is deprecated",  # torch warns about Lightning's code.
)


class StepBar(Callback):
    """A bar up to `max_steps`, and one for evaluation. Lightning's own restarts in every epoch, however short."""

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        self.training_bar = tqdm(total=trainer.max_steps, unit="step", leave=False, disable=not trainer.is_global_zero)

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self.training_bar.update(trainer.global_step - self.training_bar.n)

    def on_train_end(self, *_: Any) -> None:
        self.training_bar.close()

    def on_validation_start(self, trainer: Trainer, *_: Any) -> None:
        batch_counts = trainer.num_test_batches if trainer.testing else trainer.num_val_batches
        self.evaluation_bar = tqdm(
            desc="Scoring", total=sum(batch_counts), leave=False, disable=not trainer.is_global_zero
        )

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        self.evaluation_bar.update()

    def on_validation_end(self, *_: Any) -> None:
        self.evaluation_bar.close()

    on_test_start: Any = on_validation_start
    on_test_batch_end: Any = on_validation_batch_end
    on_test_end: Any = on_validation_end


@contextmanager
def hide_lightning_tips() -> Iterator[None]:
    """Hide Lightning's tips and the warnings in `_IGNORED_WARNINGS`. All other messages are shown."""
    with suppress_log_messages(_STARTUP_LOGGERS[0], _TIP_PATTERN), warnings.catch_warnings():
        for message in _IGNORED_WARNINGS:
            warnings.filterwarnings("ignore", message)
        yield


@contextmanager
def hide_startup_messages() -> Iterator[None]:
    """Hide Lightning's warnings, and its startup messages about the devices and the seed."""
    levels = {logger: logger.level for logger in map(logging.getLogger, _STARTUP_LOGGERS)}
    for logger in levels:
        logger.setLevel(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="lightning.pytorch")
            yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
