"""Inference code that the built-in models share: image conversion, batching and mixed precision."""

import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from functools import partial
from itertools import chain
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
import torch
from lightning_utilities import apply_to_collection
from PIL import Image
from torch import Tensor, nn

from lightning_synth.data.images import Size, map_by_size
from lightning_synth.generation import Loader, MicroBatcher
from lightning_synth.generation.device_lock import to_device, to_host, to_uint8

ImageLike = Image.Image | Tensor
"""A PIL image, or a (3, height, width) tensor on any device, of `uint8` or of floats in [0, 1]."""
TensorDict = dict[str, Tensor]

_BYTES_PER_PIXEL = 750  # Grounding DINO needs 0.8 GB for an image at its default input size.
_LARGE_IMAGE_SIDE = 2048
_FINEST_STRIDE = 8
_PATCH_SIDE = 16  # A vision transformer needs at least one patch along each side.
_MIN_INPUT_SIDE = 128  # Two cells of the coarsest feature map, because one cell cannot be normalized.


def get_image_size(image: ImageLike) -> Size:
    """Return the width and height."""
    return (image.shape[2], image.shape[1]) if isinstance(image, Tensor) else image.size


def takes_tensors(model: object) -> bool:
    """Whether a detector or segmenter accepts tensors and resizes its inputs. User-defined callables do not."""
    return getattr(model, "takes_tensors", False)


def to_pil(images: Sequence[ImageLike], sizes: Sequence[Size] | None = None) -> list[Image.Image]:
    """Return PIL images, resized to `sizes` if it is set. All tensors share one device synchronization."""
    arrays = iter(to_host(*(to_uint8(image).permute(1, 2, 0) for image in images if isinstance(image, Tensor))))
    pil_images = [Image.fromarray(next(arrays).numpy()) if isinstance(image, Tensor) else image for image in images]
    pairs = zip(pil_images, sizes or map(get_image_size, images), strict=True)
    return [image if image.size == size else image.resize(size) for image, size in pairs]


def to_pixels(image: ImageLike, device: torch.device, downscale_factor: int = 1) -> Tensor:
    """Return a (3, height, width) `uint8` tensor on `device`. `downscale_factor` applies only to a PIL image."""
    if isinstance(image, Tensor):
        return to_uint8(image).to(device)
    if image.mode != "RGB":  # `convert` copies an RGB image too.
        image = image.convert("RGB")
    if downscale_factor > 1:
        image = image.reduce(downscale_factor)
    return to_device(torch.from_numpy(np.array(image)), device).permute(2, 0, 1)


def preprocess_images(
    processor: Any,
    images: Sequence[ImageLike],
    device: torch.device,
    get_options: Callable[[Size], dict[str, Any]] = lambda size: {},
) -> list[TensorDict]:
    """Run an image processor of transformers on `device`, and return a batch of size 1 for each image."""

    def preprocess_group(group: list[ImageLike], size: Size) -> list[TensorDict]:
        pixels = [to_pixels(image, device, _compute_downscale_factor(processor, size)) for image in group]
        inputs = processor(pixels, input_data_format="channels_first", return_tensors="pt", **get_options(size))
        return [{name: values[row : row + 1] for name, values in inputs.items()} for row in range(len(group))]

    return map_by_size(preprocess_group, images, list(map(get_image_size, images)))


def _compute_downscale_factor(processor: Any, size: Size) -> int:
    """Return the largest integer factor that leaves a large image no smaller than the model's input."""
    if max(size) < _LARGE_IMAGE_SIDE:
        return 1
    keeps_aspect_ratio = processor.size.get("longest_edge") or processor.do_pad
    return (max(size) if keeps_aspect_ratio else min(size)) // max(dict(processor.size).values())


def postprocess_detections(processor: Any, logits: Tensor, boxes: Tensor, sizes: Sequence[Size]) -> list[TensorDict]:
    """Convert a model's outputs to boxes in pixels. Pass host tensors, or each image would synchronize the device."""
    outputs, shapes = SimpleNamespace(logits=logits, pred_boxes=boxes), [size[::-1] for size in sizes]
    return processor.post_process_object_detection(outputs, threshold=0, target_sizes=shapes)


