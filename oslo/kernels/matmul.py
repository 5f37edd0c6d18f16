"""A matrix product into a given tensor, by whichever routine is faster on this device."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from oslo.kernels import native

FEW_ROWS = 32  # up to here, streaming a matrix as it lies beats packing it


@functools.cache
def _vendor_dtypes() -> tuple[torch.dtype, ...]:
    """Those for which PyTorch's library is tuned for this CPU. MKL is for Intel's only, and oneDNN's bf16 for AMX."""
    cpu = torch.cpu.get_capabilities()
    if native.usable_builds()[:1] in ([], ["portable"]) or cpu.get("amx_bf16"):
        return torch.float32, torch.bfloat16
    return () if "AMD" in str(cpu.get("cpu_name")) else (torch.float32,)


@torch.compiler.assume_constant_result
def prefers_native(dtype: torch.dtype) -> bool:
    """For large products on the CPU. A rule, and not a timing, so that every run rounds alike."""
    return dtype not in _vendor_dtypes()


def matmul_reference(a: Tensor, b: Tensor, out: Tensor, bias: Tensor | None = None, adds: bool = False) -> Tensor:
    rows = a.shape[:-1].numel()
    left, flat = a.reshape(rows, a.shape[-1]), out.view(rows, b.shape[0])
    if adds:
        flat.addmm_(left, b.t())
        return out if bias is None else out.add_(bias)
    if bias is None:
        torch.mm(left, b.t(), out=flat)
    else:
        torch.addmm(bias.to(a.dtype), left, b.t(), out=flat)
    return out


def _as_operand(x: Tensor) -> Tensor:
    return x if x.is_contiguous() or (x.ndim == 2 and 1 in x.stride() and 0 not in x.stride()) else x.contiguous()


def matmul(a: Tensor, b: Tensor, out: Tensor, bias: Tensor | None = None, adds: bool = False) -> Tensor:
    """`out = a @ b.T + bias`, plus what `out` holds if `adds`. Records no gradient.

    a: (..., depth); b: (width, depth); bias: (width); out: (..., width), with evenly spaced, contiguous rows.
    """
    width, depth = b.shape
    rows = a.shape[:-1].numel()
    if a.shape[-1] != depth or out.shape[-1] != width or out.numel() != rows * width:
        raise ValueError(f"Cannot multiply {tuple(a.shape)} by a weight of {tuple(b.shape)} into {tuple(out.shape)}.")
    if not a.dtype == b.dtype == out.dtype:
        raise TypeError(f"Cannot multiply {a.dtype} by a weight of {b.dtype} into {out.dtype}.")
    if a.is_cpu and prefers_native(a.dtype) and native.supports("matmul", a, b, bias):
        native.launch("matmul", (_as_operand(a), _as_operand(b), bias), (out,), adds)
        return out
    return matmul_reference(a, b, out, bias, adds)


def matvec(a: Tensor, bs: Sequence[Tensor], bias: Tensor | None) -> Tensor | None:
    """`a @ cat(bs).T + bias` for the few rows of a decoding step on the CPU, or None if that is not the case."""
    *leading, depth = a.shape
    if not (a.is_cpu and 0 < a.numel() <= FEW_ROWS * depth) or torch.compiler.is_compiling():
        return None
    if not native.supports("matmul", a, *bs, bias):
        return None
    out = a.new_empty((*leading, sum([b.shape[0] for b in bs])))
    return out if native.library("cpu").matvec(a.contiguous(), bs, bias, out) else None
