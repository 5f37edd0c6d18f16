"""Finds multi-head latent attention in a block.

q = up(norm(down(x))), or one layer
latent, shared_key = down(x)        the shared key is every head's RoPE part
k, v = expand_kv(norm(latent), shared_key)
"""

from dataclasses import dataclass

from torch import nn

from oslo.compat.linear import is_stock_linear, matrix
from oslo.families.description import Family

_QUERY_UP = ("q_b_proj", "q_proj")
_KV_UP = "kv_b_proj"
_OUT = "o_proj"
_BEFORE_THE_HEADS = ("q_a_proj", "q_a_layernorm", "kv_a_proj_with_mqa", "kv_a_layernorm")


@dataclass(frozen=True)
class LatentAttention:
    """`path` leads from the block to the module, and the others from there to its layers."""

    path: str
    query: str
    kv: str = _KV_UP
    out: str = _OUT


def latent_attentions(block: nn.Module, family: Family) -> list[LatentAttention]:
    """Those that have no other parameter, such as an indexer's, which might mix the heads."""
    found = []
    for path, module in block.named_modules():
        if path in family.by_layer or not hasattr(module, "expand_kv") or not hasattr(module, "num_heads"):
            continue
        layers = {name: child for name, child in module.named_children() if is_stock_linear(child)}
        query = next((name for name in _QUERY_UP if name in layers), None)
        if query is None or not {_KV_UP, _OUT} <= layers.keys():
            continue
        owners = {name.partition(".")[0] for name, _ in module.named_parameters()}
        head_features = (len(matrix(layers[query])), len(matrix(layers[_KV_UP])), matrix(layers[_OUT]).shape[1])
        has_whole_heads = all(features % module.num_heads == 0 for features in head_features)
        if has_whole_heads and owners <= {query, _KV_UP, _OUT, *_BEFORE_THE_HEADS}:
            found.append(LatentAttention(path, query))
    return found
