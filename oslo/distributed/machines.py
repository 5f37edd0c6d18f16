"""Work that has no time limit, such as a download, done by one rank of each machine while the others wait."""

import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

from oslo.distributed.axis import Axis
from oslo.distributed.collectives import all_gather_objects, failing_together

Result = TypeVar("Result")

_SECONDS_BETWEEN_REPORTS = 0.1


def patiently(work: Callable[[], Result], world: Axis) -> Result:
    """Does this rank's work, which must not communicate, and waits for the others' for however long it takes.

    The work runs on a thread while the ranks report to each other, so only a rank that has died meets the timeout.
    If any rank's work raises, all ranks do.
    """
    if world.size == 1:
        return work()
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="oslo-download", daemon=True).start()  # an executor's would hold up the exit
    while True:
        wait([future], _SECONDS_BETWEEN_REPORTS)
        is_done = future.done()
        with failing_together(world):
            if is_done:
                future.result()
        if all(all_gather_objects(is_done, world)):
            return future.result()


def once_on_each_machine(work: Callable[[], object], world: Axis) -> None:
    """As `patiently`, where only the first rank of each machine works."""
    machines = all_gather_objects(socket.gethostname(), world)
    is_first = machines.index(machines[world.rank]) == world.rank
    patiently(work if is_first else lambda: None, world)
