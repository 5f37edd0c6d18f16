"""Whether a model keeps packed documents from seeing each other when their position ids restart within a row."""

import torch
from transformers import PreTrainedModel

from oslo.compat.mixins import original_classes
from oslo.families import anatomy_of, answer, tiny, verified
from oslo.families.harness import probe
from oslo.kernels.closeness import is_close
from oslo.mixers import blocks_of
from oslo.mixers.rows import follow_rows
from oslo.runtime.state import ParallelModel

_FIRST_DOCUMENT_LENGTH = 4
_TOLERANCE = 1e-4  # a recurrence adds up in another order when it is packed. A leak is thousands of times larger


@torch.compiler.disable
def require(model: ParallelModel, option: str | None = None) -> None:
    """Raises unless the model keeps packed documents apart. `option` is the trainer's that asks for them, if any."""
    if model._following is None:  # it is neither parallel nor fused
        anatomy = anatomy_of(model)
        model._following = follow_rows(anatomy, blocks_of(anatomy))
    if reason := model._following.obstacle or (None if vars(model).get("_isolates_documents") else fault(model)):
        finding = f"this {model.config.model_type} model is not known to keep packed documents apart: {reason}"
        if option is not None:
            raise ValueError(f"{option}=True puts several records in a row, but {finding}. Leave {option} out.")
        raise ValueError(
            f"The position ids restart within a row, but {finding}. Do not pack them, or pass an attention_mask to let "
            "them see each other."
        )
    vars(model)["_isolates_documents"] = True


def fault(model: PreTrainedModel) -> str | None:
    """Why documents may not be packed for a model with this class and config, or None if they may."""
    if verified.is_checking() or verified.recorded(model.config, verified.ISOLATION):
        return None
    return verified.fault(model.config, verified.ISOLATION, isolates_documents(model))


@probe
def isolates_documents(model: PreTrainedModel) -> None:
    """Whether a tiny model like this one gives each of two packed documents the logits that it has alone."""
    own = original_classes(type(model))[0]
    small = tiny.like(model, own if model.can_generate() else tiny.head_class(model.config) or own)
    anatomy = anatomy_of(small)
    follow_rows(anatomy, blocks_of(anatomy))

    row = tiny.padded_tokens(small, "right")["input_ids"][:1]  # (1, length); the first row has no padding
    documents = row.tensor_split([_FIRST_DOCUMENT_LENGTH], dim=1)
    position_ids = torch.cat([torch.arange(document.shape[1]) for document in documents]).unsqueeze(0)
    alone = torch.cat([small(input_ids=document, use_cache=False).logits for document in documents], dim=1)
    with answer.must_run("it takes no position ids"):
        packed = small(input_ids=row, position_ids=position_ids, use_cache=False).logits
    answer.require(
        is_close(packed, alone, _TOLERANCE), "a tiny model with its config lets packed documents see each other"
    )
