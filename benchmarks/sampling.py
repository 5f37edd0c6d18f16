"""Sampling against greedy decoding, through `generate` and `generate_batch`. The time is that of the median step.

`generate` draws plain transformers' very tokens. `generate_batch` draws from the same distribution.
"""

import argparse
import statistics
from itertools import pairwise
from typing import Any

import harness
import torch
import transformers
import workload

import oslo

GREEDY = "greedy"


def through_generate(model: Any, prompts: torch.Tensor, config: transformers.GenerationConfig) -> list[float]:
    """Returns the time of each token, as the next does."""
    clock = workload.Clock()
    model.generate(prompts, generation_config=config, attention_mask=torch.ones_like(prompts), streamer=clock)
    return clock.times[1:]


def through_generate_batch(model: Any, prompts: torch.Tensor, config: transformers.GenerationConfig) -> list[float]:
    results = model.generate_batch(prompts.tolist(), config, progress_bar=False, record_timestamps=True)
    return results[f"req_{len(prompts) - 1}"].timestamps


METHODS = {"generate": through_generate, "generate_batch": through_generate_batch}


def measure(model: Any, method: str, options: argparse.Namespace, device: torch.device) -> dict[str, dict[str, float]]:
    """Each side's rate, and the median over rounds of its speed against greedy decoding."""
    prompts = workload.tokens(model, options, device)
    sampled = {"do_sample": True, "temperature": options.temperature, "top_k": options.top_k, "top_p": options.top_p}
    sides = {GREEDY: {"do_sample": False}, "sampled": sampled}

    def seconds(new_tokens: int, settings: dict[str, Any]) -> float:
        config = transformers.GenerationConfig(max_new_tokens=1 + new_tokens, pad_token_id=0, **settings)
        times = METHODS[method](model, prompts, config)
        assert len(times) == 1 + new_tokens
        return statistics.median(later - earlier for earlier, later in pairwise(times))

    for _ in range(options.warm_up):
        seconds(1, sampled)
    rounds = [
        {side: seconds(options.new_tokens, settings) for side, settings in sides.items()} for _ in range(options.rounds)
    ]
    return {
        f"{method}, {len(prompts)} rows, {side}": {
            "tokens/s": len(prompts) / statistics.median(times[side] for times in rounds),
            "speed": statistics.median(times[GREEDY] / times[side] for times in rounds),
        }
        for side in sides
    }


def main() -> None:
    parser = workload.parser(__doc__, "HuggingFaceTB/SmolLM2-135M-Instruct", length=4)
    parser.add_argument("--rows", type=int, nargs="+", default=[8, 32, 128], help="each in place of --batch-size")
    parser.add_argument("--methods", nargs="+", default=list(METHODS), choices=METHODS)
    parser.add_argument("--new-tokens", type=int, default=24, help="for each row")
    parser.add_argument("--temperature", type=float, default=1.0)
    parser.add_argument("--top-k", type=int, default=0, help="zero is none")
    parser.add_argument("--top-p", type=float, default=0.9)
    options = parser.parse_args()
    harness.restart_if_kept_heap(options)
    torch.set_num_threads(options.threads)
    device = torch.device(options.device)
    with workload.source(options) as name:
        model = workload.load(oslo, name, options, device).eval().fuse()
    model.generation_config.eos_token_id = model.config.eos_token_id = None
    figures = {}
    for method in options.methods:
        for rows in options.rows:
            figures |= measure(model, method, argparse.Namespace(**vars(options) | {"batch_size": rows}), device)
    harness.report(__file__, options, figures, {"tokens/s": "{:.0f}", "speed": "{:.2f}x"})


if __name__ == "__main__":
    main()
