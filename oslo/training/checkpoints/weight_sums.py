"""Checksums of a model's tensors that are the same at every layout, and wherever the model was loaded from."""

from typing import TypedDict

import torch
from torch import Tensor, nn

from oslo.checkpoint.dtypes import dtype_name
from oslo.distributed.collectives import all_gather_objects
from oslo.parallel.data.choice import engine_of
from oslo.quantization.convert import dense_parameters

_CHUNK = 1 << 20  # elements


class WeightSum(TypedDict):
    """The sums of a whole tensor's bit patterns. Integers add up exactly, however the tensor is sliced."""

    dtype: str
    exact: int  # in fp32
    rounded: int  # in bf16, by which a model is still known after it has been loaded in another precision
    is_trained: bool


def weight_sums(model: nn.Module) -> dict[str, WeightSum]:
    """By the tensors' names in the whole model. Call it on every rank."""
    engine = engine_of(model)
    mesh = engine.mesh
    # Beside each of its modules_to_save, peft keeps the original, which it does not use and which may be random.
    named = model.named_parameters(remove_duplicate=False)
    used = {parameter for name, parameter in named if ".original_module." not in name}
    parts = []
    for parameter, shard, read in dense_parameters(model, engine.gathered_value):
        if shard.is_primary and parameter in used:
            value = read()
            if mesh.is_first_holder(shard):
                parts.append((shard.name, dtype_name(parameter.dtype), parameter.requires_grad, _bit_sums(value)))

    sums: dict[str, WeightSum] = {}
    for rank_parts in all_gather_objects(parts, mesh.holders):
        for name, dtype, is_trained, (exact, rounded) in rank_parts:
            whole = sums.setdefault(name, WeightSum(dtype=dtype, exact=0, rounded=0, is_trained=is_trained))
            whole["exact"] += exact
            whole["rounded"] += rounded
    return sums


def _bit_sums(tensor: Tensor) -> list[int]:
    totals = torch.zeros(2, dtype=torch.int64, device=tensor.device)
    for chunk in tensor.reshape(-1).split(_CHUNK):
        totals[0] += chunk.float().view(torch.int32).sum()
        totals[1] += chunk.bfloat16().view(torch.int16).sum()
    return totals.tolist()


def is_same(saved: WeightSum, present: WeightSum) -> bool:
    if saved["exact"] == present["exact"]:
        return True
    return saved["dtype"] != present["dtype"] and saved["rounded"] == present["rounded"]
