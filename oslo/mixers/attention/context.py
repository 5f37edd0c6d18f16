"""Attention on context ranks. The model's mask holds only the rule, and the block's `Rows` exchange the tokens."""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from oslo.kernels.arguments import autocast_dtype
from oslo.kernels.attention_entry import AttentionFunction, AttentionResult, SplitRowsMask
from oslo.kernels.attention_mask import AttentionMask
from oslo.mixers.attention.whole_rows import RowMask, WholeRowAttention
from oslo.mixers.heads import Heads, deal_evenly
from oslo.mixers.rows import current_rows


class MaskWasRead(ValueError):
    """The model has computed with a mask that has no values."""


class RuleMask(SplitRowsMask):
    """A mask with no values, whose attention runs over whole rows for some of the heads."""

    def build(self) -> Tensor:
        raise MaskWasRead(
            "With context ranks, attention has to go through transformers' attention interface, but this model "
            "computes with its mask itself."
        )

    def attention_over_rows(
        self, module: Any, mask: AttentionMask, scale: float, dropout_p: float, backend: AttentionFunction
    ) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
        """What computes the queries, keys and values of whole rows. `mask` has no tensor."""
        raise NotImplementedError

    def over_whole_rows(self, backend: AttentionFunction) -> AttentionFunction:
        return partial(self._attend, backend)

    def _attend(
        self,
        backend: AttentionFunction,
        module: nn.Module,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: AttentionMask,
        *numbers: float,
    ) -> AttentionResult:
        """The numbers are the scale and the dropout rate."""
        scale, dropout_p = numbers
        heads, kv_heads = q.shape[1], k.shape[1]
        dtype = autocast_dtype(q) or q.dtype

        def compute(own: Heads, *whole_rows: Tensor) -> Tensor:
            q, k, v = (x.transpose(1, 2) for x in whole_rows)
            if not own.heads:  # there are more ranks than heads. This one still takes part in the exchanges
                return v.transpose(1, 2)
            k, v = (_in_equal_groups(x, own, heads // kv_heads) for x in (k, v))
            sinks = None if mask.sinks is None else mask.sinks[own.heads.start : own.heads.stop]
            seen = _OwnHeads(module, own.heads, q.shape[1] // k.shape[1])
            attend = self.attention_over_rows(seen, mask._replace(tensor=None, sinks=sinks), scale, dropout_p, backend)
            return attend(q, k, v).to(dtype)

        rows = current_rows()
        q, k, v = (x.to(dtype).transpose(1, 2) for x in (q, k, v))
        return rows.mix(compute, deal_evenly(heads, kv_heads, rows.ranks), [q], [k, v]), None


class ContextMask(RuleMask):
    """To transformers, a mask of shape (batch, 1, this rank's tokens, this rank's tokens)."""

    row_mask: RowMask
    window: int  # 0 for none

    @classmethod
    def of(cls, rows: int, tokens: int, row_mask: RowMask, window: int, device: torch.device) -> Self:
        mask = cls.with_shape((rows, 1, tokens, tokens), torch.bool, device)
        mask.row_mask = row_mask
        mask.window = window
        return mask

    def attention_over_rows(
        self, module: Any, mask: AttentionMask, scale: float, dropout_p: float, backend: AttentionFunction
    ) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
        window = min(filter(None, (mask.window, self.window)), default=0)  # the module may have one of its own
        causal = mask._replace(is_causal=True, window=window)
        return WholeRowAttention(module, causal, scale, dropout_p, backend, self.row_mask)


def _in_equal_groups(x: Tensor, own: Heads, group_size: int) -> Tensor:
    """Repeats this rank's KV heads, (batch, kv_heads, length, head_dim), unless each serves equally many queries."""
    kv_of_query = [query // group_size - own.groups.start for query in own.heads]
    served = [kv_of_query.count(kv_head) for kv_head in range(len(own.groups))]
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
