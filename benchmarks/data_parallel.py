"""One training step over replicas that shard the weights: transformers under torch's `fully_shard`, and oslo."""

import argparse
from functools import partial

import harness
import layouts
import torch
import transformers
import workload
from torch.distributed.fsdp import fully_shard


def with_fully_shard(name: str, options: argparse.Namespace, device: torch.device) -> harness.Run:
    """As torch's own guide has it: a unit for each block, and one for the rest."""
    model = workload.load(transformers, name, options, device)
    for module in list(model.modules()):
        if type(module).__name__ in model._no_split_modules:
            fully_shard(module)
    fully_shard(model)
    return workload.training(model, workload.tokens(model, options, device))


def with_oslo(name: str, options: argparse.Namespace, device: torch.device, fused: bool = False) -> harness.Run:
    return layouts.oslo_step(layouts.load(name, options, fused, fsdp=True), options, device)


SIDES = {"fully_shard": with_fully_shard, "oslo": with_oslo, "oslo-fused": partial(with_oslo, fused=True)}


def main() -> None:
    parser = workload.parser(__doc__, None)
    layouts.add_arguments(parser, SIDES, "replicas, each with a batch of its own")
    options = parser.parse_args()
    with workload.source(options) as name:
        rows = layouts.compare(SIDES, name, options)
    harness.report(__file__, options, rows, workload.STEP_FORMATS)


if __name__ == "__main__":
    main()
