"""The speed of `oslo serve`, with its clients on the same cores. The sides take turns in each round.

chat: tokens per second of streamed chat, with one client and with several. `gain` is the second over the first.
prefix: seconds to the first token of a long prompt and a short question, and then of that prompt and another question.
mixed: tokens per second of many short answers, alone and beside one whose long prompt has been read.

The sides `baseline` and `hybrid` are another checkout of oslo, and a random model of Qwen3.5's shape with about as many
weights as `--model`. Those that are not oslo take part only in chat. llama.cpp's programs must be on the PATH.
"""

import argparse
import json
import os
import random
import shlex
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from http.client import HTTPResponse
from typing import Any

import harness
import hybrids
import random_llama
import torch
import transformers

SERVERS = {
    "transformers": ["-m", "transformers.cli.transformers", "serve"],
    "transformers-batching": ["-m", "transformers.cli.transformers", "serve", "--continuous-batching"],
    "oslo": ["-m", "oslo", "serve"],
    "oslo-2-stages": ["-m", "oslo", "serve", "--pp", "2"],
    "hybrid": ["-m", "oslo", "serve"],
    "baseline": ["-m", "oslo", "serve"],
    "baseline-2-stages": ["-m", "oslo", "serve", "--pp", "2"],
}
LLAMA_SERVER = "llama-server"
LLAMA_BENCH = "llama-batched-bench"  # no server: llama.cpp's decoding loop alone
TOPICS = ("harbours", "glaciers", "bridges", "bees", "maps", "bread", "trains", "clocks")
_QUESTION_TOKENS = 40  # of a chat's prompt, about
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def llama_flags(options: argparse.Namespace) -> list[str]:
    context = options.clients * (options.new_tokens + 2 * _QUESTION_TOKENS)
    return [
        "--model",
        options.gguf,
        "--threads",
        str(options.threads),
        "--ctx-size",
        str(context),
        *options.llama_flags,
    ]


def weights_in(config: transformers.PreTrainedConfig) -> int:
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config).num_parameters()


def save_hybrid(folder: str, options: argparse.Namespace) -> None:
    """With the model's tokenizer, and the number of layers that brings it nearest to the model's size."""
    model_config = transformers.AutoConfig.from_pretrained(options.model)
    shallow = hybrids.config_for("qwen3_5_text", options.hybrid_width, model_config.vocab_size)

    def repeated(times: int) -> transformers.PreTrainedConfig:
        layers = shallow.layer_types * times
        changes = {"layer_types": layers, "num_hidden_layers": len(layers), "tie_word_embeddings": True}
        return type(shallow).from_dict(shallow.to_dict() | changes)

    wanted, once, twice = map(weights_in, (model_config, repeated(1), repeated(2)))
    config = repeated(max(1, 1 + round((wanted - once) / (twice - once))))
    print(f"The hybrid has {config.num_hidden_layers} layers, and {weights_in(config) / wanted:.0%} of the weights.")
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config, dtype=harness.DTYPES[options.dtype]).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(options.model).save_pretrained(folder)


def command_of(side: str, options: argparse.Namespace, folder: str) -> list[str]:
    """`folder` is for any files that the side needs."""
    if side == LLAMA_SERVER:
        return [side, *llama_flags(options), "--parallel", str(options.clients), "--log-disable"]
    model = [options.model]
    if side == "hybrid":
        save_hybrid(folder, options)
        model = [folder, "--name", options.model]
    dtype = str(harness.DTYPES[options.dtype]).removeprefix("torch.")
    return [sys.executable, *SERVERS[side], *model, "--dtype", dtype]


