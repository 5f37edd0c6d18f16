"""What an image tower keeps for the backward pass, found by encoding one picture on shapes."""

import inspect
from typing import Any, NamedTuple

from torch import nn
from transformers import PreTrainedModel

from oslo.compat.mixins import original_classes
from oslo.families.answer import in_one_line
from oslo.families.pixel_forms import forms_for
from oslo.families.vision import image_encoder, image_modules
from oslo.nested import tensors_in
from oslo.planning.ledger import Ledger
from oslo.planning.simulation import META

TRACED_BLOCKS = 2  # of each list in a tower. The first may have an input without a gradient, and so keep less
_PICTURE = (8, 8)  # in tokens. A tower of a fixed size takes its own


class TowerCost(NamedTuple):
    """Bytes for each token that an image becomes."""

    kept: float
    passing: float  # at most, above what is kept


def tower_stacks(model: PreTrainedModel) -> list[nn.ModuleList]:
    """The tower's lists that have more blocks, all alike, than are traced."""
    lists = [one for one in image_modules(model)[0].values() if isinstance(one, nn.ModuleList)]
    return [one for one in lists if len(one) > TRACED_BLOCKS and len({*map(_shapes, one)}) == 1]


def _shapes(block: nn.Module) -> tuple[object, ...]:
    return tuple(parameter.shape for parameter in block.parameters())


def trace_tower(model: PreTrainedModel, stack_paths: list[str]) -> TowerCost:
    """Call it under `on_shapes`, on a model in which all but the first blocks of those lists are skipped."""
    arguments = set(inspect.signature(original_classes(type(model))[0].forward).parameters)
    errors = []
    for form in forms_for(model.config, arguments):
        try:
            return _trace(model, stack_paths, form([[_PICTURE]]))
        except Exception as error:
            errors.append(error)
    raise ValueError(
        f"oslo cannot make an image for this {model.config.model_type} model ({in_one_line(errors[0])}). "
        "To plan without the tower's activations, pass --image-tokens 0."
    ) from errors[0]


def _trace(model: Any, stack_paths: list[str], inputs: dict[str, Any]) -> TowerCost:
    encoder: Any = image_encoder(model)
    ledger = Ledger()
    levels: dict[nn.Module, int] = {}
    stacks = [model.get_submodule(path) for path in stack_paths]
    edges = [block for stack in stacks for block in stack[TRACED_BLOCKS - 1 : TRACED_BLOCKS + 1]]
    hooks = [one.register_forward_pre_hook(lambda block, _: levels.update({block: ledger.level})) for one in edges]
    dtypes = {name: model.config.dtype for name, value in inputs.items() if value.is_floating_point()}
    try:
        with ledger:
            output = encoder.get_image_features(
                **{name: one.to(META, dtypes.get(name)) for name, one in inputs.items()}
            )
    finally:
        for hook in hooks:
            hook.remove()
    features = output.last_hidden_state if output.get("pooler_output") is None else output.pooler_output
    tokens = sum(one.numel() for one in tensors_in(features)) / model.config.get_text_config().hidden_size
    in_skipped = sum(
        (len(stack) - TRACED_BLOCKS) * (levels[stack[TRACED_BLOCKS]] - levels[stack[TRACED_BLOCKS - 1]])
        for stack in stacks
    )
    return TowerCost((ledger.level + in_skipped) / tokens, (ledger.peak - ledger.level) / tokens)
