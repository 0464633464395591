"""Image embeddings, for the quality report and the class check."""

from collections.abc import Callable, Iterable, Sequence
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from lightning_synth.errors import ModelError
from lightning_synth.generation import Loader, Workspace
from lightning_synth.generation.loaded_generator import isolate_rng
from lightning_synth.generation.loader import report_load_errors
from lightning_synth.perception.checkpoints import TransformersModel

# With `Tensor` as the return type, `--help` would list every subclass of `Tensor` as a feature model.
FeatureModel = Callable[[Sequence[Image.Image]], Any]
"""Maps RGB images to a tensor or array of (images, features)."""

DEFAULT_FEATURE_MODEL = "facebook/dinov2-small"

_BATCH_SIZE = 16


class Encoder(TransformersModel):
    """A vision model of transformers. The embedding is its class token, or the mean feature if it has none."""

    auto_class_names = ("AutoImageProcessor", "AutoModel")

    def __init__(self, name: str, loader: Loader) -> None:
        self.name, self.device = name, loader.device
        self.processor, model = self.load_components(name, loader)
        self.model = getattr(model, "vision_model", model)
        parameter_names = (name for name, _ in self.model.named_parameters())
        self.has_class_token = any(name.endswith(("cls_token", "class_embedding")) for name in parameter_names)

    def __call__(self, images: Sequence[Image.Image]) -> Tensor:
        pixels = self.processor(list(images), return_tensors="pt").pixel_values
        # `pooler_output` is unusable, because a classifier's checkpoint leaves the pooler's weights random.
        states = self.model(pixel_values=pixels.to(self.device)).last_hidden_state
        if states.ndim == 4:
            return states.mean((2, 3))
        return states[:, 0] if self.has_class_token else states.mean(1)


def load_feature_model(
    model: str | FeatureModel | Path, device: str | None = None, workspace: Workspace | None = None
) -> FeatureModel:
    """Load a model that embeds images.

    Args:
        model: The Hub id or directory of a vision model of transformers. A callable is returned unchanged.
        device: The device to run on, by default the fastest available.
        workspace: The workspace that locks the model's revision.

    Returns:
        A callable that maps a list of RGB images to a tensor of (images, features).

    Raises:
        ModelError: If the model cannot be loaded.
    """
    if callable(model):
        return model
    with report_load_errors(str(model), f"Check the name and device={device!r}"), isolate_rng():
        return Encoder(str(model), Loader(workspace or Workspace([]), device, "float32"))


def get_model_name(model: FeatureModel) -> str:
    return model.name if isinstance(model, Encoder) else getattr(model, "__name__", type(model).__name__)


def compute_thumbnail_features(images: Sequence[Image.Image]) -> Tensor:
    """Return features that need no model: the pixels of an 8x8 thumbnail, scaled to [-1, 1]."""
    pixels = np.stack([np.asarray(image.resize((8, 8), Image.Resampling.BOX)) for image in images])
    return torch.from_numpy(pixels).flatten(1) / 127.5 - 1


@torch.no_grad()
def embed_images(images: Iterable[Image.Image], model: FeatureModel) -> Tensor:
    """Return (images, features) on the host. `images` is consumed one batch at a time.

    Raises:
        ModelError: If `model` does not return one row of finite values per image.
    """
    batch_features = []
    with isolate_rng():
        for batch in map(list, batched((image.convert("RGB") for image in images), _BATCH_SIZE)):
            features = torch.as_tensor(model(batch)).cpu().double()
            if features.ndim != 2 or len(features) != len(batch) or not features.isfinite().all():
                raise ModelError(
                    f"The feature model {get_model_name(model)} returned an array of shape {tuple(features.shape)} for "
                    f"{len(batch)} images. Return one row of finite values per image."
                )
            batch_features.append(features)
    return torch.cat(batch_features)
