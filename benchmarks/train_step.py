"""One training step (forward, backward, AdamW) in one process: eager transformers, torch.compile, and oslo fused."""

import argparse
from functools import partial

import harness
import machine
import torch
import transformers
import workload

import oslo

SIDES = ("eager", "compile", "oslo")


def prepare(side: str, name: str, options: argparse.Namespace, device: torch.device) -> harness.Run:
    model = workload.load(oslo if side == "oslo" else transformers, name, options, device)
    # The weights are in memory already. Gradients and AdamW's two moments are each as large again.
    held = machine.memory(device) + 3 * sum(parameter.nbytes for parameter in model.parameters())
    wrapped = {"eager": lambda: model, "compile": lambda: torch.compile(model), "oslo": lambda: model.fuse()}[side]()
    step = workload.training(wrapped, workload.tokens(model, options, device))
    flops = workload.matrix_flops(model, options)

    def run() -> dict[str, float]:
        machine.reset_peak(device)
        return {**step(), "step MB": (machine.peak_memory(device) - held) / 1e6, "flops": flops}

    return run


def main() -> None:
    parser = workload.parser(__doc__, "openai-community/gpt2")
    parser.add_argument("--sides", nargs="+", default=SIDES, choices=SIDES, help="speed is against the first")
    parser.add_argument("--scale", type=int, default=10, help="also runs oslo once on so many times the rows; 1: not")
    options = parser.parse_args()
    with workload.source(options) as name:
        sides = [harness.Side(side, partial(prepare, side, name, options)) for side in options.sides]
        rows = harness.compare(sides, options)
        if options.scale > 1:
            more = {"batch_size": options.scale * options.batch_size, "warm_up": 1, "rounds": 1}
            larger = argparse.Namespace(**vars(options) | more)
            side = harness.Side(f"oslo, {options.scale}x the tokens", partial(prepare, "oslo", name, larger))
            rows |= harness.compare([side], larger)
            del rows[side.name]["speed"]

    torch.set_num_threads(options.threads)
    rate = machine.matrix_rate(torch.device(options.device), harness.DTYPES[options.dtype])
    for row in rows.values():
        row["floor"] = row.pop("flops") / rate
        row["floor's share"] = row["floor"] / row["seconds"]
    formats = {"seconds": "{:.3f}", "speed": "{:.2f}x", "floor": "{:.3f}", "floor's share": "{:.0%}"}
    harness.report(__file__, options, rows, formats | {"step MB": "{:.0f}", "loss": "{:.3f}"})


if __name__ == "__main__":
    main()
