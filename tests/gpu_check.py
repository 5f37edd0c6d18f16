"""Builds the CUDA kernels for this GPU, and runs each beside its reference. It needs only torch, nvcc and pybind11.

python -m tests.gpu_check
"""

import itertools
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pybind11
import torch

# Importing an operation declares its cases.
from oslo.kernels import (  # noqa: F401
    activation,
    cross_entropy,
    divergence,
    dropout,
    native,
    ngram,
    norm,
    paged_attention,
    permutation,
    rotary,
    selfcheck,
    softmax,
)
from oslo.kernels.recurrent import causal_conv  # noqa: F401

ROOT = Path(__file__).parents[1]
WIDTHS = (37, 328, 768, 4616, 50257)
_NARROW = (torch.float16, torch.bfloat16)
DTYPE_PAIRS = [(dtype, dtype) for dtype in (torch.float32, *_NARROW)] + [(dtype, torch.float32) for dtype in _NARROW]


def build(output, architecture):
    includes = ["-isystem", pybind11.get_include(), "-isystem", sysconfig.get_path("include")]
    flags = ["-std=c++17", "-O3", "-shared", "-Xcompiler", "-fPIC,-fvisibility=hidden", "-DOSLO_MODULE=_cuda"]
    sources = sorted((ROOT / "csrc/cuda").glob("*.cu"))
    nvcc = shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"
    subprocess.run([nvcc, f"-arch={architecture}", *flags, *includes, *sources, "-o", output], check=True)


def faults(device, widths=WIDTHS):
    """Prints a line for each operation and pair of dtypes, and returns how many failed."""
    count = 0
    for operation, dtypes in itertools.product(selfcheck.CASES, DTYPE_PAIRS):
        fault = selfcheck.check_once(operation, device, *dtypes, widths)
        print(f"{operation:<15}{dtypes[0]!s:<16}{dtypes[1]!s:<16}{fault or 'ok'}", flush=True)
        count += fault is not None
    return count


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} finds no GPU.")
    module = ROOT / f"oslo/kernels/_cuda{sysconfig.get_config_var('EXT_SUFFIX')}"
    build(module, "sm_{}{}".format(*torch.cuda.get_device_capability()))
    assert Path(native.library("cuda").__file__).samefile(module)
    print(torch.cuda.get_device_name())
    sys.exit(faults(torch.device("cuda", torch.cuda.current_device())) > 0)
