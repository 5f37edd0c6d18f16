"""Every use of Triton's private attributes. Importing this file imports Triton."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from triton.runtime.autotuner import Autotuner

from oslo.compat.fields import overriding


@contextmanager
def without_tuning() -> Iterator[None]:
    """In the body a kernel compiles only the first of its variants, which are often dozens. That choice is not kept."""
    prune = Autotuner.prune_configs
    earlier_choices: dict[Any, dict[Any, Any]] = {}

    def first_variant(tuner: Any, arguments: dict[str, Any]) -> list[Any]:
        earlier_choices.setdefault(tuner, dict(tuner.cache))
        return prune(tuner, arguments)[:1]

    try:
        with overriding(Autotuner, prune_configs=first_variant):
            yield
    finally:
        for tuner, choices in earlier_choices.items():
            tuner.cache = choices
