"""Logging real images beside their synthetic ones during training."""

from pathlib import Path

import numpy as np
from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger, WandbLogger

from lightning_synth.datamodules.base import get_datamodule
from lightning_synth.errors import require_count, resolve_path

_TAG = "synth/samples"


class LogSamples(Callback):
    """Logs `data.preview()` to TensorBoard and W&B, or to a directory when there is neither.

    Args:
        sources: The number of real images.
        variants: The number of synthetic images beside each.
        every_n_epochs: The interval between previews, starting with the first epoch.
        folder: Always write `epoch_N.png` here. By default, `synth_samples` in the log directory.

    Example:
        ```python
        Trainer(callbacks=[LogSamples(sources=4, every_n_epochs=5)]).fit(task, data)
        ```
    """

    def __init__(
        self, sources: int = 8, variants: int = 2, every_n_epochs: int = 1, folder: str | Path | None = None
    ) -> None:
        for name, value in {"sources": sources, "variants": variants, "every_n_epochs": every_n_epochs}.items():
            require_count(name, value, 1)
        self.sources, self.variants, self.every_n_epochs = sources, variants, every_n_epochs
        self.folder = resolve_path("folder", folder) if folder else None

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        data = get_datamodule(trainer, self)
        is_real_only = not (data.synthetic_set or getattr(data, "paste", None))
        if trainer.current_epoch % self.every_n_epochs or getattr(trainer, "fast_dev_run", False) or is_real_only:
            return
        preview = data.preview(self.sources, self.variants)
        # Every rank must read `log_dir`. It may be a URL, as Lightning allows.
        directory = str(self.folder or f"{trainer.log_dir or '.'}/synth_samples")
        if not trainer.is_global_zero:
            return
        image_loggers = [logger for logger in trainer.loggers if isinstance(logger, TensorBoardLogger | WandbLogger)]
        for logger in image_loggers:
            if isinstance(logger, TensorBoardLogger):
                logger.experiment.add_image(_TAG, np.asarray(preview), trainer.global_step, dataformats="HWC")
            else:
                logger.log_image(_TAG, [preview], trainer.global_step)
        if self.folder or not image_loggers:
            filesystem = get_filesystem(directory)
            filesystem.makedirs(directory, exist_ok=True)
            with filesystem.open(f"{directory}/epoch_{trainer.current_epoch}.png", "wb") as file:
                preview.save(file, "PNG")
