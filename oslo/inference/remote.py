"""An engine on a group of workers, scheduled from a process that holds no weights.

A caller that has the model in its own process needs none of this: it gives a `Scheduler`'s steps to its engine.
"""

from collections.abc import Sequence

import numpy as np
import torch

from oslo.inference.cache_size import CacheLimits, cache_bytes, size_cache
from oslo.inference.embedding import Embedding, embed
from oslo.inference.engine import InferenceEngine
from oslo.inference.request import Output, Step
from oslo.inference.scheduler import Capacity, Scheduler
from oslo.inference.setup import GenerationConfigs, Prepared, Setup, prepare
from oslo.modeling import hosted
from oslo.workers.group import Group, packed

_STEP_SECONDS = 600


class RemoteEngine:
    """`load` is the packed call with which the group's workers load the model."""

    def __init__(self, group: Group, load: bytes, setup: Setup, max_batch_size: int) -> None:
        self.group = group
        group.setup += [load, packed(_prepare, setup)]
        self._max_batch_size = max_batch_size
        self.scheduler = Scheduler(Capacity(blocks=0), max_batch_size)  # until the workers have a cache

    def start(self) -> tuple[torch.dtype, GenerationConfigs]:
        """Starts the workers, for the first time or again, and returns what they have found of the model."""
        self.scheduler.reset()
        attributes, generation_configs, *_ = self.group.start()
        return attributes["dtype"], generation_configs

    def allocate(self, blocks: int, context: int) -> None:
        """Makes the cache, which a restart then makes again."""
        call = packed(_allocate, blocks, context)
        self.scheduler = Scheduler(self.group.run(call)[0], self._max_batch_size)
        self.group.setup.append(call)

    def step(self) -> list[Output]:
        """Runs the scheduler's next step."""
        of_ranks = self.group.run(packed(_step, self.scheduler.schedule()), timeout=_STEP_SECONDS)
        return [output for outputs in of_ranks for output in outputs]

    def embed(self, work: Embedding) -> np.ndarray:
        """Unit vectors, (rows, hidden_size)."""
        of_ranks = self.group.run(packed(_embed, work), timeout=_STEP_SECONDS)
        return next(vectors for vectors in of_ranks if vectors is not None)

    def ignores_padding(self, dtype: torch.dtype, context: int) -> bool:
        """Whether a text has the same embedding beside a longer one. An encoder that convolves or has no mask fails."""
        short = [3, 4, 5, 6, 7, 8, 9, 10][:context]
        long = (short * 8)[:context]
        alone, padded = (self.embed(Embedding(rows, "mean", None))[0] for rows in ([short], [short, long]))
        tolerance = 1e-5 if dtype == torch.float32 else 1e-2
        return bool(np.linalg.norm(alone - padded) <= tolerance)


def share_memory(engines: Sequence[RemoteEngine], limits: CacheLimits, context: int, sharers: int) -> int:
    """Gives all the engines caches of one size, so that any can take any request.

    Args:
        context: the most tokens of a request so far.
        sharers: the most workers that use one device.

    Returns:
        The context, which a small cache lowers.
    """
    measure = packed(_affordable_tokens, sharers)
    affordable = [tokens for engine in engines for tokens in engine.group.run(measure) if tokens is not None]
    blocks, context = size_cache(limits, context, min(affordable, default=None))
    for engine in engines:
        engine.allocate(blocks, context)
    return context


# The rest runs on the workers.

_prepared: list[Prepared] = []


def _prepare(setup: Setup) -> GenerationConfigs:
    _prepared[:] = [prepare(hosted.model(), setup)]
    return _prepared[0].generation_configs


def _engine() -> InferenceEngine:
    engine = _prepared[0].engine
    assert engine is not None
    return engine


def _affordable_tokens(sharers: int) -> int | None:
    """How many tokens this rank has the memory to cache. None if its cache is not paged."""
    size = _engine().bytes_per_token
    return cache_bytes(hosted.model().device) // sharers // size if size else None


def _allocate(blocks: int, context: int) -> Capacity:
    return _engine().allocate(blocks, context)


def _step(step: Step) -> list[Output]:
    return _engine().step(step)


def _embed(work: Embedding) -> np.ndarray | None:
    return embed(hosted.model(), _prepared[0].adapters, work)
