"""Multi-head latent attention, alone or with an indexer that chooses its keys.

    q = up(norm(down(x))), or one layer
    latent, shared_key = down(x)        the shared key is every head's RoPE part
    k, v = expand_kv(norm(latent), shared_key)

The latents are whole on every tensor rank, and so is their cache. Megatron's f stands where a latent meets the heads:
at the two layers that expand them, and at the shared key.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from oslo.compat.linear import is_plain_linear, matrix
from oslo.compat.mixins import add_mixin
from oslo.distributed.axis import Axis
from oslo.distributed.collectives import sum_gradients
from oslo.distributed.shard import split_evenly
from oslo.families.anatomy import Anatomy
from oslo.families.assumptions import Derived, argument_names
from oslo.families.block import Mixer, Outputs, Share, State
from oslo.families.formula import base_layer, value_of
from oslo.families.layers import has_linear, in_features, out_features
from oslo.fusion.base import Arguments
from oslo.kernels.attention_interface import route_to_entry
from oslo.kernels.paged_attention import paged_attention
from oslo.mixers.attention.formula import Angles, PositionScale, Rotary
from oslo.mixers.attention.selected import route_by_indices
from oslo.mixers.attention.trial import tables_for
from oslo.mixers.attention.written import INDEXER, Attended, FormulaCall, FusedWritten, WrittenFormula, selection_of
from oslo.mixers.attention.written_trial import derive_written
from oslo.mixers.flat.cache import FlatMask
from oslo.mixers.flat.storage import Storage
from oslo.mixers.heads import scaled
from oslo.mixers.pooled.mixer import PoolingMixer, pooling_parts

_QUERY_DOWN, _QUERY_NORM, _QUERY_UP, _WHOLE_QUERY = "q_a_proj", "q_a_layernorm", "q_b_proj", "q_proj"
_KV_DOWN, _KV_NORM, _KV_UP = "kv_a_proj_with_mqa", "kv_a_layernorm", "kv_b_proj"
_OUT = "o_proj"


@dataclass(frozen=True, kw_only=True)
class LatentFormula(WrittenFormula):
    """`sorts_pairs`: RoPE's pairs are neighbours, and are put in two halves before they turn, as the cache has them."""

    first_layers: tuple[str, str]
    sorts_pairs: bool = False
    position_scale: PositionScale | None

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.first_layers

    @classmethod
    def candidates(cls, module: Any) -> Iterator[Self]:
        names = argument_names(module)
        plain = cls(
            out=_OUT,
            first_layers=(_QUERY_DOWN if _QUERY_DOWN in dict(module.named_children()) else _WHOLE_QUERY, _KV_DOWN),
            position_scale=PositionScale.of(module),
            **selection_of(module, names),
        )
        if "position_embeddings" in names:
            yield from (replace(plain, rotary=Rotary(Angles.IN_HALVES), sorts_pairs=one) for one in (True, False))
        yield plain

    def trial_arguments(self, module: Any, mask: Tensor | None) -> Arguments:
        tables = tables_for(Angles.IN_HALVES, module.qk_rope_head_dim // 2)
        return {"attention_mask": mask, "position_embeddings": tables}

    def attended(self, call: FormulaCall) -> Attended:
        module: Any = call.module
        own_width, shared_width = module.qk_nope_head_dim, module.qk_rope_head_dim
        q = call.project(self.first_layers[0], call.x)
        query_latent = None
        if self.first_layers[0] == _QUERY_DOWN:
            query_latent = call.apply(_QUERY_NORM, q)
            q = call.project(_QUERY_UP, query_latent)
        q = q.unflatten(-1, (-1, own_width + shared_width))
        latent, shared_key = call.project(_KV_DOWN, call.x)[:, :, None].split([module.kv_lora_rank, shared_width], -1)
        if self.rotary is not None:
            own, turned = q.split([own_width, shared_width], dim=-1)
            q = torch.cat([own, self._rotated(call, turned)], dim=-1)
            shared_key = self._rotated(call, shared_key)
        q = q.transpose(1, 2)
        if self.position_scale is not None:
            q = self.position_scale.applied(q, call.arguments["position_ids"])

        latent = call.apply(_KV_NORM, latent[:, :, 0])
        mask = call.arguments.get("attention_mask")
        if isinstance(mask, FlatMask) and keeps_latents(module, mask.cache.storage):
            return Attended(
                self._over_latents(module, q[0], torch.cat([latent[0], shared_key[0, :, 0]], -1), mask), None
            )
        latent, shared_key = call.cached(latent[:, None], shared_key.transpose(1, 2))
        indices = call.indices(q_resid=query_latent)
        if isinstance(module, LatentHeads):
            shared_key = sum_gradients(shared_key, module.tensor_axis)
        expanded = call.project(_KV_UP, latent[:, 0]).unflatten(-1, (q.shape[1], -1))
        k, v = expanded.split([own_width, module.v_head_dim], dim=-1)
        if shared_width:
            k = torch.cat([k, shared_key.transpose(1, 2).expand(-1, -1, k.shape[2], -1).to(k.dtype)], dim=-1)
        output, weights = call.attend(q, k.transpose(1, 2), v.transpose(1, 2), call.mask(indices, q, k.shape[1]))
        return Attended(output.flatten(2), weights, indices)

    def _over_latents(self, module: Any, q: Tensor, keys: Tensor, mask: FlatMask) -> Tensor:
        """Attention with no expanded key or value: the queries go back through that layer, and the outputs through it.

        q: (heads, tokens, its width); keys: (tokens, the latent and then the shared key) -> (1, tokens, features).
        """
        cache, rank, own_width = mask.cache, module.kv_lora_rank, module.qk_nope_head_dim
        q, keys = q.to(cache.storage.dtype), keys.to(cache.storage.dtype)
        to_keys, to_values = expansion_of(module, cache.storage).unflatten(0, (len(q), -1)).tensor_split([own_width], 1)
        q = torch.cat([q[..., :own_width] @ to_keys, q[..., own_width:]], dim=-1).transpose(0, 1)
        pages = cache.pages(module, mask.window, 1, keys.shape[-1], rank, is_latent=True)
        attended = paged_attention(q, keys[:, None], None, pages, cache.tokens, value_of(module, self.scale))
        return (attended.transpose(0, 1) @ to_values.mT).transpose(0, 1).flatten(1)[None]

    def _rotated(self, call: FormulaCall, x: Tensor) -> Tensor:
        return call.rotated(x.unflatten(-1, (-1, 2)).mT.flatten(-2) if self.sorts_pairs else x)


def keeps_latents(module: nn.Module, storage: Storage) -> bool:
    """Whether a flat batch caches the latents. That needs one matrix that expands them for all its tokens."""
    layer = base_layer(module.get_submodule(_KV_UP))
    return layer.bias is None and layer not in storage.adapted


def expansion_of(module: Any, storage: Storage) -> Tensor:
    """That matrix, (heads * (key width + value width), latent width), with any adapter and however it is stored."""
    layer = module.get_submodule(_KV_UP)
    if is_plain_linear(layer) and layer.weight.dtype == storage.dtype:
        return matrix(layer)
    identity = partial(torch.eye, module.kv_lora_rank, dtype=storage.dtype, device=storage.device)
    return storage.derived(layer, lambda: layer(identity()[None])[0].T.to(storage.dtype).contiguous())


@dataclass(frozen=True, kw_only=True)
class LatentAttention(Mixer):
    """It is divided only if it has no other parameter than those that stay `whole`, since that might mix the heads."""

    unit = "attention heads"
    state = State.BY_TOKEN
    fused = FusedWritten
    may_stay_whole = True
    whole: ClassVar[tuple[str, ...]] = (_QUERY_DOWN, _QUERY_NORM, _KV_DOWN, _KV_NORM)

    @classmethod
    def find(cls, module: Any, path: str, anatomy: Anatomy) -> Self | None:
        query = next((name for name in (_QUERY_UP, _WHOLE_QUERY) if has_linear(module, name)), None)
        has_layers = has_linear(module, _KV_UP) and has_linear(module, _OUT)
        if query is None or not has_layers or not hasattr(module, "expand_kv") or not hasattr(module, "num_heads"):
            return None
        owners = {name.partition(".")[0] for name, _ in module.named_parameters()}
        queries, values = out_features(module, query), in_features(module, _OUT)
        has_whole_heads = all(
            width % module.num_heads == 0 for width in (queries, values, out_features(module, _KV_UP))
        )
        count = module.num_heads if has_whole_heads and owners <= {query, _KV_UP, _OUT, *cls.whole} else 0
        return cls(path=path, count=count, columns=(query, _KV_UP), row=_OUT, flops_per_key=2 * (queries + values))

    def derive(self, holder: nn.Module) -> Derived[WrittenFormula]:
        return derive_written(holder, LatentFormula)

    def divide(self, module: Any, axis: Axis) -> Share:
        all_heads = module.num_heads
        heads = split_evenly(all_heads, axis.size)[axis.rank]
        query, kv = ({path: Outputs([scaled(heads, out_features(module, path) // all_heads)])} for path in self.columns)
        route_to_entry(module)
        add_mixin(module, LatentHeads, tensor_axis=axis, num_heads=len(heads))
        return Share(kv, scaled(heads, in_features(module, _OUT) // all_heads), inside=(), side_columns=query)


@dataclass(frozen=True, kw_only=True)
class IndexedLatentAttention(PoolingMixer, LatentAttention):
    """With an indexer that has a formula."""

    whole = (*LatentAttention.whole, INDEXER)

    @classmethod
    def find(cls, module: Any, path: str, anatomy: Anatomy) -> Self | None:
        found = super().find(module, path, anatomy)
        parts = found and pooling_parts(module, INDEXER, anatomy.hidden_size)
        return replace(found, parts=parts) if found and parts else None


@dataclass(frozen=True, kw_only=True)
class FollowingLatentAttention(LatentAttention):
    """It sees the keys that an earlier block's indexer has chosen."""

    state = State.BY_TOKEN | State.POOLED

    @classmethod
    def find(cls, module: Any, path: str, anatomy: Anatomy) -> Self | None:
        found = super().find(module, path, anatomy)
        return found if found and selection_of(module, argument_names(module))["takes_indices"] else None

    def follow_rows(self, module: nn.Module) -> None:
        route_by_indices(module)


class LatentHeads(nn.Module):
    """Mixin for latent attention that computes this rank's heads."""

    name_prefix = ""  # the module keeps the name of its class
    leaves_fused_calls_alone = True
    tensor_axis: Axis

    def expand_kv(self, latent: Tensor, shared_key: Tensor) -> tuple[Tensor, Tensor]:
        """Each is (batch, 1, length, its features) -> the keys and the values of this rank's heads."""
        return super().expand_kv(latent, sum_gradients(shared_key, self.tensor_axis))  # type: ignore[misc]
