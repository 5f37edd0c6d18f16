"""Chooses the kernels that a test runs on, and records which of them it launches."""

import functools
import importlib.util
import os
import subprocess
import sysconfig
from collections import Counter
from pathlib import Path
from unittest import mock

import ninja
import pybind11
from filelock import FileLock

from oslo.kernels import native, selfcheck

DEVICE = os.environ.get("OSLO_TEST_DEVICE", "cpu")  # `make gpu-check` sets it to cuda
ARE_BUILT = os.environ.get("CPP_AVAILABLE") != "0"  # by request, and never because the build has failed
CPU_BUILDS = native.usable_builds() or ["portable"]
BACKENDS = ["cuda"] if DEVICE == "cuda" else [*CPU_BUILDS, "emulated cuda"]
_ROOT = Path(__file__).parents[2]


@functools.cache
def _emulated():
    """csrc/cuda, compiled for the CPU against the headers in tests/kernels/emulator."""
    folder = _ROOT / "build" / f"emulator-{sysconfig.get_config_var('SOABI')}"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):  # against pytest's other workers
        _build_emulated(folder)
    spec = importlib.util.spec_from_file_location("emulated", folder / "emulated.so")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def _build_emulated(folder):
    flags = "-std=c++17 -O1 -fPIC -fvisibility=hidden -fno-strict-aliasing -U_FORTIFY_SOURCE -DOSLO_MODULE=emulated"
    flags += " -fsanitize=alignment -fsanitize-undefined-trap-on-error -I../../tests/kernels/emulator"
    flags += f" -isystem '{pybind11.get_include()}' -isystem '{sysconfig.get_path('include')}'"
    names = sorted(path.name for path in (_ROOT / "csrc/cuda").glob("*.cu"))
    with (folder / "build.ninja").open("w") as file:
        writer = ninja.Writer(file, width=10_000)
        writer.rule("compile", f"c++ {flags} -MMD -MF $out.d -x c++ -c $in -o $out", depfile="$out.d", deps="gcc")
        writer.rule("link", "c++ -shared $in -o $out")
        objects = [writer.build(f"{name}.o", "compile", f"../../csrc/cuda/{name}")[0] for name in names]
        writer.build("emulated.so", "link", objects)
    subprocess.run([Path(ninja.BIN_DIR, "ninja"), "-C", folder], check=True, timeout=600)


def library_of(backend):
    if backend == "emulated cuda":
        return _emulated()
    return native.library("cuda") if backend == "cuda" else native.load(backend)


class Recorder:
    """Stands between the operations and a native module, so that a test can prove which kernels ran."""

    def __init__(self, library=None):
        self.counts = Counter()
        self._library = library or native.library(DEVICE)
        assert self._library is not None or not ARE_BUILT, "The native kernels are not built. Run `make install`."
        self._others = native.library
        self._patch = mock.patch.object(native, "library", self._for_device)

    def _for_device(self, device_type):
        """A test on a GPU still runs oslo's probes on the CPU."""
        is_elsewhere = device_type == "cpu" and getattr(self._library, "__name__", "").endswith("._cuda")
        return self._others(device_type) if is_elsewhere else self._library and self

    def __getattr__(self, name):
        found = getattr(self._library, name)
        if callable(found) and name != "set_target" and not selfcheck.is_running():
            self.counts[name] += 1
        return found

    def __enter__(self):
        forget_kernels()
        self._patch.start()
        return self

    def __exit__(self, *error):
        self._patch.stop()
        forget_kernels()


def forget_kernels():
    """Forgets which kernels were found usable, and which warnings were given."""
    native._usable.clear()
    native._warn_once.cache_clear()
