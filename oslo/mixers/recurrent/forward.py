"""Computes a recurrent mixer by its formula, where its own `forward` would be wrong or slow."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache

from oslo.compat.linear import is_stock_linear
from oslo.compat.torch_private import child
from oslo.distributed.axis import Axis
from oslo.distributed.collectives import join_parts, sum_gradients, sum_parts
from oslo.families.assumptions import Assumptions, Derived
from oslo.families.formula import cache_layer_of, member, value_of
from oslo.fusion.base import FusedBranch, cache_in
from oslo.fusion.projections import concatenated_outputs, last_projection
from oslo.fusion.residual import BranchOutput
from oslo.kernels import native
from oslo.kernels.recurrent.causal_conv import causal_conv
from oslo.kernels.recurrent.gated_norm import gated_norm
from oslo.mixers.flat.cache import FlatCache, PieceCache
from oslo.mixers.flat.storage import States, Storage
from oslo.mixers.heads import Heads, deal_heads, parts_of_groups, scaled
from oslo.mixers.recurrent.formula import Carry, Gate, GatedNorm, Recurrence, Section, SectionSource
from oslo.mixers.rows import DOCUMENT_KEYWORDS, PLAIN_ROWS, Rows, current_rows, refuse_change
from oslo.mixers.shared_prompts import SharedPrompts

_ACTIVATIONS: dict[Gate, Callable[[Tensor], Tensor]] = {
    Gate.SILU: F.silu,
    Gate.SIGMOID: torch.sigmoid,
    Gate.NOTHING: lambda gate: gate,
}


@dataclass(frozen=True)
class Division:
    """How tensor ranks divide a mixer's heads. Ranks that share a group compute a part each of its sections."""

    axis: Axis
    dealt: list[Heads]

    @property
    def own(self) -> Heads:
        return self.dealt[self.axis.rank]

    @property
    def shares_groups(self) -> bool:
        return self.axis.size > self.dealt[-1].groups.stop

    def features(self, section: Section) -> range:
        """This rank's, among all of the section's."""
        if not section.is_by_group:
            return scaled(self.own.heads, section.width)
        features = scaled(self.own.groups, section.width)
        if not self.shares_groups:
            return features
        part = parts_of_groups(self.dealt, section.width)[self.axis.rank]
        return features[part.start : part.stop]

    def outputs(self, formula: Recurrence, places: Sequence[int], is_grouped: bool = False) -> list[range]:
        """This rank's features of a tensor that holds these sections. They stay in the same order."""
        sections = [formula.sections[place] for place in places]
        turns = formula.groups if is_grouped else 1  # in each, every section has `sizes` features
        sizes = [formula.count(section) * section.width // turns for section in sections]
        ranges = []
        for turn in self.own.groups if is_grouped else [0]:
            for section, size, start in zip(sections, sizes, accumulate(sizes, initial=0), strict=False):
                own, first = self.features(section), turn * size
                place = range(turn * sum(sizes) + start, turn * sum(sizes) + start + size)
                ranges.append(place[max(own.start - first, 0) : own.stop - first])
        return ranges

    def whole_groups(self, parts: Sequence[Tensor], width: int) -> Sequence[Tensor]:
        """Each is (batch, length, 1, this rank's part of the width) -> (batch, length, 1, width), in one exchange."""
        widths = list(map(len, parts_of_groups(self.dealt, width)))
        of_all = sum_gradients(join_parts(torch.cat(list(parts), dim=2), widths, self.axis), self.axis)
        own = scaled(self.own.groups, width)
        return of_all[..., own.start : own.stop].split(1, dim=2)


@dataclass
class RecurrentCall:
    """One call of a module, or of its stand-in, by a formula.

    Attributes:
        division: None if the module has all its heads.
        is_fused: whether the kernels compute its linear layers too.
    """

    module: nn.Module
    formula: Recurrence
    cache: Cache | None
    rows: Rows
    division: Division | None = None
    is_fused: bool = False

    def __post_init__(self) -> None:
        own = self.division.own if self.division else Heads(range(self.formula.heads), range(self.formula.groups))
        self._heads, self._groups = len(own.heads), len(own.groups)
        self._layer: Any = cache_layer_of(self.module, self.formula)

    def output(self, x: Tensor, mask: Tensor | None) -> Tensor:
        """x: (batch, length, hidden_size) -> the same shape. `mask` is (batch, length), and zero for padding."""
        formula, rows = self.formula, self.rows
        flat = self.cache if isinstance(self.cache, FlatCache) else None
        is_token = mask if rows.is_token is None and flat is None else rows.is_token
        if is_token is not None:
            x = x * is_token[:, rows.own, None].to(x.dtype)
        *sections, gate = self.sections(x)
        if rows.ranks > 1:  # a view would keep the other sections alive, beside their exchanged copies
            gate = gate.clone()
        tensors = formula.to_mix(sections)
        by_head = [place for place in range(len(tensors)) if not formula.sections[place].is_by_group]
        by_group = [place for place in range(len(tensors)) if place not in by_head]

        def mix(own: Heads, *whole_rows: Tensor) -> Tensor:
            by_place = dict(zip((*by_head, *by_group), whole_rows, strict=True))
            in_order = [by_place[place] for place in range(len(tensors))]
            if flat is not None:
                return self._by_piece(own, in_order, flat)
            if isinstance(rows, SharedPrompts):
                return rows.recur(lambda parts, states: self._mixed(own, parts, None, states, False), *in_order)
            return self._mixed(own, in_order, is_token, self.cache)

        dealt = deal_heads(self._heads, self._groups, rows.ranks)
        y = rows.mix(mix, dealt, [tensors[place] for place in by_head], [tensors[place] for place in by_group])
        y = self._gated(y, gate).flatten(2)
        out = child(self.module, formula.out or "")
        return BranchOutput(*last_projection(out, y)).compute() if self.is_fused else out(y)

    def sections(self, x: Tensor) -> list[Tensor]:
        """Each is (batch, length, this rank's heads or groups, its width), and a view where the order allows."""
        formula, module = self.formula, self.module
        if formula.input_scale is not None and (scale := value_of(module, formula.input_scale)) != 1:
            x = x * scale
        direct = [source for source in formula.sources if source.after is None and not source.is_opaque]
        layers = [child(module, source.path) for source in direct]
        if self.is_fused:
            joint = concatenated_outputs(layers, x)
        else:
            joint = layers[0](x) if len(layers) == 1 else torch.cat([layer(x) for layer in layers], dim=-1)
        if formula.scales is not None:
            joint = joint * self._own_scales(direct[0], member(module, formula.scales))

        # One split, since its backward pass writes each gradient once.
        runs = [run for one in direct for run in ([one.sections] if one.is_grouped else zip(one.sections, strict=True))]
        found: dict[int, Tensor] = {}
        for run, part in zip(runs, joint.split([sum(map(self._size, run)) for run in runs], -1), strict=True):
            sizes = [self._size(place) // self._groups for place in run]
            pieces = [part] if len(run) == 1 else part.unflatten(-1, (self._groups, sum(sizes))).split(sizes, -1)
            found.update(zip(run, pieces, strict=True))
        for source in formula.sources:
            if source not in direct:
                read = x if source.after is None else child(module, source.after)(x)
                found[source.sections[0]] = child(module, source.path)(read)
        return [found[place].reshape(*x.shape[:2], self._count(place), -1) for place in range(len(found))]

    def _count(self, place: int) -> int:
        return self._groups if self.formula.sections[place].is_by_group else self._heads

    def _size(self, place: int) -> int:
        """How many features of a section this rank computes."""
        section = self.formula.sections[place]
        return len(self.division.features(section)) if self.division else self._count(place) * section.width

    def _own_scales(self, source: SectionSource, scales: Tensor) -> Tensor:
        if self.division is None:
            return scales
        ranges = self.division.outputs(self.formula, source.sections, source.is_grouped)
        return torch.cat([scales[..., span.start : span.stop] for span in ranges], dim=-1)

    def _by_piece(self, own: Heads, tensors: list[Tensor], flat: FlatCache) -> Tensor:
        """`_mixed`, for a flat batch."""
        states = states_of(self.module, self.formula, self.division, flat.storage)
        outputs = []
        for piece in flat.pieces:
            parts = [x[0, piece.tokens].unflatten(0, (piece.rows, -1)) for x in tensors]
            y = self._mixed(own, parts, None, PieceCache.of(flat, piece, states), piece.is_answer)
            outputs.append(y.flatten(0, 1))
        return (outputs[0] if len(outputs) == 1 else torch.cat(outputs))[None]

    def _mixed(
        self, own: Heads, tensors: list[Tensor], is_token: Tensor | None, cache: Any, is_step: bool | None = None
    ) -> Tensor:
        """The convolution and the recurrence, over whole rows, for some of this tensor rank's heads.

        Args:
            cache: transformers' own, one of oslo's with its methods, or None.
            is_step: as in `Carry`. By default that goes by the number of tokens, as in transformers.
        """
        formula = self.formula
        state = None if cache is None else cache.get_recurrent_state(self._layer)  # before the convolution's update
        convolved = self._convolved(own, tensors[: formula.convolved], cache)
        if formula.masks_convolved and is_token is not None:
            convolved = [part * is_token[..., None, None].to(part.dtype) for part in convolved]
        if self.division is not None and self.division.shares_groups:
            shared = [place for place in range(formula.convolved) if formula.sections[place].is_by_group]
            whole = self.division.whole_groups(
                [convolved[place] for place in shared], formula.sections[shared[0]].width
            )
            for place, part in zip(shared, whole, strict=True):
                convolved[place] = part

        tensors = [*convolved, *tensors[formula.convolved :]]
        length = tensors[0].shape[1]
        if is_step is None:
            is_step = state is not None and length == 1
        heads = slice(own.heads.start, own.heads.stop)
        carry = Carry(heads, self.rows.starts, state, cache is not None, self._is_native(tensors[0]), is_step)
        # To take tokens back, as assisted generation does, a cache asks for the states before the last ones too.
        kept = 0 if cache is None or is_step else min(cache.get_recurrent_states_to_keep(self._layer), length)
        if not kept:
            y, state = formula.recur(self.module, carry, *tensors)
            if cache is not None and state is not None:
                cache.update_recurrent_state(state, self._layer)
            return y
        outputs = []
        states: Any = []
        lengths = [size for size in (length - kept, *[1] * kept) if size]
        for index, parts in enumerate(zip(*(tensor.split(lengths, 1) for tensor in tensors), strict=True)):
            y, state = formula.recur(
                self.module, carry._replace(state=state, is_step=index >= len(lengths) - kept), *parts
            )
            outputs.append(y)
            states.append(state)
        if cache is not None and state is not None:
            cache.update_recurrent_state(states, self._layer)
        return torch.cat(outputs, dim=1)

    def _convolved(self, own: Heads, parts: list[Tensor], cache: Any) -> list[Tensor]:
        """Each section by itself, since the channels are independent. So none is copied, but for a cache."""
        conv = member(self.module, self.formula.conv)
        weight, bias = conv.weight[:, 0], conv.bias
        length = parts[0].shape[1]
        inputs: Sequence[Tensor] = [part.flatten(2) for part in parts]
        if cache is not None:
            has_earlier = cache.get_conv_state(self._layer) is not None
            seen = cache.update_conv_state(
                torch.cat(list(inputs), -1).mT, self._layer, conv_kernel_size=weight.shape[1]
            )
            if has_earlier:
                inputs = seen.mT.split([x.shape[-1] for x in inputs], -1)

        activation: Literal["silu"] | None = "silu" if self.formula.has_silu else None
        outputs = []
        first = 0
        for place, (part, x) in enumerate(zip(parts, inputs, strict=True)):
            channels = scaled(own.groups if self.formula.sections[place].is_by_group else own.heads, part.shape[-1])
            rows = slice(first + channels.start, first + channels.stop)
            options: dict[str, Any] = {"starts": self.rows.starts, "is_native": self._is_native(x)}
            y, _ = causal_conv(x, weight[rows], None if bias is None else bias[rows], activation, **options)
            outputs.append((y if y.shape[1] == length else y[:, -length:]).reshape(part.shape))
            first += self._size(place)
        return outputs

    def _gated(self, y: Tensor, gate: Tensor) -> Tensor:
        """Both are (batch, length, heads, width)."""
        norm = self.formula.norm
        if norm is None:
            return y * _ACTIVATIONS[self.formula.gate](gate)
        if norm.size != y.shape[-1]:  # the shape that its hooks would see
            y, gate = y.flatten(2), gate.flatten(2)
        module = child(self.module, norm.path)
        if isinstance(getattr(module, "original_module", module), NormByFormula):  # peft may have wrapped it
            return module(y, gate, by_formula=self._normalized)
        return self._normalized(module, y, gate)

    def _normalized(self, module: nn.Module, y: Tensor, gate: Tensor) -> Tensor:
        norm = self.formula.norm
        assert norm is not None
        weight, eps = member(module, "weight"), value_of(self.module, norm.eps)
        shape = y.shape
        y, gate = y.flatten(2), gate.flatten(2)
        if self.division is not None and _spans_ranks(self.formula, norm, self.division):
            return self._normalized_over_ranks(norm, self.division, y, gate, weight, eps)
        return gated_norm(
            y,
            gate,
            weight,
            eps,
            group_size=norm.size,
            gates_first=norm.gates_first,
            activation="sigmoid" if self.formula.gate is Gate.SIGMOID else "silu",
            is_native=self._is_native(y),
        ).view(shape)

    def _normalized_over_ranks(
        self, norm: GatedNorm, division: Division, y: Tensor, gate: Tensor, weight: Tensor, eps: float
    ) -> Tensor:
        """For a rank that has a part of one of the norm's groups. The ranks add up one number a token for each."""
        section = self.formula.sections[-1]
        group = division.features(section).start // norm.size
        groups = self.formula.heads * section.width // norm.size
        factor = _ACTIVATIONS[self.formula.gate](gate.float())
        x = y * factor if norm.gates_first else y.float()
        squares = F.pad(x.square().sum(-1, keepdim=True), (group, groups - group - 1))
        # An all-reduce in both directions, since each rank uses the sum for its own features only.
        total = sum_gradients(sum_parts(squares, division.axis), division.axis)[..., group, None]
        x = x * torch.rsqrt(total / norm.size + eps) * weight
        return (x if norm.gates_first else x * factor).to(y.dtype)

    def _is_native(self, x: Tensor) -> bool:
        """Unfused, a GPU still gets flash-linear-attention, as it would from transformers."""
        return self.is_fused or not x.is_cpu


def states_of(module: nn.Module, formula: Recurrence, division: Division | None, storage: Storage) -> States:
    """Where a mixer keeps the states of a flat batch's requests. Its convolved sections lie side by side."""
    channels, _, taps = member(module, formula.conv).weight.shape
    heads = formula.heads if division is None else len(division.own.heads)
    storage.steps_differ |= formula.steps_differ
    return storage.states(module, taps, channels, formula.head_state and (heads, *formula.head_state))


def _spans_ranks(formula: Recurrence, norm: GatedNorm, division: Division) -> bool:
    """Whether any rank has only a part of the features that are normalised together."""
    width = formula.sections[-1].width
    return any(own.heads.start * width % norm.size for own in division.dealt)


class NormByFormula(nn.Module):
    """Mixin for a gated norm. It is called with the function to compute, so that its hooks still see the call."""

    def forward(self, *args: Any, by_formula: Any = None, **kwargs: Any) -> Tensor:
        return super().forward(*args, **kwargs) if by_formula is None else by_formula(self, *args)


class FusedRecurrence(FusedBranch):
    """Marks a `RunsFormula` that is always to run its formula, on the kernels."""


class RunsFormula(nn.Module):
    """Mixin for a recurrent mixer in a parallel or fused model. Its own `forward` runs wherever that is as good."""

    derived: Derived[Recurrence]
    formula: Recurrence
    assumptions: Assumptions
    argument_names: tuple[str, ...]  # of the module's own `forward`
    division: Division | None = None

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        """hidden_states: (batch, length, hidden_size) -> the same shape."""
        arguments = dict(zip(self.argument_names, args, strict=False), **kwargs)
        rows = current_rows()
        is_fused = isinstance(self, FusedRecurrence)
        is_needed = self.division is not None or rows is not PLAIN_ROWS or isinstance(cache_in(arguments), FlatCache)
        if not (is_fused or is_needed or self._is_own_code_unfit(arguments)):
            return super().forward(*args, **kwargs)
        if (change := self.assumptions.broken_in(self)) is not None:
            name = self.assumptions.cls.__name__
            if is_needed:
                refuse_change(self.assumptions.cls, change)
            native.warn_of_fallback(f"a {name} has had its {change} changed since fuse()")
            return super().forward(*args, **kwargs)
        run = RecurrentCall(self, self.formula, cache_in(arguments), rows, self.division, is_fused)
        return run.output(arguments[self.argument_names[0]], arguments.get("attention_mask"))

    def _is_own_code_unfit(self, arguments: dict[str, Any]) -> bool:
        """With mamba_ssm, its own code reads the last layer's weight itself. Without, it refuses documents' edges."""
        has_edges = any(arguments.get(name) is not None for name in DOCUMENT_KEYWORDS)
        return has_edges or not is_stock_linear(child(self, self.formula.out or ""))
