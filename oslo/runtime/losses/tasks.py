"""How each kind of head scores a batch, so that the losses of its micro-batches can add up to transformers' loss.

Every loss here is a mean over targets. A micro-batch's share is its own mean, weighted by its part of those targets.
"""

import functools
import re
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
)
from transformers.utils import ModelOutput

from oslo.call_context import Batch
from oslo.compat import source
from oslo.compat.patches import author_of, is_foreign, is_stock
from oslo.families.vision import language_model
from oslo.transfer import upload

IGNORED = -100  # the label of a position that is not scored
_CAUSAL_CLASSES = frozenset(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values())
_SEQ2SEQ_CLASSES = frozenset(MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES.values())
_IMAGE_TEXT_CLASSES = frozenset(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.values())


def share(mean: Tensor, part: Tensor | int, whole: Tensor | int) -> Tensor:
    """`mean * part / whole`: what a mean over `part` targets adds to the mean over all `whole` of them."""
    part = int(part)
    whole = int(whole)
    # The mean of no targets is NaN. As in transformers, that shows only if the whole batch has none, and then it has
    # no gradient.
    counts = torch.full((), part > 0 or whole == 0, device=mean.device)
    return torch.where(counts, mean.float() * (part / max(whole, 1)), 0)


class Task:
    """How one kind of head scores a batch. This base class also stands for a model without a head."""

    # Each argument that holds labels, and the field of the model's output that holds the loss against it.
    labels: ClassVar[dict[str, str]] = {}

    def losses(self, batch: Batch) -> list[str]:
        """The fields of the output that will hold a loss: those for which the batch has all the labels."""
        lacking_labels = {loss for argument, loss in self.labels.items() if batch.get(argument) is None}
        return [loss for loss in dict.fromkeys(self.labels.values()) if loss not in lacking_labels]

    def without_labels(self, batch: Batch) -> dict[str, Any]:
        """The batch for a call that computes no loss."""
        return {name: value for name, value in batch.items() if name not in self.labels}

    def infer_problem_type(self, batch: Batch, config: PreTrainedConfig) -> None:
        """Sets `config.problem_type` from the labels as a classifier's head does, on ranks without the head too."""

    def classes(self, batch: Batch, config: PreTrainedConfig) -> dict[str, int]:
        """For the arguments that hold class indices, how many classes there are."""
        return {}

    def count(self, batch: Batch, loss: str, config: PreTrainedConfig) -> Tensor | int:
        """How many targets the loss of that name is a mean over."""
        return (batch["labels"] != IGNORED).sum()

    def shares(self, output: ModelOutput, micro: Batch, whole: Batch, config: PreTrainedConfig) -> dict[str, Tensor]:
        """What the micro-batch adds to each of the whole batch's losses, given the model's output for it."""
        return {
            loss: share(output[loss], self.count(micro, loss, config), self.count(whole, loss, config))
            for loss in self.losses(whole)
        }


class _Labelled(Task):
    labels: ClassVar = {"labels": "loss"}


class CausalLm(_Labelled):
    """Each position is scored against the next position's label."""

    def targets(self, batch: Batch) -> Tensor:
        """(batch, length): the token that each position must predict. The last position has none, and is ignored."""
        if batch.get("shift_labels") is not None:
            return batch["shift_labels"]
        return F.pad(batch["labels"][..., 1:], (0, 1), value=batch.get("ignore_index", IGNORED))

    def classes(self, batch: Batch, config: PreTrainedConfig) -> dict[str, int]:
        return dict.fromkeys(("labels", "shift_labels"), config.get_text_config().vocab_size)

    def count(self, batch: Batch, loss: str, config: PreTrainedConfig) -> Tensor | int:
        return (self.targets(batch) != batch.get("ignore_index", IGNORED)).sum()

    def shares(self, output: ModelOutput, micro: Batch, whole: Batch, config: PreTrainedConfig) -> dict[str, Tensor]:
        if whole.get("num_items_in_batch") is not None:
            return {"loss": output["loss"]}  # the model has divided by the caller's count already
        return super().shares(output, micro, whole, config)


class DoubleHeads(Task):
    """A causal LM head and a multiple-choice head, with a loss each. The tokens are (batch, choices, length)."""

    labels: ClassVar = {"labels": "loss", "mc_labels": "mc_loss"}

    def classes(self, batch: Batch, config: PreTrainedConfig) -> dict[str, int]:
        classes = {"labels": config.vocab_size}
        input_ids = batch.get("input_ids")
        if input_ids is not None and input_ids.ndim > 1:
            classes["mc_labels"] = input_ids.shape[-2]
        return classes

    def count(self, batch: Batch, loss: str, config: PreTrainedConfig) -> Tensor | int:
        targets = batch["labels"][..., 1:] if loss == "loss" else batch["mc_labels"]
        return (targets != IGNORED).sum()


class MaskedLm(_Labelled):
    """Each position is scored against its own label, as it is in a few causal models too."""

    def classes(self, batch: Batch, config: PreTrainedConfig) -> dict[str, int]:
        return {"labels": config.get_text_config().vocab_size}


class MultipleChoice(_Labelled):
    """Multiple choice, with tokens of shape (batch, choices, length); or next-sentence prediction, with two classes."""

    def classes(self, batch: Batch, config: PreTrainedConfig) -> dict[str, int]:
        input_ids = batch.get("input_ids")
        if input_ids is None:
            return {}
        is_multiple_choice = input_ids.ndim > 2
        return {"labels": input_ids.shape[1] if is_multiple_choice else 2}


