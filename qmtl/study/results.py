"""A study's results: each model's scores beside the baselines', and their paired differences from the first."""

from dataclasses import dataclass
from statistics import median

from qmtl import files
from qmtl.report.tables import SCORES, Table, latex, write_csv
from qmtl.scoring import baselines
from qmtl.scoring.statistics import Samples, resample
from qmtl.study.runner import Study


@dataclass
class Results:
    study: Study
    samples: dict[str, dict[str, Samples]]  # by model, then by "task/score"
    headlines: list[tuple[str, str]]  # each task, and the score that it is judged by

    @classmethod
    def of(cls, study: Study) -> "Results":
        samples = {arm.name: resample(study.predictions(arm)) for arm in study.active_arms}
        for name in baselines.applicable(study.data(study.arms[0], study.folds[0]), study.baselines):
            samples[f"{name} (baseline)"] = resample(study.baseline_predictions(name))
        parts = study.predictions(study.arms[0])[0][0].headline_parts()
        return cls(study, samples, [(part.name, part.score) for part in parts])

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
        data = [study.data(study.arms[0], fold) for fold in study.folds]
        left_out = sum(int(one.split(study.split).left_out.max()) for one in data)
        overlap = (
            f" {left_out:,} items that the starting model trained on are left out: this is not the official benchmark."
            if left_out
            else ""
        )
        return (
            f"Scores on {data[0].name}'s {study.split} split, from {', '.join(data[0].modalities)}: "
            "mean ± standard deviation "
            f"over {len(study.seeds)} seed{'s' * (len(study.seeds) > 1)}{folds}. The 95% intervals {spread}.{overlap}"
        )

    def scores(self) -> Table:
        def cell(samples: Samples | None) -> str:
            if samples is None:
                return ""
            return f"{100 * samples.mean:.1f}" + ("" if samples.spread is None else f" ± {100 * samples.spread:.1f}")

        seconds = {arm.name: f"{median(self.study.epoch_seconds(arm)):.2f}" for arm in self.study.active_arms}
        rows = [
            [
                name,
                *(cell(found.get(f"{task}/{score}")) for task, score in self.headlines),
                f"{found['nll'].mean:.3f}",
                seconds.get(name, ""),
            ]
            for name, found in self.samples.items()
        ]
        rows += [[name, *["not applicable"] * len(self.headlines), "", ""] for name in self.study.not_applicable]
        return ["model", *(f"{task} ({SCORES[score]})" for task, score in self.headlines), "NLL", "s/epoch"], rows

    def differences(self) -> Table:
        def cell(found: dict[str, Samples], key: str) -> str:
            if key not in found:
                return ""
            gap = self.samples[self.reference][key].minus(found[key])
            return f"{100 * gap.estimate:+.1f} [{100 * gap.low:+.1f}, {100 * gap.high:+.1f}]"

        others = {name: found for name, found in self.samples.items() if name != self.reference}
        rows = [
            [name, *(cell(found, f"{task}/{score}") for task, score in self.headlines)]
            for name, found in others.items()
        ]
        return [f"{self.reference} minus", *(task for task, _ in self.headlines)], rows

    def choices(self) -> Table:
        study = self.study
        pairs = [(arm, fold) for arm in study.active_arms for fold in study.folds] if study.grid else []
        rows = [[arm.name, "" if fold is None else str(fold), " ".join(study.chosen(arm, fold))] for arm, fold in pairs]
        return ["model", "fold", "chosen on validation"], rows

    def save(self) -> None:
        rows: list[list[object]] = []
        for name, found in self.samples.items():
            for key, samples in found.items():
                task, _, score = key.rpartition("/")
                compared = name != self.reference and key in self.samples[self.reference]
                gap = self.samples[self.reference][key].minus(samples) if compared else (None, None, None)
                rows.append(
                    [
                        name,
                        self.study.split,
                        task or "all",
                        score,
                        samples.mean,
                        samples.spread,
                        len(samples.values),
                        *gap,
                    ]
                )
        header = ["model", "split", "task", "score", "mean", "std", "seeds", "first_model_minus_this", "low", "high"]
        write_csv(self.study.out / "results.csv", header, rows)
        files.write(
            self.study.out / "results.tex",
            "\n".join(latex(table) for table in (self.scores(), self.differences()) if table[1]),
        )
