"""One training step over tensor ranks: transformers' own tensor parallelism, DeepSpeed AutoTP, and oslo."""

import argparse
import math
from functools import partial

import harness
import machine
import torch
import transformers
import workload

import oslo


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
    model = oslo.AutoModelForCausalLM.from_pretrained_with_parallel(
        name, dtype=harness.DTYPES[options.dtype], tensor_parallel_size=options.ranks
    )
    return workload.training(model.fuse() if fused else model, workload.tokens(model, options, device))


def in_one_process(name: str, options: argparse.Namespace, device: torch.device) -> harness.Run:
    """Fused, and with all the ranks' threads: what they could reach if they never waited."""
    model = workload.load(oslo, name, options, device).fuse()
    return workload.training(model, workload.tokens(model, options, device))


SIDES = {
    "transformers": with_transformers,
    "autotp": with_autotp,
    "oslo": with_oslo,
    "oslo-fused": partial(with_oslo, fused=True),
    "one-process": in_one_process,
}


def prepare(side: str, name: str, options: argparse.Namespace, device: torch.device) -> harness.Run:
    step = SIDES[side](name, options, device)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        step()
    sent = [event.input_shapes for event in profile.events() if event.name.startswith(("gloo:", "nccl:"))]
    traffic = {"collectives": len(sent), "M elements sent": sum(math.prod(s) for shapes in sent for s in shapes) / 1e6}

    def run() -> dict[str, float]:
        machine.reset_peak(device)
        return {**step(), **traffic, "peak MB": machine.peak_memory(device) / 1e6}

    return run


def main() -> None:
    parser = workload.parser(__doc__, None)
    parser.add_argument("--ranks", type=int, default=2, help="tensor ranks")
    parser.add_argument("--sides", nargs="+", default=list(SIDES), choices=SIDES, help="speed is against the first")
    options = parser.parse_args()
    with workload.source(options) as name:
        ranks = {side: 1 if side == "one-process" else options.ranks for side in options.sides}
        sides = [harness.Side(side, partial(prepare, side, name, options), ranks[side]) for side in options.sides]
        rows = harness.compare(sides, options)
    formats = {"seconds": "{:.3f}", "speed": "{:.2f}x", "collectives": "{:.0f}", "M elements sent": "{:.1f}"}
    harness.report(__file__, options, rows, formats | {"peak MB": "{:.0f}", "loss": "{:.3f}"})


if __name__ == "__main__":
    main()
