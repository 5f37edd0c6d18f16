"""ALiBi for Llama's blocks: no rotation, and a penalty on each score that grows with the key's distance."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary
from transformers import Cache, LlamaConfig
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

from oslo.compat.transformers_private import attention_implementation

# Attention saves its mask for backward, and one is 1.3 GB for 40 heads and 4,096 tokens. So the blocks of a forward
# share theirs, which is kept for as long as that forward's cosines are.
_SHARED = WeakIdKeyDictionary()


def slopes(heads: int, device: torch.device) -> Tensor:
    """A geometric series down to 2^-8 for a power of two of heads; further heads take the values in between."""
    power = 1 << (heads.bit_length() - 1)
    steps = [index + 1 if index < power else index - power + 0.5 for index in range(heads)]
    return torch.tensor([2 ** (-8 * step / power) for step in steps], dtype=torch.float32, device=device)


def with_alibi(mask: Tensor | None, heads: int, distances: Tensor, dtype: torch.dtype) -> Tensor:
    """An additive mask of (batch or 1, heads, queries, keys).

    `mask` is boolean or additive, or None for a causal one. `distances` is (queries, keys), positive for past keys.
    """
    lowest = torch.finfo(dtype).min
    bias = (-slopes(heads, distances.device).view(1, heads, 1, 1) * distances).to(dtype)
    if mask is not None and mask.is_floating_point():
        # The sum may overflow, and a padding query with -inf for every key would give NaN.
        return (bias + mask.to(dtype)).clamp_(min=lowest)
    return torch.where(distances >= 0 if mask is None else mask, bias, lowest)


class NoRotation(nn.Module):
    def __init__(self, head_dim: int) -> None:
        super().__init__()
        self.head_dim = head_dim

    def forward(self, x: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
        shape = (*position_ids.shape, self.head_dim)
        return x.new_ones(shape), x.new_zeros(shape)


class AlibiDecoderLayer(LlamaDecoderLayer):
    def __init__(self, config: LlamaConfig, layer_idx: int) -> None:
        super().__init__(config, layer_idx)
        self.config, self.all_heads = config, config.num_attention_heads
        self._check_attention()

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        *,
        position_embeddings: tuple[Tensor, Tensor],
        cache: Cache | None = None,
        **kwargs: Any,
    ) -> Tensor:
        self._check_attention()  # `set_attn_implementation` may have changed it
        mask = self._mask(attention_mask, position_embeddings[0], cache)
        return super().forward(hidden_states, mask, position_embeddings=position_embeddings, cache=cache, **kwargs)

    def _check_attention(self) -> None:
        if (name := attention_implementation(self.config)) not in ("sdpa", "eager"):
            raise ValueError(f"ALiBi needs an additive mask, which {name} does not take. Use sdpa or eager.")

    def _mask(self, mask: Tensor | None, cos: Tensor, cache: Cache | None) -> Tensor:
        # Not from the hidden states, of which a rank may hold only some tokens.
        queries, layer = cos.shape[-2], self.self_attn.layer_idx
        keys = queries if cache is None else cache.get_mask_sizes(queries, layer)[0]
        shared = {} if torch.compiler.is_compiling() else _SHARED
        made_from, made = shared.get(cos, (None, None))
        if made is None or made_from is not mask or made.shape[-1] != keys:
            past = 0 if cache is None else cache.get_seq_length(layer)
            distances = torch.arange(queries, device=cos.device)[:, None] + past - torch.arange(keys, device=cos.device)
            made = with_alibi(mask, self.all_heads, distances, cos.dtype)
            shared[cos] = mask, made
        return made
