from collections import Counter

import numpy as np
import pytest

from qmtl.data import overlap
from qmtl.data.schema import Turn
from qmtl.data.splitting import Carver


def items(labels, **fields):
    return [
        [Turn(str(row), f"item {row}", labels={"y": label})._replace(**{k: v[row] for k, v in fields.items()})]
        for row, label in enumerate(labels)
    ]


def carver(conversations, ties=None):
    return Carver(
        conversations, [[list(turn.labels.items()) for turn in turns] for turns in conversations], ties, ["y"]
    )


def carved(conversations, ties=None):
    """The turns of the test, validation and training parts."""
    divider = carver(conversations, ties)
    parts = divider.take(), divider.take(), divider.rest()
    assert sorted(index for part in parts for index in part) == list(range(len(conversations)))
    return [[turn for index in part for turn in conversations[index]] for part in parts]


def test_each_class_is_shared_out_in_proportion():
    counts = [Counter(turn.labels["y"] for turn in part) for part in carved(items("a" * 494 + "b" * 5 + "c"))]
    assert counts == [{"a": 74, "b": 1}, {"a": 63, "b": 1}, {"a": 357, "b": 3, "c": 1}]


def test_new_rows_move_few_old_ones_and_their_order_moves_none():
    conversations = items(np.random.default_rng(0).choice(list("abc"), 330))

    def sides(conversations):
        return {turn.text: side for side, part in enumerate(carved(conversations)) for turn in part}

    before = sides(conversations[:300])
    for count, most in ((301, 3), (330, 15)):
        after = sides(conversations[:count])
        assert sum(after[text] != side for text, side in before.items()) <= most
    assert sides([[turn._replace(id="")] for (turn,) in conversations[299::-1]]) == before


def test_shared_content_stays_on_one_side(tmp_path):
    owners = [row % 20 for row in range(120)]
    for row, owner in enumerate(owners):
        (tmp_path / str(row)).write_text(f"picture {owner}")
    vectors = np.random.default_rng(0).random((20, 16))
    for conversations, ties in [
        (items("ab" * 60, vision=[str(tmp_path / str(row)) for row in range(120)]), None),
        (items("ab" * 60, features=[{"f": vectors[owner]} for owner in owners]), None),
        (items("ab" * 60, text=[f"今天的天气真的很好{owner}" + "。" * row for row, owner in enumerate(owners)]), None),
        (items("ab" * 60), [[owner] for owner in owners]),
    ]:
        parts = [{owners[int(turn.id)] for turn in part} for part in carved(conversations, ties)]
        assert all(parts)
        assert sum(map(len, parts)) == 20


def test_what_nearly_everything_shares_ties_nothing(tmp_path):
    (tmp_path / "blank").write_text("placeholder")
    conversations = items("ab" * 20, vision=[str(tmp_path / "blank")] * 40, features=[{"f": np.eye(9)[0]}] * 40)
    divider = carver(conversations)
    assert (divider.loose, len(divider.take())) == (["vision"], 6)
    assert not overlap.seen(conversations[20:], overlap.fingerprints(conversations[:20], ["text", "vision", "f"])).any()


@pytest.mark.parametrize("speakers", [None, [[min(row // 3, 4)] for row in range(100)]])
def test_folds_cover_everything_once(speakers):
    conversations = items("aaab" * 25)
    folds = [carver(conversations, speakers).take_fold(fold, 5) for fold in range(5)]
    assert all(folds)
    assert sorted(index for fold in folds for index in fold) == list(range(100))
    assert speakers or [sum(index % 4 == 3 for index in fold) for fold in folds] == [5] * 5


@pytest.mark.parametrize(
    ("text", "same", "other"),
    [
        ("Well, that is just great!", "well that is JUST great", "well that is just greet"),
        ("今天的天气真的很好", "今天的天气, 真的很好。", "今天的天气真的不好"),
        ("วันนี้อากาศดีมากจริงๆเลย", "วันนี้อากาศดีมาก จริงๆเลย!", "วันนี้อากาศดีมากจริงๆนะ"),
        ("वह आज घर पर मिला था", "वह आज घर पर मिला था।", "वह आज घर पर मिली थी"),
        ("🙂 🙂 🙂 🙂 🙂", "🙂 🙂 🙂 🙂 🙂", "🙁 🙁 🙁 🙁 🙁"),
    ],
)
def test_an_utterance_is_recognised_in_any_script(text, same, other):
    assert 0 != overlap.utterance_hash(text) == overlap.utterance_hash(same) != overlap.utterance_hash(other)


def test_a_stock_phrase_is_recognised_only_after_the_same_turn():
    def chat(*texts):
        return [Turn("", text, labels={"y": "a"}) for text in texts]

    known = overlap.fingerprints([chat("Tea?", "Yes")], ["text"])
    assert overlap.seen([chat("Coffee?", "Yes"), chat("tea", "yes!")], known).tolist() == [False, False, True, True]


def test_short_vectors_are_recognised_wherever_they_stand():
    conversations = items("ab" * 5, text=[""] * 10, features=[{"f": np.array([row, 1.0])} for row in range(10)])
    known = overlap.fingerprints(conversations[:5], ["f"])
    assert overlap.seen(conversations[::-1], known).tolist() == [False] * 5 + [True] * 5
