"""The extension modules that setup.py builds from csrc/cpu, one for each instruction set."""

import importlib
import importlib.util
from types import ModuleType

import torch

_CPU_BUILDS = ("avx512_bf16", "avx512", "avx2", "portable")  # a CPU that runs one also runs those after it


def usable_builds() -> list[str]:
    """The CPU builds that are installed and that this CPU runs, best first. `ATEN_CPU_CAPABILITY` lowers the choice."""
    best = torch.backends.cpu.get_cpu_capability().lower()
    if best == "avx512" and torch.cpu.get_capabilities().get("avx512_bf16"):
        best = "avx512_bf16"
    if best not in _CPU_BUILDS:
        best = "portable"
    candidates = _CPU_BUILDS[_CPU_BUILDS.index(best) :]
    return [build for build in candidates if importlib.util.find_spec(f"oslo.kernels._cpu_{build}")]


def load(build: str) -> ModuleType:
    """The extension module of one CPU build."""
    return importlib.import_module(f"oslo.kernels._cpu_{build}")
