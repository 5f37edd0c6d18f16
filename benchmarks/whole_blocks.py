"""A training step (forward, backward, AdamW) of models with latent, indexed, compressed or shared attention.

The models have their families' head sizes, a few blocks and random weights. Each column is a side's time over that of
whole blocks. `by layers` fuses all that a block has but its attention and its wiring.
"""

import argparse
import statistics
import time
from dataclasses import replace
from typing import Any
from unittest import mock

import harness
import torch
import transformers
import workload

import oslo
from oslo.families.anatomy import Anatomy
from oslo.families.block import Block, Branch, Mixer
from oslo.mixers import blocks_of

WHOLE, PEERS = "whole", ("by layers", "eager")
_EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
_LATENT = _EXPERTS | {"num_key_value_heads": 4, "q_lora_rank": 192, "kv_lora_rank": 128, "n_group": 1, "topk_group": 1}
_INDEXER = {"index_n_heads": 4, "index_topk": 128}
_SIZES: dict[str, dict[str, Any]] = {
    "deepseek_v3": _LATENT | {"first_k_dense_replace": 1},
    "glm_moe_dsa": _LATENT | _INDEXER | {"first_k_dense_replace": 1, "indexer_types": ["full", "shared"]},
    "deepseek_v4": _EXPERTS
    | _INDEXER
    | {"q_lora_rank": 128, "o_lora_rank": 128, "o_groups": 2, "mlp_layer_types": ["moe"] * 2}
    | {"layer_types": ["compressed_sparse_attention", "heavily_compressed_attention"]},
    "qwen4_text": {"num_key_value_heads": 1, "layer_types": ["indexed_attention"] * 2, "hc_lowrank": 64},
    "gemma4_text": {
        "num_key_value_heads": 1,
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "hidden_size_per_layer_input": 64,
        "vocab_size_per_layer_input": 1024,
    },
}


def by_layers(anatomy: Anatomy) -> list[Block]:
    """The blocks as they would be described if their attention had no formula."""

    def without_formula(branch: Branch) -> Branch:
        return Branch(branch.body) if isinstance(branch.body, Mixer) else branch

    return [replace(one, whole=None, branches=tuple(map(without_formula, one.branches))) for one in blocks_of(anatomy)]


def step_of(family: str, side: str, options: argparse.Namespace) -> harness.Run:
    sizes = {"hidden_size": 512, "intermediate_size": 1536, "num_attention_heads": 4, "num_hidden_layers": 2}
    config = transformers.AutoConfig.for_model(family, vocab_size=1024, **sizes | _SIZES[family])
    library: Any = transformers if side == "eager" else oslo
    torch.manual_seed(0)
    model = library.AutoModelForCausalLM.from_config(config, dtype=harness.DTYPES[options.dtype]).to(options.device)
    if side != "eager":
        with mock.patch("oslo.modeling.mixin.blocks_of", blocks_of if side == WHOLE else by_layers):
            model.fuse()
    batch = torch.randint(config.vocab_size, (1, options.length), generator=torch.Generator().manual_seed(0))
    return workload.training(model, batch.to(options.device))


def measure(family: str, options: argparse.Namespace) -> dict[str, float]:
    """The medians over the rounds. In each, all the sides take a step in turn."""
    steps = {side: step_of(family, side, options) for side in (WHOLE, *PEERS)}
    rounds = []
    for _ in range(options.warm_up + options.rounds):
        seconds, losses = {}, {}
        for side, step in steps.items():
            started = time.process_time()
            elapsed, figures = harness.timed(step, torch.device(options.device))
            seconds[side] = time.process_time() - started if options.cpu_time else elapsed
            losses[f"loss, {side}"] = figures["loss"]
        rounds.append({"seconds": seconds[WHOLE], **{peer: seconds[peer] / seconds[WHOLE] for peer in PEERS}, **losses})
    return {key: statistics.median(row[key] for row in rounds[options.warm_up :]) for key in rounds[0]}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--families", nargs="+", default=list(_SIZES), choices=_SIZES)
    parser.add_argument("--length", type=int, default=1024)
    parser.add_argument("--cpu-time", action="store_true", help="count the process's time, for a machine that is busy")
    options = parser.parse_args()
    harness.restart_if_kept_heap(options)
    torch.set_num_threads(options.threads)

    rows = {family: measure(family, options) for family in options.families}
    losses = {f"loss, {side}": "{:.3f}" for side in (WHOLE, "eager")}
    harness.report(__file__, options, rows, {"seconds": "{:.3f}", **dict.fromkeys(PEERS, "{:.2f}x"), **losses})


if __name__ == "__main__":
    main()
