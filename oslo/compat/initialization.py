"""The last step of transformers' `from_pretrained`, which initialises what the checkpoint lacks."""

from collections.abc import Collection

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, initialization


def missing_values(model: PreTrainedModel, names: Collection[str]) -> dict[str, Tensor]:
    """The values that it would draw for these parameters from torch's CPU generator. It uses up the model.

    Args:
        model: a whole one, on the meta device. Only the named parameters take memory for long.
    """
    values: dict[str, Tensor] = {}

    def initialize(module: nn.Module, path: str, owner: PreTrainedModel) -> None:
        for name, child in module.named_children():
            initialize(child, f"{path}{name}.", child if isinstance(child, PreTrainedModel) else owner)
        # Loaded ones must be on the CPU too: a model may draw values for one, which transformers then discards.
        placeholders = dict(module.named_parameters(recurse=False))
        for name, placeholder in placeholders.items():
            parameter = nn.Parameter(torch.empty_like(placeholder, device="cpu"), False)
            vars(parameter)["_is_hf_initialized"] = path + name not in names
            setattr(module, name, parameter)
        owner._init_weights(module)
        for name, placeholder in placeholders.items():
            if path + name in names:
                values[path + name] = module.get_parameter(name)
            else:
                setattr(module, name, placeholder)

    with torch.no_grad(), initialization.guard_torch_init_functions():
        initialize(model, "", model)
    return values
