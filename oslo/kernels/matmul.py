"""A matrix product into a given tensor, by whichever routine is faster on this device."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from oslo.kernels import native

MAX_MATVEC_ROWS = 32  # up to here, streaming a weight as it lies beats packing it into tiles


def matmul(a: Tensor, b: Tensor, out: Tensor, bias: Tensor | None = None, adds: bool = False) -> Tensor:
    """`out = a @ b.T + bias`. Records no gradient.

    Args:
        a: (..., in_features).
        b: (out_features, in_features).
        out: (..., out_features), with contiguous, evenly spaced rows.
        bias: (out_features).
        adds: whether to add to what `out` holds, instead of overwriting it.

    Returns:
        `out`.
    """
    out_features, in_features = b.shape
    rows = a.shape[:-1].numel()
    if a.shape[-1] != in_features or out.shape[-1] != out_features or out.numel() != rows * out_features:
        raise ValueError(f"Cannot multiply {tuple(a.shape)} by a weight of {tuple(b.shape)} into {tuple(out.shape)}.")
    if not a.dtype == b.dtype == out.dtype:
        raise TypeError(f"Cannot multiply {a.dtype} by a weight of {b.dtype} into {out.dtype}.")
    if uses_kernel(a, b, bias):
        native.launch("matmul", (_as_operand(a), _as_operand(b), bias), (out,), adds)
        return out
    return matmul_reference(a, b, out, bias, adds)


def matmul_reference(a: Tensor, b: Tensor, out: Tensor, bias: Tensor | None = None, adds: bool = False) -> Tensor:
    """`matmul` by PyTorch's library: MKL, oneDNN or cuBLAS."""
    rows = a.shape[:-1].numel()
    a_2d = a.reshape(rows, a.shape[-1])
    out_2d = out.view(rows, b.shape[0])
    if adds:
        out_2d.addmm_(a_2d, b.t())
        return out if bias is None else out.add_(bias)
    if bias is None:
        torch.mm(a_2d, b.t(), out=out_2d)
    else:
        torch.addmm(bias.to(a.dtype), a_2d, b.t(), out=out_2d)
    return out


def matvec(x: Tensor, weights: Sequence[Tensor], bias: Tensor | None) -> Tensor | None:
    """`x @ cat(weights).T + bias` in one native call, for the few rows of a decoding step on the CPU.

    The shapes are those of `linear.linear`. Returns None if the kernel does not take these tensors.
    """
    *leading, in_features = x.shape
    has_few_rows = 0 < x.numel() <= MAX_MATVEC_ROWS * in_features
    if not (x.is_cpu and has_few_rows) or torch.compiler.is_compiling():
        return None
    if not native.supports("matmul", x, *weights, bias):
        return None
    out = x.new_empty((*leading, sum([weight.shape[0] for weight in weights])))
    has_run = native.required_library("cpu").matvec(x.contiguous(), weights, bias, out)  # it checks its own arguments
    return out if has_run else None


def uses_kernel(a: Tensor, *others: Tensor | None) -> bool:
    """Whether a large product of these tensors goes to oslo's kernel, and not to PyTorch's library."""
    return a.is_cpu and prefers_native(a.dtype) and native.supports("matmul", a, *others)


@torch.compiler.assume_constant_result
def prefers_native(dtype: torch.dtype) -> bool:
    """Whether large products on the CPU go to oslo's kernel. A rule and not a timing, so every run rounds alike."""
    return dtype not in _vendor_dtypes()


@functools.cache
def _vendor_dtypes() -> tuple[torch.dtype, ...]:
    """The dtypes in which PyTorch's library is faster on this CPU. MKL is tuned for Intel, oneDNN's bf16 for AMX."""
    cpu = torch.cpu.get_capabilities()
    has_vector_build = any(build != "portable" for build in native.usable_builds())
    if not has_vector_build or cpu.get("amx_bf16"):
        return (torch.float32, torch.bfloat16)
    if "AMD" in str(cpu.get("cpu_name")):
        return ()
    return (torch.float32,)


def _as_operand(x: Tensor) -> Tensor:
    """`x` as the kernel reads it: contiguous, or a matrix that is stored by rows or by columns."""
    if x.is_contiguous():
        return x
    is_strided_matrix = x.ndim == 2 and 1 in x.stride() and 0 not in x.stride()
    return x if is_strided_matrix else x.contiguous()
