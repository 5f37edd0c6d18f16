"""Pools of rank processes that stay alive across tests."""

import gc
import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from contextlib import contextmanager
from datetime import timedelta
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

from oslo.distributed import startup

# Ranks fork from one process that has done the slow imports.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.support.preload"])
TIMEOUT = 240


def join(rank, size, store):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    torch.set_num_threads(1)
    gc.freeze()  # DeepSpeed collects garbage many times as it starts, and need not look through the imports
    startup.start(timedelta(seconds=TIMEOUT), dist.FileStore(store, size))


def _serve(rank, size, store, connection):
    join(rank, size, store)
    while True:
        try:
            function, args, kwargs = pickle.loads(connection.recv_bytes())
        except EOFError:
            return
        try:
            reply = pickle.dumps((True, function(*args, **kwargs)))
        except BaseException:
            reply = pickle.dumps((False, traceback.format_exc()))
        connection.send_bytes(reply)


@contextmanager
def job(size, function, *args):
    """Ranks with no launcher to watch them, each of which calls the function once and exits. Yields the processes."""
    with tempfile.TemporaryDirectory() as folder:
        calls = [(rank, size, f"{folder}/store", function, args) for rank in range(size)]
        processes = [CONTEXT.Process(target=_call_once, args=call, daemon=True) for call in calls]
        for process in processes:
            process.start()
        try:
            yield processes
        finally:
            for process in processes:
                process.kill()
                process.join()


def _call_once(rank, size, store, function, args):
    join(rank, size, store)
    function(*args)


class _Pool:
    def __init__(self, size):
        self.folder = tempfile.TemporaryDirectory()
        self.connections, self.processes = [], []
        for rank in range(size):
            ours, theirs = CONTEXT.Pipe()
            process = CONTEXT.Process(
                target=_serve, args=(rank, size, f"{self.folder.name}/store", theirs), daemon=True
            )
            process.start()
            theirs.close()
            self.connections.append(ours)
            self.processes.append(process)

    def run(self, *call):
        for connection in self.connections:
            connection.send_bytes(pickle.dumps(call))
        results, deadline = {}, time.monotonic() + TIMEOUT
        while waiting := [connection for connection in self.connections if connection not in results]:
            ready = wait(waiting, deadline - time.monotonic())
            assert ready, f"Ranks {[self.connections.index(connection) for connection in waiting]} hang."
            for connection in ready:
                succeeded, results[connection] = pickle.loads(connection.recv_bytes())
                assert succeeded, f"Rank {self.connections.index(connection)} failed:\n{results[connection]}"
        return [results[connection] for connection in self.connections]

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.folder.cleanup()


class Ranks:
    def __init__(self):
        self._pools = {}

    def run(self, size, function, *args, **kwargs):
        """Calls a module-level function on `size` ranks, and returns each rank's result."""
        if size not in self._pools:
            self._pools[size] = _Pool(size)
        try:
            return self._pools[size].run(function, args, kwargs)
        except BaseException:
            self._pools.pop(size).close()  # the other ranks may be inside a collective
            raise

    def close(self):
        while self._pools:
            self._pools.popitem()[1].close()
