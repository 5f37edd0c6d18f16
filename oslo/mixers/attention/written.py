"""Forms of attention that are written out as code, and not read off a trace: latent attention is one.

A form finds its layers by their usual names. It stands for a module only if it gives that module's own results, which
written_trial.py checks by running the same code on a stand-in.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

from torch import Tensor, nn
from transformers.masking_utils import build_selection_mask

from oslo.compat.torch_private import child, is_output_watched
from oslo.families.assumptions import CACHE_ARGUMENTS
from oslo.families.formula import Attribute, Dropout, MixerFormula, Number, cache_layer_of, value_of
from oslo.fusion.base import Arguments, cache_in, dropout_rate
from oslo.fusion.projections import concatenated_outputs, last_projection
from oslo.fusion.residual import BranchOutput
from oslo.kernels.attention_entry import AttentionFunction, AttentionResult, attend
from oslo.kernels.attention_mask import AttentionMask, additive
from oslo.kernels.rotary import apply_rope, apply_rope_reference
from oslo.mixers.attention.formula import Rotary, rope_tables
from oslo.mixers.attention.fused import FusedSoftmax, is_causal_call
from oslo.mixers.attention.selected import SelectedKeys
from oslo.mixers.rows import PLAIN_ROWS, current_rows

INDEXER = "indexer"
EARLIER_INDICES = "prev_topk_indices"
_SCALE = Attribute("scaling")
_DROPOUT = Attribute("attention_dropout")
_LAYER = Attribute("layer_idx")


class Attended(NamedTuple):
    """What a form computes before its last layer."""

    output: Tensor  # (batch, length, that layer's in_features)
    weights: Tensor | None
    indices: Tensor | None = None


@dataclass(frozen=True, kw_only=True)
class WrittenFormula(MixerFormula):
    """A subclass for each form.

    Attributes:
        indexer: the module that chooses the keys which each query sees. Its own `forward` runs.
        takes_indices: an earlier block's indexer has chosen them.
        hands_on_indices: the module's third result is those indices, and not None.
    """

    runs_under_sdpa: ClassVar[bool] = True

    returns_tuple: bool = True
    cache_layer: Attribute | None = _LAYER
    scale: Number = _SCALE
    dropout: Dropout = _DROPOUT
    rotary: Rotary | None = None
    indexer: str | None = None
    takes_indices: bool = False
    hands_on_indices: bool = False

    @property
    def takes_angles(self) -> bool:
        return self.rotary is not None

    @classmethod
    def candidates(cls, module: Any) -> Iterator[Self]:
        """What the module may compute, to judge by its layers and attributes."""
        raise NotImplementedError

    def attended(self, call: "FormulaCall") -> Attended:
        raise NotImplementedError

    def trial_arguments(self, module: Any, mask: Tensor | None) -> Arguments:
        """What a check gives the module besides its hidden states, its cache and its positions."""
        raise NotImplementedError

    def trial_results(self, module: Any) -> Mapping[str, object]:
        """By path, what a check has the modules return that it does not run, apart from the `indexer`."""
        return {}

    def results(self, output: object, attended: Attended) -> tuple[Any, ...]:
        """As the module's own `forward` returns them."""
        if not self.returns_indices:
            return output, attended.weights
        return output, attended.weights, attended.indices if self.hands_on_indices else None


def selection_of(module: nn.Module, names: tuple[str, ...]) -> dict[str, Any]:
    """The fields of a formula that say where the module, whose arguments have these names, gets its indices."""
    has_indexer = INDEXER in dict(module.named_children())
    return {"indexer": INDEXER if has_indexer else None, "takes_indices": EARLIER_INDICES in names and not has_indexer}


