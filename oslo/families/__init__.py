"""Descriptions of models: where a family keeps its parts, and how each kind of head scores a batch."""

from transformers import PreTrainedConfig, PreTrainedModel

from oslo.families.anatomy import Anatomy
from oslo.families.builtin import FAMILIES
from oslo.families.description import Family

_built_in = {model_type: family for family in FAMILIES for model_type in family.model_types}
registered: dict[str, Family] = {}


def register_family(family: Family) -> None:
    """Uses the description for its model types in this process, in place of oslo's own and of any refusal."""
    if not isinstance(family, Family):
        raise TypeError(f"register_family takes an oslo.Family, not {type(family).__name__}.")
    if isinstance(family.model_types, str) or not family.model_types:
        raise ValueError(f'model_types must be a tuple of names, such as ("llama",), not {family.model_types!r}.')
    registered.update(dict.fromkeys(family.model_types, family))


def family_of(config: PreTrainedConfig) -> Family:
    """Most have no written description, and get an empty one."""
    model_types = (config.model_type, config.get_text_config().model_type)
    found = (families.get(model_type) for families in (registered, _built_in) for model_type in model_types)
    return next(filter(None, found), Family(model_types[:1]))


def anatomy_of(model: PreTrainedModel) -> Anatomy:
    return Anatomy(model, family_of(model.config))
