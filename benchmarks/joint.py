"""What joint heads are worth, on validation and test data: not a timing, but too slow for the tests."""

import numpy as np
import torch

import qmtl
from benchmarks.common import data_root, scratch
from qmtl import console
from qmtl.saving.format import SavedModel
from qmtl.tasks.joint import pair_counts

MODELS = ["classical", "shared-basis", "independent-heads"]


def study_of(recipe, compare, **settings):
    data = {"root": data_root(recipe), "modalities": ["text"]}
    with console.quiet():
        return qmtl.study(
            recipe, data=data, seeds=3, compare=compare, baselines=[], report=False, out=scratch(), **settings
        ).study


def show(name, rows):
    cells = (
        f"{key} {np.mean([row[key] for row in rows]):.3f} ± {np.std([row[key] for row in rows], ddof=1):.3f}"
        for key in rows[0]
    )
    print(f"{name:<20}", "  ".join(cells), flush=True)


def meld():
    study = study_of("meld", MODELS, test=False)
    corpus = study.data(study.arms[0], None).corpus
    never = pair_counts(*corpus.tasks, corpus["train"].targets) == 0
    keys = ["sentiment/f1_weighted", "emotion/f1_weighted", "joint_nll", "sentiment/ece", "emotion/ece"]
    for arm in study.arms:
        rows = [{key: metrics[f"val/{key}"] for key in keys} for metrics in study.metrics(arm)]
        for row, predictions in zip(rows, study.predictions(arm)[0], strict=True):
            row["impossible"] = never[*predictions.decisions.values()].mean()
        show(arm.name, rows)


@torch.no_grad()
def given_sarcasm(folder, test):
    """Sentiment on a fold's test items, without and with their true sarcasm labels."""
    saved, batch = SavedModel.read(folder), test.batch(np.arange(len(test.split))).to("cpu")
    model, known = saved.restore(), batch.labels["sentiment"] >= 0
    outputs, labels = (
        model.arrays(model(batch), known),
        {task: found[known].numpy() for task, found in batch.labels.items()},
    )
    scores = {}
    for name, given in {"alone": {}, "given": {"sarcasm": labels["sarcasm"]}}.items():
        answers = saved.calibration.interpret(saved.spec.tasks, outputs, given)
        found = model.tasks["sentiment"].evaluate(
            labels["sentiment"], answers.values["sentiment"], answers.decisions["sentiment"]
        )
        scores |= {f"{key} {name}": found[key] for key in ("f1_weighted", "nll")}
    return scores


def mustard():
    study = study_of("mustard", MODELS[:1])
    for arm in study.arms:
        tests = {fold: study.data(arm, fold).encoded["test"] for fold in study.folds}
        found = [[given_sarcasm(study.folder(arm, fold, seed), tests[fold]) for fold in tests] for seed in study.seeds]
        show(arm.name, [{key: np.mean([fold[key] for fold in folds]) for key in folds[0]} for folds in found])


def main():
    meld()
    mustard()
