"""Gathers the wheels that an offline GPU machine lacks. Run it where there is a network.

The machine is taken to have torch, Triton, pytest, ninja, pybind11, numpy, pandas, pyarrow and the like already.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "gpu-bundle"
MANIFEST = "bundle.json"
MOST_BYTES = 50_000_000

# Without their dependencies, and at the versions in constraints.txt unless one is given here.
WHEELS = [
    *("transformers", "kernels", "tomlkit", "tokenizers", "accelerate", "peft"),
    *("huggingface_hub", "hf-xet", "httpx2", "httpcore2", "truststore", "anyio", "click", "h11", "idna"),
    *("pydantic", "pydantic_core", "annotated-types", "typing-inspection", "typing_extensions"),
    *("datasets", "dill", "multiprocess"),
    *("fastapi", "starlette", "uvicorn", "opentelemetry-api", "llguidance"),
    *("hjson", "trl", "fla-core", "bitsandbytes", "liger-kernel==0.8.7"),
]
SOURCE_ONLY = ["deepspeed"]  # which builds a wheel for any platform, and compiles its operators on first use
NEWEST_GLIBC = 34


def keep_one_cuda(wheel: Path, cuda_version: str) -> None:
    """bitsandbytes has a library for each release of CUDA and ROCm, and those are nearly all of its size."""
    kept = (f"libbitsandbytes_cuda{cuda_version.replace('.', '')}.so", "libbitsandbytes_cpu.so")
    with zipfile.ZipFile(wheel) as whole:
        files = {name: whole.read(name) for name in whole.namelist() if not name.endswith(".so") or name.endswith(kept)}
    if not any(name.endswith(kept[0]) for name in files):
        raise ValueError(f"{wheel.name} has no library for CUDA {cuda_version}.")
    with zipfile.ZipFile(wheel, "w", zipfile.ZIP_DEFLATED) as smaller:
        for name, data in files.items():
            smaller.writestr(name, data)


def gather(folder: Path, python_version: str, machine: str, cuda_version: str) -> int:
    """Replaces the bundle in the folder, and returns its size in bytes."""
    pip = [sys.executable, "-m", "pip", "--quiet"]
    platforms = [f"manylinux_2_{minor}" for minor in range(NEWEST_GLIBC, 16, -1)] + ["manylinux2014"]
    target = ["--python-version", python_version, *(f"--platform={name}_{machine}" for name in platforms)]
    pinned = ["--no-deps", "--constraint", str(ROOT / "constraints.txt")]
    with tempfile.TemporaryDirectory() as new:
        subprocess.run([*pip, "download", *pinned, "--only-binary=:all:", *target, "--dest", new, *WHEELS], check=True)
        without_operators = os.environ | {"DS_BUILD_OPS": "0", "DS_ACCELERATOR": "cpu"}
        subprocess.run([*pip, "wheel", *pinned, "--wheel-dir", new, *SOURCE_ONLY], check=True, env=without_operators)
        keep_one_cuda(next(Path(new).glob("bitsandbytes-*.whl")), cuda_version)

        wheels = sorted(Path(new).glob("*.whl"))
        size = sum(wheel.stat().st_size for wheel in wheels)
        if size > MOST_BYTES:
            raise ValueError(f"The wheels take {size / 1e6:.1f} MB, and a bundle may take {MOST_BYTES / 1e6:.0f}.")
        folder.mkdir(exist_ok=True)
        for old in folder.glob("*.whl"):
            old.unlink()
        for wheel in wheels:
            shutil.copy(wheel, folder)
    manifest = {"python": python_version, "machine": machine, "wheels": [wheel.name for wheel in wheels]}
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1))
    return size


def unpack(folder: Path, site: Path) -> None:
    """Makes `site` a folder for PYTHONPATH that holds the bundle's packages, unless it is one already."""
    text = (folder / MANIFEST).read_text()
    manifest = json.loads(text)
    python_version = "{}.{}".format(*sys.version_info)
    machine = os.uname().machine
    if (manifest["python"], manifest["machine"]) != (python_version, machine):
        raise ValueError(
            f"{folder} is for Python {manifest['python']} on {manifest['machine']}, and this is {python_version} on "
            f"{machine}. Run `make gpu-bundle GPU_PYTHON_VERSION={python_version} GPU_MACHINE={machine}`."
        )
    stamp = site / MANIFEST
    if stamp.is_file() and stamp.read_text() == text:
        return
    shutil.rmtree(site, ignore_errors=True)
    for name in manifest["wheels"]:
        with zipfile.ZipFile(folder / name) as wheel:
            wheel.extractall(site)
    stamp.write_text(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python-version", default="3.12", help="of the GPU machine")
    parser.add_argument("--machine", default="x86_64", help="what `uname -m` prints there")
    parser.add_argument("--cuda-version", default="13.0", help="`torch.version.cuda` there")
    options = parser.parse_args()
    try:
        size = gather(FOLDER, options.python_version, options.machine, options.cuda_version)
    except (ValueError, subprocess.CalledProcessError) as error:
        sys.exit(str(error))
    print(f"{FOLDER} holds {size / 1e6:.1f} MB. Copy it to the GPU machine with the rest of this folder.")


if __name__ == "__main__":
    main()
