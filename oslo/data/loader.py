"""An order of items that is dealt out to the replicas, and an endless stream of batches. Both can be resumed."""

import itertools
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
        sampler: any iterable of indices that has a length.
        num_replicas, rank: by default, the data-parallel size and rank of the last model that was built in this
            process, or else the world's.
        shuffle: permutes what `sampler` gives, anew in each epoch.
        seed: with the epoch, decides the order. All ranks need the same.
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
        """Chooses the order of the next pass.

        Args:
            epoch: counted from 0. A state that was loaded for this epoch still holds.
        """
        if epoch != self.epoch:
            self.epoch = epoch
            self._served = 0
            self._resumed = 0

    def __iter__(self) -> Iterator[Any]:
        epoch = self.epoch
        self._served = self._resumed
        self._resumed = 0
        seed = derive_seed(self.seed, epoch)
        _start_epoch(self.sampler, epoch, seed)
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
        """Records the place in the epoch, for `load_state_dict`.

        A loader's workers draw indices ahead of their use. With them, take the state of an `InfiniteDataLoader`.

        Returns:
            The epoch, the number of indices served, the seed and the number of replicas.
        """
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


def _start_epoch(source: Any, epoch: int, seed: int) -> None:
    """Makes the next pass over a sampler, a dataset or a loader depend on the epoch and the seed alone."""
    if hasattr(source, "set_epoch"):
        source.set_epoch(epoch)
    if isinstance(generator := getattr(source, "generator", None), torch.Generator):
        generator.manual_seed(seed)


class InfiniteDataLoader(Iterator[Any]):
    """Starts the loader's next epoch whenever one ends. Its state counts batches that were taken, not prefetched.

    Args:
        loader: torch's `DataLoader`, or anything else that can be iterated again.
    """

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self.epoch = 0
        self._taken = 0
        self._batches: Iterator[Any] | None = None
        batch_sampler = getattr(loader, "batch_sampler", None)
        self._sampler = getattr(batch_sampler, "sampler", getattr(loader, "sampler", None))
        self._batch_size = 1 if batch_sampler is None else getattr(batch_sampler, "batch_size", None)
        self._parts = loader, getattr(loader, "dataset", None), batch_sampler, self._sampler
        generators = (getattr(part, "generator", None) for part in self._parts)
        self._seed = next(
            (g for g in generators if isinstance(g, torch.Generator)), torch.default_generator
        ).initial_seed()
        if hasattr(self._sampler, "generator"):
            # Its own, since a loader with lasting workers draws from a shared one in its first epoch only.
            self._sampler.generator = torch.Generator()  # type: ignore[union-attr]

    def __next__(self) -> Any:
        while True:
            self._batches = self._batches or self._start()
            for batch in self._batches:
                self._taken += 1
                return batch
            if not self._taken:
                raise ValueError(
                    f"The loader gives no batch in epoch {self.epoch}. Its dataset is empty, is smaller than one batch "
                    "with drop_last, or can be read only once."
                )
            self.epoch = self.epoch + 1
            self._taken = 0
            self._batches = None

    def _start(self) -> Iterator[Any]:
        seed = derive_seed(self._seed, self.epoch)
        skipped = self._taken
        for part in self._parts:
            _start_epoch(part, self.epoch, seed)
        if isinstance(self._sampler, DistributedProxySampler):
            served, skipped = (skipped * self._batch_size, 0) if self._batch_size else (0, skipped)
            self._sampler.load_state_dict(self._sampler.state_dict() | {"served": served})
        with seeded(seed, torch.device("cpu")):  # a shuffling loader draws its order by its first batch
            batches = iter(self.loader)
            first = list(itertools.islice(batches, 1))
        return itertools.islice(itertools.chain(first, batches), skipped, None)

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self.epoch, "taken": self._taken, "seed": self._seed, "settings": self._settings()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Returns to a place in the data.

        With a `DistributedProxySampler`, it goes straight there. Other loaders read their way there.

        Args:
            state: from `state_dict`, of a loader with the same settings.
        """
        if state["settings"] != self._settings():
            raise ValueError(
                f"This state is of a loader with {state['settings']}, and this one has {self._settings()}."
            )
        self.epoch = state["epoch"]
        self._taken = state["taken"]
        self._seed = state["seed"]
        self._batches = None

    def _settings(self) -> dict[str, Any]:
        """What decides which items the batches that were taken held."""
        sampling = {name: getattr(self._sampler, name, None) for name in ("num_replicas", "seed")}
        items = len(self._sampler) if hasattr(self._sampler, "__len__") else None  # type: ignore[arg-type]
        return {"batch_size": self._batch_size, "items": items, **sampling}
