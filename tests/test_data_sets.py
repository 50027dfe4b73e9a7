import csv
import json
import pickle

import openpyxl
import pytest

from data_modules import MELD, Joint, Memotion, MUStARD
from qmtl.data.schema import SPLITS
from qmtl.errors import UserError
from tests import made_up
from tests.conftest import fit, qmtl


def targets(data, split):
    return {turn.id: turn for turn in data.corpus[split].turns if turn.labels}


def test_meld_with_its_clips_and_their_faults(tmp_path, tiny, capsys):
    root = made_up.meld(tmp_path / "train-test-dev", clips=True, texts={"train": ["It\x92s mine\xa0now"]})
    data = MELD(str(root))
    train, test = targets(data, "train"), targets(data, "test")
    assert train["dia0_utt0"].text == "It's mine now"
    assert data.corpus["train"].lengths.tolist() == [3] * 12
    assert "train_splits" in train["dia0_utt0"].audio
    assert test["dia0_utt0"].vision.endswith("splits_test/dia0_utt0.mp4")
    assert test["dia0_utt1"].vision.endswith("final_videos_testdia0_utt1.mp4")
    assert qmtl("prepare", "--config", "meld", "--config", tiny, "--data.root", root) == 0
    said = capsys.readouterr().err
    assert "train: 36 labelled turns, with text 36, audio 5, vision 5" in said
    assert "dia1_utt3.mp4: cannot be decoded" in said


def test_meld_names_a_bad_label_and_a_missing_file(tmp_path):
    path = made_up.meld(tmp_path) / "MELD.Raw" / "dev_sent_emo.csv"
    path.write_text(path.read_text() + "99,Hello,Ana,glee,positive,9,0\n")
    with pytest.raises(UserError, match=r"dev_sent_emo\.csv, row 14: emotion is 'glee'"):
        MELD(str(tmp_path)).corpus["val"]
    path.unlink()
    with pytest.raises(UserError, match=r"no dev_sent_emo\.csv"):
        MELD(str(tmp_path)).corpus["val"]


def test_a_modality_with_no_usable_file_is_an_error(tmp_path, tiny, refused):
    command = [
        "prepare",
        "--config",
        "meld",
        "--config",
        tiny,
        "--data.root",
        made_up.meld(tmp_path),
        "--data.modalities",
        "[text, audio]",
    ]
    assert "has no audio" in refused(*command)
    made_up.write_table(tmp_path / "train_splits" / "dia0_utt0.mp4", [["not a clip"]])
    assert "no usable audio file" in refused(*command)


def test_mustard_labels_context_and_clips(tmp_path):
    data = MUStARD(str(made_up.mustard(tmp_path, clips=2)))
    *context, target = data.read("test")[0]
    assert dict(target.labels) == {"sarcasm": "sarcastic", "sentiment": "negative", "emotion": "sadness"}
    assert "retyped" not in target.text
    assert target.audio.endswith("raw/utterances_final/1_500.mp4")
    assert [(dict(turn.labels), turn.audio and turn.audio[-11:]) for turn in context] == [
        ({}, None),
        ({}, "1_500_c.mp4"),
    ]
    assert MUStARD(str(tmp_path), labels="explicit").read("test")[0][-1].labels["emotion"] == "disgust"


def test_mustard_folds_cover_the_items_and_validation_comes_from_training(tmp_path):
    made_up.mustard(tmp_path)
    folds = [[set(targets(MUStARD(str(tmp_path), fold=fold), split)) for split in SPLITS] for fold in range(5)]
    assert all(sum(map(len, splits)) == len(set.union(*splits)) == 30 and splits[1] for splits in folds)
    assert len(set.union(*(test for _, _, test in folds))) == 30
    assert len(targets(MUStARD(str(tmp_path), split="speaker-independent"), "test")) == 10


def test_mustard_labels_from_a_spreadsheet_or_not_at_all(tmp_path):
    expected = MUStARD(str(made_up.mustard(tmp_path))).read("train")
    book = openpyxl.Workbook()
    for row in csv.reader((tmp_path / "mustard-dataset.csv").read_text().splitlines()):
        book.active.append([int(cell) if cell.lstrip("-").isdigit() else cell or None for cell in row])
    (tmp_path / "mustard-dataset.csv").unlink()
    assert [task.name for task in MUStARD(str(tmp_path)).tasks] == ["sarcasm"]
    with pytest.raises(UserError, match="published apart"):
        MUStARD(str(tmp_path), tasks=["emotion"]).corpus["train"]
    book.save(tmp_path / "MUStARD.xlsx")
    assert MUStARD(str(tmp_path)).read("train") == expected


