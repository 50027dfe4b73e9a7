"""Simple models, fitted to the same splits and scored by the same code. Settings are chosen on validation."""

import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import numpy as np

from qmtl.data.corpus import Corpus
from qmtl.data.schema import SplitName, Task
from qmtl.datamodule import CorpusData
from qmtl.evaluation.evaluation import Evaluation
from qmtl.evaluation.predictions import Predictions
from qmtl.tasks.calibration import Leanings, Outputs

INSTANT = ("majority", "speaker")
STANDARD = (*INSTANT, "tfidf", "probe")
ALL = (*STANDARD, "lexicon", "naive-bayes", "svm")

Inputs = Mapping[SplitName, Any]  # a matrix for each split, with a row for each turn
Candidate = Callable[[Any], np.ndarray]  # from such a matrix to a task's outputs
_COUNTING = ("majority", "speaker", "lexicon")


def applicable(data: CorpusData, names: Iterable[str]) -> list[str]:
    corpus = data.corpus
    possible = {"majority": True, "speaker": (corpus["train"].speaker >= 0).any(), "probe": not data.encoders.tuned}
    if any(task.continuous for task in corpus.tasks):
        possible["naive-bayes"] = False
    return [name for name in names if possible.get(name, "text" in corpus.modalities)]


def predict(name: str, data: CorpusData, wanted: Collection[SplitName]) -> dict[SplitName, Predictions]:
    """Each baseline is calibrated, and given a rule for its decisions, just as a network is."""
    corpus, inputs = data.corpus, _inputs(name, data, {"train", "val", *wanted})
    leanings = None if name == "majority" else Leanings()
    tasks = [task.fitted(corpus["train"].known_targets(task)) for task in corpus.tasks]

    def evaluation(split: SplitName, chosen: Mapping[str, Candidate]) -> Evaluation:
        outputs = Outputs({task: candidate(inputs[split]).astype(float) for task, candidate in chosen.items()})
        own = [task for task in tasks if task.name in chosen]
        return Evaluation(corpus, split, own, np.arange(len(corpus[split].turns)), outputs)

    def merit(task: Task, candidate: Candidate) -> float:
        found = evaluation("val", {task.name: candidate})
        return found.predictions(found.calibration(leanings)).scores().get("val/score", 0)

    best = {}
    for task in tasks:
        known, targets = task.known(corpus["train"].targets[task.name]), corpus["train"].known_targets(task)
        candidates = _candidates(name, inputs["train"][known], targets, task)
        merits = [merit(task, candidate) for candidate in candidates] if len(candidates) > 1 else [0]
        best[task.name] = candidates[int(np.argmax(merits))]
    calibration = evaluation("val", best).calibration(leanings)
    return {split: evaluation(split, best).predictions(calibration) for split in wanted}


def _inputs(name: str, data: CorpusData, names: Collection[SplitName]) -> Inputs:
    if name in _COUNTING:
        return _groups(name, data.corpus, names)
    if name == "probe":
        from sklearn.preprocessing import StandardScaler

        def features(split: SplitName) -> np.ndarray:
            rows = np.arange(len(data.corpus[split].turns))
            return np.hstack([stream.means(rows) for stream in data.encoded[split].streams.values()])

        scaler = StandardScaler().fit(features("train"))
        return {split: np.nan_to_num(scaler.transform(features(split)), copy=False) for split in names}
    from sklearn.feature_extraction.text import TfidfVectorizer

    texts = {split: [turn.text for turn in data.corpus[split].turns] for split in names}
    words = TfidfVectorizer(
        ngram_range=(1, 2),
        token_pattern=r"\w+|[!?]",
        sublinear_tf=True,
        min_df=1 + (len(texts["train"]) > 1000),
        dtype=np.float32,
    )
    words.fit(texts["train"])
    return {split: words.transform(found) for split, found in texts.items()}


