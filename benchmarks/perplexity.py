"""What int8 weights do to a model's predictions. Each token of a text is decoded by itself, so all read those weights.

The default text is the English of Python's own language reference, which comes with the interpreter.
"""

import argparse
import math
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import harness
import torch
import transformers
import workload
from torch import Tensor

import oslo


@torch.no_grad()
def log_probs(model: Any, rows: Tensor) -> Iterator[Tensor]:
    """For each position but the last, (rows, vocab_size)."""
    cache = None
    for column in rows[:, :-1].split(1, dim=1):
        output = model(column, cache=cache, use_cache=True)
        cache = output.cache
        yield output.logits[:, 0].float().log_softmax(-1)


def text_parser(description: str | None, batch_size: int) -> argparse.ArgumentParser:
    """With the options that `read_rows` takes."""
    parser = workload.parser(description, "HuggingFaceTB/SmolLM2-135M-Instruct", batch_size, length=256)
    parser.add_argument("--text", type=Path, help="a file to take the text from")
    return parser


def read_rows(options: argparse.Namespace) -> Tensor:
    """(batch_size, length), from evenly spaced places of the text."""
    text = options.text.read_text() if options.text else "\n".join(dict.fromkeys(topics.values()))
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(options.model)(text).input_ids)
    spacing = len(tokens) // options.batch_size
    if spacing < options.length:
        raise SystemExit(f"The text has only {len(tokens)} tokens. Lower --batch-size or --length.")
    return tokens.unfold(0, options.length, spacing)[: options.batch_size]


def main() -> None:
    options = text_parser(__doc__, batch_size=32).parse_args()
    torch.set_num_threads(options.threads)
    rows = read_rows(options)
    sides = {options.dtype: None, "int8": "int8"}
    models = [workload.load(oslo, options.model, options, torch.device("cpu")).eval() for _ in sides]
    steps = [
        log_probs(model.fuse(weights=weights), rows) for model, weights in zip(models, sides.values(), strict=True)
    ]

    sums = torch.zeros(len(sides), 3, dtype=torch.float64)
    for targets, *found in zip(rows.T[1:], *steps, strict=True):
        exact = found[0]
        for total, own in zip(sums, found, strict=True):
            total[0] -= own.gather(1, targets[:, None]).mean()
            total[1] += (exact.exp() * (exact - own)).sum(-1).mean()
            total[2] += (own.argmax(-1) == exact.argmax(-1)).float().mean()
    means = (sums / (options.length - 1)).tolist()
    table = {
        side: {"perplexity": math.exp(loss), "KL divergence": divergence, "same likeliest token": agreement}
        for side, (loss, divergence, agreement) in zip(sides, means, strict=True)
    }
    formats = {"perplexity": "{:.3f}", "KL divergence": "{:.4f}", "same likeliest token": "{:.1%}"}
    harness.report(__file__, options, table, formats)


if __name__ == "__main__":
    main()
