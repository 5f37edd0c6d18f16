"""Chooses what runs an operation, and holds what the wrappers of the native kernels share."""

import functools
import importlib
import os
from enum import Enum, auto
from math import ceil

import torch
from torch import Tensor

from oslo.extras import is_installed
from oslo.kernels import buffers, native, selfcheck
from oslo.kernels.arguments import cpu_threads, with_contiguous_rows
from oslo.progress import announce

_MOST_HEADS_IN_PART = 8  # whose states stay in a core's cache together
_PARTS_PER_THREAD = 4  # enough that an odd one out costs little


class Backend(Enum):
    TORCH = auto()
    NATIVE = auto()
    FLA = auto()  # flash-linear-attention


def backend_for(operation: str, is_native: bool, x: Tensor, *others: Tensor | None) -> Backend:
    """The fastest backend that takes these floating-point tensors. A fallback to PyTorch's operations warns."""
    if not is_native or not x.numel():
        return Backend.TORCH
    if _is_on_gpu(x):
        dtypes = [tensor.dtype for tensor in (x, *others) if tensor is not None]
        return Backend.FLA if _is_fla_usable(operation, x.device, *dtypes) else Backend.TORCH
    if x.is_cpu and emulates_cuda():
        return Backend.TORCH
    return Backend.NATIVE if native.supports(operation, x, *others) else Backend.TORCH


def falls_back(is_beyond_kernel: bool, reason: str) -> bool:
    """Returns the condition, and warns with the reason if it holds."""
    if is_beyond_kernel:
        native.warn_of_fallback(reason)
    return is_beyond_kernel


def _is_on_gpu(x: Tensor) -> bool:
    return x.is_cuda


@torch.compiler.assume_constant_result
def emulates_cuda() -> bool:
    """Whether the CPU's kernels are csrc/cuda's, as in some tests. Of these operations, those have the convolution."""
    return getattr(native.library("cpu"), "is_cuda", False)


@torch.compiler.assume_constant_result
def _is_fla_usable(operation: str, device: torch.device, *dtypes: torch.dtype) -> bool:
    reason = _why_not_fla(operation, device, dtypes)
    if reason is not None:
        native.warn_of_fallback(reason)
    return reason is None


@functools.cache
def _why_not_fla(operation: str, device: torch.device, dtypes: tuple[torch.dtype, ...]) -> str | None:
    if torch.float64 in dtypes:
        return f"there are no kernels for {torch.float64} on {device.type}"
    if not is_installed("fla"):
        return (
            "on a GPU, recurrent layers need flash-linear-attention. "
            "Install oslo's linear-attention extra: pip install '.[linear-attention]'"
        )
    is_fp32 = all(dtype == torch.float32 for dtype in dtypes)
    if is_fp32 and os.environ.get("TRITON_F32_DEFAULT") != "ieee":
        return "flash-linear-attention multiplies fp32 in TF32. Use 16 bits, or set TRITON_F32_DEFAULT=ieee"
    try:
        importlib.import_module("oslo.kernels.recurrent.flash_linear_cases")
        _announce_compiling()
        with importlib.import_module("oslo.compat.triton_private").without_tuning():
            fault = selfcheck.find_fault(operation, device, dtypes)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton compiles on first use, and its errors have no common class
        return f"flash-linear-attention, of the linear-attention extra, cannot run {operation} ({error!r})"
    return None if fault is None else f"in flash-linear-attention, {fault}"


@functools.cache
def _announce_compiling() -> None:
    announce("Preparing flash-linear-attention's kernels. On a new machine, Triton compiles and tunes them for minutes")


def in_one_dtype(*tensors: Tensor) -> list[Tensor]:
    """For a kernel that reads them all alike. Those that have the widest dtype and contiguous rows are not copied."""
    dtype = functools.reduce(torch.promote_types, [tensor.dtype for tensor in tensors])
    return [with_contiguous_rows(tensor.to(dtype)) for tensor in tensors]


def as_state(state: Tensor | None) -> Tensor | None:
    """A state or its gradient as the kernels read it."""
    return None if state is None else state.float().contiguous()


def parts_in_group(values: Tensor, keys: Tensor) -> int:
    """Into how many parts the heads that share keys are cut. A part is one thread's work, and reads its keys once."""
    groups, heads, threads = keys.shape[0] * keys.shape[2], values.shape[2] // keys.shape[2], cpu_threads()
    for parts in range(ceil(heads / _MOST_HEADS_IN_PART), heads):
        is_even = heads % parts == 0 and groups * parts % threads == 0
        if is_even or groups * parts >= _PARTS_PER_THREAD * threads:
            return parts
    return heads


def new_gradient_by_part(keys: Tensor, parts: int) -> Tensor:
    """Room for each part's share of the gradient of `keys`."""
    batch, length, groups, width = keys.shape
    return buffers.empty(keys, (batch, length, groups * parts, width))


def add_parts(gradient: Tensor, parts: int) -> Tensor:
    """(batch, length, groups * parts, width) -> (batch, length, groups, width)."""
    return gradient if parts == 1 else gradient.unflatten(2, (-1, parts)).sum(3)
