"""The fused block: its wiring runs in place of its `forward`, and calls each branch's module."""

from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from oslo.compat.torch_private import child, is_output_watched
from oslo.compat.transformers_private import RECORDS_OUTPUTS
from oslo.families.assumptions import CACHE_ARGUMENTS
from oslo.families.block import MixerCall, WiredBranch, Wiring
from oslo.families.formula import MlpFormula, Residual, member, outer_layer
from oslo.fusion.base import Arguments, ByFormula, FusedBranch, cache_in
from oslo.fusion.mlp import run_mlp
from oslo.fusion.projections import last_projection
from oslo.fusion.residual import BranchOutput, add_branch
from oslo.kernels import native


class FusedBlock(ByFormula):
    """Mixin for a block that was seen to compute `formula`."""

    name_prefix = ""  # FSDP and accelerate find blocks by their class's name
    formula: Wiring

    def _parts(self, formula: Wiring) -> object:
        return tuple((branch.formula, branch.residual) for branch in formula.branches)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """hidden_states: (batch, length, hidden_size) -> the same shape, alone or first in a tuple."""
        arguments = dict(zip(self.argument_names, args, strict=False), **kwargs)
        if obstacle := self.obstacle(arguments):
            native.warn_of_fallback(f"a block {obstacle}, so its own forward runs, over its fused modules")
            return super().forward(*args, **kwargs)

        branches = self.formula.branches
        stream = source = arguments[self.argument_names[0]]
        normed = self._normalized(branches[0].residual, source)
        weights = None
        for branch, following in zip_longest(branches, branches[1:]):
            around = branch.residual
            output, own_weights = self._run(branch, normed, arguments)
            weights = weights if own_weights is None else own_weights
            after = None if following is None else following.residual
            if after is not None and around.norm_of_sum is None and not (after.is_parallel or after.casts_input):
                normed, stream = add_branch(self, output, around, stream, after.norm_before)  # in one kernel
                source = stream
                continue
            stream, _ = add_branch(self, output, around, stream, around.norm_of_sum)
            if after is not None and not after.is_parallel:
                source = stream
            if after is not None and not (after.is_parallel and after.norm_before == around.norm_before):
                normed = self._normalized(after, source)
        return self.returned(stream, weights)

    def returned(self, hidden: Tensor, weights: Tensor | None = None) -> Any:
        """The results in the form in which the block's own `forward` gives them."""
        others = self.formula.returns_weights
        return hidden if others is None else (hidden, *[weights if is_weights else None for is_weights in others])

    def _normalized(self, around: Residual, x: Tensor) -> Tensor:
        if around.norm_before is None:
            return x
        norm = child(self, around.norm_before)
        return norm(x.to(member(norm, "weight").dtype) if around.casts_input else x)

    def _run(self, branch: WiredBranch, x: Tensor, arguments: Arguments) -> tuple[BranchOutput, Tensor | None]:
        """Calls the branch's module as the block's own `forward` would. Returns its output, and attention's weights."""
        formula = branch.formula
        if isinstance(formula, MlpFormula) and not formula.path:
            return run_mlp(self, formula, x), None
        module = child(self, formula.path)
        args, kwargs = ([x], {}) if branch.call is None else self._handed_on(branch.call, x, arguments)
        but_from = RECORDS_OUTPUTS if formula.returns_tuple else None  # attention sees for itself what is recorded
        if _takes_for_block(type(module)) and not is_output_watched(module, but_from):
            kwargs["for_block"] = True
        output = module(*args, **kwargs)
        second = None
        if formula.returns_tuple:
            output, second = output[0], output[1]

        if not isinstance(output, BranchOutput):
            output = BranchOutput(output)
        if (last_layer := outer_layer(formula)) is not None:
            output = BranchOutput(*last_projection(child(self, last_layer), output.compute()))
        return output, None if branch.call is None else second

    def _handed_on(self, call: MixerCall, x: Tensor, arguments: Arguments) -> tuple[list[Any], Arguments]:
        values = {**arguments, **dict.fromkeys(CACHE_ARGUMENTS, cache_in(arguments)), call.input_name: x}
        kwargs = {name: values.get(name) for name in call.keywords}
        if call.hands_on_others:
            taken = (*self.argument_names, *call.positional, *CACHE_ARGUMENTS)
            kwargs.update({name: value for name, value in arguments.items() if name not in taken})
        return [values.get(name) for name in call.positional], kwargs


@torch.compiler.assume_constant_result
def _takes_for_block(cls: type) -> bool:
    """Whether the module is a `FusedBranch` whose result passes no other mixin."""
    return issubclass(cls.__bases__[0], FusedBranch) and not hasattr(cls.__bases__[0], "_is_mixed")
