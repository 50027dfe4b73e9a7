"""From recipes and flags to a Job, through LightningCLI: constructors' signatures are the schema."""

import inspect
import json
import logging
import os
import time
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import ArgumentError
from pytorch_lightning import Trainer
from pytorch_lightning.cli import LightningArgumentParser, LightningCLI

from qmtl.cli.recipes import read_recipe, take_recipes
from qmtl.datamodule import ConversationData
from qmtl.encoders import Encoders
from qmtl.errors import UserError
from qmtl.models.saved import SavedModel
from qmtl.training.job import Job
from qmtl.training.module import MultitaskModule
from qmtl.training.run_folder import flatten
from qmtl.training.selection import BestEpoch
from qmtl.training.tracking import Wandb

# The Trainer's other options are qmtl's to set, or would make scores wrong or resuming inexact.
TRAINER_OPTIONS = {
    *("accelerator", "strategy", "devices", "num_nodes", "precision", "deterministic"),
    *("max_epochs", "max_steps", "limit_train_batches", "accumulate_grad_batches", "gradient_clip_val"),
    *("log_every_n_steps", "enable_progress_bar", "callbacks", "profiler", "detect_anomaly"),
}
_DEFAULT_NETWORK = {"model": {"network": {"class_path": "qmtl.models.QPM"}}}
_PATHS = ("root", "train", "val", "test", "label_file")


class JobParser(LightningCLI):
    """Parses and instantiates, and leaves the running to Job."""

    def __init__(self, command: str) -> None:
        for name in ("pytorch_lightning", "lightning_fabric", "torch.utils.flop_counter"):
            logging.getLogger(name).setLevel(logging.ERROR)
        warnings.filterwarnings("ignore", module=r"(pytorch_lightning|lightning_fabric)\.")
        # A new network keeps the settings given so far that it shares, such as a data recipe's dropout.
        warnings.filterwarnings("ignore", message=r"(?s).*(kept init_args|only one Jsonargparse)")
        # LightningCLI's own constructor goes on to parse and run at once, where a study parses many times.
        self.parser_class, self.auto_configure_optimizers = LightningArgumentParser, False
        self.parser = self.init_parser(
            prog=f"qmtl {command}", exit_on_error=False, allow_abbrev=False, dump_header=None
        )
        self._add_arguments(self.parser)

    def add_default_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--out", type=str | None, help="The run's folder. By default, a new one under runs/.")
        parser.add_argument(
            "--seed_everything", type=int, default=0, help="Seeds the weights, the batches and dropout."
        )
        parser.add_argument("--test", type=bool, default=True, help="With false, the test split is left unread.")
        parser.add_argument("--init", type=str | None, help="A model to start from. `qmtl finetune` sets it.")
        parser.add_argument(
            "--leave_out", type=str | None, help="Also score without the items that this model trained on."
        )
        parser.add_argument(
            "--keep_seen", type=bool, default=False, help="Score even the items that the model trained on."
        )
        parser.add_argument("--checkpoint_minutes", type=float, default=10, help="The most between two checkpoints.")
        parser.add_argument("--report", type=bool, default=True, help="Write report.html.")

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_subclass_arguments(ConversationData, "data", skip={"encoders"}, required=False)
        parser.add_class_arguments(Encoders, "encoders")
        parser.add_class_arguments(MultitaskModule, "model")
        others = set(inspect.signature(Trainer.__init__).parameters) - TRAINER_OPTIONS
        parser.add_class_arguments(Trainer, "trainer", skip={*others}, instantiate=False, fail_untyped=False)
        parser.add_class_arguments(BestEpoch, "early_stopping")
        parser.add_class_arguments(Wandb, "wandb")
        parser.set_defaults({"trainer.max_epochs": 40, "trainer.log_every_n_steps": 50})

    def job(self, arguments: list[str], *, start: str | None = None, scoring_only: bool = False) -> Job:
        """Recipes apply in order. Then come the architecture of the model to `start` from, and last the flags."""
        names, flags = take_recipes(arguments)
        layers = [_DEFAULT_NETWORK, *(layer for name in names for layer in read_recipe(name))]
        saved = SavedModel.read(start) if start else None
        if saved is not None:
            asked = {key: value for layer in layers[1:] for key, value in flatten(layer).items()}
            own = {
                "model.network.class_path": saved.network.registered_name(),
                "encoders.tuning.method": saved.encoders.tuning.method,
            }
            for key, value in own.items():
                if asked.get(key, value) != value:
                    raise UserError(
                        f"a recipe sets {key} to {asked[key]}, but {start} has {value}: leave that recipe out"
                    )
            network = {"class_path": saved.network.registered_name(), "init_args": saved.network.settings()}
            layers.append({"init": start, "encoders": asdict(saved.encoders), "model": {"network": network}})
        try:
            parsed = self.parser.parse_args(
                [*(f"--config={json.dumps(layer, default=str)}" for layer in layers), *flags]
            )
            if parsed.data is None:
                raise UserError("name the data, as in --config meld. `qmtl list` shows the recipes")
            config = yaml.safe_load(self.parser.dump(parsed, skip_unset=False))
            parts = self.parser.instantiate(parsed)
        except ArgumentError as error:
            raise UserError(_briefly(error)) from error
        except ValueError as error:  # jsonargparse wraps what a constructor raises
            raise _user_error(error) from error
        out = Path(os.environ.get("QMTL_OUT") or config["out"] or _new_folder(names)).expanduser()
        del config["out"]
        _make_absolute(config["data"])
        for section, key in ((config, "init"), (config["model"], "teacher")):
            if section[key] and Path(section[key]).exists():
                section[key] = str(Path(section[key]).absolute())
        if parsed.init != start:
            saved = SavedModel.read(parsed.init) if parsed.init else None
        data, options = parts.data, parts.trainer.as_dict()
        data.encoders = saved.encoders if saved and scoring_only else parts.encoders
        data.seed, data.max_epoch_steps = config["seed_everything"], options.pop("limit_train_batches")
        if data.seed < 0:
            raise UserError("seed_everything must be 0 or more")
        job = Job(config, parts.model, data, options, parts.early_stopping, parts.wandb, out, saved, scoring_only)
        if not config["keep_seen"]:
            others = [SavedModel.read(config["leave_out"])] if config["leave_out"] else []
            data.already_seen = [pair for model in (*job.ancestors, *others) for pair in model.seen.items()]
        return job


