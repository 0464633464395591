"""Lightning's hooks around `MixedData`."""

import os
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from inspect import signature
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Self
from weakref import WeakKeyDictionary

import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch.utils.data import DataLoader, Sampler

from lightning_synth.datamodules.sampler import (
    MixedDataLoader,
    MixingSampler,
    Progress,
    create_evaluation_sampler,
    get_distributed_context,
    get_next_batch,
)
from lightning_synth.errors import SettingError, SynthError, require
from lightning_synth.generation.distributed import stop_on_sigterm
from lightning_synth.generation.forking import get_worker_context, require_picklable
from lightning_synth.mixing import MixedData, RealDataset, Slots
from lightning_synth.mixing.batches import Collator
from lightning_synth.splits import TRAINED_ON_KEY, find_trained_images, merge_hashes, require_no_overlap

_NOT_STORED = "<not stored>"  # In a checkpoint, the value of an argument that is an object.

# The hashes of the images that each module in memory has trained on. A module's `trained_on` attribute overrides it.
_training_history: WeakKeyDictionary[LightningModule, str] = WeakKeyDictionary()


class SyntheticDataModule(MixedData, LightningDataModule):
    """The base of both DataModules, which describe the arguments. Use it to annotate code that takes either.

    Example:
        ```python
        def train(module: LightningModule, data: SyntheticDataModule) -> None:
            Trainer(max_epochs=10).fit(module, data)
        ```
    """

    _warn, _log_info = staticmethod(rank_zero_warn), staticmethod(rank_zero_info)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for name, create_default in self._get_default_factories().items():
            if getattr(self, name) is None:
                setattr(self, name, create_default())
        self.sampler: Any = None
        self._progress, self._was_just_read, self._was_just_set_up = Progress(), False, False
        self._restored_state: dict[str, Any] = {}
        self._checkpoint_trained_on = ""

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"sampler": None, "_was_just_read": False, "_was_just_set_up": False}

    def prepare_data(self) -> None:
        """Read and hash the data once per node. Generation waits for `train_dataloader`, where all ranks divide it."""
        try:
            self._prepare(reread=True, with_synthetic_sets=bool(self._fitting_trainer))
            self._was_just_read = self._is_running
        except SynthError:
            # The other ranks wait for this one, and would see only a lost connection. In `setup`, all of them raise.
            if not self._running_trainer or self._running_trainer.world_size == 1:
                raise

    def setup(self, stage: str) -> None:
        self._prepare(reread=not self._was_just_read, with_synthetic_sets=stage == "fit")
        self._was_just_read, self._was_just_set_up, self._checkpoint_trained_on = False, not self._is_running, ""
        self._close_sets()  # The run opens them again, with its own ranks and device.
        if self._is_running:
            self._restored_state = {}  # Lightning restores the state after this hook, if the run resumes.
        if stage == "fit" and get_next_batch(self._fitting_trainer) == (0, 0):
            self._progress = Progress()
            for synthetic_set in self._built_synthetic_sets:
                synthetic_set.slots.reset()

    def teardown(self, stage: str) -> None:
        self._close_sets()

    def on_exception(self, exception: BaseException) -> None:
        self._was_just_read = False
        self.teardown("fit")

    def train_dataloader(self) -> DataLoader:
        # A custom loop calls this for each epoch. Reading a Dataset again could decode all of its images.
        if isinstance(self.root, Path) and not (self._is_running or self._was_just_set_up):
            self._start_command()
        self._was_just_set_up = False
        self._restore_model_split()
        dataset, trainer = self.create_unfilled_dataset(lazy_batches=True), self._fitting_trainer
        self._check_workers(dataset, "train_transform")
        if trainer:
            self._check_for_leak("val")
            _training_history[trainer.lightning_module] = merge_hashes(self._get_trained_on(), dataset.hashes)
            if self.splits["val"] and trainer.limit_val_batches:  # Fail now, and not after the generation.
                self._check_workers(self.eval_dataset(), "eval_transform")

        state, self._restored_state = self._restored_state, {}
        # Lightning may request this loader before it restores its own counters, so the restored position has priority.
        epoch, batch_index = state.get("next_batch") or get_next_batch(trainer)
        progress = Progress(epoch, resumed_at=(epoch, batch_index), next_batch=(epoch, batch_index))
        if not trainer:
            self._progress = progress = progress if state else self._progress
        self.sampler = MixingSampler(dataset, self.batch_size, progress, trainer)
        # A module that estimates its steps requests this loader before Lightning handles signals.
        with stop_on_sigterm(get_distributed_context(trainer)) as context:
            self._open_sets(context)
            for name, slots in self._get_slots_by_name().items():
                if state.get(name):
                    slots.load_state_dict(state[name])
            self.sampler.prepare_epoch()
        return self._create_loader(MixedDataLoader, dataset, self.sampler)

    def val_dataloader(self) -> DataLoader | list[DataLoader]:
        self._restore_model_split()
        if self._fitting_trainer and not self.splits["val"]:
            rank_zero_warn(
                "There are no validation images, so validation is skipped. Raise `val_fraction` to get some."
            )
            return []
        return self._create_eval_loader("val", is_scored=True)

    def test_dataloader(self) -> DataLoader:
        return self._create_eval_loader("test", is_scored=True)

    def predict_dataloader(self) -> DataLoader:
        return self._create_eval_loader("test" if self.splits["test"] else "val", is_scored=False)

    def state_dict(self) -> dict[str, Any]:
        is_custom_loop = self.sampler is not None and self.sampler.trainer is None and not self._is_running
        return {
            "next_batch": list(self._progress.next_batch if is_custom_loop else get_next_batch(self.trainer)),
            "slots": None,
            **{name: slots.state_dict() for name, slots in self._get_slots_by_name().items()},
            TRAINED_ON_KEY: self._get_trained_on(include_history=True),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if trainer := self._running_trainer:
            self._checkpoint_trained_on = state_dict.get(TRAINED_ON_KEY, "")
            _training_history[trainer.lightning_module] = self._checkpoint_trained_on
        if self._fitting_trainer or not trainer:
            self._restored_state = state_dict

    @property
    def hparams(self) -> MutableMapping:
        """The current arguments as plain data, which Lightning writes to each checkpoint."""
        if hasattr(self, "_hparams"):  # A subclass has called `save_hyperparameters`.
            return self._hparams
        parameters = signature(type(self)).parameters
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            return {}  # It is unknown which arguments the subclass received.
        factories, arguments = self._get_default_factories(), {}
        for name in parameters:
            value = self._class_names if name == "class_names" else vars(self).get(name, _NOT_STORED)
            is_default = name in factories and repr(value) == repr(factories[name]())
            try:
                arguments[name] = None if is_default else _to_plain_data(value)
            except TypeError:
                arguments[name] = _NOT_STORED
        return arguments

    def _set_hparams(self, hparams: Any) -> None:
        self._hparams = super().hparams  # `save_hyperparameters` updates this attribute through the property.
        super()._set_hparams(hparams)

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: str | Path,
        map_location: Any = None,
        hparams_file: str | Path | None = None,
        weights_only: bool | None = None,
        **kwargs: Any,
    ) -> Self:
        """Create the DataModule that a checkpoint was trained with.

        A checkpoint stores numbers, strings and paths. Pass any other argument again, such as a custom `generator`, a
        transform or a Dataset. Keyword arguments also override stored values. A subclass that takes `**kwargs` must
        call `save_hyperparameters`.

        Returns:
            The DataModule.

        Raises:
            SettingError: If an argument is neither stored nor passed. The message names it.
        """
        if hparams_file is None:
            checkpoint = TorchCheckpointIO().load_checkpoint(checkpoint_path, weights_only=weights_only)
            stored = checkpoint.get(cls.CHECKPOINT_HYPER_PARAMS_KEY, {})
            require(
                stored or "root" in kwargs,
                f"{checkpoint_path} stores no DataModule arguments. Pass `root` and the others that it trained with.",
            )
            missing = [f"`{name}`" for name, value in (stored | kwargs).items() if _is_not_stored(value)]
            require(
                not missing,
                f"{checkpoint_path} does not store {', '.join(missing)}, because a checkpoint contains only plain "
                "data. Pass each to `load_from_checkpoint`.",
            )
        return super().load_from_checkpoint(checkpoint_path, map_location, hparams_file, weights_only, **kwargs)

    def _get_dataset_objects(self) -> dict[str, Any]:
        return {"train": self.root, "val": self.val_dataset, "test": self.test_dataset}

    def _get_default_factories(self) -> dict[str, Callable[[], Any]]:
        """Return, by parameter name, a function that creates the object to use if the argument is None."""
        return {}

    @property
    def _running_trainer(self) -> Trainer | None:
        """Lightning leaves a Trainer attached after its run has ended."""
        return self.trainer if self.trainer and self.trainer.state.status == "running" else None

    @property
    def _fitting_trainer(self) -> Trainer | None:
        return self.trainer if self._running_trainer and self._running_trainer.state.fn == "fit" else None

    @property
    def _is_running(self) -> bool:
        return self._running_trainer is not None

    def _get_slots_by_name(self) -> dict[str, Slots]:
        if not (prepared := self._prepared):
            return {}
        sets = {"slots": prepared.synthetic_set, "new_objects": prepared.bank.new_objects if prepared.bank else None}
        return {name: synthetic_set.slots for name, synthetic_set in sets.items() if synthetic_set}

    def _get_trained_on(self, include_history: bool = False) -> str:
        """Return the hashes of the images that the Trainer's module has trained on.

        Args:
            include_history: Whether to include the latest fit even if the module's `trained_on` says otherwise. A
                custom module whose `trained_on` was reset before that fit still has the empty string.
        """
        if not self.trainer or (module := self.trainer.lightning_module) is None:
            return ""
        history = _training_history.get(module, "")
        recorded = merge_hashes(getattr(module, "trained_on", history), self._checkpoint_trained_on)
        return merge_hashes(recorded, history) if include_history else recorded

    def _restore_model_split(self) -> None:
        """Split again if the model has trained on a validation image: it may record a split of an earlier release."""
        trained_on = self._get_trained_on() if self._is_running else ""
        if not (trained_on and find_trained_images(trained_on, self.splits["val"], self.image_hashes("val"))):
            return
        prepared = self._prepare_splits(self.catalog, trained_on)
        # `RefreshPool` has already been set up with the current synthetic sets, so they cannot be replaced.
        if not any(
            hasattr(callback, "count_refresh_images") for callback in getattr(self._fitting_trainer, "callbacks", ())
        ):
            self._close_sets()
            self._prepared = prepared
        elif self.mode != "read_only" and prepared.splits.records != self.splits:
            raise SettingError(f"The model's split is now recorded in pool_dir={self.pool_dir}. Run `fit` again.")

    def _check_for_leak(self, split: str) -> None:
        if self._is_running:
            require_no_overlap("This model", self._get_trained_on(), self.splits[split], self.image_hashes(split))

    def _check_workers(self, dataset: RealDataset, transform_parameter: str) -> None:
        """Raise `SettingError` if workers that are not forked could not receive an argument."""
        if self.num_workers and get_worker_context(self.multiprocessing_context).get_start_method() != "fork":
            is_training = transform_parameter == "train_transform"
            require_picklable(
                {
                    transform_parameter: dataset.example_builder.transform,
                    "collate_fn": self.collate_fn,
                    "root" if is_training or not self.val_dataset else "val_dataset": dataset.records,
                }
            )

    def _create_eval_loader(self, split: str, is_scored: bool) -> DataLoader:
        dataset, sampler = self._create_eval_dataset(split, lazy_batches=True), None
        self._check_workers(dataset, "eval_transform")
        if is_scored and (trainer := self._running_trainer):  # Lightning shards predictions without padding.
            self._check_for_leak(split)
            sampler = create_evaluation_sampler(len(dataset), get_distributed_context(trainer))
        return self._create_loader(DataLoader, dataset, sampler)

    def _create_loader(self, cls: type[DataLoader], dataset: RealDataset, sampler: Sampler | None) -> DataLoader:
        return cls(
            dataset,
            batch_size=self.batch_size,  # A keyword argument, because Lightning rebuilds the loader to predict.
            sampler=sampler,
            num_workers=self.num_workers,
            collate_fn=Collator(self.collate_fn, is_lazy=self._is_running),
            pin_memory=torch.cuda.is_available(),
            persistent_workers=self.num_workers > 0,
            multiprocessing_context=get_worker_context(self.multiprocessing_context) if self.num_workers else None,
        )


def get_datamodule(trainer: Trainer, callback: Callback) -> SyntheticDataModule:
    """Return the DataModule of `trainer`, or raise a `SettingError` that names `callback`."""
    data = getattr(trainer, "datamodule", None)
    if not isinstance(data, SyntheticDataModule):
        raise SettingError(
            f"{type(callback).__name__} needs one of lightning-synth's DataModules: pass the DataModule itself to "
            "`trainer.fit`, not its loaders."
        )
    return data


def _to_plain_data(value: Any) -> Any:
    """Convert `value` to types that a weights-only checkpoint can contain, or raise `TypeError`."""
    match value:
        case None | bool():
            return value
        case str() | os.PathLike():
            return str(value)
        case Integral():
            return int(value)
        case Real():
            return float(value)
        case Mapping():
            return {str(key): _to_plain_data(item) for key, item in value.items()}
        case Sequence():
            return list(map(_to_plain_data, value))
    raise TypeError(type(value))


def _is_not_stored(value: Any) -> bool:
    return isinstance(value, str) and value == _NOT_STORED
