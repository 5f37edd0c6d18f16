"""Baichuan2: transformers' Llama with a normalised head and, in the 13B, ALiBi for rotary positions.

ALiBi has no RoPE, and adds `-slope[head] * distance` to each attention score. The bias travels as an additive attention
mask, so Llama's own attention computes it, whether plain, fused or split.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary
from transformers import Cache, LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

from oslo.checkpoint.vendors.vendor import ConfigFields, PackedQkv, Translation, Vendor, carried, refusal
from oslo.compat.transformers_private import attention_implementation

_VOCABULARY = 125696  # the first generation has 64,000 tokens
_WIDTH_7B, _WIDTH_13B = 4096, 5120
_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_DEFAULTS = {
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "tie_word_embeddings": False,
}


class _SharedMask(NamedTuple):
    given: Tensor | None  # the mask that the model made
    with_alibi: Tensor


# Attention saves its mask for backward, and one is 1.3 GB for 40 heads and 4,096 tokens. So the blocks of one forward
# pass share theirs. The key is that pass's table of cosines, and the entry lives as long as the table does.
_shared_masks = WeakIdKeyDictionary()


def alibi_slopes(heads: int, device: torch.device) -> Tensor:
    """(heads): a geometric series down to 2^-8 for a power of two of heads. Further heads take values in between."""
    power_of_two = 1 << (heads.bit_length() - 1)  # the largest that is not above `heads`
    steps = [head + 1.0 for head in range(power_of_two)]
    steps += [head + 0.5 for head in range(heads - power_of_two)]
    return torch.tensor([2 ** (-8 * step / power_of_two) for step in steps], dtype=torch.float32, device=device)


def with_alibi(mask: Tensor | None, heads: int, distances: Tensor, dtype: torch.dtype) -> Tensor:
    """Adds ALiBi's bias to an attention mask.

    Args:
        mask: (batch, 1, queries, keys), boolean or additive. None stands for the causal mask.
        heads: the number of query heads in the whole model.
        distances: (queries, keys), how far each key lies before each query.
        dtype: the result's.

    Returns:
        An additive mask, (batch or 1, heads, queries, keys).
    """
    lowest = torch.finfo(dtype).min
    bias = (-alibi_slopes(heads, distances.device).view(1, heads, 1, 1) * distances).to(dtype)
    if mask is not None and mask.is_floating_point():
        # The sum may overflow, and a padding query with -inf for every key would give NaN.
        return (bias + mask.to(dtype)).clamp_(min=lowest)
    is_visible = distances >= 0 if mask is None else mask
    return torch.where(is_visible, bias, lowest)


class IdentityRope(nn.Module):
    """Takes the place of Llama's rotary embedding. Its angles are all zero, so RoPE changes nothing."""

    def __init__(self, head_dim: int) -> None:
        super().__init__()
        self.head_dim = head_dim

    def forward(self, x: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
        """position_ids: (batch, length) -> cosines and sines, each (batch, length, head_dim)."""
        shape = (*position_ids.shape, self.head_dim)
        return x.new_ones(shape), x.new_zeros(shape)


class AlibiDecoderLayer(LlamaDecoderLayer):
    """Llama's block, which adds ALiBi's bias to the mask that it is given."""

    def __init__(self, config: LlamaConfig, layer_idx: int) -> None:
        super().__init__(config, layer_idx)
        self.config = config
        self.all_heads = config.num_attention_heads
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
        cos, _ = position_embeddings
        mask = self._alibi_mask(attention_mask, cos, cache)
        return super().forward(hidden_states, mask, position_embeddings=position_embeddings, cache=cache, **kwargs)

    def _check_attention(self) -> None:
        name = attention_implementation(self.config)
        if name not in ("sdpa", "eager"):
            raise ValueError(f"ALiBi needs an additive mask, which {name} does not take. Use sdpa or eager.")

    def _alibi_mask(self, mask: Tensor | None, cos: Tensor, cache: Cache | None) -> Tensor:
        """`with_alibi` for this call, or what an earlier block of the same forward pass has made."""
        layer_idx = self.self_attn.layer_idx
        queries = cos.shape[-2]  # not from the hidden states, of which a rank may hold only some tokens
        keys = queries if cache is None else cache.get_mask_sizes(queries, layer_idx)[0]
        shared_masks = {} if torch.compiler.is_compiling() else _shared_masks
        shared = shared_masks.get(cos)
        if shared is not None and shared.given is mask and shared.with_alibi.shape[-1] == keys:
            return shared.with_alibi

        cached_tokens = 0 if cache is None else cache.get_query_offset(layer_idx)
        query_positions = torch.arange(queries, device=cos.device) + cached_tokens
        distances = query_positions[:, None] - torch.arange(keys, device=cos.device)
        biased = with_alibi(mask, self.all_heads, distances, cos.dtype)
        shared_masks[cos] = _SharedMask(mask, biased)
        return biased


class Baichuan2Config(LlamaConfig):
    # Unknown to transformers, whose Auto classes therefore refuse a saved folder and never run it as a plain Llama.
    model_type = "oslo_baichuan2"

    alibi: bool = False


class NormalizedHead(nn.Linear):
    """Each row is scaled to length 1 on its own, so any subset of the rows gives those tokens' logits."""

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, F.normalize(self.weight, dim=-1))


