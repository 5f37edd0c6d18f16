"""What stands for a run's weights and its data in a checkpoint. It is the same on every rank and at every layout."""

import dataclasses
import hashlib
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypedDict

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import ConcatDataset, Subset

from oslo.checkpoint.dtypes import dtype_name
from oslo.data.blender import Items
from oslo.distributed.collectives import all_gather_objects
from oslo.parallel.data.choice import engine_of
from oslo.quantization.convert import dense_parameters

_CHUNK = 1 << 20  # elements
# A dataset with no fingerprint is read until either limit is reached.
_MOST_ITEMS = 4096
_MOST_BYTES = 1 << 24
_REREAD_ITEMS = 4  # to find a dataset whose items differ from one reading to the next


class WeightSum(TypedDict):
    """The sums of a whole tensor's bit patterns. Integers add up exactly, however the tensor is sliced."""

    dtype: str
    exact: int  # in fp32
    rounded: int  # in bf16, by which a model is still known after it has been loaded in another precision
    is_trained: bool


def weight_sums(model: nn.Module) -> dict[str, WeightSum]:
    """By the tensors' names in the whole model, wherever that was loaded from. Call it on every rank."""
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


def digest_of(dataset: Items) -> str | None:
    """The dataset's `fingerprint` if it has one, or else a hash of items from all over it.

    Returns:
        None if the items change between two readings, as they do when a dataset has a random generator of its own.
    """
    if (fingerprint := _fingerprint(dataset)) is not None:
        return fingerprint
    if _sample(dataset, _REREAD_ITEMS) != _sample(dataset, _REREAD_ITEMS):
        return None
    return _sample(dataset, _MOST_ITEMS)


def _fingerprint(dataset: object) -> str | None:
    """The dataset's own, or one made from those of its parts."""
    if isinstance(own := getattr(dataset, "fingerprint", None), str):
        return own
    if isinstance(dataset, Subset) and (whole := _fingerprint(dataset.dataset)):
        return hashlib.sha256(_encoded([whole, dataset.indices])).hexdigest()
    if isinstance(dataset, ConcatDataset) and all(parts := [_fingerprint(part) for part in dataset.datasets]):
        return hashlib.sha256(_encoded(parts)).hexdigest()
    return None


def _sample(dataset: Items, most_items: int) -> str:
    length = len(dataset)
    # Steps of the golden ratio spread any number of items evenly. Coprime to the length, they repeat none.
    stride = max(1, length * 618034 // 1000000)
    while math.gcd(stride, length) > 1 and length:
        stride += 1
    digest = hashlib.sha256(str(length).encode())
    bytes_read = 0
    with _fixed_random_state():
        for count in range(min(length, most_items)):
            item = _encoded(dataset[count * stride % length])
            digest.update(item)
            bytes_read += len(item)
            if bytes_read >= _MOST_BYTES:
                break
    return digest.hexdigest()


@contextmanager
def _fixed_random_state() -> Iterator[None]:
    """For datasets that mask or crop at random. The caller's random streams go on afterwards as if nothing was read."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        random.seed(0)
        np.random.seed(0)
        torch.default_generator.manual_seed(0)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def _encoded(value: Any) -> bytes:
    """The same numbers give the same bytes in a list, an array or a tensor. An unknown object gives only its type."""
    if isinstance(value, str):
        value = value.encode("utf-8", "surrogatepass")
    if isinstance(value, bytes):
        return b"%d:%s" % (len(value), value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return b"{%s}" % b"".join(_encoded(str(key)) + _encoded(value[key]) for key in sorted(value, key=str))
    if isinstance(value, Tensor):
        value = value.detach().to_dense().cpu().double().numpy()
    is_sequence = isinstance(value, Sequence)
    if is_sequence and all(isinstance(item, int | float | np.number) for item in value):
        value = np.asarray(value, np.float64)
    elif is_sequence:
        return b"[%s]" % b"".join(map(_encoded, value))
    if isinstance(value, int | float | np.generic | np.ndarray):
        array = np.asarray(value)
        if array.dtype.kind not in "biuf":
            return _encoded(array.tolist())
        return str(array.shape).encode() + array.astype("<f8").tobytes()
    return type(value).__name__.encode()
