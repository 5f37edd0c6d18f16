"""Heads that run in place of a teacher's and a student's own, and between them give the divergence at each position."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from oslo import call_context
from oslo.call_context import Batch
from oslo.kernels.arguments import at_positions, wide_dtype
from oslo.kernels.divergence import Divergences, FrozenHead, divergences_of_logits, head_divergences
from oslo.parallel.context.decoder import current_split
from oslo.runtime.losses import router_loss
from oslo.runtime.losses.lm_loss import LABELS, HeadArguments, forward_to_head
from oslo.runtime.losses.tasks import IGNORED, CausalLm
from oslo.runtime.state import ParallelModel
from oslo.transfer import upload


@dataclass
class StatesOutput(ModelOutput):
    states: Tensor | None = None  # (rows, length, ...)


@dataclass
class DivergencesOutput(ModelOutput):
    """The fields of `Divergences`: (rows, length), at the position before each label."""

    divergence: Tensor | None = None
    entropy: Tensor | None = None


class TeacherHead:
    """A value for `call_context.current.head`, whose output is the head's input or, with `builds_logits`, the logits.

    Attributes:
        arguments: of the last call, on the ranks that hold a part of the head.
    """

    def __init__(self, model: PreTrainedModel, temperature: float, builds_logits: bool) -> None:
        self._model = model
        self._temperature = temperature
        self._builds_logits = builds_logits
        self.arguments: HeadArguments | None = None

    def __call__(self, forward: Callable[..., ModelOutput], batch: Batch) -> StatesOutput:
        if self._builds_logits:
            return StatesOutput(_logits(forward, batch, self._temperature))
        split = current_split()
        _, head = forward_to_head(self._model, forward, _without_labels(batch), self._temperature)
        if getattr(self._model, "_has_fsdp", False):  # which frees them when the call ends
            head["weight"] = head["weight"].clone()
            head["bias"] = None if head["bias"] is None else head["bias"].clone()
        self.arguments = head
        return StatesOutput(head["hidden"] if split is None else split.parts.gather(head["hidden"]))


class Lesson(NamedTuple):
    """What one teacher has computed for a batch."""

    places: Tensor  # (rows, length), on the host: the row of `states` for each position, or -1 if it has none
    states: Tensor  # what `TeacherHead` gives, for the scored positions alone
    weight: Tensor | None  # the teacher's head for the student's tokens on this rank. None if `states` are logits
    bias: Tensor | None = None
    soft_cap: float | None = None


@dataclass(frozen=True)
class StudentHead:
    """A value for `call_context.current.head`. Each labelled position is in one of the lessons.

    Attributes:
        beta, expects_equal_weights: as in `head_divergences`.
    """

    model: ParallelModel
    lessons: Sequence[Lesson]
    temperature: float
    beta: float
    builds_logits: bool
    expects_equal_weights: bool = False

    def __call__(self, forward: Callable[..., ModelOutput], batch: Batch) -> DivergencesOutput:
        targets = CausalLm().targets(batch)
        first_row = call_context.current.first_row
        places = [lesson.places[first_row : first_row + len(targets)] for lesson in self.lessons]
        split = None  # of the results
        if self.builds_logits:
            logits = _logits(forward, batch, self.temperature)
            parts = [self._of_logits(logits, *pair) for pair in zip(self.lessons, places, strict=True)]
        else:
            split = current_split()
            _, head = forward_to_head(self.model, forward, _without_labels(batch), self.temperature)
            if split is not None:
                places = [split.parts.cut(one) for one in places]
            parts = [self._of_head(head, *pair) for pair in zip(self.lessons, places, strict=True)]
        totals = [torch.stack(values).sum(0) for values in zip(*parts, strict=True)]
        return DivergencesOutput(*(totals if split is None else map(split.parts.gather, totals)))

    def _of_head(self, head: HeadArguments, lesson: Lesson, places: Tensor) -> Divergences:
        assert lesson.weight is not None
        return head_divergences(
            **head,
            targets=torch.where(places < 0, IGNORED, 0),
            teacher=FrozenHead(_states_at(lesson, places), lesson.weight, lesson.bias, lesson.soft_cap),
            beta=self.beta,
            expects_equal_weights=self.expects_equal_weights,
            use_native=self.model._fuses_head,
        )

    def _of_logits(self, logits: Tensor, lesson: Lesson, places: Tensor) -> Divergences:
        positions = upload((places.flatten() >= 0).nonzero()[:, 0], logits.device)
        values = divergences_of_logits(logits.flatten(0, 1)[positions], _states_at(lesson, places), self.beta)
        return Divergences(*(at_positions(one, positions, places.shape) for one in values))


def call_with_head(module: nn.Module, model: PreTrainedModel, head: call_context.Head, batch: Batch) -> ModelOutput:
    """Calls `module`, which is `model` or a wrapper around it. The model need not be one of oslo's."""
    batch = {**batch, "use_cache": False, "return_dict": True}
    if router_loss.is_wanted(model, batch):
        batch[router_loss.SWITCH] = False  # their loss is no part of a divergence
    if not isinstance(model, ParallelModel):
        return head(module, batch)
    with call_context.using(head=head):
        return module(**batch)


def _states_at(lesson: Lesson, places: Tensor) -> Tensor:
    return lesson.states[upload(places[places >= 0], lesson.states.device)]


def _without_labels(batch: Batch) -> Batch:
    return {name: value for name, value in batch.items() if name not in LABELS}


def _logits(forward: Callable[..., ModelOutput], batch: Batch, temperature: float) -> Tensor:
    logits = forward(**_without_labels(batch))["logits"]
    return logits.to(wide_dtype(logits)) / temperature
