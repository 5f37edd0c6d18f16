"""Under autocast, gives a call's micro-batches, or the calls in one region, one 16-bit copy of each weight."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from oslo import call_context
from oslo.compat.derivatives import first_order_only
from oslo.compat.torch_private import count_of_writes
from oslo.kernels import buffers

with torch.inference_mode(False):
    _MARKER = torch.zeros(1, 1, dtype=torch.float32, device="cpu", requires_grad=True)


@contextmanager
def sharing_casts(casts: call_context.WeightCasts) -> Iterator[None]:
    """Keeps the body's casts in `casts`, unless an outer scope does. No weight may change while that is in use."""
    outer = call_context.current.weight_casts
    with call_context.using(weight_casts=casts if outer is None else outer):
        yield


def casts_of_region() -> call_context.WeightCasts:
    """Those of the calls under the outermost `autocast`. They are dropped when it ends, as torch's own are.

    torch does not say when that is. But it keeps its cast of a leaf for just as long, and the node of that holds them.
    """
    with torch.autocast("cpu", torch.bfloat16):
        product: Any = _MARKER @ _MARKER
    (cast, _), _ = product.grad_fn.next_functions
    return cast.metadata.setdefault("casts", {})


def cast_weight(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """`weight.to(dtype)`, which inside `sharing_casts` is computed once for each weight."""
    if weight.dtype == dtype or torch.compiler.is_compiling():
        return weight.to(dtype)
    casts = call_context.current.weight_casts
    if casts is None:
        return _KnownCast.apply(weight, _cast(weight.detach(), dtype)) if _is_pooled(weight) else weight.to(dtype)
    # By memory, since a layer may be given a new view of its parameter in each call.
    storage = weight.untyped_storage()
    key = (id(storage), weight.storage_offset(), weight.shape, weight.stride(), dtype)
    writes = count_of_writes(weight)  # a hook may clip a weight before each micro-batch
    if key not in casts or casts[key][1] != writes:
        casts[key] = storage, writes, _cast(weight.detach(), dtype)  # the storage is held so that no other gets its id
    _, _, copy = casts[key]
    return _KnownCast.apply(weight, copy)


def _is_pooled(x: Tensor) -> bool:
    return x.is_cpu and type(x) in (Tensor, nn.Parameter) and x.is_contiguous()


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Fresh memory would cost a CPU more in page faults than the cast itself does."""
    return buffers.empty(x, dtype=dtype).copy_(x) if _is_pooled(x) else x.to(dtype)


class _KnownCast(torch.autograd.Function):
    """A cast whose result exists already. Each micro-batch gets its own node, so their gradients add up in fp32."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, copy: Tensor) -> Tensor:
        ctx.dtype = weight.dtype
        return copy.detach()

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _cast(grad, ctx.dtype), None
