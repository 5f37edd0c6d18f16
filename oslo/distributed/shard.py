"""Which part of which original tensor a local parameter holds.

Loading, initialising, saving and gradient norms all work from these records, and know nothing else of the layout.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Shard:
    name: str  # of the original parameter; for tied weights, the first of their names
    shape: tuple[int, ...]  # of the original parameter
    dim: int = 0
    ranges: tuple[range, ...] | None = None  # along `dim`, stored end to end; None is the whole tensor
    tensor_copy: bool = False  # an earlier tensor rank holds the same values
    stage_copy: bool = False  # an earlier stage holds the same values

    @property
    def is_primary(self) -> bool:
        """Within a replica, the primary shards hold each element of the model exactly once."""
        return not (self.tensor_copy or self.stage_copy)

    @property
    def local_shape(self) -> tuple[int, ...]:
        if self.ranges is None:
            return self.shape
        return (*self.shape[: self.dim], sum(map(len, self.ranges)), *self.shape[self.dim + 1 :])

    def pieces(self) -> Iterator[tuple[Any, Any]]:
        """For each range, its index in the original tensor and its index in the local one."""
        if self.ranges is None:
            yield ..., ...
            return
        lead, offset = (slice(None),) * self.dim, 0
        for part in self.ranges:
            yield (*lead, slice(part.start, part.stop)), (*lead, slice(offset, offset + len(part)))
            offset += len(part)

    def take(self, whole: Any, out: Tensor) -> Tensor:
        """Fills `out` from `whole`, which is a tensor or anything that reads one when it is sliced."""
        with torch.no_grad():
            for there, here in self.pieces():
                out[here] = whole[there]
        return out

    def put(self, local: Tensor, whole: Tensor) -> None:
        for there, here in self.pieces():
            whole[there] = local[here]


def split_evenly(total: int, parts: int) -> list[range]:
    """Consecutive ranges whose lengths differ by at most one, the longer first."""
    size, longer = divmod(total, parts)
    edges = [index * size + min(index, longer) for index in range(parts + 1)]
    return [range(start, stop) for start, stop in pairwise(edges)]


def records(module: nn.Module) -> dict[str, Shard]:
    """The records of a module's own parameters, by attribute.

    The module keeps them because attributes of a parameter do not survive `deepcopy` or `load_state_dict(assign=True)`.
    """
    return vars(module).setdefault("_shards", {})


def record_whole(model: nn.Module) -> None:
    """Gives every parameter of an unsharded model its record."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    for module in model.modules():
        for attribute, parameter in module.named_parameters(recurse=False):
            records(module)[attribute] = Shard(names[parameter], tuple(parameter.shape))


def local_shards(model: nn.Module) -> dict[nn.Parameter, Shard]:
    """Each parameter on this rank, with its record."""
    found = {}
    for prefix, module in model.named_modules():
        for attribute, parameter in module.named_parameters(recurse=False):
            if attribute not in records(module):
                raise ValueError(
                    f"The parameter {prefix}.{attribute} was added after the model was sharded, so how it is spread "
                    "over the ranks is unknown. Add it first, then call oslo.parallelize."
                )
            found[parameter] = records(module)[attribute]
    return found


def stored_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Those that a checkpoint holds, such as a router's bias. No pass cuts them."""
    stored = model.state_dict(keep_vars=True)
    return {name: buffer for name, buffer in model.named_buffers() if name in stored}


def replace_parameters(model: nn.Module, replacements: dict[nn.Parameter, Tensor]) -> None:
    """Swaps parameters for new values wherever they appear, so that tied weights stay tied."""
    new = {old: nn.Parameter(value, old.requires_grad) for old, value in replacements.items()}
    for module in model.modules():
        for attribute, parameter in list(module.named_parameters(recurse=False)):
            if parameter in new:
                setattr(module, attribute, new[parameter])
