"""Changing the synthetic ratio from epoch to epoch."""

import math
from collections.abc import Callable
from typing import Literal

from lightning.pytorch import LightningModule, Trainer

from lightning_synth.datamodules import SyntheticDataModule
from lightning_synth.datamodules.base import get_datamodule
from lightning_synth.datamodules.sampler import EpochCallback, count_steps_per_epoch
from lightning_synth.errors import require, require_choice, require_range

Curve = Literal["linear", "cosine"]


class RatioSchedule(EpochCallback):
    """Sets each epoch's `synthetic_ratio`. The epoch's length stays the same, and a ratio of 0 also disables pasting.

    Args:
        schedule: `linear` or `cosine` from `start` to `end`; steps as `{epoch: ratio}`, where a negative epoch counts
            from the end (`{-2: 0}` makes the last two real only); or a function of the epoch. Before the first
            step, the DataModule's `synthetic_ratio` applies.
        start: The first epoch's ratio.
        end: The last epoch's ratio.

    Example:
        ```python
        Trainer(max_epochs=24, callbacks=[RatioSchedule("cosine", start=0.5, end=0.0)]).fit(task, data)
        ```
    """

    def __init__(
        self,
        schedule: Curve | dict[int, float] | Callable[[int], float] = "linear",
        start: float = 0.5,
        end: float = 0.0,
    ) -> None:
        if isinstance(schedule, str):
            require_choice("schedule", schedule, Curve)
        require_range("start", start, 0, 1)
        require_range("end", end, 0, 1)
        for epoch, ratio in schedule.items() if isinstance(schedule, dict) else ():
            require_range(f"schedule[{epoch}]", ratio, 0, 1)
        self.schedule, self.start, self.end = schedule, start, end

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            get_datamodule(trainer, self)  # Raises if the Trainer has another kind of data.

    def get_synthetic_ratio(self, trainer: Trainer, epoch: int, default: float | None) -> float | None:
        data = get_datamodule(trainer, self)
        if callable(self.schedule):
            ratio = self.schedule(epoch)
            require_range(f"the ratio of epoch {epoch}", ratio, 0, 1)
            return ratio
        if isinstance(self.schedule, dict):
            steps = {
                start if start >= 0 else _count_epochs(trainer, data) + start: ratio
                for start, ratio in self.schedule.items()
            }
            started_steps = [start for start in steps if start <= epoch]
            return steps[max(started_steps)] if started_steps else default
        progress = min(epoch / max(_count_epochs(trainer, data) - 1, 1), 1)
        if self.schedule == "cosine":
            progress = (1 - math.cos(math.pi * progress)) / 2
        return self.start * (1 - progress) + self.end * progress


def _count_epochs(trainer: Trainer, data: SyntheticDataModule) -> int:
    limits = [trainer.max_epochs or -1]
    if trainer.max_steps > 0:
        limits.append(
            math.ceil(trainer.max_steps / count_steps_per_epoch(len(data.sampler.dataset), data.batch_size, trainer))
        )
    require(
        max(limits) > 0,
        "This RatioSchedule depends on the run's length. Set the Trainer's `max_epochs` or `max_steps`.",
    )
    return min(limit for limit in limits if limit > 0)
