"""One training step of a mixture of experts that replicas divide: transformers' own all-to-all, and oslo's.

On every side FSDP2 shards the other weights, and each replica has rows of its own.
"""

import argparse
from functools import partial
from typing import Any

import harness
import layouts
import torch
import torch.distributed as dist
import transformers
import workload
from torch.distributed.tensor import DTensor

QWEN3_MOE = {
    "hidden_size": 640,
    "moe_intermediate_size": 256,
    "num_experts": 32,
    "num_experts_per_tok": 4,
    "num_hidden_layers": 8,
    "num_attention_heads": 10,
    "num_key_value_heads": 2,
    "vocab_size": 24000,
}


def with_transformers(name: str, options: argparse.Namespace, device: torch.device) -> harness.Run:
    from transformers.distributed import DistributedConfig

    layout = DistributedConfig(fsdp_size=options.ranks, ep_size=options.ranks, ep_implementation="all_to_all")
    dtype = harness.DTYPES[options.dtype]
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype, distributed_config=layout)
    return step_on_own_rows(model, options, device)


def with_oslo(name: str, options: argparse.Namespace, device: torch.device, fused: bool = False) -> harness.Run:
    model = layouts.load(name, options, fused, expert_parallel_size=options.ranks, fsdp=True)
    return step_on_own_rows(model, options, device)


def step_on_own_rows(model: Any, options: argparse.Namespace, device: torch.device) -> harness.Run:
    experts = [parameter for key, parameter in model.named_parameters() if ".experts." in key]
    held = sum((one.to_local() if isinstance(one, DTensor) else one).numel() for one in experts)
    step = workload.training(model, workload.tokens(model, options, device, seed=dist.get_rank()))
    return lambda: step() | {"M expert weights": held / 1e6}


SIDES = {"transformers": with_transformers, "oslo": with_oslo, "oslo-fused": partial(with_oslo, fused=True)}


def main() -> None:
    parser = workload.parser(__doc__, None, random_model="Qwen3-MoE of 165M")
    layouts.add_arguments(parser, SIDES, "replicas that divide the experts")
    options = parser.parse_args()
    with workload.source(options, transformers.Qwen3MoeConfig(**QWEN3_MOE)) as name:
        rows = layouts.compare(SIDES, name, options)
    harness.report(__file__, options, rows, workload.STEP_FORMATS | {"M expert weights": "{:.1f}"})


if __name__ == "__main__":
    main()
