"""Makes the many backward passes of a schedule look like one, to autograd and to the data-parallel engine.

DDP, DeepSpeed and loss scaling expect one backward pass, which brings each parameter one gradient. So the passes run
inside the `backward` of a single autograd node, on stand-ins for the parameters, and that node returns the stand-ins'
gradients. FSDP2 can add up several passes itself, and needs no stand-ins.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from oslo.compat.derivatives import first_order_only
from oslo.compat.torch_private import substituted
from oslo.parallel.data.engine import Engine
from oslo.parallel.data.idle import no_gradient
from oslo.parallel.pipeline.failure import Failure
from oslo.parallel.pipeline.stage import Stage

# Runs a schedule's backward passes, given the gradient of each of the node's outputs, or None.
RunBackward = Callable[[Sequence[Tensor | None]], None]


class OnBackward(torch.autograd.Function):
    """Returns `values`. Backward, it calls `action` with their gradients, which returns those of `inputs`.

    `anchor` is a scalar that requires a gradient, so that the node is in the graph even if nothing else does. `unit`
    names what has one backward pass, for the error at a second.
    """

    @staticmethod
    def forward(
        ctx: Any, action: Callable[..., Any], unit: str, values: Sequence[Tensor], anchor: Tensor, *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.action = action
        ctx.unit = unit
        ctx.set_materialize_grads(False)
        return tuple(value.data for value in values)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        action = ctx.action
        ctx.action = None
        if action is None:
            raise RuntimeError(f"With pipeline stages, call backward once for each {ctx.unit}: add its losses first.")
        return None, None, None, None, *action(gradients)


class SingleBackward:
    """The autograd node of one call of a staged model."""

    def __init__(self, model: nn.Module, stage: Stage, engine: Engine, failure: Failure) -> None:
        self._model = model
        self._stage = stage
        self._engine = engine
        self._failure = failure
        self._stand_ins: dict[Tensor, nn.Parameter] = {}
        if torch.is_grad_enabled() and not engine.accumulates_micro_batches:
            trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
            self._stand_ins = {parameter: nn.Parameter(parameter.detach()) for parameter in trained}

    @contextmanager
    def passes(self) -> Iterator[None]:
        """Surrounds the forward passes, if they come before the node's `backward`."""
        with ExitStack() as stack:
            stack.enter_context(self._engine.holding_weights())
            for module in self._model.modules():
                for name, parameter in list(module.named_parameters(recurse=False)):
                    if parameter in self._stand_ins:
                        stack.enter_context(substituted(module, name, self._stand_ins[parameter]))
            yield

    def outputs(self, values: Sequence[Tensor], run_backward: RunBackward) -> tuple[Tensor, ...]:
        """The same values, sharing their memory, with a graph whose backward pass calls `run_backward`."""
        # They must require a gradient on a rank whose parameters are all frozen, too.
        anchor = torch.zeros((), device=self._stage.mesh.device, requires_grad=True)
        return OnBackward.apply(partial(self._backward, run_backward), "call", values, anchor, *self._stand_ins)

    @torch.enable_grad()
    def _backward(self, run_backward: RunBackward, gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Returns the gradient of each parameter that has a stand-in."""
        tied = self._stage.tied_weight
        for parameter, stand_in in self._stand_ins.items():
            if parameter is not tied:  # so that accumulating over batches needs no second set of gradients
                stand_in.grad = parameter.grad
                parameter.grad = None

        with self.passes():
            run_backward(gradients)
            self._engine.finish_gradients(is_complete=self._failure.error is None)
        self._failure.raise_on_all()

        if tied is not None and tied in self._stand_ins:
            shared = self._stand_ins[tied]
            if shared.grad is None:
                shared.grad = torch.zeros_like(tied)
            self._stage.sum_over_tied(shared.grad)
        results = [no_gradient(own) if one.grad is None else one.grad for own, one in self._stand_ins.items()]
        for stand_in in self._stand_ins.values():
            stand_in.grad = None  # or autograd would have to copy it
        return results
