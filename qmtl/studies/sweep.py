"""Trials of a W&B sweep. Each is drawn once and kept in the sweep's folder, so that a requeued job resumes it."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

import yaml

from qmtl import cluster, console, files, status
from qmtl.config import RunConfig
from qmtl.errors import UserError
from qmtl.hosting import tidily
from qmtl.jobs.attempt import run_job
from qmtl.jobs.job import Job
from qmtl.training.uploader import CLIENT

_FROM_THE_AGENT = tuple(f"WANDB_{name}" for name in ("ENTITY", "PROJECT", "SWEEP_ID", "RUN_ID", "SWEEP_PARAM_PATH"))


@dataclass
class Sweep:
    name: str  # TEAM/PROJECT/ID
    config: RunConfig  # what every trial shares
    count: int
    out: Path

    def run(self) -> None:
        """This process's share of the trials: all of them or, in a job array, its own."""
        Job(self.config).check_inputs()  # before a trial is drawn and wasted
        status.note_group(self.out, self.count)
        for number in cluster.own_share(range(self.count)):
            folder = self.out / f"trial-{number}"
            with files.locked(folder / ".trial.lock"), tidily():
                if not (folder / "trial.json").exists() and not self._draw(folder):
                    console.say(f"The sweep {self.name} has no more trials")
                    status.note(self.out, runs=len(list(self.out.glob("trial-*/trial.json"))))
                    return
                self._train(folder)

    def _draw(self, folder: Path) -> bool:
        def keep() -> None:
            drawn = yaml.safe_load(Path(os.environ["WANDB_SWEEP_PARAM_PATH"]).read_bytes())
            settings = {name: item["value"] for name, item in drawn.items() if name != "wandb_version"}
            identity = {name: os.environ[name] for name in _FROM_THE_AGENT}
            files.write_json(folder / "trial.json", {"sweep": self.name, "settings": settings, "wandb": identity})

        with tidily():
            os.environ.update(CLIENT | os.environ | {"WANDB_DIR": str(folder.absolute()), "WANDB_SILENT": "true"})
            import wandb

            try:
                if not wandb.login(prompt=False, verify=False):
                    raise UserError("a sweep needs W&B's server, and there is no API key: run `wandb login`")
                wandb.agent(self.name, keep, count=1)
            except wandb.Error as error:
                raise UserError(f"cannot draw a trial of {self.name}: {str(error).splitlines()[0]}") from error
            finally:
                wandb.teardown()
        return (folder / "trial.json").exists()

    def _train(self, folder: Path) -> None:
        trial = json.loads((folder / "trial.json").read_bytes())
        if trial["sweep"] != self.name:
            raise UserError(f"{self.out} holds trials of the sweep {trial['sweep']}: choose another --out")
        os.environ.update({name: trial["wandb"][name] for name in _FROM_THE_AGENT})  # as under `wandb agent`
        console.say(f"{folder.name}: {', '.join(f'{name} {value}' for name, value in trial['settings'].items())}")
        metrics = run_job(Job(self.config.but(overrides=[*trial["settings"].items(), ("out", folder)])))
        console.say(f"{folder.name}: val/score {metrics['val/score']:.3f}")
