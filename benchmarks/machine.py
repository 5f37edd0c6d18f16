"""What the device can do at best, and how much memory this process takes."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import harness
import torch

from oslo.kernels.matmul import matmul, matmul_reference

_STATUS = Path("/proc/self/status")


def best_seconds(function: Callable[[], Any], device: torch.device, runs: int = 5) -> float:
    return min(harness.timed(function, device)[0] for _ in range(runs + 1))


def matrix_rate(device: torch.device, dtype: torch.dtype) -> float:
    """FLOP/s on large square matrices, by the faster of PyTorch's routine and oslo's."""
    size = 1536 if device.type == "cpu" else 8192
    a, b, out = torch.randn(3, size, size, device=device, dtype=dtype)
    return 2 * size**3 / min(best_seconds(lambda f=f: f(a, b, out), device) for f in (matmul, matmul_reference))


def copier(device: torch.device, size: int) -> Callable[[], Any]:
    """Reads and writes so many bytes in all, with no arithmetic to speak of and no allocation: the bandwidth."""
    x, y = torch.ones(2, size // 8, device=device)
    return lambda: torch.add(x, 1, out=y)


def _status(field: str) -> float:
    found = re.search(rf"{field}:\s+(\d+) kB", _STATUS.read_text()) if _STATUS.exists() else None
    return int(found[1]) * 1024 if found else math.nan


def memory(device: torch.device) -> float:
    """Bytes: of tensors on a GPU, and resident on the CPU. NaN where the system does not say."""
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else _status("VmRSS")


def reset_peak(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    elif _STATUS.exists():
        _STATUS.with_name("clear_refs").write_text("5")


def peak_memory(device: torch.device) -> float:
    return torch.cuda.max_memory_allocated(device) if device.type == "cuda" else _status("VmHWM")


def with_peak(step: harness.Run, device: torch.device) -> harness.Run:
    """Adds the peak of each run to its figures."""

    def run() -> dict[str, float]:
        reset_peak(device)
        return {**step(), "peak MB": peak_memory(device) / 1e6}

    return run
