"""Rank processes that run what they are handed.

`launch.py` starts ranks for one job, as torchrun would. `pool.py` keeps them from one call to the next, for checks.
`group.py` keeps them in the background of any program, for deployed models: `rank.py` is what each runs, and
`dispatcher.py` lets several threads share them.
"""
