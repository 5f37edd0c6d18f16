"""Builds the native kernels with ninja. The package's metadata is in pyproject.toml."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, OptionError

sys.path.insert(0, str(Path(__file__).parent.absolute()))
from tools import cuda_compiler

WAY_OUT = "Set CPP_AVAILABLE=0 to install without native kernels; .fuse() then uses PyTorch operations."
CUDA_WAY_OUT = "Set OSLO_BUILD_CUDA=0 to install without the CUDA kernels."
FLAGS = ["-std=c++17", "-O3", "-fPIC", "-fvisibility=hidden", "-ffp-contract=fast", "-fno-math-errno", "-Wall"]
CUDA_FLAGS = ["-std=c++17", "-O3", "-Xcompiler", "-fPIC,-fvisibility=hidden"]
AVX512 = ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma"]
# The same sources become one module per instruction set, and oslo.kernels.native imports the best that the
# CPU has. Separate modules keep the linker from sharing an AVX-512 copy of an inline function with the others.
X86_BUILDS = {"avx2": ["-mavx2", "-mfma"], "avx512": AVX512, "avx512_bf16": [*AVX512, "-mavx512bf16", "-mavx512vnni"]}


def switch(name: str, default: bool) -> bool:
    value = os.environ.get(name) or str(int(default))
    if value not in ("0", "1"):
        raise OptionError(f"{name} must be 0 or 1, not {value!r}.")
    return value == "1"


def architecture_flags(architectures: list[str]) -> list[str]:
    flags = []
    for entry in architectures:
        if not (match := re.fullmatch(r"(\d+)\.(\d[a-z]?)(\+PTX)?", entry)):
            raise OptionError(f"TORCH_CUDA_ARCH_LIST must hold versions such as 8.0 or 9.0+PTX, not {entry!r}.")
        for code in ("sm", "compute") if match[3] else ("sm",):
            flags.append(f"-gencode=arch=compute_{match[1]}{match[2]},code={code}_{match[1]}{match[2]}")
    return flags


def extension(name: str, pattern: str, flags: list[str]) -> Extension:
    sources = sorted(path.as_posix() for path in Path("csrc").glob(pattern))
    return Extension(f"oslo.kernels.{name}", sources, extra_compile_args=flags)


def best_for_this_cpu(builds: dict[str, list[str]]) -> dict[str, list[str]]:
    """The last of the builds whose instructions the compiler finds here. All of them, if it cannot tell."""
    probe = [*find_compiler(), "-march=native", "-dM", "-E", "-x", "c++", os.devnull]
    result = subprocess.run(probe, capture_output=True, text=True)
    if result.returncode:
        return builds
    usable = [name for name in builds if all(f"__{flag[2:].upper()}__" in result.stdout for flag in builds[name])]
    return {usable[-1]: builds[usable[-1]]}


def extensions() -> list[Extension]:
    if not switch("CPP_AVAILABLE", sys.platform != "win32"):
        return []
    builds = {"portable": [], **(X86_BUILDS if platform.machine().lower() in ("x86_64", "amd64") else {})}
    is_for_host = switch("OSLO_BUILD_FOR_HOST", False)
    if is_for_host:
        builds = best_for_this_cpu(builds)
    found = [extension(f"_cpu_{name}", "cpu/**/*.cpp", flags) for name, flags in builds.items()]

    nvcc = cuda_compiler.find_nvcc()
    has_use_for_cuda = not is_for_host or shutil.which("nvidia-smi") is not None
    if not switch("OSLO_BUILD_CUDA", has_use_for_cuda and nvcc is not None):
        return found
    # pip runs this file once to learn what the build requires, and only then installs the compiler's wheels.
    flags = architecture_flags(cuda_compiler.architectures(nvcc, is_for_host)) if nvcc else []
    return [*found, extension("_cuda", "cuda/*.cu", flags)]


def find_nvcc(is_needed: bool) -> list[str]:
    """Raises or warns if there is none, unless nobody would miss the CUDA kernels."""
    if nvcc := cuda_compiler.find_nvcc():
        return nvcc
    if is_needed:
        raise OptionError("OSLO_BUILD_CUDA=1, but nvcc is not on PATH, in CUDA_HOME or among the installed wheels.")
    if switch("OSLO_BUILD_CUDA", True) and (advice := cuda_compiler.why_no_compiler()):
        print(f"warning: there is a GPU but no nvcc, so the CUDA kernels are left out. {advice}", file=sys.stderr)
    return []


def find_compiler() -> list[str]:
    command = shlex.split(os.environ.get("CXX") or "c++")
    if sys.platform == "win32":
        raise CompileError(f"The native kernels do not build on Windows. {WAY_OUT}")
    if not shutil.which(command[0]):
        raise CompileError(f"No C++ compiler: {command[0]!r} was not found. Install g++ or clang++. {WAY_OUT}")
    return command


def openmp_flags(compiler: list[str], folder: Path) -> list[str]:
    probe = [*compiler, "-fopenmp", "-x", "c++", "-", "-o", str(folder / "openmp_probe")]
    program = b"#include <omp.h>\nint main() { return omp_get_max_threads(); }"
    if subprocess.run(probe, input=program, capture_output=True).returncode == 0:
        return ["-fopenmp"]
    print("warning: the compiler has no OpenMP, so the native kernels will use one thread", file=sys.stderr)
    return ["-Wno-unknown-pragmas"]


class BuildWithNinja(build_ext):
    def build_extensions(self) -> None:
        import ninja
        import pybind11

        folder = Path(self.build_temp)
        folder.mkdir(parents=True, exist_ok=True)
        compiler = find_compiler()
        cxx = [*compiler, *openmp_flags(compiler, folder), *FLAGS]
        has_cuda = any(module.name.endswith("_cuda") for module in self.extensions)
        nvcc = [*find_nvcc(has_cuda), *CUDA_FLAGS]
        includes = ["-isystem", pybind11.get_include(), "-isystem", sysconfig.get_path("include")]
        linking = ["-shared", *(["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else [])]

        script = folder / "build.ninja"
        with script.open("w") as file:
            writer = ninja.Writer(file, width=10_000)
            writer.variable("builddir", ninja.escape(str(folder)))
            writer.rule("compile", "$cxx -MMD -MF $out.d -c $in -o $out", "compile $out", "$out.d", deps="gcc")
            writer.rule("link", "$cxx $in -o $out", "link $out")

            def step(rule: str, output: str, inputs: list[str], command: list[str]) -> str:
                writer.build(output, rule, inputs, variables={"cxx": ninja.escape(shlex.join(command))})
                return output

            for module in self.extensions:
                name = module.name.rpartition(".")[2]
                driver = [*(nvcc if name == "_cuda" else cxx), *module.extra_compile_args]
                command = [*driver, *includes, f"-DOSLO_MODULE={name}"]
                objects = [step("compile", f"{folder / name / path}.o", [path], command) for path in module.sources]
                step("link", self.get_ext_fullpath(module.name), objects, [*driver, *linking])

        program = shutil.which("ninja", path=ninja.BIN_DIR) or "ninja"
        if subprocess.run([program, "-f", str(script)]).returncode:
            ways_out = f"{CUDA_WAY_OUT} {WAY_OUT}" if has_cuda else WAY_OUT
            raise CompileError(f"The native kernels did not compile; the compiler's messages are above. {ways_out}")


setup(ext_modules=extensions(), cmdclass={"build_ext": BuildWithNinja})
