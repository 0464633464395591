"""Detectors with a fixed list of classes: published ones of transformers, and `DetectionTask` checkpoints."""

from collections.abc import Mapping, Sequence
from operator import attrgetter

import torch

from lightning_synth.data.images import Size
from lightning_synth.errors import ModelError
from lightning_synth.generation import Loader
from lightning_synth.perception.checkpoints import TransformersModel, read_weights_only
from lightning_synth.perception.inference import (
    BatchedDetector,
    Batcher,
    HalfPrecision,
    ImageLike,
    TensorDict,
    postprocess_detections,
    to_pixels,
)
from lightning_synth.perception.trainable import build_detector, raise_detection_limits, read_pretrained
from lightning_synth.text import normalize_class_name


class ClosedSetDetector(BatchedDetector, TransformersModel):
    """A detector of transformers, such as DETR. A class that is not among its labels is never detected."""

    auto_class_names = ("AutoImageProcessor", "AutoModelForObjectDetection")

    def __init__(self, name: str, loader: Loader) -> None:
        self.processor, self.model = self.load_components(name, loader)
        children = self.model.base_model.named_children()
        self.precision = HalfPrecision([module for role, module in children if role in ("backbone", "encoder")], loader)
        query_count = max(getattr(self.model.config, key, 1) for key in ("num_queries", "two_stage_num_proposals"))
        self.batcher = Batcher(self.processor, loader.device, query_count)

    def __call__(self, images: Sequence[ImageLike], class_names: list[str]) -> list[TensorDict]:
        results = self.batcher.map(self._detect_batch, images)
        return [_remap_labels(detections, self.model.config.id2label, class_names) for detections in results]

    def _detect_batch(self, inputs: TensorDict, sizes: list[Size]) -> list[TensorDict]:
        logits, boxes = self.precision.run(lambda: attrgetter("logits", "pred_boxes")(self.model(**inputs)))
        return postprocess_detections(self.processor, logits, boxes, sizes)


class TrainedDetector:
    """A `DetectionTask` checkpoint, for classes that no general-purpose model detects.

    Its classes are matched to the requested ones by name, so their order may differ.
    """

    takes_tensors = True

    def __init__(self, path: str, loader: Loader, class_prompts: Mapping[str, str]) -> None:
        checkpoint, self.device = read_weights_only(path), loader.device
        try:
            settings, names = checkpoint["hyper_parameters"], checkpoint["class_names"]
            if not names or not any(key.startswith("detector.") for key in checkpoint["state_dict"]):
                raise KeyError("class_names")
            pretrained, options = read_pretrained(checkpoint), settings["model_options"] or {}
            with torch.random.fork_rng(devices=[]):
                model, _ = build_detector(settings["model"], settings["num_classes"], pretrained, options, False)
            weights = {name.removeprefix("detector."): weight for name, weight in checkpoint["state_dict"].items()}
            model.load_state_dict(weights)
            raise_detection_limits(model, checkpoint.get("max_object_count", 0), options)
        except (KeyError, TypeError, IndexError, RuntimeError) as error:
            raise ModelError(
                f"{path} is not the checkpoint of a DetectionTask that was trained on a SyntheticCocoDataModule. "
                "Wrap any other model in a callable `detector`."
            ) from error
        self.model = loader.register_model(model).eval()
        self.names = {label: class_prompts.get(name, name) for label, name in enumerate(names, 1)}

    def __call__(self, images: Sequence[ImageLike], class_names: list[str]) -> list[TensorDict]:
        # One at a time: padding to a batch's largest image would change the detections.
        results = (self.model([to_pixels(image, self.device) / 255])[0] for image in images)
        return [_remap_labels(detections, self.names, class_names) for detections in results]


def _remap_labels(detections: TensorDict, model_names: Mapping[int, str], class_names: Sequence[str]) -> TensorDict:
    """Replace the model's labels with indices into `class_names`, and drop the detections of other classes."""
    index_by_name = {normalize_class_name(name).lower(): index for index, name in enumerate(class_names)}
    index_by_label = {
        label: index_by_name.get(normalize_class_name(name).lower(), -1) for label, name in model_names.items()
    }
    labels = torch.tensor([index_by_label.get(label, -1) for label in detections["labels"].tolist()], dtype=torch.long)
    return {key: values.cpu()[labels >= 0] for key, values in {**detections, "labels": labels}.items()}
