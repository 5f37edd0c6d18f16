"""Tiny checkpoints in the published forms. Two tensor ranks cut the dense layers in the middle of a block."""

import functools
import tempfile
from pathlib import Path

import torch
import transformers

from oslo.families.tiny import random_model
from oslo.verification.low_precision import FORMS, LowPrecisionForm, compressed_form, write_low_precision

_COMMON = {"vocab_size": 101, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "num_hidden_layers": 2}
_DENSE = {
    "hidden_size": 64,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "intermediate_size": 96,
}
_ROUTED = {"moe_intermediate_size": 32, "num_experts_per_tok": 2}
_LATENT = {
    **{"hidden_size": 64, "num_attention_heads": 3, "num_key_value_heads": 3, "intermediate_size": 96},
    **{"q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 32},
    **{"n_routed_experts": 5, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1},
}
CONFIGS = {
    "llama": _DENSE | {"hidden_size": 96},
    "qwen3_moe": _DENSE | _ROUTED | {"num_experts": 5, "mlp_only_layers": [0]},
    "gpt_oss": _DENSE
    | {"num_attention_heads": 4, "num_local_experts": 5, "num_experts_per_tok": 2, "sliding_window": 4},
    "llama4_text": _DENSE
    | {"num_attention_heads": 4, "intermediate_size_mlp": 64, "num_local_experts": 3, "intermediate_size": 128},
    "deepseek_v3": _LATENT | _ROUTED,
}
_IN_BLOCKS = compressed_form("float-quantized", num_bits=8, type="float", strategy="block", block_structure=[20, 28])


def _mixed():
    """Attention in FP8, and the rest in INT4."""
    attention, rest = (form.fields["config_groups"]["group_0"] for form in (_IN_BLOCKS, FORMS["int4"]))
    groups = {"rest": rest | {"format": "pack-quantized"}, "attention": attention | {"targets": ["re:.*self_attn.*"]}}
    fields = _IN_BLOCKS.fields | {"format": "mixed-precision", "config_groups": groups}
    return LowPrecisionForm(
        lambda name, *more: (_IN_BLOCKS if "attn" in name else FORMS["int4"]).pack(name, *more), fields, "ignore"
    )


OTHER_FORMS = {
    "compressed-blocks": _IN_BLOCKS,
    "compressed-tensor": compressed_form("float-quantized", num_bits=8, type="float", strategy="tensor"),
    "mixed": _mixed(),
    "asymmetric": compressed_form("pack-quantized", num_bits=4, strategy="group", group_size=32, symmetric=False),
    "three-bits": compressed_form("pack-quantized", num_bits=3, strategy="channel"),
    "int8": compressed_form("int-quantized", num_bits=8, strategy="channel"),
    "compressed-mxfp4": compressed_form(
        "mxfp4-pack-quantized", num_bits=4, type="float", strategy="group", group_size=32, scale_dtype="torch.uint8"
    ),
}


@functools.cache
def _root():
    return tempfile.TemporaryDirectory()


def random_model_of(model_type, **changes):
    config = transformers.AutoConfig.for_model(model_type, **_COMMON | CONFIGS[model_type] | changes)
    model = random_model(transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim > 1:  # so that neighbouring blocks have quite different scales
                parameter *= (
                    torch.linspace(0.2, 1, parameter.shape[-1]) * torch.linspace(1, 0.2, parameter.shape[-2])[:, None]
                )
    return model


@functools.cache
def written(model_type, form, block=(32, 32)):
    """The published folder, and a plain one in fp32 with the values that it stands for."""
    model = random_model_of(model_type)
    folder = Path(tempfile.mkdtemp(dir=_root().name))
    write_low_precision(model, folder / "published", (FORMS | OTHER_FORMS)[form], folder / "widened", block)
    return folder / "published", folder / "widened"


def held_bytes(model):
    """Of the tensors that this rank holds, but for an adapter's and for the tables of double quantization."""
    named = (*model.named_parameters(), *model.named_buffers())
    tensors = [tensor for name, tensor in named if "lora_" not in name and not name.endswith("_nested")]
    return sum(getattr(tensor, "to_local", tensor.detach)().nbytes for tensor in tensors)
