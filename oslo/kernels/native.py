"""Finds the native kernels that suit this machine, and hands tensors to them."""

import functools
import importlib
import importlib.util
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

_CPU_BUILDS = ("avx512_bf16", "avx512", "avx2", "portable")  # a CPU that runs one also runs those after it
_CPU_DTYPES = (torch.float32, torch.bfloat16)
_CPU_ONLY = ("matmul", "attention")  # on CUDA these are PyTorch's by design, which is no cause for a warning

launched: set[str] = set()  # the kernels that have run, for a check to report
checker: Any = None  # `selfcheck`, which the package sets: it needs the operations, and they need this module
_verdicts: dict[tuple[Any, ...], bool] = {}
_is_simulating = False
_is_quiet = False


def usable_builds() -> list[str]:
    """The CPU builds that are installed and that this CPU runs, best first. `ATEN_CPU_CAPABILITY` lowers the choice."""
    capability = torch.backends.cpu.get_cpu_capability().lower()
    if capability == "avx512" and torch.cpu.get_capabilities().get("avx512_bf16"):
        capability = "avx512_bf16"
    candidates = _CPU_BUILDS[_CPU_BUILDS.index(capability) if capability in _CPU_BUILDS else -1 :]
    return [build for build in candidates if importlib.util.find_spec(f"oslo.kernels._cpu_{build}")]


def load(build: str) -> Any:
    return importlib.import_module(f"oslo.kernels._cpu_{build}")


@functools.cache
def library(device_type: str) -> Any:
    """The module with that device's kernels, or None."""
    if device_type == "cpu":
        return next(map(load, usable_builds()), None)
    if device_type == "cuda" and not torch.version.hip and importlib.util.find_spec("oslo.kernels._cuda"):
        return importlib.import_module("oslo.kernels._cuda")
    return None


def describe(device: torch.device) -> str:
    """What fused operations run on, for people to read."""
    if reason := _obstacle(device, [torch.float32]):
        return f"PyTorch references ({reason})"
    if device.type == "cuda":
        return "native, CUDA"
    return f"native, {usable_builds()[0]}, {'OpenMP' if library('cpu').is_threaded else 'one thread'}"


def _obstacle(device: torch.device, dtypes: Sequence[torch.dtype]) -> str | None:
    if library("cpu") is None and library(device.type) is None:
        return "oslo was installed without native kernels; reinstall it with CPP_AVAILABLE=1 to build them"
    if (kernels := library(device.type)) is None:
        if device.type == "cuda" and not torch.version.hip:
            return "oslo was installed without its CUDA kernels; reinstall it with nvcc on PATH to build them"
        return f"there are no native kernels for {'ROCm' if device.type == 'cuda' else device.type} devices"
    for dtype in dtypes:
        if dtype not in _CPU_DTYPES and not (kernels.is_cuda and dtype == torch.float16):
            return f"there are no native kernels for {dtype} on {device.type}"
    return None


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(f"Fused modules are using PyTorch operations: {reason}.", stacklevel=3)


@torch.compiler.assume_constant_result
def warn_of_fallback(reason: str) -> None:
    """Warns once for each reason."""
    if not _is_quiet:
        _warn_once(reason)


@contextmanager
def without_warnings() -> Iterator[None]:
    """For a model that is not the user's, whose fallbacks must not use up the one warning for each reason."""
    global _is_quiet
    outer, _is_quiet = _is_quiet, True
    try:
        yield
    finally:
        _is_quiet = outer


@contextmanager
def simulating() -> Iterator[None]:
    """In the body the meta device stands for a GPU, whose kernels take their outputs' memory and compute nothing."""
    global _is_simulating
    outer, _is_simulating = _is_simulating, True
    try:
        yield
    finally:
        _is_simulating = outer


def forget() -> None:
    """Forgets which kernels were found fit, and which warnings were given."""
    _verdicts.clear()
    _warn_once.cache_clear()


@torch.compiler.assume_constant_result
def _is_fit(*key: Any) -> bool:
    if (verdict := _verdicts.get(key)) is not None:
        return verdict
    operation, device, *dtypes = key
    is_cuda = device.type != "cpu" or getattr(library("cpu"), "is_cuda", False)
    if is_cuda and operation in _CPU_ONLY:
        return _verdicts.setdefault(key, False)
    if checker.is_running():
        return True
    reason = _obstacle(device, dtypes) or (checker.fault(operation, device, dtypes) if is_cuda else None)
    if reason:
        warn_of_fallback(reason)
    return _verdicts.setdefault(key, not reason)


def refuse_tracing() -> None:
    if torch.jit.is_tracing():
        raise RuntimeError(
            "torch.jit.trace cannot record a fused or sharded model, since it sees neither kernels nor collectives. "
            "Trace a whole model after model.unfuse(), or use torch.compile."
        )


def supports(operation: str, x: Tensor, *others: Tensor | None) -> bool:
    """Whether the operation's native kernels take these tensors. If not, the user is told why."""
    refuse_tracing()
    device, dtypes = x.device, []
    for tensor in (x, *others):
        if tensor is None:
            continue
        if type(tensor) is not Tensor and type(tensor) is not nn.Parameter:
            warn_of_fallback(f"there are no native kernels for a {type(tensor).__name__}")
            return False
        if tensor.device != device:
            raise RuntimeError(f"{operation} needs its tensors on one device, but has {device} and {tensor.device}.")
        dtypes.append(tensor.dtype)
    if _is_simulating and x.is_meta:
        return operation not in _CPU_ONLY
    return _is_fit(operation, device, *dtypes)


def _launch(kernel: str, inputs: Sequence[Any], outputs: Sequence[Any], settings: Sequence[Any]) -> None:
    kernels = library("cpu" if inputs[0].is_cpu else "cuda")
    if not inputs[0].is_cpu:
        device = inputs[0].device
        kernels.set_target(device.index, torch.cuda.current_stream(device).cuda_stream)
    getattr(kernels, kernel)(*inputs, *outputs, *settings)
    launched.add(kernel)


# One operator stands for every kernel in a compiled graph. Calling it costs many times a direct call. The compiler
# cannot take None among the tensors that an operator writes, so absent outputs are marked apart.
@torch.library.custom_op(
    "oslo::launch",
    mutates_args=["outputs"],
    schema="(str kernel, Tensor?[] inputs, Tensor(a!)[] outputs, bool[] is_present, Scalar[] settings) -> ()",
)
def _launch_in_graph(kernel: str, inputs: Any, outputs: Any, is_present: Any, settings: Any) -> None:
    remaining = iter(outputs)
    _launch(kernel, inputs, [next(remaining) if present else None for present in is_present], settings)


def launch(kernel: str, inputs: Sequence[Tensor | None], outputs: Sequence[Tensor | None], *settings: float) -> None:
    """Runs a kernel of csrc/common/kernels.h or csrc/cpu/products.h."""
    if torch.compiler.is_compiling():
        present = [output for output in outputs if output is not None]
        _launch_in_graph(kernel, list(inputs), present, [output is not None for output in outputs], list(settings))
    elif not _is_simulating:
        _launch(kernel, inputs, outputs, settings)
