"""A Hugging Face Hub on loopback, and a fixture that points this process's Hub client at it."""

import hashlib
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread
from urllib.parse import urlparse

import pytest
from huggingface_hub import constants, hf_api

from lightning_synth import miniature

FIRST_COMMIT, SECOND_COMMIT = "a" * 40, "b" * 40


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        segments = urlparse(self.path).path.removeprefix("/api/models").strip("/").split("/")
        name, action, revision = "/".join(segments[:2]), segments[2:3], [*segments[3:4], "main"][0]
        commit = self.server.head if revision == "main" else revision
        self.server.requested_commits.append(commit)
        if name in self.server.errors:
            return self.send_error_code(*self.server.errors[name])
        if not (root := self.server.repositories.get(name)):
            return self.send_error_code(401, "RepoNotFound")

        files = {path.relative_to(root).as_posix(): path for path in root.rglob("*") if path.is_file()}
        if action == ["resolve"]:
            if not (path := files.get("/".join(segments[4:]))):
                return self.send_error_code(404, "EntryNotFound", commit)
            body = path.read_bytes()
        elif action == ["tree"]:
            entries = [
                {"type": "file", "path": file, "size": path.stat().st_size, "oid": "0"} for file, path in files.items()
            ]
            body = json.dumps(entries).encode()
        else:
            siblings = [{"rfilename": file} for file in files]
            body = json.dumps({"id": name, "sha": commit, "siblings": siblings}).encode()
        self.send_headers(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest()}, len(body))
        return body

    def send_error_code(self, status, error_code, commit=None):
        self.send_headers(status, {"X-Error-Code": error_code} | ({"X-Repo-Commit": commit} if commit else {}), 0)
        return b""

    def send_headers(self, status, headers, content_length):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(content_length)}).items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *args):
        pass


class MockHub(ThreadingHTTPServer):
    def __init__(self, monkeypatch):
        super().__init__(("127.0.0.1", 0), HubHandler)
        self.repositories = {"mini/model": miniature.MODEL, "mini/controlnet": miniature.CONTROLNET}
        self.errors, self.requested_commits, self.head = {}, [], FIRST_COMMIT
        self._monkeypatch = monkeypatch
        endpoint = f"http://127.0.0.1:{self.server_port}"
        url_template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10)
        monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        self.set_cache_directory("hub_cache")
        self.set_offline(False)

    def set_cache_directory(self, directory):
        self.cache_directory = Path(directory).absolute()
        self._monkeypatch.setattr(constants, "HF_HUB_CACHE", str(self.cache_directory))

    def set_offline(self, is_offline):
        self._monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        self.requested_commits.clear()

    def list_cached_weights(self, name):
        """List the cached safetensors files of the repository `name`, relative to its root."""
        root = self.cache_directory / f"models--{name.replace('/', '--')}" / "snapshots" / FIRST_COMMIT
        return sorted(path.relative_to(root).as_posix() for path in root.rglob("*.safetensors"))


@pytest.fixture
def hub(monkeypatch):
    with MockHub(monkeypatch) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
