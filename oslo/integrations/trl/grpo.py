"""GRPO and RLOO, which compare the rewards within a group of answers to one prompt."""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any, ClassVar

import trl
from torch import Tensor, nn

from oslo.compat import trl_private
from oslo.compat.fields import overriding
from oslo.distributed.collectives import all_gather, failing_together
from oslo.distributed.mesh import Mesh
from oslo.distributed.random import seeded
from oslo.integrations.trl import rollouts_file
from oslo.integrations.trl.online import OnlineMixin
from oslo.integrations.trl.online_config import GRPOConfig, RLOOConfig, SizedByReplicas
from oslo.integrations.trl.rollouts_file import KeptRollouts
from oslo.integrations.trl.rollouts_tools import from_first_rank
from oslo.parallel.data.engine import mesh_of


class _GroupMixin(trl_private.GroupHooks, OnlineMixin):
    config_class: ClassVar[type[GRPOConfig | RLOOConfig]]
    args: GRPOConfig | RLOOConfig
    reward_funcs: list[Any]
    shares_prompts = True
    needs_even_batches = True  # a replica finds its own rewards among everyone's by its index

    @property
    def batches_per_generation(self) -> int:
        return self.args.steps_per_generation or 1

    def needs_reference(self, arguments: dict[str, Any]) -> bool:
        return bool(getattr(arguments.get("args"), "beta", self.config_class.beta))

    def prepare_arguments(self, arguments: dict[str, Any], mesh: Mesh | None) -> None:
        super().prepare_arguments(arguments, mesh)
        config = arguments.get("args")
        if mesh is None:
            if isinstance(config, SizedByReplicas):
                config.divide_among(config.world_size)
            return
        name = self.config_class.__name__
        if config is None:
            model_name = arguments["model"].config.name_or_path.split("/")[-1]
            config = arguments["args"] = self.config_class(f"{model_name}-{name.removesuffix('Config')}")
        if not isinstance(config, self.config_class):
            raise TypeError(
                f"TRL's {name} sizes its batches by the processes, and a parallel model needs them by the replicas. "
                f"Change the import to `from oslo.trl import {name}`."
            )
        config.divide_among(mesh.data.size)
        self.substitutes["gather"] = self._gather_rewards

    def score_completions(self, score: Callable[[], Any]) -> Any:
        """A parallel model draws a seed for its dropout, which must not move the generator of samples and shuffles."""
        mesh = getattr(self.model, "mpu", None)
        if mesh is None or not self.model.training:
            return score()
        with seeded(self.next_seed("dropout"), mesh.device):
            return score()

    def reward_completions(self, reward: Callable[[], Tensor]) -> Tensor:
        """Functions may read the environments, so only the rank that has those calls them. All call a reward model."""
        if not self._has_environments:
            return reward()
        replica = mesh_of(self.model).replica
        own = [one if replica.rank == 0 or isinstance(one, nn.Module) else _no_reward for one in self.reward_funcs]
        with overriding(self, reward_funcs=own):
            rewards = reward()
        self.logged_by_rewards = from_first_rank(self.logged_by_rewards, replica)
        return rewards

    # TRL would generate again, with later weights, for the steps that a checkpoint's rollouts have still to serve.

    def write_optimizer(self, folder: Path) -> None:
        super().write_optimizer(folder)
        batches, taken = self.buffered_rollouts
        if taken % (self.batches_per_generation * self.args.num_iterations):
            rollouts_file.write(KeptRollouts(batches, taken, self._holds_all_rollouts), folder, mesh_of(self.model))

    def read_optimizer(self, folder: Path) -> None:
        super().read_optimizer(folder)
        mesh = mesh_of(self.model)
        with failing_together(mesh.world):
            saved = rollouts_file.read(folder, mesh.device)
        if not saved or self.args.ignore_data_skip:
            return
        if len(saved) != mesh.data.size or len(saved[0].batches) != self.batches_per_generation:
            warnings.warn(f"The rollouts in {folder} are for other batches, so new ones are drawn.", stacklevel=1)
            return
        batches, taken, self._holds_all_rollouts = saved[mesh.data.rank]
        self.buffered_rollouts = batches, taken

    def _gather_rewards(self, rewards: Tensor) -> Tensor:
        """A replica takes its first rank's, since a reward function may not answer alike twice."""
        return self.accelerator.gather(all_gather(rewards, mesh_of(self.model).replica)[0])


def _no_reward(prompts: list[Any], **_: Any) -> list[float]:
    return [0.0] * len(prompts)


class GRPOTrainer(_GroupMixin, trl_private.with_substitutes(trl.GRPOTrainer)):  # type: ignore[misc]
    """`trl.GRPOTrainer` for a model at any layout. It takes the same arguments; see docs/trainers.md."""

    config_class = GRPOConfig

    def sample_completions(self, sample: Callable[[], Any]) -> Any:
        """Adds the sampler's log-probabilities, if it has another precision than the trainer."""
        result = sample()
        if self.rollouts is None or self.rollouts.logprobs is None:
            return result
        if self.args.top_k or self.args.top_p < 1 or self.args.min_p or self.args.repetition_penalty != 1:
            warnings.warn(
                "Rollouts read int8 weights, so TRL weights them by importance ratios, which top_k, top_p, min_p and "
                "repetition_penalty bias. Leave those out, or set vllm_importance_sampling_correction=False.",
                stacklevel=1,
            )
        completions, _, candidates = result
        pairs = zip(completions, self.rollouts.logprobs, strict=True)
        return completions, [(logprobs + [0.0] * len(tokens))[: len(tokens)] for tokens, logprobs in pairs], candidates

    def run_loss(self, loss: trl_private.Loss, model: nn.Module, inputs: Any) -> Any:
        """TRL corrects for another sampler's precision only if it takes that sampler for vLLM."""
        is_from_engine = self.rollouts is not None and self.rollout_func is None
        has_own_precision = is_from_engine and "sampling_per_token_logps" in inputs
        with overriding(self, use_vllm=True) if has_own_precision else nullcontext():
            return super().run_loss(loss, model, inputs)


class RLOOTrainer(_GroupMixin, trl_private.with_substitutes(trl.RLOOTrainer)):  # type: ignore[misc]
    """`trl.RLOOTrainer` for a model at any layout. It takes the same arguments; see docs/trainers.md."""

    config_class = RLOOConfig
