"""The descriptions that oslo ships. A family needs one to correct what is derived, or to have whole blocks fused."""

from typing import Any

from transformers import PreTrainedConfig

from oslo.families.description import Attention, Core, Family, Mlp, Packed, Rotary, Size

_SEPARATE_QKV = ("q_proj", "k_proj", "v_proj")

GPT2 = Family(
    model_types=("gpt2",),
    attention=Attention(
        "attn",
        qkv=Packed("c_attn"),
        out="c_proj",
        core=Core(dropout="attn_dropout"),
        dropout="resid_dropout",
        norm="ln_1",
    ),
    mlp=Mlp("mlp", up="c_fc", activation="act", down="c_proj", dropout="dropout", norm="ln_2"),
)


def _gpt_neo_window(attention: Any) -> int:
    """GPT-Neo mixes blocks that have a sliding window with blocks that see every earlier token."""
    return attention.config.window_size if attention.attention_type == "local" else 0


GPT_NEO = Family(
    model_types=("gpt_neo",),
    attention=Attention(
        "attn.attention",
        qkv=_SEPARATE_QKV,
        out="out_proj",
        core=Core(dropout="attn_dropout", scale=None, cache_layer="layer_id", window=_gpt_neo_window),
        dropout="resid_dropout",
        norm="ln_1",
    ),
    mlp=GPT2.mlp,
)

# Its attention and MLP run in parallel from one norm, so the MLP names none.
GPTJ = Family(
    model_types=("gptj",),
    attention=Attention(
        "attn",
        qkv=_SEPARATE_QKV,
        out="out_proj",
        core=Core(dropout="attention_dropout", rotary=Rotary(is_interleaved=True, has_sin_first=True)),
        dropout="resid_dropout",
        norm="ln_1",
    ),
    mlp=Mlp("mlp", up="fc_in", activation="act", down="fc_out", dropout="dropout"),
)

_LLAMA_CORE = Core(dropout="attention_dropout", queries_per_key="num_key_value_groups", rotary=Rotary())

LLAMA = Family(
    model_types=("llama", "mistral", "qwen2"),
    attention=Attention("self_attn", qkv=_SEPARATE_QKV, out="o_proj", core=_LLAMA_CORE, norm="input_layernorm"),
    mlp=Mlp(
        "mlp", gate="gate_proj", up="up_proj", activation="act_fn", down="down_proj", norm="post_attention_layernorm"
    ),
)

# These have Llama's attention. They name no norm, since their blocks scale a branch's output or hold experts.
LLAMA_ATTENTION = Family(
    model_types=("granite", "mixtral"),
    attention=Attention("self_attn", qkv=_SEPARATE_QKV, out="o_proj", core=_LLAMA_CORE),
)

CODEGEN = Family(
    model_types=("codegen",),
    attention=Attention(
        "attn", qkv=Packed("qkv_proj", order="qvk", parts=4), out="out_proj", local_sizes={"mp_num": Size.PARTS}
    ),
)

GPT_BIGCODE = Family(
    model_types=("gpt_bigcode",),
    attention=Attention("attn", qkv=Packed("c_attn", has_part_per_key_head=True), out="c_proj"),
)


def _bloom_refusal(config: PreTrainedConfig) -> str | None:
    if config.slow_but_exact and config.pretraining_tp > 1:
        return "with slow_but_exact it slices its weights itself. Pass slow_but_exact=False"
    return None


BLOOM = Family(
    model_types=("bloom",),
    attention=Attention(
        "self_attention",
        qkv=Packed("query_key_value", has_part_per_key_head=True),
        out="dense",
        folded_arguments=("alibi",),
    ),
    refuse=_bloom_refusal,
)

# Their attention reshapes its heads' outputs to the hidden size of its input, which a share of the heads does not fill.
BY_LAYER = Family(
    model_types=("big_bird", "trocr"),
    by_layer=("attention", "crossattention", "self_attn", "encoder_attn"),
)

FAMILIES = (GPT2, GPT_NEO, GPTJ, LLAMA, LLAMA_ATTENTION, CODEGEN, GPT_BIGCODE, BLOOM, BY_LAYER)
