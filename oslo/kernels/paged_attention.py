"""Attention for one new token in each row, over a paged cache, as in PagedAttention (Kwon et al., 2023).

The CPU kernel reads keys and values where the cache keeps them. So nothing is copied, and rows of very different
lengths cost no more together than apart.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from oslo.kernels import native
from oslo.kernels.attention import attention_reference
from oslo.kernels.attention_entry import AttentionResult
from oslo.kernels.attention_mask import AttentionMask

PADDING_SLOT = 0


class Pages(NamedTuple):
    """One layer of a paged cache, as one call sees it.

    Attributes:
        storage: (slots, 2 * kv_heads * head_dim). A slot has one token's keys, and then its values.
        slots: (batch, keys), of each row's tokens, with `PADDING_SLOT` on the left. The last is for the new token.
    """

    storage: Tensor
    slots: Tensor

    def backend(
        self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask, scale: float, dropout_p: float
    ) -> AttentionResult:
        """For `attend`, whose `k` and `v` are then those of the new token alone."""
        return paged_attention(q, k, v, self, scale, mask), None


class ReadableInPlace:
    """Base of a transformers `Cache` that a fused attention module may write and read without calling `update`."""

    def pages(self, k: Tensor, v: Tensor, layer_idx: int) -> Pages:
        """k, v: (batch, kv_heads, 1, head_dim). The caller stores them, by `paged_attention`."""
        raise NotImplementedError


def has_kernel(q: Tensor) -> bool:
    """Whether `paged_attention` takes these queries, (batch, heads, queries, head_dim)."""
    return q.shape[2] == 1 and q.is_cpu and not torch.is_grad_enabled() and native.supports("attention", q)


def paged_attention(q: Tensor, k: Tensor, v: Tensor, pages: Pages, scale: float, mask: AttentionMask) -> Tensor:
    """Stores `k` and `v`, and returns `softmax(q @ keys.T * scale + mask) @ values` over each row's own slots.

    Args:
        q: (batch, heads, 1, head_dim).
        k: (batch, kv_heads, 1, head_dim), of the new token.
        v: likewise.
        pages: the earlier tokens, and the new one's slot.
        scale: the factor of the scores.
        mask: over the columns of `pages.slots`. It must hide the padding.

    Returns:
        (batch, 1, heads, head_dim).
    """
    batch, heads, _, head_dim = q.shape
    out = q.new_empty((batch, 1, heads, head_dim))
    window = mask.window if mask.is_causal else 0
    # The kernel checks its own arguments, since that would take Python longer than a short row takes.
    native.required_library("cpu").paged_attention(q, k, v, mask.tensor, pages.slots, pages.storage, out, scale, window)
    return out


def paged_attention_reference(
    q: Tensor, k: Tensor, v: Tensor, pages: Pages, scale: float, mask: AttentionMask
) -> Tensor:
    """`paged_attention` in PyTorch's operations, which gathers the rows."""
    pages.storage[pages.slots[:, -1]] = torch.cat([k, v], 1).flatten(1)
    gathered = pages.storage[pages.slots].unflatten(2, (-1, q.shape[3])).transpose(1, 2)
    keys, values = gathered.chunk(2, 1)
    return attention_reference(q, keys, values, scale, mask)
