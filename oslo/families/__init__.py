"""Descriptions of models: where a family keeps its parts, and how each kind of head scores a batch."""

from transformers import PreTrainedConfig

from oslo.families.builtin import FAMILIES
from oslo.families.description import Family


def family_of(config: PreTrainedConfig) -> Family:
    for family in FAMILIES:
        if config.model_type in family.model_types:
            return family
    supported = ", ".join(model_type for family in FAMILIES for model_type in family.model_types)
    raise ValueError(
        f"oslo cannot shard or fuse models of type {config.model_type!r}. Use a model of one of these types: "
        f"{supported}; or load this one with plain from_pretrained, which runs it whole and unfused."
    )
