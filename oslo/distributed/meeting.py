"""The small exchange between hosts with which ranks begin whatever they must do together.

Its message has one size whatever the purpose. So ranks that have come for different things still meet, and all raise,
where two different collectives would hang or abort.
"""

from collections.abc import Collection, Sequence
from enum import Enum

import torch

from oslo.distributed.axis import Axis
from oslo.distributed.collectives import all_gather_among, failing_together

_MOST_NUMBERS = 12


class Purpose(Enum):
    CALL = "calling the model"
    NORM = "taking the gradients' norm"
    SCALING = "scaling gradients after measuring their own slices"
    OVERFLOW = "checking the gradients for an overflow"


_PURPOSES = list(Purpose)


def meet(
    axis: Axis,
    purpose: Purpose,
    numbers: Sequence[int] = (),
    fault: Exception | None = None,
    absent: Collection[int] = (),
) -> list[list[int]]:
    """Returns the numbers of each rank that takes part.

    Args:
        fault: is raised on every rank.
        absent: the ranks in the world that are known not to come. With any, there must be no fault.
    """
    padding = [0] * (_MOST_NUMBERS - len(numbers))
    message = torch.tensor([_PURPOSES.index(purpose), fault is not None, *numbers, *padding], device="cpu")
    messages = all_gather_among(message, axis, absent).tolist()
    if len(purposes := sorted({other[0] for other in messages})) > 1:
        first, second = (_PURPOSES[index].value for index in purposes[:2])
        raise RuntimeError(
            f"Ranks {list(axis.ranks)} hold parts of one model, but some are {first} and others are {second}. Do the "
            "same on every rank, and clip with clip_grad_norm_ on all the model's parameters."
        )
    if any(other[1] for other in messages):
        with failing_together(axis):
            if fault is not None:
                raise fault
    return [other[2 : 2 + len(numbers)] for other in messages]
