"""Starts ranks on this machine, for commands that need several."""

import os
import tempfile
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException, spawn

from oslo.distributed import startup


def is_launched() -> bool:
    """Whether a launcher such as torchrun started this process as a rank."""
    return "WORLD_SIZE" in os.environ


def run_on_ranks(size: int, function: Callable[..., None], *arguments: Any) -> None:
    """Calls the function in `size` new processes, joined in a group. If one fails, ends the others and raises."""
    # They meet through a file, so no port has to be chosen or opened for it.
    with tempfile.TemporaryDirectory(prefix="oslo-") as folder:
        try:
            spawn(_rank, (size, folder, function, arguments), nprocs=size)
        except (ProcessRaisedException, ProcessExitedException) as error:
            raise ChildProcessError(f"Rank {error.error_index} failed: {str(error).strip()}") from None


def join(rank: int, size: int, folder: str) -> None:
    """Makes this process a rank of the group that meets in the folder."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // size))
    startup.start(timedelta(minutes=10), dist.FileStore(os.path.join(folder, "store"), size))


def _rank(rank: int, size: int, folder: str, function: Callable[..., None], arguments: tuple[Any, ...]) -> None:
    join(rank, size, folder)
    function(*arguments)
    dist.barrier()
    dist.destroy_process_group()
