"""Indexers that choose tokens. Each scores a query against pooled keys, by a sum of ReLUs over heads of its own.

The scores are rounded where the modules' own code rounds them, since in 16 bits that decides between near ties.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from oslo.families.formula import Attribute
from oslo.fusion.base import Arguments
from oslo.kernels.rotary import apply_rope_reference
from oslo.mixers.attention.formula import Angles, Rotary, rope_tables
from oslo.mixers.pooled.formula import Pooling
from oslo.mixers.pooled.groups import TokenGroups
from oslo.mixers.rows import Rows


def _rotated(x: Tensor, rotary: Rotary, tables: tuple[Tensor, Tensor]) -> Tensor:
    """x: (batch, length, heads, head_dim)."""
    return apply_rope_reference(x, *rope_tables(rotary, tables), x.shape[2], rotary.is_interleaved)


@dataclass(frozen=True, kw_only=True)
class LightningIndexer(Pooling):
    """DeepSeek's. Its queries come from attention's latent, and each token weighs the heads.

    Its keys are single tokens' after RoPE, or with a `group_size` a group's mean under learned gates.
    """

    rotary: Rotary | None = None

    @classmethod
    def candidates(cls, layers: set[str], module: Any) -> Iterator[Self]:
        usual, budget = {"wq_b", "wk", "k_norm", "weights_proj"}, Attribute("index_topk")
        if layers == usual:
            for is_interleaved in (False, True):
                yield cls(group_size=None, budget=budget, rotary=Rotary(Angles.IN_HALVES, is_interleaved))
        if layers == usual | {"index_kpool_compress_ape", "index_kpool_compress_gate"}:
            yield cls(group_size=Attribute("index_kpool"), budget=budget)

    @torch.no_grad()
    def over_rows(self, module: Any, arguments: Arguments, rows: Rows) -> Tensor:
        x = arguments["hidden_states"]
        q = module.wq_b(arguments["q_resid"]).unflatten(-1, (-1, module.head_dim))
        k = module.k_norm(module.wk(x))
        if self.rotary is not None:
            q = _rotated(q, self.rotary, arguments["position_embeddings"])
            k = _rotated(k[:, :, None], self.rotary, arguments["position_embeddings"])[:, :, 0]
        is_pooled = self.group_size is not None
        states = rows.whole(torch.cat([k, F.linear(x, module.index_kpool_compress_gate)], dim=-1) if is_pooled else k)
        groups = TokenGroups(rows, states, self.size_in(module))
        keys = groups.members(states)
        if is_pooled:
            keys, gates = keys.chunk(2, dim=-1)
            keys = keys * (gates.float() + module.index_kpool_compress_ape.float()).softmax(dim=2).to(keys.dtype)

        def score(products: Tensor, weights: Tensor) -> Tensor:
            return (weights.unsqueeze(-2) @ F.relu(products * module.softmax_scale)).squeeze(-2)

        weights = module.weights_proj(x.to(module.weights_proj.weight.dtype)).float() * module.n_heads**-0.5
        chosen = groups.best(score, module.index_topk // groups.size, keys.sum(dim=2), q, weights)
        return groups.tokens_of(chosen, with_tail=is_pooled and module.index_kpool_always_select_tail)


@dataclass(frozen=True, kw_only=True)
class MeanIndexer(Pooling):
    """Qwen's. A group's key is the mean of its tokens', with the angles of the first. All heads count alike."""

    @classmethod
    def candidates(cls, layers: set[str], module: Any) -> Iterator[Self]:
        if layers == {"index_qk_proj", "q_layernorm", "k_layernorm"}:
            yield cls(group_size=Attribute("compress_ratio"), budget=Attribute("token_budget"))

    @torch.no_grad()
    def over_rows(self, module: Any, arguments: Arguments, rows: Rows) -> Tensor:
        rotary, head_dim = Rotary(Angles.IN_HALVES), module.index_head_dim
        heads = module.index_qk_proj(arguments["hidden_states"]).unflatten(-1, (-1, head_dim))
        q = _rotated(module.q_layernorm(heads[:, :, :-1]), rotary, arguments["position_embeddings"])
        cos, sin = (table.expand(len(q), -1, -1) for table in arguments["position_embeddings"])
        states = rows.whole(torch.cat([heads[:, :, -1], cos, sin], dim=-1))
        groups = TokenGroups(rows, states, self.size_in(module))
        keys, cos, sin = groups.members(states).split([head_dim, cos.shape[-1], sin.shape[-1]], dim=-1)
        keys = module.k_layernorm(keys.float().mean(dim=2).to(heads.dtype))
        keys = _rotated(keys[:, :, None], rotary, (cos[:, :, 0], sin[:, :, 0]))[:, :, 0]

        def score(products: Tensor) -> Tensor:
            return products.relu().sum(dim=-2) / math.sqrt(head_dim)

        return groups.tokens_of(groups.best(score, module.token_budget // groups.size, keys, q), with_tail=True)
