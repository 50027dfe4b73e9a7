"""`qmtl submit`: check a job, then queue it on SLURM through slurm/job.sbatch."""

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import yaml

from qmtl import console, files, status
from qmtl.cli.checking import checked
from qmtl.errors import UserError

SUBMITTABLE = ("fit", "finetune", "test", "prepare", "study", "sweep", "predict")
# Options that the template or the checks depend on, and what to use instead.
_TAKEN = {
    "--ntasks": "--tasks-per-node",
    "-n": "--tasks-per-node",
    "--signal": "--grace",
    "--wrap": "--setup",
    "--array": "a study or a sweep",
    "-a": "a study or a sweep",
    "--chdir": "cd",
    "-D": "cd",
    "--gpus": "--gpus-per-node",
    "-G": "--gpus-per-node",
    "--gpus-per-task": "--gpus-per-node",
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "qmtl submit",
        usage="qmtl submit [options] [other sbatch options] -- COMMAND ...",
        description="Check a qmtl command, then queue it on SLURM. Options that are not listed go to sbatch.",
        allow_abbrev=False,
    )
    parser.add_argument("--nodes", "-N", type=int, default=1)
    parser.add_argument("--gpus-per-node", metavar="[TYPE:]COUNT", help="each GPU gets one task")
    parser.add_argument("--tasks-per-node", "--ntasks-per-node", type=int, help="by default, one for each GPU, or 1")
    parser.add_argument("--time", "-t", help="the limit of one attempt; the job requeues until it has finished")
    parser.add_argument("--grace", type=int, default=120, help="seconds before the limit at which the job saves")
    parser.add_argument(
        "--setup",
        action="append",
        default=[],
        metavar="LINE",
        help="a shell line to run first, such as 'module load cuda'",
    )
    parser.add_argument(
        "--program", metavar="WORDS", help="what starts qmtl, such as 'apptainer exec --nv qmtl.sif qmtl'"
    )
    parser.add_argument("--output", "-o", help="the log file; by default, in the run's folder")
    parser.add_argument(
        "--dependency", "-d", metavar="afterok:ID", help="wait for other jobs; what they produce is checked after them"
    )
    parser.add_argument("--at-once", type=int, metavar="N", help="the most runs of a study or a sweep at one time")
    parser.add_argument("--site", metavar="FILE", help="a cluster's own options, in YAML; by default, $QMTL_SITE")
    parser.add_argument("--parsable", action="store_true", help="print only the job's id")
    parser.add_argument("--dry-run", action="store_true", help="check the job, and print it without queueing it")
    return parser


def submit_command(arguments: list[str]) -> None:
    divide = arguments.index("--") if "--" in arguments else len(arguments)
    site = _parser().parse_known_args(arguments[:divide])[0].site or os.environ.get("QMTL_SITE")
    options, passed_on = _parser().parse_known_args([*(_site_options(site) if site else []), *arguments[:divide]])
    command = arguments[divide + 1 :]
    if not command or command[0] not in SUBMITTABLE:
        raise UserError(f"after `--`, give the command to queue: {', '.join(SUBMITTABLE)}")
    for name in (option.partition("=")[0] if option.startswith("--") else option[:2] for option in passed_on):
        if name in _TAKEN:
            raise UserError(f"{name} would conflict with what qmtl sets: use {_TAKEN[name]}")
    if not options.dry_run and not shutil.which("sbatch"):
        raise UserError("sbatch is not on the PATH: run this on a cluster's login node, or pass --dry-run")
    tasks = _tasks_per_node(options, passed_on)
    _check_time(options.time, options.grace)
    folder, array = checked(command, options.nodes, tasks, waits=bool(options.dependency))
    if folder and "--out" not in command:
        command += ["--out", str(folder)]

    pattern = "slurm-%A_%a.out" if array else "slurm-%j.out"
    log = options.output or str((folder or Path()).absolute()).replace("%", "%%") + f"/{pattern}"
    chosen = {
        "nodes": options.nodes,
        "ntasks-per-node": tasks,
        "signal": f"B:USR1@{options.grace}",
        "job-name": f"qmtl-{command[0]}",
        "output": log,
        "time": options.time,
        "gpus-per-node": options.gpus_per_node != "0" and options.gpus_per_node,
        "array": array and f"0-{array - 1}" + (f"%{options.at_once}" if options.at_once else ""),
        "dependency": options.dependency,
        "kill-on-invalid-dep": options.dependency and "yes",  # or it would wait for ever behind a job that failed
    }
    sbatch = ["sbatch", "--parsable", *(f"--{name}={value}" for name, value in chosen.items() if value), *passed_on]
    program = shlex.split(options.program) if options.program else [sys.executable, "-m", "qmtl"]
    script = _script(program, options.setup, command)
    if options.dry_run:
        end = "QMTL_JOB"
        while end in script:
            end += "_"
        print(f"{shlex.join(sbatch)} <<'{end}'\n{script}{end}")
        return
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
    result = subprocess.run(sbatch, input=script, text=True, capture_output=True, check=False)
    if not (job := re.match(r"\d+", result.stdout)):
        raise UserError(f"sbatch did not queue the job: {result.stderr.strip()}")
    log = re.sub("%[%jAa]", lambda match: {"%%": "%", "%a": "*"}.get(match[0], job[0]), log)
    if folder:
        runs = {"runs": array} if array else {}
        status.note(folder, state="queued", job=job[0], log=str(Path(log).absolute()), **runs)
    print(job[0] if options.parsable else f"Submitted job {job[0]}\nLog: {log}")
    if result.stderr.strip():
        console.say(result.stderr.strip())


