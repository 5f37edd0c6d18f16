"""MOSS (moss-moon-003), which is CodeGen under another name."""

from transformers import CodeGenConfig

from oslo.checkpoint.vendors.vendor import QUANTIZED, ConfigFields, Translation, Vendor, carried, refusal

_SIZES = ("vocab_size", "n_positions", "n_ctx", "n_embd", "n_layer", "n_head", "n_inner", "rotary_dim")
_SETTINGS = ("activation_function", "layer_norm_epsilon", "resid_pdrop", "embd_pdrop", "attn_pdrop")
_TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id", "tie_word_embeddings")


def _config(fields: ConfigFields) -> CodeGenConfig:
    if fields["wbits"] in (4, 8):
        raise refusal(fields, "wbits", QUANTIZED)
    return CodeGenConfig(architectures=["CodeGenForCausalLM"], **carried(fields, *_SIZES, *_SETTINGS, *_TOKENS))


MOSS = Vendor(
    model_type="moss",
    architectures=("MossForCausalLM",),
    defaults={"vocab_size": 107008, "bos_token_id": 106028, "eos_token_id": 106068, "wbits": 32},
    config=_config,
    weights=lambda fields: Translation(),
)
