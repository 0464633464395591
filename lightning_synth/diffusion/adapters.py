"""Saving and fusing LoRA adapters, in the file format that diffusers loads."""

__lazy_modules__ = ["peft"]

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from peft import get_peft_model_state_dict
from safetensors import SafetensorError, safe_open
from safetensors.torch import load, save

from lightning_synth.errors import ModelError
from lightning_synth.files import write_atomically
from lightning_synth.generation.loader import disable_progress_bars

ADAPTER_FILE = "pytorch_lora_weights.safetensors"
ADAPTER_HINT = "Pass a directory that `lightning-synth adapt` wrote"


class HasPipeline(Protocol):
    pipeline: Any


def save_adapter(pipeline: Any, models: Mapping[str, Any], directory: Path, metadata: Mapping[str, str]) -> None:
    """Write the adapters of `models` to `directory`, with `metadata` added to the file's header."""
    arguments = {}
    for name, model in models.items():
        arguments[f"{name}_lora_layers"] = get_peft_model_state_dict(model)
        arguments[f"{name}_lora_adapter_metadata"] = model.peft_config["default"].to_dict()  # Includes alpha.
    with tempfile.TemporaryDirectory() as temporary:
        pipeline.save_lora_weights(temporary, **arguments)
        with safe_open(Path(temporary, ADAPTER_FILE), "pt") as file:
            header = {**metadata, **file.metadata()}
        write_atomically(directory / ADAPTER_FILE, save(load(Path(temporary, ADAPTER_FILE).read_bytes()), header))


def fuse_adapter(diffusion: HasPipeline, directory: str | Path, hint: str = ADAPTER_HINT) -> None:
    """Merge the adapter in `directory` into the model's weights, so that it adds no cost to sampling.

    Raises:
        ModelError: If the adapter is missing, corrupt or for another model. The message ends with `hint`.
    """
    path = Path(directory, ADAPTER_FILE)
    if not path.is_file():  # diffusers would search the Hub for it.
        raise ModelError(f"There is no adapter {path}. {hint}.")
    fuse_loras(diffusion.pipeline, [(path, 1.0)], hint)


def fuse_loras(pipeline: Any, loras: Sequence[tuple[Path, float]], hint: str) -> None:
    """Merge each (file, scale) of `loras` into the weights of `pipeline`. `hint` ends any error message."""
    names = [f"fused_{index}" for index in range(len(loras))]
    for name, (path, _) in zip(names, loras, strict=True):
        _load_lora(pipeline, path, name, hint)
    pipeline.set_adapters(names, [scale for _, scale in loras])
    pipeline.fuse_lora(adapter_names=names)
    pipeline.unload_lora_weights()


def _load_lora(pipeline: Any, path: Path, name: str, hint: str) -> None:
    try:
        with path.open("rb"), safe_open(path, "pt"):  # safetensors reports an unreadable file as missing.
            pass
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error}. Check its permissions and its disk.") from error
    except SafetensorError as error:
        raise ModelError(f"{path} is corrupt. {hint}.") from error
    mismatch_error = ModelError(f"{path} is corrupt, or was tuned for another model. {hint}.")
    try:
        with disable_progress_bars():
            pipeline.load_lora_weights(str(path.parent), weight_name=path.name, adapter_name=name, use_safetensors=True)
    except (ValueError, KeyError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "size mismatch" not in str(error):
            raise  # Other errors, such as running out of memory, are not caused by the file.
        raise mismatch_error from error
    # If no layer in the file matches the model, diffusers only logs a warning.
    if not any(name in loaded for loaded in pipeline.get_list_adapters().values()):
        raise mismatch_error
