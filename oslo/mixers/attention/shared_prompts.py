"""Attention over `SharedPrompts`: a completion sees its prompt and itself."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from oslo.families.answer import Mismatch
from oslo.kernels.attention_entry import AttentionFunction
from oslo.kernels.attention_mask import AttentionMask
from oslo.mixers.attention.context import ContextMask
from oslo.mixers.attention.whole_rows import RowMask
from oslo.mixers.shared_prompts import SharedPrompts


class SharedPromptsMask(ContextMask):
    rows: SharedPrompts

    @classmethod
    def over(cls, rows: SharedPrompts, shape: torch.Size, is_eager: bool, device: torch.device, window: int) -> Self:
        """`shape` is that of the tokens."""
        mask = cls.of(shape[0], shape[1], RowMask(is_eager), window, device)
        mask.rows = rows
        return mask

    def build(self) -> Tensor:
        raise Mismatch("it computes with its attention mask itself")

    def attention_over_rows(
        self, module: Any, mask: AttentionMask, scale: float, dropout_p: float, backend: AttentionFunction
    ) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
        attend = partial(_attend, super().attention_over_rows(module, mask, scale, dropout_p, backend))
        return lambda *qkv: self.rows.by_bundles(attend, *(x.transpose(1, 2) for x in qkv))


def _attend(
    causal: Callable[..., Tensor], prompts: Sequence[Tensor] | None, completions: Sequence[Tensor], parents: Tensor
) -> Sequence[Tensor]:
    """The tensors are q, k and v, each (sequences, length, its heads, head_dim)."""
    calls = [completions]
    if prompts is not None:
        pairs = zip(prompts[1:], completions[1:], strict=True)
        with_prompts = [torch.cat([earlier.index_select(0, parents), own], dim=1) for earlier, own in pairs]
        calls = [prompts, [completions[0], *with_prompts]]
    return [causal(*(x.transpose(1, 2) for x in qkv)) for qkv in calls]