class Baichuan2ForCausalLM(LlamaForCausalLM):
    config_class = Baichuan2Config

    def __init__(self, config: Baichuan2Config) -> None:
        super().__init__(config)
        self.set_output_embeddings(self.get_output_embeddings())
        if config.alibi:
            self.model.rotary_emb = IdentityRope(config.head_dim or config.hidden_size // config.num_attention_heads)
            for index in range(config.num_hidden_layers):
                self.model.layers[index] = AlibiDecoderLayer(config, index)
        self.post_init()

    def set_output_embeddings(self, new_embeddings: nn.Module) -> None:
        # `resize_token_embeddings` hands over a plain Linear.
        if type(new_embeddings) is nn.Linear:
            new_embeddings.__class__ = NormalizedHead
        self.lm_head = new_embeddings


def _config(fields: ConfigFields) -> Baichuan2Config:
    """Both generations and both sizes have one model type, and differ only in their code."""
    for name in _SIZES:
        if fields.get(name) is None:
            raise refusal(fields, name, "its default differs between the 7B and the 13B. Add it to config.json")
    if fields["vocab_size"] < _VOCABULARY and "z_loss_weight" not in fields:
        reason = (
            "it looks like the first Baichuan, whose head is not normalised. "
            'If it is a Baichuan2 with a smaller vocabulary, add "z_loss_weight": 0 to config.json'
        )
        raise refusal(fields, "vocab_size", reason)
    if fields.get("z_loss_weight"):
        reason = "oslo's loss is cross-entropy alone. Set it to 0 in config.json, which leaves the logits as they are"
        raise refusal(fields, "z_loss_weight", reason)
    if fields.get("rope_scaling"):
        raise refusal(fields, "rope_scaling", "Baichuan2 has no scaled positions")
    alibi = "max_position_embeddings" not in fields
    if fields["hidden_size"] == (_WIDTH_7B if alibi else _WIDTH_13B):
        reason = (
            f"only the rotary 7B has that field, and hidden_size={fields['hidden_size']} suggests the other model. "
            "Add it to config.json for rotary positions, or remove it for ALiBi"
        )
        raise refusal(fields, "max_position_embeddings", reason)
    return Baichuan2Config(
        architectures=["Baichuan2ForCausalLM"],
        alibi=alibi,
        max_position_embeddings=fields.get("max_position_embeddings") or fields.get("model_max_length", 4096),
        **carried(fields, *_SIZES, *_DEFAULTS),
    )


def _weights(fields: ConfigFields) -> Translation:
    return Translation(qkv=PackedQkv("W_pack", 1, query_rows=fields["hidden_size"], key_rows=fields["hidden_size"]))


BAICHUAN2 = Vendor(
    model_type="baichuan",
    architectures=("BaichuanForCausalLM", "BaiChuanForCausalLM"),
    defaults=_DEFAULTS,
    config=_config,
    weights=_weights,
)
