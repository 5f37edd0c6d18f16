"""Deals a sampler's indices out to the data-parallel replicas."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import Sampler

from oslo.distributed.mesh import data_parallel_place
from oslo.distributed.random import derive_seed, seeded


class DistributedProxySampler(Sampler[Any]):
    """Every rank draws one order from `sampler`, and takes its replica's share. A finished pass starts a new epoch.

    Args:
        num_replicas, rank: by default, the data-parallel size and rank of the last model that was built in this
            process, or else the world's.
        drop_last: drops the indices that do not divide among the replicas. Otherwise the first ones are repeated.
    """

    def __init__(
        self,
        sampler: Any,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        self.sampler = sampler
        self.shuffle = shuffle
        self.seed = seed
        self.drop_last = drop_last
        self._num_replicas = num_replicas
        self._rank = rank
        self.epoch = self._served = self._resumed = 0
        if num_replicas is not None and rank is not None:
            self._check()

    # Looked up on use, so that the sampler may be made before the model.
    @property
    def num_replicas(self) -> int:
        return data_parallel_place()[1] if self._num_replicas is None else self._num_replicas

    @property
    def rank(self) -> int:
        return data_parallel_place()[0] if self._rank is None else self._rank

    def _check(self) -> None:
        if not 0 <= self.rank < self.num_replicas:
            raise ValueError(f"rank={self.rank} is not one of the {self.num_replicas} replicas.")

    def __len__(self) -> int:
        self._check()
        return (len(self.sampler) + (0 if self.drop_last else self.num_replicas - 1)) // self.num_replicas

    def set_epoch(self, epoch: int) -> None:
        """A state that was loaded for this epoch still holds."""
        if epoch != self.epoch:
            self.epoch = epoch
            self._served = 0
            self._resumed = 0

    def __iter__(self) -> Iterator[Any]:
        epoch = self.epoch
        self._served = self._resumed
        self._resumed = 0
        seed = derive_seed(self.seed, epoch)
        start_epoch(self.sampler, epoch, seed)
        with seeded(seed, torch.device("cpu")):
            indices = list(self.sampler)
        order = (
            np.random.RandomState(seed % 2**32).permutation(len(indices)) if self.shuffle else np.arange(len(indices))
        )
        for place in np.resize(order, len(self) * self.num_replicas)[self.rank :: self.num_replicas][self._served :]:
            self._served += 1
            yield indices[place]
        self.set_epoch(epoch + 1)

    def state_dict(self) -> dict[str, int]:
        """A loader's workers draw indices ahead of their use. With them, take the state of an `InfiniteDataLoader`."""
        return {"epoch": self.epoch, "served": self._served, "seed": self.seed, "replicas": self.num_replicas}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        if state["served"] and state["replicas"] != self.num_replicas:
            raise ValueError(
                f"This state is from the middle of an epoch on {state['replicas']} replicas, and there are "
                f"{self.num_replicas} now. Resume with as many, or start the next epoch with set_epoch."
            )
        self.epoch = state["epoch"]
        self.seed = state["seed"]
        self._served = self._resumed = state["served"]


def start_epoch(source: Any, epoch: int, seed: int) -> None:
    """Makes the next pass over a sampler, a dataset or a loader depend on the epoch and the seed alone."""
    if hasattr(source, "set_epoch"):
        source.set_epoch(epoch)
    if isinstance(generator := getattr(source, "generator", None), torch.Generator):
        generator.manual_seed(seed)
