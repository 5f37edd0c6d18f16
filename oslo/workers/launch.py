"""Starts ranks on this machine, for commands that need several."""

import os
import signal
import tempfile
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException, spawn

from oslo.compat.fields import overriding
from oslo.distributed import startup
from oslo.workers.signals import INTERRUPTED, TERMINATED, exit_for, on_stop_request, strongest

TIMEOUT = 600  # seconds, as for a model's own groups


def is_launched() -> bool:
    """Whether a launcher such as torchrun started this process as a rank."""
    return "WORLD_SIZE" in os.environ


def run_on_ranks(size: int, function: Callable[..., None], *arguments: Any, timeout: float = TIMEOUT) -> None:
    """Calls the function in `size` new processes, joined in a group. If one fails, ends the others and raises.

    SIGTERM and Ctrl-C are passed on to the ranks, and this process ends when they have. A second Ctrl-C kills them.
    A rank waits `timeout` seconds for the others, in any collective of that group.
    """
    # They meet through a file, so no port has to be chosen or opened for it.
    with tempfile.TemporaryDirectory(prefix="oslo-") as folder:
        # torch picks a temporary file for each rank's traceback, which the rank writes and this process unpickles.
        with overriding(tempfile, tempdir=folder):
            ranks: Any = spawn(_rank, (size, folder, timeout, function, arguments), nprocs=size, join=False)

        def pass_on() -> None:
            # Always as SIGTERM: a terminal sends Ctrl-C to the ranks too, and a second one would cut their save short.
            for process in ranks.processes:
                process.terminate()

        try:
            with on_stop_request(pass_on) as received:
                while not ranks.join():
                    pass
        except KeyboardInterrupt:
            for process in ranks.processes:
                process.kill()
                process.join()
            raise
        except (ProcessRaisedException, ProcessExitedException) as error:
            if isinstance(error, ProcessExitedException):
                if received:
                    raise exit_for(strongest(received)) from None
                if error.exit_code in (TERMINATED, INTERRUPTED):  # the signal went to a rank
                    raise exit_for(signal.SIGTERM if error.exit_code == TERMINATED else signal.SIGINT) from None
            mistake = Path(folder, f"mistake-{error.error_index}")
            if mistake.is_file():
                raise ChildProcessError(mistake.read_text(encoding="utf-8")) from None
            raise ChildProcessError(f"Rank {error.error_index} failed: {str(error).strip()}") from None


def join(rank: int, size: int, folder: str, timeout: float = TIMEOUT) -> None:
    """Makes this process a rank of the group that meets in the folder. Its sockets are on loopback."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    os.environ.update(startup.LOOPBACK)  # whatever interface the environment names for jobs on several machines
    if os.environ.get("OSLO_SHARE_GPUS") == "1":
        os.environ.update(_sharing_gpus(rank, size, torch.cuda.device_count()))
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // size))
    startup.start(timedelta(seconds=timeout), dist.FileStore(os.path.join(folder, "store"), size))


def _sharing_gpus(rank: int, size: int, gpus: int) -> dict[str, str]:
    """The variables with which more ranks than GPUs take turns on them. That is slow, and only for checking results.

    NCCL refuses two ranks of one host on one GPU. So each rank poses as a host of its own, and they talk by loopback.
    """
    if not 0 < gpus < size:
        return {}
    as_own_host = {"NCCL_HOSTID": f"rank{rank}", "NCCL_NET": "Socket"}
    return {"LOCAL_RANK": str(rank % gpus), "LOCAL_WORLD_SIZE": "1", **as_own_host}


def _rank(
    rank: int, size: int, folder: str, timeout: float, function: Callable[..., None], arguments: tuple[Any, ...]
) -> None:
    """One rank of `run_on_ranks`. It leaves the message of a user's mistake in a file, for the parent to show."""
    try:
        join(rank, size, folder, timeout)
        function(*arguments)
    except KeyboardInterrupt:  # which torch's launcher would take for success
        raise SystemExit(INTERRUPTED) from None
    except (ValueError, OSError, FloatingPointError) as error:  # whose message says it all
        Path(folder, f"mistake-{rank}").write_text(str(error), encoding="utf-8")
        raise
    dist.barrier()
    dist.destroy_process_group()
