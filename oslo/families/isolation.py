"""Whether a model keeps packed documents from seeing each other when their position ids restart within a row."""

import torch
from transformers import PreTrainedModel

from oslo.families import tiny, verified
from oslo.families.switches import switches_of

_FIRST_DOCUMENT_LENGTH = 4
_probed: dict[tuple[type, str], bool] = {}  # by a config's class and switches


@torch.no_grad()
def isolates_documents(model: PreTrainedModel) -> bool:
    """Runs a tiny model to see whether each of two packed documents gets the logits that it has alone."""
    row = tiny.padded_tokens(model, "right")["input_ids"][:1]  # (1, length); the first row has no padding
    documents = row.tensor_split([_FIRST_DOCUMENT_LENGTH], dim=1)
    position_ids = torch.cat([torch.arange(document.shape[1]) for document in documents]).unsqueeze(0)
    try:
        model.eval()
        packed = model(input_ids=row, position_ids=position_ids, use_cache=False).logits
        alone = torch.cat([model(input_ids=document, use_cache=False).logits for document in documents], dim=1)
    except Exception:  # it takes no position ids, or no tokens
        return False
    return bool((packed - alone).abs().max() <= 1e-5 * alone.abs().max())


@torch.compiler.disable
def require(model: PreTrainedModel) -> None:
    """Raises unless the model keeps packed documents apart.

    Its type must have done so in the sweep. A config that the sweep has not seen is probed as well, since it may have a
    switch, such as ALiBi, that undoes the isolation.
    """
    if vars(model).get("_isolates_documents"):
        return
    config = model.config
    verified.require_isolation(config)
    if verified.should_check() and not verified.passed_sweep(config, ["isolation"]):
        key = (type(config), switches_of(config))
        if key not in _probed:
            _probed[key] = _probe(model)
        if not _probed[key]:
            raise ValueError(
                f"The position ids restart within a row, but with this config a {config.model_type} model lets packed "
                "documents see each other. Do not pack them, or pass an attention_mask to allow it."
            )
    vars(model)["_isolates_documents"] = True


def _probe(model: PreTrainedModel) -> bool:
    """Whether a tiny model with the same switches isolates documents."""
    with tiny.undisturbed():
        try:
            cls = tiny.head_class(model.config)
            tiny_model = tiny.random_model(cls, tiny.tiny_config(cls, model.config))
        except Exception as error:
            raise ValueError(
                f"The position ids restart within a row, but this {model.config.model_type} config cannot be built at "
                f"a tiny size ({error}), so oslo cannot check that it keeps packed documents apart. Do not pack them, "
                f"or to go on regardless set {verified.SKIP_VARIABLE}=1."
            ) from error
        return isolates_documents(tiny_model)
