"""The tensor-parallel region of a branch: from its input to its row-parallel layer, ranks compute different things.

Megatron's f stands at the region's start, and g at its end. Under sequence parallelism they become an all-gather and a
reduce-scatter of the tokens. Inside, each rank draws dropout masks from a random stream of its own.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from oslo.call_context import RegionCall, current
from oslo.compat.derivatives import first_order_only
from oslo.compat.fields import overriding
from oslo.compat.linear import is_plain_linear
from oslo.compat.torch_private import child
from oslo.distributed import random
from oslo.distributed.axis import Axis
from oslo.distributed.collectives import sum_gradients, sum_parts
from oslo.kernels.postponed import OverlappedGradients
from oslo.parallel.tensor.sequence import TokenSplit, active_token_split

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(eq=False)
class Region:
    """Describes one branch's region. What changes during a call is a `RegionCall` in the call context.

    Attributes:
        axis: the tensor ranks.
        name: the branch's key in the context. All blocks use the same ones, so that they can share compiled code.
        holder: the module that calls the column-parallel layers.
        input_name: the holder's first argument, if only those layers read it. Then f is applied to that argument.
            Otherwise, as with a residual or an encoder's states, it is applied to what each layer is given.
        has_dropout: whether anything in the region may draw random numbers in training.
        is_side: its layers run before the main region's, with work that every rank does alike between the two. So it
            keeps the random stream that the ranks share.
        columns: the paths of the column-parallel layers in the holder.
        side: such a region, which ends with this one.
    """

    axis: Axis
    name: str
    holder: nn.Module
    input_name: str | None = None
    has_dropout: bool = False
    is_side: bool = False
    columns: list[str] = field(default_factory=list)
    side: "Region | None" = None

    @property
    def is_active(self) -> bool:
        """Whether this thread is inside the region, where a parameter sees only this rank's heads or features."""
        call = current.region_calls.get(self.name)
        return call is not None and call.region() is self

    @property
    def _is_compiled_inference(self) -> bool:
        """Without gradients or dropout, f does nothing, so a compiled graph needs no state."""
        return torch.compiler.is_compiling() and not (torch.is_grad_enabled() or self.holder.training)

    def begin(self, holder: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Arguments:
        """The holder's forward pre-hook."""
        return (args, kwargs) if self._is_compiled_inference else self._begin(args, kwargs)

    @torch.compiler.disable
    def _begin(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Arguments:
        call = self._start_call()
        if self.input_name is None:
            return args, kwargs
        if args:
            return (self._enter(args[0], call), *args[1:]), kwargs
        return args, {**kwargs, self.input_name: self._enter(kwargs[self.input_name], call)}

    def column_input(self, x: Tensor) -> Tensor:
        """A column-parallel layer's input after f. Layers that are given the same tensor share one all-reduce."""
        if self.input_name is not None or self._is_compiled_inference:
            return x
        # Where the holder is the block itself, as in OPT, gradient checkpointing replays it without its hooks.
        call = current.region_calls[self.name] if self.is_active else self._start_call()
        if call.is_past_entry:
            return x
        if call.last_input is not None:
            original, entered = call.last_input
            if x is original or x is entered:
                return entered
        entered = self._enter(x, call)
        call.last_input = (x, entered)
        return entered

    def entered_once(self, x: Tensor, wrapper: Callable[[Tensor], Tensor]) -> Tensor:
        """`wrapper(f(x))`, for what wraps a column-parallel layer. That layer applies no second f.

        It cannot tell by its input, since a hook such as ZeRO 3's gives it another tensor with the same values.
        """
        x = self.column_input(x)
        if self.input_name is not None or self._is_compiled_inference:
            return wrapper(x)
        with overriding(current.region_calls[self.name], is_past_entry=True):
            return wrapper(x)

    def add_to_output(self, lora_output: Tensor) -> None:
        """Has a partial sum, (..., hidden_size), added to the row-parallel layer's before the all-reduce."""
        call = current.region_calls[self.name] if self.is_active else self._start_call()
        call.lora_output = lora_output if call.lora_output is None else call.lora_output + lora_output

    def end(self, device: torch.device) -> Tensor | None:
        """Ends this thread's call, and returns what `add_to_output` was given."""
        if self.side is not None:
            self.side.end(device)
        call = current.region_calls.pop(self.name, None)
        if call is None or call.region() is not self:
            return None
        if call.shared_rng is not None:
            random.restore(call.shared_rng, device)
        return call.lora_output

    def reduce(self, partial_sum: Tensor, lora_output: Tensor | None) -> Tensor:
        """Megatron's g: the sum of both over the ranks, or with sequence parallelism this rank's tokens of it."""
        if lora_output is not None:
            partial_sum = (partial_sum + lora_output).to(partial_sum.dtype)
        return self._sum(partial_sum)

    def _sum(self, partial_sum: Tensor) -> Tensor:
        split = active_token_split(self.axis)
        return sum_parts(partial_sum, self.axis) if split is None else split.reduce_scatter_with_gradient(partial_sum)

    def _start_call(self) -> RegionCall:
        call = RegionCall(
            weakref.ref(self), needs_own_rng=self.has_dropout and self.holder.training and not self.is_side
        )
        current.region_calls[self.name] = call
        return call

    def _enter(self, x: Tensor, call: RegionCall) -> Tensor:
        """Applies f to `x`, and starts this rank's random stream."""
        if call.needs_own_rng:
            # Heads need masks of their own, and ranks with more heads draw more numbers. Outside the region, ranks
            # must go on drawing the same masks.
            call.needs_own_rng = False
            call.shared_rng = random.branch_off(random.derive_seed(random.draw_seed(), self.axis.rank), x.device)

        split = active_token_split(self.axis)
        if not (x.requires_grad and torch.is_grad_enabled()):
            return x if split is None else split.all_gather(x)
        layers = [child(self.holder, name) for name in self.columns]
        weights = [layer.weight for layer in layers if is_plain_linear(layer)]
        return _EnterRegion.apply(x, self.axis, split, *(weight for weight in weights if weight.requires_grad))


class InnerRegion(Region):
    """That of a row-parallel layer in the middle of a branch, whose output each rank goes on to use for its own part.

    So g is followed by f. It has no columns, and sees all the tokens under sequence parallelism too.
    """

    def _sum(self, partial_sum: Tensor) -> Tensor:
        return sum_gradients(sum_parts(partial_sum, self.axis), self.axis)


class _EnterRegion(torch.autograd.Function):
    """Megatron's f. While its all-reduce runs, it computes the gradients of the column-parallel `weights`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, axis: Axis, split: TokenSplit | None, *weights: Tensor) -> Tensor:
        ctx.axis = axis
        ctx.split = split
        ctx.overlapped_gradients = OverlappedGradients(weights)
        return x if split is None else split.all_gather(x)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.split is None:
            # Autograd may have handed the same tensor to another node.
            total = grad.clone(memory_format=torch.contiguous_format)
            work = dist.all_reduce(total, group=ctx.axis.group, async_op=True)
        else:
            total, work = ctx.split.start_reduce_scatter(grad)
        weight_gradients = ctx.overlapped_gradients.compute()
        work.wait()
        return total, None, None, *weight_gradients
