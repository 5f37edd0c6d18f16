"""The arithmetic that a training step needs, and what a device can do. Their ratio is model FLOPs utilization (MFU).

It counts the products of the blocks and the head, and the mixers, for the tokens that are not padding. What
checkpointing computes again does not count, and nor does an image tower.
"""

import math
import re
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from oslo.distributed.collectives import all_gather_objects
from oslo.families import anatomy_of
from oslo.families.feed_forward import uses_of_weights
from oslo.mixers import blocks_of
from oslo.quantization.convert import dense_parameters
from oslo.runtime.state import ParallelModel

# The makers' dense 16-bit TFLOP/s, by words of the device's name. The first match counts.
_NOMINAL_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "B200": 2250,
    "A100": 312,
    "L40S": 362,
    "L4": 121,
}


def nominal_rate(device_name: str) -> float | None:
    """FLOP/s in 16 bits, for a name such as `torch.cuda.get_device_name` gives. None if it is not known."""
    for words, tflops in _NOMINAL_TFLOPS.items():
        if re.search(rf"\b{words}\b", device_name):
            return tflops * 1e12
    return None


class FlopCounter:
    """Make it on every rank, from the transformers model with any adapter in it."""

    def __init__(self, model: ParallelModel) -> None:
        by_rank = all_gather_objects(_local_costs(model), model._placed().mesh.model)
        costs = {name: cost for found in by_rank for name, cost in found.items()}.values()
        self._per_token = sum(cost.per_token for cost in costs)
        self._per_key: Counter[float] = Counter()  # by window
        for cost in costs:
            self._per_key[cost.window or math.inf] += cost.per_key

    def of(self, batch: Mapping[str, Tensor], tokens: int) -> float:
        """For a batch on the host that has so many tokens besides its padding."""
        keys = _keys_seen(batch).double()
        attended = sum(flops * float(keys.clamp(max=window).sum()) for window, flops in self._per_key.items() if flops)
        return self._per_token * tokens + attended


class _Cost(NamedTuple):
    """The FLOPs of one token, forward and backward."""

    per_token: float
    per_key: int = 0
    window: int = 0


def _local_costs(model: ParallelModel) -> dict[str, _Cost]:
    """By name, the whole cost of each matrix and each mixer that this rank holds a part of."""
    blocks = blocks_of(anatomy_of(model))
    names = {module: name for name, module in model.named_modules()}
    uses = {parameter: share for block in blocks for parameter, share in uses_of_weights(block).items()}
    if (head := model.get_output_embeddings()) is not None:
        uses |= dict.fromkeys(head.parameters(), 1.0)

    costs = {}
    for parameter, shard, _ in dense_parameters(model, Tensor.detach):
        is_stacked = uses.get(parameter, 1) < 1
        if parameter in uses and len(shard.shape) > (2 if is_stacked else 1):
            products = 3 if parameter.requires_grad else 2  # a frozen weight needs no gradient of its own
            costs[shard.name] = _Cost(2 * products * math.prod(shard.shape) * uses[parameter])
    for block in blocks:
        for mixer in block.mixers:
            cost = _Cost(3 * mixer.flops_per_token, 3 * mixer.flops_per_key, block.window)
            costs[f"{names[block.module]}.{mixer.path}"] = cost
    return costs


def _keys_seen(batch: Mapping[str, Tensor]) -> Tensor:
    """For each token, how many tokens of its document end with it. 0 for padding that a mask marks."""
    if "attention_mask" in batch:
        return batch["attention_mask"].cumsum(-1) * batch["attention_mask"]
    if "position_ids" in batch:
        return batch["position_ids"] + 1
    if "input_ids" in batch:
        return torch.ones_like(batch["input_ids"]).cumsum(-1)
    return torch.zeros(0)
