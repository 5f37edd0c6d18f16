"""A fused model in another checkout of oslo and in this one: what a change costs in training and in decoding.

The other checkout needs its own native kernels. A speed above 1 means that this one is faster.
"""

import argparse
import importlib
import sys
from functools import partial
from pathlib import Path
from typing import Any

import harness
import torch
import workload

HERE = Path(__file__).parents[1]
ON_TWO_RANKS = {"tensor": {"tensor_parallel_size": 2}, "stages": {"pipeline_parallel_size": 2}}  # training steps
TASKS = ("train", *ON_TWO_RANKS, "generate", "generate-int8", "own-loop", "own-loop-int8", "by-layers")
PROMPT = 8  # tokens


def by_generate(model: Any, prompt: torch.Tensor, new_tokens: int, clock: workload.Clock, **options: Any) -> None:
    settings = {"attention_mask": torch.ones_like(prompt), "do_sample": False, "eos_token_id": None}
    model.generate(prompt, max_new_tokens=new_tokens, streamer=clock, **settings, **options)


@torch.no_grad()
def by_own_loop(model: Any, ids: torch.Tensor, new_tokens: int, clock: workload.Clock) -> None:
    cache = None
    clock.put(ids)
    for _ in range(new_tokens):
        output = model(ids, cache=cache, logits_to_keep=1)
        ids, cache = output.logits.argmax(-1), output.cache
        clock.put(ids)


def prepare(checkout: Path, task: str, name: str, options: argparse.Namespace, device: torch.device) -> harness.Run:
    sys.path.insert(0, str(checkout))
    oslo: Any = importlib.import_module("oslo")
    if Path(oslo.__file__).parents[1] != checkout:
        raise SystemExit(f"oslo was imported from {oslo.__file__}, and not from {checkout}.")
    if task in ON_TWO_RANKS:
        layouts = importlib.import_module("layouts")  # which imports oslo
        return layouts.oslo_step(layouts.load(name, options, fused=True, **ON_TWO_RANKS[task]), options, device)
    model = workload.load(oslo, name, options, device).eval().fuse(weights="int8" if "int8" in task else None)
    tokens = workload.tokens(model, options, device)
    if task == "train":
        return workload.training(model, tokens)
    decode = by_own_loop if task.startswith("own-loop") else by_generate
    if task == "by-layers":  # as on a GPU. The native step takes no static cache
        decode = partial(by_generate, cache_implementation="static", disable_compile=True)

    def run() -> dict[str, float]:
        clock = workload.Clock()
        decode(model, tokens[:, :PROMPT], 1 + options.new_tokens, clock)
        _, first, *_, last = clock.times
        return {"ms a token": 1e3 * (last - first) / options.new_tokens}

    return run


def main() -> None:
    parser = workload.parser(__doc__, None, batch_size=1, length=256)
    parser.add_argument("other", type=Path, help="the other checkout")
    parser.add_argument("--tasks", nargs="+", default=TASKS, choices=TASKS)
    parser.add_argument("--new-tokens", type=int, default=64, help="for each row")
    options = parser.parse_args()
    checkouts = {"other": vars(options).pop("other").resolve(), "this": HERE.resolve()}
    rows = {}
    with workload.source(options) as name:
        for task in options.tasks:
            starts = {side: partial(prepare, path, task, name, options) for side, path in checkouts.items()}
            ranks = 2 if task in ON_TWO_RANKS else 1
            sides = [harness.Side(f"{task}, {side}", start, ranks) for side, start in starts.items()]
            rows |= harness.compare(sides, options)
    harness.report(__file__, options, rows, {"seconds": "{:.4f}", "speed": "{:.3f}x", "ms a token": "{:.3f}"})


if __name__ == "__main__":
    main()
