"""How each kind of head scores a batch, so that the losses of its micro-batches can add up to transformers' loss.

Every loss here is a mean over targets. A micro-batch's share is its own mean, weighted by its part of those targets.
"""

import functools
import re
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from oslo.compat import source
from oslo.compat.patches import author_of, is_foreign, is_stock

Batch = Mapping[str, Any]
IGNORED = -100
_CAUSAL_CLASSES = frozenset(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values())


def share(mean: Tensor, part: Tensor | int, whole: Tensor | int) -> Tensor:
    """A mean over `part` of `whole` targets, as its term of the mean over them all."""
    part = torch.as_tensor(part, device=mean.device)
    whole = torch.as_tensor(whole, device=mean.device)
    # The mean of no targets is NaN. As in transformers, that shows only if the whole batch has none, and then it has
    # no gradient.
    weight = part / whole.clamp(min=1)
    return torch.where((part > 0) | (whole == 0), mean.float() * weight, 0)


class Task:
    """A model without a head, and the base of those with one."""

    labels: ClassVar[dict[str, str]] = {}  # the arguments that hold labels, and the output that each is scored in

    def losses(self, batch: Batch) -> list[str]:
        """The outputs that will hold a loss for this batch."""
        given = {name for name in self.labels if batch.get(name) is not None}
        scored = dict.fromkeys(self.labels.values())
        return [loss for loss in scored if all(name in given for name in self.labels if self.labels[name] == loss)]

    def without_labels(self, batch: Batch) -> dict[str, Any]:
        return {name: value for name, value in batch.items() if name not in self.labels}

    def settle(self, batch: Batch, config: PreTrainedConfig) -> None:
        """Makes the changes to the config that the head makes on seeing labels, on ranks without the head too."""

    def classes(self, batch: Batch, config: PreTrainedConfig) -> dict[str, int]:
        """For the arguments that hold class indices, how many classes there are."""
        return {}

    def count(self, batch: Batch, loss: str, config: PreTrainedConfig) -> Tensor | int:
        """How many targets the loss is a mean over."""
        return (batch["labels"] != IGNORED).sum()

    def shares(self, output: Any, micro: Batch, whole: Batch, config: PreTrainedConfig) -> dict[str, Tensor]:
        """The micro-batch's terms of the whole batch's losses."""
        return {
            loss: share(output[loss], self.count(micro, loss, config), self.count(whole, loss, config))
            for loss in self.losses(whole)
        }


class CausalLm(Task):
    labels: ClassVar = {"labels": "loss"}

    def targets(self, batch: Batch) -> Tensor:
        """The token that each position must predict."""
        if batch.get("shift_labels") is not None:
            return batch["shift_labels"]
        return F.pad(batch["labels"][..., 1:], (0, 1), value=batch.get("ignore_index", IGNORED))

    def classes(self, batch: Batch, config: PreTrainedConfig) -> dict[str, int]:
        return dict.fromkeys(("labels", "shift_labels"), config.get_text_config().vocab_size)

    def count(self, batch: Batch, loss: str, config: PreTrainedConfig) -> Tensor | int:
        return (self.targets(batch) != batch.get("ignore_index", IGNORED)).sum()

    def shares(self, output: Any, micro: Batch, whole: Batch, config: PreTrainedConfig) -> dict[str, Tensor]:
        if whole.get("num_items_in_batch") is not None:
            return {"loss": output["loss"]}  # already a sum over a count that the caller chose
        return super().shares(output, micro, whole, config)


class DoubleHeads(Task):
    labels: ClassVar = {"labels": "loss", "mc_labels": "mc_loss"}

    def classes(self, batch: Batch, config: PreTrainedConfig) -> dict[str, int]:
        tokens = batch.get("input_ids")
        choices = {"mc_labels": tokens.shape[-2]} if tokens is not None and tokens.ndim > 1 else {}
        return {"labels": config.vocab_size, **choices}

    def count(self, batch: Batch, loss: str, config: PreTrainedConfig) -> Tensor | int:
        return ((batch["labels"][..., 1:] if loss == "loss" else batch["mc_labels"]) != IGNORED).sum()


class MaskedLm(Task):
    """Each position is scored against its own label, as it is in a few causal models too."""

    labels: ClassVar = {"labels": "loss"}

    def classes(self, batch: Batch, config: PreTrainedConfig) -> dict[str, int]:
        return {"labels": config.get_text_config().vocab_size}


