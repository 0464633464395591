"""Replacing synthetic images between epochs."""

from typing import Any, Literal

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer

from lightning_synth.datamodules.base import get_datamodule
from lightning_synth.datamodules.sampler import EpochCallback
from lightning_synth.errors import require, require_choice, require_count, require_range
from lightning_synth.mixing import SyntheticSet

Policy = Literal["oldest", "hardest"]


class RefreshPool(EpochCallback):
    """Replaces a fraction of the synthetic images, and of Paste's new objects, between epochs. Nothing is deleted.

    Args:
        fraction: The fraction that each refresh replaces.
        every_n_epochs: The interval between refreshes. There is none after the last epoch.
        max_variants: The number of images of a source after which they repeat, which bounds the disk usage. The
            default is five times as many as are in use at a time, and in `read_only` mode all that the pool contains.
            New objects always use the default.
        policy: `oldest` replaces the oldest images. `hardest` replaces those of the sources with the highest loss, and
            requires a method `sample_losses(batch)` on the module, which both tasks have.
        device: A spare device, or one for each local rank, that generates the next images while this epoch trains.

    Example:
        ```python
        Trainer(max_epochs=24, callbacks=[RefreshPool(fraction=0.25)]).fit(task, data)
        ```
    """

    def __init__(
        self,
        fraction: float = 0.25,
        every_n_epochs: int = 1,
        max_variants: int | None = None,
        policy: Policy = "oldest",
        device: str | list[str] | None = None,
    ) -> None:
        require_range("fraction", fraction, 0, 1)
        require_count("every_n_epochs", every_n_epochs, 1)
        require_count("max_variants", max_variants, 2)
        require_choice("policy", policy, Policy)
        self.fraction, self.every_n_epochs, self.max_variants = fraction, every_n_epochs, max_variants
        self.policy, self.devices = policy, [device] if isinstance(device, str) else device
        self._image_set: SyntheticSet | None = None
        self._object_set: SyntheticSet | None = None

    @property
    def _sets(self) -> list[SyntheticSet]:
        return list(filter(None, [self._image_set, self._object_set]))

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._image_set = self._object_set = None
        if stage != "fit":
            return
        data = get_datamodule(trainer, self)
        dataset = data.create_unfilled_dataset()
        self._device = torch.device(self.devices[trainer.local_rank % len(self.devices)]) if self.devices else None
        self._object_set = dataset.bank.new_objects if dataset.bank else None
        self._image_set = None if data.mode == "online" else dataset.synthetic_set
        for synthetic_set in self._sets:
            synthetic_set.start_refreshing()  # Without the spare device: the first fill uses the training devices.
        if not self._image_set:
            return
        max_slot_count = max(self._image_set.slots.counts)
        require(
            (self.max_variants or np.inf) > max_slot_count,
            f"max_variants={self.max_variants} must exceed the {max_slot_count} variants of a source that are in use.",
        )
        require(
            self.policy == "oldest" or hasattr(pl_module, "sample_losses"),
            f"policy='hardest' requires {type(pl_module).__name__}.sample_losses(batch), with one loss per image.",
        )
        self._losses = _SourceLosses(dataset.get_sample_source_indices(), len(self._image_set.slots.sources))
        self._planned_refresh: list[tuple[int, int]] | None = None
        # These precisions change torch's default dtype during each step, for every thread of the process.
        changes_default_dtype = trainer.precision in ("16-true", "bf16-true", "64-true")
        self._prefetches = bool(self._device) and data.mode == "cache" and not changes_default_dtype

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        for synthetic_set in self._sets:
            synthetic_set.start_refreshing(self._device)
        if not (image_set := self._image_set):
            return
        if self.policy == "hardest":
            self._losses.add_batch(trainer, batch, get_datamodule(trainer, self).sampler.get_batch_indices(batch_idx))
        # The epoch's start is too early: without workers, its own refresh runs when the first batch is fetched.
        next_epoch = trainer.current_epoch + 1
        may_prefetch = self._prefetches and self._planned_refresh is None and next_epoch != trainer.max_epochs
        if may_prefetch and self._is_refresh_due(image_set, next_epoch):
            self._planned_refresh = self._plan_refresh(image_set)
            image_set.start_prefetch(self._planned_refresh)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        for synthetic_set in self._sets:
            synthetic_set.stop_refreshing()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "fit")

    def count_refresh_images(self, synthetic: SyntheticSet, epochs: int) -> int:
        """Return the number of images that the refreshes of `epochs` epochs require. `pilot` adds them to the cost."""
        slots, refresh_count = synthetic.slots, (epochs - 1) // self.every_n_epochs
        spare_count = sum(max(synthetic.get_cycle_length(n, self.max_variants) - n, 0) for n in slots.counts if n)
        return min(refresh_count * slots.count_refreshed_slots(self.fraction), spare_count)

    def state_dict(self) -> dict[str, Any]:
        if not self._image_set:
            return {}
        return {
            "layout": self._image_set.slots.layout,
            "planned": self._planned_refresh,
            "losses": torch.tensor(self._losses.table),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._image_set and state_dict["layout"] == self._image_set.slots.layout:
            self._planned_refresh = state_dict["planned"]
            self._losses.table[:] = state_dict["losses"].cpu().numpy()

    def _is_refresh_due(self, synthetic_set: SyntheticSet, epoch: int) -> bool:
        """Return False for an epoch that was already refreshed, because Lightning can start an epoch twice."""
        return epoch % self.every_n_epochs == 0 and synthetic_set.slots.refresh_epochs.max() < epoch

    def on_plan_epoch(self, epoch: int) -> None:
        if (image_set := self._image_set) and self._is_refresh_due(image_set, epoch):
            assignments, self._planned_refresh = self._planned_refresh, None
            image_set.apply_refresh(self._plan_refresh(image_set) if assignments is None else assignments, epoch)
        if (object_set := self._object_set) and self._is_refresh_due(object_set, epoch):
            object_set.apply_refresh(object_set.plan_refresh(self.fraction), epoch)

    def _plan_refresh(self, image_set: SyntheticSet) -> list[tuple[int, int]]:
        losses = self._losses.compute_and_reset() if self.policy == "hardest" else None
        return image_set.plan_refresh(self.fraction, self.max_variants, losses)


class _SourceLosses:
    """The mean loss of each source, over its real and synthetic images."""

    def __init__(self, source_indices: np.ndarray, source_count: int) -> None:
        self._source_indices = source_indices
        self.table = np.zeros((3, source_count + 1))
        """Its rows are the sum and the count of the losses since the last refresh, and each source's latest mean."""

    def add_batch(self, trainer: Trainer, batch: Any, indices: np.ndarray) -> None:
        """Add the batch's losses. `indices` are its samples on every rank, so that all ranks keep the same table."""
        module: Any = trainer.lightning_module
        with torch.no_grad(), trainer.precision_plugin.train_step_context():
            losses = torch.as_tensor(module.sample_losses(batch)).float()
        require(
            losses.shape == indices.shape[1:], f"`sample_losses` returned shape {losses.shape}, not one loss per image."
        )
        losses = module.all_gather(losses).reshape(indices.shape).nan_to_num(posinf=0).cpu().numpy()
        np.add.at(self.table[0], self._source_indices[indices], losses)
        np.add.at(self.table[1], self._source_indices[indices], 1)

    def compute_and_reset(self) -> np.ndarray:
        """Return each source's mean loss since the last call. A source without a new loss keeps its previous mean."""
        total, count, mean = self.table
        np.divide(total, count, out=mean, where=count > 0)
        self.table[:2] = 0
        return mean
