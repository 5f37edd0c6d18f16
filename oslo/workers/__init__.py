"""Rank processes that run what they are handed.

`launch.py` starts ranks for one job, as torchrun would. A `Group` (group.py) keeps them from one call to the next, and
`rank.py` is what each of them runs. `shared_group.py` lets the threads of a program share a group, for deployed models,
and `pool.py` forks one for checks.
"""
