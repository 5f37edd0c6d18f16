"""The weights that transformers keeps in fp32 in a 16-bit model, such as a router's. No engine may round them."""

import re

import torch
from torch import nn
from transformers import PreTrainedModel

from oslo.compat.transformers_private import dtypes_by_pattern
from oslo.distributed.shard import known_shards


def precise_parameters(model: PreTrainedModel, dtype: torch.dtype | None) -> dict[nn.Parameter, str]:
    """Each with its name in the whole model, for a parallel model that is to compute in that dtype."""
    patterns = [pattern.replace("*", ".*") for pattern in dtypes_by_pattern(model, dtype)] if dtype else []
    if not patterns:
        return {}
    matches = re.compile("|".join(patterns)).search
    names = {parameter: shard.name for parameter, shard in known_shards(model).items()}
    return {parameter: name for parameter, name in names.items() if parameter.is_floating_point() and matches(name)}
