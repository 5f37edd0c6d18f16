"""Baichuan2's checkpoints. Both generations and both sizes have one model type, and differ only in their code."""

from oslo.checkpoint.vendors.baichuan_model import Baichuan2Config
from oslo.checkpoint.vendors.vendor import Fields, PackedQkv, Translation, Vendor, carried, refusal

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


def _config(fields: Fields) -> Baichuan2Config:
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


def _weights(fields: Fields) -> Translation:
    return Translation(qkv=PackedQkv("W_pack", 1, query_rows=fields["hidden_size"], key_rows=fields["hidden_size"]))


BAICHUAN2 = Vendor(
    model_type="baichuan",
    architectures=("BaichuanForCausalLM", "BaiChuanForCausalLM"),
    defaults=_DEFAULTS,
    config=_config,
    weights=_weights,
)
