"""Causal attention over whole rows, with windows, documents and padding, and no tensor of (length, length).

q: (batch, heads, length, head_dim); k and v: (batch, kv_heads, length, their head_dim).
The output is (batch, length, heads, v's head_dim). Rows of one document may have fewer queries, which are the last.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from oslo.kernels.attention_entry import AttentionFunction, fused_backend
from oslo.kernels.attention_mask import AttentionMask, Documents, additive, causal_band
from oslo.kernels.varlen_attention import takes_varlen, varlen_attention
from oslo.mixers.spans import TILE


class TokenRun(NamedTuple):
    """One document, or the padding on the left of a row."""

    length: int
    is_padding: bool


@dataclass(frozen=True)
class RowMask:
    """Which earlier keys a query sees, apart from the window. With neither `runs` nor `is_key`, it sees them all.

    Attributes:
        is_eager: the model is set to eager attention, whose masks are added to the scores.
        runs: each row's runs, which attend only within themselves.
        documents: the same runs, for variable-length attention.
        is_key: (batch, length), boolean. For padding that is no run: only these tokens are attended to.
        leading_padding: with `is_key`, the most padding that a row starts with.
        dense: (batch, 1, length, length), the model's own for rows with images. It replaces all else, and the window.
    """

    is_eager: bool
    runs: list[list[TokenRun]] | None = None
    documents: Documents | None = None
    is_key: Tensor | None = None
    leading_padding: int = 0
    dense: Tensor | None = None


@dataclass(frozen=True)
class WholeRowAttention:
    """One call of `attend`, as a context rank makes it. `mask` has no tensor, and is causal."""

    module: Any
    mask: AttentionMask
    scale: float
    dropout_p: float
    backend: AttentionFunction
    row_mask: RowMask

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        row_mask = self.row_mask
        if row_mask.dense is not None:
            return self._call(q, k, v, self.mask._replace(tensor=row_mask.dense, is_causal=False, window=0))
        if row_mask.is_key is not None:
            return self._by_tiles(q, k, v)
        with_documents = self.mask._replace(documents=row_mask.documents)
        may_use_flash = (self._is_plain or self.backend is fused_backend) and k.shape == v.shape
        if may_use_flash and takes_varlen(q, k, with_documents, self.dropout_p):
            return varlen_attention(q, k, v, self.scale, with_documents)
        if row_mask.runs is None:
            return self._causal(q, k, v)
        rows = zip(q.split(1), k.split(1), v.split(1), row_mask.runs, strict=True)
        return torch.cat([self._by_runs(*row) for row in rows])

    @property
    def _is_plain(self) -> bool:
        """Whether the backend is known to compute what SDPA does. An eager function may cap the scores, for one."""
        if self.mask.softcap or self.mask.sinks is not None:
            return False
        return self.backend is fused_backend or not self.row_mask.is_eager

    def _by_runs(self, q: Tensor, k: Tensor, v: Tensor, runs: list[TokenRun]) -> Tensor:
        """For one row."""
        lengths = [run.length for run in runs]
        outputs = []
        for run, *inputs in zip(runs, q.split(lengths, 2), k.split(lengths, 2), v.split(lengths, 2), strict=True):
            if run.is_padding:  # which sees no key
                outputs.append(v.new_zeros(1, run.length, q.shape[1], v.shape[-1]))
            else:
                outputs.append(self._causal(*inputs))
        return torch.cat(outputs, dim=1)

    def _causal(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """For rows of one document each."""
        if self.backend is fused_backend:  # which takes all that a mask can say
            return self._call(q, k, v, self.mask)
        has_window = 0 < self.mask.window < q.shape[2]
        has_earlier_keys = q.shape[2] < k.shape[2]  # which transformers' functions take only with a mask
        stores_scores = not self._is_plain or (self.dropout_p > 0 and q.is_cpu)
        if has_window or has_earlier_keys or stores_scores or v.shape[-1] > k.shape[-1]:
            return self._by_tiles(q, k, v)
        # Flash attention takes no values that are narrower than the keys, as those of latent attention are.
        head_dim = v.shape[-1]
        wide_v = v if head_dim == k.shape[-1] else F.pad(v, (0, k.shape[-1] - head_dim))
        return self._call(q, k, wide_v, self.mask._replace(window=0))[..., :head_dim]

    def _by_tiles(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """A few queries at a time, each with a mask of its own that the backward pass makes again."""
        outputs = []
        for index, queries in enumerate(q.split(TILE, dim=2)):
            tile = partial(self._tile, k.shape[2] - q.shape[2] + index * TILE)
            outputs.append(checkpoint(tile, queries, k, v, use_reentrant=False))
        return torch.cat(outputs, dim=1)

    def _tile(self, start: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        row_mask = self.row_mask
        window = self.mask.window
        stop = start + q.shape[2]
        keys = slice(max(start - window + 1, 0) if window else 0, stop)
        # Under an added mask, a query that sees no key takes the mean of all values, the later ones included.
        may_see_no_key = row_mask.is_key is not None and (window > 0 or start < row_mask.leading_padding)
        if row_mask.is_eager and may_see_no_key:
            keys = slice(0, k.shape[2])

        band = causal_band(stop - start, stop - keys.start, window, q.device)
        mask = F.pad(band, (0, keys.stop - stop))[None, None]  # (1, 1, queries, keys)
        if row_mask.is_key is not None:
            mask = mask & row_mask.is_key[:, None, None, keys]
        if row_mask.is_eager:
            mask = additive(mask, q.dtype)
        return self._call(q, k[:, :, keys], v[:, :, keys], self.mask._replace(tensor=mask, is_causal=False, window=0))

    def _call(self, q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask) -> Tensor:
        output, _ = self.backend(self.module, q, k, v, mask, self.scale, self.dropout_p)
        return output
