"""One training step of a mixture of experts that replicas divide: transformers' own all-to-all, and oslo's.

On every side FSDP2 shards the other weights, and each replica has rows of its own.
"""

import argparse
from functools import partial
from typing import Any

import harness
import machine
import torch
import torch.distributed as dist
import transformers
import workload
from torch.distributed.tensor import DTensor

import oslo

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


def with_transformers(name: str, options: argparse.Namespace) -> Any:
    from transformers.distributed import DistributedConfig

    layout = DistributedConfig(fsdp_size=options.ranks, ep_size=options.ranks, ep_implementation="all_to_all")
    dtype = harness.DTYPES[options.dtype]
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype, distributed_config=layout)


def with_oslo(name: str, options: argparse.Namespace, fused: bool = False) -> Any:
    model = oslo.AutoModelForCausalLM.from_pretrained_with_parallel(
        name, dtype=harness.DTYPES[options.dtype], expert_parallel_size=options.ranks, fsdp=True
    )
    return model.fuse() if fused else model


SIDES = {"transformers": with_transformers, "oslo": with_oslo, "oslo-fused": partial(with_oslo, fused=True)}


def prepare(side: str, name: str, options: argparse.Namespace, device: torch.device) -> harness.Run:
    model = SIDES[side](name, options)
    experts = [parameter for key, parameter in model.named_parameters() if ".experts." in key]
    held = sum((one.to_local() if isinstance(one, DTensor) else one).numel() for one in experts)
    batch = workload.tokens(model, options, device, seed=dist.get_rank())
    step = machine.with_peak(workload.training(model, batch), device)
    return lambda: {**step(), "M expert weights": held / 1e6}


def main() -> None:
    parser = workload.parser(__doc__, None, random_model="Qwen3-MoE of 165M")
    parser.add_argument("--ranks", type=int, default=2, help="replicas that divide the experts")
    parser.add_argument("--sides", nargs="+", default=list(SIDES), choices=SIDES, help="speed is against the first")
    options = parser.parse_args()
    with workload.source(options, transformers.Qwen3MoeConfig(**QWEN3_MOE)) as name:
        sides = [harness.Side(side, partial(prepare, side, name, options), options.ranks) for side in options.sides]
        rows = harness.compare(sides, options)
    harness.report(__file__, options, rows, workload.STEP_FORMATS | {"M expert weights": "{:.1f}"})


if __name__ == "__main__":
    main()
