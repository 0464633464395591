import json
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import pytest
from PIL import Image
from support import read_directory

from lightning_synth import BOBFewShotDataModule, ChatEndpoint, LoRA, SynthError, miniature

IMAGE = Image.new("RGB", (8, 8))


class ChatHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.path, self.headers["Authorization"], body))
        action = self.server.responses.pop(0) if self.server.responses else 200
        if action == "hang":
            time.sleep(0.5)
            return
        if isinstance(action, dict):
            action, payload = 200, {"choices": [{"message": action}]}
        elif unsupported := body.keys() & self.server.unsupported:
            action, payload = 400, {"error": {"message": f"Unsupported\nparameter: {min(unsupported)}"}}
        elif action == 401:
            payload = {"error": {"message": f"Incorrect key: {self.headers['Authorization']}"}}
        else:
            payload = {"choices": [{"message": {"content": "The background is wet sand."}}]}
        self.send_response(200 if action == "html" else action)
        self.end_headers()
        self.wfile.write(b"<html>" if action == "html" else json.dumps(payload).encode())

    def log_message(self, *args):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), ChatHandler) as server:
        server.requests, server.responses, server.url = [], [], f"http://127.0.0.1:{server.server_port}/v1"
        server.unsupported = {"temperature", "max_tokens"}  # Current OpenAI models reject these.
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_endpoint_captions_images_without_storing_api_key(server, boots):
    bob = miniature.bob(captioner=ChatEndpoint(server.url, "vlm"), lora=LoRA(max_steps=1), num_inference_steps=1)
    BOBFewShotDataModule(boots, bob, shots=1, descriptor="shoe", images_per_class=1).generate()

    path, authorization, body = server.requests[0]
    image, question = body["messages"][0]["content"]
    assert (path, authorization, body["model"]) == ("/v1/chat/completions", "Bearer sk-secret", "vlm")
    assert image["image_url"]["url"].startswith("data:image/jpeg;base64,")
    assert "shoe" in question["text"]
    stored = b"".join(read_directory("synth_pool").values())
    assert b'"wet sand"' in stored
    assert b"sk-secret" not in stored


@pytest.mark.parametrize("failure", [429, 503, "hang"])
def test_transient_failure_is_retried(server, failure):
    server.responses = [failure]
    assert ChatEndpoint(server.url, "vlm", timeout=0.3)([IMAGE], "?") == ["The background is wet sand."]
    assert len(server.requests) >= 2


@pytest.mark.parametrize(("responses", "request_count"), [([401], 1), (["html"], 1), ([500] * 9, 2), (["hang"] * 9, 2)])
def test_persistent_failure_raises_without_api_key(server, responses, request_count):
    server.responses = responses
    with pytest.raises(SynthError, match="endpoint") as error:
        ChatEndpoint(server.url, "vlm", timeout=0.3, retries=1)([IMAGE], "?")
    assert len(server.requests) == request_count
    assert "sk-secret" not in str(error.value)


def test_rejected_option_raises_with_server_message(server):
    with pytest.raises(SynthError, match=r"HTTP 400.*parameter: temperature") as error:
        ChatEndpoint(server.url, "vlm", options={"temperature": 0})([IMAGE], "?")
    assert "\n" not in str(error.value)
    assert ChatEndpoint(server.url, "vlm").recipe() == {"model": "vlm"}
    assert ChatEndpoint(server.url, "vlm", options={"seed": 1}).recipe() != {"model": "vlm"}


@pytest.mark.parametrize(
    ("message", "answer"),
    [
        ({"content": "<think>It is dry.\nNo, wet.</think>\nWet sand."}, "Wet sand."),
        ({"content": "It is dry.</think>Wet sand."}, "Wet sand."),
        ({"content": [{"type": "text", "text": "Wet sand."}]}, "Wet sand."),
        ({"content": None, "refusal": "I cannot help with that."}, ""),
    ],
)
def test_answer_is_extracted_from_message(server, message, answer):
    server.responses = [message]
    assert ChatEndpoint(server.url, "vlm")([IMAGE], "?") == [answer]


@pytest.mark.parametrize("content", [None, " ", "<think>The user wants"])
def test_empty_answer_raises_and_is_not_stored(server, boots, content):
    server.responses = [{"content": content}]
    data = BOBFewShotDataModule(boots, miniature.bob(captioner=ChatEndpoint(server.url, "vlm")), shots=1)
    with pytest.raises(SynthError, match="no usable answer"):
        data.generate()
    assert not list(Path("synth_pool").rglob("captions.json"))


def test_default_retries_span_minutes(server, monkeypatch):
    server.responses, delays = [429] * 8, []
    monkeypatch.setattr(time, "sleep", delays.append)
    assert ChatEndpoint(server.url, "vlm")([IMAGE], "?") == ["The background is wet sand."]
    assert sum(delays) > 120


def test_invalid_api_key_is_not_in_error_message(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret\nline")
    with pytest.raises(SynthError) as error:
        ChatEndpoint(server.url, "vlm")([IMAGE], "?")
    assert "sk-secret" not in str(error.value)
