"""Tiny models with awkward sizes, and batches for them."""

import functools
from typing import NamedTuple

import torch
import transformers

import oslo
from oslo.families.tiny import random_model

VOCABULARY, PAD = 101, 0
_COMMON = {"vocab_size": VOCABULARY, "pad_token_id": PAD, "bos_token_id": 1, "eos_token_id": 2, "num_labels": 3}
_NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
_GPT = {"n_embd": 24, "n_head": 3, "n_inner": 37, "n_layer": 4, "n_positions": 32, **_NO_DROPOUT}
_LLAMA = {
    "hidden_size": 36,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "intermediate_size": 37,
    "num_hidden_layers": 4,
    "max_position_embeddings": 32,
    "classifier_dropout": 0.0,
}
# transformers' grouped products want sizes that are multiples of four.
_MIXTURE = {**_LLAMA, "moe_intermediate_size": 12, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.5}
_LATENT = {
    "num_attention_heads": 3,
    "q_lora_rank": 10,
    "kv_lora_rank": 7,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 6,
    "v_head_dim": 5,
    "first_k_dense_replace": 1,
}

# Three heads, an odd MLP width and an odd vocabulary: nothing divides by two.
CONFIGS = {
    "gpt2": {**_GPT, "summary_first_dropout": 0.0, "classifier_dropout": 0.0, "scale_attn_by_inverse_layer_idx": True},
    "gpt_neo": {
        "hidden_size": 24,
        "num_heads": 3,
        "intermediate_size": 37,
        "num_layers": 4,
        "attention_types": [[["global", "local"], 2]],
        "window_size": 4,
        "max_position_embeddings": 32,
        "classifier_dropout": 0.0,
    },
    "gptj": {**_GPT, "rotary_dim": 4},
    "llama": _LLAMA,
    "mistral": {**_LLAMA, "sliding_window": 4},
    "gemma2": {**_LLAMA, "head_dim": 6, "sliding_window": 4, "attn_logit_softcapping": 0.5},
    "qwen2_moe": {**_MIXTURE, "num_experts": 5, "shared_expert_intermediate_size": 13, "mlp_only_layers": [1]},
    "qwen3_moe": {**_MIXTURE, "num_experts": 5},
    "gpt_oss": {**_MIXTURE, "head_dim": 6, "sliding_window": 4, "num_local_experts": 5, "intermediate_size": 12},
    "deepseek_v3": {**_MIXTURE, **_LATENT, "n_routed_experts": 6, "n_group": 2, "topk_group": 1},
}
LANGUAGE_MODELS = ["GPT2LMHeadModel", "GPTNeoForCausalLM", "GPTJForCausalLM", "LlamaForCausalLM"]
OTHER_HEADS = [name for name in oslo.__all__ if "For" in name or "Heads" in name]
OTHER_HEADS = [name for name in OTHER_HEADS if name not in LANGUAGE_MODELS and not name.startswith(("Auto", "Dataset"))]
BASE_MODELS = ["GPT2Model", "GPTNeoModel", "GPTJModel", "LlamaModel"]


class Layout(NamedTuple):
    tensor: int
    pipeline: int
    data: int = 1
    schedule: str = "1f1b"
    sequence: bool = False
    context: int = 1
    expert: int = 1  # a factor of `data`

    @property
    def size(self):
        return self.tensor * self.pipeline * self.data * self.context

    @property
    def arguments(self):
        sizes = {"tensor_parallel_size": self.tensor, "pipeline_parallel_size": self.pipeline}
        further = {"context_parallel_size": self.context, "expert_parallel_size": self.expert}
        sizes |= {name: size for name, size in further.items() if size > 1}
        return {**sizes, "pipeline_schedule": self.schedule, "sequence_parallel": self.sequence, "timeout": 120}

    def __str__(self):
        words = ["x".join(map(str, self[: 3 if self.data > 1 else 2])), self.schedule, self.sequence and "sequence"]
        words += [self.context > 1 and f"context{self.context}", self.expert > 1 and f"expert{self.expert}"]
        return "-".join(word for word in words if word not in (False, "1f1b"))


LAYOUTS = [Layout(2, 1), Layout(1, 2), Layout(2, 2)]


def config_for(name, **overrides):
    cls = getattr(transformers, name).config_class
    return cls(**{**_COMMON, **CONFIGS[cls.model_type], **overrides})


def plain(name, **overrides):
    return randomized(getattr(transformers, name)(config_for(name, **overrides)))


def randomized(model):
    """With non-zero biases, and weights large enough that a wrong slice shows."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            is_gain = parameter.ndim == 1 and key.endswith("weight")
            parameter.normal_(1.0 if is_gain else 0.0, 0.15, generator=generator)
    return model


def write_checkpoint(cls, config, folder):
    random_model(cls, config).save_pretrained(folder)


def drop_in(name, **overrides):
    """The model of `plain`, as oslo's class."""
    model = getattr(oslo, name)(config_for(name, **overrides))
    model.load_state_dict(plain(name, **overrides).state_dict())
    return model.train()


def sharded(name, layout, fused=False, micro_batch_size=3, pipeline_split=None, fsdp=None, **overrides):
    """The model of `plain`, or with no layout that model itself. `fsdp` has that engine's arguments."""
    model = plain(name, **overrides)
    if layout is not None:
        arguments = layout.arguments | (fsdp or {})
        oslo.parallelize(model, micro_batch_size=micro_batch_size, pipeline_split=pipeline_split, **arguments)
    return model.fuse() if fused else model


def tokens(rows=7, length=9, seed=0, side="both"):
    """Rows of different lengths, padded on the left, on the right, or on each side in turn."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(3, VOCABULARY, (rows, length), generator=generator)
    ids[0, -2:] = torch.tensor([3, VOCABULARY - 1])
    mask = torch.ones_like(ids)
    for row in range(rows):
        padding = row % (length - 2)
        if side == "left" or (side == "both" and row % 2):
            mask[row, :padding] = 0
        else:
            mask[row, length - padding :] = 0
    return {"input_ids": ids.masked_fill(mask == 0, PAD), "attention_mask": mask}


def labelled(name, rows=7, length=9, seed=0, side="both"):
    """A batch for the class's head, in which rows have different numbers of targets."""
    batch = tokens(rows, length, seed, side)
    draw = functools.partial(torch.randint, generator=torch.Generator().manual_seed(seed))
    padding = batch["attention_mask"] == 0
    if "SequenceClassification" in name:
        return {**batch, "labels": draw(3, (rows,)).masked_fill(torch.arange(rows) == 1, -100)}
    if "TokenClassification" in name:
        return {**batch, "labels": draw(3, (rows, length)).masked_fill(padding, -100)}
    if "QuestionAnswering" in name:  # some ends lie outside the row, and are ignored
        return {**batch, "start_positions": draw(length, (rows,)), "end_positions": draw(2 * length, (rows,))}
    # What a padding position predicts depends on how the attention treats a row with no visible key.
    unscored = padding | padding.roll(1, dims=1)
    batch["labels"] = batch["input_ids"].masked_fill(unscored, -100)
    if "DoubleHeads" in name:
        choices = {key: torch.stack([value, value.roll(1, dims=0)], dim=1) for key, value in batch.items()}
        last_tokens = (choices["attention_mask"] * torch.arange(length)).argmax(-1)
        return {**choices, "mc_token_ids": last_tokens, "mc_labels": draw(2, (rows,))}
    return batch


def rows_of(batch, rows):
    return {name: value[rows] for name, value in batch.items()}
