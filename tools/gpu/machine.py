"""Prints what the report says of this machine, as JSON. It runs in the same environment as the parts."""

import json
import os
import platform
import subprocess
import sys
import tomllib
from importlib import metadata

from tools import cuda_compiler
from tools.gpu.bundle import ROOT

EXTRAS = ("serve", "trl", "linear-attention", "quantization")
PACKAGES = ("torch", "triton", "transformers", "deepspeed", "peft", "trl", "fla-core", "bitsandbytes", "liger-kernel")


def version_of(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def unmet_requirements() -> list[str]:
    """Of oslo, of its build, and of the packages that those name."""
    from packaging.requirements import Requirement

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    extras = project["project"]["optional-dependencies"]
    own = [*project["project"]["dependencies"], *(text for extra in EXTRAS for text in extras[extra])]
    waiting = [("oslo", text) for text in (*own, *project["build-system"]["requires"], "pytest")]
    unmet, seen = [], {"torch"}  # whose own requirements are the machine's affair
    for owner, text in waiting:
        requirement = Requirement(text)
        if requirement.marker and not requirement.marker.evaluate({"extra": ""}):
            continue
        version = version_of(requirement.name)
        if version is None or not requirement.specifier.contains(version, prereleases=True):
            unmet.append(f"{owner} needs {requirement.name}{requirement.specifier}, and finds {version or 'none'}")
        if version is not None and requirement.name not in seen:
            seen.add(requirement.name)
            waiting += [(requirement.name, text) for text in metadata.requires(requirement.name) or ()]
    return unmet


def gpu_facts() -> dict[str, str]:
    import torch

    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} finds no GPU. `make gpu-check DEVICE=cpu` rehearses without one.")
    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    nvcc = cuda_compiler.find_nvcc()
    release = subprocess.run([*nvcc, "--version"], capture_output=True, text=True).stdout if nvcc else ""
    return {
        "GPUs": "; ".join(f"{one.name}, sm_{one.major}{one.minor}, {one.total_memory / 1e9:.0f} GB" for one in cards),
        "driver": ", ".join({str(gpu.driver) for gpu in cuda_compiler.gpus()}),
        "nvcc": next((line for line in release.splitlines() if "release" in line), "none"),
        "torch's CUDA": str(torch.version.cuda),
        "NCCL": ".".join(map(str, torch.cuda.nccl.version())),
    }


def describe(device: str) -> dict[str, str]:
    facts = gpu_facts() if device == "cuda" else {"GPUs": "none: this is a rehearsal on CPU ranks, at a small size"}
    facts["host"] = f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores"
    facts["Python"] = platform.python_version()
    facts |= {package: version_of(package) or "none" for package in PACKAGES}
    facts["unmet requirements"] = "; ".join(unmet_requirements()) or "none"
    return facts


if __name__ == "__main__":
    print(json.dumps(describe(sys.argv[1])))