@dataclass
class FormulaCall:
    """One call of a module, or of its stand-in, by a formula.

    Attributes:
        names: of the arguments that the module's own `forward` names.
        is_eager: whether the model is set to eager attention, and not to SDPA.
        is_fused: whether the kernels compute its linear layers and RoPE.
    """

    module: nn.Module
    formula: WrittenFormula
    arguments: Arguments
    names: tuple[str, ...]
    backend: AttentionFunction
    is_eager: bool
    is_fused: bool

    @property
    def x(self) -> Tensor:
        return self.arguments[self.names[0]]

    @property
    def others(self) -> Arguments:
        """The keywords that the module hands on unread."""
        return {name: value for name, value in self.arguments.items() if name not in (*self.names, *CACHE_ARGUMENTS)}

    def project(self, path: str, x: Tensor) -> Tensor:
        layer = child(self.module, path)
        return concatenated_outputs([layer], x) if self.is_fused else layer(x)

    def apply(self, path: str, x: Tensor) -> Tensor:
        return child(self.module, path)(x)

    def rotated(self, x: Tensor, tables: tuple[Tensor, Tensor] | None = None) -> Tensor:
        """RoPE on the first features of x: (batch, length, heads, head_dim). The tables are the call's by default."""
        rotary = self.formula.rotary
        if rotary is None:
            return x
        rope = apply_rope if self.is_fused else apply_rope_reference
        cos, sin = rope_tables(rotary, tables or self.arguments["position_embeddings"])
        return rope(x, cos, sin, x.shape[2], rotary.is_interleaved)

    def cached(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Adds them to any cache, and returns all that it has: (batch, heads, keys, their width)."""
        cache = cache_in(self.arguments)
        if cache is None:
            return k, v
        return cache.update(k, v, cache_layer_of(self.module, self.formula), kwargs=self.others)

    def indices(self, **inputs: Tensor | None) -> Tensor | None:
        """(batch, length, any): the keys that each query sees, or -1. None if the mask says that."""
        if self.formula.indexer is None:
            return self.arguments[EARLIER_INDICES] if self.formula.takes_indices else None
        given = {name: self.arguments[name] for name in ("position_embeddings", "attention_mask") if name in self.names}
        indexer = child(self.module, self.formula.indexer)
        return indexer(hidden_states=self.x, cache=cache_in(self.arguments), **inputs, **given, **self.others)

    def mask(self, indices: Tensor | None, like: Tensor, keys: int) -> AttentionMask:
        """The call's own, or the one that shows these keys."""
        if indices is None:
            return AttentionMask(self.arguments.get("attention_mask"))
        if current_rows() is not PLAIN_ROWS:
            return AttentionMask(SelectedKeys.of(indices, self.is_eager))
        is_seen = build_selection_mask(indices, keys)[:, None]
        return AttentionMask(additive(is_seen, like.dtype) if self.is_eager else is_seen)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask) -> AttentionResult:
        """As `attention_entry.attend`."""
        module, formula = self.module, self.formula
        is_causal = not self.is_eager and is_causal_call(module, self.arguments)
        scale, dropout_p = value_of(module, formula.scale), dropout_rate(module, formula.dropout)
        return attend(module, q, k, v, mask, scale, dropout_p, self.backend, is_causal)

    def unfused_results(self) -> tuple[Any, ...]:
        attended = self.formula.attended(self)
        return self.formula.results(self.apply(self.formula.out or "", attended.output), attended)


class FusedWritten(FusedSoftmax):
    """Mixin that replaces the whole `forward` of an attention module which was seen to compute `formula`."""

    formula: WrittenFormula

    def forward(self, *args: Any, for_block: bool = False, **kwargs: Any) -> tuple[Any, ...]:
        """As `FusedAttention.forward`."""
        arguments = dict(zip(self.argument_names, args, strict=False), **kwargs)
        if not self.takes_call(arguments):
            return super().forward(*args, **kwargs)
        formula = self.formula
        backend, is_eager = self.backend_for(arguments, for_block), self.implementation() == "eager"
        attended = formula.attended(FormulaCall(self, formula, arguments, self.argument_names, backend, is_eager, True))
        output = BranchOutput(*last_projection(child(self, formula.out or ""), attended.output))
        return formula.results(output if for_block and not is_output_watched(self) else output.compute(), attended)

    def obstacle(self, arguments: Mapping[str, Any]) -> str | None:
        if self.formula.takes_indices and arguments.get(EARLIER_INDICES) is None:
            return "is given no indices"
        return super().obstacle(arguments)
