"""Replacing the `forward` of another library's layers with a faster one that falls back to the upstream code."""

import logging
from collections.abc import Callable, Iterable
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from lightning_synth.errors import get_first_line
from lightning_synth.generation.micro_batching import is_out_of_memory

_MAX_RELATIVE_ERROR = 0.05  # Well above bfloat16's rounding, and well below the effect of a changed formula.

log = logging.getLogger("lightning.pytorch.synth")


def patch_layers(layers: Iterable[nn.Module], forward: Callable[..., Any]) -> None:
    """Make `layers` call `forward(layer, *args, **kwargs)` during inference.

    The first call also runs the upstream `forward` and compares the outputs. If they differ, or if the replacement
    ever raises, a warning is logged and all of `layers` run the upstream code from then on. Calls that record gradients
    always run the upstream code. Each layer keeps its name, weights and hooks.
    """
    create_subclass: Callable[[type], Any] = cache(_Patch(forward).create_subclass)
    for layer in layers:
        # Unlike a `forward` attribute that is bound to the layer, a subclass adds no reference cycle to its weights.
        layer.__class__ = create_subclass(type(layer))


def find_layers(model: nn.Module, *class_names: str) -> list[Any]:
    """Return the submodules whose class has one of `class_names`. If upstream renames a class, nothing matches."""
    return [layer for layer in model.modules() if type(layer).__name__ in class_names]


def supports_triton(device: torch.device) -> bool:
    """Return whether `generation.kernels` can be tried on `device`. torch installs Triton only on Linux."""
    return device.type == "cuda" and torch.cuda.is_available() and find_spec("triton") is not None


class _Patch:
    """One replacement `forward`, and its state for the layers of one model."""

    is_verified, is_enabled = False, True

    def __init__(self, forward: Callable[..., Any]) -> None:
        self.forward = forward

    def create_subclass(self, cls: Any) -> type:
        def forward(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if self.is_enabled and not torch.is_grad_enabled():
                try:
                    output = self.forward(layer, *args, **kwargs)
                    if not (self.is_verified or torch.compiler.is_compiling()):
                        self.is_verified = _compare_outputs(output, cls.forward(layer, *args, **kwargs))
                    return output
                except Exception as error:  # A changed library, or Triton without a C compiler, can raise any type.
                    if isinstance(error, RuntimeError) and is_out_of_memory(error):
                        raise
                    self.is_enabled = False
                    _warn_once(cls.__name__, f"{type(error).__name__}: {get_first_line(error)}")
            return cls.forward(layer, *args, **kwargs)

        return type(cls.__name__, (cls,), {"forward": forward})


def _compare_outputs(actual: Any, expected: Any) -> bool:
    """Raise if the outputs differ. Return False if `expected` has overflowed, which makes the comparison inconclusive.

    A replacement returns None in place of an output that this package never reads, such as attention weights.
    """
    if isinstance(actual, tuple):
        return all(_compare_outputs(*pair) for pair in zip(actual, expected, strict=True) if pair[0] is not None)
    if actual.shape != expected.shape:
        raise ValueError(f"the output has shape {tuple(actual.shape)}, expected {tuple(expected.shape)}")
    error, magnitude = _compute_norm(actual - expected), _compute_norm(expected)
    if not magnitude.isfinite():
        return False
    if not error <= _MAX_RELATIVE_ERROR * magnitude:
        raise ValueError(f"the output differs from upstream's by {error / magnitude:.0%}")
    return True


def _compute_norm(tensor: Tensor) -> Tensor:
    return torch.linalg.vector_norm(tensor, dtype=torch.promote_types(tensor.dtype, torch.float32)).cpu()


@cache
def _warn_once(class_name: str, cause: str) -> None:
    log.warning("Generation will be slower: %s runs unoptimized, because its patch failed (%s).", class_name, cause)
