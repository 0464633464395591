"""Structure control by boxes and phrases (GLIGEN, Li et al., 2023)."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lightning_synth.diffusion.backbones.base import Backbone, Layout, NetworkFactory
from lightning_synth.diffusion.network import Arguments, Network
from lightning_synth.diffusion.stable_diffusion import StableDiffusion
from lightning_synth.errors import ModelError, require_range
from lightning_synth.generation import Loader

_MAX_BOXES = 30  # The number of box slots that the model was trained with.


class GLIGEN(Backbone):
    """Stable Diffusion conditioned on the source's 30 largest boxes and their class names, but not on its pixels.

    Args:
        model: A GLIGEN text-and-box model, as a Hub id or a local directory.
        grounded_share: The fraction of the steps that are conditioned on the boxes.

    Example:
        ```python
        generator = ReCon(GLIGEN(grounded_share=0.5))
        ```
    """

    _recipe_name = "GLIGEN"
    _recipe_keys = ("model", "grounded_share")

    def __init__(
        self, model: str | Path = "masterful/gligen-1-4-generation-text-box", grounded_share: float = 0.3
    ) -> None:
        super().__init__(model)
        require_range("grounded_share", grounded_share, 0, 1)
        self.grounded_share = grounded_share

    def attach(self, diffusion: StableDiffusion, loader: Loader) -> NetworkFactory:
        if diffusion.unet.config.attention_type != "gated":
            raise ModelError(f"{self.model} is not a GLIGEN text-and-box model. Pass one, or use `ControlNet`.")
        return partial(GroundedNetwork, diffusion, self.grounded_share)


class GroundedNetwork(Network):
    """Passes each image's boxes and phrases to the UNet's gated self-attention during the first steps."""

    def __init__(self, diffusion: StableDiffusion, grounded_fraction: float, layouts: Sequence[Layout]) -> None:
        super().__init__(diffusion.unet)
        self.grounded_fraction = grounded_fraction
        shape = (len(layouts), _MAX_BOXES)
        boxes, masks = torch.zeros(*shape, 4), torch.zeros(shape)
        phrases = torch.zeros(*shape, self.unet.config.cross_attention_dim)
        for row, layout in enumerate(layouts):
            largest = np.argsort(-(layout.boxes[:, 2:] - layout.boxes[:, :2]).prod(1), kind="stable")[:_MAX_BOXES]
            boxes[row, : len(largest)], masks[row, : len(largest)] = torch.from_numpy(layout.boxes[largest]), 1
            texts = [layout.phrases[index] for index in largest]
            phrases[row, : len(largest)] = diffusion.text.encode(texts).pooled.cpu()
        both_branches = torch.cat([boxes, boxes]), torch.cat([phrases, phrases]), torch.cat([0 * masks, masks])
        self.grounding = self._build_grounding(*(diffusion.copy_to_device(rows) for rows in both_branches))

    def _build_grounding(self, boxes: Tensor, phrases: Tensor, masks: Tensor) -> dict[str, Tensor]:
        """Return the arguments of the UNet's `position_net`. `masks` is 1 where a slot contains a box."""
        arguments = {"boxes": boxes, "positive_embeddings": phrases, "masks": masks}
        return {name: rows.to(self.unet.dtype) for name, rows in arguments.items()}

    def add_conditioning(self, arguments: Arguments, step: int, steps: int) -> Arguments:
        if step >= int(self.grounded_fraction * steps):
            return arguments
        grounding = {name: rows[-len(arguments["sample"]) :] for name, rows in self.grounding.items()}
        return arguments | {"cross_attention_kwargs": arguments["cross_attention_kwargs"] | {"gligen": grounding}}
