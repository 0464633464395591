"""`fit`, `validate`, `test` and `predict`, built on LightningCLI."""

import json
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from operator import methodcaller
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import Namespace, set_parsing_settings
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar, TQDMProgressBar
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.exceptions import MisconfigurationException

import lightning_synth.callbacks  # noqa: F401  (configs can name an imported class without its module)
from lightning_synth import *  # noqa: F403  (the same)
from lightning_synth.callbacks.progress import hide_lightning_tips
from lightning_synth.cli.checkpoints import FinalCheckpoint, find_last_checkpoint
from lightning_synth.cli.parsing import Parser
from lightning_synth.datamodules import SyntheticCocoDataModule, SyntheticDataModule
from lightning_synth.errors import SettingError, require, resolve_path
from lightning_synth.mixing import Paste
from lightning_synth.tasks import DetectionTask
from lightning_synth.tasks.detection import skip_pretrained_download

DEFAULT_DATA = {"class_path": f"lightning_synth.{SyntheticCocoDataModule.__name__}"}

# As a plain dataclass, it would lose its `class_path` to an argument such as --data.paste.new_objects.
set_parsing_settings(subclasses_enabled=[Paste])


@contextmanager
def convert_trainer_errors() -> Iterator[None]:
    """Convert Lightning's errors for an invalid device or strategy, whose messages need no traceback."""
    try:
        yield
    except (ValueError, RuntimeError, MisconfigurationException) as error:
        raise SettingError(str(error)) from error


def get_callbacks(trainer: Namespace) -> list[Callback]:
    """Return the callbacks in a Trainer's settings, which may be a list, one callback or None."""
    return trainer.callbacks if isinstance(trainer.callbacks, list) else [*filter(None, [trainer.callbacks])]


class _LightningParser(Parser, LightningArgumentParser):
    pass


class SynthCLI(LightningCLI):
    """A LightningCLI that takes the model's classes from the data, and always saves the final weights."""

    def __init__(self, args: list[str], run: bool = True) -> None:
        warnings.filterwarnings("ignore", "LightningCLI's args parameter is intended")
        super().__init__(
            LightningModule,
            SyntheticDataModule,
            subclass_mode_model=True,
            subclass_mode_data=True,
            save_config_kwargs={"overwrite": True},
            args=args,
            run=run,
        )

    def init_parser(self, **kwargs: Any) -> LightningArgumentParser:
        kwargs.setdefault("prog", "lightning-synth")
        parser = _LightningParser(**kwargs)
        parser.add_argument("-c", "--config", action="config", help="A YAML file. Later ones override earlier ones.")
        return parser

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.set_defaults(data=DEFAULT_DATA, model={"class_path": f"lightning_synth.tasks.{DetectionTask.__name__}"})

    def before_instantiate_classes(self) -> None:
        config = self._command_config
        path = config.get("ckpt_path") or "last"
        exists = path in ("best", "last", "hpc") or ":" in path or Path(path).is_file()
        require(exists, f"--ckpt_path={path} is not a file. Check the path.")

        parser = Parser()
        parser.add_argument("--data", type=SyntheticDataModule)
        self._data = parser.instantiate(Namespace(data=config.data)).data
        # Not `link_arguments`: it overrides explicit values, and stores arguments that the module does not take.
        arguments = config.model.get("init_args", {})
        for name in ("num_classes", "num_labels", "class_names"):
            if name in arguments and arguments[name] is None:
                arguments[name] = getattr(self._data, name)

    def instantiate_classes(self) -> None:
        with (
            skip_pretrained_download() if Path(self._command_config.get("ckpt_path") or "").is_file() else nullcontext()
        ):
            super().instantiate_classes()

    def after_instantiate_classes(self) -> None:
        self.datamodule = self._data  # this instance has already read the dataset
        if self.subcommand and (arguments := self.config_init[self.subcommand]).ckpt_path == "last":
            dumped_config = yaml.safe_load(self.parser.dump(self.config, skip_unset=False))[self.subcommand]
            arguments.ckpt_path = find_last_checkpoint(self.trainer, dumped_config, required=self.subcommand != "fit")
        if not getattr(self.trainer.checkpoint_callback, "monitor", None):  # then a resume has no best score to lose
            warnings.filterwarnings("ignore", "The dirpath has changed")

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        if self.subcommand and not sys.stdout.isatty():  # Lightning's Rich bar shows nothing in a file until the end
            settings = self.config_init[self.subcommand].trainer
            callbacks = get_callbacks(settings)
            has_bar = any(isinstance(callback, ProgressBar) for callback in callbacks)
            if not (has_bar or settings.barebones or settings.enable_progress_bar is False):
                settings.callbacks = [*callbacks, TQDMProgressBar()]
        with convert_trainer_errors():
            return super().instantiate_trainer(**kwargs)

    def fit(self, **kwargs: Any) -> None:
        """Train, then save and validate the final weights, which Lightning does only on its own schedule."""
        self.trainer.callbacks.append(FinalCheckpoint())  # type: ignore[attr-defined]
        self.trainer.fit(**kwargs)
        if self.trainer.enable_validation and self.datamodule.splits["val"]:
            self.trainer.validate(self.model, self.datamodule)

    def predict(self, **kwargs: Any) -> None:
        output_directory = resolve_path("trainer.log_dir", self.trainer.log_dir or ".")
        batches = self.trainer.predict(**kwargs) or []
        path = (
            output_directory
            / f"predictions{f'_{self.trainer.global_rank}' if self.trainer.world_size > 1 else ''}.json"
        )
        output_directory.mkdir(parents=True, exist_ok=True)
        path.write_text(
            json.dumps(
                [entry for batch in batches for entry in _split_into_entries(batch)], default=methodcaller("tolist")
            )
        )
        rank_zero_info(f"The predictions are in {path}")

    @property
    def _command_config(self) -> Namespace:
        return self.config[self.subcommand] if self.subcommand else self.config


def _split_into_entries(batch: Any) -> Any:
    """Return one entry per image. A dict from a custom `predict_step` is one entry, or only its keys would remain."""
    return [batch] if isinstance(batch, Mapping) else batch


def run(command: str, args: list[str]) -> None:
    with hide_lightning_tips():
        SynthCLI([command, *args])
