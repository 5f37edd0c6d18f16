"""ChatGLM2, which is transformers' GLM with other names and one layer for queries, keys and values."""

from transformers import GlmConfig

from oslo.checkpoint.vendors.vendor import QUANTIZED, ConfigFields, PackedQkv, Translation, Vendor, carried, refusal

_FIRST_GENERATION = ("position_encoding_2d", "inner_hidden_size", "max_sequence_length")

# The one value of each field that can be translated, which is also its default, and why.
_FIXED = {
    "quantization_bit": (0, QUANTIZED),
    "pre_seq_len": (None, "a P-tuning prefix is not part of GLM. Load the model that it was tuned from"),
    "rope_ratio": (1, "it divides positions in ChatGLM2 and multiplies the base in ChatGLM3, and both have this type"),
    "vision_config": (None, "only the text model is translated"),
    "rmsnorm": (True, "transformers' GLM has RMS norms"),
    "post_layer_norm": (True, "transformers' GLM has a norm after its last block"),
    "apply_residual_connection_post_layernorm": (False, "transformers' GLM takes residuals before the norm"),
    "fp32_residual_connection": (False, "transformers' GLM keeps residuals in the model's dtype"),
    "add_bias_linear": (False, "transformers' GLM has biases only for queries, keys and values"),
    "hidden_dropout": (0, "transformers' GLM has no such dropout. Set it to 0 in config.json"),
}


def _config(fields: ConfigFields) -> GlmConfig:
    for name in _FIRST_GENERATION:
        if name in fields:
            raise refusal(fields, name, "it is the first ChatGLM-6B, an architecture that transformers does not have")
    for name, (value, reason) in _FIXED.items():
        if fields.get(name, value) != value:
            raise refusal(fields, name, reason)
    config = GlmConfig(
        architectures=["GlmForCausalLM"],
        vocab_size=fields["padded_vocab_size"],
        intermediate_size=fields["ffn_hidden_size"],
        num_hidden_layers=fields["num_layers"],
        num_key_value_heads=fields[
            "multi_query_group_num" if fields["multi_query_attention"] else "num_attention_heads"
        ],
        head_dim=fields["kv_channels"],
        max_position_embeddings=fields["seq_length"],
        rms_norm_eps=fields["layernorm_epsilon"],
        attention_bias=fields["add_qkv_bias"],
        rope_parameters={"rope_type": "default", "rope_theta": 10000.0, "partial_rotary_factor": 0.5},
        tie_word_embeddings=False,  # the vendor's model never ties them, whatever its config says
        **carried(fields, "hidden_size", "num_attention_heads", "attention_dropout", "bos_token_id", "pad_token_id"),
    )
    config.eos_token_id = fields.get("eos_token_id")  # the constructor turns None into GLM-4's tokens
    return config


def _weights(fields: ConfigFields) -> Translation:
    heads, size = fields["num_attention_heads"], fields["kv_channels"]
    if fields["multi_query_attention"]:
        qkv = PackedQkv("query_key_value", 1, query_rows=heads * size, key_rows=fields["multi_query_group_num"] * size)
    else:
        qkv = PackedQkv("query_key_value", heads, query_rows=size, key_rows=size)
    renamed = {
        r"^(transformer\.)?embedding\.word_embeddings\.": "model.embed_tokens.",
        r"^(transformer\.)?encoder\.layers\.": "model.layers.",
        r"^(transformer\.)?encoder\.final_layernorm\.": "model.norm.",
        r"^(transformer\.)?output_layer\.": "lm_head.",
        r"\.self_attention\.": ".self_attn.",
        r"\.dense\.": ".o_proj.",
        r"\.dense_h_to_4h\.": ".gate_up_proj.",
        r"\.dense_4h_to_h\.": ".down_proj.",
    }
    return Translation(renamed, qkv)


CHATGLM2 = Vendor(
    model_type="chatglm",
    architectures=("ChatGLMModel", "ChatGLMForConditionalGeneration"),
    defaults={
        "padded_vocab_size": 65024,
        "hidden_size": 4096,
        "ffn_hidden_size": 13696,
        "num_layers": 28,
        "num_attention_heads": 32,
        "kv_channels": 128,
        "multi_query_attention": False,
        "multi_query_group_num": 1,
        "add_qkv_bias": False,
        "seq_length": 2048,
        "layernorm_epsilon": 1e-5,
        "pad_token_id": None,
    },
    config=_config,
    weights=_weights,
)
