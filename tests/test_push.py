"""`qmtl push`, through Hugging Face's own client, against a made-up hub on loopback."""

import base64
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants

from qmtl import load
from tests.conftest import qmtl


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        name = self.path.removeprefix("/api/models/")
        if name not in self.server.private:
            return self.answer({"error": "not found"}, 404)
        return self.answer({"id": name, "private": self.server.private[name]})

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/api/repos/create":
            asked = json.loads(body)
            if asked["organization"] != "ana":
                return self.answer({"error": "You may not write there"}, 403)
            known = (name := f"ana/{asked['name']}") in self.server.private
            self.server.private.setdefault(name, asked["visibility"] == "private")
            return self.answer({"url": f"{constants.ENDPOINT}/{name}"}, 409 if known else 200)
        if "/preupload/" in self.path:
            files = [file | {"uploadMode": "regular", "shouldIgnore": False} for file in json.loads(body)["files"]]
            return self.answer({"files": files})
        if "/commit/" in self.path:
            files = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            self.server.files |= {file["path"]: base64.b64decode(file["content"]) for file in files}
        return self.answer({"commitUrl": f"{constants.ENDPOINT}/ana/chats/commit/0", "commitOid": "0" * 40})

    def answer(self, content, status=200):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.private, server.files = {}, {}
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("HF_TOKEN", "made-up")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_a_pushed_model_is_private_whole_and_alone(hub, demo_run, tiny, tmp_path, capsys):
    model = shutil.copytree(demo_run / "model", tmp_path / "model")
    (model / "notes.txt").write_text("not for others")
    (model / "README.md").write_text(card := (model / "README.md").read_text() + "\nMy own remark.\n")
    assert qmtl("push", model, "ana/chats") == 0
    said = capsys.readouterr()
    assert said.out == f"{constants.ENDPOINT}/ana/chats\n"
    assert "The text encoder is the folder text, which is not uploaded" in said.err
    assert hub.private == {"ana/chats": True}
    assert hub.files.keys() == {"README.md", "config.json", "model.safetensors"}
    assert hub.files["README.md"].decode() == card
    for name, content in hub.files.items():
        assert str(tiny.parent).encode() not in content
        (tmp_path / name).write_bytes(content)
    assert load(tmp_path).predict("my cat") == load(model).predict("my cat")


def test_only_the_flag_makes_a_model_public(hub, demo_run, refused):
    hub.private |= {"ana/open": False, "ana/closed": True}
    assert "add --public" in refused("push", demo_run, "ana/open")
    assert "is private" in refused("push", demo_run, "ana/closed", "--public")
    assert not hub.files
    assert qmtl("push", demo_run, "ana/new", "--public") == 0
    assert hub.private["ana/new"] is False


def test_a_push_that_cannot_succeed_says_why(hub, demo_run, refused, monkeypatch):
    assert "You may not write there" in refused("push", demo_run, "bo/chats")
    assert "not a model folder" in refused("push", demo_run.parent, "ana/chats")
    monkeypatch.delenv("HF_TOKEN")
    assert "hf auth login" in refused("push", demo_run, "ana/chats")
    assert not hub.private
