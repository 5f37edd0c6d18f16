"""What the operations share in getting tensors ready for a kernel, and in taking its results."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from oslo.kernels import buffers

_CUDA_RUNS = 1024  # enough blocks to fill a large GPU, and few enough that their sums are small beside the input
_ROWS_PER_RUN = 4


def by_rows(x: Tensor) -> Tensor:
    """The tensor, copied unless its rows are contiguous and evenly spaced."""
    return x if x.ndim == 2 and x.stride(1) == 1 else x.contiguous()


def with_contiguous_rows(x: Tensor) -> Tensor:
    """For the kernels that follow a stride in each leading dimension."""
    return x if x.stride(-1) == 1 else x.contiguous()


def checked(name: str, tensor: Tensor | None, shape: tuple[int, ...]) -> Tensor | None:
    """The tensor, as `by_rows` gives it. Kernels read raw memory, so a wrong shape must stop here."""
    if tensor is None:
        return None
    if tensor.shape != shape:
        raise ValueError(f"{name} must have the shape {tuple(shape)}, but has {tuple(tensor.shape)}.")
    return by_rows(tensor)


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """The dtype in which autocast would multiply `x`, if it is on."""
    device = "cpu" if x.is_cpu else x.device.type  # the first is several times as quick
    is_cast = device != "meta" and torch.is_autocast_enabled(device) and x.dtype != torch.float64
    return torch.get_autocast_dtype(device) if is_cast else None


def without_autocast(x: Tensor) -> AbstractContextManager[Any]:
    return nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False)


@torch.compiler.assume_constant_result
def cpu_threads() -> int:
    return torch.get_num_threads()


def partial_sums(x: Tensor, is_needed: bool) -> Tensor | None:
    """Room for a kernel to sum the columns of `x`, with a row for each of its threads or blocks."""
    if not is_needed:
        return None
    runs = cpu_threads() if x.is_cpu else min(x.shape[:-1].numel() // _ROWS_PER_RUN + 1, _CUDA_RUNS)
    return buffers.empty(x, (runs, x.shape[-1]), torch.float32)


def summed(sums: Tensor | None) -> Tensor | None:
    """Autograd casts it to the parameter's dtype."""
    return None if sums is None else sums.sum(0)


class _NoGraph:
    needs_input_grad = (False,) * 8

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        pass


def apply(function: Any, *arguments: Any) -> Any:
    """`function.apply`. Without gradients it skips autograd, which costs more than a decoding step's kernel."""
    return function.apply(*arguments) if torch.is_grad_enabled() else function.forward(_NoGraph(), *arguments)
