"""Opens a source's weights, after filling the Hub's cache with all that loading it will read.

A download has no time limit. One rank of each machine does it while the others wait.
"""

import os
import socket
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from functools import partial
from typing import Any, TypeVar

from transformers import PreTrainedConfig

from oslo.checkpoint.hub import commit_of, pinned
from oslo.checkpoint.reader import Reader
from oslo.checkpoint.source import open_weights
from oslo.distributed.axis import Axis
from oslo.distributed.collectives import all_gather_objects, failing_together
from oslo.modeling.configs import LoadOptions, asked_config, read_generation_config

Result = TypeVar("Result")

_SECONDS_BETWEEN_REPORTS = 0.1


def download(source: str, arguments: Mapping[str, Any]) -> None:
    """For a process that is about to start ranks. `arguments` are those of `from_pretrained_with_parallel`."""
    options = LoadOptions.take_from(dict(arguments))
    options.hub = pinned(source, options.hub)
    _open(source, options, asked_config(source, options, {})[0])


def open_together(source: str, options: LoadOptions, config: PreTrainedConfig, world: Axis) -> Reader:
    """The source's weights, which the first rank of each machine downloads. Call it on every rank."""
    if os.path.exists(source):
        with failing_together(world):
            return open_weights(source, options.hub, options.variant, options.use_safetensors, config)
    commits = set(all_gather_objects(commit_of(options.hub), world)) - {None}
    if len(commits) > 1:
        raise OSError(
            f"The ranks have found different commits of {source}: {' and '.join(sorted(commits))}. "
            "Pass one of them as revision."
        )
    once_on_each_machine(partial(_open, source, options, config), world)
    return patiently(partial(_open, source, options, config), world)  # containers of one machine may share no cache


def _open(source: str, options: LoadOptions, config: PreTrainedConfig) -> Reader:
    read_generation_config(source, options, {})
    return open_weights(source, options.hub, options.variant, options.use_safetensors, config)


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
