"""Collectives along an axis of the mesh, with the gradients that tensor, context and expert ranks need."""

import builtins
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from oslo.call_context import current
from oslo.compat.derivatives import first_order_only, with_backward
from oslo.compat.torch_private import group_timeout
from oslo.distributed import shared_memory
from oslo.distributed.axis import Axis


def send_and_receive(transfers: list[dist.P2POp]) -> None:
    """Starts the transfers together, and waits for them all. torch refuses an empty list."""
    if transfers:
        for work in dist.batch_isend_irecv(transfers):
            work.wait()


def all_gather(x: Tensor, axis: Axis) -> Tensor:
    """(...) on each rank -> (ranks, ...)."""
    if axis.size == 1:
        return x[None]
    # The ranks are known to be in step only once `generate` has compared them.
    if current.generating_model is not None and (channel := shared_memory.channel_for(x, axis)):
        return shared_memory.all_gather(x, channel, axis.size)
    gathered = x.new_empty(axis.size, *x.shape)
    dist.all_gather(list(gathered), x.contiguous(), group=axis.group)
    return gathered


def all_gather_among(x: Tensor, axis: Axis, absent: Collection[int]) -> Tensor:
    """`all_gather` between the ranks of the axis that are not `absent`, which has ranks in the world."""
    present = [rank for rank in axis.ranks if rank not in absent]
    if len(present) == axis.size:
        return all_gather(x, axis)
    x = x.contiguous()
    gathered = x.expand(len(present), *x.shape).clone()
    transfers = []
    for rank, place in zip(present, gathered, strict=True):
        if rank != axis.ranks[axis.rank]:
            transfers += [dist.P2POp(dist.isend, x, rank, axis.group), dist.P2POp(dist.irecv, place, rank, axis.group)]
    send_and_receive(transfers)
    return gathered


def all_gather_objects(value: object, axis: Axis) -> list[Any]:
    """Every rank's picklable value, in the order of the axis."""
    values = [value] * axis.size
    if axis.size > 1:
        dist.all_gather_object(values, value, group=axis.group)
    return values


def wait_for_transfer(request: dist.Work, tensor: Tensor, group: dist.ProcessGroup) -> None:
    """Waits for the group's present timeout. By themselves, gloo's sends and receives keep its first one."""
    timeout = group_timeout(group) if tensor.is_cpu else None
    if timeout is None:
        request.wait()
    else:
        request.wait(timeout)


@contextmanager
def failing_together(axis: Axis) -> Iterator[None]:
    """Raises on every rank if the body, which must not communicate, raised on any."""
    try:
        yield
    except Exception as error:
        kind = next(cls for cls in type(error).__mro__ if cls.__module__ == "builtins")
        all_gather_objects((kind.__name__, str(error)), axis)
        raise
    for rank, failure in zip(axis.ranks, all_gather_objects(None, axis), strict=True):
        if failure:
            name, message = failure
            # Unicode errors cannot be built from a message alone.
            error_class = ValueError if "Unicode" in name else getattr(builtins, name)
            raise error_class(f"On rank {rank}: {message}")


class _SumGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, axis: Axis) -> Tensor:
        ctx.axis = axis
        return x

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        # Autograd may have handed the same tensor to another node.
        total = grad.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=ctx.axis.group)
        return total, None


class _SumParts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, axis: Axis) -> Tensor:
        ctx.mark_dirty(part)
        dist.all_reduce(part, group=axis.group)
        return part

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def _joined(part: Tensor, widths: Sequence[int], axis: Axis) -> Tensor:
    padded = all_gather(F.pad(part, (0, max(widths) - widths[axis.rank])), axis)  # it needs parts of one size
    return torch.cat([piece[..., :width] for piece, width in zip(padded, widths, strict=True)], dim=-1)


class _JoinParts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, widths: Sequence[int], axis: Axis) -> Tensor:
        ctx.start = sum(widths[: axis.rank])
        ctx.width = widths[axis.rank]
        return _joined(part, widths, axis)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.narrow(-1, ctx.start, ctx.width), None, None


def sum_gradients(x: Tensor, axis: Axis) -> Tensor:
    """Megatron's f: the identity forward, and an all-reduce of the gradient backward.

    It is for a tensor that every rank has and uses for its own part of the work, such as a column layer's input.
    """
    return _SumGradients.apply(x, axis) if x.requires_grad and axis.size > 1 else x


def sum_parts(part: Tensor, axis: Axis) -> Tensor:
    """Megatron's g: an all-reduce forward, which overwrites `part`, and the identity backward.

    It adds up the ranks' partial results, such as a row layer's products.
    """
    part = part.contiguous()
    if part.requires_grad:
        return _SumParts.apply(part, axis)
    is_inference = not torch.is_grad_enabled() and part.dtype in shared_memory.SUMMED_DTYPES
    if is_inference and (channel := shared_memory.channel_for(part, axis)):
        return shared_memory.all_reduce(part, channel)
    dist.all_reduce(part, group=axis.group)  # which torch.compile puts into its graph
    return part


def join_parts(part: Tensor, widths: Sequence[int], axis: Axis) -> Tensor:
    """Concatenates the ranks' features, (..., widths[rank]) -> (..., sum(widths)). Backward, each keeps its slice."""
    return _JoinParts.apply(part, widths, axis) if part.requires_grad else _joined(part, widths, axis)


def all_to_all(x: Tensor, sent: list[int], received: list[int], axis: Axis) -> Tensor:
    """(sum(sent), ...) -> (sum(received), ...). Rank r gets the next `sent[r]` rows, and gives `received[r]`."""

    def exchange(rows: Tensor) -> Tensor:
        result = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(result, rows.contiguous(), received, sent, group=axis.group)
        return result

    return with_backward(x, exchange, lambda grad: all_to_all(grad, received, sent, axis))


def start_all_to_all(x: Tensor, sent: list[int], received: list[int], axis: Axis) -> Callable[[], Tensor]:
    """Starts an `all_to_all`, and returns the function that waits for its result.

    The backward pass starts where the forward one waits, and waits where that starts. So both overlap the work between.
    """
    under_way: list[tuple[Any, Tensor]] = []

    def start(rows: Tensor, to_each: list[int], from_each: list[int]) -> Tensor:
        result = rows.new_empty(sum(from_each), *rows.shape[1:])
        work = dist.all_to_all_single(result, rows.contiguous(), from_each, to_each, group=axis.group, async_op=True)
        under_way.append((work, result))
        return result.detach()

    def start_back(grad: Tensor) -> Tensor:
        start(grad, received, sent)
        return grad  # which only has the shape that autograd expects here

    def wait(_: Tensor) -> Tensor:
        work, result = under_way.pop()
        work.wait()
        return result

    pending = with_backward(x, lambda rows: start(rows, sent, received), wait)
    return lambda: with_backward(pending, wait, start_back)


def scale_gradient(x: Tensor, factor: float) -> Tensor:
    """The identity, whose backward pass multiplies by `factor`.

    Every engine takes the mean of the ranks' gradients. Where ranks divide one batch's work, their sum is wanted, so
    the gradient is multiplied by their number where it enters that work, and divided again where it leaves.
    """
    # Detached and not a view, which the caller could not change in place.
    return with_backward(x, Tensor.detach, lambda grad: grad * factor) if x.requires_grad else x


def broadcast_from_first(tensor: Tensor, axis: Axis, device: torch.device) -> Tensor:
    """The first rank's values, on the device. A tensor that is there already may be overwritten."""
    value = tensor.detach().to(device).contiguous()
    if axis.size > 1:
        dist.broadcast(value, axis.ranks[0], group=axis.group)
    return value