def test_mustard_folds_never_run_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    (made_up.mustard(tmp_path) / "split_indices.p").write_bytes(pickle.dumps(Trap()))
    with pytest.raises(UserError, match="not MUStARD's file of folds"):
        MUStARD(str(tmp_path)).corpus["train"]
    assert not (tmp_path / "sprung").exists()


def test_memotion_captions_and_duplicates(tmp_path):
    data = Memotion(str(made_up.memotion(tmp_path)))
    side = {int(name[6:-4]): split for split in SPLITS for name in targets(data, split)}
    assert all(side[index] == side[index + 10] == side[index + 20] for index in range(10))
    assert all(len(turn.text.split()) == 6 for split in SPLITS for turn in data.corpus[split].turns)
    assert {task.score for task in data.tasks} == {"f1_macro"}
    assert [len(task.classes) for task in Memotion(str(tmp_path), competition=("C",)).tasks] == [4, 4, 4, 2]
    with pytest.raises(UserError, match="kaggle"):
        Memotion().corpus["train"]


def test_memotion_official_test_set(tmp_path):
    data = Memotion(str(made_up.memotion(tmp_path, official_test=True)))
    meme = targets(data, "test")["two.png"]
    assert (meme.text, meme.vision) == ("a dog", str(tmp_path / "2000_data" / "two.png"))
    names = ("sentiment", "humour", "humour_grade", "sarcasm", "offence_grade", "motivation")
    assert [meme.labels[name] for name in names] == [
        "negative",
        "funny",
        "hilarious",
        "not_sarcastic",
        "very_offensive",
        "not_motivational",
    ]
    assert len(data.corpus["train"]) + len(data.corpus["val"]) == 40


def test_joint_removes_overlap_and_matches_classes_by_name(tmp_path, tiny, capsys):
    shared, context = "Nobody told me about the other train", "You ate the whole cake again today"
    made_up.meld(tmp_path / "meld", texts={"train": [shared.upper() + "!", "Yeah."], "test": [context]})
    path = made_up.mustard(tmp_path / "mustard", texts=[shared, *["x"] * 4, "Yeah."]) / "sarcasm_data.json"
    path.write_text(
        path.read_text().replace('"context": ["', f'"context": ["{context}", "').replace('["CY"', '["CY", "CY"')
    )
    made_up.memotion(tmp_path / "memotion")
    data = Joint({"meld": MELD(), "mustard": MUStARD()}, str(tmp_path), weights={"mustard": 2})
    texts = {turn.text for turn in data.corpus["train"].turns}
    assert "Yeah." in texts
    assert not {shared.upper() + "!", context} & texts
    emotion = next(task for task in data.tasks if task.name == "emotion")
    assert data.corpus.allowed(emotion, "train").sum(1).tolist() == [7, 9] and len(emotion.classes) == 9
    sources = [int(batch.source[start]) for batch in data.train_dataloader() for start in batch.offsets[:-1]]
    assert (sources.count(0), sources.count(1)) == (12, 2 * len(data.sets["mustard"].read("train")))

    metrics = fit(
        tmp_path / "run", "--config", "joint", "--config", tiny, "--data.root", tmp_path, "--trainer.max_epochs", 1
    )
    assert "removed 1 of meld's training turns, which mustard" in capsys.readouterr().err
    assert (
        metrics["test/meld/emotion/count"] + metrics["test/mustard/emotion/count"]
        == metrics["test/emotion/count"]
        == 18
    )
    assert "test/memotion/sarcasm/f1_macro" in metrics


def test_real_meld_and_its_older_copy(real_data):
    new, old = MELD(str(real_data / "meld")), MELD(str(real_data / "meld_archive_csv"))
    assert [len(new.corpus[name].turns) for name in SPLITS] == [9989, 1109, 2610]
    assert [
        sum(a.text != b.text for a, b in zip(new.corpus[name].turns, old.corpus[name].turns, strict=True))
        for name in SPLITS
    ] == [1, 0, 0]


def test_real_mustard(real_data):
    root = str(real_data / "mustard")
    items = [turn for fold in range(5) for turn in targets(MUStARD(root, fold=fold), "test").values()]
    assert len({turn.id for turn in items}) == 690
    assert all(len(turn.labels) == 3 for turn in items)
    assert len(MUStARD(root, split="speaker-independent").corpus["test"]) == 356


def test_real_memotion(real_data):
    data = Memotion(str(real_data / "memotion"))
    assert sum(len(data.corpus[name]) for name in SPLITS) == 6992


def test_a_sorted_copy_of_mustard_is_refused(real_data, tmp_path):
    items = json.loads((real_data / "mustard/sarcasm_data.json").read_bytes())
    (tmp_path / "sarcasm_data.json").write_text(json.dumps(items, sort_keys=True))
    with pytest.raises(UserError, match="reordered"):
        MUStARD(str(tmp_path)).read("test")
