"""Greedy decoding with `generate`: eager transformers, oslo, and llama.cpp. The time leaves the prompt out.

oslo-int8 is `fuse(weights="int8")`, and oslo-2-ranks is two tensor ranks that divide the threads. Each --gguf file is a
side for llama.cpp's bare loop, which chooses no tokens. Its llama-batched-bench must be on the PATH.
"""

import argparse
import json
import shlex
import subprocess
from functools import partial
from pathlib import Path

import harness
import torch
import transformers
import workload

import oslo

SIDES = ("eager", "oslo", "oslo-int8", "oslo-2-ranks")
MEMORY = "memory"  # a side that only reads as many bytes as the weights have, for each token
_INT8_BITS = 8.5


def prepare(side: str, name: str, options: argparse.Namespace, device: torch.device) -> harness.Run:
    if side == "oslo-2-ranks":
        layout = {"tensor_parallel_size": 2, "dtype": harness.DTYPES[options.dtype]}
        model = oslo.AutoModelForCausalLM.from_pretrained_with_parallel(name, **layout).eval()
    else:
        model = workload.load(transformers if side == "eager" else oslo, name, options, device).eval()
    if side != "eager":
        model.fuse(weights="int8" if side == "oslo-int8" else None)
    prompt = workload.tokens(model, options, device)
    settings = {"attention_mask": torch.ones_like(prompt), "do_sample": False, "eos_token_id": None}

    def run() -> dict[str, float]:
        clock = workload.Clock()
        model.generate(prompt, max_new_tokens=1 + options.new_tokens, streamer=clock, **settings)
        return {"seconds": clock.times[-1] - clock.times[1], "tokens": len(clock.times[2:]) * options.batch_size}

    return run


def prepare_llama_cpp(gguf: Path, options: argparse.Namespace, device: torch.device) -> harness.Run:
    context = options.batch_size * (options.length + options.new_tokens)
    sizes = {"--threads": options.threads, "--ctx-size": max(context, 256)}
    sizes |= {"-npp": options.length, "-ntg": options.new_tokens, "-npl": options.batch_size}
    command = ["llama-batched-bench", "--model", str(gguf), "--output-format", "jsonl", *options.llama_flags]
    command += [str(word) for pair in sizes.items() for word in pair]

    def run() -> dict[str, float]:
        lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
        result = next(json.loads(line) for line in lines if line.startswith("{"))
        return {"seconds": result["t_tg"], "tokens": result["tg"] * result["pl"]}

    return run


def prepare_memory(size: int, options: argparse.Namespace, device: torch.device) -> harness.Run:
    """The faster of torch's sum and its product of a matrix and a vector, over at least 256 MB."""
    floats = torch.rand(max(size, 256 << 20) // 4096, 1024, device=device)
    vector = floats[0].clone()
    passes = max(options.new_tokens // 8, 1)

    def run() -> dict[str, float]:
        readers = (floats.sum, partial(torch.mv, floats, vector))
        seconds = min(sum(harness.timed(read, device)[0] for _ in range(passes)) for read in readers)
        seconds *= options.new_tokens * size / (passes * floats.nbytes)
        return {"seconds": seconds, "tokens": options.new_tokens * options.batch_size}

    return run


def count_weights(name: str) -> int:
    """Of the matrices that a token goes through whole: all but the embeddings."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(name))
    layers = [module for module in model.modules() if isinstance(module, torch.nn.Linear | transformers.Conv1D)]
    return sum(layer.weight.numel() for layer in layers)


def main() -> None:
    parser = workload.parser(__doc__, "openai-community/gpt2", batch_size=1, length=8)
    parser.add_argument("--new-tokens", type=int, default=64, help="for each row")
    parser.add_argument("--sides", nargs="+", default=["eager", "oslo"], choices=[*SIDES, MEMORY])
    parser.add_argument("--gguf", nargs="+", default=[], help="the same model for llama.cpp; these sides come first")
    parser.add_argument("--llama-flags", type=shlex.split, default=["--flash-attn", "on"], help="in one string")
    options = parser.parse_args()
    with workload.source(options) as name:
        weights = count_weights(name)
        size = weights * harness.DTYPES[options.dtype].itemsize
        files = {f"llama.cpp, {Path(path).stem}": Path(path) for path in options.gguf}
        sides = [harness.Side(side, partial(prepare_llama_cpp, path, options)) for side, path in files.items()]
        for side in options.sides:
            start = partial(prepare_memory, size, options) if side == MEMORY else partial(prepare, side, name, options)
            sides.append(harness.Side(side, start, ranks=2 if side == "oslo-2-ranks" else 1))
        rows = harness.compare(sides, options)
    sizes = {side: path.stat().st_size for side, path in files.items()} | {"oslo-int8": weights * _INT8_BITS / 8}
    for side, row in rows.items():
        row["tokens/s"] = row["tokens"] / row["seconds"]
        row["weights GB/s"] = options.new_tokens * sizes.get(side, size) / row["seconds"] / 1e9
    harness.report(__file__, options, rows, {"tokens/s": "{:.1f}", "speed": "{:.2f}x", "weights GB/s": "{:.1f}"})


if __name__ == "__main__":
    main()
