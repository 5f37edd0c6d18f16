"""Tiny checkpoints in each vendor's format, packed from a transformers model by the format's definition."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor

from oslo.checkpoint import vendors
from oslo.checkpoint.reader import Reader

SIZES = {"vocab_size": 53, "hidden_size": 48, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 6}
CODE = {"auto_map": {"AutoConfig": "configuration.Config"}}

MOSS = CODE | {"model_type": "moss", "vocab_size": 53, "n_embd": 32, "n_layer": 2, "n_head": 4, "rotary_dim": 4}
MOSS |= {"n_positions": 32, "bos_token_id": 1, "eos_token_id": 2}
INTERNLM = CODE | SIZES | {"model_type": "internlm"}
INTERNLM2 = CODE | SIZES | {"model_type": "internlm2", "num_key_value_heads": 2, "rope_theta": 500}
BAICHUAN2_13B = CODE | SIZES | {"model_type": "baichuan", "model_max_length": 32, "z_loss_weight": 0}
BAICHUAN2_7B = BAICHUAN2_13B | {"max_position_embeddings": 32}
CHATGLM2 = CODE | {"model_type": "chatglm", "padded_vocab_size": 53, "hidden_size": 48, "ffn_hidden_size": 40}
CHATGLM2 |= {"num_layers": 2, "num_attention_heads": 6, "kv_channels": 16, "eos_token_id": 2, "add_qkv_bias": True}
CHATGLM2 |= {"multi_query_attention": True, "multi_query_group_num": 2}

State = dict[str, Tensor]


def packed(state: State, layer: str, groups: int) -> State:
    """Queries, keys and values in one layer, group after group."""
    state = dict(state)
    for name in [name for name in state if ".q_proj." in name]:
        parts = [state.pop(name.replace("q_proj", part)) for part in ("q_proj", "k_proj", "v_proj")]
        state[name.replace("q_proj", layer)] = torch.cat([p.unflatten(0, (groups, -1)) for p in parts], 1).flatten(0, 1)
    return state


def renamed(state: State, words: dict[str, str]) -> State:
    return {".".join(words.get(word, word) for word in name.split(".")): value for name, value in state.items()}


def as_moss(state: State) -> State:
    return state | {"transformer.h.0.attn.causal_mask": torch.ones(1, 1, 32, 32, dtype=torch.bool).tril()}


def as_internlm(state: State) -> State:
    return state | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}


def as_internlm2(state: State) -> State:
    words = {"embed_tokens": "tok_embeddings", "lm_head": "output", "self_attn": "attention", "o_proj": "wo"}
    words |= {"input_layernorm": "attention_norm", "post_attention_layernorm": "ffn_norm", "mlp": "feed_forward"}
    return renamed(packed(state, "wqkv", 2), words | {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"})


def as_baichuan2(state: State) -> State:
    return packed(state, "W_pack", 1)


def as_chatglm2(state: State, groups: int = 1) -> State:
    words = {"model": "transformer", "embed_tokens": "embedding.word_embeddings", "layers": "encoder.layers"}
    words |= {"norm": "encoder.final_layernorm", "lm_head": "transformer.output_layer", "self_attn": "self_attention"}
    words |= {"o_proj": "dense", "gate_up_proj": "dense_h_to_4h", "down_proj": "dense_4h_to_h"}
    buffers = {"transformer.rotary_pos_emb.inv_freq": torch.ones(4)}
    return buffers | renamed(packed(state, "query_key_value", groups), words)


@dataclass
class Format:
    stored: dict[str, Any]
    pack: Callable[[State], State]
    native: transformers.PreTrainedConfig | None  # spelled out here; None where transformers has no such model


def _llama(**fields: Any) -> transformers.LlamaConfig:
    return transformers.LlamaConfig(**SIZES, attention_bias=True, **fields)


def _glm(key_value_heads: int) -> transformers.GlmConfig:
    fields = {"head_dim": 16, "rms_norm_eps": 1e-5, "pad_token_id": None, "eos_token_id": 2}
    return transformers.GlmConfig(**SIZES, **fields, num_key_value_heads=key_value_heads)


_CODEGEN = {name: value for name, value in MOSS.items() if name not in ("auto_map", "model_type")}
_SHORT = {"max_position_embeddings": 4}  # so that dynamic scaling sets in

FORMATS = {
    "moss": Format(MOSS, as_moss, transformers.CodeGenConfig(**_CODEGEN)),
    "internlm": Format(
        INTERNLM | _SHORT | {"rotary": {"base": 500, "type": "origin"}}, as_internlm, _llama(rope_theta=500.0)
    ),
    "internlm-dynamic": Format(
        INTERNLM | _SHORT, as_internlm, _llama(**_SHORT, rope_scaling={"rope_type": "dynamic", "factor": 1.0})
    ),
    "internlm2": Format(INTERNLM2, as_internlm2, _llama(num_key_value_heads=2, rope_theta=500.0)),
    "internlm2-linear": Format(
        INTERNLM2 | {"rope_scaling": {"type": "linear", "factor": 2.0}},
        as_internlm2,
        _llama(num_key_value_heads=2, rope_theta=500.0, rope_scaling={"rope_type": "linear", "factor": 2.0}),
    ),
    "chatglm2": Format(CHATGLM2, as_chatglm2, _glm(2)),
    "chatglm2-multi-head": Format(
        CHATGLM2 | {"multi_query_attention": False}, lambda state: as_chatglm2(state, groups=6), _glm(6)
    ),
    "baichuan2-7b": Format(BAICHUAN2_7B, as_baichuan2, None),
    "baichuan2-13b": Format(BAICHUAN2_13B, as_baichuan2, None),
}


def random_model(config: transformers.PreTrainedConfig) -> transformers.PreTrainedModel:
    cls = vendors.model_class(config) or transformers.AutoModelForCausalLM.from_config
    model = cls(config).eval()
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(1.0 if parameter.ndim == 1 and name.endswith("weight") else 0.0, 0.2, generator=generator)
    return model


def saved(state: State, path: Path) -> Reader:
    (save_file if path.suffix == ".safetensors" else torch.save)(state, path)
    return Reader([str(path)])


def read_all(reader: Reader) -> State:
    state = {}
    for name in reader.shapes:
        with reader.open(name) as tensor:
            state[name] = tensor[...]
    return state


def token_ids(rows: int = 2, length: int = 9) -> Tensor:
    return torch.randint(3, 53, (rows, length), generator=torch.Generator().manual_seed(1))