def launch(side: str, options: argparse.Namespace, stack: ExitStack) -> tuple[str, subprocess.Popen]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = command_of(side, options, stack.enter_context(tempfile.TemporaryDirectory()))
    command += ["--host", "127.0.0.1", "--port", str(port)]
    workers = 2 if side.endswith("2-stages") else 1
    variables = os.environ | {"OMP_NUM_THREADS": str(max(1, options.threads // workers))}
    variables |= harness.KEPT_HEAP if options.kept_heap else {}
    variables |= {"CUDA_VISIBLE_DEVICES": ""} if options.device == "cpu" else {}
    folder = options.baseline if side.startswith("baseline") else None  # `python -m` looks there first
    process = stack.enter_context(subprocess.Popen(command, cwd=folder, env=variables, stdout=subprocess.DEVNULL))
    stack.callback(process.kill)
    return f"http://127.0.0.1:{port}", process


@contextmanager
def started(options: argparse.Namespace) -> Iterator[dict[str, str]]:
    """The address of each side that is a server."""
    with ExitStack() as stack:
        launched = {side: launch(side, options, stack) for side in options.sides if side != LLAMA_BENCH}
        for side, (url, process) in launched.items():
            while not is_up(url):
                if process.poll() is not None:
                    raise SystemExit(f"{side} failed; its error is above.")
                time.sleep(0.2)
        yield {side: url for side, (url, _) in launched.items()}


def is_up(url: str) -> bool:
    try:
        return _DIRECT.open(f"{url}/health", timeout=5).status == 200
    except OSError:
        return False


def post(url: str, body: dict[str, Any]) -> HTTPResponse:
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    return _DIRECT.open(request, timeout=600)


def answer(url: str, client: int, options: argparse.Namespace) -> int:
    """Streams one, and returns its number of tokens."""
    question = f"Write a long essay about the history of {TOPICS[client % len(TOPICS)]}."
    asked = {"model": options.model, "messages": [{"role": "user", "content": question}], "temperature": 0}
    asked |= {"max_tokens": options.new_tokens, "stream": True, "stream_options": {"include_usage": True}}
    with post(f"{url}/v1/chat/completions", asked) as response:
        chunks = [json.loads(line[5:]) for line in response if line.startswith(b"data: {")]
    return next(chunk["usage"]["completion_tokens"] for chunk in reversed(chunks) if chunk.get("usage"))


def rate(url: str, clients: int, options: argparse.Namespace) -> float:
    with ThreadPoolExecutor(clients) as threads:
        began = time.perf_counter()
        tokens = sum(threads.map(lambda client: answer(url, client, options), range(clients)))
        return tokens / (time.perf_counter() - began)


def llama_bench_rate(rows: int, options: argparse.Namespace) -> float:
    """Of decoding alone, with no prompt to read, no sampling and no clients."""
    sizes = ["-npp", str(_QUESTION_TOKENS), "-ntg", str(options.new_tokens), "-npl", str(rows)]
    command = [LLAMA_BENCH, *llama_flags(options), *sizes, "--output-format", "jsonl"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    return next(json.loads(line)["speed_tg"] for line in lines if line.startswith("{"))


def random_prompt(length: int) -> list[int]:
    return [random.randrange(3, 200) for _ in range(length)]


def complete(url: str, prompts: list[list[int]], tokens: int) -> float:
    """The seconds that it takes to give each prompt exactly that many tokens."""
    began = time.perf_counter()
    with post(f"{url}/v1/completions", {"prompt": prompts, "max_tokens": tokens, "ignore_eos": True}) as response:
        response.read()
    return time.perf_counter() - began


def in_turn(
    measures: dict[str, Callable[[], dict[str, float]]], options: argparse.Namespace
) -> dict[str, dict[str, float]]:
    """Each side's median figures. One whose name ends in "vs first" is over the first side's in the same round."""
    rounds = [{side: measure() for side, measure in measures.items()} for _ in range(options.rounds)]
    rows = {}
    for side in measures:
        pairs = [(figures[side], next(iter(figures.values()))) for figures in rounds]
        rows[side] = {name: statistics.median(own[name] for own, _ in pairs) for name in rounds[0][side]}
        for name in rounds[0][side]:
            rows[side][f"{name} vs first"] = statistics.median(own[name] / first[name] for own, first in pairs)
    return rows


def with_ratios(formats: dict[str, str]) -> dict[str, str]:
    return formats | {f"{name} vs first": "{:.2f}x" for name in formats}


def of_oslo(urls: dict[str, str]) -> dict[str, str]:
    return {side: url for side, url in urls.items() if "oslo" in SERVERS.get(side, ())}


def prefix(urls: dict[str, str], options: argparse.Namespace) -> None:
    def measure(url: str) -> dict[str, float]:
        shared = random_prompt(options.prefix_tokens)
        new, seen = (complete(url, [shared + random_prompt(12)], 1) for _ in range(2))
        return {"new, s": new, "seen, s": seen, "sooner": new / seen}

    rows = in_turn({side: partial(measure, url) for side, url in of_oslo(urls).items()}, options)
    formats = with_ratios({"new, s": "{:.3f}", "seen, s": "{:.3f}"})
    harness.report("serve_prefix", options, rows, {"sooner": "{:.1f}x"} | formats)


@contextmanager
def long_answer(url: str, prompt: list[int], tokens: int) -> Iterator[None]:
    """Keeps one answer streaming during the `with` block, which starts once the prompt has been read."""
    asked = {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "stream": True, "logprobs": 0}
    with post(f"{url}/v1/completions", asked) as response:  # the headers come with the first token
        is_over = threading.Event()
        reader = threading.Thread(target=lambda: any(is_over.is_set() for _ in response))
        reader.start()
        yield
        if not reader.is_alive():
            raise SystemExit("The long answer ended before the short ones.")
        is_over.set()
        reader.join()


def mixed(urls: dict[str, str], options: argparse.Namespace) -> None:
    long_prompt = random_prompt(options.long_tokens)

    def short_rate(url: str) -> float:
        prompts = [random_prompt(4) for _ in range(31)]
        return len(prompts) * options.new_tokens / complete(url, prompts, options.new_tokens)

    def measure(url: str) -> dict[str, float]:
        alone = short_rate(url)
        with long_answer(url, long_prompt, 4 * options.new_tokens + 100):
            beside = short_rate(url)
        return {"alone": alone, "beside": beside, "kept": beside / alone}

    for url in of_oslo(urls).values():
        complete(url, [random_prompt(4)] * 31, 2)
    rows = in_turn({side: partial(measure, url) for side, url in of_oslo(urls).items()}, options)
    formats = with_ratios({"alone": "{:.1f}", "beside": "{:.1f}"})
    harness.report("serve_mixed", options, rows, {"kept": "{:.2f}x"} | formats)


def chat(urls: dict[str, str], options: argparse.Namespace) -> None:
    def measure(side: str) -> dict[str, float]:
        rate_of = partial(rate, urls[side]) if side in urls else llama_bench_rate
        one, several = rate_of(1, options), rate_of(options.clients, options)
        return {"one": one, "several": several, "gain": several / one}

    rows = in_turn({side: partial(measure, side) for side in options.sides}, options)
    harness.report(__file__, options, rows, with_ratios({"one": "{:.1f}", "several": "{:.1f}", "gain": "{:.2f}x"}))


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--cases", nargs="+", default=["chat"], choices=["chat", "prefix", "mixed"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a chat model, or random:8b")
    parser.add_argument("--new-tokens", type=int, default=128, help="in an answer, at most")
    parser.add_argument("--clients", type=int, default=8, help="of chat at once, besides the run with one")
    sides = [*SERVERS, LLAMA_SERVER, LLAMA_BENCH]
    parser.add_argument("--sides", nargs="+", default=["oslo"], choices=sides)
    parser.add_argument("--hybrid-width", type=int, default=768, help="a multiple of 128")
    parser.add_argument("--baseline", help="the folder of another checkout of oslo, with its kernels built")
    parser.add_argument("--gguf", help="the same model, converted for llama.cpp")
    parser.add_argument("--llama-flags", type=shlex.split, default=[], help="more for llama.cpp, in one string")
    parser.add_argument("--prefix-tokens", type=int, default=1000, help="that two prompts share")
    parser.add_argument("--long-tokens", type=int, default=3000, help="of the long prompt among short ones")
    options = parser.parse_args()
    if not options.gguf and {LLAMA_SERVER, LLAMA_BENCH} & set(options.sides):
        parser.error("llama.cpp needs --gguf.")
    if not options.baseline and any(side.startswith("baseline") for side in options.sides):
        parser.error("The baseline needs --baseline.")
    if options.cases != ["chat"] and not any("oslo" in SERVERS.get(side, ()) for side in options.sides):
        parser.error("prefix and mixed need a side that is oslo.")
    with random_llama.saved_if_named(options), started(options) as urls:
        for url in [*urls.values()] * options.warm_up:
            rate(url, 1, options)
        for case in (chat, prefix, mixed):
            if case.__name__ in options.cases:
                case(urls, options)


if __name__ == "__main__":
    main()
