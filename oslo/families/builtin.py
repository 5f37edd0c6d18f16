"""The descriptions that oslo ships.

One corrects what would be derived, or lets tensor ranks warn of a branch that someone has edited.
"""

from transformers import PreTrainedConfig

from oslo.families.description import Attention, Family, Mlp, Packed, Size

_SEPARATE_QKV = ("q_proj", "k_proj", "v_proj")

GPT2 = Family(
    model_types=("gpt2",),
    attention=Attention("attn", qkv=Packed("c_attn"), out="c_proj"),
    mlp=Mlp("mlp", up="c_fc", activation="act", down="c_proj", dropout="dropout"),
)

GPT_NEO = Family(
    model_types=("gpt_neo",),
    attention=Attention("attn.attention", qkv=_SEPARATE_QKV, out="out_proj"),
    mlp=GPT2.mlp,
)

GPTJ = Family(
    model_types=("gptj",),
    attention=Attention("attn", qkv=_SEPARATE_QKV, out="out_proj"),
    mlp=Mlp("mlp", up="fc_in", activation="act", down="fc_out", dropout="dropout"),
)

LLAMA = Family(
    model_types=("llama", "mistral", "qwen2"),
    attention=Attention("self_attn", qkv=_SEPARATE_QKV, out="o_proj"),
    mlp=Mlp("mlp", gate="gate_proj", up="up_proj", activation="act_fn", down="down_proj"),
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

DBRX = Family(
    model_types=("dbrx",),
    attention=Attention("norm_attn_norm.attn", qkv=Packed("Wqkv"), out="out_proj"),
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

# Its indexer has no parameters, and chooses the keys of all heads from the first heads' queries and keys.
KOLIBRI = Family(model_types=("kolibri1_1",), by_layer=("self_attn",))

# Of its four lists of blocks, this one has nearly all the parameters. The others read bytes, and are small.
BLT = Family(model_types=("blt",), blocks="global_transformer.layers")

FAMILIES = (GPT2, GPT_NEO, GPTJ, LLAMA, CODEGEN, GPT_BIGCODE, DBRX, BLOOM, BY_LAYER, KOLIBRI, BLT)
