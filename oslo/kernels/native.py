"""Finds the native kernels that suit this machine, and hands tensors to them.

An operation asks `supports` whether its tensors can go to a kernel. If so it calls `launch`, and if not its reference.
"""

import functools
import importlib
import importlib.util
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType

import torch
from torch import Tensor, nn

from oslo.compat.torch_private import current_cuda_stream
from oslo.cpu_builds import load, usable_builds
from oslo.kernels import selfcheck

_CPU_DTYPES = (torch.float32, torch.bfloat16)
_CPU_ONLY = (
    "matmul",
    "attention",
    "sampling",
)  # on CUDA these are PyTorch's by design, which is no cause for a warning

launched: set[str] = set()  # the names of the kernels that have run, for `oslo check` to report
_usable: dict[tuple[str, torch.device, tuple[torch.dtype, ...]], bool] = {}  # by operation, device and dtypes
_is_simulating = False
_is_quiet = False


@functools.cache
def library(device_type: str) -> ModuleType | None:
    """The extension module with that device's kernels, or None if there is none."""
    if device_type == "cpu":
        builds = usable_builds()
        return load(builds[0]) if builds else None
    if device_type == "cuda" and not torch.version.hip and importlib.util.find_spec("oslo.kernels._cuda"):
        return importlib.import_module("oslo.kernels._cuda")
    return None


def required_library(device_type: str) -> ModuleType:
    """`library`, for a caller to whom `supports` has said yes."""
    kernels = library(device_type)
    assert kernels is not None
    return kernels


def describe(device: torch.device) -> str:
    """What fused operations run on, for people to read."""
    if reason := _why_unavailable(device, [torch.float32]):
        return f"PyTorch references ({reason})"
    if device.type == "cuda":
        return "native, CUDA"
    threading = "OpenMP" if required_library("cpu").is_threaded else "one thread"
    return f"native, {usable_builds()[0]}, {threading}"


def _why_unavailable(device: torch.device, dtypes: Sequence[torch.dtype]) -> str | None:
    """Why no kernel is installed for this device and these dtypes, or None if one is."""
    kernels = library(device.type)
    if kernels is None:
        if library("cpu") is None:
            return "oslo was installed without native kernels; reinstall it with CPP_AVAILABLE=1 to build them"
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
    """Tells the user that PyTorch's operations run in a kernel's place, once for each reason."""
    if not _is_quiet:
        _warn_once(reason)


@contextmanager
def without_warnings() -> Iterator[None]:
    """Silences `warn_of_fallback` for oslo's own trial models, which must not use up the user's one warning."""
    global _is_quiet
    was_quiet = _is_quiet
    _is_quiet = True
    try:
        yield
    finally:
        _is_quiet = was_quiet


@contextmanager
def simulating() -> Iterator[None]:
    """In the body the meta device stands for a GPU, whose kernels take their outputs' memory and compute nothing."""
    global _is_simulating
    was_simulating = _is_simulating
    _is_simulating = True
    try:
        yield
    finally:
        _is_simulating = was_simulating


def refuse_tracing() -> None:
    """Raises under `torch.jit.trace`, whose graph would silently leave out kernels and collectives."""
    if torch.jit.is_tracing():
        raise RuntimeError(
            "torch.jit.trace cannot record a fused or sharded model, since it sees neither kernels nor collectives. "
            "Trace a whole model after model.unfuse(), or use torch.compile."
        )


def supports(operation: str, x: Tensor, *others: Tensor | None) -> bool:
    """Whether the operation's native kernels take these tensors. If not, the user is told why.

    Args:
        operation: the name under which the operation declares its cases to `selfcheck.cases_for`.
        x: its first floating-point tensor, which decides the device.
        others: its other floating-point tensors. None stands for an absent one.
    """
    refuse_tracing()
    device = x.device
    dtypes = []
    for tensor in (x, *others):
        if tensor is None:
            continue
        if type(tensor) not in (Tensor, nn.Parameter):  # torch.compile in torch 2.11 gets `is` wrong here
            warn_of_fallback(f"there are no native kernels for a {type(tensor).__name__}")
            return False
        if tensor.device != device:
            raise RuntimeError(f"{operation} needs its tensors on one device, but has {device} and {tensor.device}.")
        dtypes.append(tensor.dtype)
    if _is_simulating and x.is_meta:
        return operation not in _CPU_ONLY
    return _is_usable(operation, device, *dtypes)


@torch.compiler.assume_constant_result
def _is_usable(operation: str, device: torch.device, *dtypes: torch.dtype) -> bool:
    """Whether there are such kernels and, if they are CUDA's, whether they pass the self-check. Decided once."""
    key = (operation, device, dtypes)
    known = _usable.get(key)
    if known is not None:
        return known

    is_cuda = device.type != "cpu" or getattr(library("cpu"), "is_cuda", False)  # the tests emulate CUDA on the CPU
    if is_cuda and operation in _CPU_ONLY:
        return _usable.setdefault(key, False)
    if selfcheck.is_running():
        return True
    reason = _why_unavailable(device, dtypes)
    if reason is None and is_cuda:
        reason = selfcheck.find_fault(operation, device, dtypes)
    if reason is not None:
        warn_of_fallback(reason)
    return _usable.setdefault(key, reason is None)


def launch(kernel: str, inputs: Sequence[Tensor | None], outputs: Sequence[Tensor | None], *settings: float) -> None:
    """Runs a kernel, whose arguments are the inputs, the outputs and the settings, in that order.

    Args:
        kernel: its name in csrc/common/kernels.h or csrc/cpu/products.h.
        inputs: what it reads. The first is present, and decides the device.
        outputs: what it writes. None leaves that result out.
        settings: its scalar arguments.
    """
    if torch.compiler.is_compiling():
        present = [output for output in outputs if output is not None]
        is_present = [output is not None for output in outputs]
        _launch_in_graph(kernel, list(inputs), present, is_present, list(settings))
    elif not _is_simulating:
        _launch_now(kernel, inputs, outputs, settings)


def _launch_now(
    kernel: str, inputs: Sequence[Tensor | None], outputs: Sequence[Tensor | None], settings: Sequence[float]
) -> None:
    first = inputs[0]
    assert first is not None
    is_cpu = first.is_cpu
    kernels = library("cpu" if is_cpu else "cuda")
    assert kernels is not None
    if not is_cpu:
        index = first.get_device()
        kernels.set_target(index, current_cuda_stream(index))
    getattr(kernels, kernel)(*inputs, *outputs, *settings)
    launched.add(kernel)


# One operator stands for every kernel in a compiled graph. Calling it costs many times a direct call. The compiler
# cannot take None among the tensors that an operator writes, so absent outputs are marked apart.
@torch.library.custom_op(
    "oslo::launch",
    mutates_args=["outputs"],
    schema="(str kernel, Tensor?[] inputs, Tensor(a!)[] outputs, bool[] is_present, Scalar[] settings) -> ()",
)
def _launch_in_graph(
    kernel: str, inputs: list[Tensor | None], outputs: list[Tensor], is_present: list[bool], settings: list[float]
) -> None:
    remaining = iter(outputs)
    _launch_now(kernel, inputs, [next(remaining) if present else None for present in is_present], settings)
