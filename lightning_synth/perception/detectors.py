"""Loads object detectors, and validates and filters their output."""

__lazy_modules__ = ["transformers"]

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image
from torch import Tensor
from torchvision.ops import nms

from lightning_synth.data.images import Size
from lightning_synth.errors import ModelError
from lightning_synth.generation import Loader, MicroBatcher, device_work
from lightning_synth.perception.checkpoints import is_checkpoint
from lightning_synth.perception.closed_set import ClosedSetDetector, TrainedDetector
from lightning_synth.perception.inference import ImageLike, get_image_size, takes_tensors, to_pil
from lightning_synth.perception.open_set import OriginalDino, Owl, TransformersDino

DEFAULT_DETECTOR = "IDEA-Research/grounding-dino-tiny"

Detector = Callable[[list[Image.Image], list[str]], Sequence[Mapping[str, Any]]]
"""Maps `(images, class_names)` to one dict per image: XYXY pixel `boxes`, `labels` (indices or names) and `scores`."""

_OPEN_SET = {"grounding-dino": TransformersDino, "mm-grounding-dino": TransformersDino, "owlv2": Owl, "owlvit": Owl}
_DUPLICATE_IOU = 0.5


@dataclass(frozen=True)
class Detections:
    """One image's XYXY boxes, class indices and scores, on the host."""

    boxes: Tensor
    labels: Tensor
    scores: Tensor


def load_detector(
    detector: str | Detector | Path, loader: Loader, class_prompts: Mapping[str, str] | None = None
) -> Detector:
    """Load a Hub id, a directory, an original `.pth` file or a `DetectionTask`'s `.ckpt`. Return a callable unchanged.

    Raises:
        ModelError: If the model cannot be loaded.
    """
    if callable(detector):
        return detector
    cls = _select_detector_class(str(detector), loader)
    return cls(str(detector), loader, class_prompts or {}) if cls is TrainedDetector else cls(str(detector), loader)


def download_detector(detector: str | Detector | Path | None, loader: Loader) -> None:
    """Download the files that `load_detector` needs, without building the model."""
    if detector is not None and not callable(detector):
        cls = _select_detector_class(str(detector), loader)
        if cls is not TrainedDetector:
            cls.download(str(detector), loader)


def _select_detector_class(name: str, loader: Loader) -> Any:
    if Path(name).suffix == ".ckpt":
        return TrainedDetector
    if is_checkpoint(name):
        return OriginalDino
    return _OPEN_SET.get(loader.load(transformers.AutoConfig, name).model_type, ClosedSetDetector)


def detect_objects(
    detector: Detector,
    images: Sequence[ImageLike] | Tensor,
    class_names: Sequence[str],
    threshold: float,
    output_sizes: Sequence[Size] | None = None,
) -> list[Detections]:
    """Run `detector` on `images`.

    Args:
        detector: If it runs out of memory, it is called again with smaller batches.
        images: They are converted to PIL images for a user-defined callable.
        class_names: The classes to detect.
        threshold: The minimum score.
        output_sizes: The image sizes to which the boxes are scaled, by default those of `images`. A user-defined
            callable receives the images at these sizes, on which it may have been trained.

    Returns:
        Each image's detections, clipped to the image, after class-agnostic non-maximum suppression.

    Raises:
        ModelError: If the output of `detector` does not have the format that `Detector` describes.
    """
    images = list(images)
    output_sizes = output_sizes or list(map(get_image_size, images))
    inputs: list[Any] = images if takes_tensors(detector) else to_pil(images, output_sizes)
    with device_work():
        batches = MicroBatcher(len(inputs)).map(lambda batch: detector(batch, list(class_names)), inputs)
        try:
            results = zip(chain.from_iterable(batches), map(get_image_size, inputs), output_sizes, strict=True)
            return [_parse_detections(*result, class_names, threshold) for result in results]
        except (KeyError, TypeError, ValueError, IndexError, RuntimeError) as error:
            raise ModelError(
                f"The output of `detector` is invalid ({type(error).__name__}: {error}). Return one dict per image, "
                "with XYXY `boxes`, `scores`, and `labels` that are class names or zero-based class indices."
            ) from error


def _parse_detections(
    output: Mapping[str, Any], input_size: Size, output_size: Size, class_names: Sequence[str], threshold: float
) -> Detections:
    labels = output["labels"]
    if len(labels) and isinstance(labels[0], str):
        labels = [class_names.index(name) for name in labels]
    labels = torch.as_tensor(labels).cpu().long()
    if len(invalid_labels := labels[(labels < 0) | (labels >= len(class_names))]):
        raise ValueError(f"the label {int(invalid_labels[0])} is not between 0 and {len(class_names) - 1}")
    scores = torch.as_tensor(output["scores"]).cpu().float()
    boxes = torch.as_tensor(output["boxes"]).cpu().float().reshape(len(labels), 4)
    limits = torch.tensor(output_size * 2)
    boxes = (boxes * (limits / torch.tensor(input_size * 2))).clamp(torch.zeros(4), limits)
    indices = ((scores >= threshold) & (boxes[:, 2:] > boxes[:, :2]).all(1)).nonzero()[:, 0]
    # If Grounding DINO detects one object as "red car" and "blue car", the mean score over the name must decide.
    indices = indices[nms(boxes[indices], output.get("name_scores", scores)[indices], _DUPLICATE_IOU)]
    return Detections(boxes[indices], labels[indices], scores[indices])
