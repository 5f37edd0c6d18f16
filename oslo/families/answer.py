"""A probe's answer: yes, no or unknown.

A trial is a plain function. It says yes by returning, and no through `require`. If it raises anything else, the answer
is unknown. Only a yes is true, so `if answer:` takes the unfused path or refuses for both of the others.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Generic, Literal, ParamSpec, TypeVar

import torch

ProbeArguments = ParamSpec("ProbeArguments")
Finding = TypeVar("Finding")


@dataclass(frozen=True)
class Answer(Generic[Finding]):
    """What a probe found out."""

    kind: Literal["yes", "no", "unknown"]
    reason: str = ""  # for a no or an unknown: a clause that can end a refusal, such as "it is not causal"
    finding: Finding | None = None  # for a yes: what the trial returned, such as a formula

    def __bool__(self) -> bool:
        return self.kind == "yes"


class Mismatch(Exception):
    """Ends a trial with a no. The message is the reason."""


def require(condition: object, otherwise: str) -> None:
    """Ends the trial with a no, for the reason `otherwise`, unless the condition holds."""
    if not condition:
        raise Mismatch(otherwise)


@contextmanager
def must_run(otherwise: str) -> Iterator[None]:
    """Ends the trial with a no, and not an unknown, if the body raises. Want of memory says nothing about a model."""
    try:
        yield
    except (Mismatch, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise Mismatch(otherwise) from error


def ask(
    trial: Callable[ProbeArguments, Finding], *args: ProbeArguments.args, **kwargs: ProbeArguments.kwargs
) -> Answer[Finding]:
    """Runs a trial, and turns the way in which it ends into an answer."""
    try:
        return Answer("yes", finding=trial(*args, **kwargs))
    except Mismatch as mismatch:
        return Answer("no", str(mismatch))
    except Exception as error:
        return Answer("unknown", in_one_line(error))


def in_one_line(error: Exception) -> str:
    """The error's type and message, as a clause with no full stop."""
    return " ".join(f"{type(error).__name__}: {error}".split()).rstrip(".")
