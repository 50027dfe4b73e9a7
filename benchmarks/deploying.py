"""meld-base at work: its exports, a live conversation, and the server."""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.client import HTTPConnection
from itertools import chain

import numpy as np
import transformers

import qmtl
from benchmarks.common import best_of, command, meld_dialogues, report, seconds
from benchmarks.exports import KINDS, export, rows_of
from benchmarks.prediction import TEXT
from qmtl.encoders import hub

TURNS, CLIENTS = 300, 32


def main():
    source, exports = qmtl.load("meld-base"), {kind: qmtl.load(export(kind)) for kind in KINDS}
    turns = list(chain(*meld_dialogues("val")))[:TURNS]
    alone = rows_of([turn] for turn in turns)
    starting()
    throughput(source, exports, alone)
    for name, model in (("meld-base", source), ("its float32 export", exports["float32"])):
        live(name, model, turns)
    serving(source, alone)


def starting():
    models = {"int8 export": export("int8"), "float32 export": export("float32")}
    ours = best_of(5, *(partial(command, "predict", model, "--text", TEXT) for model in models.values()))
    (theirs,) = best_of(2, partial(command, "predict", "meld-base", "--text", TEXT))
    for name, time in zip(models, ours, strict=True):
        report(f"predict --text, start to exit, {name}", time, theirs, "meld-base")


def throughput(source, exports, alone):
    encoder = source.spec.encoders.text
    model, tokenizer = (hub.load(kind, encoder) for kind in ("AutoModelForSequenceClassification", "AutoTokenizer"))
    pipeline = transformers.pipeline("text-classification", model, tokenizer=tokenizer, batch_size=16)
    texts = sorted((f"{row['speaker']}: {row['text']}" for row in alone), key=len)
    for name, rows in (("turns of dialogues", rows_of(meld_dialogues("val", 24))), ("single turns", alone)):
        calls = {kind: partial(model.predict, rows) for kind, model in (exports | {"meld-base": source}).items()}
        calls |= {"pipeline, batched by length": partial(pipeline, texts)} if rows is alone else {}
        times = dict(zip(calls, best_of(2, *calls.values()), strict=True))
        for other in list(times)[1:]:
            report(f"int8 export, {len(rows)} {name}", times["int8"], times[other], other)


def live(name, model, turns):
    """Each turn is timed beside the same turn as the first of a conversation."""
    chat, found, times = model.conversation(), [], []
    for turn in turns[: (first := len(turns) // 3) - 1]:
        found.append(chat.add(turn.text, turn.speaker))
    for turn in turns[first - 1 :]:
        alone = seconds(partial(model.conversation().add, turn.text, turn.speaker))
        times.append((seconds(lambda turn=turn: found.append(chat.add(turn.text, turn.speaker))), alone))
    (mean, alone), gap = np.mean(times, axis=0), largest_difference(found, model.predict(rows_of([turns])))
    note = f"{mean / alone:.2f} times a lone turn's {alone:.3f} s; within {gap:.1e} of the batch"
    report(f"live turns {first}-{len(turns)}, mean, {name}", mean, note=note)


def serving(source, rows):
    """The clients share the server's cores."""
    words = [sys.executable, "-m", "qmtl", "serve", "meld-base", "--port", "0"]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as server, ThreadPoolExecutor(CLIENTS) as clients:
        try:
            port, found, expected = int(re.search(r":(\d+)$", server.stderr.readline())[1]), [], []
            times = best_of(
                3,
                lambda: found.extend(clients.map(partial(ask, port), rows)),
                lambda: expected.extend(source.predict(rows)),
            )
        finally:
            server.terminate()
    note = f"all {len(found)} answers within {largest_difference(found, expected):.1e}"
    report(f"serve, {len(rows)} requests from {CLIENTS} clients", *times, "one batch", note)


def ask(port, row):
    connection = HTTPConnection("127.0.0.1", port)
    connection.request("POST", "/predict", json.dumps({"rows": [row]}), {"Content-Type": "application/json"})
    (prediction,) = json.load(connection.getresponse())["predictions"]
    connection.close()
    return prediction


def largest_difference(found, expected):
    return max(
        abs(chance - theirs[task]["probabilities"][name])
        for ours, theirs in zip(found, expected, strict=True)
        for task in ours.keys() - {"id"}
        for name, chance in ours[task]["probabilities"].items()
    )
