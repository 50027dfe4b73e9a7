"""Simple models, fitted to the same splits and scored by the same code. Settings are chosen on validation."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from qmtl.data.batch import NO_LABEL
from qmtl.data.schema import SplitName, Task
from qmtl.data.split import Split
from qmtl.datamodule import ConversationData
from qmtl.metrics import confusion_matrix, confusion_scores
from qmtl.scoring.predictions import Predictions, class_masks

INSTANT = ("majority", "speaker")
STANDARD = (*INSTANT, "tfidf", "probe")
ALL = (*STANDARD, "lexicon", "naive-bayes", "svm")

Inputs = Mapping[SplitName, Any]  # a matrix for each split, with a row for each turn
Candidate = Callable[[Any], np.ndarray]  # from such a matrix to logits


def applicable(data: ConversationData, names: Iterable[str]) -> list[str]:
    train = data.split("train")
    possible = {"majority": True, "speaker": (train.speaker >= 0).any(), "probe": not data.encoders.tuned}
    return [name for name in names if possible.get(name, "text" in data.modalities)]


def predict(name: str, data: ConversationData, wanted: Collection[SplitName]) -> dict[SplitName, Predictions]:
    splits = {split: data.split(split) for split in ("train", "val", *wanted)}
    inputs = _inputs(name, splits)
    logits: dict[SplitName, dict[str, np.ndarray]] = {split: {} for split in wanted}
    for column, task in enumerate(data.tasks):
        labels, val = splits["train"].labels[:, column], splits["val"].labels[:, column]
        allowed = class_masks(data, task)[splits["val"].source]
        candidates = _candidates(name, inputs["train"][labels != NO_LABEL], labels[labels != NO_LABEL], task)
        merits = [_score(task, val, np.where(allowed, candidate(inputs["val"]), -np.inf)) for candidate in candidates]
        best = candidates[merits.index(max(merits))]
        for split in wanted:
            logits[split][task.name] = best(inputs[split]).astype(np.float32)
    predictions = {split: Predictions(data, split, logits[split]) for split in wanted}
    temperatures = predictions["val"].fit_temperatures()
    return {split: found.calibrated(temperatures) for split, found in predictions.items()}


def _score(task: Task, labels: np.ndarray, logits: np.ndarray) -> float:
    known = labels != NO_LABEL
    confusion = confusion_matrix(labels[known], logits[known].argmax(1), len(task.classes))
    return float(confusion_scores(confusion)[task.score])


def _inputs(name: str, splits: Mapping[SplitName, Split]) -> Inputs:
    if name in ("majority", "speaker", "lexicon"):
        group_of = _lexicon_rule() if name == "lexicon" else lambda turn: turn.speaker.casefold() * (name == "speaker")
        groups = {split: [(turn.source, group_of(turn)) for turn in found.turns] for split, found in splits.items()}
        numbers = {group: number for number, group in enumerate(dict.fromkeys(groups["train"]))}
        return {split: np.array([numbers.get(group, -1) for group in found]) for split, found in groups.items()}
    if name == "probe":
        from sklearn.preprocessing import StandardScaler

        def features(split: Split) -> np.ndarray:
            return np.hstack([vectors.dense(np.arange(len(split.turns))) for vectors in split.features.values()])

        scaler = StandardScaler().fit(features(splits["train"]))
        return {split: scaler.transform(features(found)) for split, found in splits.items()}
    from sklearn.feature_extraction.text import TfidfVectorizer

    texts = {split: [turn.text for turn in found.turns] for split, found in splits.items()}
    words = TfidfVectorizer(
        ngram_range=(1, 2),
        token_pattern=r"\w+|[!?]",
        sublinear_tf=True,
        min_df=1 + (len(texts["train"]) > 1000),
        dtype=np.float32,
    )
    words.fit(texts["train"])
    return {split: words.transform(found) for split, found in texts.items()}


def _lexicon_rule() -> Callable[[Any], Any]:
    """VADER's own rule: positive, neutral or negative. Each verdict then stands for its commonest class."""
    from vaderSentiment.vaderSentiment import SentimentIntensityAnalyzer

    polarity = SentimentIntensityAnalyzer().polarity_scores
    return lambda turn: int(np.digitize(polarity(turn.text[:2000])["compound"], (-0.05, 0.05)))


def _candidates(name: str, inputs: Any, labels: np.ndarray, task: Task) -> Sequence[Candidate]:
    classes = len(task.classes)
    prior = (np.bincount(labels, minlength=classes) + 0.5) / (len(labels) + classes / 2)
    if len(set(labels.tolist())) < 2:
        return [lambda rows: np.log(prior)[None].repeat(rows.shape[0], 0)]
    # F1 rewards rare classes, so a baseline may discount the prior, as the networks' class weights do.
    discounts = (0,) if name == "majority" else (0, 0.25, 0.5, 1)
    fitted = (
        [_counts(inputs, labels, prior)]
        if name in ("majority", "speaker", "lexicon")
        else _linear(name, inputs, labels, classes)
    )
    return [
        lambda rows, model=model, discount=discount: model(rows) - discount * np.log(prior)
        for model in fitted
        for discount in discounts
    ]


def _counts(groups: np.ndarray, labels: np.ndarray, prior: np.ndarray) -> Candidate:
    table = np.tile(prior, (groups.max() + 2, 1))  # the last row serves groups that training never saw
    np.add.at(table, (groups, labels), 1)
    return lambda rows: np.log(table[np.where(rows < len(table), rows, -1)])


def _linear(name: str, inputs: Any, labels: np.ndarray, classes: int) -> list[Candidate]:
    import warnings

    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression
    from sklearn.naive_bayes import MultinomialNB
    from sklearn.svm import LinearSVC

    models = {
        "probe": [LogisticRegression(C=strength, tol=1e-3, max_iter=300) for strength in (0.001, 0.01, 0.1)],
        "tfidf": [LogisticRegression(C=strength, tol=3e-4, max_iter=300) for strength in (1, 4, 16)],
        "naive-bayes": [MultinomialNB(alpha=smoothing) for smoothing in (0.03, 0.1, 0.3)],
        "svm": [LinearSVC(C=strength, random_state=0) for strength in (0.1, 0.3, 1)],
    }[name]

    def logits(model: Any) -> Candidate:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            model.fit(inputs, labels)

        def candidate(rows: Any) -> np.ndarray:
            found = model.predict_log_proba(rows) if name == "naive-bayes" else model.decision_function(rows)
            found = np.stack([-found, found], 1) / 2 if found.ndim == 1 else found
            full = (found.min(1, keepdims=True) - 20).repeat(classes, 1)  # for classes that training never saw
            full[:, model.classes_] = found
            return full

        return candidate

    return list(map(logits, models))