def _groups(name: str, corpus: Corpus, names: Collection[SplitName]) -> Inputs:
    group_of = _lexicon_rule() if name == "lexicon" else lambda turn: turn.speaker.casefold() * (name == "speaker")
    groups = {split: [(turn.source, group_of(turn)) for turn in corpus[split].turns] for split in names}
    numbers = {group: number for number, group in enumerate(dict.fromkeys(groups["train"]))}
    return {split: np.array([numbers.get(group, -1) for group in found]) for split, found in groups.items()}


def _lexicon_rule() -> Callable[[Any], Any]:
    """VADER's own rule: positive, neutral or negative. Each verdict then stands for its commonest class."""
    from vaderSentiment.vaderSentiment import SentimentIntensityAnalyzer

    polarity = SentimentIntensityAnalyzer().polarity_scores
    return lambda turn: int(np.digitize(polarity(turn.text[:2000])["compound"], (-0.05, 0.05)))


def _candidates(name: str, inputs: Any, targets: np.ndarray, task: Task) -> list[Candidate]:
    signals = task.signals(targets)
    if name in _COUNTING:
        return [_group_means(inputs, signals, task)]
    if task.continuous:
        from sklearn.linear_model import Ridge

        strengths = (100, 1000, 10_000) if name == "probe" else (0.3, 1, 3, 10)
        return [_regressor(Ridge(strength).fit(inputs, signals[:, 0]), task) for strength in strengths]
    if task.exclusive:
        return [_classifier(model, inputs, targets, task.width) for model in _classifiers(name)]

    def one_for_each_class(index: int) -> Candidate:
        columns = [_classifier(_classifiers(name)[index], inputs, column, 2) for column in signals.T]
        return lambda rows: np.hstack([np.diff(column(rows)) for column in columns])

    return list(map(one_for_each_class, range(len(_classifiers(name)))))


def _group_means(groups: np.ndarray, signals: np.ndarray, task: Task) -> Candidate:
    """Each group's mean, with the overall mean counted as one more member."""
    prior = signals.mean(0) if task.continuous else (signals.sum(0) + 0.5) / (len(signals) + task.width / 2)
    sums = np.tile(prior, (groups.max() + 2, 1))  # the last row serves groups that training never saw
    np.add.at(sums, groups, signals)
    table = task.outputs_from(sums / (1 + np.bincount(groups, minlength=len(sums)))[:, None])
    return lambda rows: table[np.where(rows < len(table), rows, -1)]


def _regressor(model: Any, task: Task) -> Candidate:
    return lambda rows: task.outputs_from(model.predict(rows)[:, None])


def _classifiers(name: str) -> list[Any]:
    from sklearn.linear_model import LogisticRegression
    from sklearn.naive_bayes import MultinomialNB
    from sklearn.svm import LinearSVC

    return {
        "probe": [LogisticRegression(alpha=penalty, tol=1e-3, max_iter=300) for penalty in (1000, 100, 10)],
        "tfidf": [LogisticRegression(alpha=penalty, tol=3e-4, max_iter=300) for penalty in (1, 1 / 4, 1 / 16)],
        "naive-bayes": [MultinomialNB(alpha=smoothing) for smoothing in (0.03, 0.1, 0.3)],
        "svm": [LinearSVC(C=strength, random_state=0) for strength in (0.1, 0.3, 1)],
    }[name]


def _classifier(model: Any, inputs: Any, labels: np.ndarray, classes: int) -> Candidate:
    from sklearn.exceptions import ConvergenceWarning

    if (labels == labels[0]).all():
        return lambda rows: np.tile(np.where(np.arange(classes) == labels[0], 0.0, -20), (rows.shape[0], 1))
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        model.fit(inputs, labels)

    def logits(rows: Any) -> np.ndarray:
        found = model.decision_function(rows) if hasattr(model, "decision_function") else model.predict_log_proba(rows)
        found = np.stack([-found, found], 1) / 2 if found.ndim == 1 else found
        full = (found.min(1, keepdims=True) - 20).repeat(classes, 1)  # for classes that training never saw
        full[:, model.classes_] = found
        return full

    return logits
