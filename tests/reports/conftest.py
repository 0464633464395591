import base64
import io
import json
import os
import shutil
import subprocess
from itertools import count
from pathlib import Path
from threading import Timer

import pytest
from PIL import Image

from lightning_synth.reports import write_report

CHROMIUM_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update "
    "--disable-sync --remote-debugging-pipe --window-size=1320,900"
)


class Browser:
    """One Chromium tab, driven through the DevTools protocol."""

    def __init__(self, process):
        self.process, self.ids, self.events, self.session = process, count(1), [], {}
        tab = self.call("Target.createTarget", url="about:blank")
        self.session = self.call("Target.attachToTarget", flatten=True, **tab)
        for domain in ("Page", "Network", "Log"):
            self.call(f"{domain}.enable")

    def call(self, method, **params):
        message = {"id": next(self.ids), "method": method, "params": params, **self.session}
        self.process.stdin.write(json.dumps(message).encode() + b"\0")
        self.process.stdin.flush()
        while (reply := self._receive_message()).get("id") != message["id"]:
            pass
        assert "error" not in reply, reply
        return reply["result"]

    def open(self, path):
        self.call("Page.navigate", url="about:blank")
        self.evaluate("1")
        self.events.clear()
        self.call("Page.navigate", url=Path(path).resolve().as_uri())
        self.evaluate("new Promise(done => document.readyState == 'complete' ? done() : onload = () => done())")
        return self

    def evaluate(self, code):
        reply = self.call("Runtime.evaluate", expression=code, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def map_nodes(self, selector, expression):
        return self.evaluate(f"[...document.querySelectorAll({json.dumps(selector)})].map(node => {expression})")

    def get_texts(self, selector):
        return [" ".join(text.split()) for text in self.map_nodes(selector, "node.textContent")]

    def get_text(self, selector):
        (text,) = self.get_texts(selector)
        return text

    def get_rows(self, section):
        return self.map_nodes(
            f"{section} tbody tr", "[...node.cells].map(cell => cell.innerText.trim()).filter(Boolean)"
        )

    def scroll_to(self, selector):
        """Scroll to the first match, and return its rectangle in the window."""
        node = f"document.querySelector({json.dumps(selector)})"
        return self.evaluate(f"{node}.scrollIntoView({{block: 'center'}}), {node}.getBoundingClientRect().toJSON()")

    def click(self, selector):
        box = self.scroll_to(selector)
        center = {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}
        for event_type in ("mousePressed", "mouseReleased"):
            self.call("Input.dispatchMouseEvent", type=event_type, button="left", clickCount=1, **center)

    def take_screenshot(self, selector):
        box = self.scroll_to(selector)
        window = Image.open(io.BytesIO(base64.b64decode(self.call("Page.captureScreenshot")["data"])))
        return window.convert("RGB").crop([box[side] for side in ("left", "top", "right", "bottom")])

    def get_events(self, method):
        return [event["params"] for event in self.events if event.get("method") == method]

    def _receive_message(self):
        message = bytearray()
        while (byte := self.process.stdout.read(1)) != b"\0":
            assert byte, "Chromium exited"
            message += byte
        self.events.append(json.loads(message))
        return self.events[-1]


@pytest.fixture(scope="package")
def browser(tmp_path_factory):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    command = [chromium, *CHROMIUM_FLAGS.split(), f"--user-data-dir={tmp_path_factory.mktemp('chromium')}"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        command.append("--no-sandbox")
    pipe_wrapper = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh"]  # DevTools uses 3 and 4
    with subprocess.Popen(pipe_wrapper + command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        watchdog = Timer(600, process.kill)
        watchdog.start()
        try:
            yield Browser(process)
        finally:
            watchdog.cancel()
            process.terminate()


@pytest.fixture
def open_report(browser):
    """Return a function that writes a report and opens it in the browser."""
    return lambda data, **options: browser.open(write_report(data, **{"feature_model": None} | options))


@pytest.fixture(scope="package")
def feature_model_directory(tmp_path_factory):
    """DINOv2's architecture, tiny and with random weights."""
    from transformers import BitImageProcessor, Dinov2Config, Dinov2Model

    directory = tmp_path_factory.mktemp("models") / "tiny-dino"
    config = Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=28)
    Dinov2Model(config).save_pretrained(directory)
    BitImageProcessor(size={"shortest_edge": 28}, crop_size={"height": 28, "width": 28}).save_pretrained(directory)
    return directory