class Choice(Task):
    labels: ClassVar = {"labels": "loss"}

    def classes(self, batch: Batch, config: PreTrainedConfig) -> dict[str, int]:
        tokens = batch.get("input_ids")
        return {} if tokens is None else {"labels": tokens.shape[1] if tokens.ndim > 2 else 2}


class TokenClassification(Task):
    labels: ClassVar = {"labels": "loss"}

    def classes(self, batch: Batch, config: PreTrainedConfig) -> dict[str, int]:
        return {"labels": config.num_labels}


class SequenceClassification(Task):
    labels: ClassVar = {"labels": "loss"}

    def settle(self, batch: Batch, config: PreTrainedConfig) -> None:
        if config.problem_type is not None or batch.get("labels") is None:
            return
        if config.num_labels == 1:
            config.problem_type = "regression"
        elif batch["labels"].dtype in (torch.long, torch.int):
            config.problem_type = "single_label_classification"
        else:
            config.problem_type = "multi_label_classification"

    def classes(self, batch: Batch, config: PreTrainedConfig) -> dict[str, int]:
        return {"labels": config.num_labels} if config.problem_type == "single_label_classification" else {}

    def count(self, batch: Batch, loss: str, config: PreTrainedConfig) -> Tensor | int:
        return super().count(batch, loss, config) if self.classes(batch, config) else len(batch["labels"])


class QuestionAnswering(Task):
    labels: ClassVar = {"start_positions": "loss", "end_positions": "loss"}

    def shares(self, output: Any, micro: Batch, whole: Batch, config: PreTrainedConfig) -> dict[str, Tensor]:
        # Positions past the end are ignored, so starts and ends have counts of their own and no one weight serves.
        halves = []
        for end in ("start", "end"):
            logits = output[f"{end}_logits"].float()
            length = logits.shape[1]
            positions = micro[f"{end}_positions"].flatten().clamp(0, length)
            total = F.cross_entropy(logits, positions, ignore_index=length, reduction="sum")
            halves.append(total / (whole[f"{end}_positions"] < length).sum())
        return {"loss": (halves[0] + halves[1]) / 2}


_BY_SUFFIX = {
    "DoubleHeadsModel": DoubleHeads(),
    "ForMaskedLM": MaskedLm(),
    "ForMultipleChoice": Choice(),
    "ForNextSentencePrediction": Choice(),
    "ForTokenClassification": TokenClassification(),
    "ForSequenceClassification": SequenceClassification(),
    "ForImageClassification": SequenceClassification(),
    "ForQuestionAnswering": QuestionAnswering(),
}
_PLAIN_STEP = re.compile(
    r"(lm_)?logits = (self\.\w+\((?!logits).*\)(\.(float|contiguous)\(\))?|logits(\.float\(\))?)( [*/] [\w.]+)?"
    r"|logits = torch\.tanh\(logits\)"
    r"|loss = (None|self\.loss_function\((logits=)?(lm_)?logits, (labels=)?labels, .*)"
    r"|loss \+= self\.router_aux_loss_coef \* aux_loss\S*"
)


@torch.compiler.disable
def task_of(model: PreTrainedModel) -> Task | None:
    """None for a class about whose loss nothing is known, such as one whose `forward` is someone's own, or patched."""
    if not is_stock(model):
        return None
    author = author_of(model)
    if author.__name__ in _CAUSAL_CLASSES:
        names = source.names(model)
        if any("z_loss" in name for name in names) and getattr(model, "z_loss_coefficient", True):
            return None  # a mean over all positions, besides the one over targets
        return CausalLm() if "loss_function" in names else MaskedLm()
    if model.base_model is model:
        return Task()
    return next((task for suffix, task in _BY_SUFFIX.items() if author.__name__.endswith(suffix)), None)


def has_plain_loss(model: PreTrainedModel) -> bool:
    """Whether a causal model is known to do no more to its logits than scale, cap and take the cross entropy."""
    code = source.text(model)
    return code is not None and _is_plain(code) and not is_foreign(model.loss_function)


@functools.cache
def _is_plain(code: str) -> bool:
    steps = re.findall(r"^ *((?:lm_)?(?:logits|loss) \+?= .*)$", code, re.MULTILINE)
    return "z_loss" not in code and all(map(_PLAIN_STEP.fullmatch, steps))
