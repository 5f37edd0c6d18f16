"""Group relative policy optimization. Where TRL seeds, gathers or counts by the process, this goes by the replica."""

from collections.abc import Callable
from typing import Any

import torch
from accelerate.utils import set_seed
from torch import Tensor

from oslo.compat.trl_private import GrpoHooks
from oslo.distributed.collectives import all_gather, all_gather_objects
from oslo.distributed.mesh import Mesh
from oslo.trainers.trl.grpo_config import GRPOConfig
from oslo.trainers.trl.mixin import TrlMixin


class GRPOTrainer(TrlMixin, GrpoHooks):
    """`trl.GRPOTrainer` for a model at any layout. It takes the same arguments; see docs/trainers.md."""

    needs_even_batches = True  # a replica finds its own rewards among everyone's by its index

    def needs_reference(self, arguments: dict[str, Any]) -> bool:
        return bool(getattr(arguments.get("args"), "beta", GRPOConfig.beta))

    def prepare_arguments(self, arguments: dict[str, Any], mesh: Mesh | None) -> None:
        config = arguments.get("args")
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

    def _gather_rewards(self, rewards: Tensor) -> Tensor:
        """A replica takes its first rank's, since a reward function may not answer alike twice."""
        return self.accelerator.gather(all_gather(rewards, self.model.mpu.replica)[0])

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
            torch.set_rng_state(all_gather_objects(torch.get_rng_state(), self.model.mpu.replica)[0])
        return rollouts
