"""Segmenters, which predict a mask for each box: Segment Anything, through transformers or its original package."""

__lazy_modules__ = ["lightning_synth.perception.transformers_patches"]

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import batched, chain
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning_utilities import apply_to_collection
from PIL import Image
from torch import Tensor

from lightning_synth.data.images import Size
from lightning_synth.errors import ModelError
from lightning_synth.generation import Loader, MicroBatcher, device_work
from lightning_synth.generation.device_lock import to_device
from lightning_synth.perception.checkpoints import (
    Checkpoint,
    TransformersModel,
    is_checkpoint,
    require_optional_package,
)
from lightning_synth.perception.inference import (
    HalfPrecision,
    ImageLike,
    get_image_size,
    preprocess_images,
    takes_tensors,
    to_pil,
)
from lightning_synth.perception.transformers_patches import patch_sam

DEFAULT_SEGMENTER = "facebook/sam-vit-base"

# With `Tensor` as the return type, `--help` would list every subclass of `Tensor` as a segmenter.
Segmenter = Callable[[Image.Image, Tensor], Any]
"""Maps `(image, boxes)`, with at least one XYXY box, to a boolean tensor or array of (boxes, height, width)."""

_IMAGES_PER_BATCH = 8  # The masks of images with many boxes need much memory.
_BOXES_PER_BATCH = 16
_BYTES_PER_PIXEL = 700
_VARIANTS_BY_WIDTH = {768: "vit_b", 1024: "vit_l", 1280: "vit_h"}


def fill_boxes(image: ImageLike, boxes: Tensor) -> Tensor:
    """Return a rectangular mask for each box, including the pixels that it covers partially."""
    (width, height), (left, top, right, bottom) = get_image_size(image), boxes.T[..., None, None]
    rows, columns = torch.arange(height)[:, None], torch.arange(width)
    return ((rows + 1 > top) & (rows < bottom)) & ((columns + 1 > left) & (columns < right))


def load_segmenter(segmenter: str | Segmenter | Path | None, loader: Loader) -> Segmenter:
    """Load a Hub id, a directory or an original `.pth` file. Return a callable unchanged, and `fill_boxes` for None.

    Raises:
        ModelError: If the model cannot be loaded.
    """
    if segmenter is None:
        return fill_boxes
    if callable(segmenter):
        return segmenter
    return (OriginalSam if is_checkpoint(segmenter) else Sam)(str(segmenter), loader)


def download_segmenter(segmenter: str | Segmenter | Path | None, loader: Loader) -> None:
    """Download the files that `load_segmenter` needs, without building the model."""
    if isinstance(segmenter, str | Path) and not is_checkpoint(segmenter):
        Sam.download(str(segmenter), loader)


def segment_image(segmenter: Segmenter, image: ImageLike, boxes: Tensor) -> Tensor:
    """Return boolean masks of (boxes, height, width) on the host, for zero or more XYXY `boxes` in pixels.

    A user-defined callable receives a PIL image. If it runs out of memory, it is called again with fewer boxes.

    Raises:
        ModelError: If `segmenter` returns masks of another shape.
    """
    return next(segment_images(segmenter, [image], [boxes]))


def segment_images(segmenter: Segmenter, images: Sequence[ImageLike], boxes: Sequence[Tensor]) -> Iterator[Tensor]:
    """Yield the result of `segment_image` for each image and its boxes. SAM encodes the images in batches."""
    pairs = list(zip(images, boxes, strict=True))
    indices = [index for index, image_boxes in enumerate(boxes) if len(image_boxes) and segmenter is not fill_boxes]
    batches = batched((pairs[index] for index in indices), _IMAGES_PER_BATCH)
    masks = chain.from_iterable(_segment_batch(segmenter, *zip(*batch, strict=True)) for batch in batches)
    return (next(masks) if index in indices else fill_boxes(*pair) for index, pair in enumerate(pairs))


def _segment_batch(segmenter: Segmenter, images: Sequence[ImageLike], boxes: Sequence[Tensor]) -> list[Tensor]:
    with device_work():
        if isinstance(segmenter, Sam) and len(images) > 1:
            return segmenter.segment_batch(images, boxes)
        return [
            torch.cat(MicroBatcher(len(image_boxes)).map(partial(_call_segmenter, segmenter, image), image_boxes))
            for image, image_boxes in zip(images if takes_tensors(segmenter) else to_pil(images), boxes, strict=True)
        ]


def _call_segmenter(segmenter: Segmenter, image: Any, boxes: Tensor) -> Tensor:
    masks = torch.as_tensor(segmenter(image, boxes)).bool().cpu()
    expected_shape = (len(boxes), *get_image_size(image)[::-1])
    if masks.shape != expected_shape:
        raise ModelError(
            f"The segmenter returned masks of shape {tuple(masks.shape)}, expected {expected_shape}. Return one "
            "mask for each box, at the image's height and width."
        )
    return masks


class _SamInput(NamedTuple):
    """One preprocessed image and its box prompts."""

    pixels: Tensor
    boxes: Tensor
    """In the pixels of the resized image."""
    original_shape: tuple[int, int]
    resized_shape: list[int]


