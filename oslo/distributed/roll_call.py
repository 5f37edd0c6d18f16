"""Finds out whether other ranks have reached the same point, without a collective that would hang if they have not."""

import time
from collections.abc import Sequence

import torch.distributed as dist

from oslo.distributed.mesh import Mesh

_POLL_SECONDS = 0.01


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
