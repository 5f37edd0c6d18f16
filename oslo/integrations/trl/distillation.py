"""On-policy distillation. TRL samples, counts the tokens and logs; oslo's heads compare the models."""

from contextlib import nullcontext
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
import trl
from torch import Tensor, nn

from oslo import call_context
from oslo.compat import trl_private
from oslo.compat.wrapped import model_in
from oslo.distributed.collectives import all_gather_objects
from oslo.distributed.mesh import Mesh
from oslo.distributed.random import seeded
from oslo.integrations.trl.online import OnlineMixin
from oslo.integrations.trl.teachers import Teacher, head_tokens
from oslo.runtime.losses.distillation import StudentHead, call_with_head
from oslo.runtime.losses.lm_loss import can_skip_logits
from oslo.runtime.losses.tasks import IGNORED
from oslo.runtime.state import ParallelModel


class DistillationTrainer(OnlineMixin, trl_private.DistillationHooks):
    """`trl.DistillationTrainer` for a model at any layout. It takes the same arguments; see docs/trainers.md."""

    args: trl.DistillationConfig
    loss_mean_over = "rows"

    @property
    def batches_per_generation(self) -> int:
        return self.args.gradient_accumulation_steps

    def prepare_arguments(self, arguments: dict[str, Any], mesh: Mesh | None) -> None:
        super().prepare_arguments(arguments, mesh)
        self.substitutes.pop("create_model_from_path", None)  # which here loads a teacher, and no reference model

    @cached_property
    def _teachers(self) -> dict[str | None, Teacher]:
        if not self.teacher_models:
            raise ValueError("Distillation needs a teacher. Pass teacher_model.")
        return {name: Teacher(module, model_in(self.model)) for name, module in self.teacher_models.items()}

    def divergence_loss(
        self, model: nn.Module, inputs: dict[str, Any], count: Tensor | None
    ) -> trl_private.DivergenceLoss:
        batch = _labelled_batch(inputs)
        names = inputs.get("teacher_id") or [None] * len(batch["labels"])
        rows = [[row for row, name in enumerate(names) if name == teacher] for teacher in self._teachers]
        output = self._compare(model, batch, rows)

        divergences = output["divergence"].sum(1)
        tokens = (batch["labels"][:, 1:] != IGNORED).sum(1).to(divergences.device)
        by_row = torch.stack([divergences.detach(), tokens.to(divergences.dtype)])
        by_teacher = torch.stack([by_row[:, own].sum(1) for own in rows], dim=1)
        total, entropy, token_count = divergences.sum(), output["entropy"].detach().sum(), tokens.sum()
        if (share := call_context.current.replica_share) is not None:
            total = total * share.gradient_scale
            count = None if count is None else count * share.replicas.size  # TRL has divided it by them
            entropy, token_count = (self.accelerator.gather(one).sum() for one in (entropy, token_count))
            if share.is_filler:
                by_teacher = torch.zeros_like(by_teacher)
        loss = total / (token_count.clamp(min=1) if count is None else count)
        return trl_private.DivergenceLoss(loss, entropy, token_count, by_teacher)

    def _compare(self, model: nn.Module, batch: dict[str, Tensor], rows: list[list[int]]) -> Any:
        """Runs each teacher on its rows, and then the student on them all."""
        student: ParallelModel = model_in(self.model)
        builds_logits = self._builds_logits(student)
        teachers = zip(self._teachers.values(), rows, strict=True)
        lessons = [teacher.lesson(batch, own, self.temperature, builds_logits) for teacher, own in teachers]
        # With stages, every micro-batch would hold a gradient of the head's weight until its backward pass.
        has_stages = student.mpu is not None and student.mpu.pipeline.size > 1
        given = [lesson for lesson in lessons if lesson is not None]
        head = StudentHead(student, given, self.temperature, self.beta, builds_logits, not has_stages)
        # A parallel model draws a seed for its dropout, which must not move the generator of TRL's shuffles.
        draws_seed = student.mpu is not None and student.training
        with seeded(self.next_seed("dropout"), self.args.device) if draws_seed else nullcontext():
            return call_with_head(model, student, head, {**batch, "output_logits": False})

    def _builds_logits(self, student: ParallelModel) -> bool:
        """Whether any head has to be called. Only the ranks that hold one can tell."""
        models = [student, *(teacher.model for teacher in self._teachers.values())]
        is_needed = not all(can_skip_logits(model) for model in models if head_tokens(model))
        return is_needed if student.mpu is None else any(all_gather_objects(is_needed, student.mpu.world))


def _labelled_batch(inputs: dict[str, Any]) -> dict[str, Tensor]:
    """The models' arguments. The labels are the tokens that the student has sampled."""
    input_ids = torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], dim=1)
    is_sampled = inputs["completion_mask"] * inputs.get("tool_mask", 1)
    return {
        "input_ids": input_ids,
        "attention_mask": torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], dim=1),
        "labels": input_ids.masked_fill(F.pad(is_sampled, (inputs["prompt_ids"].shape[1], 0)) == 0, IGNORED),
        **{name: inputs[name] for name in trl_private.DISTILLED_MEDIA if name in inputs},
    }
