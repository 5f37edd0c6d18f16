"""Greedy decoding with `generate`: eager transformers, oslo, and llama.cpp. The time leaves the prompt out.

oslo is `from_pretrained(...).fuse()`, whose weights stay on the file's mapping. oslo-int8 adds `weights="int8"`,
oslo-parallel loads with `from_pretrained_with_parallel`, and oslo-2-ranks is two tensor ranks that divide the threads.
With the side `memory`, each side's rate is also given as a share of what this machine reads in the same rounds.

Each --gguf file is a side for the bare loop of llama.cpp or a fork of it, which chooses no tokens. For ik_llama.cpp,
pass `--llama-bench its/llama-bench --llama-flags="-mmp 0 -rtr 1"`. Several rows take the llama-batched-bench beside it.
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
from oslo.kernels import buffers

SIDES = ("eager", "oslo", "oslo-int8", "oslo-parallel", "oslo-2-ranks")
MEMORY = "memory"  # a side that only reads as many bytes as the weights have, for each token
_INT8_BITS = 8.5
_MEMORY_BYTES = 512 << 20


def _ranks_of(side: str) -> int:
    return 2 if side == "oslo-2-ranks" else 1


def prepare(side: str, name: str, options: argparse.Namespace, device: torch.device) -> harness.Run:
    dtype = harness.DTYPES[options.dtype]
    if side in ("oslo-parallel", "oslo-2-ranks"):
        layout = {"tensor_parallel_size": _ranks_of(side), "dtype": dtype}
        model = oslo.AutoModelForCausalLM.from_pretrained_with_parallel(name, **layout).eval()
    else:
        library = transformers if side == "eager" else oslo
        model = library.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device).eval()
    if side != "eager":
        model.fuse(weights="int8" if side == "oslo-int8" else None)
    prompt = workload.tokens(model, options, device)
    settings = {"attention_mask": torch.ones_like(prompt), "do_sample": False, "eos_token_id": None}

    def run() -> dict[str, float]:
        clock = workload.Clock()
        model.generate(prompt, max_new_tokens=1 + options.new_tokens, streamer=clock, **settings)
        return {"seconds": clock.times[-1] - clock.times[1], "tokens": len(clock.times[2:]) * options.batch_size}

    return run


def prepare_llama_bench(gguf: Path, options: argparse.Namespace, device: torch.device) -> harness.Run:
    command = [options.llama_bench, "-m", str(gguf), "-t", str(options.threads), "-o", "json", "-r", "1"]
    command += ["-p", "0", "-n", str(options.new_tokens), *options.llama_flags]

    def run() -> dict[str, float]:
        (result,) = json.loads(subprocess.run(command, capture_output=True, text=True, check=True).stdout)
        bits = 8 * result["model_size"] / result["model_n_params"]
        return {"seconds": result["avg_ns"] / 1e9, "tokens": result["n_gen"], "bits": bits}

    return run


def prepare_batched_bench(gguf: Path, options: argparse.Namespace, device: torch.device) -> harness.Run:
    context = options.batch_size * (options.length + options.new_tokens)
    sizes = {"--threads": options.threads, "--ctx-size": max(context, 256)}
    sizes |= {"-npp": options.length, "-ntg": options.new_tokens, "-npl": options.batch_size}
    program = str(Path(options.llama_bench).with_name("llama-batched-bench"))
    command = [program, "--model", str(gguf), "--output-format", "jsonl", *options.llama_flags]
    command += [str(word) for pair in sizes.items() for word in pair]

    def run() -> dict[str, float]:
        lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
        result = next(json.loads(line) for line in lines if line.startswith("{"))
        return {"seconds": result["t_tg"], "tokens": result["tg"] * result["pl"]}

    return run


def prepare_memory(size: int, options: argparse.Namespace, device: torch.device) -> harness.Run:
    """The fastest of three readers, on huge pages where there are some, and over more than any cache holds."""
    floats = buffers.empty(torch.empty(0, device=device), (_MEMORY_BYTES // 4096, 1024)).fill_(1)
    readers = (floats.sum, floats.view(torch.int32).max, partial(torch.mv, floats, floats[0].clone()))
    passes = max(options.new_tokens // len(readers), 1)

    def run() -> dict[str, float]:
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
    parser.add_argument("--llama-bench", default="llama-bench", help="of llama.cpp or a fork")
    parser.add_argument("--llama-flags", type=shlex.split, default=["-fa", "1"], help="in one string")
    options = parser.parse_args()
    with workload.source(options) as name:
        weights = count_weights(name)
        size = weights * harness.DTYPES[options.dtype].itemsize
        files = {f"llama.cpp, {Path(path).stem}": Path(path) for path in options.gguf}
        prepare_peer = prepare_llama_bench if options.batch_size == 1 else prepare_batched_bench
        sides = [harness.Side(side, partial(prepare_peer, path, options)) for side, path in files.items()]
        for side in options.sides:
            start = partial(prepare_memory, size, options) if side == MEMORY else partial(prepare, side, name, options)
            sides.append(harness.Side(side, start, ranks=_ranks_of(side)))
        rows = harness.compare(sides, options)
    sizes = {side: path.stat().st_size for side, path in files.items()} | {"oslo-int8": weights * _INT8_BITS / 8}
    for side, row in rows.items():
        row["tokens/s"] = row["tokens"] / row["seconds"]
        read = weights * row["bits"] / 8 if "bits" in row else sizes.get(side, size)
        row["weights GB/s"] = options.new_tokens * read / row["seconds"] / 1e9
    if MEMORY in rows:
        for row in rows.values():
            row["of memory's"] = row["weights GB/s"] / rows[MEMORY]["weights GB/s"]
    formats = {"tokens/s": "{:.1f}", "speed": "{:.2f}x", "weights GB/s": "{:.1f}", "of memory's": "{:.0%}"}
    harness.report(__file__, options, rows, formats)


if __name__ == "__main__":
    main()
