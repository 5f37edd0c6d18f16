"""Attention to the keys that an indexer has chosen, in packed documents and on context ranks.

The indices stand for the mask. It is built for a few queries of one document at a time, and again in the backward pass.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.masking_utils import build_selection_mask
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from oslo.kernels import attention_interface
from oslo.kernels.attention_entry import AttentionFunction, AttentionResult
from oslo.kernels.attention_mask import AttentionMask, additive
from oslo.mixers.attention.context import RuleMask
from oslo.mixers.attention.fused import implementation_of
from oslo.mixers.rows import current_rows
from oslo.mixers.spans import Span, by_documents, by_tiles, spans_of


class SelectedKeys(RuleMask):
    """The mask of a block whose `Rows` are not plain."""

    chosen: Tensor  # (batch, length, any): each query's keys by their place in the row, or -1
    is_eager: bool

    @classmethod
    def of(cls, indices: Tensor, is_eager: bool) -> Self:
        """Takes those of this rank's tokens."""
        rows, tokens, _ = indices.shape
        mask = cls.with_shape((rows, 1, tokens, tokens), torch.bool, indices.device)
        mask.chosen = current_rows().whole(indices)
        mask.is_eager = is_eager
        return mask

    def attention_over_rows(
        self, module: Any, mask: AttentionMask, scale: float, dropout_p: float, backend: AttentionFunction
    ) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
        spans = spans_of(current_rows(), self.chosen.shape[1])
        is_eager = self.is_eager

        def in_tile(k: Tensor, v: Tensor, span: Span, tokens: range, q: Tensor, chosen: Tensor) -> Tensor:
            # Under an added mask, a query that sees no key takes the mean of all values, the later ones included.
            keys = len(span.tokens) if is_eager else tokens.stop - span.tokens.start
            is_seen = build_selection_mask(chosen - span.tokens.start, keys)[:, None]
            own = mask._replace(tensor=additive(is_seen, q.dtype) if is_eager else is_seen)
            q, k, v = (x.transpose(1, 2) for x in (q, k[:, :keys], v[:, :keys]))
            return backend(module, q, k, v, own, scale, dropout_p)[0]

        def in_document(span: Span, tokens: range, q: Tensor, k: Tensor, v: Tensor, chosen: Tensor) -> Tensor:
            return by_tiles(partial(in_tile, k, v), span, tokens, q, chosen)

        def attend(*heads: Tensor) -> Tensor:
            everything = range(self.chosen.shape[1])
            return by_documents(in_document, spans, everything, *(x.transpose(1, 2) for x in heads), self.chosen)

        return attend


def route_by_indices(module: nn.Module) -> None:
    """Makes an attention module's own `forward` use `SelectedKeys` wherever its rows are not plain."""
    vars(module)["config"] = attention_interface.SelectingConfig(attention_interface.unrouted_config(module))


def _attention_function(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: None, *, indices: Tensor, **options: Any
) -> AttentionResult:
    is_eager = implementation_of(module) == "eager"
    function = ALL_ATTENTION_FUNCTIONS[attention_interface.EAGER if is_eager else attention_interface.UNFUSED]
    return function(module, q, k, v, SelectedKeys.of(indices, is_eager), **options)


AttentionInterface.register(attention_interface.SELECTING, _attention_function)