class Batcher:
    """Preprocesses images for a detector, and batches those of equal input size. Padding would change detections."""

    def __init__(self, processor: Any, device: torch.device, query_count: int = 1, upscale: bool = True) -> None:
        self.processor, self.device, self.query_count, self.upscale = processor, device, query_count, upscale
        self.micro_batcher = MicroBatcher.for_pixels(device, _BYTES_PER_PIXEL)

    def map(
        self, detect_batch: Callable[[TensorDict, list[Size]], list[TensorDict]], images: Sequence[ImageLike]
    ) -> list[TensorDict]:
        """Call `detect_batch(model_inputs, image_sizes)` on each batch, and return the results in image order."""
        image_inputs = preprocess_images(self.processor, images, self.device, self._get_resize_options)

        def detect_micro_batch(indices: list[int]) -> list[TensorDict]:
            inputs = {key: torch.cat([image_inputs[index][key] for index in indices]) for key in image_inputs[0]}
            return detect_batch(inputs, [get_image_size(images[index]) for index in indices])

        def detect_group(indices: list[int], input_size: Size) -> list[TensorDict]:
            return list(chain.from_iterable(self.micro_batcher.map(detect_micro_batch, indices, math.prod(input_size))))

        input_sizes = [get_image_size(inputs["pixel_values"][0]) for inputs in image_inputs]
        return map_by_size(detect_group, range(len(images)), input_sizes)

    def _get_resize_options(self, size: Size) -> dict[str, Any]:
        shortest, longest = self.processor.size.get("shortest_edge"), self.processor.size.get("longest_edge")
        if not (shortest and longest):  # The model has a fixed input size.
            return {}
        # Two-stage models select their queries from the feature cells, and fail if there are fewer cells than queries.
        min_area = self.query_count * _FINEST_STRIDE**2
        min_side = max(math.ceil(min_area / longest), _PATCH_SIDE)
        if longest * min(size) < min_side * max(size):
            width, height = (longest, min_side) if size[0] > size[1] else (min_side, longest)
            return {"size": {"height": height, "width": width}}
        if not self.upscale:
            shortest = min(shortest, max(min(size), math.ceil(math.sqrt(min_area)), _MIN_INPUT_SIDE))
        return {"size": {"shortest_edge": shortest, "longest_edge": longest}}


class BatchedDetector:
    """The base class of the detectors that use a `Batcher`."""

    takes_tensors = True
    batcher: Batcher

    def at_working_size(self) -> Self:
        """Return a detector that does not upscale images to the default input size, and shares this one's model.

        It is faster, and misses more small objects.
        """
        detector = copy(self)
        detector.batcher = copy(self.batcher)  # Both share the `micro_batcher`.
        detector.batcher.upscale = False
        return detector


class HalfPrecision:
    """Runs some modules of a float32 model under autocast, in the loader's dtype. Their outputs remain float32."""

    def __init__(self, modules: Iterable[nn.Module], loader: Loader) -> None:
        # Deformable attention needs autocast to upcast the inputs of `grid_sample`, as it does on these two devices.
        is_enabled = loader.dtype in (torch.float16, torch.bfloat16) and loader.device.type in ("cpu", "cuda")
        self._modules = list(modules) if is_enabled else []
        for module in self._modules:
            # A reference cycle would keep the weights on the GPU after `unload`.
            module.forward = partial(_run_with_autocast, weakref.ref(module), loader.device.type, loader.dtype)

    @torch.no_grad()
    def run(self, compute_outputs: Callable[[], Sequence[Tensor]]) -> list[Tensor]:
        """Return the outputs on the host. After an overflow, repeat the call and use float32 permanently.

        An overflow in any layer propagates to the outputs as NaN, so the check adds no device synchronization.
        """
        used_autocast = bool(self._modules)  # Another thread may switch to float32 while `to_host` waits.
        outputs = to_host(*compute_outputs())
        if used_autocast and any(output.is_floating_point() and output.isnan().any() for output in outputs):
            while self._modules:
                del self._modules.pop().forward
            outputs = to_host(*compute_outputs())
        return outputs


def _run_with_autocast(reference: weakref.ref, device: str, dtype: torch.dtype, /, *args: Any, **kwargs: Any) -> Any:
    module: Any = reference()
    with torch.autocast(device, dtype, cache_enabled=False):  # Each weight is used once per call.
        output = type(module).forward(module, *args, **kwargs)
    return apply_to_collection(output, Tensor, lambda tensor: tensor.float() if tensor.dtype == dtype else tensor)
