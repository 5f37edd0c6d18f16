"""Whether a model keeps packed documents apart when their position ids restart."""

import torch
from transformers import PreTrainedModel

from oslo.families import tiny, verified
from oslo.families.switches import switches_of

_probed: dict[tuple[type, str], bool] = {}


@torch.no_grad()
def isolates_documents(model: PreTrainedModel) -> bool:
    """For a tiny model: whether each of two packed documents gets the output that it has alone."""
    documents = tiny.padded_tokens(model, "right")["input_ids"][:1].tensor_split([4], dim=1)
    positions = torch.cat([torch.arange(document.shape[1]) for document in documents])[None]
    try:
        packed = model.eval()(input_ids=torch.cat(documents, 1), position_ids=positions, use_cache=False).logits
        alone = torch.cat([model(input_ids=document, use_cache=False).logits for document in documents], 1)
    except Exception:  # it takes no position ids, or no tokens
        return False
    return bool((packed - alone).abs().max() <= 1e-5 * alone.abs().max())


@torch.compiler.disable
def require(model: PreTrainedModel) -> None:
    """For a batch of packed documents. A type that isolates them may have a switch that does not, such as ALiBi."""
    if vars(model).get("_isolates_documents"):
        return
    config = model.config
    verified.require_isolation(config)
    if verified.is_wanted() and not verified.has_seen(config, ["isolation"]):
        key = type(config), switches_of(config)
        if key not in _probed:
            _probed[key] = _probe(model)
        if not _probed[key]:
            raise ValueError(
                f"The position ids restart within a row, but with this config a {config.model_type} model lets packed "
                "documents see each other. Do not pack them, or pass an attention_mask to allow it."
            )
    vars(model)["_isolates_documents"] = True


def _probe(model: PreTrainedModel) -> bool:
    with tiny.undisturbed():
        try:
            cls = tiny.head_class(model.config)
            probe = tiny.random_model(cls, tiny.tiny_config(cls, model.config))
        except Exception:
            return True  # as its type does. Loading has warned that this config cannot be checked.
        return isolates_documents(probe)
