"""The base class of both tasks: the optimizer and its schedule, the training record, and the logging of scores."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_synth.errors import require_choice
from lightning_synth.logs import suppress_log_messages
from lightning_synth.mixing import MixedDataset, RealDataset
from lightning_synth.schedules import compute_warmup_cosine
from lightning_synth.splits import TRAINED_ON_KEY, merge_hashes, read_checkpoint_provenance, require_no_overlap

OptimizerName = Literal["adamw", "sgd"]

_WARMUP_FRACTION = 0.05


class Task(LightningModule, ABC):
    score: Metric
    trained_on: str = ""
    """The hashes of the images that trained these weights. Validating or testing on one of them is an error."""

    def __init__(
        self, class_names: Sequence[str] | None, optimizer: OptimizerName, learning_rate: float, weight_decay: float
    ) -> None:
        super().__init__()
        self.class_names, self._has_explicit_class_names = list(class_names or ()), bool(class_names)
        require_choice("optimizer", optimizer, OptimizerName)
        self._optimizer_name, self._optimizer_options = optimizer, {"lr": learning_rate, "weight_decay": weight_decay}

    def configure_optimizers(self) -> Any:
        """Return the optimizer, with a linear warm-up and then a cosine decay to zero at the last step."""
        parameters = self._get_parameter_groups()
        options: dict[str, Any] = self._optimizer_options
        if self._optimizer_name == "sgd":
            optimizer: torch.optim.Optimizer = torch.optim.SGD(parameters, momentum=0.9, **options)
        else:
            optimizer = torch.optim.AdamW(parameters, **options)
        with suppress_log_messages("lightning.pytorch.utilities.rank_zero", "Loading `train_dataloader` to estimate"):
            total = self.trainer.estimated_stepping_batches
        factor = partial(compute_warmup_cosine, total_steps=total, warmup_steps=min(total * _WARMUP_FRACTION, 500))
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    # The DataModule does the same for any module. These hooks cover its loaders and Datasets when they come alone.

    def on_train_start(self) -> None:
        datasets = get_library_datasets(self.trainer.train_dataloader)
        for dataset in datasets:
            self.trained_on = merge_hashes(self.trained_on, dataset.hashes)
        self._adopt_class_names(datasets[0].class_names if datasets else self._get_data_attribute("class_names", None))

    def on_validation_start(self) -> None:
        self._require_held_out(self.trainer.val_dataloaders)

    def on_test_start(self) -> None:
        self._require_held_out(self.trainer.test_dataloaders)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["provenance"] = {TRAINED_ON_KEY: self.trained_on}
        checkpoint["class_names"] = list(self._get_data_attribute("class_names", None) or self.class_names)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.trained_on = read_checkpoint_provenance(checkpoint)
        self._adopt_class_names(checkpoint.get("class_names"))

    def on_validation_epoch_end(self) -> None:
        self._log_scores("val")

    def on_test_epoch_end(self) -> None:
        self._log_scores("test")

    def _adopt_class_names(self, class_names: Sequence[str] | None) -> None:
        if class_names and not self._has_explicit_class_names:
            self.class_names = list(class_names)

    def _get_data_attribute(self, name: str, default: Any) -> Any:
        """Return an attribute of the Trainer's DataModule, which may be of any class, or absent."""
        return getattr(getattr(self.trainer, "datamodule", None), name, default)

    def _rebuild_network(self, build: Callable[[], nn.Module]) -> nn.Module:
        """Build a network to load a checkpoint's weights into, without changing the global random state."""
        # `validate` and `test` run in inference mode, and tensors that are created in it cannot be trained.
        with torch.inference_mode(False), torch.random.fork_rng(devices=[]):
            return build().to(self.device).to(self.dtype)

    def _require_held_out(self, loaders: Any) -> None:
        for dataset in get_library_datasets(loaders):
            if not isinstance(dataset, MixedDataset):  # passing the training loader for scoring is deliberate
                require_no_overlap("This model", self.trained_on, dataset.records, dataset.hashes)

    def _get_parameter_groups(self) -> list[dict[str, Any]]:
        return [{"params": [parameter for parameter in self.parameters() if parameter.requires_grad]}]

    @abstractmethod
    def _compute_scores(self) -> dict[str, Tensor]:
        """Compute the metrics from the state of `score` on all ranks. The first one is shown in the progress bar."""

    def _log_scores(self, stage: str) -> None:
        for index, (name, value) in enumerate(self._compute_scores().items()):
            self.log(f"{stage}_{name}", value.to(self.device), prog_bar=index == 0, sync_dist=True)
        self.score.reset()

    @contextmanager
    def freeze_batch_norms(self) -> Iterator[None]:
        """Keep the running statistics of all batch norms unchanged during a forward pass in training mode."""
        norms = [norm for norm in find_batch_norms(self) if norm.training]
        for norm in norms:
            norm.eval()
        try:
            yield
        finally:
            for norm in norms:
                norm.train()


def find_batch_norms(module: nn.Module) -> list[nn.Module]:
    # `_BatchNorm` is the only base class that PyTorch's batch norms share, SyncBatchNorm included.
    return [layer for layer in module.modules() if isinstance(layer, nn.modules.batchnorm._BatchNorm)]


def get_library_datasets(loaders: Any) -> list[RealDataset]:
    """Return the datasets of one or several `loaders` that a DataModule of this library built."""
    datasets = [getattr(loader, "dataset", None) for loader in (loaders if isinstance(loaders, list) else [loaders])]
    return [dataset for dataset in datasets if isinstance(dataset, RealDataset)]
