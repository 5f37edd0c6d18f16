"""A replica's first rank alone has environments and calls tools. The others take part in the turns that it asks for."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist

from oslo.distributed.axis import Axis

Value = TypeVar("Value")
Turn = Callable[..., Any]  # TRL's method that generates for some prompts


class AbsentEnvironment:
    """Stands for an environment on the other ranks. Their prompts get its observation from the first."""

    def reset(self, **_: Any) -> None:
        pass


class _NextTurn(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def from_first_rank(value: Value, replica: Axis) -> Value:
    values = [value]
    if replica.size > 1:
        dist.broadcast_object_list(values, replica.ranks[0], group=replica.group)
    return values[0]


def led_by_first_rank(loop: Callable[[Turn], Any], turn: Turn, replica: Axis) -> Any:
    """Runs `loop`, TRL's over tools and turns, on the first rank. Every rank returns its result."""
    if replica.rank > 0:
        message: Any
        while isinstance(message := from_first_rank(None, replica), _NextTurn):
            turn(*message.args, **message.kwargs)
        return message

    def announced(*args: Any, **kwargs: Any) -> Any:
        from_first_rank(_NextTurn(args, kwargs), replica)
        return turn(*args, **kwargs)

    return from_first_rank(loop(announced), replica)
