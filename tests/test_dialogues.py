import json
import random

import pandas
import pytest

from qmtl import load
from qmtl.data.columns import Columns
from qmtl.data.dialogues import CONTEXT, Table
from qmtl.errors import UserError
from tests.test_tables import CASES


def table(source, mapped=None, tasks=(), **options):
    return Table(CASES / source if isinstance(source, str) else source, Columns(mapped, tasks), **options)


def texts(*arguments):
    return [[turn.text for turn in dialogue.turns] for dialogue in table(*arguments).dialogues()]


def rows(header, *lines):
    return [dict(zip(header.split(), line.split(), strict=True)) for line in lines]


@pytest.mark.parametrize(
    ("name", "mapped", "lengths"),
    [
        ("scene_restarts.csv", {"conversation": ["episode", "scene"]}, [2] * 10),
        ("merged_cells.xlsx", None, [3, 2]),
        ("context_list.jsonl", None, [2] * 20),
        ("context_list.jsonl", {"text": "response", "context": "context"}, [2] * 20),
        ("context_list.jsonl", {"context": None}, [1] * 20),
        ("nested_dialogues.json", None, [2] * 10),
        ("messages.jsonl", None, [2]),
        ("pretty_object.json", None, [1, 1]),
        ("one_per_line.txt", None, [1, 1, 1]),
        ("no_header.tsv", {"text": 1}, [1] * 20),
    ],
)
def test_each_shape_gives_its_conversations(name, mapped, lengths):
    found = texts(name, mapped)
    assert list(map(len, found)) == lengths
    assert all(map(all, found))


def test_messages_have_speakers_and_labels_pass_as_they_are():
    (chat,) = table("messages.jsonl").dialogues()
    assert [turn.speaker for turn in chat.turns] == ["user", "assistant"]
    first = table("no_header.tsv", {"text": 1, "emotion": 2}, ["emotion"]).dialogues()[0]
    assert first.turns[0].labels == {"emotion": "joy"}
    (only,) = table([{"text": "a", "y": [1, 2], "z": 0.5}], None, ["y", "z"]).dialogues()
    assert only.turns[0].labels == {"y": [1, 2], "z": 0.5}


def test_context_in_columns_or_in_a_list_however_it_was_saved(tmp_path):
    wanted = [["a", "b", "c"], ["d", "e"]]
    columns = [{"t1": "a", "t2": "b", "t3": "c"}, {"t1": "", "t2": "d", "t3": "e"}]
    assert texts(columns, {"context": ["t1", "t2"], "text": "t3"}) == wanted
    frame = pandas.DataFrame({"context": [["a", "b"], [{"role": "A", "content": "d"}]], "text": ["c", "e"]})
    frame.to_csv(tmp_path / "python.csv")
    frame.assign(context=frame.context.map(json.dumps)).to_csv(tmp_path / "json.csv")
    for source in (frame, tmp_path / "python.csv", tmp_path / "json.csv"):
        assert texts(source) == wanted
    assert [dialogue.places for dialogue in table(frame).dialogues()] == [[CONTEXT, CONTEXT, 0], [CONTEXT, 1]]


def test_usual_names_are_recognised_and_reported():
    found = table(rows("Dialogue_ID Utterance_ID Utterance", "1 10 c", "2 0 x", "1 0 a", "1 2 b"))
    assert [[turn.text for turn in dialogue.turns] for dialogue in found.dialogues()] == [list("abc"), ["x"]]
    assert "utterance as the text, dialogue_id as the conversation, utterance_id as the turn" in found.notes()[0]
    assert texts(rows("dialogue_id utterance_id text", "1 b7 a", "1 a3 b")) == [["a", "b"]]


def test_turn_numbers_that_start_again_start_a_conversation():
    lines = ["1 0 a", "2 0 x", "1 1 b", "1 1 c", "1 0 d", "1 1 e", "2 0 y"]
    assert texts(rows("conversation turn text", *lines)) == [list("abc"), ["x"], list("de"), ["y"]]
    assert texts(rows("turn text", "0 a", "1 b", "2 c", "0 d", "1 e")) == [list("abc"), list("de")]
    assert texts(rows("turn text", "0 a", "1 b", "2 c")) == [["a"], ["b"], ["c"]]
    shuffled = [f"{index % 2} {index // 4} x" for index in range(40)]
    random.Random(0).shuffle(shuffled)
    with pytest.raises(UserError, match="repeat within a conversation"):
        texts(rows("conversation turn text", *shuffled))


def test_missing_ids_join_nothing_and_ids_start_again_in_each_split():
    assert texts(rows("conversation text", "NA a", "1 b", "NA c", "1 d")) == [["a"], ["b", "d"], ["c"]]
    assert texts(rows("conversation text mode", "1 a train", "1 b train", "1 c dev")) == [["a", "b"], ["c"]]
    assert "go on after rows of others" in table("scene_restarts.csv", {"conversation": "scene"}).notes()[0]


def test_a_column_of_split_names_is_honoured_under_any_name():
    splits = [dialogue.split for dialogue in table("own_split.csv").dialogues()]
    assert [splits.count(name) for name in ("train", "val", "test")] == [10, 4, 6]
    assert [dialogue.split for dialogue in table(rows("text x", "a Train", "b TEST")).dialogues()] == ["train", "test"]
    assert table(rows("text topic", "a train", "b bus")).dialogues()[0].split is None
    with pytest.raises(UserError, match="row 2: split is 'tset'"):
        table(rows("text split", "a train", "b tset")).dialogues()
    with pytest.raises(UserError, match="row 1: split is 'tr'"):
        table(rows("text split", "a tr", "b test")).dialogues()


def test_prediction_reads_the_same_shapes_and_answers_only_the_rows(demo_run):
    predictor, said = load(demo_run), ["How was the soup?", "The soup was lovely today"]
    first, *rest = predictor.stream(CASES / "context_list.jsonl")
    _, wanted = predictor.predict({"conversation": 1, "text": text} for text in said)
    assert [found["id"] for found in rest] == list(map(str, range(1, 20)))
    assert first["emotion"]["probabilities"] == pytest.approx(wanted["emotion"]["probabilities"], abs=1e-5)
    assert len(list(predictor.stream(CASES / "no_header.tsv", {"text": 1}))) == 20


def test_batches_are_whole_conversations_over_consecutive_rows():
    found = table(rows("conversation text", "1 a", "2 b", "1 c", "3 d", "4 e", "5 f"))
    assert [[dialogue.places for dialogue in batch] for batch in found.batches(2)] == [[[0, 2], [1]], [[3], [4]], [[5]]]


@pytest.mark.parametrize(
    ("mapped", "message"),
    [({"txet": "a"}, "cannot map a column to txet"), ({"text": ["a", "b"]}, "one column"), ({"text": 0}, "from 1")],
)
def test_a_wrong_mapping_is_refused(mapped, message):
    with pytest.raises(UserError, match=message):
        Columns(mapped)