def _briefly(error: ArgumentError) -> str:
    """jsonargparse's message on one line, without its account of the types that it tried."""
    noise = (
        "Does not validate",
        "Subtypes:",
        "Errors:",
        "Given value type",
        "Given value: Nested",
        "Expected a <class 'NoneType'>",
    )
    lines = (line.strip(" -") for line in str(error).splitlines())
    message = " ".join(line for line in lines if not line.startswith(noise))[:600]
    return message + ". A list is written '[a, b]'" * ("<class 'list'>" in message)


def _user_error(error: BaseException) -> UserError:
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, UserError):
        cause = cause.__cause__
    return cause or UserError(str(error))


def _new_folder(recipes: list[str]) -> str:
    # A requeued job keeps its id, and so finds its folder again.
    in_batch_job = "SLURM_JOB_ID" in os.environ and os.environ.get("QMTL_BATCH_JOB")
    stamp = os.environ["SLURM_JOB_ID"] if in_batch_job or int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1 else None
    stamp = (
        stamp or os.environ.get("TORCHELASTIC_RUN_ID") or f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid() % 1000:03d}"
    )
    return "runs/" + "-".join([*(Path(name).stem for name in recipes), stamp])


def _make_absolute(section: dict[str, Any]) -> None:
    """So that config.yaml reruns the job from any folder."""
    for key, value in section.items():
        if isinstance(value, dict) and key not in ("columns", "weights"):
            _make_absolute(value)
        elif key in _PATHS and isinstance(value, str):
            section[key] = str(Path(value).expanduser().resolve())
