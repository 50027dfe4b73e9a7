import hashlib
import io
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub.constants
import pytest

from data_modules import MELD, meld
from qmtl.data import sources
from qmtl.errors import UserError
from tests import made_up


@pytest.fixture
def server(tmp_path, monkeypatch):
    """MELD's annotations on loopback, served by file name, with the headers that huggingface_hub looks for."""
    served = {path.name: path.read_bytes() for path in made_up.meld(tmp_path / "source").rglob("*.csv")}

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            body = served.get(self.path.rpartition("/")[2])
            self.send_response(404 if body is None else 200)
            for name, value in {"Content-Length": len(body or b""), "ETag": "abc", "X-Repo-Commit": "0" * 40}.items():
                self.send_header(name, value)
            self.end_headers()
            return body or b""

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{httpd.server_port}"
        monkeypatch.setenv("QMTL_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(meld, "SOURCE", address)
        monkeypatch.setattr(meld, "SHA256", {name: hashlib.sha256(body).hexdigest() for name, body in served.items()})
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", address)
        monkeypatch.setattr(
            huggingface_hub.constants,
            "HUGGINGFACE_CO_URL_TEMPLATE",
            address + "/{repo_id}/resolve/{revision}/{filename}",
        )
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        yield served
        httpd.shutdown()


def archive(members):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as tar:
        for name, body in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(body)
            tar.addfile(info, io.BytesIO(body))
    return buffer.getvalue()


def test_annotations_and_clips_download_once(server):
    server["MELD.Raw.tar.gz"] = archive({"MELD.Raw/train.tar.gz": archive({"train_splits/dia0_utt0.mp4": b"clip"})})
    first = MELD(download_clips=True).read("train")
    assert first[0][0].audio.endswith("train_splits/dia0_utt0.mp4")
    server.clear()
    assert MELD(download_clips=True).read("train") == first


def test_a_changed_or_missing_download_is_refused(server, tmp_path):
    server["train_sent_emo.csv"] += b"tampered"
    with pytest.raises(UserError, match="SHA-256"):
        MELD().read("train")
    assert not list((tmp_path / "cache").rglob("train*"))
    server.clear()
    with pytest.raises(UserError, match="--download-only"):
        MELD().read("train")


def test_an_archive_cannot_write_outside_its_folder(tmp_path):
    (tmp_path / "bad.tar.gz").write_bytes(archive({"../escaped": b"x"}))
    with pytest.raises(UserError, match="cannot unpack"):
        sources.unpack(tmp_path / "bad.tar.gz", tmp_path / "clips")
    assert [path.name for path in tmp_path.iterdir()] == ["bad.tar.gz"]
