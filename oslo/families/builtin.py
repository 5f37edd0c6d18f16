"""The families that oslo supports."""

from typing import Any

from oslo.families.description import Attention, Core, Family, Mlp, Packed, RmsNorm, Rotary, Size

SEPARATE = ("q_proj", "k_proj", "v_proj")

GPT2 = Family(
    model_types=("gpt2",),
    embeddings=("wte", "wpe"),
    blocks="h",
    attention=Attention(
        "attn",
        qkv=Packed("c_attn"),
        out="c_proj",
        core=Core(dropout="attn_dropout"),
        dropout="resid_dropout",
        norm="ln_1",
        local_sizes={"num_heads": Size.HEADS, "split_size": Size.QUERY_WIDTH},
    ),
    mlp=Mlp("mlp", up="c_fc", activation="act", down="c_proj", dropout="dropout", norm="ln_2"),
)


def _gpt_neo_window(attention: Any) -> int:
    return attention.config.window_size if attention.attention_type == "local" else 0


GPT_NEO = Family(
    model_types=("gpt_neo",),
    embeddings=("wte", "wpe"),
    blocks="h",
    attention=Attention(
        "attn.attention",
        qkv=SEPARATE,
        out="out_proj",
        core=Core(dropout="attn_dropout", scale=None, cache_layer="layer_id", window=_gpt_neo_window),
        dropout="resid_dropout",
        norm="ln_1",
        local_sizes={"num_heads": Size.HEADS},
    ),
    mlp=Mlp("mlp", up="c_fc", activation="act", down="c_proj", dropout="dropout", norm="ln_2"),
    block_returns_tuple=True,
)

GPTJ = Family(
    model_types=("gptj",),
    embeddings=("wte",),
    blocks="h",
    attention=Attention(
        "attn",
        qkv=SEPARATE,
        out="out_proj",
        core=Core(dropout="attention_dropout", rotary=Rotary(is_interleaved=True, has_sin_first=True)),
        dropout="resid_dropout",
        norm="ln_1",
        local_sizes={"num_attention_heads": Size.HEADS},
    ),
    mlp=Mlp("mlp", up="fc_in", activation="act", down="fc_out", dropout="dropout"),
)

LLAMA = Family(
    model_types=("llama",),
    embeddings=("embed_tokens",),
    blocks="layers",
    attention=Attention(
        "self_attn",
        qkv=SEPARATE,
        out="o_proj",
        core=Core(dropout="attention_dropout", queries_per_key="num_key_value_groups", rotary=Rotary()),
        norm="input_layernorm",
        local_sizes={"num_key_value_groups": Size.QUERIES_PER_KV_HEAD},
    ),
    mlp=Mlp(
        "mlp", gate="gate_proj", up="up_proj", activation="act_fn", down="down_proj", norm="post_attention_layernorm"
    ),
    rms_norm=RmsNorm("LlamaRMSNorm", eps="variance_epsilon"),
)

FAMILIES = (GPT2, GPT_NEO, GPTJ, LLAMA)
