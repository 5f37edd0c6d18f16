"""Greedy `generate` of one row in several families, by the bytes of linear weights that each reads in a second.

Each family has its published switches and sizes of heads, at a width of 1,024 with fewer blocks, heads and experts, and
random weights. A token's bytes are those of the linear layers, the routers, the head and the experts that it chooses.
The families run in turn in this process, and the time leaves the prompt out.
"""

import argparse
import copy
import statistics
from typing import Any

import harness
import torch
import transformers
import workload
from transformers.initialization import no_init_weights

import oslo
from oslo.verification import published_fields as published

_SIZES = {"hidden_size": 1024, "vocab_size": 16384, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
_LOCAL, _GLOBAL = "sliding_attention", "full_attention"
_LLAMA = {"num_hidden_layers": 8, "num_attention_heads": 8, "num_key_value_heads": 2, "intermediate_size": 3584}
_NEMOTRON = {"hybrid_override_pattern": "MEMEM*EMEMEM*E", "mamba_num_heads": 24, "n_groups": 3}
_NEMOTRON |= {"num_attention_heads": 12, "n_routed_experts": 32}
_NEMOTRON |= {"moe_intermediate_size": 704, "moe_shared_expert_intermediate_size": 1408}
_LFM2 = {"num_hidden_layers": 8, "num_attention_heads": 16, "intermediate_size": 6656, "full_attn_idxs": [2, 5, 7]}
_GEMMA = {"num_hidden_layers": 10, "num_attention_heads": 4, "layer_types": [*[_LOCAL] * 4, _GLOBAL] * 2}
_GEMMA_SMALL = {"intermediate_size": 2048, "num_kv_shared_layers": 5, "vocab_size_per_layer_input": 16384}
_GEMMA_EXPERTS = {"num_key_value_heads": 2, "num_global_key_value_heads": 1, "intermediate_size": 768}
_GEMMA_EXPERTS |= {"num_experts": 32, "moe_intermediate_size": 256}
_GPT_OSS = {"num_hidden_layers": 6, "num_attention_heads": 24, "num_key_value_heads": 3}
_GPT_OSS |= {"num_local_experts": 12, "intermediate_size": 1024}
_DEEPSEEK = {"num_hidden_layers": 8, "num_attention_heads": 16, "num_key_value_heads": 16, "first_k_dense_replace": 1}
_DEEPSEEK |= {"intermediate_size": 2560, "n_routed_experts": 32, "moe_intermediate_size": 288, "q_lora_rank": 384}

# The model type, and the fields of its config but for `_SIZES`. The first is the measure of the others.
FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("llama", published.LLAMA_8B | _LLAMA),
    "qwen3.5": ("qwen3_5_text", published.QWEN3_5_SMALL["text_config"] | {"num_hidden_layers": 4}),
    "nemotron-h": ("nemotron_h", published.NEMOTRON_NANO | _NEMOTRON),
    "lfm2": ("lfm2", _LFM2),
    "gemma4-e2b": ("gemma4_text", published.GEMMA4_E2B["text_config"] | _GEMMA | _GEMMA_SMALL),
    "gemma4-26b-a4b": ("gemma4_text", published.GEMMA4_26B["text_config"] | _GEMMA | _GEMMA_EXPERTS),
    "gpt-oss": ("gpt_oss", published.GPT_OSS_20B | _GPT_OSS),
    "deepseek-v3": ("deepseek_v3", published.DEEPSEEK_V3 | _DEEPSEEK),
}


@torch.no_grad()
def build(family: str, options: argparse.Namespace) -> Any:
    """The weights repeat one stretch of random numbers, since drawing them all would take most of the time."""
    model_type, fields = FAMILIES[family]
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(fields | _SIZES))
    with no_init_weights():
        model = oslo.AutoModelForCausalLM.from_config(config, dtype=harness.DTYPES[options.dtype])
    model.tie_weights()
    numbers = (0.02 * torch.randn(100_003, generator=torch.Generator().manual_seed(0))).to(model.dtype)
    for parameter in model.parameters():
        for part in parameter.view(-1).split(len(numbers)):
            part.copy_(numbers[: len(part)] if parameter.ndim > 1 else 0.5 + numbers[: len(part)])
    return model.to(options.device).eval().fuse()


def bytes_per_token(model: Any) -> int:
    chosen = getattr(model.config, "top_k_experts", None) or getattr(model.config, "num_experts_per_tok", 0)
    total = 0
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            if weight.ndim == 2 and "bias" not in name and not isinstance(module, torch.nn.Embedding):
                total += weight.nbytes
            elif weight.ndim == 3 and not isinstance(module, torch.nn.Conv1d):
                total += chosen * weight[0].nbytes
    return total


def seconds_per_token(model: Any, options: argparse.Namespace) -> float:
    prompt = torch.arange(3, 3 + options.length, device=options.device)[None]
    clock = workload.Clock()
    settings = {"attention_mask": torch.ones_like(prompt), "do_sample": False, "eos_token_id": None}
    model.generate(prompt, max_new_tokens=1 + options.new_tokens, streamer=clock, **settings)
    return (clock.times[-1] - clock.times[1]) / options.new_tokens


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--families", nargs="+", default=list(FAMILIES), choices=FAMILIES, help="against the first")
    parser.add_argument("--length", type=int, default=8, help="of the prompt")
    parser.add_argument("--new-tokens", type=int, default=48)
    options = parser.parse_args()
    harness.restart_if_kept_heap(options)
    torch.set_num_threads(options.threads)

    models = {family: build(family, options) for family in options.families}
    sizes = {family: bytes_per_token(model) for family, model in models.items()}
    rounds = [
        {family: sizes[family] / seconds_per_token(model, options) for family, model in models.items()}
        for _ in range(options.warm_up + options.rounds)
    ][options.warm_up :]
    rows = {}
    for family, size in sizes.items():
        rate = statistics.median(rates[family] for rates in rounds)
        share = statistics.median(rates[family] / rates[options.families[0]] for rates in rounds)
        rows[family] = {"MB a token": size / 1e6, "tokens/s": rate / size, "GB/s": rate / 1e9, "share": share}
    formats = {"MB a token": "{:.0f}", "tokens/s": "{:.1f}", "GB/s": "{:.1f}", "share": "{:.0%}"}
    harness.report(__file__, options, rows, formats)


if __name__ == "__main__":
    main()
