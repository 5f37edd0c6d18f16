"""What each rank of `oslo run` does: joins the others, and runs the program with the drop-ins."""

import os
import random
import secrets
import sys
from datetime import timedelta
from types import TracebackType

import numpy as np
import torch
import torch.distributed as dist

from oslo.distributed import startup
from oslo.distributed.once import is_first_to_say, warn_once_for_job
from oslo.imports import importing_libraries
from oslo.progress import announce
from oslo.running import processes
from oslo.running.program import Program, programs_own
from oslo.workers.launch import is_launched, join

# The Trainer's own `ddp_timeout`, since a script's first rank may prepare the data while the others wait.
_TIMEOUT = timedelta(minutes=30)


def main(program: Program, layout: dict[str, object]) -> None:
    """The whole life of a rank's process. What the program raises goes on to the interpreter."""
    _join()
    announce(f"Running {program.target}")
    try:
        run(program, layout)
    except SystemExit as request:
        if request.code not in (0, None) and not _is_first_to_fail() and not isinstance(request.code, int):
            raise SystemExit(1) from None  # without the message
        raise
    except BaseException:
        _shorten_traceback(_is_first_to_fail())
        raise


def run(program: Program, layout: dict[str, object]) -> None:
    """Runs the program on a rank that has joined its group. Call it on every rank."""
    device = startup.start(_TIMEOUT)
    if device.type == "cpu":
        os.environ["ACCELERATE_USE_CPU"] = "true"  # or the script would see every rank as the main process
    os.environ.setdefault("OMP_NUM_THREADS", str(torch.get_num_threads()))  # or accelerate would choose, and warn
    if dist.get_rank() > 0:
        for name in ("HF_HUB_DISABLE_PROGRESS_BARS", "HF_DATASETS_DISABLE_PROGRESS_BARS"):
            os.environ.setdefault(name, "1")
    warn_once_for_job()
    with importing_libraries():
        from oslo.running import drop_ins  # the libraries read those variables as they are imported

    with drop_ins.in_place(layout, device):
        warn_once_for_job()  # with the libraries' log handlers
        _share_seeds()
        program.run()


def _join() -> None:
    usual_hook = sys.excepthook
    if (folder := processes.meeting_place()) is not None:
        join(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), folder, _TIMEOUT.total_seconds())
    elif not is_launched():
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_WORLD_SIZE="1")
    startup.start(_TIMEOUT)
    sys.excepthook = usual_hook  # torch's begins each line with the rank


def _share_seeds() -> None:
    """A script that sets no seed must still shuffle and split its data alike on every rank."""
    seeds = [secrets.randbits(32)]
    dist.broadcast_object_list(seeds)
    random.seed(seeds[0])
    np.random.seed(seeds[0])
    torch.manual_seed(seeds[0])


def _is_first_to_fail() -> bool:
    """Once the program has ended its group, no rank can know."""
    return not dist.is_initialized() or is_first_to_say("the job has failed")


def _shorten_traceback(is_first: bool) -> None:
    """The first rank to fail shows the program's own frames. The others fail alike, or because it has gone."""
    show = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        if is_first:
            own = programs_own(traceback)
            show(kind, error.with_traceback(own), own)

    sys.excepthook = hook
