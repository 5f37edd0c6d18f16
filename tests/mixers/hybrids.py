"""Tiny hybrids with awkward sizes, and batches whose rows are longer than any kernel's chunk."""

import copy

import torch
import torch.nn.functional as F
import transformers

from tests.support import models

LENGTH = 75
DOCUMENTS = [[1, 2, 66, 1, 5], [40, 3, 32]]  # in each row of a packed batch

_LINEAR, _FULL = "linear_attention", "full_attention"
_COMMON = {
    "vocab_size": models.VOCABULARY,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "hidden_size": 24,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 20,
    "num_hidden_layers": 4,
    "rms_norm_eps": 0.01,
    "layer_types": [_LINEAR, _FULL, _LINEAR, _LINEAR],
}
_EXPERTS = {"moe_intermediate_size": 12, "num_experts_per_tok": 2}
_DELTA = {
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 4,
    "linear_value_head_dim": 5,
    "head_dim": 16,
}
_QWEN = {**_DELTA, **_EXPERTS, "num_experts": 4, "shared_expert_intermediate_size": 12}
_KDA = {
    **_EXPERTS,
    "linear_num_heads": 5,
    "linear_head_dim": 4,
    "num_key_value_heads": 4,
    "kv_lora_rank": 7,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 6,
    "v_head_dim": 5,
    "num_local_experts": 4,
    "n_group": 1,
    "topk_group": 1,
}
_MAMBA = {"mamba_d_state": 5, "mamba_chunk_size": 16, "mamba_proj_bias": True, "time_step_limit": (0.4, 0.9)}
_CONFIGS = {
    "qwen3_5_moe_text": _QWEN,
    "qwen3_next": _QWEN | {"linear_num_key_heads": 1},  # whose layers go by key head, and whose ranks share one
    "olmo_hybrid": _DELTA | {"linear_allow_neg_eigval": True, "head_dim": 6},
    "nemotron_h": {
        **_EXPERTS,
        "layer_types": [_LINEAR, "moe", _FULL, _LINEAR],
        "mamba_num_heads": 9,
        "mamba_head_dim": 4,
        "n_groups": 3,
        "ssm_state_size": 5,
        "chunk_size": 16,
        "head_dim": 6,
        "n_routed_experts": 4,
        "moe_shared_expert_intermediate_size": 13,
    },
    "granitemoehybrid": {
        **_MAMBA,
        "hidden_size": 28,
        "num_attention_heads": 2,
        "mamba_n_heads": 7,  # in one group
        "num_local_experts": 4,
        "shared_intermediate_size": 13,
        "residual_multiplier": 0.6,
    },
    "falcon_h1": {
        **_MAMBA,
        "layer_types": None,
        "num_hidden_layers": 2,
        "mamba_d_ssm": 36,
        "mamba_n_heads": 6,
        "mamba_rms_norm": True,
        "ssm_in_multiplier": 0.7,
        "ssm_multipliers": [0.6, 0.8, 1.2, 1.4, 0.9],
    },
    "lfm2_moe": {**_EXPERTS, "layer_types": ["conv", _FULL, "conv", "conv"], "num_experts": 4, "conv_bias": True},
    "kimi_linear": _KDA,
    "bailing_hybrid": _KDA | {"q_lora_rank": None},
}
# One for each mixer, and Mamba-2 with one group. All have experts.
MAIN = ["qwen3_5_moe_text", "nemotron_h", "granitemoehybrid", "lfm2_moe", "kimi_linear"]
EVERY = list(_CONFIGS)


def plain(model_type, **changes):
    fields = {name: value for name, value in (_COMMON | _CONFIGS[model_type] | changes).items() if value is not None}
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(fields))
    model = models.randomized(transformers.AutoModelForCausalLM.from_config(config))
    # A head's output may be nearly zero, and its norm would then magnify rounding: plain transformers' own gradients
    # would be 6e-3 from float64. Wider streams and a larger epsilon bring that to 3e-6.
    with torch.no_grad():
        model.get_input_embeddings().weight.mul_(6)
    return model.train()


def batch(is_packed, seed=0):
    """Batches of one kind all have the same number of targets."""
    if not is_packed:
        return models.labelled("LlamaForCausalLM", rows=4, length=LENGTH, seed=seed)
    tokens = torch.randint(3, models.VOCABULARY, (2, LENGTH), generator=torch.Generator().manual_seed(seed))
    positions = torch.stack([torch.cat(list(map(torch.arange, row))) for row in DOCUMENTS])
    return {"input_ids": tokens, "position_ids": positions, "labels": tokens.masked_fill(positions == 0, -100)}


def logits_alone(model, packed):
    """Plain transformers lets packed documents see each other, so each runs in a call of its own."""
    rows = [row[None].split(lengths, dim=1) for row, lengths in zip(packed["input_ids"], DOCUMENTS, strict=True)]
    return torch.cat([torch.cat([model(one, use_cache=False).logits for one in row], dim=1) for row in rows])


def reference_loss(model, batch):
    if "position_ids" not in batch:
        return model(**batch).loss
    return F.cross_entropy(logits_alone(model, batch)[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten())
