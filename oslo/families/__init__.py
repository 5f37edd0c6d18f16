"""Descriptions of models: where one keeps its blocks, what is in them, and what that computes.

`description.py` has the terms for a family, `builtin.py` the families that oslo ships, and `anatomy.py` finds the
blocks. `block.py` is what the passes know of each, and `describe.py` works that out. The other files find out whether a
description is right for a given config.
"""

from transformers import PreTrainedConfig, PreTrainedModel

from oslo.families.anatomy import Anatomy
from oslo.families.builtin import FAMILIES
from oslo.families.description import Family

# Both are by model type.
_built_in = {model_type: family for family in FAMILIES for model_type in family.model_types}
registered: dict[str, Family] = {}


def register_family(family: Family) -> None:
    """Tells oslo where the models of some types keep their parts. Call it on every rank, before loading.

    The description holds for this process. It replaces oslo's own, and lifts any refusal of those types.

    Args:
        family: the description. Whatever it leaves out is derived from the model.

    Raises:
        TypeError: if `family` is not an `oslo.Family`.
        ValueError: if its `model_types` is empty, or is one string in place of a tuple.
    """
    if not isinstance(family, Family):
        raise TypeError(f"register_family takes an oslo.Family, not {type(family).__name__}.")
    if isinstance(family.model_types, str) or not family.model_types:
        raise ValueError(f'model_types must be a tuple of names, such as ("llama",), not {family.model_types!r}.')
    for model_type in family.model_types:
        registered[model_type] = family


def family_of(config: PreTrainedConfig) -> Family:
    """The config's description: the user's, or else oslo's. Most types have neither, and get an empty one."""
    model_types = (config.model_type, config.get_text_config().model_type)
    for families in (registered, _built_in):
        for model_type in model_types:
            if model_type in families:
                return families[model_type]
    return Family((config.model_type,))


def anatomy_of(model: PreTrainedModel) -> Anatomy:
    """The model's parts, found by its family's description."""
    return Anatomy(model, family_of(model.config))
