"""Attention with a norm for each head, which shares its keys between blocks or has an indexer choose them.

    q, gate = q_proj(x)                                     the gate may be absent
    q = rope(q_norm(q))
    k, v = rope(k_norm(k_proj(x))), v_norm(v_proj(x))       with no v_proj, k_proj gives both; with no k_proj, an
                                                            earlier block of the same kind has left them in a dict
    y = o_proj(attention(q, k, v) * sigmoid(gate))

Blocks of one kind have the same heads, so on a tensor rank the dict holds just those that the later blocks need.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self, cast

from torch import Tensor, nn

from oslo.families.anatomy import Anatomy
from oslo.families.assumptions import Derived, argument_names
from oslo.families.derivation.stand_in import LENGTH, ROWS, fixed_randn
from oslo.families.description import Attention
from oslo.families.layers import has_linear, in_features, parameters_outside
from oslo.fusion.base import Arguments
from oslo.mixers.attention import names
from oslo.mixers.attention.formula import Angles, Rotary
from oslo.mixers.attention.mixer import AttentionMixer
from oslo.mixers.attention.shared import SharedAttention
from oslo.mixers.attention.trial import tables_for
from oslo.mixers.attention.written import INDEXER, Attended, FormulaCall, FusedWritten, WrittenFormula, selection_of
from oslo.mixers.attention.written_trial import derive_written
from oslo.mixers.pooled.mixer import PoolingMixer, pooling_parts

_QKV = ("q_proj", "k_proj", "v_proj")
_OUT = "o_proj"
_SHARED = "shared_kv_states"


@dataclass(frozen=True, kw_only=True)
class NormedFormula(WrittenFormula):
    """`qkv` has those of the three layers that the module has."""

    qkv: tuple[str, ...]
    has_gate: bool
    has_value_norm: bool
    leaves_keys: bool  # for later blocks

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.qkv

    @classmethod
    def candidates(cls, module: Any) -> Iterator[Self]:
        children = dict(module.named_children())
        plain = cls(
            out=_OUT,
            rotary=Rotary(Angles.IN_HALVES),
            qkv=tuple(name for name in _QKV if name in children),
            has_gate=False,
            has_value_norm="v_norm" in children,
            leaves_keys=getattr(module, "store_full_length_kv", False),
            **selection_of(module, argument_names(module)),
        )
        plain = replace(plain, cache_layer=None) if len(plain.qkv) == 1 else plain
        yield from (plain, replace(plain, has_gate=True))

    def trial_arguments(self, module: Any, mask: Tensor | None) -> Arguments:
        pairs = module.head_dim // (2 if self.indexer is None else 4)  # those with an indexer turn a part of a head
        arguments: Arguments = {"attention_mask": mask, "position_embeddings": tables_for(Angles.IN_HALVES, pairs)}
        if _SHARED in argument_names(module):
            kv_heads = module.o_proj.in_features // module.head_dim // module.num_key_value_groups
            earlier = fixed_randn("shared", 2, ROWS, kv_heads, LENGTH, module.head_dim)
            arguments[_SHARED] = {module.layer_type: earlier.unbind()}
        return arguments

    def attended(self, call: FormulaCall) -> Attended:
        module: Any = call.module
        q = call.project(self.qkv[0], call.x).unflatten(-1, (-1, (1 + self.has_gate) * module.head_dim))
        q, gate = q.chunk(2, dim=-1) if self.has_gate else (q, None)
        q = call.rotated(call.apply("q_norm", q)).transpose(1, 2)
        k, v = call.arguments[_SHARED][module.layer_type] if len(self.qkv) == 1 else self._keys_and_values(call)
        if self.leaves_keys:
            call.arguments[_SHARED][module.layer_type] = k, v
        output, weights = call.attend(q, k, v, call.mask(call.indices(), q, k.shape[2]))
        return Attended((output if gate is None else output * gate.sigmoid()).flatten(2), weights)

    def _keys_and_values(self, call: FormulaCall) -> tuple[Tensor, Tensor]:
        projected = [call.project(path, call.x).unflatten(-1, (-1, call.module.head_dim)) for path in self.qkv[1:]]
        k = call.rotated(call.apply("k_norm", projected[0]))
        v = call.apply("v_norm", projected[-1]) if self.has_value_norm else projected[-1]
        return call.cached(k.transpose(1, 2), v.transpose(1, 2))


@dataclass(frozen=True, kw_only=True)
class NormedAttention(AttentionMixer):
    """Takes a module that could share keys between blocks."""

    fused = FusedWritten

    @classmethod
    def find(cls, module: Any, path: str, anatomy: Anatomy) -> Self | None:
        qkv = tuple(name for name in _QKV if has_linear(module, name))
        if not qkv or qkv != _QKV[: len(qkv)] or not has_linear(module, _OUT) or _SHARED not in argument_names(module):
            return None
        head_dim, config = getattr(module, "head_dim", 0), anatomy.model.config.get_text_config()
        has_only_norms = all(one.shape == (head_dim,) for _, one in parameters_outside(module, (*qkv, _OUT)))
        # A draft model is given the keys of another model, with all their heads.
        has_keys = getattr(config, "num_kv_shared_layers", 0) < config.num_hidden_layers
        if not (head_dim and has_only_norms and has_keys and hasattr(module, "num_key_value_groups")):
            return None
        heads = in_features(module, _OUT) // head_dim
        layers = Attention(path, cast(tuple[str, str, str], qkv), _OUT)
        return cls.of(module, layers, heads, heads // module.num_key_value_groups)

    def derive(self, holder: nn.Module) -> Derived[Any]:
        return derive_written(holder, NormedFormula)


@dataclass(frozen=True, kw_only=True)
class SharingAttention(SharedAttention, NormedAttention):
    """In a model whose blocks do share keys, or with keys that are its values too."""

    @classmethod
    def find(cls, module: Any, path: str, anatomy: Anatomy) -> Self | None:
        found = super().find(module, path, anatomy)
        return found if found and (anatomy.shares_kv or found.columns != _QKV) else None


@dataclass(frozen=True, kw_only=True)
class IndexedAttention(PoolingMixer, NormedAttention):
    """With an indexer that has a formula. No gradient comes back through that, so f may stand at the module's input."""

    @classmethod
    def find(cls, module: Any, path: str, anatomy: Anatomy) -> Self | None:
        layers = names.by_names(module, path, besides=INDEXER) if hasattr(module, INDEXER) else None
        counts = layers and names.count_heads(layers, module)
        parts = counts and pooling_parts(module, INDEXER, anatomy.hidden_size)
        if not (layers and counts and parts):
            return None
        return replace(cls.of(module, layers, *counts), has_one_input=True, parts=parts)
