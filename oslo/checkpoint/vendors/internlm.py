"""InternLM and InternLM2, which are Llama with optional attention biases."""

from transformers import LlamaConfig

from oslo.checkpoint.vendors.vendor import ConfigFields, PackedQkv, Translation, Vendor, carried, refusal

_DEFAULTS = {
    "vocab_size": 103168,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "tie_word_embeddings": False,
}


def _llama(fields: ConfigFields, key_value_heads: int, rope: ConfigFields) -> LlamaConfig:
    return LlamaConfig(
        architectures=["LlamaForCausalLM"],
        num_key_value_heads=key_value_heads,
        attention_bias=fields["bias"],
        rope_parameters=rope,
        **carried(fields, *_DEFAULTS),
    )


def _config_1(fields: ConfigFields) -> LlamaConfig:
    if fields.get("rope_scaling"):
        raise refusal(fields, "rope_scaling", "InternLM describes its positions in the field rotary")
    rotary = fields["rotary"] or {}
    if rotary.get("type") not in ("origin", "dynamic") or "base" not in rotary:
        raise refusal(fields, "rotary", "it needs a base, and the type origin or dynamic")
    rope = {"rope_type": "default", "rope_theta": float(rotary["base"])}
    if rotary["type"] == "dynamic":
        rope |= {"rope_type": "dynamic", "factor": float(rotary.get("scaling_factor", 1))}
    return _llama(fields, fields["num_attention_heads"], rope)


def _config_2(fields: ConfigFields) -> LlamaConfig:
    rope = {"rope_type": "default", "rope_theta": float(fields["rope_theta"])}
    if scaling := fields.get("rope_scaling"):
        kind = scaling.get("type", scaling.get("rope_type"))
        if kind not in ("linear", "dynamic") or scaling.keys() - {"type", "rope_type"} != {"factor"}:
            raise refusal(fields, "rope_scaling", "it needs only a factor, and the type linear or dynamic")
        rope |= {"rope_type": kind, "factor": float(scaling["factor"])}
    return _llama(fields, _key_value_heads(fields), rope)


def _key_value_heads(fields: ConfigFields) -> int:
    return fields.get("num_key_value_heads") or fields["num_attention_heads"]


def _weights_2(fields: ConfigFields) -> Translation:
    groups = _key_value_heads(fields)
    width = fields["hidden_size"]
    return Translation(
        renamed={
            r"\.tok_embeddings\.": ".embed_tokens.",
            r"\.attention_norm\.": ".input_layernorm.",
            r"\.attention\.": ".self_attn.",
            r"\.wo\.": ".o_proj.",
            r"\.ffn_norm\.": ".post_attention_layernorm.",
            r"\.feed_forward\.w1\.": ".mlp.gate_proj.",
            r"\.feed_forward\.w3\.": ".mlp.up_proj.",
            r"\.feed_forward\.w2\.": ".mlp.down_proj.",
            r"^output\.": "lm_head.",
        },
        qkv=PackedQkv("wqkv", groups, query_rows=width // groups, key_rows=width // fields["num_attention_heads"]),
    )


INTERNLM = Vendor(
    model_type="internlm",
    architectures=("InternLMForCausalLM",),
    defaults=_DEFAULTS | {"bias": True, "rotary": {"base": 10000, "type": "dynamic"}},
    config=_config_1,
    weights=lambda fields: Translation(),
)

INTERNLM2 = Vendor(
    model_type="internlm2",
    architectures=("InternLM2ForCausalLM",),
    defaults=_DEFAULTS | {"bias": True, "rope_theta": 10000},
    config=_config_2,
    weights=_weights_2,
)
