"""The trainer's loss: a mean over all the targets of the global batch."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from oslo.runtime.losses.tasks import IGNORED, CausalLm, QuestionAnswering, Task, task_of
from oslo.training.building import virtual_tokens
from oslo.training.state import TrainedModel


class GPTLMLoss(nn.Module):
    """Cross entropy of each position's logits against the next label.

    Args:
        ignore_index: a label that does not count. Labels of -100 never do.
        label_smoothing: as in torch's `cross_entropy`.
    """

    def __init__(self, ignore_index: int = IGNORED, label_smoothing: float = 0.0) -> None:
        super().__init__()
        self.ignore_index = ignore_index
        self.label_smoothing = label_smoothing

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        """logits: (..., length, vocabulary); labels: (..., length), not shifted."""
        targets = labels[..., 1:].masked_fill(labels[..., 1:] == self.ignore_index, IGNORED).flatten()
        scores = logits[..., :-1, :].flatten(0, -2).float()
        return F.cross_entropy(scores, targets.to(scores.device), label_smoothing=self.label_smoothing)


class Targets:
    """Counts what a batch's loss is a mean over."""

    def __init__(
        self, model: TrainedModel, base: PreTrainedModel, loss_fn: Callable[..., Tensor] | None = None
    ) -> None:
        self._task = task_of(base) or Task()
        self._config = base.config
        self._virtual = virtual_tokens(model)
        self.is_causal = isinstance(self._task, CausalLm)
        self._ignored = loss_fn.ignore_index if isinstance(loss_fn, GPTLMLoss) else IGNORED
        # The head computes that one itself, without building the logits.
        is_heads_own = type(loss_fn) is GPTLMLoss and not loss_fn.label_smoothing and self.is_causal
        self.loss_fn = None if is_heads_own else loss_fn

    def prepare(self, batch: dict[str, Any], counts: bool = True) -> tuple[dict[str, Any], int]:
        """Returns the arguments of the call, and its number of targets.

        A batch with no target gets dummy labels, so that its loss is not NaN, and counts as 0. So does a batch for
        which `counts` is False, which only keeps its replica in step with the others.
        """
        if isinstance(self._task, QuestionAnswering):
            return batch, len(batch["input_ids"]) if counts else 0
        if not isinstance(labels := batch.get("labels"), Tensor):
            raise ValueError(f"The dataset's items need labels, but have only {', '.join(batch)}.")
        if len(self._task.losses(batch)) > 1:
            raise ValueError(
                "The trainer takes one mean over the global batch, and mc_labels add a second. Leave them out, or "
                "train both heads with oslo.forward_backward."
            )
        batch = {**batch, "use_cache": False} if self.is_causal else dict(batch)
        if self._ignored != IGNORED:
            batch["labels"] = labels = labels.masked_fill(labels == self._ignored, IGNORED)
        self._task.infer_problem_type(batch, self._config)
        scored = F.pad(labels, (1, 0), value=IGNORED) if self._virtual and self.is_causal else labels
        count = int(self._task.count({**batch, "labels": scored}, "loss", self._config))
        if not count:
            if self.is_causal and labels.shape[-1] == 1:
                batch = {key: v.repeat(1, 2) if isinstance(v, Tensor) else v for key, v in batch.items()}
            dummy_label = 1 if self._ignored == 0 else 0
            batch["labels"] = torch.full_like(batch["labels"], dummy_label)
        return batch, count if counts else 0
