"""Vision-language models that answer a question about each image of a batch."""

__lazy_modules__ = ["requests", "requests.adapters"]

import base64
import io
import os
import re
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import requests
import torch
from PIL import Image
from requests.adapters import HTTPAdapter, Retry

from lightning_synth.errors import ModelError, require
from lightning_synth.generation import Loader
from lightning_synth.perception.checkpoints import TransformersModel

Captioner = Callable[[list[Image.Image], str], Sequence[str]]
"""Maps `(images, question)` to one answer per image."""

DEFAULT_CAPTIONER = "Qwen/Qwen3-VL-4B-Instruct"
"""It is licensed under Apache 2.0, and its 8.9 GB of weights fit on a 16 GB GPU."""

_MAX_ANSWER_TOKENS = 24
_TRANSIENT_STATUS_CODES = (429, 500, 502, 503, 504)
_CONNECTION_RETRIES = 2  # A wrong `url` should fail within seconds.
_MAX_CAUSE_LENGTH = 300


class VisionLanguageModel(TransformersModel):
    """Qwen3-VL, Qwen2.5-VL, SmolVLM, or any other image-text-to-text model of transformers."""

    auto_class_names = ("AutoProcessor", "AutoModelForImageTextToText")

    def __init__(self, name: str, loader: Loader) -> None:
        processor_class, model_class = self.get_auto_classes()
        self.processor = loader.load(processor_class, name)
        self._template_options: dict[str, bool] = {"add_generation_prompt": True}
        if "enable_thinking" in str(self.processor.chat_template):
            self._template_options["enable_thinking"] = False
        prompt = self.processor.apply_chat_template(_create_messages({"type": "image"}, ""), **self._template_options)
        require(
            not prompt.rstrip().endswith("<think>"),
            f"captioner={name!r} is a reasoning model. Use its Instruct version, or a `ChatEndpoint`.",
        )
        self.model = loader.load_transformers_model(model_class, name, loader.language_model_dtype)
        if hasattr(self.processor.image_processor, "do_image_splitting"):
            self.processor.image_processor.do_image_splitting = False  # It would encode 17 tiles per image.

    def __call__(self, images: list[Image.Image], question: str) -> list[str]:
        inputs = self.processor.apply_chat_template(
            [_create_messages({"type": "image", "image": image}, question) for image in images],
            **self._template_options,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            processor_kwargs={"padding": True, "padding_side": "left"},  # Right padding changes the answers.
        ).to(self.model.device, self.model.dtype)
        output = self.model.generate(
            **inputs,
            max_new_tokens=_MAX_ANSWER_TOKENS,
            do_sample=False,
            return_dict_in_generate=True,
            output_logits=True,
        )
        if self.model.dtype == torch.float16 and torch.stack([step.max() for step in output.logits]).isnan().any():
            # float16 overflowed. On a GPU such as the T4, bfloat16 is slow, but float32 would not fit in memory.
            for weight in self.model.parameters():
                weight.data = weight.data.bfloat16()
            return self(images, question)
        tokens = output.sequences[:, inputs["input_ids"].shape[1] :]
        return [_strip_reasoning(answer) for answer in self.processor.batch_decode(tokens, skip_special_tokens=True)]


