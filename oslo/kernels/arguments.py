"""What the operations share in getting tensors ready for a kernel, and in taking its results."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from oslo.kernels import buffers

_MAX_CUDA_BLOCKS = 1024  # enough to fill a large GPU, and few enough that their sums are small beside the input
_ROWS_PER_CUDA_BLOCK = 4


def as_rows(x: Tensor) -> Tensor:
    """`x` for a kernel that sees it as a matrix: copied, unless its rows are contiguous and evenly spaced."""
    return x if x.ndim == 2 and x.stride(1) == 1 else x.contiguous()


def with_contiguous_rows(x: Tensor) -> Tensor:
    """`x` for a kernel that follows the stride of each leading dimension: copied, unless its last stride is 1."""
    return x if x.stride(-1) == 1 else x.contiguous()


def checked(name: str, tensor: Tensor | None, shape: tuple[int, ...]) -> Tensor | None:
    """`as_rows(tensor)`, after a check of its shape. Kernels read raw memory, so a wrong shape must stop here."""
    if tensor is None:
        return None
    if tensor.shape != shape:
        raise ValueError(f"{name} must have the shape {tuple(shape)}, but has {tuple(tensor.shape)}.")
    return as_rows(tensor)


def _has_autocast(x: Tensor) -> bool:
    return x.is_cpu or x.is_cuda or torch.amp.is_autocast_available(x.device.type)


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """The dtype in which autocast would multiply `x`, or None if autocast would leave it alone."""
    device = "cpu" if x.is_cpu else x.device.type  # `is_cpu` is several times as quick
    is_cast = _has_autocast(x) and torch.is_autocast_enabled(device) and x.dtype != torch.float64
    return torch.get_autocast_dtype(device) if is_cast else None


def wide_dtype(x: Tensor) -> torch.dtype:
    """The dtype of sums over `x`: fp32, unless `x` is wider."""
    return torch.promote_types(x.dtype, torch.float32)


def concatenated(tensors: Sequence[Tensor]) -> Tensor:
    """`torch.cat`, for weights. The CPU's autocast refuses to join tensors of the 16-bit dtype that is not its own."""
    with nullcontext() if autocast_dtype(tensors[0]) is None else without_autocast(tensors[0]):
        return torch.cat(list(tensors))


def without_autocast(x: Tensor) -> AbstractContextManager[object]:
    """Switches autocast off on the device of `x`."""
    return torch.autocast(x.device.type, enabled=False) if _has_autocast(x) else nullcontext()


@torch.compiler.assume_constant_result
def cpu_threads() -> int:
    """`torch.get_num_threads`, which `torch.compile` cannot trace."""
    return torch.get_num_threads()


def new_partial_sums(x: Tensor, is_needed: bool) -> Tensor | None:
    """Room for a kernel to sum a gradient over the rows of `x`, as for a bias. None if it is not needed.

    x: (..., features) -> (workers, features) in fp32, with a row for each CPU thread or CUDA block.
    """
    if not is_needed:
        return None
    workers = cpu_threads() if x.is_cpu else min(x.shape[:-1].numel() // _ROWS_PER_CUDA_BLOCK + 1, _MAX_CUDA_BLOCKS)
    return buffers.empty(x, (workers, x.shape[-1]), torch.float32)


def add_partial_sums(sums: Tensor | None) -> Tensor | None:
    """(workers, features) -> (features). Autograd casts the result to its parameter's dtype."""
    return None if sums is None else sums.sum(0)


def at_positions(values: Tensor, positions: Tensor, shape: torch.Size) -> Tensor:
    """Undoes the dropping of ignored positions, which get zeros: (rows) -> `shape`."""
    return values.new_zeros(shape.numel()).index_copy(0, positions, values).view(shape)


class _NoGradContext:
    """Stands in for the `ctx` of an autograd function that will have no backward pass."""

    needs_input_grad = (False,) * 8

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        pass

    def mark_dirty(self, *tensors: Tensor) -> None:
        pass


def apply(function: type[torch.autograd.Function], *arguments: object) -> Any:
    """`function.apply`. Without gradients it skips autograd, which costs more than a decoding step's kernel."""
    if torch.is_grad_enabled():
        return function.apply(*arguments)
    return function.forward(_NoGradContext(), *arguments)
