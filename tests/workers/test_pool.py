"""Whatever one rank does, its caller hears at once, and the next call has ranks that work."""

import os
import sys

import pytest
import torch.distributed as dist

from oslo.workers.pool import Pool, RankError


def while_the_other_waits(mistake, *args):
    if dist.get_rank() == 1:
        mistake(*args)
    dist.barrier()


def test_a_failure_of_one_rank_names_its_cause_and_the_ranks_start_again():
    with Pool(2, timeout=120) as pool:
        with pytest.raises(RankError, match=r"On worker 1:\nTraceback") as caught:
            pool.run(while_the_other_waits, int, "x")
        assert caught.value.summary.startswith("ValueError: invalid literal") and not pool.group.is_running
        with pytest.raises(RankError, match="SystemExit: 3"):
            pool.run(while_the_other_waits, sys.exit, 3)
        with pytest.raises(RankError, match="ended with status 4"):
            pool.run(os._exit, 4)
        assert pool.run(dist.get_rank) == [0, 1]
