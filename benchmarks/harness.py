"""Runs the sides of a comparison in turn, so that each meets the same state of the machine."""

import argparse
import json
import multiprocessing
import os
import platform
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib import metadata
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

# With these, glibc keeps freed memory instead of handing it back, so fresh tensors cost no page faults.
KEPT_HEAP = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

Run = Callable[[], dict[str, float]]  # does the work once, and returns figures of its own


@dataclass(frozen=True)
class Side:
    name: str
    prepare: Callable[[torch.device], Run]  # called once, in each of the side's own processes
    ranks: int = 1


def parser(description: str | None) -> argparse.ArgumentParser:
    found = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    found.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", choices=["cpu", "cuda"])
    found.add_argument("--dtype", default="bf16", choices=DTYPES)
    found.add_argument("--threads", type=int, default=torch.get_num_threads(), help="for a side, over all its ranks")
    found.add_argument("--warm-up", type=int, default=2, help="runs of each side before the timed ones")
    found.add_argument("--rounds", type=int, default=5, help="timed runs of each side")
    found.add_argument("--kept-heap", action="store_true", help="make malloc keep freed memory, on every side")
    found.add_argument("--fork", action="store_true", help="start sides sooner, from shared imports; blurs memory")
    found.add_argument("--json", type=Path, help="where to write the figures; None is outputs/benchmarks")
    return found


def restart_if_kept_heap(options: argparse.Namespace) -> None:
    """For a benchmark that runs its sides in its own process, since glibc reads those settings as a process starts."""
    if options.kept_heap and not KEPT_HEAP.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | KEPT_HEAP)


def timed(function: Callable[[], Any], device: torch.device) -> tuple[float, Any]:
    synchronize = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    synchronize()
    started = time.perf_counter()
    result = function()
    synchronize()
    return time.perf_counter() - started, result


def _serve(side: Side, rank: int, store: str, options: argparse.Namespace, connection: Connection) -> None:
    torch.set_num_threads(max(1, options.threads // side.ranks))
    device = torch.device("cuda", rank) if options.device == "cuda" else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if side.ranks > 1:
        size = str(side.ranks)
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=size, LOCAL_WORLD_SIZE=size, LOCAL_SIZE=size)
        backend = dist.get_default_backend_for_device(device)
        dist.init_process_group(backend, store=dist.FileStore(store, side.ranks), rank=rank, world_size=side.ranks)
    run = side.prepare(device)
    while connection.recv():
        seconds, figures = timed(run, device)
        connection.send({"seconds": seconds, **figures})


@contextmanager
def _started(side: Side, options: argparse.Namespace) -> Iterator[Run]:
    context: Any = multiprocessing.get_context("forkserver" if options.fork else "spawn")
    context.set_forkserver_preload(["deepspeed", "oslo.training.trainer"])
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        connections = []
        for rank in range(side.ranks):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(side, rank, f"{folder}/store", options, theirs))
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
            theirs.close()
            connections.append(ours)

        def run() -> dict[str, float]:
            try:
                for connection in connections:
                    connection.send(True)
                ranks = [connection.recv() for connection in connections]
            except (EOFError, ConnectionError):
                raise SystemExit(f"{side.name} failed; its error is above.") from None
            return {name: max(figures[name] for figures in ranks) for name in ranks[0]}

        yield run


def compare(sides: Sequence[Side], options: argparse.Namespace) -> dict[str, dict[str, float]]:
    """Each side's median figures, and `speed`: the median over rounds of the first side's time over its own."""
    if options.kept_heap:
        os.environ.update(KEPT_HEAP)
    rounds: dict[str, list[dict[str, float]]] = {side.name: [] for side in sides}
    with ExitStack() as stack:
        runs = {}
        for side in sides:
            runs[side.name] = stack.enter_context(_started(side, options))
            for _ in range(options.warm_up):
                runs[side.name]()
        for _ in range(options.rounds):
            for name, run in runs.items():
                rounds[name].append(run())
                rounds[name][-1]["speed"] = rounds[sides[0].name][-1]["seconds"] / rounds[name][-1]["seconds"]
    return {
        name: {key: statistics.median(figures[key] for figures in results) for key in results[0]}
        for name, results in rounds.items()
    }


def _hardware(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    lines = Path("/proc/cpuinfo").read_text().splitlines() if platform.system() == "Linux" else []
    name = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())
    return f"{name}, {torch.backends.cpu.get_cpu_capability()}"


def report(
    script: str, options: argparse.Namespace, rows: dict[str, dict[str, float]], formats: dict[str, str]
) -> None:
    """Prints the figures named in `formats` as a table, and writes them all as JSON."""
    settings = {name: value for name, value in vars(options).items() if name != "json"}
    hardware = _hardware(options.device)
    print(f"\n{hardware}; " + ", ".join(f"{name}={value}" for name, value in settings.items()))
    table = [["", *formats]]
    for name, row in rows.items():
        table.append([name, *(form.format(row[key]) if key in row else "" for key, form in formats.items())])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for name, *cells in table:
        print(name.ljust(widths[0]), *map(str.rjust, cells, widths[1:]), sep="   ")

    path = options.json or Path("outputs/benchmarks", f"{Path(script).stem}.json")
    path.parent.mkdir(parents=True, exist_ok=True)
    versions = {found.name: found.version for found in metadata.distributions() if found.name in _PACKAGES}
    run = {"benchmark": Path(script).stem, "hardware": hardware, "versions": versions, "settings": settings}
    path.write_text(json.dumps(run | {"formats": formats, "rows": rows}, indent=1))


_PACKAGES = ("torch", "transformers", "deepspeed", "liger_kernel", "oslo-parallel")
