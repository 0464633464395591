"""The miniature's detector, segmenter and captioner, which implement the protocols of the full-size models."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.functional import max_pool2d

from lightning_synth.generation import compute_digest
from lightning_synth.miniature.networks import DETECTOR_SHAPES, SEGMENTER_SHAPES, CenterNet, ContextNet, MaskNet
from lightning_synth.miniature.scenes import BACKGROUNDS, CLASS_NAMES, PORTRAIT_SIZE, POSES, SCENE_SIZE

ASSETS = Path(__file__).with_name("assets")

_MIN_SCORE = 0.05


class Detector:
    """Detects the ten Fashion-MNIST classes."""

    _recipe_name = "Detector"

    def __init__(self, weights: Literal["detector", "judge"] = "detector") -> None:
        self.weights = weights

    def recipe(self) -> dict[str, str]:
        return _hash_weights(self.weights)

    @torch.no_grad()
    def __call__(self, images: Sequence[Image.Image], class_names: Sequence[str]) -> list[dict[str, Tensor]]:
        center_logits, class_logits, boxes = _load_network(self.weights)(_to_batch(images, SCENE_SIZE))
        class_probabilities, class_indices = class_logits.softmax(-1).max(-1)
        scores = center_logits.sigmoid() * class_probabilities
        labels = torch.tensor([class_names.index(name) if name in class_names else -1 for name in CLASS_NAMES])[
            class_indices
        ]
        is_detection = (center_logits == max_pool2d(center_logits, 3, 1, 1)) & (scores > _MIN_SCORE) & (labels >= 0)
        return [
            {
                "boxes": boxes[index][is_detection[index]] * torch.tensor(image.size * 2) / SCENE_SIZE,
                "labels": labels[index][is_detection[index]],
                "scores": scores[index][is_detection[index]],
            }
            for index, image in enumerate(images)
        ]


class Segmenter:
    """Segments the Fashion-MNIST item in each box, in an image of any size."""

    _recipe_name = "Segmenter"

    def __init__(self, weights: Literal["segmenter", "mask_judge"] = "segmenter") -> None:
        self.weights = weights

    def recipe(self) -> dict[str, str]:
        return _hash_weights(self.weights)

    @torch.no_grad()
    def __call__(self, image: Image.Image, boxes: Tensor) -> Tensor:
        image = image.convert("RGB")
        crop_boxes = [MaskNet.compute_crop_box(box) for box in boxes.tolist()]
        crops = [image.crop(crop_box) for crop_box in crop_boxes]
        logits = _load_network(self.weights)(_to_batch(crops, MaskNet.side))
        masks = []
        for crop_logits, crop, crop_box in zip(logits.float().numpy(), crops, crop_boxes, strict=True):
            canvas = Image.new("F", image.size)
            canvas.paste(Image.fromarray(crop_logits).resize(crop.size), crop_box)
            masks.append(np.array(canvas) > 0)
        return torch.from_numpy(np.array(masks))


class Captioner:
    """Returns one of the miniature's backgrounds if the question contains "background", and else one of its poses."""

    _recipe_name = "Captioner"

    def recipe(self) -> dict[str, str]:
        return _hash_weights("captioner")

    @torch.no_grad()
    def __call__(self, images: Sequence[Image.Image], question: str) -> list[str]:
        backgrounds, poses = _load_network("captioner")(_to_batch(images, PORTRAIT_SIZE))
        names, logits = (BACKGROUNDS, backgrounds) if "background" in question else (POSES, poses)
        return [names[index] for index in logits.argmax(-1)]


@cache
def _load_network(name: str) -> Any:
    with torch.device("meta"):  # Random initial weights would advance the global random state.
        if name in DETECTOR_SHAPES:
            network: nn.Module = CenterNet(*DETECTOR_SHAPES[name])
        else:
            network = MaskNet(SEGMENTER_SHAPES[name]) if name in SEGMENTER_SHAPES else ContextNet()
    network.load_state_dict(load_file(ASSETS / f"{name}.safetensors"), assign=True)
    return network.float().eval()


def _hash_weights(name: str) -> dict[str, str]:
    return {"weights": compute_digest((ASSETS / f"{name}.safetensors").read_bytes())}


def _to_batch(images: Sequence[Image.Image], side: int) -> Tensor:
    return torch.from_numpy(np.array([image.resize((side, side)) for image in images])).permute(0, 3, 1, 2) / 255
