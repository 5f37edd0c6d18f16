"""Group relative policy optimization. Where TRL seeds, gathers or counts by the process, this goes by the replica."""

import math
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
import trl
from accelerate.utils import set_seed
from torch import Tensor
from transformers import TrainingArguments

from oslo.compat import trl_private
from oslo.compat.fields import overriding
from oslo.distributed import startup
from oslo.distributed.collectives import all_gather, all_gather_objects
from oslo.distributed.mesh import Mesh
from oslo.distributed.random import derive_seed, seeded
from oslo.integrations.trl.global_batch import GlobalRows, has_only_text
from oslo.integrations.trl.mixin import TrlMixin
from oslo.modeling.mixin import ParallelMixin
from oslo.parallel.data.engine import mesh_of


class _SetUpOnce(TrainingArguments):
    """Stands between TRL's config and transformers', so that TRL's part of `__post_init__` can run again by itself."""

    _is_set_up = False

    def __post_init__(self) -> None:
        if not self._is_set_up:
            super().__post_init__()
            self._is_set_up = True


class GRPOConfig(trl.GRPOConfig, _SetUpOnce):
    """`trl.GRPOConfig`, with the same fields. The trainer settles `generation_batch_size` and `steps_per_generation`.

    They depend on the number of replicas, which is known only once there is a model. Sizes that suit no possible number
    are refused at once, and others when the trainer is made.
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
        try:
            with overriding(self, _is_dividing=True):
                super().__post_init__()
        except ValueError:
            self._replicas = None
            raise


class GRPOTrainer(TrlMixin, trl_private.GrpoHooks):
    """`trl.GRPOTrainer` for a model at any layout. It takes the same arguments; see docs/trainers.md."""

    args: GRPOConfig
    model: ParallelMixin  # or its adapter
    needs_even_batches = True  # a replica finds its own rewards among everyone's by its index
    _holds_all_rollouts = False  # TRL's buffer has those of all the replicas

    def needs_reference(self, arguments: dict[str, Any]) -> bool:
        return bool(getattr(arguments.get("args"), "beta", GRPOConfig.beta))

    def prepare_arguments(self, arguments: dict[str, Any], mesh: Mesh | None) -> None:
        config = arguments.get("args")
        self._scorings: Counter[int] = Counter()  # in each step
        if mesh is None:
            if isinstance(config, GRPOConfig):
                config.divide_among(config.world_size)
            return
        if config is None:
            name = arguments["model"].config.name_or_path.split("/")[-1]
            config = arguments["args"] = GRPOConfig(f"{name}-GRPO")
        if not isinstance(config, GRPOConfig):
            raise TypeError(
                "TRL's GRPOConfig sizes its batches by the processes, and a parallel model needs them by the replicas. "
                "Change the import to `from oslo.trl import GRPOConfig`."
            )
        config.divide_among(mesh.data.size)
        self.substitutes["set_seed"] = lambda seed, device_specific=False: set_seed(
            seed + mesh.data.rank if device_specific else seed
        )
        self.substitutes["gather"] = self._gather_rewards
        self.substitutes["gather_object"] = lambda items: self.accelerator.gather_object(items)
        if mesh.data.size > 1:
            self.substitutes["pad"] = self._pad
            self.substitutes["shuffle_sequence_dict"] = self._shuffle

    def _pad(
        self,
        rows: list[Tensor],
        padding_value: int = 0,
        padding_side: str = "right",
        pad_to_multiple_of: int | None = None,
    ) -> Tensor:
        """Pads prompts to the longest of any replica, since TRL's positions count that padding."""
        if padding_side == "left":
            longest = int(all_gather(torch.tensor(max(map(len, rows)), device="cpu"), mesh_of(self.model).data).max())
            # With a multiple, TRL also pads the token types that a processor has made.
            multiple = self.pad_to_multiple_of = pad_to_multiple_of or 1
            pad_to_multiple_of = math.ceil(longest / multiple) * multiple
        return trl_private.pad(rows, padding_value, padding_side, pad_to_multiple_of)

    def _shuffle(self, rollouts: dict[str, Any]) -> dict[str, Any]:
        """Rollouts that last several batches are joined first, so that TRL divides them as in one process."""
        mesh = mesh_of(self.model)
        is_divided = self.args.steps_per_generation != 1
        self._holds_all_rollouts = is_divided and all(all_gather_objects(has_only_text(rollouts), mesh.data))
        if not self._holds_all_rollouts:
            return trl_private.permute_sequence_dict(rollouts, torch.randperm(len(rollouts["completion_ids"])))
        rollouts = GlobalRows(rollouts, mesh.data).batch
        self.args.per_device_train_batch_size *= mesh.data.size  # until `next_rollouts` ends
        order = all_gather(torch.randperm(len(rollouts["completion_ids"]), device="cpu"), mesh.world)[0]
        return trl_private.permute_sequence_dict(rollouts, order)

    def next_rollouts(self, take: Callable[[], Any]) -> Any:
        batch_size = self.args.per_device_train_batch_size
        try:
            inputs = take()
        finally:
            self.args.per_device_train_batch_size = batch_size
        if not (self._holds_all_rollouts and self.model.training):
            return inputs
        replicas = mesh_of(self.model).data
        own = slice(replicas.rank, None, replicas.size)  # every nth, since they are sorted by length
        return {name: value[own] if value.ndim else value for name, value in inputs.items()}

    def score_completions(self, score: Callable[[], Any]) -> Any:
        """A parallel model draws a seed for its dropout, which must not move the generator of samples and shuffles."""
        mesh = getattr(self.model, "mpu", None)
        if mesh is None or not self.model.training:
            return score()
        step = self.state.global_step
        self._scorings[step] += 1
        with seeded(derive_seed(self.args.seed, mesh.data.rank, step, self._scorings[step]), mesh.device):
            return score()

    def _gather_rewards(self, rewards: Tensor) -> Tensor:
        """A replica takes its first rank's, since a reward function may not answer alike twice."""
        return self.accelerator.gather(all_gather(rewards, mesh_of(self.model).replica)[0])

    @property
    def _is_sharded(self) -> bool:
        return getattr(self.model, "_is_sharded", False)

    def sample_completions(self, sample: Callable[[], Any]) -> Any:
        """Without dropout on a sharded model: its ranks draw different masks, and would then sample differently."""
        if not (self._is_sharded and self.model.training):
            return sample()
        self.model.eval()
        try:
            return sample()
        finally:
            self.model.train()

    def collect_rollouts(self, collect: Callable[[], Any]) -> Any:
        rollouts = collect()
        if self._is_sharded:  # its ranks must shuffle alike, whatever the reward functions have drawn on each
            torch.set_rng_state(all_gather_objects(torch.get_rng_state(), mesh_of(self.model).replica)[0])
        return rollouts
