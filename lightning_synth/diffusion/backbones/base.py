"""The interface between ReCon and a structure-controlled generator."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
from PIL import Image

from lightning_synth.diffusion.network import Network
from lightning_synth.diffusion.stable_diffusion import StableDiffusion
from lightning_synth.generation import Loader, ModelName


class Layout(NamedTuple):
    """The structure that one generated image must preserve. Each backbone reads only the fields that it supports."""

    control_map: np.ndarray
    boxes: np.ndarray
    """XYXY, normalized to [0, 1]."""
    phrases: Sequence[str]


NetworkFactory = Callable[[Sequence[Layout]], Network]
"""Creates the network for one batch from the layouts of its images."""


class Backbone(ABC):
    _recipe_keys: ClassVar[tuple[str, ...]] = ("model",)

    def __init__(self, model: str | Path) -> None:
        self.model = ModelName(model)

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in self.recipe().items())
        return f"{type(self).__name__}({settings})"

    def recipe(self) -> dict[str, Any]:
        """Return the settings in `_recipe_keys`, and for a user's subclass all of its other attributes too."""
        settings = {key: getattr(self, key) for key in self._recipe_keys}
        return settings if "_recipe_name" in vars(type(self)) else vars(self) | settings

    def preprocess(self, image: Image.Image, erased: np.ndarray) -> np.ndarray:
        """Return the (height, width, 3) uint8 control map of `image`, with no structure where `erased` is true."""
        return np.zeros((0, 0, 3), np.uint8)

    def load_pipeline_options(self, loader: Loader) -> dict[str, Any]:
        """Return extra arguments for the pipeline's `from_pretrained`, such as components that the backbone loads."""
        return {}

    def download(self, loader: Loader) -> None:  # noqa: B027
        """Download the backbone's files, other than `model`, into the Hugging Face cache."""

    @abstractmethod
    def attach(self, diffusion: StableDiffusion, loader: Loader) -> NetworkFactory:
        """Load the control model onto `diffusion`, and return the factory of per-batch networks."""
