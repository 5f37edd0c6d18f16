"""Starts ranks on this machine, for commands that need several."""

import os
import tempfile
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException, spawn

from oslo.distributed import startup
from oslo.workers.signals import TERMINATED, on_sigterm


def is_launched() -> bool:
    """Whether a launcher such as torchrun started this process as a rank."""
    return "WORLD_SIZE" in os.environ


def run_on_ranks(size: int, function: Callable[..., None], *arguments: Any) -> None:
    """Calls the function in `size` new processes, joined in a group. If one fails, ends the others and raises.

    SIGTERM is passed on to the ranks, and this process then ends when they have.
    """
    # They meet through a file, so no port has to be chosen or opened for it.
    with tempfile.TemporaryDirectory(prefix="oslo-") as folder:
        ranks: Any = spawn(_rank, (size, folder, function, arguments), nprocs=size, join=False)
        try:
            with on_sigterm(lambda: [process.terminate() for process in ranks.processes]) as terminated:
                while not ranks.join():
                    pass
        except (ProcessRaisedException, ProcessExitedException) as error:
            if isinstance(error, ProcessExitedException) and (terminated or error.exit_code == TERMINATED):
                raise SystemExit(TERMINATED) from None
            mistake = Path(folder, f"mistake-{error.error_index}")
            if mistake.is_file():
                raise ChildProcessError(mistake.read_text(encoding="utf-8")) from None
            raise ChildProcessError(f"Rank {error.error_index} failed: {str(error).strip()}") from None


def join(rank: int, size: int, folder: str) -> None:
    """Makes this process a rank of the group that meets in the folder."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // size))
    startup.start(timedelta(minutes=10), dist.FileStore(os.path.join(folder, "store"), size))


def _rank(rank: int, size: int, folder: str, function: Callable[..., None], arguments: tuple[Any, ...]) -> None:
    join(rank, size, folder)
    try:
        function(*arguments)
    except (ValueError, OSError, FloatingPointError) as error:  # whose message says it all
        Path(folder, f"mistake-{rank}").write_text(str(error), encoding="utf-8")
        raise
    dist.barrier()
    dist.destroy_process_group()
