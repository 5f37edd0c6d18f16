"""The fused block: its formula runs in place of its `forward`, and calls its attention and its feed-forward module."""

from typing import Any

import torch
from torch import Tensor

from oslo.compat.torch_private import child, is_output_watched
from oslo.compat.transformers_private import RECORDS_OUTPUTS
from oslo.fusion.attention import FusedAttention
from oslo.fusion.base import CACHE_ARGUMENTS, Arguments, BlockCall, Derived, Fused, cache_in
from oslo.fusion.formula import BlockFormula, MlpFormula, outer_layer
from oslo.fusion.mlp import FusedMlp, run_mlp
from oslo.fusion.projections import last_projection
from oslo.fusion.residual import BranchOutput, add_branch
from oslo.kernels import native


class FusedBlock(Fused):
    """Mixin for a block that was seen to compute `formula`."""

    name_prefix = ""  # FSDP and accelerate find blocks by their class's name
    formula: BlockFormula
    derived: Derived[BlockFormula]
    call: BlockCall
    argument_names: tuple[str, ...]  # of the block's own `forward`

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """hidden_states: (batch, length, hidden_size) -> the same shape, alone or first in a tuple."""
        arguments = dict(zip(self.argument_names, args, strict=False), **kwargs)
        if obstacle := self.derived.obstacle(self, arguments):
            native.warn_of_fallback(f"a block {obstacle}, so its own forward runs, over its fused modules")
            return super().forward(*args, **kwargs)

        formula = self.formula
        first, second = formula.around_attention, formula.around_feed_forward
        x = arguments[self.argument_names[0]]
        normed = self._normalized(first.norm_before, x)
        attended, weights = self._attend(normed, arguments)
        if formula.is_parallel:
            if second.norm_before != first.norm_before:
                normed = self._normalized(second.norm_before, x)
            x, _ = add_branch(self, attended, first, x, first.norm_of_sum)
        elif first.norm_of_sum is None:
            normed, x = add_branch(self, attended, first, x, second.norm_before)
        else:
            x, _ = add_branch(self, attended, first, x, first.norm_of_sum)
            normed = self._normalized(second.norm_before, x)
        x, _ = add_branch(self, self._feed_forward(normed), second, x, second.norm_of_sum)

        if self.call.returns_weights is None:
            return x
        return (x, *[weights if is_weights else None for is_weights in self.call.returns_weights])

    def _normalized(self, path: str | None, x: Tensor) -> Tensor:
        return x if path is None else child(self, path)(x)

    def _attend(self, x: Tensor, arguments: Arguments) -> tuple[BranchOutput, Tensor | None]:
        """Calls attention as the block's own `forward` would. Returns its output and its weights."""
        call = self.call
        values = {**arguments, **dict.fromkeys(CACHE_ARGUMENTS, cache_in(arguments)), call.input_name: x}
        kwargs = {name: values.get(name) for name in call.keywords}
        if call.hands_on_others:
            taken = (*self.argument_names, *call.positional, *CACHE_ARGUMENTS)
            kwargs.update({name: value for name, value in arguments.items() if name not in taken})
        attention = child(self, self.formula.attention.path)
        if _is_outermost(type(attention), FusedAttention) and not is_output_watched(
            attention, but_from=RECORDS_OUTPUTS
        ):
            kwargs["for_block"] = True
        output, weights = attention(*[values.get(name) for name in call.positional], **kwargs)
        return self._ended(output, outer_layer(self.formula.attention)), weights

    def _feed_forward(self, x: Tensor) -> BranchOutput:
        formula = self.formula.feed_forward
        if isinstance(formula, MlpFormula) and not formula.path:
            return run_mlp(self, formula, x)
        module = child(self, formula.path)
        is_seen_by_block_alone = _is_outermost(type(module), FusedMlp) and not is_output_watched(module)
        output = module(x, for_block=True) if is_seen_by_block_alone else module(x)
        if isinstance(output, tuple) and not isinstance(output, BranchOutput):  # a mixture's, with its router's scores
            output = output[0]
        return self._ended(output, outer_layer(formula))

    def _ended(self, output: Tensor | BranchOutput, last_layer: str | None) -> BranchOutput:
        """What a branch's module returned, after the branch's last layer if that lies outside the module."""
        if not isinstance(output, BranchOutput):
            output = BranchOutput(output)
        return (
            output if last_layer is None else BranchOutput(*last_projection(child(self, last_layer), output.compute()))
        )


@torch.compiler.assume_constant_result
def _is_outermost(cls: type, mixin: type) -> bool:
    """Whether what that mixin's `forward` returns passes no other mixin."""
    return cls.__bases__[0] is mixin
