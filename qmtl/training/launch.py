"""A Trainer for wherever the job finds itself: one process, several on this machine, or SLURM's tasks."""

import os
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from qmtl import cluster, hardware
from qmtl.errors import UserError, check_range
from qmtl.training.rendezvous import Ranks, SlurmStep

_HANDLED_ELSEWHERE = ("limit_train_batches", "val_check_interval", "fast_dev_run")


def check_options(options: Mapping[str, Any]) -> None:
    if str(options["precision"]) not in ("None", "32", "32-true", "bf16-mixed"):
        raise UserError(
            f"trainer.precision is {options['precision']}: use 32-true or bf16-mixed, which keep amplitudes in float32"
        )
    if options["strategy"] not in ("auto", "ddp"):
        raise UserError(f"trainer.strategy is {options['strategy']}: qmtl trains with ddp")
    if options["accelerator"] not in ("auto", "cpu", "gpu", "cuda"):
        raise UserError(f"trainer.accelerator is {options['accelerator']}: use cpu or gpu")
    if not isinstance(options["val_check_interval"], int | float | None):
        raise UserError(
            "trainer.val_check_interval is a time, which no resumed run could repeat: give steps or a fraction"
        )
    limits = {name: options[name] for name in ("max_epochs", "max_steps") if options[name] != -1}
    check_range("trainer", 1, **limits, accumulate_grad_batches=options["accumulate_grad_batches"])
    check_range("trainer", 0, gradient_clip_val=options["gradient_clip_val"])


def planned_device(options: Mapping[str, Any]) -> torch.device:
    """Where the job would run if it began here."""
    device, named = hardware.CPU if options["accelerator"] == "cpu" else hardware.default_device(), options["devices"]
    if device.type == "cuda" and (isinstance(named, list) or "," in str(named)):
        return hardware.named_device(f"cuda:{str(named).strip('[]').split(',')[0]}")
    return device


def job_stamp() -> str:
    """Names a new folder. A launcher's ranks agree on it, and a requeued job finds its folder again."""
    if "SLURM_JOB_ID" in os.environ and (os.environ.get("QMTL_BATCH_JOB") or cluster.tasks() > 1):
        return os.environ["SLURM_JOB_ID"]
    return os.environ.get("TORCHELASTIC_RUN_ID") or f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"


def check_layout(options: Mapping[str, Any], nodes: int, tasks_per_node: int) -> None:
    """Lightning would wait for ever for ranks that SLURM never starts."""
    devices = options["devices"]
    if str(len(devices) if isinstance(devices, list) else devices) not in ("auto", "-1", str(tasks_per_node)):
        raise UserError(
            f"trainer.devices is {devices}, but the job has {tasks_per_node} tasks on each node: leave it out"
        )
    if options["num_nodes"] not in (1, nodes):
        raise UserError(f"trainer.num_nodes is {options['num_nodes']}, but the job has {nodes} nodes: leave it out")


def make_trainer(options: Mapping[str, Any], folder: Path, callbacks: list[pl.Callback], *, tuned: bool) -> pl.Trainer:
    options = {name: value for name, value in options.items() if name not in _HANDLED_ELSEWHERE}
    if on_gpu := options["accelerator"] in ("gpu", "cuda") or planned_device(options).type == "cuda":
        hardware.check_gpus()
    options["accelerator"] = "cuda" if on_gpu else "cpu"
    if options["precision"] is None:
        half = tuned and hardware.has_bfloat16(torch.device(options["accelerator"]))
        options["precision"] = "bf16-mixed" if half else "32-true"
    if on_gpu and options["deterministic"] is None:
        options["deterministic"] = "warn"  # atomic additions would differ from run to run
    environment: Any = LightningEnvironment()
    if TorchElasticEnvironment.detect():
        environment = TorchElasticEnvironment()
        options["devices"] = int(os.environ["LOCAL_WORLD_SIZE"])
        options["num_nodes"] = int(os.environ["WORLD_SIZE"]) // options["devices"]
    elif (tasks := cluster.tasks()) > 1:
        nodes = int(os.environ["SLURM_STEP_NUM_NODES"])
        if os.environ["SLURM_STEP_TASKS_PER_NODE"].split("(")[0] != str(tasks // nodes) or tasks % nodes:
            raise UserError(f"SLURM's {tasks} tasks are not spread evenly over {nodes} nodes: set --ntasks-per-node")
        check_layout(options, nodes, tasks // nodes)
        environment = SlurmStep(tasks // nodes)
        options |= {"devices": tasks // nodes, "num_nodes": nodes}
    elif options["num_nodes"] > 1:
        raise UserError(
            "trainer.num_nodes is above 1, but no launcher started the other nodes: use `qmtl submit` or srun"
        )
    elif options["devices"] == "auto":
        options["devices"] = 1
    several = options["devices"] not in (1, "1") or options["num_nodes"] > 1
    options["strategy"] = Ranks() if several else "auto"
    own = [options["callbacks"]] if isinstance(options["callbacks"], pl.Callback) else options["callbacks"] or []
    options |= {"callbacks": [*callbacks, *own], "enable_progress_bar": False, "logger": options["logger"] or False}
    try:
        return pl.Trainer(
            **options,
            plugins=[environment],
            default_root_dir=folder,
            enable_checkpointing=any(isinstance(callback, pl.callbacks.Checkpoint) for callback in own),
            enable_autolog_hparams=False,
            enable_model_summary=False,
            use_distributed_sampler=False,
            num_sanity_val_steps=0,
            reload_dataloaders_every_n_epochs=1,  # a resumed epoch is shorter than the rest
            inference_mode=False,
        )
    except (MisconfigurationException, ValueError, TypeError) as error:
        raise UserError(f"the trainer's settings do not work: {error}") from error
