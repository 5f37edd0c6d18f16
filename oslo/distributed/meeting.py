"""How ranks find out that the others have come for the same thing, without a collective that would hang if not.

`meet` is the small exchange between hosts with which ranks begin whatever they must do together. Its message has one
size whatever the purpose. So ranks that have come for different things still meet, and all raise, where two different
collectives would hang or abort. `absent_ranks` is for when some may not come at all.
"""

import time
from collections.abc import Collection, Sequence
from enum import Enum

import torch
import torch.distributed as dist

from oslo.distributed.axis import Axis
from oslo.distributed.collectives import all_gather_among, failing_together
from oslo.distributed.mesh import Mesh

_MOST_NUMBERS = 12
_POLL_SECONDS = 0.01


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


def absent_ranks(mesh: Mesh, purpose: str, ranks: Sequence[int], patience: float) -> list[int]:
    """Waits until all of `ranks` have made this call, or until one that has made it has waited `patience` seconds.

    The ranks meet in the process group's store. `purpose` keeps roll calls at different points apart.

    Returns:
        The ranks that did not come. All that came get the same list.
    """
    if len(ranks) == 1:
        return []
    # The rounds are counted in the store, where a rank that missed one finds the count too.
    store = dist.PrefixStore(f"oslo/{purpose}/{ranks[0]}", mesh.world.group.get_group_store())
    turn = store.compare_set("turn", "", "0").decode()
    verdict = f"{turn}/absent"  # the key of the answer, which the first rank to stop waiting writes
    deadline = time.monotonic() + patience
    store.set(f"{turn}/{mesh.world.rank}", "here")
    is_last = store.add(f"{turn}/count", 1) == len(ranks)
    while not (is_last or store.check([verdict])) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    if not store.check([verdict]):
        absent = [] if is_last else [rank for rank in ranks if not store.check([f"{turn}/{rank}"])]
        # The first word keeps the value from being empty, which the store takes for unset.
        store.compare_set(verdict, "", " ".join(map(str, ["ranks:", *absent])))
    store.compare_set("turn", turn, str(int(turn) + 1))
    return [int(rank) for rank in store.get(verdict).split()[1:]]
