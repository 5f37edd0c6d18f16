"""Continuous batching over a paged cache: the scheduler, the runners and sampling.

`scheduler.py` chooses each step, and `engine.py` runs it on a model in this process. `remote.py` does both for a model
on a group of workers.
"""
