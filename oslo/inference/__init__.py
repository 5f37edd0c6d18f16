"""Continuous batching over a paged cache: the scheduler, the runners and sampling.

`scheduler.py` chooses each step, and `engine.py` runs it. `local.py` does both for a model in the caller's process, and
`remote.py` for one on a group of workers.
"""
