"""A config that the sweep has not seen proves itself before it is sharded or fused.

Each rank builds a tiny model with the config's switches, runs it plainly, and runs it again at the user's layout on
the user's own ranks. So the check starts no process, and sees the families that this process has registered.
"""

import copy
import functools
import hashlib
import json
import math
import os
import tempfile
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar, cast

import torch
import transformers
from transformers import PreTrainedModel

from oslo.cache import cache_folder, make_private_folder
from oslo.compat.mixins import original_classes
from oslo.compat.transformers_private import attention_implementation
from oslo.distributed.collectives import all_gather_objects
from oslo.distributed.layout import SHORT_NAMES, Layout
from oslo.distributed.meeting import absent_ranks
from oslo.distributed.mesh import Mesh, computing_ranks
from oslo.distributed.shard import local_shards
from oslo.families import anatomy_of, family_of, tiny, tiny_images, verified
from oslo.families.answer import in_one_line
from oslo.families.harness import identity_of
from oslo.modeling import passes, trial
from oslo.progress import announce
from oslo.runtime.losses.tasks import CausalLm, MaskedLm, task_of
from oslo.runtime.state import ParallelModel

_VERSION = 1
if TYPE_CHECKING:
    from oslo.modeling.mixin import ParallelMixin

Value = TypeVar("Value")
_SEEDS = (0, 1)  # a near tie between two tokens or two experts can fail a right model once, but hardly twice
_PATIENCE = 10.0  # seconds that a rank whose trial raised waits to see the others of its stage raise too


class Verdict(NamedTuple):
    """How a check went. Each fault says in words what was wrong, or is None if that half passed."""

    unfused_fault: str | None = None
    fused_fault: str | None = None
    tensor_share: float = 0.0  # of the blocks' parameters, on the tensor rank that holds most
    no_images: str | None = None  # why a model with a tower was checked with text alone


@functools.cache
def _code_digest() -> str:
    """A hash of oslo's own files, since another release may pass where this one fails, or the reverse."""
    digest = hashlib.blake2b()
    package = Path(__file__).parents[1]
    for path in sorted(package.rglob("*.py*")):  # an install may have .pyc files in place of .py
        if path.parent.name != "__pycache__":
            digest.update(path.read_bytes())
    return digest.hexdigest()


def _cache_path(subject: str) -> Path:
    key = repr((_VERSION, subject, _code_digest(), str(torch.__version__), transformers.__version__))
    name = hashlib.blake2b(key.encode(), digest_size=16).hexdigest()
    return cache_folder("verdicts") / f"{name}.json"


