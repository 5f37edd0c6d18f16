"""The stretch of a branch, from its input to its row layer, in which ranks compute different things."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from oslo.distributed import random
from oslo.distributed.collectives import sum_parts
from oslo.distributed.mesh import Axis
from oslo.kernels.postponed import Offer
from oslo.modules.linear import is_plain_linear
from oslo.modules.torch_private import child
from oslo.tensor.sequence import Moved, Tokens, TokenSplit


class _Enter(torch.autograd.Function):
    """Backward, it sums the input's gradient over the ranks, and meanwhile computes the column layers' gradients."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, axis: Axis, split: TokenSplit | None, *weights: Tensor) -> Tensor:
        ctx.axis, ctx.split, ctx.offer = axis, split, Offer(weights)
        return x if split is None else split.gather(x)

    @staticmethod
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
    def __init__(self, tokens: Tokens, columns: tuple[str, ...], has_dropout: bool) -> None:
        self.axis, self.tokens, self.columns, self.has_dropout = tokens.axis, tokens, columns, has_dropout
        self._shared_stream: random.States | None = None

    @torch.compiler.disable
    def enter(self, branch: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """The branch's forward pre-hook."""
        x, split = args[0] if args else kwargs["hidden_states"], self.tokens.in_block
        self._shared_stream = None
        if self.has_dropout and branch.training:
            # Heads need masks of their own, and ranks with more heads draw more numbers. Outside the region, ranks
            # must go on drawing the same masks.
            self._shared_stream = random.branch_off(random.derive_seed(random.draw_seed(), self.axis.rank), x.device)
        if x.requires_grad and torch.is_grad_enabled():
            layers = filter(is_plain_linear, (child(branch, path) for path in self.columns))
            weights: list[Any] = [layer.weight for layer in layers]
            x = _Enter.apply(x, self.axis, split, *(weight for weight in weights if weight.requires_grad))
        elif split is not None:
            x = split.gather(x)
        return ((x, *args[1:]), kwargs) if args else (args, {**kwargs, "hidden_states": x})

    def leave(self, part: Tensor) -> Tensor:
        if self._shared_stream is not None:
            random.restore(self._shared_stream, part.device)
            self._shared_stream = None
        split = self.tokens.in_block
        return sum_parts(part, self.axis) if split is None else Moved.apply(part, split.sum, split.gather)
