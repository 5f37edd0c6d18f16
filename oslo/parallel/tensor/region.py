"""The stretch of a branch, from its input to its row layer, in which ranks compute different things."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from oslo.compat.derivatives import first_order_only
from oslo.compat.linear import is_plain_linear
from oslo.compat.torch_private import child
from oslo.distributed import random
from oslo.distributed.axis import Axis
from oslo.distributed.collectives import sum_parts
from oslo.kernels.postponed import Offer
from oslo.parallel.tensor.sequence import Moved, Tokens, TokenSplit


class _Enter(torch.autograd.Function):
    """Backward, it sums the input's gradient over the ranks, and meanwhile computes the column layers' gradients."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, axis: Axis, split: TokenSplit | None, *weights: Tensor) -> Tensor:
        ctx.axis, ctx.split, ctx.offer = axis, split, Offer(weights)
        return x if split is None else split.gather(x)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.split is None:
            # Autograd may have handed the same tensor to another node.
            total = grad.clone(memory_format=torch.contiguous_format)
            work = dist.all_reduce(total, group=ctx.axis.group, async_op=True)
        else:
            total, work = ctx.split.start_sum(grad)
        weight_gradients = ctx.offer.gradients()
        work.wait()
        return total, None, None, *weight_gradients


class Region:
    """A tensor enters where the module that holds the column layers is called, if only they read it. Otherwise, as
    with a residual or an encoder's states, each enters at the first column layer that gets it.
    """

    def __init__(self, tokens: Tokens, columns: tuple[str, ...], input_name: str | None, has_dropout: bool) -> None:
        self.axis, self.tokens, self.columns = tokens.axis, tokens, columns
        self.input_name, self.has_dropout = input_name, has_dropout
        self.is_partial = False  # whether a parameter that is used now sees only this rank's heads or features
        self._needs_stream = False
        self._shared_stream: random.States | None = None
        self._layers: list[Any] = []
        self._last: tuple[Tensor, Tensor] | None = None  # an input, and what it became
        self.addend: Tensor | None = None  # an adapter's part of the row layer's output, which leaves with it

    @torch.compiler.disable
    def begin(self, holder: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """The holder's forward pre-hook."""
        self.is_partial, self._shared_stream, self._last, self.addend = True, None, None, None
        self._layers = [child(holder, path) for path in self.columns]
        self._needs_stream = self.has_dropout and holder.training
        if self.input_name is None:
            return args, kwargs
        x = self._enter(args[0] if args else kwargs[self.input_name])
        return ((x, *args[1:]), kwargs) if args else (args, {**kwargs, self.input_name: x})

    def for_column(self, x: Tensor) -> Tensor:
        if self.input_name is not None:
            return x
        if self._last is None or not (self._last[0] is x or self._last[1] is x):
            self._last = x, self._enter(x)
        return self._last[1]

    def _enter(self, x: Tensor) -> Tensor:
        if self._needs_stream:
            # Heads need masks of their own, and ranks with more heads draw more numbers. Outside the region, ranks
            # must go on drawing the same masks.
            self._needs_stream = False
            self._shared_stream = random.branch_off(random.derive_seed(random.draw_seed(), self.axis.rank), x.device)
        split = self.tokens.in_block
        if x.requires_grad and torch.is_grad_enabled():
            weights = [layer.weight for layer in filter(is_plain_linear, self._layers)]
            return _Enter.apply(x, self.axis, split, *(weight for weight in weights if weight.requires_grad))
        return x if split is None else split.gather(x)

    def forget_input(self) -> None:
        """Before the row layer's product, in which a checkpoint's second run may be cut short."""
        self._last = None

    def leave(self, part: Tensor) -> Tensor:
        if self.addend is not None:
            part = (part + self.addend).to(part.dtype)
        self.is_partial, self._last, self.addend = False, None, None
        if self._shared_stream is not None:
            random.restore(self._shared_stream, part.device)
            self._shared_stream = None
        split = self.tokens.in_block
        return sum_parts(part, self.axis) if split is None else Moved.apply(part, split.sum, split.gather)
