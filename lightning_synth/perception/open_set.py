"""Detectors that accept any class names: Grounding DINO, through transformers or its original package, and OWL."""

__lazy_modules__ = ["transformers", "transformers.modeling_outputs", "lightning_synth.perception.transformers_patches"]

import re
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.functional import normalize
from torchvision.ops import box_convert
from transformers.modeling_outputs import BaseModelOutput

from lightning_synth.data.images import Size
from lightning_synth.errors import require
from lightning_synth.generation import Loader
from lightning_synth.generation.device_lock import to_device
from lightning_synth.perception.checkpoints import Checkpoint, TransformersModel, require_optional_package
from lightning_synth.perception.inference import (
    BatchedDetector,
    Batcher,
    HalfPrecision,
    ImageLike,
    TensorDict,
    postprocess_detections,
)
from lightning_synth.perception.transformers_patches import patch_grounding_dino
from lightning_synth.text import normalize_class_name

BERT_TOKENIZER = "google-bert/bert-base-uncased"

_TEXT_CACHE_SIZE = 8  # In lists of class names.
_BACKBONES_BY_WIDTH = {96: "swin_T_224_1k", 128: "swin_B_384_22k"}
# The published checkpoints contain an embedding that only training reads, and a buffer that BERT no longer saves.
_UNUSED_KEYS = ("label_enc.weight", "bert.embeddings.position_ids")
# The package's requirements would replace the headless build of OpenCV with the GUI build.
_INSTALL_COMMAND = 'pip install ".[groundingdino]" && pip install --no-deps groundingdino-py==0.4.0'


