"""GRPO's config, whose batch sizes depend on the number of replicas. That is known only once there is a model."""

import warnings

import trl
from transformers import TrainingArguments

from oslo.distributed import startup


class _SetUpOnce(TrainingArguments):
    """Stands between TRL's config and transformers', so that TRL's part of `__post_init__` can run again by itself."""

    _is_set_up = False

    def __post_init__(self) -> None:
        if not self._is_set_up:
            super().__post_init__()
            self._is_set_up = True


class GRPOConfig(trl.GRPOConfig, _SetUpOnce):
    """`trl.GRPOConfig`, with the same fields. The trainer settles `generation_batch_size` and `steps_per_generation`.

    Sizes that suit no possible number of replicas are refused at once, and others when the trainer is made.
    """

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
        self._is_dividing = True
        try:
            super().__post_init__()
        except ValueError:
            self._replicas = None
            raise
        finally:
            self._is_dividing = False
