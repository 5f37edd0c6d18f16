"""Pools of rank processes that stay alive across tests, and ranks for one job."""

import gc
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager

import psutil

from oslo.distributed.once import warn_once_for_job
from oslo.workers.launch import join
from oslo.workers.pool import CONTEXT, Pool

if os.environ.get("OSLO_TEST_DEVICE") != "cuda":  # DeepSpeed's import may start CUDA, which a fork then could not use
    CONTEXT.set_forkserver_preload(["tests.support.preload"])
TIMEOUT = 240


@contextmanager
def job(size, function, *args):
    """Ranks with no launcher to watch them, each of which calls the function once and exits. Yields the processes."""
    with tempfile.TemporaryDirectory() as folder:
        calls = [(rank, size, folder, function, args) for rank in range(size)]
        processes = [CONTEXT.Process(target=_call_once, args=call, daemon=True) for call in calls]
        for process in processes:
            process.start()
        try:
            yield processes
        finally:
            for process in processes:
                process.kill()
                process.join()


def _call_once(rank, size, folder, function, args):
    join(rank, size, folder)
    function(*args)


def in_new_process(function, *args):
    """With no process group."""
    with ProcessPoolExecutor(1, CONTEXT) as process:
        return process.submit(function, *args).result(TIMEOUT)


def _call_and_tidy(function, /, *args, **kwargs):
    """DeepSpeed's engines leak, and it collects garbage often. Frozen, what is left slows no later test."""
    warn_once_for_job()  # before a test records warnings, or its first trainer would filter those
    try:
        return function(*args, **kwargs)
    finally:
        gc.collect()
        gc.freeze()


class _PausingPool(Pool):
    """Each gloo group has a thread that wakes every 10 ms. A pool gathers hundreds, which would take half a core."""

    _MOST_THREADS = 600  # in all its ranks; a group has three on each

    def _processes(self):
        return list(map(psutil.Process, self.group.pids)) if self.group.is_running else []

    def run(self, function, /, *args, **kwargs):
        for process in self._processes():
            process.resume()
        return super().run(function, *args, **kwargs)

    def pause(self):
        """Stops the ranks until their next call. If they have too many groups, that call starts new ones."""
        processes = self._processes()
        if sum(process.num_threads() for process in processes) > self._MOST_THREADS:
            self.group.stop()
            return
        for process in processes:
            process.suspend()


class Ranks:
    def __init__(self):
        self._pools = {}

    def pool(self, size):
        return self._pools.setdefault(size, _PausingPool(size, TIMEOUT))

    def pause(self):
        for pool in self._pools.values():
            pool.pause()

    def run(self, size, function, *args, **kwargs):
        """Calls a module-level function on `size` ranks, and returns each rank's result."""
        return self.pool(size).run(_call_and_tidy, function, *args, **kwargs)

    def close(self):
        for pool in self._pools.values():
            pool.group.stop()
