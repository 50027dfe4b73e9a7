"""Choosing a device and a precision."""

import os

import torch

from qmtl.errors import UserError

CPU = torch.device("cpu")


def default_device() -> torch.device:
    """This rank's GPU, or the CPU. Apple's MPS lacks the complex linear algebra that the models need."""
    if not torch.cuda.is_available():
        return CPU
    local_rank = int(os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID") or 0)
    return torch.device("cuda", local_rank % torch.cuda.device_count())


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
