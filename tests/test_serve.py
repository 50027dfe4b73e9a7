"""`qmtl serve`, over real connections on loopback."""

import json
import re
import signal
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import numpy as np
import pytest
import uvicorn

from qmtl import load
from qmtl.inference import server
from tests.conftest import start
from tests.made_up_models import assert_same, chat, random_model


def ask(port, path="/predict", body=None, **headers):
    connection = HTTPConnection("127.0.0.1", port, timeout=120)
    content = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    connection.request("GET" if body is None else "POST", path, content, {"Content-Type": "application/json"} | headers)
    response = connection.getresponse()
    found = response.read().decode()
    connection.close()
    return response.status, json.loads(found) if found.startswith("{") else found


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    return random_model(tmp_path_factory.mktemp("served"), str(tiny.parent / "text"), method="lora", window=64)


@pytest.fixture(scope="module")
def model(folder):
    return load(folder)


@pytest.fixture(scope="module")
def port(model):
    running = uvicorn.Server(uvicorn.Config(server.application(model), log_level="critical"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=running.run, args=[[listener]])).start()
        yield listener.getsockname()[1]
        running.should_exit = True
        thread.join()


def test_32_clients_are_batched_and_each_gets_its_own_answers(port, model, monkeypatch):
    # All use one name for their conversations, and every fourth request is bad.
    requests = [chat(1 + seed % 5, seed=seed) if seed % 4 else [{"speaker": "Ana"}] for seed in range(96)]
    expected = [model.predict(rows) if seed % 4 else None for seed, rows in enumerate(requests)]
    each, sizes = model.each, []
    monkeypatch.setattr(model, "each", lambda groups, request: sizes.append(len(groups)) or each(groups, request))
    with ThreadPoolExecutor(32) as clients:
        replies = list(clients.map(lambda rows: ask(port, body={"rows": rows}), requests))
    assert [status for status, _ in replies] == [200 if wanted else 422 for wanted in expected]
    assert_same([reply.get("predictions") for _, reply in replies], expected)
    assert max(sizes) > 1


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"rows": [{"text": "a", "audio": "clip.wav"}]}, "rows.0.audio: Extra inputs"),
        ({"rows": [{"text": "a"}, {"x": [1, 2]}]}, "rows.1.x"),
        ({"rows": [{"text": "a"}] * 1001}, "at most 1000"),
        ({"rows": [{"text": "a" * 2_000_001}]}, "row 1: text is longer than the limit"),
        ({"rows": []}, "at least 1"),
        (b"{", "JSON"),
    ],
    ids=range(6),
)
def test_a_bad_request_is_told_why(port, body, message):
    status, reply = ask(port, body=body)
    assert status == 422
    assert message in reply["detail"]


def test_half_an_emoji_is_answered(port, model):
    rows = [{"id": "\ud83d", "speaker": "\ud83d", "text": "my cat \ud83d"}]
    assert_same(ask(port, body={"rows": rows})[1]["predictions"], model.predict(rows))


def test_a_file_that_a_request_names_is_not_read(port, model, tmp_path):
    np.save(path := tmp_path / "x.npy", np.ones(3))
    assert "no_input" not in model.predict({"x": str(path)})[0]
    assert ask(port, body={"rows": [{"x": str(path)}]})[0] == 422


def test_too_much_is_refused_before_it_is_read(port, monkeypatch):
    assert ask(port, body=b"", **{"Content-Length": str(server.MAX_BYTES + 1)})[0] == 413
    assert ask(port, body=b"[" * 100_000)[0] in (400, 422)
    monkeypatch.setattr(server, "MAX_WAITING", 2)
    assert [ask(port, body={"rows": chat(turns)})[0] for turns in (3, 2, 2)] == [503, 200, 200]


def test_a_failed_batch_does_not_stop_the_server(port, model, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(model, "each", lambda *_: 1 / 0)
        assert ask(port, body={"rows": chat(1)})[0] == 500
    assert ask(port, body={"rows": chat(1)})[0] == 200


def test_the_schema_names_the_models_inputs_and_classes(port):
    schemas = ask(port, "/openapi.json")[1]["components"]["schemas"]
    assert schemas["Row"]["properties"].keys() == {"id", "conversation", "speaker", "text", "x"}
    assert schemas["mood"]["properties"]["label"]["enum"] == ["sad", "calm", "glad"]
    (found,) = ask(port, body={"rows": chat(1)})[1]["predictions"]
    assert found.keys() == set(schemas["Prediction"]["required"])
    assert all(found[task].keys() == schemas[task]["properties"].keys() for task in found.keys() - {"id"})


def test_the_command_listens_on_loopback_under_its_own_name_only(tmp_path):
    process = start("serve", model := random_model(tmp_path), "--port", 0)
    try:
        port = int(re.fullmatch(r"Serving on http://127\.0\.0\.1:(\d+)\n", process.stderr.readline())[1])
        assert ask(port, "/health") == (200, {"status": "ok"})
        assert ask(port, "/health", Host="elsewhere.test")[0] == 400
        rows = [{"x": [1, 2, 3]}]
        assert_same(ask(port, body={"rows": rows})[1]["predictions"], load(model).predict(rows))
    finally:
        process.terminate()
    assert process.communicate() == ("", "")
    assert process.returncode == 128 + signal.SIGTERM


def test_a_server_that_cannot_start_says_why(folder, port, refused, monkeypatch):
    assert "cannot listen" in refused("serve", folder, "--port", port)
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "pip install '.[serve]'" in refused("serve", folder)
