"""Tiny language models, ways to decode with them, and a record of the native calls."""

import copy
from contextlib import contextmanager
from unittest import mock

import torch
import transformers

import oslo
from oslo.decoding.step import DecodingStep
from tests.support import models

BLOCKS = 3
_COMMON = {
    "vocab_size": models.VOCABULARY,
    "hidden_size": 72,  # a whole vector of any width, and a part of one
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "intermediate_size": 44,
    "num_hidden_layers": BLOCKS,
    "max_position_embeddings": 1024,
    "pad_token_id": models.PAD,
    "bos_token_id": 1,
    "eos_token_id": None,
}
_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 20}
_WINDOWS = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
SWITCHES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "qwen3": {"head_dim": 80},
    "gemma2": {"head_dim": 8, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0, **_WINDOWS},
    "gemma3_text": {"head_dim": 8, "num_key_value_heads": 1, **_WINDOWS},
    "phi3": {},
    "gpt_neox": {"rotary_pct": 0.5},
    "granite": {"embedding_multiplier": 3.0, "logits_scaling": 2.0, "residual_multiplier": 0.3},
    "mixtral": {"num_local_experts": 5},
    "qwen3_moe": {"head_dim": 8, **_EXPERTS},
    "qwen2_moe": {"shared_expert_intermediate_size": 28, **_EXPERTS},
    "mistral": {"sliding_window": 5},
    "olmo2": {},
    "cohere": {},
    "gpt2": {},
    "gptj": {"rotary_dim": 4},
}


def plain(model_type, auto=transformers.AutoModelForCausalLM, **overrides):
    fields = copy.deepcopy(_COMMON | SWITCHES.get(model_type, {}) | overrides)  # a test may change a config's lists
    config = transformers.AutoConfig.for_model(model_type, **fields)
    return models.randomized(auto.from_config(config)).eval()


def fused(model_type, layout=None, weights=None, **overrides):
    """The model of `plain`. The config is not tried at a tiny size first, since the tests do that themselves."""
    with mock.patch("oslo.families.verified.should_check", return_value=False):
        if layout is None:
            return plain(model_type, oslo.AutoModelForCausalLM, **overrides).fuse(weights=weights)
        return oslo.parallelize(plain(model_type, **overrides), **layout.arguments).fuse(weights=weights).eval()


def prompts(rows=3):
    return models.tokens(rows, 7, side="left")


@torch.no_grad()
def logits(model, rows=3, prompt=6, steps=6, **options):
    """(steps, rows, vocabulary), of tokens that are fed one at a time after a left-padded prompt."""
    batch, cache, found = models.tokens(rows, prompt + steps, side="left"), None, []
    for start, stop in [(0, prompt), *((at, at + 1) for at in range(prompt, prompt + steps))]:
        ids, mask = batch["input_ids"][:, start:stop], batch["attention_mask"][:, :stop]
        output = model(ids, attention_mask=mask, cache=cache, use_cache=True, **options)
        cache = output.cache
        found.append(output.logits[:, -1])
    return torch.stack(found[1:]).double()


@contextmanager
def native_calls():
    """Yields a list that gets the name of the output of each native call that succeeds: hidden, logits or tokens."""
    calls, run = [], DecodingStep.run

    def noting(step, room, call, **outputs):
        run(step, room, call, **outputs)
        calls.extend(outputs)

    with mock.patch.object(DecodingStep, "run", noting):
        yield calls


def relative_error(found, truth):
    return float((found - truth).norm() / truth.norm())