class TokenClassification(_Labelled):
    """Each position has a class."""

    def classes(self, batch: Batch, config: PreTrainedConfig) -> dict[str, int]:
        return {} if config.num_labels is None else {"labels": config.num_labels}


class SequenceClassification(TokenClassification):
    """Each row or image has one class, several classes or a number, as `config.problem_type` says."""

    def infer_problem_type(self, batch: Batch, config: PreTrainedConfig) -> None:
        if config.problem_type is not None or batch.get("labels") is None:
            return
        if config.num_labels == 1:
            config.problem_type = "regression"
        elif batch["labels"].dtype in (torch.long, torch.int):
            config.problem_type = "single_label_classification"
        else:
            config.problem_type = "multi_label_classification"

    def classes(self, batch: Batch, config: PreTrainedConfig) -> dict[str, int]:
        return super().classes(batch, config) if config.problem_type == "single_label_classification" else {}

    def count(self, batch: Batch, loss: str, config: PreTrainedConfig) -> Tensor | int:
        if config.problem_type == "single_label_classification":
            return super().count(batch, loss, config)
        return len(batch["labels"])  # the other problems cannot ignore a row


class QuestionAnswering(Task):
    """The loss is the mean of two cross entropies over positions: where the answer starts, and where it ends."""

    labels: ClassVar = {"start_positions": "loss", "end_positions": "loss"}

    def shares(self, output: ModelOutput, micro: Batch, whole: Batch, config: PreTrainedConfig) -> dict[str, Tensor]:
        # Positions past the end are ignored, so starts and ends have counts of their own and no one weight serves.
        start_share = _position_share(output["start_logits"], micro["start_positions"], whole["start_positions"])
        end_share = _position_share(output["end_logits"], micro["end_positions"], whole["end_positions"])
        return {"loss": (start_share + end_share) / 2}


def _position_share(logits: Tensor, positions: Tensor, whole_positions: Tensor) -> Tensor:
    """The summed cross entropy of a micro-batch's (rows, length) logits, over the whole batch's number of targets."""
    length = logits.shape[1]
    targets = upload(positions.flatten().clamp(0, length), logits.device)
    total = F.cross_entropy(logits.float(), targets, ignore_index=length, reduction="sum")
    return total / (whole_positions < length).sum()


_TASK_BY_CLASS_SUFFIX = {
    "DoubleHeadsModel": DoubleHeads(),
    "ForMaskedLM": MaskedLm(),
    "ForMultipleChoice": MultipleChoice(),
    "ForNextSentencePrediction": MultipleChoice(),
    "ForTokenClassification": TokenClassification(),
    "ForSequenceClassification": SequenceClassification(),
    "ForImageClassification": SequenceClassification(),
    "ForQuestionAnswering": QuestionAnswering(),
}

# What a causal model's `forward` may assign to its logits and its loss, if oslo is to compute that loss in its place.
_SCALED = r"( [*/] [\w.]+)?"
_PLAIN_ASSIGNMENTS = (
    r"(lm_)?logits = self\.\w+\((?!logits).*\)(\.(float|contiguous)\(\))?" + _SCALED,  # the head
    r"(lm_)?logits = logits(\.float\(\))?" + _SCALED,
    r"logits = torch\.tanh\(logits\)",  # soft-capping
    r"loss = None",
    r"loss = self\.loss_function\((logits=)?(lm_)?logits, (labels=)?labels, .*",
    r"loss \+= self\.(config\.text_config\.)?router_aux_loss_coef \* aux_loss\S*",
)
_INNER_LOGITS = r"^logits = outputs(\[0\]|\.logits)$"  # where the head is that of a whole causal model inside


@torch.compiler.disable
def task_of(model: PreTrainedModel) -> Task | None:
    """How the model scores a batch. None if that is not known, as when its `forward` is someone's own, or patched."""
    if not is_stock(model):
        return None
    author = author_of(model)
    if author.__name__ in _CAUSAL_CLASSES:
        names = source.names(model)
        adds_z_loss = any("z_loss" in name for name in names) and getattr(model, "z_loss_coefficient", True)
        if adds_z_loss:
            return None  # a mean over all positions, besides the one over targets
        # transformers' `loss_function` shifts the labels. The causal models that do without it take them as they are.
        return CausalLm() if "loss_function" in names else MaskedLm()
    if author.__name__ in _IMAGE_TEXT_CLASSES and not model.config.is_encoder_decoder:
        return CausalLm() if "loss_function" in source.names(model) else None
    if author.__name__ in _SEQ2SEQ_CLASSES and model.config.is_encoder_decoder:
        return None if "aux_loss" in source.names(model) else MaskedLm()  # they shift the decoder's input instead
    if model.base_model is model:
        return Task()
    for suffix, task in _TASK_BY_CLASS_SUFFIX.items():
        if author.__name__.endswith(suffix):
            return task
    return None


def has_plain_loss(model: PreTrainedModel) -> bool:
    """Whether a causal model is known to do no more to its logits than scale, cap and take the cross entropy."""
    code = source.text(model)
    if code is None or is_foreign(model.loss_function):
        return False
    inner = language_model(model)
    if inner is not None and inner.get_output_embeddings() is not None:
        return has_plain_loss(inner) and _is_plain(re.sub(_INNER_LOGITS, "", code, flags=re.MULTILINE))
    return _is_plain(code)


@functools.cache
def _is_plain(code: str) -> bool:
    if "z_loss" in code:
        return False
    for assignment in re.findall(r"^ *((?:lm_)?(?:logits|loss)(?:\[.*\])? \+?= .*)$", code, re.MULTILINE):
        if not any(re.fullmatch(pattern, assignment) for pattern in _PLAIN_ASSIGNMENTS):
            return False
    return True
