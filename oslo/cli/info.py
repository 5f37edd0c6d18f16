"""Show versions, devices and which kernels are built."""

import argparse
import platform
from importlib import metadata

from oslo import __version__


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """`oslo info` takes no arguments."""


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def run(arguments: argparse.Namespace) -> None:
    import torch

    from oslo.families import verified
    from oslo.kernels import native

    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    rows = {
        "oslo": __version__,
        "python": platform.python_version(),
        **{package: _version(package) for package in ("torch", "transformers", "deepspeed", "accelerate", "datasets")},
        "CPU": f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads",
        "GPUs": ", ".join(gpus) or "none",
        "CPU kernels": native.describe(torch.device("cpu")),
        "GPU kernels": native.describe(torch.device("cuda")),
        "model types": ", ".join(f"{verified.count(feature)} {feature}" for feature in verified.FEATURES),
    }
    for name, value in rows.items():
        print(f"{name:<14}{value}")
