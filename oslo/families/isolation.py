"""Whether a model keeps packed documents from seeing each other when their position ids restart within a row."""

from typing import Protocol, cast

import torch
from transformers import PreTrainedModel

from oslo.compat.mixins import original_classes
from oslo.families import answer, tiny, verified
from oslo.families.harness import probe
from oslo.kernels.closeness import is_close

_FIRST_DOCUMENT_LENGTH = 4


class DropIn(Protocol):
    """What a check needs of a drop-in class, which is defined above this package."""

    _fuses_head: bool

    def _drop_in(self, cls: type) -> type[PreTrainedModel]: ...

    def fuse(self) -> PreTrainedModel: ...


@torch.compiler.disable
def require(model: PreTrainedModel) -> None:
    """Raises unless the model, which is of a drop-in class, keeps packed documents apart."""
    is_fused = cast(DropIn, model)._fuses_head
    passed_as = vars(model).setdefault("_isolates_documents", set())  # unfused, fused or both
    if is_fused in passed_as:
        return
    if reason := fault(model):
        raise ValueError(
            f"The position ids restart within a row, but this {model.config.model_type} model is not known to keep "
            f"packed documents apart: {reason}. Do not pack them, or pass an attention_mask to let them see each other."
        )
    passed_as.add(is_fused)


def fault(model: PreTrainedModel) -> str | None:
    """Why documents may not be packed for a model of a drop-in class, or None if they may. It needs no weights."""
    if verified.is_checking() or verified.recorded(model.config, verified.ISOLATION):
        return None
    found = isolates_documents(model)
    if found.kind == "no" and cast(DropIn, model)._fuses_head:
        found = _isolates_when_fused(model)
    return verified.fault(model.config, verified.ISOLATION, found)


@probe
def isolates_documents(model: PreTrainedModel) -> None:
    """Whether a tiny model like this one, unfused, gives each of two packed documents the logits that it has alone."""
    _compare_documents(_tiny_drop_in(model))


@probe
def _isolates_when_fused(model: PreTrainedModel) -> None:
    _compare_documents(cast(DropIn, _tiny_drop_in(model)).fuse())


def _tiny_drop_in(model: PreTrainedModel) -> PreTrainedModel:
    """A tiny model with a head that gives logits for each token, which oslo runs as it does the user's."""
    own = original_classes(type(model))[0]
    cls = own if model.can_generate() else tiny.head_class(model.config) or own
    return tiny.like(model, cast(DropIn, model)._drop_in(cls))


def _compare_documents(model: PreTrainedModel) -> None:
    row = tiny.padded_tokens(model, "right")["input_ids"][:1]  # (1, length); the first row has no padding
    documents = row.tensor_split([_FIRST_DOCUMENT_LENGTH], dim=1)
    position_ids = torch.cat([torch.arange(document.shape[1]) for document in documents]).unsqueeze(0)
    alone = torch.cat([model(input_ids=document, use_cache=False).logits for document in documents], dim=1)
    with answer.must_run("it takes no position ids"):
        packed = model(input_ids=row, position_ids=position_ids, use_cache=False).logits
    answer.require(is_close(packed, alone), "a tiny model with its config lets packed documents see each other")
