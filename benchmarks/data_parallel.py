"""One training step over replicas that shard the weights: transformers under torch's `fully_shard`, and oslo."""

import argparse
from functools import partial

import harness
import machine
import torch
import transformers
import workload
from torch.distributed.fsdp import fully_shard

import oslo


def with_fully_shard(name: str, options: argparse.Namespace, device: torch.device) -> harness.Run:
    """As torch's own guide has it: a unit for each block, and one for the rest."""
    model = workload.load(transformers, name, options, device)
    for module in list(model.modules()):
        if type(module).__name__ in model._no_split_modules:
            fully_shard(module)
    fully_shard(model)
    return workload.training(model, workload.tokens(model, options, device))


def with_oslo(name: str, options: argparse.Namespace, device: torch.device, fused: bool = False) -> harness.Run:
    model = oslo.AutoModelForCausalLM.from_pretrained_with_parallel(
        name, dtype=harness.DTYPES[options.dtype], fsdp=True
    )
    optimizer = workload.adamw((model.fuse() if fused else model).train().parameters())
    batch = workload.tokens(model, options, device)

    def step() -> dict[str, float]:
        loss = oslo.forward_backward(model, input_ids=batch, labels=batch, use_cache=False)
        optimizer.step()
        optimizer.zero_grad()
        return {"loss": loss.item()}

    return step


SIDES = {"fully_shard": with_fully_shard, "oslo": with_oslo, "oslo-fused": partial(with_oslo, fused=True)}


def prepare(side: str, name: str, options: argparse.Namespace, device: torch.device) -> harness.Run:
    return machine.with_peak(SIDES[side](name, options, device), device)


def main() -> None:
    parser = workload.parser(__doc__, None)
    parser.add_argument("--ranks", type=int, default=2, help="replicas, each with a batch of its own")
    parser.add_argument("--sides", nargs="+", default=list(SIDES), choices=SIDES, help="speed is against the first")
    options = parser.parse_args()
    with workload.source(options) as name:
        sides = [harness.Side(side, partial(prepare, side, name, options), options.ranks) for side in options.sides]
        rows = harness.compare(sides, options)
    harness.report(__file__, options, rows, workload.STEP_FORMATS)


if __name__ == "__main__":
    main()