class Sam(TransformersModel):
    """SAM (Kirillov et al., 2023) or SAM 2 (Ravi et al., 2024), through transformers."""

    auto_class_names = ("AutoImageProcessor", "AutoModelForMaskGeneration")
    takes_tensors = True

    def __init__(self, name: str, loader: Loader) -> None:
        self.processor, self.model = self.load_components(name, loader)
        self.device, encoder = loader.device, self.model.vision_encoder
        self._image_batcher = MicroBatcher.for_pixels(self.device, _BYTES_PER_PIXEL)
        self._box_batcher = MicroBatcher(_BOXES_PER_BATCH)
        is_first_version = self.model.config.model_type == "sam"
        patch_sam(encoder, self.device)
        self.precision = HalfPrecision(encoder.layers if is_first_version else [encoder.backbone], loader)

    def __call__(self, image: ImageLike, boxes: Tensor) -> Tensor:
        return self.segment_batch([image], [boxes])[0]

    def segment_batch(self, images: Sequence[ImageLike], boxes: Sequence[Tensor]) -> list[Tensor]:
        """Return the masks of each image's boxes."""
        processed = preprocess_images(self.processor, images, self.device)
        inputs = list(map(_create_input, processed, map(get_image_size, images), boxes))
        area = inputs[0].pixels.shape[2:].numel()
        return list(chain.from_iterable(self._image_batcher.map(self._predict_masks, inputs, area)))

    def _predict_masks(self, inputs: Sequence[_SamInput]) -> list[Tensor]:
        def compute_masks() -> list[Tensor]:
            """The first tensor is NaN if the model overflowed."""
            logits = self._predict_logits(inputs)
            logits_by_image = logits.split([len(image.boxes) for image in inputs])
            return [logits.max(), *map(self._upscale_masks, logits_by_image, inputs)]

        return self.precision.run(compute_masks)[1:]

    def _predict_logits(self, inputs: Sequence[_SamInput]) -> Tensor:
        """Decode the boxes of all images together, because one image's few boxes would leave a GPU idle."""
        embeddings = self.model.get_image_embeddings(torch.cat([image.pixels for image in inputs]))
        boxes = to_device(torch.cat([image.boxes for image in inputs]), self.device)
        box_counts = torch.tensor([len(image.boxes) for image in inputs])
        image_indices = to_device(torch.repeat_interleave(box_counts), self.device)

        def decode_boxes(box_indices: range) -> Tensor:
            rows = slice(box_indices.start, box_indices.stop)
            selected = apply_to_collection(embeddings, Tensor, itemgetter(image_indices[rows]))
            output = self.model(image_embeddings=selected, input_boxes=boxes[rows, None], multimask_output=False)
            return output.pred_masks

        return torch.cat(self._box_batcher.map(decode_boxes, range(len(boxes))))

    def _upscale_masks(self, logits: Tensor, image: _SamInput) -> Tensor:
        # Each mask is passed as a separate image, so that only one at a time is upscaled in floats.
        masks = self.processor.post_process_masks(
            logits,
            original_sizes=[image.original_shape] * len(logits),
            reshaped_input_sizes=[image.resized_shape] * len(logits),
        )
        return torch.cat(masks)[:, 0]


def _create_input(processed: dict[str, Tensor], size: Size, boxes: Tensor) -> _SamInput:
    pixels = processed["pixel_values"]
    # The first version pads the resized image to a square, and the second stretches it.
    resized_shape = processed.get("reshaped_input_sizes", torch.tensor([pixels.shape[2:]]))[0]
    scaled_boxes = boxes.float().cpu() * (resized_shape.flip(0) / torch.tensor(size)).repeat(2)
    return _SamInput(pixels, scaled_boxes, size[::-1], resized_shape.tolist())


class OriginalSam:
    """SAM from an original checkpoint, through the segment-anything package."""

    def __init__(self, path: str, loader: Loader) -> None:
        checkpoint = Checkpoint(path, "Segment Anything")
        variant = checkpoint.detect_variant("image_encoder.patch_embed.proj.bias", _VARIANTS_BY_WIDTH)
        with require_optional_package("segment-anything", 'pip install ".[segment-anything]"'):
            from segment_anything import SamPredictor, sam_model_registry

        self.predictor = SamPredictor(loader.register_model(checkpoint.load(sam_model_registry[variant])))
        self.precision = HalfPrecision(self.predictor.model.image_encoder.blocks, loader)
        self._box_batcher = MicroBatcher(_BOXES_PER_BATCH)

    def __call__(self, image: Image.Image, boxes: Tensor) -> Tensor:
        return self.precision.run(partial(self._predict_masks, image, boxes))[1]

    def _predict_masks(self, image: Image.Image, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """Return a scalar that is NaN if the model overflowed, and the masks."""
        predictor = self.predictor
        predictor.set_image(np.array(image.convert("RGB")))
        prompts = predictor.transform.apply_boxes_torch(boxes, image.size[::-1]).to(predictor.device)
        masks = self._box_batcher.map(
            lambda batch: predictor.predict_torch(None, None, batch, multimask_output=False)[0], prompts
        )
        return predictor.features.max(), torch.cat(masks)[:, 0]
