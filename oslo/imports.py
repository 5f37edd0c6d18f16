"""Imports the large libraries without the garbage collector, in commands, the server and its workers."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_MANY_MODULES = 100


@contextmanager
def importing_libraries() -> Iterator[None]:
    """No collection runs in the body, and no later one looks at what it has imported.

    torch and transformers make about a million objects that all stay. Looking through them takes two seconds as they
    are imported, and as much again when the process ends.
    """
    was_enabled = gc.isenabled()
    modules = len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) - modules > _MANY_MODULES:  # or the process has had them, and may have data of its own
            gc.freeze()
        if was_enabled:
            gc.enable()
