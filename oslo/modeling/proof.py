"""A config that the sweep has not seen proves itself before it is sharded or fused.

Each rank builds a tiny model with the config's switches, runs it plainly, and runs it again at the user's layout on
the user's own ranks. So the check starts no process, and sees the families that this process has registered.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from transformers import PreTrainedModel

from oslo.compat.mixins import original_classes
from oslo.compat.patches import class_patch
from oslo.compat.transformers_private import attention_implementation
from oslo.distributed.collectives import all_gather_objects
from oslo.distributed.mesh import Mesh, computing_ranks
from oslo.distributed.roll_call import absent_ranks
from oslo.families import family_of, registered, tiny, verdicts, verified
from oslo.families.switches import switches_of
from oslo.families.verdicts import Verdict
from oslo.modeling import trial
from oslo.modeling.layout import Layout
from oslo.runtime.losses.tasks import CausalLm, MaskedLm, task_of

Value = TypeVar("Value")
ShardPass = Callable[[PreTrainedModel, Layout, Mesh], None]
_SEEDS = (0, 1)  # a near tie between two tokens or two experts can fail a right model once, but hardly twice
_PATIENCE = 10.0  # seconds that a rank whose trial raised waits to see the others of its stage raise too


class _CannotCheck(Exception):
    """The tiny model does not run even in plain transformers, or does not fit the layout."""


def for_layout(model: PreTrainedModel, layout: Layout, mesh: Mesh, shard: ShardPass) -> str | None:
    """Raises on every rank unless the config passes at the layout. Returns why it may not be fused there, if so.

    Args:
        model: the whole model, with or without weights.
        layout: the user's layout.
        mesh: the ranks of that layout.
        shard: the pass that will shard it.
    """
    if layout.fewest_ranks == 1 or mesh.device.type == "meta":
        return None
    is_seen = verified.passed_sweep(model.config, layout.features)
    is_needed = verified.should_check() and not is_seen
    if not all(all_gather_objects(is_needed, mesh.world)):
        return None
    verdict = _Check(model, layout, mesh.device, mesh, shard).verdict()
    if verdict.unfused_fault:
        raise ValueError(_refusal(model, "sharded at this layout", verdict.unfused_fault, layout))
    if verdict.fused_fault:
        return _refusal(model, "fused at this layout", verdict.fused_fault, layout)
    return None


def for_fusing(model: PreTrainedModel) -> None:
    """Raises if the config fails when it is fused. A sharded model was checked as it loaded."""
    placement = model._placement
    if placement is not None and placement.fusing_refusal:
        raise ValueError(placement.fusing_refusal)
    if placement is not None and (placement.is_sharded or placement.mesh.device.type == "meta"):
        return
    if verified.should_check() and not verified.passed_sweep(model.config, ["fused"]):
        device = tiny.CPU if model.device.type == "meta" else model.device
        if fault := _Check(model, Layout(), device).verdict().fused_fault:
            raise ValueError(_refusal(model, "fused", fault, Layout()))


def _command(model: PreTrainedModel, layout: Layout) -> str:
    """The `oslo check` command that repeats the check and shows its figures."""
    words = ["oslo check", model.config.name_or_path or model.config.model_type, f"--tp {layout.tensor_parallel_size}"]
    if layout.pipeline_parallel_size > 1:
        words.append(f"--pp {layout.pipeline_parallel_size}")
    if layout.context_parallel_size > 1:
        words.append(f"--cp {layout.context_parallel_size}")
    if layout.expert_parallel_size > 1:
        words.append(f"--ep {layout.expert_parallel_size}")
    if layout.splits_tokens:
        words.append("--sequence-parallel")
    return " ".join(words)


def _refusal(model: PreTrainedModel, treatment: str, fault: str, layout: Layout) -> str:
    return (
        f"This {model.config.model_type} model cannot be {treatment}: in a tiny model with the same config, {fault}. "
        f"`{_command(model, layout)}` shows the figures. To go on regardless, set {verified.SKIP_VARIABLE}=1."
    )


@dataclass
class _Check:
    """The check of one model's config at one layout. With a mesh, every rank runs it and gets the same verdict."""

    model: PreTrainedModel
    layout: Layout
    device: torch.device
    mesh: Mesh | None = None  # None when the model is only fused, which one rank may do alone
    shard: ShardPass | None = None
    is_repeatable: bool = True  # false once a trial has raised, which it may do for want of memory

    def verdict(self) -> Verdict:
        """The verdict from any rank's cache, or else from a new trial."""
        subject = self._subject()
        # The cache's key does not show a patch, so a patched model neither reads nor writes the cache.
        is_patched = any(class_patch(module) for module in self.model.modules())
        cached = self._first_of_any_rank(None if is_patched else verdicts.recall(subject))
        if cached is not None:
            return cached
        try:
            with tiny.undisturbed(self.device):
                verdict = self._run()
        except _CannotCheck as error:
            raise ValueError(
                f"oslo cannot verify this {self.model.config.model_type} config, so its results could be wrong: "
                f"{error}. Mend what `{_command(self.model, self.layout)}` reports. To go on regardless, set "
                f"{verified.SKIP_VARIABLE}=1, and compare a batch with plain transformers."
            ) from None
        if all(self._from_all_ranks(self.is_repeatable and not is_patched)):
            verdicts.remember(subject, verdict)
        return verdict

    def _subject(self) -> str:
        """Everything that the verdict depends on, as text for the cache's key."""
        config = self.model.config
        layout = self.layout
        family = family_of(config)
        description = replace(family, refuse=None) if config.model_type in registered else None
        cls = original_classes(type(self.model))[0]
        facts = cls, switches_of(config), self._attention(), description, self.device.type
        return repr((*facts, *layout.sizes, layout.pipeline_schedule, layout.splits_tokens))

    def _attention(self) -> dict[str, str]:
        """The model's attention as a loading option, if it is eager or sdpa. The others need 16 bits or a compiler."""
        chosen = attention_implementation(self.model.config)
        return {"attn_implementation": chosen} if chosen in ("eager", "sdpa") else {}

    def _from_all_ranks(self, value: Any) -> list[Any]:
        return [value] if self.mesh is None else all_gather_objects(value, self.mesh.world)

    def _first_of_any_rank(self, value: Value | None) -> Value | None:
        """The value of the lowest rank that has one, so that all ranks go the same way."""
        return next((found for found in self._from_all_ranks(value) if found is not None), None)

    def _run(self) -> Verdict:
        """Runs a trial, and a second if that fails. A fault counts only if both have one."""
        first = self._trial(_SEEDS[0])
        if not first.unfused_fault and not first.fused_fault:
            return first
        second = self._trial(_SEEDS[1])
        return Verdict(first.unfused_fault and second.unfused_fault, first.fused_fault and second.fused_fault)

    def _trial(self, seed: int) -> Verdict:
        """Compares a tiny model with its plain self: first sharded, and then fused as well."""
        layout = replace(self.layout, pipeline_split=None, micro_batch_size=2)
        model, expected = self._reference(layout, seed)
        unfused_fault = None
        if self.mesh is not None and self.shard is not None:
            self.shard(model, layout, self.mesh)
            unfused_fault = self._fault(lambda: model, expected)
        if unfused_fault or verified.refusal(model.config, "fused"):
            return Verdict(unfused_fault, unfused_fault)
        return Verdict(None, self._fault(model.fuse, expected))

    def _reference(self, layout: Layout, seed: int) -> tuple[PreTrainedModel, trial.Outcome]:
        """A tiny model that is not sharded yet, and what it computes as it is."""
        obstacle = None
        try:
            cls = self._head_class()
            config = tiny.tiny_config(cls, self.model.config, *trial.heads_and_blocks(layout))
            model = tiny.random_model(cls, config, seed, **self._attention()).to(self.device)
            layout.check_model(model)
            expected = trial.observe(copy.deepcopy(model), self.device)
            if not expected.loss.isfinite():
                raise ValueError("its loss is not finite")
        except Exception as error:
            obstacle = " ".join(f"{type(error).__name__}: {error}".split()).rstrip(".")
        obstacle = self._first_of_any_rank(obstacle)
        if obstacle:
            raise _CannotCheck(f"it does not run at a tiny size ({obstacle})")
        return model, expected

    def _head_class(self) -> Any:
        """The model's own if that is a language model of transformers', and otherwise the type's usual head."""
        usual = tiny.head_class(self.model.config)
        if usual is None or isinstance(task_of(self.model), CausalLm | MaskedLm):
            return self.model._drop_in(original_classes(type(self.model))[0])
        return self.model._drop_in(usual)

    def _fault(self, prepare: Callable[[], PreTrainedModel], expected: trial.Outcome) -> str | None:
        """What is wrong with the model that `prepare` returns, in words, or None. It is the same on every rank."""
        try:
            outcome = trial.observe(prepare(), self.device)
            wrong = trial.faults(trial.differences([outcome], expected))
            fault = f"the {', '.join(wrong)} differ from plain transformers'" if wrong else None
        except Exception as error:
            if self.mesh is not None and absent_ranks(self.mesh, "proof", computing_ranks(self.mesh), _PATIENCE):
                raise  # the others are waiting for this rank in a collective
            self.is_repeatable = False
            fault = " ".join(f"a step fails with {type(error).__name__}: {error}".split()).rstrip(".")
        return self._first_of_any_rank(fault)