class ChatEndpoint:
    """A captioner behind an OpenAI-compatible API. Your training images are sent to it.

    Args:
        url: The base URL of the API, such as `http://localhost:8000/v1`.
        model: The name of the model on that server.
        api_key_variable: The environment variable that contains the API key. The key is stored in no config or pool.
        timeout: The timeout of each request, in seconds.
        retries: The maximum number of retries after a timeout, a rate limit or a server error. The delay doubles each
            time, for a total of four minutes by default, unless the server sends a `Retry-After` header.
        options: Additional fields of each request, such as `{"temperature": 0}`. None are sent by default, because
            models differ in which fields they accept.

    Example:
        ```python
        captioner = ChatEndpoint("http://localhost:8000/v1", "Qwen/Qwen3-VL-8B-Instruct")
        data = BOBFewShotDataModule("aircraft", BOB(captioner=captioner), shots=5)
        ```
    """

    _recipe_name = "ChatEndpoint"

    def __init__(
        self,
        url: str,
        model: str,
        api_key_variable: str = "OPENAI_API_KEY",
        timeout: float = 60,
        retries: int = 8,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        self.url, self.model, self.api_key_variable = url.rstrip("/"), model, api_key_variable
        self.timeout, self.retries, self.options = timeout, retries, dict(options or {})

    def recipe(self) -> dict[str, Any]:
        return {"model": self.model, **({"options": self.options} if self.options else {})}

    def __call__(self, images: list[Image.Image], question: str) -> list[str]:
        with ThreadPoolExecutor(len(images)) as executor:
            return list(executor.map(lambda image: self._request_answer(image, question), images))

    def _request_answer(self, image: Image.Image, question: str) -> str:
        image.save(jpeg := io.BytesIO(), "JPEG", quality=90)
        image_url = {"url": f"data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}"}
        messages = _create_messages({"type": "image_url", "image_url": image_url}, question)
        key = os.environ.get(self.api_key_variable, "").strip()
        require(
            key.isascii() and key.isprintable(),
            f"${self.api_key_variable} contains control or non-ASCII characters. Set it to the API key alone.",
        )
        retry = Retry(
            self.retries,
            connect=_CONNECTION_RETRIES,
            allowed_methods=None,
            status_forcelist=_TRANSIENT_STATUS_CODES,
            backoff_factor=1,
            raise_on_status=False,  # The last response contains the cause.
        )
        try:
            with requests.Session() as session:
                session.mount(self.url, HTTPAdapter(max_retries=retry))
                response = session.post(
                    f"{self.url}/chat/completions",
                    json={**self.options, "model": self.model, "messages": messages},
                    headers={"Authorization": f"Bearer {key}"} if key else {},
                    timeout=self.timeout,
                )
            return _parse_answer(response)
        except (requests.RequestException, ValueError) as error:
            cause = " ".join((str(error).replace(key, "***") if key else str(error)).split())  # Servers may echo keys.
            raise ModelError(
                f"The captioning endpoint {self.url} returned no usable answer ({cause[:_MAX_CAUSE_LENGTH]}). Check "
                f"`url`, `model`, `options` and ${self.api_key_variable}, and run again. Completed captions are saved."
            ) from None


def load_captioner(captioner: str | Captioner | Path, loader: Loader) -> Captioner:
    """Load a Hub id or a directory, or raise a `ModelError`. Return a callable unchanged."""
    return captioner if callable(captioner) else VisionLanguageModel(str(captioner), loader)


def download_captioner(captioner: str | Captioner | Path, loader: Loader) -> None:
    """Download the files that `load_captioner` needs, without building the model."""
    if not callable(captioner):
        VisionLanguageModel.download(str(captioner), loader)


def _parse_answer(response: Any) -> str:
    """Return the text of a chat completion, or raise a `ValueError` that contains the response body."""
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        message = response.json()["choices"][0]["message"]
        if message.get("refusal"):
            return ""  # Only this image is affected. The caption bank lists it for manual captioning.
        content = message["content"]
        text = content if isinstance(content, str) else " ".join(part.get("text", "") for part in content)
        if response.ok and (answer := _strip_reasoning(text)):
            return answer
    raise ValueError(f"HTTP {response.status_code}: {response.text}")


def _strip_reasoning(answer: str) -> str:
    """Remove a `<think>` block. The chat template may contain its start tag, and truncation may remove its end tag."""
    return re.sub(r"^.*</think>|<think>.*", "", answer, flags=re.DOTALL).strip()


def _create_messages(image: dict[str, Any], question: str) -> list[dict[str, Any]]:
    return [{"role": "user", "content": [image, {"type": "text", "text": question}]}]
