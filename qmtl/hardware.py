"""Choosing a device and a precision."""

import os
import re

import torch

from qmtl.errors import UserError

CPU = torch.device("cpu")


def default_device() -> torch.device:
    """This rank's GPU, or the CPU. Apple's MPS lacks the complex linear algebra that the models need."""
    if _gpus_were_given():
        check_gpus()
    if not torch.cuda.is_available():
        return CPU
    local_rank = int(os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID") or 0)
    return torch.device("cuda", local_rank % torch.cuda.device_count())


def _gpus_were_given() -> bool:
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return os.environ["CUDA_VISIBLE_DEVICES"] not in ("", "-1", "NoDevFiles")
    return os.environ.get("SLURM_GPUS_ON_NODE", "0") != "0"


def check_gpus() -> None:
    """GPUs were given or asked for. Left to itself, torch would fall back to the CPU, or fail at its first kernel."""
    remedy = "pytorch.org gives the command. To run on CPUs, set CUDA_VISIBLE_DEVICES=''"
    older = f"For a driver before 580 or a GPU before the T4, install torch's cu126 wheel: {remedy}"
    if not torch.backends.cuda.is_built():
        raise UserError(f"cannot use the GPU: torch {torch.__version__} has no CUDA. Install a CUDA wheel: {remedy}")
    try:
        major, minor = torch.cuda.get_device_capability(0)
    except RuntimeError as error:
        cause = str(error).splitlines()[0].rstrip(".")
        raise UserError(f"torch {torch.__version__} cannot use the GPU: {cause}. {older}") from error
    if 10 * major + minor < min(map(int, re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))), default=0):
        raise UserError(f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(0)}. {older}")


def describe(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def named_device(name: str | None) -> torch.device:
    if name is None:
        return default_device()
    available = [
        "cpu",
        *["cuda"] * torch.cuda.is_available(),
        *(f"cuda:{index}" for index in range(torch.cuda.device_count())),
    ]
    if str(name) not in available:
        raise UserError(f"there is no device {name!r} here: choose from {', '.join(available)}")
    return torch.device(name)


def has_bfloat16(device: torch.device) -> bool:
    """Whether bfloat16 is computed in hardware. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


def resolve_dtype(precision: str, device: torch.device) -> torch.dtype:
    half = has_bfloat16(device) if precision == "auto" else precision == "bfloat16"
    return torch.bfloat16 if half else torch.float32
