"""`qmtl study`."""

import argparse
import re
from pathlib import Path

from filelock import FileLock

from qmtl import console, files
from qmtl.cli.config import JobParser
from qmtl.cli.recipes import read_recipe, take_recipes
from qmtl.errors import UserError
from qmtl.models import QPM
from qmtl.report.charts import templates
from qmtl.report.tables import write_csv
from qmtl.scoring import baselines
from qmtl.study.incompatibility import Verdict, incompatibility_arms, verdict_table
from qmtl.study.results import Results
from qmtl.study.runner import Arm, Study
from qmtl.training.run_folder import flatten


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "qmtl study",
        description="Compare recipes over seeds and folds, beside baselines. Other options are `qmtl fit`'s.",
        allow_abbrev=False,
    )
    parser.add_argument("--out", help="the study's folder; the same command resumes it")
    parser.add_argument("--seeds", type=int, default=3, help="how many, counting from --seed_everything (default: 3)")
    parser.add_argument(
        "--compare",
        nargs="+",
        action="extend",
        default=[],
        metavar="RECIPE",
        help="each is added to --config, as another model",
    )
    parser.add_argument(
        "--grid", action="append", default=[], metavar="KEY=A,B", help="a setting to choose on validation data; repeats"
    )
    parser.add_argument(
        "--baselines", nargs="*", choices=baselines.ALL, help=f"default: {' '.join(baselines.STANDARD)}"
    )
    parser.add_argument(
        "--finetune", metavar="MODEL", help="compare fine-tuning MODEL with training its architecture from scratch"
    )
    parser.add_argument(
        "--incompatibility", action="store_true", help="test whether separate bases help held-out likelihood"
    )
    parser.add_argument(
        "--dims", nargs="+", type=int, default=[4, 16, 64], help="the state dimensions for that test (default: 4 16 64)"
    )
    return parser


def parse_study(arguments: list[str]) -> Study:
    options, shared = _parser().parse_known_args(arguments)
    if options.seeds < 1 + options.incompatibility or min(options.dims) < 2:
        raise UserError("--seeds must be at least 1, or 2 for a verdict, and each of --dims at least 2")
    if options.incompatibility + bool(options.compare) + bool(options.finetune) > 1:
        raise UserError("--compare, --finetune and --incompatibility are separate studies: give one")
    parser = JobParser("study")
    shared = [
        "--trainer.enable_progress_bar=false",
        *shared,
        *([f"--leave_out={options.finetune}"] if options.finetune else []),
    ]
    first = parser.job(shared, start=options.finetune)
    if first.trainer_options["devices"] not in ("auto", 1, "1") or first.trainer_options["num_nodes"] > 1:
        raise UserError(
            "each of a study's runs takes one device. To use more, queue it with `qmtl submit`, or start it twice"
        )
    out = Path(options.out or f"{first.out}-study").expanduser()
    shared.append(f"--wandb.group={first.wandb.group or out.name}")

    if options.incompatibility:
        if len(first.data.tasks) < 2 or not isinstance(first.module.network, QPM):
            raise UserError("--incompatibility needs QPM, and at least two tasks")
        arms = incompatibility_arms(options.dims, max(first.data.tasks, key=lambda task: len(task.classes)).name)
    elif options.finetune:
        arms = [Arm("fine-tuned"), Arm("from scratch", ["--init=null"])]
    else:
        arms = [
            Arm(type(first.module.network).__name__),
            *(Arm(Path(name).stem, [f"--config={name}"]) for name in options.compare),
        ]
    recipes, flags = take_recipes(shared)
    given = [*(key for name in recipes for layer in read_recipe(name) for key in flatten(layer)), *flags]
    one_fold = any(re.match(r"(--)?data\.(init_args\.)?fold\b", key) for key in given)
    usual_baselines = () if options.incompatibility else baselines.STANDARD
    return Study(
        make_job=lambda further: parser.job([*shared, *further], start=options.finetune),
        arms=arms,
        seeds=range(first.data.seed, first.data.seed + options.seeds),
        folds=[None] if one_fold or first.data.folds == 1 else range(first.data.folds),
        grid=dict(map(_grid_axis, options.grid)),
        baselines=usual_baselines if options.baselines is None else options.baselines,
        out=out,
        dims=options.dims if options.incompatibility else (),
    )


def _grid_axis(text: str) -> tuple[str, list[str]]:
    key, _, values = text.partition("=")
    if not key or not values:
        raise UserError(f"--grid {text}: write it as model.learning_rate=0.001,0.003")
    return key.lstrip("-"), re.split(r",(?![^\[{]*[\]}])", values)  # a comma inside a list belongs to the list


def study_command(arguments: list[str]) -> None:
    study = parse_study(arguments)
    if not study.run():
        console.say("This task's runs are done. The last task to finish writes the results.")
        return
    with FileLock(study.out / "locks" / "results"):
        results = Results.of(study)
        results.save()
        verdicts = [Verdict.of(results, dim) for dim in study.dims]
        tables = {"Scores": results.scores(), "Settings": results.choices()}
        if verdicts:
            tables["Incompatibility"] = verdict_table(verdicts)
            write_csv(study.out / "verdicts.csv", *tables["Incompatibility"])
        else:
            tables["Paired differences"] = results.differences()
        tables = {title: table for title, table in tables.items() if table[1]}
        runs = [study.folder(*run).name for run in study.runs if (study.folder(*run) / "report.html").exists()]
        page = templates().get_template("study.html")
        files.write(
            study.out / "report.html",
            page.render(title=study.out.name, method=results.method, tables=tables, verdicts=verdicts, runs=runs),
        )
    for table in tables.values():
        console.print_table(*table)
    print("\n".join([results.method, *map(str, verdicts)]))
    console.say(f"The study is in {study.out}")
