"""Starts a command once for each rank, and stands for them all: it takes their signals, and ends as they do."""

import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import NoReturn

_MEETING_PLACE = "OSLO_RUN_FOLDER"  # the variable by which a rank learns of the folder in which the ranks meet
_PASSED_ON = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_PATIENCE = 15.0  # seconds that the other ranks have to end by themselves once one has failed, and again after SIGTERM
_POLL = 0.05  # seconds


def meeting_place() -> str | None:
    """For a process that `run_ranks` has started, which from now on ends with its parent. None for any other."""
    folder = os.environ.pop(_MEETING_PLACE, None)
    if folder is not None:
        threading.Thread(target=_end_with_parent, args=(os.getppid(), folder), daemon=True).start()
    return folder


def _end_with_parent(parent: int, folder: str) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    shutil.rmtree(folder, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)  # this rank's own group, which has its data loader's workers


def run_ranks(command: Sequence[str], size: int) -> NoReturn:
    """Ends this process with the status of the first rank that fails, or by the signal that has ended that rank."""
    if os.name != "posix":
        raise OSError("oslo run starts ranks on Linux and macOS. Elsewhere use `torchrun -m oslo run ...`.")
    with tempfile.TemporaryDirectory(prefix="oslo-") as folder, ExitStack() as stack:
        ranks: list[subprocess.Popen[bytes]] = []
        received: list[int] = []

        def pass_on(number: int, frame: object) -> None:
            received.append(number)
            _send(ranks, number)

        for number in (getattr(signal, name) for name in _PASSED_ON):
            if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
                stack.callback(signal.signal, number, signal.signal(number, pass_on))
        stack.callback(_kill, ranks)
        # With one seed for hashes, a set of strings has the same order on every rank.
        shared = {"PYTHONHASHSEED": str(secrets.randbits(32)), **os.environ, _MEETING_PLACE: folder}
        for rank in range(size):
            environment = shared | {"RANK": str(rank), "WORLD_SIZE": str(size)}
            # In a session of its own, a rank gets Ctrl-C once: from this process, and not from the terminal too.
            source = subprocess.DEVNULL if rank else None
            ranks.append(subprocess.Popen(command, stdin=source, env=environment, start_new_session=True))
        status = _wait(ranks, received)
    if status < 0:
        with suppress(OSError):  # SIGKILL has no handler
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    sys.exit(status)


def _wait(ranks: Sequence[subprocess.Popen[bytes]], received: Sequence[int]) -> int:
    """Returns the first status that is not 0, once all have ended or the rest have had their time."""
    while not any(statuses := [rank.poll() for rank in ranks]):
        if None not in statuses:
            return 0
        time.sleep(_POLL)
    # Ranks that have lost a peer fail too, with Python's status for an exception.
    first = min((index for index, status in enumerate(statuses) if status), key=lambda index: statuses[index] == 1)
    status = ranks[first].returncode
    if status < 0 and -status not in received:
        print(f"oslo: rank {first} was ended by {signal.Signals(-status).name}.", file=sys.stderr)
    # After a request to stop, a rank may be saving its work. Whoever has sent that decides how long it may take.
    is_stopping = signal.SIGTERM in received or signal.SIGINT in received
    if not _all_end(ranks, float("inf") if is_stopping else _PATIENCE):
        print(f"oslo: rank {first} has failed, so the others are stopped.", file=sys.stderr)
        _send(ranks, signal.SIGTERM)
        _all_end(ranks, _PATIENCE)
    return status


def _all_end(ranks: Sequence[subprocess.Popen[bytes]], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while None in [rank.poll() for rank in ranks]:
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL)
    return True


def _send(ranks: Sequence[subprocess.Popen[bytes]], number: int) -> None:
    for rank in ranks:
        rank.send_signal(number)


def _kill(ranks: Sequence[subprocess.Popen[bytes]]) -> None:
    for rank in ranks:
        if rank.poll() is None:
            os.killpg(rank.pid, signal.SIGKILL)
            rank.wait()
