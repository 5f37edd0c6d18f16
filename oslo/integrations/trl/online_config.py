"""The configs of GRPO and RLOO, whose batch sizes go by the replicas where TRL's go by the processes."""

import warnings
from typing import TYPE_CHECKING

import trl
from transformers import TrainingArguments

from oslo.compat.fields import overriding
from oslo.distributed import startup

if TYPE_CHECKING:
    _Arguments = TrainingArguments
else:
    _Arguments = object  # the mixin comes before TRL's config, whose defaults must hold


class _SetUpOnce(TrainingArguments):
    """Stands between TRL's config and transformers', so that TRL's part of `__post_init__` can run again by itself."""

    _is_set_up = False

    def __post_init__(self) -> None:
        if not self._is_set_up:
            super().__post_init__()
            self._is_set_up = True


class SizedByReplicas(_Arguments):
    """The trainer settles `generation_batch_size` and `steps_per_generation`.

    They depend on the number of replicas, which is known only once there is a model. Sizes that suit no possible number
    are refused at once, and others when the trainer is made.
    """

    generation_batch_size: int | None
    steps_per_generation: int | None
    _is_set_up: bool
    _given_sizes: tuple[int | None, int | None]
    _replicas: int | None = None  # that the sizes are for
    _is_dividing = False

    def __post_init__(self) -> None:
        self._given_sizes = (self.generation_batch_size, self.steps_per_generation)
        processes = startup.world_size()
        errors = []
        for replicas in (count for count in range(processes, 0, -1) if processes % count == 0):
            try:
                self._run_trls_setup(replicas)
                return
            except ValueError as error:
                if not self._is_set_up:  # transformers' own, which no number of replicas will cure
                    raise
                errors.append(error)
        raise errors[0]

    @property
    def world_size(self) -> int:
        return self._replicas if self._is_dividing and self._is_set_up and self._replicas else super().world_size

    def divide_among(self, replicas: int) -> None:
        """Computes and checks the batch sizes as TRL does for that many processes."""
        if replicas != self._replicas:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # they were given when the config was made
                self._run_trls_setup(replicas)

    def _run_trls_setup(self, replicas: int) -> None:
        self.generation_batch_size, self.steps_per_generation = self._given_sizes
        self._replicas = replicas
        try:
            with overriding(self, _is_dividing=True):
                super().__post_init__()
        except ValueError:
            self._replicas = None
            raise


class GRPOConfig(SizedByReplicas, trl.GRPOConfig, _SetUpOnce):
    """`trl.GRPOConfig`, with the same fields. Its batch sizes go by the replicas."""


class RLOOConfig(SizedByReplicas, trl.RLOOConfig, _SetUpOnce):
    """`trl.RLOOConfig`, with the same fields. Its batch sizes go by the replicas."""
