"""The arithmetic that a training step needs, and what a device can do. Their ratio is model FLOPs utilization (MFU).

It counts the products of the blocks and the head, and causal attention, for the tokens that are not padding. What
checkpointing computes again does not count, and nor does an image tower.
"""

import math
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from oslo.compat.transformers_private import is_expert_stack
from oslo.distributed.collectives import all_gather_objects
from oslo.families import anatomy_of
from oslo.quantization.convert import dense_parameters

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

    def __init__(self, model: Any) -> None:
        text = model.config.get_text_config()
        by_rank = all_gather_objects(_flops_by_weight(model), model.mpu.model)
        self._per_token = sum({name: flops for found in by_rank for name, flops in found.items()}.values())

        heads = getattr(text, "num_attention_heads", 0)
        attended_size = heads * (getattr(text, "head_dim", None) or anatomy_of(model).hidden_size // max(heads, 1))
        self._per_key = 12 * attended_size  # two products, each of 2 FLOPs forward and 4 backward
        window = getattr(text, "sliding_window", None) or math.inf
        kinds = getattr(text, "layer_types", None) or ["sliding_attention"] * getattr(text, "num_hidden_layers", 0)
        windows = {"full_attention": math.inf, "sliding_attention": window}
        self._blocks_by_window = Counter(windows[kind] for kind in kinds if kind in windows)

    def of(self, batch: Mapping[str, Tensor], tokens: int) -> float:
        """For a batch on the host that has so many tokens besides its padding."""
        keys = _keys_seen(batch).double()
        attended = sum(count * float(keys.clamp(max=window).sum()) for window, count in self._blocks_by_window.items())
        return self._per_token * tokens + self._per_key * attended


def _flops_by_weight(model: Any) -> dict[str, float]:
    """For each matrix that this rank holds a part of, what one token costs in the whole of it."""
    anatomy = anatomy_of(model)
    layers = [*anatomy.local_blocks, *filter(None, [model.get_output_embeddings()])]
    multiplied = {parameter for layer in layers for parameter in layer.parameters()}
    stacked = {parameter for stack in filter(is_expert_stack, model.modules()) for parameter in stack.parameters()}
    chosen = getattr(model.config.get_text_config(), "num_experts_per_tok", 1)

    found: dict[str, float] = {}
    for parameter, shard, _ in dense_parameters(model, Tensor.detach):
        shape = shard.shape[1:] if parameter in stacked else shard.shape
        if parameter in multiplied and len(shape) > 1:
            products = 3 if parameter.requires_grad else 2  # a frozen weight needs no gradient of its own
            found[shard.name] = 2 * products * math.prod(shape) * (chosen if parameter in stacked else 1)
    return found


def _keys_seen(batch: Mapping[str, Tensor]) -> Tensor:
    """For each token, how many tokens of its document end with it. 0 for padding that a mask marks."""
    if "attention_mask" in batch:
        return batch["attention_mask"].cumsum(-1) * batch["attention_mask"]
    if "position_ids" in batch:
        return batch["position_ids"] + 1
    if "input_ids" in batch:
        return torch.ones_like(batch["input_ids"]).cumsum(-1)
    return torch.zeros(0)
