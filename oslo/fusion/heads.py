"""The steps between attention's first layers and its scores that differ from one formula to another."""

import torch
from torch import Tensor, nn

from oslo.compat.torch_private import child
from oslo.fusion.formula import Angles, AttentionFormula, NormInput, QkNorm, Rotary


def unpacked(qkv: Tensor, formula: AttentionFormula) -> Tensor:
    """(batch, length, features) -> (batch, length, heads + 2 * kv_heads, head_dim): queries, then keys, then values."""
    counts = (formula.heads, formula.kv_heads, formula.kv_heads)
    qkv = qkv.unflatten(2, (sum(counts), formula.head_dim))
    order, parts = formula.packing.order, formula.packing.parts
    if parts == 1 and order == (0, 1, 2):
        return qkv
    shares = qkv.unflatten(2, (parts, sum(counts) // parts)).split([counts[kind] // parts for kind in order], dim=3)
    return torch.cat([shares[order.index(kind)].flatten(2, 3) for kind in range(3)], dim=2)


def normalized_heads(module: nn.Module, norm: QkNorm, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    """Calls the module's QK norms on the shape that they expect. q and k: (batch, length, their heads, head_dim)."""
    return _normalized(child(module, norm.query), norm.input, q), _normalized(child(module, norm.key), norm.input, k)


def _normalized(norm: nn.Module, layout: NormInput, x: Tensor) -> Tensor:
    if layout == NormInput.ALL_HEADS:
        return norm(x.flatten(2)).unflatten(2, x.shape[2:])
    if layout == NormInput.HEAD_MAJOR:
        return norm(x.transpose(1, 2)).transpose(1, 2)
    return norm(x)


def rope_tables(rotary: Rotary, tables: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """`position_embeddings` as cosines and sines with one angle for each pair: (batch or 1, length, pairs)."""
    first, second = tables
    cos, sin = (second, first) if rotary.has_sin_first else (first, second)
    if rotary.angles == Angles.IN_HALVES:
        pairs = cos.shape[-1] // 2
        cos, sin = cos[..., :pairs], sin[..., :pairs]
    elif rotary.angles == Angles.IN_PAIRS:
        cos, sin = cos[..., ::2], sin[..., ::2]
    return cos, -sin if rotary.is_reversed else sin
