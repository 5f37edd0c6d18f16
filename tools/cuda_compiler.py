"""Which nvcc builds the CUDA kernels, and for which GPUs. It needs only the standard library."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

TOOLKIT = "/usr/local/cuda"
DEFAULT_ARCHITECTURES = ["8.0", "9.0+PTX"]

# NVIDIA publishes nvcc as wheels from CUDA 13 on. 13.0 asks least of the driver, and its parts must be of one release.
WHEELS = [f"nvidia-{part}==13.0.*" for part in ("cuda-nvcc", "cuda-crt", "nvvm", "cuda-runtime", "cuda-cccl")]
WHEELS_FOLDER = "nvidia/cu13"
OLDEST_DRIVER = 580
OLDEST_CAPABILITY = (7, 5)


class Gpu(NamedTuple):
    capability: tuple[int, int]
    driver: int  # the major version


def gpus() -> list[Gpu]:
    """This machine's, according to its driver."""
    query = ["nvidia-smi", "--query-gpu=compute_cap,driver_version", "--format=csv,noheader"]
    found = re.findall(r"^(\d+)\.(\d), *(\d+)\.", _output_of(query), re.MULTILINE)
    return [Gpu((int(major), int(minor)), int(driver)) for major, minor, driver in found]


def toolkit_nvcc() -> str | None:
    home = os.environ.get("CUDA_HOME")
    candidates = [*([f"{home}/bin/nvcc"] if home else []), "nvcc", f"{TOOLKIT}/bin/nvcc"]
    return next(filter(None, map(shutil.which, candidates)), None)


def find_nvcc() -> list[str] | None:
    """The command: a toolkit's compiler, or else that of the wheels."""
    if nvcc := toolkit_nvcc():
        return [nvcc]
    for entry in sys.path:
        home = Path(entry, WHEELS_FOLDER).absolute()
        if (home / "bin/nvcc").is_file():
            return [str(home / "bin/nvcc"), f"-L{home / 'lib'}"]  # nvcc itself looks in lib64
    return None


def wheels_to_install() -> list[str]:
    """The build's further requirements: a compiler, if the CUDA kernels are wanted and there is no toolkit."""
    choice = os.environ.get("OSLO_BUILD_CUDA")
    if sys.platform != "linux" or "0" in (choice, os.environ.get("CPP_AVAILABLE")) or toolkit_nvcc():
        return []
    return WHEELS if choice == "1" or any(map(_runs_code_of_wheels, gpus())) else []


def why_no_compiler() -> str | None:
    """For a build without nvcc: what the user of a GPU can do about it. None on a machine that has no GPU."""
    present = gpus()
    if not present:
        return None
    if any(map(_runs_code_of_wheels, present)):
        return f"Install a CUDA toolkit, or these wheels: {' '.join(WHEELS)}."
    oldest = "{}.{}".format(*OLDEST_CAPABILITY)
    return f"NVIDIA's compiler wheels need driver {OLDEST_DRIVER} and compute capability {oldest}. Install a toolkit."


def architectures(nvcc: list[str], only_this_machine: bool) -> list[str]:
    """In the form of `TORCH_CUDA_ARCH_LIST`, which overrides the choice."""
    if chosen := os.environ.get("TORCH_CUDA_ARCH_LIST"):
        return chosen.replace(";", " ").split()
    capabilities = sorted({gpu.capability for gpu in gpus()})
    known = _output_of([*nvcc, "--list-gpu-code"]).split() if capabilities else []
    own = []
    for major, minor in capabilities:
        if f"sm_{major}{minor}" in known:
            own.append(f"{major}.{minor}")
        else:
            print(f"warning: {nvcc[0]} cannot compile for this machine's sm_{major}{minor}", file=sys.stderr)
    if only_this_machine and own and len(own) == len(capabilities):
        return own
    defaults = [entry.removesuffix("+PTX") for entry in DEFAULT_ARCHITECTURES]
    return [*DEFAULT_ARCHITECTURES, *(entry for entry in own if entry not in defaults)]


def _runs_code_of_wheels(gpu: Gpu) -> bool:
    return gpu.driver >= OLDEST_DRIVER and gpu.capability >= OLDEST_CAPABILITY


def _output_of(command: list[str]) -> str:
    """Nothing, if the program is missing, fails or hangs."""
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout
    except (OSError, subprocess.SubprocessError):
        return ""
