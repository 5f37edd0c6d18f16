"""The fused block: its wiring runs in place of its `forward`, and calls each branch's module."""

from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from oslo.compat.torch_private import child, is_output_watched
from oslo.compat.transformers_private import RECORDS_OUTPUTS
from oslo.families.assumptions import CACHE_ARGUMENTS, FACTOR_ARGUMENT
from oslo.families.block import MixerCall, WiredBranch, Wiring
from oslo.families.formula import MixerFormula, MlpFormula, Residual, member, outer_layer
from oslo.families.streams import read_streams, with_experts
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

        results: dict[int, Any] = {}
        has_streams = self.formula.branches[-1].residual.connection is not None
        run = self._several_streams if has_streams else self._one_stream
        hidden = run(arguments[self.argument_names[0]], arguments, results)
        if (scale := self.formula.output_scale) is not None:
            hidden = (hidden * member(self, scale)).to(hidden.dtype)
        return self.returned(hidden, results)

    def returned(self, hidden: Tensor, results: dict[int, Any] | None = None) -> Any:
        """In the form in which the block's own `forward` gives them. `results` are attention's, by their place."""
        places = self.formula.also_returns
        if places is None:
            return hidden
        return hidden, *[None if place is None or results is None else results.get(place) for place in places]

    def _one_stream(self, stream: Tensor, arguments: Arguments, results: dict[int, Any]) -> Tensor:
        branches = self.formula.branches
        source = stream
        normed = self._normalized(branches[0].residual, source)
        for branch, following in zip_longest(branches, branches[1:]):
            around = branch.residual
            output = self._run(branch, normed, arguments, results)
            if around.experts is not None:
                output = BranchOutput(with_experts(self, around.experts, source, output.compute()))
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
        return stream

    def _several_streams(self, streams: Tensor, arguments: Arguments, results: dict[int, Any]) -> Tensor:
        for branch in self.formula.branches:
            around = branch.residual
            x, write = read_streams(self, around.connection, streams)
            streams = write(self._run(branch, self._normalized(around, x), arguments, results).compute())
        return streams

    def _normalized(self, around: Residual, x: Tensor) -> Tensor:
        if around.norm_before is None:
            return x
        norm = child(self, around.norm_before)
        return norm(x.to(member(norm, "weight").dtype) if around.casts_input else x)

    def _run(self, branch: WiredBranch, x: Tensor, arguments: Arguments, results: dict[int, Any]) -> BranchOutput:
        """Calls the branch's module as the block's own `forward` would. Attention's other results go to `results`."""
        formula = branch.formula
        if isinstance(formula, MlpFormula) and not formula.path:
            return run_mlp(self, formula, x, arguments[FACTOR_ARGUMENT] if formula.takes_factor else None)
        module = child(self, formula.path)
        args, kwargs = ([x], {}) if branch.call is None else self._handed_on(branch.call, x, arguments)
        but_from = RECORDS_OUTPUTS if formula.returns_tuple else None  # attention sees for itself what is recorded
        if _takes_for_block(type(module)) and not is_output_watched(module, but_from):
            kwargs["for_block"] = True
        output = module(*args, **kwargs)
        if formula.returns_tuple:
            if isinstance(formula, MixerFormula):
                results.update({place: one for place, one in enumerate(output) if place and one is not None})
            output = output[0]

        if not isinstance(output, BranchOutput):
            output = BranchOutput(output)
        if (last_layer := outer_layer(formula)) is not None:
            output = BranchOutput(*last_projection(child(self, last_layer), output.compute()))
        return output

    def _handed_on(self, call: MixerCall, x: Tensor, arguments: Arguments) -> tuple[list[Any], Arguments]:
        values = {**arguments, **dict.fromkeys(CACHE_ARGUMENTS, cache_in(arguments)), call.input_name: x}
        values.update({name: arguments.get(source) for name, source in call.renamed})
        kwargs = {name: values.get(name) for name in call.keywords}
        if call.hands_on_others:
            taken = (*self.argument_names, *call.positional, *CACHE_ARGUMENTS)
            kwargs.update({name: value for name, value in arguments.items() if name not in taken})
        return [values.get(name) for name in call.positional], kwargs


@torch.compiler.assume_constant_result
def _takes_for_block(cls: type) -> bool:
    """Whether the module is a `FusedBranch` whose result passes no other mixin, but those that say they leave it be."""
    outermost = cls.__bases__[0]
    if vars(outermost).get("leaves_fused_calls_alone"):
        return _takes_for_block(cls.__bases__[1])
    return issubclass(outermost, FusedBranch) and not hasattr(outermost, "_is_mixed")
