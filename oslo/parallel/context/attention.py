"""Attention on context ranks. The mask that the model hands its blocks carries the exchange to `attend`.

So gradient checkpointing, which calls a block again with the same arguments, repeats the exchange too.
"""

from typing import Any, Self

import torch
from torch import Tensor, nn

from oslo.kernels.arguments import autocast_dtype
from oslo.kernels.attention_entry import Backend, SplitRowsMask
from oslo.kernels.attention_mask import AttentionMask
from oslo.parallel.context.tokens import TokenParts
from oslo.parallel.context.ulysses import Exchange, deal_heads
from oslo.parallel.context.whole_rows import RowMask, WholeRowAttention
from oslo.parallel.tensor.heads import Heads


class ContextMask(SplitRowsMask):
    """To transformers, a mask of shape (batch, 1, this rank's tokens, this rank's tokens). It has no values."""

    parts: TokenParts
    row_mask: RowMask
    window: int  # 0 for none

    @classmethod
    def of(cls, rows: int, parts: TokenParts, row_mask: RowMask, window: int, device: torch.device) -> Self:
        mask = cls.with_shape((rows, 1, len(parts.own), len(parts.own)), torch.bool, device)
        mask.parts = parts
        mask.row_mask = row_mask
        mask.window = window
        return mask

    def build(self) -> Tensor:
        raise ValueError(
            "With context ranks, attention has to go through transformers' attention interface, but this model "
            "computes with its mask itself."
        )

    def attend(
        self,
        module: nn.Module,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: AttentionMask,
        scale: float,
        dropout_p: float,
        backend: Backend,
    ) -> Tensor:
        axis = self.parts.axis
        dealt = deal_heads(q.shape[1], k.shape[1], axis.size)
        own = dealt[axis.rank]
        group_size = q.shape[1] // k.shape[1]
        query_heads = [heads.queries for heads in dealt]
        kv_heads = [heads.key_values for heads in dealt]

        dtype = autocast_dtype(q) or q.dtype
        inward = Exchange(self.parts, [query_heads, kv_heads, kv_heads], [x.shape[-1] for x in (q, k, v)])
        outward = Exchange(self.parts, [query_heads], [v.shape[-1]])
        q, k, v = (x.transpose(1, 2) for x in inward.to_heads(*(x.to(dtype).transpose(1, 2) for x in (q, k, v))))
        if own.queries:
            k, v = (_in_equal_groups(x, own, group_size) for x in (k, v))
            if mask.sinks is not None:
                mask = mask._replace(sinks=mask.sinks[own.queries.start : own.queries.stop])
            seen = _OwnHeads(module, own.queries, q.shape[1] // k.shape[1])
            output = self.over_whole_rows(seen, mask, scale, dropout_p, backend)(q, k, v).to(dtype)
        else:  # there are more ranks than heads. This one still takes part in the exchanges, forward and backward
            output = v.transpose(1, 2)
        (output,) = outward.to_tokens(output)
        return output

    def over_whole_rows(
        self, module: Any, mask: AttentionMask, scale: float, dropout_p: float, backend: Backend
    ) -> WholeRowAttention:
        """What computes attention once the tokens are together. `mask` may add a window of the module's own."""
        windows = [window for window in (mask.window, self.window) if window]
        causal = mask._replace(tensor=None, is_causal=True, window=min(windows, default=0))
        return WholeRowAttention(module, causal, scale, dropout_p, backend, self.row_mask)


def _in_equal_groups(x: Tensor, own: Heads, group_size: int) -> Tensor:
    """Repeats this rank's KV heads, (batch, kv_heads, length, head_dim), unless each serves equally many queries."""
    kv_of_query = [query // group_size - own.key_values.start for query in own.queries]
    served = [kv_of_query.count(kv_head) for kv_head in range(len(own.key_values))]
    if len(set(served)) == 1:
        return x
    return torch.cat([head.expand(-1, count, -1, -1) for head, count in zip(x.split(1, 1), served, strict=True)], 1)


class _OwnHeads:
    """Shows transformers' attention functions the module as if it had only this rank's heads."""

    def __init__(self, module: nn.Module, queries: range, queries_per_kv_head: int) -> None:
        self._module = module
        self.num_key_value_groups = queries_per_kv_head
        if isinstance(sinks := getattr(module, "sinks", None), Tensor):
            self.sinks = sinks[queries.start : queries.stop]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)
