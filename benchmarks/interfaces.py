"""Each interface that users call, on a small and a large input, beside its fastest peer. The smallest lead comes first.

`lead` is the fastest peer's time over oslo's. `floor's share` is the time of the linear layers' FLOPs, at the best rate
on large square matrices, over oslo's time. The kinds of parallelism and llama.cpp have scripts of their own.
"""

import re
import sys

import harness
import interfaces_calls
import interfaces_commands
import interfaces_trainers
import machine
import torch

CASES = interfaces_calls.CASES | interfaces_trainers.CASES | interfaces_commands.CASES
SIZES = ("small", "large")


def against_fastest(sides: dict[str, dict[str, float]], rate: float) -> tuple[str, dict[str, float]]:
    """The fastest peer's name, and oslo's figures beside its own."""
    own = sides.pop("oslo")
    name, peer = max(sides.items(), key=lambda side: side[1]["speed"])
    row = {"peer, s": peer["seconds"], "oslo, s": own["seconds"], "lead": own["speed"] / peer["speed"]}
    if flops := sides.get("eager", {}).get("flops"):
        row["floor's share"] = flops / rate / own["seconds"]
    return name, row


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the chat model")
    parser.add_argument("--cases", default="", help=f"a pattern to find in these names: {'; '.join(CASES)}")
    parser.add_argument("--sizes", nargs="+", default=SIZES, choices=SIZES)
    parser.add_argument("--compile", action="store_true", help="torch.compile is a peer of forward passes and steps")
    parser.set_defaults(warm_up=1, rounds=3)
    options = parser.parse_args()
    chosen = [name for name in CASES if re.search(options.cases, name)]
    if not chosen:
        parser.error(f"No case has {options.cases!r} in its name.")
    torch.set_num_threads(options.threads)
    rate = machine.matrix_rate(torch.device(options.device), harness.DTYPES[options.dtype])
    rows = {}
    for name in chosen:
        for size in options.sizes:
            peer, row = against_fastest(CASES[name](size == "large", options), rate)
            rows[f"{name}, {size}, against {peer}"] = row
            print(f"{name}, {size}: {row['lead']:.2f}x", file=sys.stderr)
    formats = {"peer, s": "{:.3f}", "oslo, s": "{:.3f}", "lead": "{:.2f}x", "floor's share": "{:.0%}"}
    harness.report(__file__, options, dict(sorted(rows.items(), key=lambda row: row[1]["lead"])), formats)


if __name__ == "__main__":
    main()
