"""What each rank of a `Group` runs: the calls that come over its connection, until its parent ends."""

import os
import pickle
import shutil
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection
from typing import Any

from oslo.imports import importing_libraries

DONE, FAILED, BROKEN, QUESTION = range(4)  # the kinds of reply; after BROKEN, the ranks cannot go on together

_parent: list[Connection] = []


def ask(question: Any) -> Any:
    """For a function that is running on a rank: the answer of the `on_question` that it was run with."""
    _parent[0].send_bytes(pickle.dumps((QUESTION, question)))
    return pickle.loads(_parent[0].recv_bytes())


def _leave(folder: str) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)  # at once, even from inside a collective


def _end_with_parent(parent: int, folder: str) -> None:
    """Ends this rank with its parent. The socket cannot: a fork keeps it open, and a busy rank does not read it."""
    while os.getppid() == parent:
        time.sleep(0.1)
    _leave(folder)


def _failure(error: BaseException) -> bytes:
    """The reply for a call that raised. What cannot be pickled, or would end the parent, becomes a RuntimeError."""
    import torch

    is_fatal = isinstance(error, torch.distributed.DistError | torch.AcceleratorError) or "/gloo/" in str(error)
    details = traceback.format_exc()
    try:
        can_be_sent = isinstance(pickle.loads(pickle.dumps(error)), Exception)
    except Exception:
        can_be_sent = False
    if not can_be_sent:
        error = RuntimeError(f"{type(error).__name__}: {error}")
    return pickle.dumps((BROKEN if is_fatal else FAILED, (error, details)))


def serve(connection: Connection, rank: int, size: int, folder: str) -> None:
    """Joins the ranks that meet in the folder, and answers each call."""
    from oslo.workers.launch import join  # only now, so that `main` watches the parent while torch loads

    _parent.append(connection)
    has_joined = False
    try:
        while True:
            message = connection.recv_bytes()
            try:
                if not has_joined:
                    join(rank, size, folder)
                    has_joined = True
                with importing_libraries():  # those that the function needs
                    function, arguments = pickle.loads(message)
                reply = pickle.dumps((DONE, function(*arguments)))
            except BaseException as error:
                reply = _failure(error)
            connection.send_bytes(reply)
            message = reply = arguments = b""  # which may be large
    except (EOFError, ConnectionError):
        _leave(folder)


def main() -> None:
    """The program of a rank that is a new interpreter."""
    descriptor, parent, rank, size = map(int, sys.argv[1:5])
    folder = sys.argv[5]
    threading.Thread(target=_end_with_parent, args=(parent, folder), daemon=True).start()
    os.set_inheritable(descriptor, False)
    with importing_libraries():
        from oslo.distributed.once import warn_once_for_job  # which loads torch

    warn_once_for_job()
    serve(Connection(descriptor), rank, size, folder)
