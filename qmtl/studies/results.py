"""A study's results: each model's scores beside the baselines', and their paired differences from the first."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from statistics import median

import numpy as np

from qmtl import files
from qmtl.evaluation import baselines
from qmtl.evaluation.statistics import Samples, few_conversations, resample
from qmtl.report.charts import Chart, ranges
from qmtl.report.pages import write_page
from qmtl.report.tables import Table, latex, latex_text, plain_text, write_csv
from qmtl.studies.incompatibility import Verdict, verdict_charts, verdict_tables, write_verdicts
from qmtl.studies.study import Study
from qmtl.tasks.scores import SCORES

_DRAWN = 12  # tasks


def conclude(study: Study) -> Results | None:
    """Run this process's share of the study. If that leaves nothing to run, write the results."""
    if not study.run():
        return None
    with files.locked(study.out / "locks" / "results"):
        results = Results.of(study)
        results.save()
    return results


@dataclass(repr=False)
class Results:
    """Printing it gives the tables. `samples[model][key].mean` and `.spread` give the numbers."""

    study: Study
    samples: dict[str, dict[str, Samples]]  # by model, then by "task/score"
    headlines: list[tuple[str, str]]  # each task, and the score that it is judged by
    absent: list[tuple[str, str]]  # each task and class of which some fold has no item

    @classmethod
    def of(cls, study: Study) -> Results:
        samples = {arm.name: resample(study.predictions(arm)) for arm in study.active_arms}
        for name in baselines.applicable(study.data(study.arms[0], study.folds[0]), study.baselines):
            samples[f"{name} (baseline)"] = resample(study.baseline_predictions(name))
        parts = [part for seeds in study.predictions(study.arms[0]) for part in seeds[0].headline_parts]
        headlines = dict.fromkeys((part.name, part.score) for part in parts)
        absent = dict.fromkeys((part.name, name) for part in parts for name in part.absent_classes())
        return cls(study, samples, list(headlines), list(absent))

    def __repr__(self) -> str:
        return "\n".join([*map(plain_text, self.tables().values()), self.method, *map(str, self.verdicts)])

    @cached_property
    def verdicts(self) -> list[Verdict]:
        return [Verdict.of(self.study, self.samples, dim) for dim in self.study.dims]

    def tables(self) -> dict[str, Table]:
        compared = verdict_tables(self.verdicts) if self.verdicts else {"Paired differences": self.differences()}
        tables = {"Scores": self.scores(), **compared, "Settings": self.choices()}
        return {title: table for title, table in tables.items() if table[1]}

    @property
    def reference(self) -> str:
        return self.study.arms[0].name

    @property
    def method(self) -> str:
        study = self.study
        folds = f", each averaged over {len(study.folds)} folds" if len(study.folds) > 1 else ""
        spread = (
            "resample conversations, and count the spread over seeds"
            if len(study.seeds) > 1
            else "resample conversations only"
        )
        data = [study.data(study.arms[0], fold).corpus for fold in study.folds]
        left_out = sum(max(one[study.split].left_out.values(), default=0) for one in data)
        overlap = (
            f" {left_out:,} items that the starting model trained on are left out: this is not the official benchmark."
            if left_out
            else ""
        )
        return (
            f"Scores on {data[0].name}'s {study.split} split, from {', '.join(data[0].modalities)}: "
            "mean ± standard deviation "
            f"over {len(study.seeds)} seed{'s' * (len(study.seeds) > 1)}{folds}. The 95% intervals {spread}.{overlap}"
            + few_conversations(self.samples[self.reference]["nll"].conversations)
            + self._absent_classes()
        )

    @property
    def _titles(self) -> list[str]:
        return [f"{task} ({SCORES[score].title})" for task, score in self.headlines]

    def _absent_classes(self) -> str:
        absent = ", ".join(f"{task}'s {name}" for task, name in self.absent[:12])
        return absent and f" {'Some folds have' if len(self.study.folds) > 1 else 'The split has'} no item of {absent}."

    def scores(self) -> Table:
        def cell(found: dict[str, Samples], key: str) -> str:
            if key not in found:
                return ""
            show, spread = SCORES[key.rpartition("/")[2]].show, found[key].spread
            return show(found[key].mean) + ("" if spread is None else f" ± {show(spread)}")

        likelihoods = [key for key in ("nll", "joint_nll") if key in self.samples[self.reference]]
        seconds = {arm.name: f"{median(self.study.epoch_seconds(arm)):.2f}" for arm in self.study.active_arms}
        rows = [
            [
                name,
                *(cell(found, f"{task}/{score}") for task, score in self.headlines),
                *(f"{found[key].mean:.3f}" if key in found else "" for key in likelihoods),
                seconds.get(name, ""),
            ]
            for name, found in self.samples.items()
        ]
        rows += [
            [name, *["not applicable"] * len(self.headlines), *[""] * (len(likelihoods) + 1)]
            for name in self.study.not_applicable
        ]
        return ["model", *self._titles, *(SCORES[key].title for key in likelihoods), "s/epoch"], rows

    def differences(self) -> Table:
        def cell(found: dict[str, Samples], key: str) -> str:
            if key not in found:
                return ""
            return self.samples[self.reference][key].minus(found[key]).show(SCORES[key.rpartition("/")[2]])

        others = {name: found for name, found in self.samples.items() if name != self.reference}
        rows = [
            [name, *(cell(found, f"{task}/{score}") for task, score in self.headlines)]
            for name, found in others.items()
        ]
        return [f"{self.reference} minus", *self._titles], rows

    def choices(self) -> Table:
        study = self.study
        folded, rows = len(study.folds) > 1, []
        for arm, fold in product(study.active_arms, study.folds) if study.grid else ():
            flags = " ".join(f"--{key}={value}" for key, value in study.chosen(arm, fold).items())
            rows.append([arm.name, *[str(fold)] * folded, flags])
        return ["model", *["fold"] * folded, "chosen on validation"], rows

    def charts(self) -> list[Chart]:
        if self.verdicts:
            return verdict_charts(self.verdicts)
        charts = []
        for task, score in self.headlines[:_DRAWN]:
            key, title, scale = f"{task}/{score}", SCORES[score].title, 100 if SCORES[score].is_share else 1
            found = {name: own[key] for name, own in self.samples.items() if key in own}
            spreads = [scale * (one.mean + (one.spread or 0) * np.array([0, -1, 1])) for one in found.values()]
            charts.append(ranges(f"Scores: {task}", f"{title}, ± one standard deviation", list(found), {"": spreads}))
            first = found.pop(self.reference)
            if gaps := [scale * np.array(first.minus(other)) for other in found.values()]:
                heading, label = f"Differences: {task}", f"{self.reference}'s {title} minus theirs, with 95% intervals"
                charts.append(ranges(heading, label, list(found), {"": gaps}, zero=True))
        return charts

    def save(self) -> None:
        study, tables = self.study, self.tables()
        header = ["model", "split", "task", "score", "mean", "std", "seeds", "first_model_minus_this", "low", "high"]
        write_csv(study.out / "results.csv", header, self._rows())
        sentences = (f"{latex_text(str(verdict))}\n" for verdict in self.verdicts)
        files.write(study.out / "results.tex", "\n".join([*map(latex, tables.values()), *sentences]))
        if self.verdicts:
            write_verdicts(self.verdicts, study.out / "verdicts.csv")
        runs = [study.folder(*run).name for run in study.runs if (study.folder(*run) / "report.html").exists()]
        charts = {"results": self.charts() if study.config.settings["report"] else []}
        write_page(
            "study.html", study.out, charts, method=self.method, tables=tables, verdicts=self.verdicts, runs=runs
        )

    def _rows(self) -> Iterator[list[object]]:
        first = self.samples[self.reference]
        for name, found in self.samples.items():
            for key, samples in found.items():
                task, _, score = key.rpartition("/")
                gap = first[key].minus(samples) if found is not first and key in first else (None, None, None)
                yield [
                    name,
                    self.study.split,
                    task or "all",
                    score,
                    samples.mean,
                    samples.spread,
                    len(samples.values),
                    *gap,
                ]