def _recall(subject: str) -> Verdict | None:
    """The stored verdict on `subject`, a text that says what was checked. None if its file is missing or damaged."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        stored = json.loads(_cache_path(subject).read_bytes())
        return Verdict(stored["unfused_fault"], stored["fused_fault"], stored["tensor_share"], stored["no_images"])
    return None


def _remember(subject: str, verdict: Verdict) -> None:
    """Stores the verdict atomically. A cache that cannot be written costs only the time of the next check."""
    path = _cache_path(subject)
    with suppress(OSError):
        make_private_folder(path.parent)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False, encoding="utf-8") as file:
            json.dump({"version": _VERSION, "subject": subject, **verdict._asdict()}, file)
        os.replace(file.name, path)


class _CannotCheck(Exception):
    """The tiny model does not run even in plain transformers, or does not fit the layout."""


def for_layout(model: PreTrainedModel, layout: Layout, mesh: Mesh) -> str | None:
    """Raises on every rank unless the config passes at the layout. Returns why it may not be fused there, if so.

    Args:
        model: the whole model, with or without weights.
        layout: the user's layout.
        mesh: the ranks of that layout.
    """
    if layout.fewest_ranks == 1 or mesh.device.type == "meta":
        return None
    is_seen = all(verified.recorded(model.config, feature) for feature in layout.features)
    is_needed = verified.should_check() and not is_seen
    if not all(all_gather_objects(is_needed, mesh.world)):
        return None
    verdict = _Check(model, layout, mesh.device, mesh).verdict()
    if verdict.unfused_fault:
        raise ValueError(_refusal(model, "sharded at this layout", verdict.unfused_fault, layout))
    if verdict.tensor_share > trial.MOST_SHARE:
        warnings.warn(
            f"Tensor ranks divide little of this {model.config.model_type} model, and so save little memory: in a tiny "
            f"model with the same config, one holds {verdict.tensor_share:.0%} of the blocks' parameters.",
            stacklevel=1,
        )
    if verdict.no_images:
        warnings.warn(
            f"oslo checked this {model.config.model_type} config at this layout with text alone: {verdict.no_images}. "
            "Before you give it images, compare a batch with plain transformers.",
            stacklevel=1,
        )
    if verdict.fused_fault:
        return _refusal(model, "fused at this layout", verdict.fused_fault, layout)
    return None


def for_fusing(model: ParallelModel) -> None:
    """Raises if the config fails when it is fused. A sharded model was checked as it loaded."""
    placement = model._placement
    if placement is not None and placement.fusing_refusal:
        raise ValueError(placement.fusing_refusal)
    if placement is not None and (placement.is_sharded or placement.mesh.device.type == "meta"):
        return
    if verified.should_check() and not verified.recorded(model.config, "fused"):
        device = tiny.CPU if model.device.type == "meta" else model.device
        if fault := _Check(model, Layout(), device).verdict().fused_fault:
            raise ValueError(_refusal(model, "fused", fault, Layout()))


def _command(model: PreTrainedModel, layout: Layout) -> str:
    """The `oslo check` command that repeats the check and shows its figures."""
    words = ["oslo check", model.config.name_or_path or model.config.model_type]
    for flag, size in zip(SHORT_NAMES.values(), layout.sizes, strict=True):
        if size > 1 or flag == "tp":  # with no size at all, the command would choose its own
            words.append(f"--{flag} {size}")
    if layout.splits_tokens:
        words.append("--sequence-parallel")
    return " ".join(words)


def _refusal(model: PreTrainedModel, treatment: str, fault: str, layout: Layout) -> str:
    return (
        f"This {model.config.model_type} model cannot be {treatment}: in a tiny model with the same config, {fault}. "
        f"`{_command(model, layout)}` shows the figures. To go on regardless, set {verified.SKIP_VARIABLE}=1."
    )


def _tensor_share(model: PreTrainedModel) -> float:
    """The fraction of its own blocks' parameters that this rank holds."""
    shards = local_shards(model)
    held = {parameter for block in anatomy_of(model).local_blocks for parameter in block.parameters()}
    whole = sum(math.prod(shards[parameter].shape) for parameter in held)
    return sum(parameter.numel() for parameter in held) / max(1, whole)


