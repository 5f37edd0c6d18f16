"""The speed of `oslo serve`, with its clients on the same cores.

chat: tokens per second of streamed chat, with one client and with several, beside `transformers serve`, llama.cpp or
    another checkout of oslo. llama.cpp's programs must be on the PATH.
prefix: seconds to the first token of a long prompt, when it is new and when it has been seen.
mixed: tokens per second of many short answers, alone and beside one whose long prompt has been read.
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
import threading
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from http.client import HTTPResponse
from typing import Any

import harness

SERVERS = {
    "transformers": ["-m", "transformers.cli.transformers", "serve"],
    "transformers-batching": ["-m", "transformers.cli.transformers", "serve", "--continuous-batching"],
    "oslo": ["-m", "oslo", "serve"],
    "oslo-2-stages": ["-m", "oslo", "serve", "--pp", "2"],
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


def command_of(side: str, options: argparse.Namespace) -> list[str]:
    if side == LLAMA_SERVER:
        return [side, *llama_flags(options), "--parallel", str(options.clients), "--log-disable"]
    dtype = str(harness.DTYPES[options.dtype]).removeprefix("torch.")
    return [sys.executable, *SERVERS[side], options.model, "--dtype", dtype]


@contextmanager
def started(side: str, options: argparse.Namespace) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [*command_of(side, options), "--host", "127.0.0.1", "--port", str(port)]
    workers = 2 if side.endswith("2-stages") else 1
    variables = os.environ | {"OMP_NUM_THREADS": str(max(1, options.threads // workers))}
    variables |= harness.KEPT_HEAP if options.kept_heap else {}
    variables |= {"CUDA_VISIBLE_DEVICES": ""} if options.device == "cpu" else {}
    folder = options.baseline if side.startswith("baseline") else None  # `python -m` looks there first
    with subprocess.Popen(command, cwd=folder, env=variables, stdout=subprocess.DEVNULL) as process:
        try:
            while not is_up(url := f"http://127.0.0.1:{port}"):
                if process.poll() is not None:
                    raise SystemExit(f"{side} failed; its error is above.")
                time.sleep(0.2)
            yield url
        finally:
            process.kill()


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


def prefix(url: str, options: argparse.Namespace) -> None:
    complete(url, [random_prompt(40)], 2)
    rounds = []
    for _ in range(options.rounds):
        shared = random_prompt(options.prefix_tokens)
        rounds.append({name: complete(url, [shared + random_prompt(12)], 1) for name in ("new", "seen")})
    rows = {
        f"{name} prefix": {
            "seconds": statistics.median(times[name] for times in rounds),
            "speed": statistics.median(times["new"] / times[name] for times in rounds),
        }
        for name in ("new", "seen")
    }
    harness.report("serve_prefix", options, rows, {"seconds": "{:.3f}", "speed": "{:.1f}x"})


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


def mixed(url: str, options: argparse.Namespace) -> None:
    def short_rate() -> float:
        prompts = [random_prompt(4) for _ in range(31)]
        return len(prompts) * options.new_tokens / complete(url, prompts, options.new_tokens)

    complete(url, [random_prompt(4)] * 31, 2)
    long_prompt = random_prompt(options.long_tokens)
    rounds = []
    for _ in range(options.rounds):
        alone = short_rate()
        with long_answer(url, long_prompt, 4 * options.new_tokens + 100):
            rounds.append({"alone": alone, "beside a long one": short_rate()})
    rows = {
        f"31 short, {name}": {
            "tokens/s": statistics.median(rates[name] for rates in rounds),
            "speed": statistics.median(rates[name] / rates["alone"] for rates in rounds),
        }
        for name in rounds[0]
    }
    harness.report("serve_mixed", options, rows, {"tokens/s": "{:.1f}", "speed": "{:.2f}x"})


def chat(options: argparse.Namespace) -> None:
    cases = [(side, clients) for clients in (1, options.clients) for side in options.sides]
    with ExitStack() as stack:
        urls = {side: stack.enter_context(started(side, options)) for side in options.sides if side != LLAMA_BENCH}

        def measure(side: str, clients: int) -> float:
            return rate(urls[side], clients, options) if side in urls else llama_bench_rate(clients, options)

        for url in [*urls.values()] * options.warm_up:
            rate(url, 1, options)
        rounds = [{case: measure(*case) for case in cases} for _ in range(options.rounds)]
    rows = {
        f"{side}, {clients} at once": {
            "tokens/s": statistics.median(rates[side, clients] for rates in rounds),
            "speed": statistics.median(rates[side, clients] / rates[options.sides[0], clients] for rates in rounds),
            "over one client": statistics.median(rates[side, clients] / rates[side, 1] for rates in rounds),
        }
        for side, clients in cases
    }
    harness.report(__file__, options, rows, {"tokens/s": "{:.1f}", "speed": "{:.2f}x", "over one client": "{:.2f}x"})


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--cases", nargs="+", default=["chat"], choices=["chat", "prefix", "mixed"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="with a chat template")
    parser.add_argument("--new-tokens", type=int, default=128, help="in an answer, at most")
    parser.add_argument("--clients", type=int, default=8, help="of chat at once, besides the run with one")
    sides = [*SERVERS, LLAMA_SERVER, LLAMA_BENCH]
    parser.add_argument("--sides", nargs="+", default=["transformers", "oslo"], choices=sides, help="of chat")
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
    if "chat" in options.cases:
        chat(options)
    cases = [case for case in (prefix, mixed) if case.__name__ in options.cases]
    if cases:
        with started("oslo", options) as url:
            for case in cases:
                case(url, options)


if __name__ == "__main__":
    main()
