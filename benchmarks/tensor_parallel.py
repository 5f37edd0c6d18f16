"""One training step over tensor ranks: transformers' own tensor parallelism, DeepSpeed AutoTP, and oslo."""

import argparse
import math
from functools import partial

import harness
import layouts
import torch
import transformers
import workload


def with_transformers(name: str, options: argparse.Namespace, device: torch.device) -> harness.Run:
    from transformers.distributed import DistributedConfig

    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=harness.DTYPES[options.dtype], distributed_config=DistributedConfig(tp_size=options.ranks)
    )
    return workload.training(model, workload.tokens(model, options, device))


def with_autotp(name: str, options: argparse.Namespace, device: torch.device) -> harness.Run:
    import deepspeed

    model = workload.load(transformers, name, options, device).train()
    batch = workload.tokens(model, options, device)
    config = workload.deepspeed_config(options, tensor_parallel={"autotp_size": options.ranks})
    engine, *_ = deepspeed.initialize(model=model, optimizer=workload.adamw, config=config)

    def step() -> dict[str, float]:
        loss = engine(input_ids=batch, labels=batch, use_cache=False).loss
        engine.backward(loss)
        engine.step()
        return {"loss": loss.item()}

    return step


def with_oslo(name: str, options: argparse.Namespace, device: torch.device, fused: bool = False) -> harness.Run:
    return layouts.oslo_step(layouts.load(name, options, fused, tensor_parallel_size=options.ranks), options, device)


SIDES = {
    "transformers": with_transformers,
    "autotp": with_autotp,
    "oslo": with_oslo,
    "oslo-fused": partial(with_oslo, fused=True),
    layouts.ONE_PROCESS: layouts.in_one_process,
}


def with_traffic(start: layouts.Start, name: str, options: argparse.Namespace, device: torch.device) -> harness.Run:
    step = start(name, options, device)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        step()
    sent = [event.input_shapes for event in profile.events() if event.name.startswith(("gloo:", "nccl:"))]
    traffic = {"collectives": len(sent), "M elements sent": sum(math.prod(s) for shapes in sent for s in shapes) / 1e6}
    return lambda: step() | traffic


def main() -> None:
    parser = workload.parser(__doc__, None)
    layouts.add_arguments(parser, SIDES, "tensor ranks")
    options = parser.parse_args()
    with workload.source(options) as name:
        rows = layouts.compare({side: partial(with_traffic, start) for side, start in SIDES.items()}, name, options)
    harness.report(
        __file__, options, rows, workload.STEP_FORMATS | {"collectives": "{:.0f}", "M elements sent": "{:.1f}"}
    )


if __name__ == "__main__":
    main()