@dataclass
class Prompt:
    """A Grounding DINO prompt, with as many class names as fit the model's maximum text length."""

    token_ids: Tensor  # (tokens,)
    class_mask: Tensor  # (tokens, classes): whether the token belongs to the name of the class.
    first_label: int
    features: Tensor | None = None  # The cached output of the text encoder.

    def classify_queries(self, token_scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return each query's label, score and mean score over its class name, from (..., tokens) scores.

        The score is the best token's, as in the original implementation. That token may be "car" in "red car" for a
        blue car, so the label is the class with the highest mean among those whose names contain that token.
        """
        device = token_scores.device
        mask, token_ids = to_device(self.class_mask.float(), device), to_device(self.token_ids, device)
        scores, best_tokens = token_scores.masked_fill(mask.sum(1) == 0, 0).max(-1)
        has_token = (token_ids[:, None] == token_ids).float() @ mask > 0
        means, labels = (token_scores @ (mask / mask.sum(0))).masked_fill(~has_token[best_tokens], -1).max(-1)
        return labels + self.first_label, scores, means


def create_prompts(tokenizer: Any, max_tokens: int, class_names: Sequence[str]) -> list[Prompt]:
    """Split `class_names` into prompts of the form `[CLS] name . name . [SEP]`, of at most `max_tokens` each."""
    capacity = max_tokens - 2
    groups: list[list[list[int]]] = [[]]
    for name in class_names:
        phrase = tokenizer(_normalize_class_name(name), add_special_tokens=False).input_ids[: capacity - 1]
        phrase = phrase or [tokenizer.unk_token_id]  # BERT's tokenizer drops control characters.
        if sum(len(other) + 1 for other in [*groups[-1], phrase]) > capacity:
            groups.append([])
        groups[-1].append(phrase)
    return [_join_phrases(phrases, sum(map(len, groups[:index])), tokenizer) for index, phrases in enumerate(groups)]


def _join_phrases(phrases: Sequence[list[int]], first_label: int, tokenizer: Any) -> Prompt:
    token_ids = [tokenizer.cls_token_id]
    class_mask = torch.zeros(sum(len(phrase) + 1 for phrase in phrases) + 2, len(phrases), dtype=torch.bool)
    for column, phrase in enumerate(phrases):
        class_mask[len(token_ids) : len(token_ids) + len(phrase), column] = True
        token_ids += [*phrase, tokenizer.convert_tokens_to_ids(".")]
    return Prompt(torch.tensor([*token_ids, tokenizer.sep_token_id]), class_mask, first_label)


def _normalize_class_name(class_name: str) -> str:
    """Return lowercase words without dots and question marks, which Grounding DINO treats as separators."""
    phrase = re.sub(r"[.?]", " ", normalize_class_name(class_name)).lower().strip()
    require(phrase, f"The class name {class_name!r} has no words to detect. Describe the class in `class_prompts`.")
    return phrase


class TextEncoder(nn.Module):
    """Wraps Grounding DINO's BERT and caches its output. It runs once per prompt, so it stays on the host."""

    def __init__(self, bert: nn.Module) -> None:
        super().__init__()
        self._run_bert = bert.eval().__call__  # It is not a submodule, so `to(device)` does not move it.
        self._prompt: Prompt | None = None

    @contextmanager
    def use_prompt(self, prompt: Prompt) -> Iterator[None]:
        """Cache the features in `prompt`. Looking them up by `input_ids` would synchronize the device."""
        self._prompt = prompt
        try:
            yield
        finally:
            self._prompt = None

    def forward(self, input_ids: Tensor, *args: Tensor, **kwargs: Any) -> Any:
        prompt = self._prompt
        if prompt is None:
            return BaseModelOutput(self._encode_rows(slice(None), input_ids, *args, **kwargs))
        if prompt.features is None:
            prompt.features = self._encode_rows(slice(1), input_ids, *args, **kwargs)  # All rows have the same text.
        return BaseModelOutput(prompt.features.expand(len(input_ids), -1, -1))

    def _encode_rows(self, rows: slice, input_ids: Tensor, *args: Tensor, **kwargs: Any) -> Tensor:
        host_kwargs = {name: value[rows].cpu() for name, value in kwargs.items() if isinstance(value, Tensor)}
        output = self._run_bert(*(value[rows].cpu() for value in (input_ids, *args)), **host_kwargs)
        return to_device(output.last_hidden_state, input_ids.device)


class GroundingDino(BatchedDetector, ABC):
    """Grounding DINO (Liu et al., 2023). It labels boxes itself, because upstream merges and splits class names."""

    text_encoder: TextEncoder
    precision: HalfPrecision

    def __init__(self, tokenizer: Any, max_tokens: int, batcher: Batcher) -> None:
        self.tokenizer, self.batcher = tokenizer, batcher
        self._get_prompts = lru_cache(_TEXT_CACHE_SIZE)(partial(create_prompts, tokenizer, max_tokens))

    def __call__(self, images: Sequence[ImageLike], class_names: list[str]) -> list[TensorDict]:
        return self.batcher.map(partial(self._detect_batch, self._get_prompts(tuple(class_names))), images)

    @abstractmethod
    def _run_model(self, pixels: Tensor, token_ids: Tensor) -> tuple[Tensor, Tensor]:
        """Return (images, queries, tokens) logits, and CXCYWH boxes in fractions of the image size."""

    def _detect_batch(self, prompts: Sequence[Prompt], inputs: TensorDict, sizes: list[Size]) -> list[TensorDict]:
        outputs = [self.precision.run(partial(self._run_prompt, prompt, inputs["pixel_values"])) for prompt in prompts]
        boxes, labels, scores, name_scores = (torch.cat(tensors, 1) for tensors in zip(*outputs, strict=True))
        boxes = box_convert(boxes, "cxcywh", "xyxy") * torch.tensor(sizes).repeat(1, 2)[:, None]
        columns = {"boxes": boxes, "labels": labels, "scores": scores, "name_scores": name_scores}
        return [{name: values[row] for name, values in columns.items()} for row in range(len(sizes))]

    def _run_prompt(self, prompt: Prompt, pixels: Tensor) -> tuple[Tensor, ...]:
        with self.text_encoder.use_prompt(prompt):
            logits, boxes = self._run_model(pixels, to_device(prompt.token_ids, pixels.device).repeat(len(pixels), 1))
        return boxes, *prompt.classify_queries(logits[..., : len(prompt.token_ids)].sigmoid())


class TransformersDino(GroundingDino, TransformersModel):
    """Grounding DINO or MM-Grounding-DINO, through transformers."""

    auto_class_names = ("AutoProcessor", "AutoModelForZeroShotObjectDetection")

    def __init__(self, name: str, loader: Loader) -> None:
        processor_class, model_class = self.get_auto_classes()
        self.processor = loader.load(processor_class, name)
        model = loader.load(model_class, name, dtype=torch.float32, use_kernels=False)
        self.text_encoder = model.model.text_backbone = TextEncoder(model.model.text_backbone)
        patch_grounding_dino(model, loader.device)
        self.model = loader.register_model(model).eval()
        self.precision = HalfPrecision([model.model.backbone.conv_encoder, model.model.encoder], loader)
        batcher = Batcher(self.processor.image_processor, loader.device, model.config.num_queries)
        super().__init__(self.processor.tokenizer, model.config.max_text_len, batcher)

    def _run_model(self, pixels: Tensor, token_ids: Tensor) -> tuple[Tensor, Tensor]:
        output = self.model(pixels, token_ids)
        return output.logits, output.pred_boxes


class OriginalDino(GroundingDino):
    """Grounding DINO from an original checkpoint, through groundingdino-py, whose deprecation warnings it hides."""

    def __init__(self, path: str, loader: Loader) -> None:
        checkpoint = Checkpoint(path, "Grounding DINO", _UNUSED_KEYS)
        backbone = checkpoint.detect_variant("backbone.0.patch_embed.proj.bias", _BACKBONES_BY_WIDTH)
        with warnings.catch_warnings(action="ignore"):
            model = checkpoint.load(partial(build_original_dino, backbone))
        self.text_encoder = model.bert = TextEncoder(model.bert)
        self.model = loader.register_model(model)
        self.precision = HalfPrecision([*model.backbone[0].layers, model.transformer.encoder], loader)
        batcher = Batcher(transformers.GroundingDinoImageProcessor(), loader.device, model.num_queries)
        super().__init__(self.download(path, loader), model.max_text_len, batcher)

    @staticmethod
    def download(path: str, loader: Loader) -> Any:
        """Return the tokenizer, which is the only component that the checkpoint does not contain."""
        return loader.load(transformers.AutoTokenizer, BERT_TOKENIZER)

    def _run_model(self, pixels: Tensor, token_ids: Tensor) -> tuple[Tensor, Tensor]:
        with warnings.catch_warnings(action="ignore"):
            output = self.model(pixels, captions=token_ids)
        return output["pred_logits"], output["pred_boxes"]


def build_original_dino(backbone: str) -> nn.Module:
    """Build groundingdino-py's model with random weights. Its `captions` argument takes token ids.

    The package requires transformers 4, and its constructor downloads a BERT that the checkpoint then overwrites.
    Both problems are patched in copies of its functions, so other users of the package are not affected.
    """
    with require_optional_package("groundingdino-py", _INSTALL_COMMAND):
        from groundingdino.config import GroundingDINO_SwinT_OGC as published_config
        from groundingdino.models.GroundingDINO import groundingdino as package

    text_factories = SimpleNamespace(
        get_tokenlizer=lambda name: _IdentityTokenizer(), get_pretrained_language_model=lambda name: _build_bert()
    )
    constructor = _override_globals(
        package.GroundingDINO.__init__, get_tokenlizer=text_factories, BertModelWarper=lambda bert_model: bert_model
    )
    patched_class = type("GroundingDINO", (package.GroundingDINO,), {"__init__": constructor})
    # The two published configurations differ only in `backbone`. Gradient checkpointing is only for training.
    config = vars(published_config) | {"backbone": backbone, "use_checkpoint": False, "use_transformer_ckpt": False}
    return _override_globals(package.build_groundingdino, GroundingDINO=patched_class)(SimpleNamespace(**config))


def _override_globals(function: Any, **overrides: Any) -> FunctionType:
    """Return a copy of `function` in which `overrides` replace the global variables of the same names."""
    scope = function.__globals__ | overrides
    return FunctionType(function.__code__, scope, argdefs=function.__defaults__, closure=function.__closure__)


def _build_bert() -> nn.Module:
    """Build BERT base with the keys of the package's wrapper, which calls methods that transformers has removed."""

    def add_head_axis(bert: nn.Module, args: tuple, kwargs: TensorDict) -> tuple[tuple, TensorDict]:
        return args, kwargs | {"attention_mask": kwargs["attention_mask"][:, None]}

    # Eager attention would treat the boolean mask as an additive one.
    bert = transformers.BertModel(transformers.BertConfig(attn_implementation="sdpa"))
    bert.register_forward_pre_hook(add_head_axis, with_kwargs=True)
    return bert


class _IdentityTokenizer:
    """Replaces the original model's tokenizer, so that the model receives exactly the token ids of a `Prompt`."""

    def __call__(self, token_ids: Tensor, **options: Any) -> Any:
        return transformers.BatchEncoding({"input_ids": token_ids, "attention_mask": torch.ones_like(token_ids)})

    def convert_tokens_to_ids(self, tokens: list[str]) -> list[int]:
        return [{"[CLS]": 101, "[SEP]": 102, ".": 1012, "?": 1029}[token] for token in tokens]


class Owl(BatchedDetector, TransformersModel):
    """OWLv2 (Minderer et al., 2023) or OWL-ViT. Each image patch predicts a box, and a score for each class name."""

    auto_class_names = ("AutoProcessor", "AutoModelForZeroShotObjectDetection")

    def __init__(self, name: str, loader: Loader) -> None:
        self.processor, self.model = self.load_components(name, loader)
        encoders = getattr(self.model, self.model.config.model_type)
        self.precision = HalfPrecision([encoders.vision_model.encoder], loader)
        self.batcher = Batcher(self.processor.image_processor, loader.device)
        self._get_queries = lru_cache(_TEXT_CACHE_SIZE)(partial(_encode_queries, self.processor.tokenizer, encoders))

    def __call__(self, images: Sequence[ImageLike], class_names: list[str]) -> list[TensorDict]:
        return self.batcher.map(partial(self._detect_batch, self._get_queries(tuple(class_names))), images)

    def _detect_batch(self, queries: Tensor, inputs: TensorDict, sizes: list[Size]) -> list[TensorDict]:
        logits, boxes = self.precision.run(partial(self._run_model, queries, inputs["pixel_values"]))
        return postprocess_detections(self.batcher.processor, logits, boxes, sizes)  # It undoes OWLv2's square padding.

    def _run_model(self, queries: Tensor, pixels: Tensor) -> tuple[Tensor, Tensor]:
        feature_map, _ = self.model.image_embedder(pixels)
        patches = feature_map.flatten(1, 2)
        logits, _ = self.model.class_predictor(patches, queries.expand(len(pixels), -1, -1))
        return logits, self.model.box_predictor(patches, feature_map)


@torch.no_grad()
def _encode_queries(tokenizer: Any, encoders: Any, class_names: Sequence[str]) -> Tensor:
    phrases, length = list(map(_normalize_class_name, class_names)), encoders.config.text_config.max_position_embeddings
    tokens = tokenizer(phrases, padding="max_length", truncation=True, max_length=length, return_tensors="pt")
    return normalize(encoders.get_text_features(**tokens.to(encoders.device)).pooler_output)
