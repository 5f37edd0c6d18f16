"""Who is calling. Engines and scalers do not tell a model that they exist, so the call stack is the only place."""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any


def running(function: str) -> Iterator[dict[str, Any]]:
    """The local variables of the functions of that name that are running on this thread, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name == function:
            yield frame.f_locals
        frame = frame.f_back


def callers(method: str) -> Iterator[Any]:
    """The objects whose method of that name is running on this thread, innermost first."""
    return (variables.get("self") for variables in running(method))
