"""Tokens per second of streamed chat: `transformers serve` and `oslo serve`, with one client and with several."""

import argparse
import json
import os
import socket
import statistics
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import harness

SERVERS = {
    "transformers": ["-m", "transformers.cli.transformers", "serve"],
    "transformers-batching": ["-m", "transformers.cli.transformers", "serve", "--continuous-batching"],
    "oslo": ["-m", "oslo", "serve"],
}
TOPICS = ("harbours", "glaciers", "bridges", "bees", "maps", "bread", "trains", "clocks")
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextmanager
def started(side: str, options: argparse.Namespace) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = [
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "--dtype",
        str(harness.DTYPES[options.dtype]).partition(".")[2],
    ]
    variables = {"OMP_NUM_THREADS": str(options.threads), **(harness.KEPT_HEAP if options.kept_heap else {})}
    variables |= {"CUDA_VISIBLE_DEVICES": ""} if options.device == "cpu" else {}
    command = [sys.executable, *SERVERS[side], options.model, *flags]
    with subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.DEVNULL) as process:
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


def answer(url: str, client: int, options: argparse.Namespace) -> int:
    """Streams one, and returns its number of tokens."""
    question = f"Write a long essay about the history of {TOPICS[client % len(TOPICS)]}."
    asked = {"model": options.model, "messages": [{"role": "user", "content": question}], "temperature": 0}
    asked |= {"max_tokens": options.new_tokens, "stream": True, "stream_options": {"include_usage": True}}
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/v1/chat/completions", json.dumps(asked).encode(), headers)
    with _DIRECT.open(request, timeout=600) as response:
        chunks = [json.loads(line[5:]) for line in response if line.startswith(b"data: {")]
    return next(chunk["usage"]["completion_tokens"] for chunk in reversed(chunks) if chunk.get("usage"))


def rate(url: str, clients: int, options: argparse.Namespace) -> float:
    with ThreadPoolExecutor(clients) as threads:
        began = time.perf_counter()
        tokens = sum(threads.map(lambda client: answer(url, client, options), range(clients)))
        return tokens / (time.perf_counter() - began)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="with a chat template")
    parser.add_argument("--new-tokens", type=int, default=128, help="in an answer, at most")
    parser.add_argument("--clients", type=int, default=8, help="at once, besides the run with one")
    parser.add_argument("--sides", nargs="+", default=["transformers", "oslo"], choices=SERVERS)
    options = parser.parse_args()
    cases = [(side, clients) for clients in (1, options.clients) for side in options.sides]
    with ExitStack() as stack:
        urls = {side: stack.enter_context(started(side, options)) for side in options.sides}
        for url in [*urls.values()] * options.warm_up:
            rate(url, 1, options)
        rounds = [{case: rate(urls[case[0]], case[1], options) for case in cases} for _ in range(options.rounds)]
    rows = {
        f"{side}, {clients} at once": {
            "tokens/s": statistics.median(rates[side, clients] for rates in rounds),
            "speed": statistics.median(rates[side, clients] / rates[options.sides[0], clients] for rates in rounds),
            "over one client": statistics.median(rates[side, clients] / rates[side, 1] for rates in rounds),
        }
        for side, clients in cases
    }
    harness.report(__file__, options, rows, {"tokens/s": "{:.1f}", "speed": "{:.2f}x", "over one client": "{:.2f}x"})


if __name__ == "__main__":
    main()