@dataclass
class _Check:
    """The check of one model's config at one layout. With a mesh, every rank runs it and gets the same verdict."""

    model: PreTrainedModel
    layout: Layout
    device: torch.device
    mesh: Mesh | None = None  # None when the model is only fused, which one rank may do alone
    is_repeatable: bool = True  # false once a trial has raised, which it may do for want of memory

    def verdict(self) -> Verdict:
        """The verdict from any rank's cache, or else from a new trial."""
        subject = self._subject()
        cached = self._first_of_any_rank(_recall(subject) if subject else None)
        if cached is not None:
            return cached
        announce(f"Checking a tiny copy of this {self.model.config.model_type} config against plain transformers")
        try:
            with tiny.undisturbed(self.device):
                verdict = self._run()
        except _CannotCheck as error:
            raise ValueError(
                f"oslo cannot verify this {self.model.config.model_type} config, so its results could be wrong: "
                f"{error}. Mend what `{_command(self.model, self.layout)}` reports. To go on regardless, set "
                f"{verified.SKIP_VARIABLE}=1, and compare a batch with plain transformers."
            ) from None
        may_be_kept = all(self._from_all_ranks(self.is_repeatable and subject is not None))
        if subject and may_be_kept:
            _remember(subject, verdict)
        return verdict

    def _subject(self) -> str | None:
        """Everything that the verdict depends on, as text for the cache's key. None for a patched model."""
        identity = identity_of(self.model)
        if identity is None:
            return None
        config = self.model.config
        layout = self.layout
        description = replace(family_of(config), refuse=None) if verified.is_registered(config) else None
        cuts = (*layout.sizes, layout.pipeline_schedule, layout.splits_tokens, self._tries_every_cut())
        return repr((*identity, description, self.device.type, *cuts))

    def _attention(self) -> dict[str, str]:
        """The model's attention as a loading option, if it is eager or sdpa. The others need 16 bits or a compiler."""
        chosen = attention_implementation(self.model.config)
        return {"attn_implementation": chosen} if chosen in ("eager", "sdpa") else {}

    def _from_all_ranks(self, value: Value) -> list[Value]:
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
        faults = first.unfused_fault and second.unfused_fault, first.fused_fault and second.fused_fault
        return Verdict(*faults, second.tensor_share, second.no_images)

    def _trial(self, seed: int) -> Verdict:
        """Compares a tiny model with its plain self: first sharded, and then fused as well."""
        layout = replace(self.layout, pipeline_split=None, micro_batch_size=2)
        if self._tries_every_cut():
            model, expected = self._tiny_model(replace(layout, pipeline_schedule="interleaved"), seed)
            if fault := self._fault(lambda: model, expected):
                fault = f"cut between every two blocks (--pipeline-schedule interleaved), {fault}"
                return Verdict(fault, fault)

        model, expected = self._tiny_model(layout, seed)
        if self.mesh is not None and (fault := self._fault(lambda: model, expected)):
            return Verdict(fault, fault)
        share = max(self._from_all_ranks(_tensor_share(model))) if layout.tensor_parallel_size > 1 else 0.0
        return Verdict(None, self._fault(cast("ParallelMixin", model).fuse, expected), share, expected.no_images)

    def _tries_every_cut(self) -> bool:
        """Whether a trial under the interleaved schedule comes first, which cuts a tiny model after every block.

        The user's model is cut elsewhere than a tiny one, and a cut shows what else passes from one block to the next.
        That schedule also begins with a pass over stubs alone, so code that fails on a stub fails on every stage.
        """
        stages = self.layout.pipeline_parallel_size
        if stages == 1 or self.layout.pipeline_schedule != "1f1b":
            return False
        return len(anatomy_of(self.model).local_blocks) >= 2 * stages

    def _tiny_model(self, layout: Layout, seed: int) -> tuple[PreTrainedModel, trial.Reference]:
        """A tiny model, sharded if there is a mesh, and what it computed before that."""
        obstacle = None
        try:
            cls = self._head_class()
            config = tiny.tiny_config(cls, self.model.config, *trial.heads_and_blocks(layout))
            model = tiny.random_model(cls, config, seed, **self._attention()).to(self.device)
            model.requires_grad_()  # as after `from_pretrained`, which thaws what a model's own code freezes
            passes.check_layout(model, layout)
            expected = trial.Reference.of(copy.deepcopy(model), self.device)
        except Exception as error:
            obstacle = in_one_line(error)
        obstacle = self._first_of_any_rank(obstacle)
        if obstacle:
            raise _CannotCheck(f"it does not run at a tiny size ({obstacle})")
        if self.mesh is not None:
            passes.shard(cast(ParallelModel, model), layout, self.mesh)
        return model, expected

    def _head_class(self) -> type[PreTrainedModel]:
        """The model's own if that is a language model of transformers', and otherwise the type's usual head."""
        cls = tiny.head_class(self.model.config)
        if tiny_images.has_tower(self.model):
            cls = tiny.image_text_class(self.model.config) or cls
        if cls is None or isinstance(task_of(self.model), CausalLm | MaskedLm):
            cls = original_classes(type(self.model))[0]
        return cast("ParallelMixin", self.model)._drop_in(cls)

    def _fault(self, prepare: Callable[[], PreTrainedModel], expected: trial.Reference) -> str | None:
        """What is wrong with the model that `prepare` returns, in words, or None. It is the same on every rank."""
        try:
            results = trial.results_of(prepare(), self.device, *expected.inputs)
            wrong = trial.faults(expected.differences([results]))
            fault = f"the {', '.join(wrong)} differ from plain transformers'" if wrong else None
        except Exception as error:
            if self.mesh is not None and absent_ranks(self.mesh, "proof", computing_ranks(self.mesh), _PATIENCE):
                raise  # the others are waiting for this rank in a collective
            self.is_repeatable = False
            fault = f"a step fails with {in_one_line(error)}"
        return self._first_of_any_rank(fault)
