"""Downloading weights, and reading checkpoints without unpickling arbitrary objects."""

__lazy_modules__ = ["transformers"]

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from lightning_synth.errors import ModelError, get_first_line
from lightning_synth.generation import Loader


class TransformersModel:
    """The base class of the models that consist of a processor and a model of transformers."""

    auto_class_names: tuple[str, str]
    """The processor's and the model's class. They are names, so that defining a subclass imports nothing."""

    @classmethod
    def get_auto_classes(cls) -> list[Any]:
        return [getattr(transformers, name) for name in cls.auto_class_names]

    @classmethod
    def load_components(cls, name: str, loader: Loader) -> tuple[Any, Any]:
        """Return the processor, and the float32 model on the loader's device."""
        processor_class, model_class = cls.get_auto_classes()
        return loader.load(processor_class, name), loader.load_transformers_model(model_class, name)

    @classmethod
    def download(cls, name: str, loader: Loader) -> None:
        """Download only the files that loading reads. The meta device allocates no memory."""
        processor_class, model_class = cls.get_auto_classes()
        loader.load(processor_class, name)
        loader.load(model_class, name, device_map="meta", use_kernels=False)


def is_checkpoint(name: str | Path) -> bool:
    return Path(name).suffix in (".pth", ".pt") and not Path(name).is_dir()


class Checkpoint:
    """The state dict in the file `path`, which should be of the model `family`, without the keys in `unused`."""

    def __init__(self, path: str, family: str, unused: tuple[str, ...] = ()) -> None:
        self.path, self.family = path, family
        content = read_weights_only(path)
        weights = content.get("model", content) if isinstance(content, Mapping) else None
        if not isinstance(weights, Mapping) or not all(isinstance(weight, Tensor) for weight in weights.values()):
            raise self._make_mismatch_error("it has no state dict, at the top level or under `model`")
        # DistributedDataParallel adds the prefix.
        named = {str(name).removeprefix("module."): weight for name, weight in weights.items()}
        self.weights = {name: weight for name, weight in named.items() if name not in unused}

    def detect_variant(self, bias: str, by_width: Mapping[int, str]) -> str:
        """Return the architecture that `by_width` lists for the length of the parameter `bias`."""
        if bias not in self.weights:
            raise self._make_mismatch_error(f"it lacks {bias}")
        width = self.weights[bias].numel()
        if width not in by_width:
            raise self._make_mismatch_error(f"its width of {width} fits none of {', '.join(by_width.values())}")
        return by_width[width]

    def load(self, build: Callable[[], nn.Module]) -> Any:
        """Build a model and load the weights. Every key must match, or random weights would remain."""
        with torch.random.fork_rng(devices=[]):
            model = build()
        actual, expected = self.weights, model.state_dict()
        mismatches = {
            "missing": expected.keys() - actual.keys(),
            "unknown": actual.keys() - expected.keys(),
            "of another shape": {
                name for name in actual.keys() & expected if actual[name].shape != expected[name].shape
            },
        }
        if counts := [
            f"{len(names)} {problem}, such as {min(names)}" for problem, names in mismatches.items() if names
        ]:
            raise self._make_mismatch_error(f"its keys do not match ({'; '.join(counts)})")
        model.load_state_dict(actual)
        return model.eval()

    def _make_mismatch_error(self, cause: str) -> ModelError:
        return ModelError(
            f"{self.path} is not a {self.family} checkpoint: {cause}. Use one that was saved from the "
            "original package's model, or a Hub id or directory."
        )


def read_weights_only(path: str) -> Any:
    """Return the content of a PyTorch checkpoint.

    Raises:
        ModelError: If the file is unreadable or corrupt, or contains objects other than tensors and plain values.
    """
    try:
        file = Path(path).open("rb")  # noqa: SIM115
    except OSError as error:
        raise ModelError(f"Cannot read the checkpoint {path}: {error.strerror}. Check the path.") from error
    with file:
        try:
            return torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # the zip reader and the unpickler each raise several types
            if "GLOBAL" in str(error):
                raise ModelError(
                    f"The checkpoint {path} contains Python objects, and unpickling them could run code. If you trust "
                    "it, load it yourself and save its state dict alone with `torch.save`."
                ) from error
            raise ModelError(f"{path} is truncated, corrupt or not a PyTorch checkpoint. Download it again.") from error


@contextmanager
def require_optional_package(package: str, install: str) -> Iterator[None]:
    """Turn an `ImportError` of the optional `package` into a `ModelError` that has the command `install`."""
    try:
        yield
    except ImportError as error:
        cause = get_first_line(error)
        raise ModelError(
            f"This checkpoint needs {package}, which cannot be imported ({cause}). In a clone of lightning-synth, "
            f"run `{install}`."
        ) from error