def _site_options(name: str) -> list[str]:
    try:
        site = yaml.load(Path(name).expanduser().read_bytes(), yaml.BaseLoader)  # all text: 4:00:00 is no number
    except (OSError, yaml.YAMLError) as error:
        raise UserError(f"cannot read the site file {name}: {' '.join(str(error).split())}") from error
    if not isinstance(site, dict):
        raise UserError(f"{name} must hold options, one to a line, as in `partition: gpu`")
    options = []
    for key, values in site.items():
        option = "--" + key.lstrip("-").replace("_", "-")
        for value in values if isinstance(values, list) else [values]:
            if not isinstance(value, str):
                raise UserError(f"{name}: {key} must be text. Put quotes around a line that holds a colon")
            if value.lower() != "false":
                options.append(option if value.lower() in ("true", "") else f"{option}={value}")
    return options


def _script(program: list[str], setup: list[str], command: list[str]) -> str:
    """The template, with the job written into it. Everything but the set-up lines is quoted."""
    marker = "# Site set-up: modules, a virtual environment.\n"
    head, _, tail = (files.shipped("slurm") / "job.sbatch").read_text("utf-8").partition(marker)
    lines = [*setup, f"set -- {shlex.join(command)}"]
    return (
        head.replace("qmtl=(qmtl)", f"qmtl=({shlex.join(program)})")
        + marker
        + "".join(f"{line}\n" for line in lines)
        + tail
    )


def _tasks_per_node(options: argparse.Namespace, passed_on: list[str]) -> int:
    gres = re.search(r".*--gres[= ]\S*?gpu(?::[a-zA-Z][^:,\s]*)?(?::(\d+))?", " ".join(passed_on))
    count = options.gpus_per_node.rpartition(":")[2] if options.gpus_per_node else (gres[1] or "1") if gres else "0"
    if not count.isdecimal():
        raise UserError(f"--gpus-per-node is {options.gpus_per_node!r}: write it as 4 or a100:4")
    gpus = int(count)
    tasks = options.tasks_per_node if options.tasks_per_node is not None else gpus or 1
    if min(tasks, options.nodes) < 1:
        raise UserError("--nodes and --tasks-per-node must be at least 1")
    if gpus and tasks != gpus:
        raise UserError(f"{tasks} tasks do not match {gpus} GPUs on each node: leave out --tasks-per-node")
    return tasks


def _check_time(limit: str | None, grace: int) -> None:
    match = re.fullmatch(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?", limit or "")
    if not match:
        return  # sbatch knows its other forms
    days, *clock = (int(part or 0) for part in match.groups())
    units = (3600, 60, 1) if match[1] or match[4] else (60, 1, 0)
    seconds = 86400 * days + sum(part * unit for part, unit in zip(clock, units, strict=True))
    if 0 < seconds <= grace + 60:  # SLURM may send the signal a minute early
        raise UserError(
            f"--time {limit} leaves no time to work before the job saves: raise it, or lower --grace ({grace} s)"
        )
