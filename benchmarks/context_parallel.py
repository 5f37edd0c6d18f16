"""One training step on a long row that ranks divide: DeepSpeed's Ulysses for transformers, and oslo's context ranks."""

import argparse
from functools import partial

import harness
import layouts
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
import workload


def with_ulysses(name: str, options: argparse.Namespace, device: torch.device) -> harness.Run:
    """Under ZeRO 1. Each rank is given its part of the row, with the labels shifted beforehand."""
    import deepspeed
    from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF

    deepspeed.comm.init_distributed()
    mpu = UlyssesSPAttentionHF.register_with_transformers(name, "sdpa", options.ranks, options.batch_size)
    model = workload.load(transformers, name, options, device).train()
    config = workload.deepspeed_config(options, sequence_parallel_size=options.ranks, zero_optimization={"stage": 1})
    engine, *_ = deepspeed.initialize(model=model, optimizer=workload.adamw, config=config, mpu=mpu)

    ids = workload.tokens(model, options, device)
    positions = torch.arange(options.length, device=device).expand_as(ids)
    whole = {"input_ids": ids, "position_ids": positions, "shift_labels": F.pad(ids[:, 1:], (0, 1), value=-100)}
    own = {key: value.chunk(options.ranks, 1)[dist.get_rank()].contiguous() for key, value in whole.items()}

    def step() -> dict[str, float]:
        share = engine(**own, labels=own["input_ids"], num_items_in_batch=ids[:, 1:].numel(), use_cache=False).loss
        engine.backward(share)
        engine.step()
        dist.all_reduce(loss := share.detach())
        return {"loss": loss.item()}

    return step


def with_oslo(name: str, options: argparse.Namespace, device: torch.device, fused: bool = False) -> harness.Run:
    return layouts.oslo_step(layouts.load(name, options, fused, context_parallel_size=options.ranks), options, device)


SIDES = {"ulysses": with_ulysses, "oslo": with_oslo, "oslo-fused": partial(with_oslo, fused=True)}


def main() -> None:
    parser = workload.parser(__doc__, None, batch_size=1, length=2048)
    layouts.add_arguments(parser, SIDES, "that divide the row")
    options = parser.parse_args()
    with workload.source(options) as name:
        rows = layouts.compare(SIDES, name, options)
    harness.report(__file__, options, rows, workload.STEP_FORMATS)


if __name__ == "__main__":
    main()
