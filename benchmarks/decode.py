"""Greedy decoding with `generate`: eager transformers, and oslo fused. The time includes the prompt."""

import argparse
from functools import partial

import harness
import torch
import transformers
import workload

import oslo


def prepare(side: str, name: str, options: argparse.Namespace, device: torch.device) -> harness.Run:
    model = workload.load(oslo if side == "oslo" else transformers, name, options, device).eval()
    if side == "oslo":
        model.fuse()
    prompt = workload.tokens(model, options, device)
    settings = {"attention_mask": torch.ones_like(prompt), "do_sample": False, "eos_token_id": None}
    weights = sum(parameter.nbytes for parameter in model.parameters())

    def run() -> dict[str, float]:
        steps = model.generate(prompt, max_new_tokens=options.new_tokens, **settings).shape[1] - options.length
        return {"tokens": steps * options.batch_size, "weight bytes": steps * weights}

    return run


def main() -> None:
    parser = workload.parser(__doc__, "openai-community/gpt2", batch_size=1, length=8)
    parser.add_argument("--new-tokens", type=int, default=64, help="for each row")
    options = parser.parse_args()
    with workload.source(options) as name:
        sides = [harness.Side(side, partial(prepare, side, name, options)) for side in ("eager", "oslo")]
        rows = harness.compare(sides, options)
    for row in rows.values():
        row["tokens/s"] = row["tokens"] / row["seconds"]
        row["weights GB/s"] = row.pop("weight bytes") / row["seconds"] / 1e9
    harness.report(__file__, options, rows, {"tokens/s": "{:.1f}", "speed": "{:.2f}x", "weights GB/s": "{:.1f}"})


if __name__ == "__main__":
    main()
