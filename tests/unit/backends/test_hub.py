"""The hub's real client, against a server on loopback that answers as the hub does."""

import io
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants, hf_api

from rlplug import RlplugError
from rlplug.backends.hf.hub import fetch

COMMIT, CONTENT = "a" * 40, b'{"model_type": "llama"}'


class Hub(BaseHTTPRequestHandler):
    """Anyone may list a gated repository's files, but not download them."""

    def do_GET(self):
        status, headers, body = 200, {"X-Repo-Commit": COMMIT, "ETag": '"b"'}, CONTENT
        if "/tree/" in self.path:
            body = json.dumps([{"type": "file", "path": "config.json", "size": len(CONTENT), "oid": "b"}]).encode()
        elif self.path.startswith("/api/"):
            body = json.dumps({"id": "org/model", "sha": COMMIT, "siblings": [{"rfilename": "config.json"}]}).encode()
        elif "/gated-" in self.path:
            status, headers = int(self.path.partition("/gated-")[2][:3]), {"X-Error-Code": "GatedRepo"}
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        files = address + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {"ENDPOINT": address, "HUGGINGFACE_CO_URL_TEMPLATE": files, "HF_HUB_CACHE": str(tmp_path)}
        for name, value in (settings | {"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}).items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", address)
        yield
        server.shutdown()


@pytest.mark.parametrize("status", [401, 403])
def test_a_gated_model_asks_to_log_in(status):
    with pytest.raises(RlplugError, match=rf"log in and accept its licence at \S+/org/gated-{status}\b") as raised:
        fetch(f"org/gated-{status}", "model.name")
    assert "Did you mean" not in str(raised.value)


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_bar_shows_a_download_and_nothing_shows_a_cached_model(monkeypatch):
    monkeypatch.setattr(sys.modules["huggingface_hub.utils.tqdm"], "progress_bar_states", {})  # Others turn bars off.
    shown = []
    for _ in range(2):
        monkeypatch.setattr(sys, "stderr", screen := Terminal())
        assert (fetch("org/model", "model.name") / "config.json").read_bytes() == CONTENT
        shown.append(screen.getvalue())
    assert f"{len(CONTENT)}.0" in shown[0] and shown[1] == ""
