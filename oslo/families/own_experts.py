"""Experts that a model stacks in a way of its own, and not behind transformers' experts interface.

Their own `forward` runs, on a rank's slices. They have no formula, and so no kernel.
"""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NoReturn, Self

from torch import nn
from transformers import PreTrainedConfig

from oslo.compat.linear import is_linear
from oslo.compat.transformers_private import is_expert_stack
from oslo.families.anatomy import Anatomy
from oslo.families.answer import Mismatch
from oslo.families.assumptions import argument_names
from oslo.families.block import Body
from oslo.families.config_fields import EXPERTS_PER_TOKEN, largest


class Calling(Enum):
    """What a stack's `forward` takes."""

    ROUTED = auto()  # the tokens, their experts and their routing weights, as in DBRX
    SORTED = auto()  # rows that are sorted by expert, and a list of how many each expert has, as in JetMoE
    DENSE = auto()  # all the tokens for each expert in turn, with zeros for those that it does not get, as in Llama 4


def calling_of(module: nn.Module) -> Calling | None:
    """None unless the module is such a stack, in whose parameters each expert has equally many rows, in turn."""
    experts = vars(module).get("num_experts")
    if not isinstance(experts, int) or experts < 1 or is_expert_stack(module) or any(map(is_linear, module.modules())):
        return None
    shapes = [parameter.shape for parameter in module.parameters()]
    is_stacked = bool(shapes) and all(len(shape) == 3 and shape[0] == experts for shape in shapes)
    # A router has one matrix, with a row for each expert.
    is_flat = len(shapes) > 1 and all(len(shape) == 2 and shape[0] % experts == 0 for shape in shapes)
    arguments = len(argument_names(module))
    if arguments == 3 and (is_stacked or is_flat):
        return Calling.ROUTED
    return {1: Calling.DENSE, 2: Calling.SORTED}.get(arguments) if is_stacked else None


def is_any_stack(module: nn.Module) -> bool:
    """Whether the module is a stack of experts, transformers' or a model's own."""
    return is_expert_stack(module) or calling_of(module) is not None


def experts_per_token(anatomy: Anatomy) -> int:
    """By the text config, or a config inside it."""
    config = anatomy.model.config.get_text_config()
    inner = [value for value in vars(config).values() if isinstance(value, PreTrainedConfig)]
    counts = (largest(vars(one), EXPERTS_PER_TOKEN) for one in (config, *inner))
    return next(filter(None, counts), 1)


@dataclass(frozen=True, kw_only=True)
class OwnExperts(Body):
    """A stack of experts that a router chooses among."""

    unit = "experts"

    calling: Calling
    chosen: int  # by each token

    @classmethod
    def find(cls, module: nn.Module, path: str, anatomy: Anatomy) -> Self | None:
        if (calling := calling_of(module)) is None:
            return None
        return cls(path=path, count=vars(module)["num_experts"], calling=calling, chosen=experts_per_token(anatomy))

    def derive(self, holder: nn.Module) -> NoReturn:
        raise Mismatch("its experts are stacked in a way of their own")


@dataclass(frozen=True, kw_only=True)
class SharedExperts(Body):
    """Gated MLPs that every token goes through, stacked in three parameters. They are few, so ranks divide features."""

    unit = "MLP features"
    feature_dims = (("gate_proj", 1), ("up_proj", 1), ("down_proj", 2))  # after the dimension of the experts

    @classmethod
    def find(cls, module: nn.Module, path: str, anatomy: Anatomy) -> Self | None:
        shapes = {name: tuple(parameter.shape) for name, parameter in module.named_parameters()}
        if len(shapes.get("up_proj", ())) != 3:
            return None
        experts, features, _ = shapes["up_proj"]
        first, last = (experts, features, anatomy.hidden_size), (experts, anatomy.hidden_size, features)
        fits = shapes == {"gate_proj": first, "up_proj": first, "down_proj": last}
        return cls(path=path, count=features) if fits else None

    def derive(self, holder: nn.Module) -> NoReturn:
        raise Mismatch("its shared experts are stacked")
