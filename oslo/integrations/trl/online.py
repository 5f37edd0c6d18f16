"""What the trainers share that learn from the policy's own completions.

Where TRL seeds, gathers, pads or shuffles by the process, this goes by the replica. Completions come from the engine.
"""

import math
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import torch
from accelerate.utils import set_seed
from torch import Tensor
from transformers import GenerationConfig

from oslo.compat import trl_private
from oslo.compat.wrapped import model_in
from oslo.distributed.collectives import all_gather, all_gather_objects
from oslo.distributed.mesh import Mesh
from oslo.distributed.random import derive_seed
from oslo.inference.local import evaluating, with_whole_weights
from oslo.integrations.trl.global_batch import GlobalRows, has_only_text
from oslo.integrations.trl.mixin import TrlMixin
from oslo.integrations.trl.rollouts import Rollouts, say_why_not
from oslo.integrations.trl.rollouts_time import StepClock
from oslo.integrations.trl.rollouts_tools import AbsentEnvironment, Turn, from_first_rank, led_by_first_rank
from oslo.modeling.mixin import ParallelMixin
from oslo.parallel.data.engine import mesh_of


class OnlineMixin(trl_private.OnlineHooks, TrlMixin):
    """Comes directly before TRL's class, as `TrlMixin` does. A model that is neither parallel nor fused runs as in TRL.

    Attributes:
        rollouts: None for such a model.
    """

    model: ParallelMixin  # or its adapter
    generation_config: GenerationConfig
    rollouts: Rollouts | None = None
    _holds_all_rollouts = False  # TRL's buffer has those of all the replicas

    @property
    def batches_per_generation(self) -> int:
        raise NotImplementedError

    def prepare_arguments(self, arguments: dict[str, Any], mesh: Mesh | None) -> None:
        self._draws: Counter[tuple[str, int]] = Counter()  # for each purpose, in each step
        if self.substitutes:
            model = model_in(arguments["model"])
            self.rollouts = Rollouts(
                model, self._own_generate, self._seed_of_rollouts, lambda: self.accelerator.autocast()
            )
            self.substitutes["unwrap_model_for_generation"] = lambda *_, **__: nullcontext(self.rollouts)
        if mesh is None:
            return
        self.substitutes["set_seed"] = lambda seed, device_specific=False: set_seed(
            seed + mesh.data.rank if device_specific else seed
        )
        self.substitutes["gather_object"] = lambda items: self.accelerator.gather_object(items)
        if mesh.data.size > 1:
            self.substitutes["shuffle_sequence_dict"] = self._shuffle
            self.substitutes["pad"] = self._pad

    def finish_setup(self) -> None:
        if self.rollouts is None:
            return
        self.use_transformers_continuous_batching = False  # the engine is that, and casts no weight for good
        self.add_callback(self._clock)
        if self._has_environments and mesh_of(self.model).replica.rank > 0:
            self.replace_environments(AbsentEnvironment)

    @cached_property
    def _clock(self) -> StepClock:
        return StepClock(self.training_metrics)

    @property
    def _is_sharded(self) -> bool:
        return getattr(self.model, "_is_sharded", False)

    @property
    def _has_environments(self) -> bool:
        """On a sharded model, where only a replica's first rank has them."""
        return self._is_sharded and getattr(self, "environment_factories", None) is not None

    def next_seed(self, purpose: str) -> int:
        """It follows from the step, and from no generator's state. So a resumed run draws the same at any layout."""
        key = purpose, self.state.global_step
        self._draws[key] += 1
        return derive_seed(self.args.seed, self.accelerator.process_index, *key, self._draws[key])

    # Generating

    def collect_rollouts(self, collect: Callable[[], Any]) -> Any:
        with self._clock.timing("collection"):
            rollouts = collect()
        if self._is_sharded:  # its ranks must shuffle alike, whatever the reward functions have drawn on each
            torch.set_rng_state(from_first_rank(torch.get_rng_state(), mesh_of(self.model).replica))
        return rollouts

    def run_episodes(self, prompts: list[Any], run: Callable[[], Any]) -> Any:
        if self.rollouts is None:
            return run()
        with self._clock.timing("rollout"):
            if self._has_environments:
                prompts[:] = from_first_rank(prompts, mesh_of(self.model).replica)
            if option := next((name for name in ("rollout_func", "use_vllm") if getattr(self, name, None)), None):
                say_why_not(f"{option} is set")
                return run()
            return with_whole_weights(model_in(self.model), run)

    def call_tools(self, loop: Callable[[Turn], Any], turn: Turn) -> Any:
        if self.rollouts is None or self.model.mpu is None:
            return loop(turn)
        result = led_by_first_rank(loop, turn, self.model.mpu.replica)
        self.rollouts.wait_for_other_replicas(self.generation_config)
        return result

    def _seed_of_rollouts(self) -> int:
        return self.next_seed("rollouts" if self.model.training else "evaluation")

    def _own_generate(self, **inputs: Any) -> Tensor:
        """Without dropout on a sharded model: its ranks draw different masks, and would then sample differently."""
        with evaluating(self.model) if self._is_sharded else nullcontext():
            return self.generate_as_trl(**inputs)

    # Dividing the rollouts into batches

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
        is_divided = self.batches_per_generation != 1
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
