"""Which settings there are, and how they become objects. Constructors' signatures are the schema."""

import inspect
import json
import re
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from jsonargparse import ActionConfigFile, ArgumentError, ArgumentParser
from pytorch_lightning import Trainer

from qmtl.datamodule import ConversationData
from qmtl.encoders import Encoders
from qmtl.errors import UserError
from qmtl.saving.migrations import FORMAT
from qmtl.training.folder import flatten
from qmtl.training.module import MultitaskModule
from qmtl.training.selection import BestEpoch
from qmtl.training.tracking import Wandb

_TRAINER_OPTIONS = {
    *("devices", "num_nodes", "deterministic", "accumulate_grad_batches", "gradient_clip_val"),
    *("max_epochs", "max_steps", "max_time", "limit_train_batches", "val_check_interval", "fast_dev_run"),
    *("logger", "log_every_n_steps", "enable_progress_bar", "callbacks", "profiler", "detect_anomaly"),
}
_NARROWED = {
    "accelerator": (str, "auto", "auto, cpu or gpu."),
    "strategy": (str, "auto", "auto or ddp."),
    "precision": (str | int | None, None, "32-true or bf16-mixed. By default a tuned encoder gets the faster."),
}
_REFUSED = set(inspect.signature(Trainer.__init__).parameters) - _TRAINER_OPTIONS - _NARROWED.keys()
_GENERAL: dict[str, tuple[Any, Any, str]] = {
    "out": (str | None, None, "The run's folder. By default, a new one under runs/."),
    "seed_everything": (int, 0, "Seeds the weights, the batches and dropout."),
    "test": (bool, True, "With false, the test split is left unread."),
    "init": (str | None, None, "A model to start from. `qmtl finetune` sets it."),
    "extend": (str | None, None, "A finished run to train on from, with its settings and a higher limit."),
    "leave_out": (str | None, None, "Also score without the items that this model trained on."),
    "keep_seen": (bool, False, "Score even the items that the model trained on."),
    "least_steps": (int, 0, "Small data gets smaller batches, down to 8 turns, until an epoch has this many steps."),
    "checkpoint_minutes": (float, 10, "The most between two checkpoints."),
    "report": (bool, True, "Write report.html."),
    "data_rules": (int, FORMAT, "With 1, labels are read and splits carved as in runs of format 1."),
}
DATA_PATHS = ("root", "transcripts", "train", "val", "test", "label_file")


class Parts(NamedTuple):
    data: ConversationData
    encoders: Encoders
    module: MultitaskModule
    trainer: dict[str, Any]
    best: BestEpoch
    wandb: Wandb


@cache
def parser(module: Any = MultitaskModule) -> ArgumentParser:
    found = ArgumentParser(prog="qmtl COMMAND", exit_on_error=False, allow_abbrev=False, dump_header=None)
    found.add_argument("-c", "--config", action=ActionConfigFile, help="A recipe's name or a YAML file. It repeats.")
    for name, (kind, default, purpose) in _GENERAL.items():
        found.add_argument(f"--{name}", type=kind, default=default, help=purpose)
    found.add_subclass_arguments(ConversationData, "data", skip={"encoders"}, required=False)
    found.add_class_arguments(Encoders, "encoders")
    found.add_class_arguments(module, "model", skip={"init"}, fail_untyped=False, sub_configs=True)
    found.add_class_arguments(Trainer, "trainer", skip={*_REFUSED, *_NARROWED}, instantiate=False, fail_untyped=False)
    for name, (kind, default, purpose) in _NARROWED.items():
        found.add_argument(f"--trainer.{name}", type=kind, default=default, help=purpose)
    found.add_class_arguments(BestEpoch, "early_stopping")
    found.add_class_arguments(Wandb, "wandb")
    found.set_defaults({"trainer.max_epochs": 40, "trainer.log_every_n_steps": 50})
    return found


