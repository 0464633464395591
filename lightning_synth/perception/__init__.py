"""Detectors, segmenters and captioners: a callable protocol for each, and the built-in implementations."""

from lightning_synth.perception.captioners import (
    DEFAULT_CAPTIONER,
    Captioner,
    ChatEndpoint,
    download_captioner,
    load_captioner,
)
from lightning_synth.perception.detectors import (
    DEFAULT_DETECTOR,
    Detections,
    Detector,
    detect_objects,
    download_detector,
    load_detector,
)
from lightning_synth.perception.inference import ImageLike, get_image_size, to_pil
from lightning_synth.perception.segmenters import (
    DEFAULT_SEGMENTER,
    Segmenter,
    download_segmenter,
    load_segmenter,
    segment_image,
    segment_images,
)

__all__ = [
    "DEFAULT_CAPTIONER",
    "DEFAULT_DETECTOR",
    "DEFAULT_SEGMENTER",
    "Captioner",
    "ChatEndpoint",
    "Detections",
    "Detector",
    "ImageLike",
    "Segmenter",
    "detect_objects",
    "download_captioner",
    "download_detector",
    "download_segmenter",
    "get_image_size",
    "load_captioner",
    "load_detector",
    "load_segmenter",
    "segment_image",
    "segment_images",
    "to_pil",
]
