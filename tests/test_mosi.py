import pickle

import numpy as np
import pytest
from sklearn.metrics import accuracy_score, f1_score

from data_modules import MOSEI, MOSI, mosi
from qmtl.errors import UserError
from qmtl.tasks import Task
from tests import made_up
from tests.conftest import fit


def test_the_fields_figures():
    random = np.random.default_rng(0)
    gold = random.integers(-9, 10, 300) / 3
    said = gold + random.normal(size=300)
    found = {name: measure(gold, said) for name, measure in Task("s", kind="polarity").measures().items()}
    signs, with_zeros = (gold[gold != 0] > 0, said[gold != 0] > 0), (gold >= 0, said >= 0)
    assert found == pytest.approx(
        {
            "mae": np.abs(gold - said).mean(),
            "pearson": np.corrcoef(gold, said)[0, 1],
            "acc2": accuracy_score(*signs),
            "f1": f1_score(*signs, average="weighted"),
            "acc2_with_zeros": accuracy_score(*with_zeros),
            "f1_with_zeros": f1_score(*with_zeros, average="weighted"),
            "acc7": np.mean([round(a) == max(-3, min(3, round(b))) for a, b in zip(gold, said, strict=True)]),
        }
    )


def test_a_pickle_is_prepared_once_and_trains(tmp_path, tiny, monkeypatch, capsys):
    made_up.mosi_pickle(tmp_path / "unaligned_50.pkl", steps=30)
    held = pickle.loads(made_up.mosi_pickle(tmp_path / "aligned_50.pkl", (160, 20, 40)).read_bytes())["valid"]
    _ = MOSI(str(tmp_path)).corpus
    monkeypatch.delattr(mosi, "read_pickle")
    corpus = MOSEI(str(tmp_path)).corpus
    assert corpus.modalities == ["text", "audio_features", "vision_features"]
    turn = corpus["val"].turns[3]
    assert (turn.id, turn.text) == ("valid$_$3", held["raw_text"][3].lower())
    assert turn.labels == {"sentiment": pytest.approx(held["regression_labels"][3])}
    np.testing.assert_equal(turn.features["audio_features"], held["audio"][3, : len(turn.text.split())])
    flags = [
        f"--data.root={tmp_path}",
        "--data.modalities=[audio]",
        "--model.network.dropout=0",
        "--data.batch_size=8",
        "--model.learning_rate=0.02",
    ]
    scores = fit(tmp_path / "run", "--config=mosei", f"--config={tiny}", *flags, "--trainer.max_epochs=4")
    assert scores["test/sentiment/mae"] < 1 and scores["test/sentiment/acc2"] > 0.8
    assert "3 turns have values of audio_features that are not finite" in capsys.readouterr().err


def test_the_older_pickles_have_word_vectors_and_no_words(tmp_path):
    part = {
        "text": np.ones((2, 3, 4)),
        "labels": np.array([[[1.5]], [[0]]]),
        "id": np.array([[b"v", b"1"], [b"v", b"2"]]),
    }
    (path := tmp_path / "mosi_data.pkl").write_bytes(pickle.dumps(dict.fromkeys(("train", "valid", "test"), part), 2))
    corpus = MOSI(str(path)).corpus
    assert corpus.modalities == ["text_features"]
    assert [(turn.id, turn.labels["sentiment"]) for turn in corpus["test"].turns] == [("v_1", 1.5), ("v_2", 0)]
    path.write_bytes(pickle.dumps({"train": {}}))
    with pytest.raises(UserError, match="is not laid out"):
        MOSI(str(path)).read("train")


def test_a_label_table_with_raw_clips(tmp_path):
    rows = [
        ["video_id", "clip_id", "text", "label", "mode"],
        ["a", 1, "SO GOOD", 2.4, "train"],
        ["b", 7, "I did", 0, "valid"],
    ]
    made_up.write_table(tmp_path / "MOSI" / "label.csv", rows)
    (tmp_path / "MOSI" / "Raw").mkdir()
    ((first,),), ((second,),) = map(MOSI(str(tmp_path)).read, ("train", "val"))
    assert (first.text, first.audio) == ("so good", f"{tmp_path}/MOSI/Raw/a/1.mp4")
    assert (second.id, second.text, second.labels) == ("b$_$7", "I did", {"sentiment": 0})
    made_up.write_table(tmp_path / "MOSI" / "label.csv", [*rows, ["c", 1, "x", "good", "test"]])
    with pytest.raises(UserError, match="row 4: label is 'good'"):
        MOSI(str(tmp_path)).read("train")