class Parsed:
    """Flags, checked and completed. `objects` are values that text cannot hold, by dotted name or by stand-in."""

    def __init__(self, flags: Sequence[str], objects: Mapping[str, Any]) -> None:
        self.objects = dict(objects)
        named, flags = _take_module(flags)
        self.module: Any = self.objects.pop("model.class_path", None) or (
            _imported(named) if named else MultitaskModule
        )
        if not (isinstance(self.module, type) and issubclass(self.module, MultitaskModule)):
            raise UserError(f"model.class_path is {self.module!r}, which is not a subclass of MultitaskModule")
        try:
            self.namespace = self.parser.parse_args(flags)
            self.settings = json.loads(self.parser.dump(self.namespace, "json", skip_unset=False, skip_validation=True))
        except ArgumentError as error:
            raise UserError(_briefly(error)) from error
        if self.settings["data"] is None and "data" not in objects:
            raise UserError("name the data, as in --config meld or --data.train FILE. `qmtl list` shows the recipes")
        self._complete_settings()

    @property
    def parser(self) -> ArgumentParser:
        return parser(self.module)

    def build(self) -> Parts:
        try:
            parts = self.parser.instantiate(self.namespace, instantiators=[(self._construct, object, True)])
        except ArgumentError as error:
            raise UserError(_briefly(error)) from error
        except ValueError as error:  # jsonargparse wraps what a constructor raises
            raise _user_error(error) from error
        data, options = self.objects.get("data", parts.data), parts.trainer.as_dict() | self._objects_of("trainer")
        return Parts(data, parts.encoders, parts.model, options, parts.early_stopping, parts.wandb)

    def _construct(self, class_type: type, *arguments: Any, **options: Any) -> Any:
        options = {
            name: self.objects.get(value, value) if str(value)[:1] == "<" else value for name, value in options.items()
        }
        if class_type is self.module:
            options |= self._objects_of("model") | ({"init": self.namespace.init} if self.namespace.init else {})
        return class_type(*arguments, **options)

    def _objects_of(self, section: str) -> dict[str, Any]:
        return {key.partition(".")[2]: value for key, value in self.objects.items() if key.startswith(f"{section}.")}

    def _complete_settings(self) -> None:
        """So that config.yaml reruns the job from any folder, and says what it cannot hold."""
        settings = self.settings
        for key, value in self.objects.items():
            section, _, name = key.rpartition(".")
            if key == "data" or (section in ("model", "trainer") and name in settings[section]):
                kind = value if hasattr(value, "__qualname__") else type(value)
                (settings[section] if section else settings)[name] = f"<{kind.__qualname__}, in memory>"
            elif not key.startswith("<"):
                raise UserError(f"{key} cannot be a {type(value).__name__}")
        if self.module is not MultitaskModule:
            settings["model"]["class_path"] = f"{self.module.__module__}.{self.module.__qualname__}"
        if isinstance(settings["data"], dict):
            _make_absolute(settings["data"])
        for section, key in (
            (settings, "init"),
            (settings, "extend"),
            (settings, "leave_out"),
            (settings["model"], "teacher"),
        ):
            if named := section.get(key):
                section[key] = list(map(_located, named)) if isinstance(named, list) else _located(named)


def _located(model: str) -> str:
    return str(path.absolute()) if (path := Path(model).expanduser()).exists() else model


def without_paths(settings: Any) -> Any:
    """Settings fit to send elsewhere: of each local path, only its last part is left."""
    if isinstance(settings, Mapping):
        return {key: without_paths(value) for key, value in settings.items()}
    if isinstance(settings, list):
        return list(map(without_paths, settings))
    return Path(settings).name if isinstance(settings, str) and settings.startswith(("/", "~")) else settings


def _take_module(flags: Sequence[str]) -> tuple[str | None, list[str]]:
    """The module's class decides which settings there are, so it is found first. Refused options are found with it."""
    named, rest = None, []
    for flag in flags:
        key, _, value = flag[2:].partition("=")
        if key == "config":
            layer = json.loads(value)
            if isinstance(model := layer.get("model"), dict):
                named = model.pop("class_path", named)
                model |= model.pop("init_args", {})
            rest.append(f"--config={json.dumps(layer)}")
        elif key == "model.class_path" or (key == "model" and re.fullmatch(r"[\w.]+(?<!\.yaml)", value)):
            named = value
        else:
            rest.append(flag)
        for name in flatten(layer) if key == "config" else [key]:
            if name.startswith("trainer.") and name.split(".")[1].rstrip("+") in _REFUSED:
                raise UserError(
                    f"{name} is qmtl's to set, or would make scores partial or resuming inexact. "
                    "A plain Trainer takes it"
                )
    return named, rest


def _imported(path: str) -> Any:
    import pkgutil

    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"cannot import the module class {path}: {error}") from error


def _briefly(error: ArgumentError) -> str:
    """jsonargparse's innermost complaint on one line, without its account of the types that it tried."""
    message = " ".join(line.strip(" -") for line in str(error).splitlines())
    *outer, problem = re.split(r'Parser key "(.*?)": ', message.partition(" Source: ")[0])
    problem = re.sub(r" (Known subclasses|Failed to parse as JSON): .*", "", problem)
    problem = re.sub(r"^.* (Problem with given class_path \S+|Subtype errors: [A-Z]\w+:) ", "", problem)
    problem = problem.partition(" Subtype errors: ")[0][:600]
    named = f"{'.'.join(outer[1::2])}: " if outer else ""
    return named + problem + ". A list is written '[a, b]'" * problem.startswith("Expected type: list")


def _user_error(error: BaseException) -> UserError:
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, UserError):
        cause = cause.__cause__
    return cause or UserError(str(error))


def _make_absolute(section: dict[str, Any]) -> None:
    for key, value in section.items():
        if key == "feature_files" and value:
            section[key] = {name: str(Path(pattern).expanduser().absolute()) for name, pattern in value.items()}
        elif isinstance(value, dict) and key not in ("columns", "weights", "kinds", "label_map"):
            _make_absolute(value)
        elif key in DATA_PATHS and isinstance(value, str) and not value.startswith("<"):
            section[key] = str(Path(value).expanduser().resolve())
