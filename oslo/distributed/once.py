"""Shows each warning once for the job. The first rank to give it does, so one that only a later stage gives is kept."""

import functools
import hashlib
import logging
import os
import sys
import warnings
from typing import TextIO

import torch.distributed as dist

from oslo.compat.job_store import job_store

# The root, and the libraries whose loggers have handlers of their own.
_LOGGERS = ("", "transformers", "datasets", "huggingface_hub")


def is_first_to_say(message: str) -> bool:
    """Whether no other rank has asked about this message before this one. It waits for none of them."""
    if not dist.is_initialized():
        return os.environ.get("RANK", "0") == "0"
    if dist.get_world_size() == 1:
        return True
    key, rank = f"oslo/said/{hashlib.sha256(message.encode(errors='replace')).hexdigest()}", str(dist.get_rank())
    try:
        return job_store().compare_set(key, "", rank) == rank.encode()
    except RuntimeError:  # the process that kept the store has ended
        return True


class _Speaker:
    """Filters this process's warnings and log records."""

    def __init__(self) -> None:
        self._process = os.getpid()
        self._show = warnings.showwarning
        self._is_first = functools.lru_cache(maxsize=1024)(is_first_to_say)

    def _says(self, message: str) -> bool:
        if os.getpid() != self._process:  # a data loader's worker must not use the connection that it has inherited
            return os.environ.get("RANK", "0") == "0"
        return self._is_first(message)

    def show_warning(
        self,
        message: Warning | str,
        category: type[Warning],
        filename: str,
        lineno: int,
        file: TextIO | None = None,
        line: str | None = None,
    ) -> None:
        if self._says(str(message)):
            self._show(message, category, filename, lineno, file, line)

    def filter(self, record: logging.LogRecord) -> bool:
        return record.levelno != logging.WARNING or self._says(f"{record.msg} {record.args}")


def _is_deepspeed_imported(record: logging.LogRecord) -> bool:
    """accelerate imports it wherever it is installed, to unwrap any model. What it says then concerns no one."""
    return hasattr(sys.modules.get("deepspeed"), "initialize")


@functools.cache
def _speaker() -> _Speaker:
    speaker = _Speaker()
    warnings.showwarning = speaker.show_warning
    # Its handler comes only with its import.
    logging.getLogger("DeepSpeed").addFilter(_is_deepspeed_imported)
    logging.getLogger("DeepSpeed").addFilter(speaker)
    return speaker


def warn_once_for_job() -> None:
    """Holds from now on, for Python's warnings and for the log handlers that exist now. Call it on every rank."""
    speaker = _speaker()
    for handler in (logging.lastResort, *(one for name in _LOGGERS for one in logging.getLogger(name).handlers)):
        if handler is not None:
            handler.addFilter(speaker)
