"""Fills a sharded model on the meta device with this rank's slices of a checkpoint, or with fresh weights."""

import math
import re
from collections.abc import Container
from dataclasses import dataclass, field, replace
from typing import cast

import torch
from torch import Tensor
from transformers import PreTrainedModel

from oslo.checkpoint.initialize import Initializer
from oslo.checkpoint.reader import Reader
from oslo.compat.linear import OwnProduct
from oslo.compat.slices import StoredTensor
from oslo.compat.transformers_private import dtypes_by_pattern, harmless_keys
from oslo.distributed.shard import Partition, Shard, local_shards, replace_parameters, stored_buffers
from oslo.kernels.experts import WidensWeights

_MOST_AT_ONCE = 1 << 24  # elements that are read. Quantized ones come in fp32.


@dataclass
class Matching:
    """Which checkpoint entry each of the whole model's parameters comes from."""

    reader: Reader
    entries: dict[str, list[str]]  # of each parameter and stored buffer: none, one, or several if it is tied
    sources: dict[str, str] = field(default_factory=dict)
    resized: set[str] = field(default_factory=set)  # tensors with another number of tokens than their entry
    missing: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)


def entries_of(model: PreTrainedModel, reader: Reader) -> dict[str, list[str]]:
    """Each tensor's entries, by its first name. A base model's checkpoint fits a model with a head, and the reverse."""
    prefix = f"{model.base_model_prefix}."
    first_names: dict[Tensor, str] = {}
    found: dict[str, list[str]] = {}
    for name, tensor in (*model.named_parameters(remove_duplicate=False), *stored_buffers(model).items()):
        spellings = (name, name.removeprefix(prefix), prefix + name)
        keys = found.setdefault(first_names.setdefault(tensor, name), [])
        keys.extend([key for key in spellings if key in reader.shapes][:1])
    return found


def contradicts_tying(model: PreTrainedModel, reader: Reader) -> bool:
    """Whether the checkpoint has different values for weights that the config ties."""
    return any(not reader.are_equal(keys[0], key) for keys in entries_of(model, reader).values() for key in keys[1:])


def match(model: PreTrainedModel, reader: Reader, token_tables: Container[str], ignore_mismatch: bool) -> Matching:
    """Takes the model before it is sharded, so that every rank finds the same faults.

    Args:
        token_tables: the tensors that may have another number of tokens than their entries.
    """
    matching = Matching(reader, entries_of(model, reader))
    for name, parameter in model.named_parameters():
        keys = matching.entries[name]
        wanted = tuple(parameter.shape)
        stored = reader.shapes[keys[0]] if keys else None
        if stored == wanted:
            matching.sources[name] = keys[0]
            parameter.requires_grad_(parameter.is_floating_point())  # as from_pretrained does, to fixed tables too
        elif stored and name in token_tables and stored[1:] == wanted[1:]:
            matching.sources[name] = keys[0]
            matching.resized.add(name)
        elif stored is None or ignore_mismatch:
            matching.missing.append(name)
        else:
            raise ValueError(
                f"{name} has the shape {stored} in the checkpoint and {wanted} in the model. Check the config, pass "
                "resize_token_embeddings for a new vocabulary, or ignore_mismatched_sizes=True to start it afresh."
            )
    for name, buffer in stored_buffers(model).items():
        if not (keys := matching.entries.get(name, [])):
            continue  # it follows from the config
        if reader.shapes[keys[0]] == buffer.shape:
            matching.sources[name] = keys[0]
        elif name in token_tables:
            matching.sources[name] = keys[0]
            matching.resized.add(name)
        else:  # sized for another length
            matching.missing.append(name)
    used = {key for keys in matching.entries.values() for key in keys}
    buffers = (name.removeprefix(f"{model.base_model_prefix}.") for name, _ in model.named_buffers())
    harmless = re.compile("|".join([*harmless_keys(model), *map(re.escape, buffers)]))
    matching.unused = [key for key in reader.shapes if key not in used and not harmless.search(key)]
    return matching


def fill(
    model: PreTrainedModel,
    matching: Matching | None,
    initializer: Initializer,
    device: torch.device,
    weights_device: torch.device,
) -> None:
    """Gives every tensor its values. Parameters go to `weights_device`, which is the CPU if they are offloaded."""
    # The quantization pass has filled these. Having values says nothing: some models make real tensors on "meta".
    quantized = [module for module in model.modules() if isinstance(module, OwnProduct | WidensWeights)]
    filled = {one for layer in quantized for one in (*layer.parameters(), *layer.buffers()) if one.dtype == torch.uint8}
    values = {}
    for parameter, shard in local_shards(model).items():
        if parameter in filled:
            continue
        values[parameter] = torch.empty_like(parameter, device=weights_device)
        if matching is None or shard.name not in matching.sources:
            shard.take(initializer.tensor(shard.name, device), values[parameter])
        elif shard.name in matching.resized:
            _read_resized(matching.reader, matching.sources[shard.name], shard, values[parameter])
        else:
            with matching.reader.open(matching.sources[shard.name]) as stored:
                read_part(stored, shard, values[parameter])
    replace_parameters(model, values)

    # Most buffers, such as rotary tables and causal masks, follow from the config.
    for name, buffer in list(model.named_buffers()):
        if buffer in filled:
            continue
        if matching is not None and name in matching.sources:
            stored = matching.reader.whole(matching.sources[name])
            common = tuple(slice(size) for size in map(min, buffer.shape, stored.shape))
            value = torch.zeros_like(buffer, device=device)  # which the biases of new tokens stay
            value[common] = stored[common]
        else:
            value = initializer.tensor(name).to(device)
        path, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(path), attribute, value)


def read_part(stored: StoredTensor, shard: Shard, out: Tensor) -> Tensor:
    """`shard.take`, a few rows at a time."""
    if out.numel() <= _MOST_AT_ONCE:
        return shard.take(stored, out)
    (own,) = shard.data.ranges or (range(len(out)),)
    step = math.ceil(_MOST_AT_ONCE / out[0].numel())
    for start in range(0, len(out), step):
        replace(shard, data=Partition(0, (own[start : start + step],))).take(stored, out[start : start + step])
    return out


def keep_precise_weights(model: PreTrainedModel) -> None:
    """Gives fp32 to the tensors of a 16-bit model that `from_pretrained` would."""
    for pattern, dtype in dtypes_by_pattern(model, cast(torch.dtype, model.config.dtype)).items():
        for name, tensor in (*model.named_parameters(), *stored_buffers(model).items()):
            if tensor.is_floating_point() and re.search(pattern.replace("*", ".*"), name):
                tensor.data = tensor.data.to(dtype)


def _read_resized(reader: Reader, key: str, shard: Shard, out: Tensor) -> None:
    """New tokens start at the mean of the old ones, which leaves the model's predictions almost as they were."""
    stored_rows = reader.shapes[key][0]
    spans = shard.ranges_by_dim().get(0, [range(shard.shape[0])])  # no other dimension is cut
    if any(span.stop > stored_rows for span in spans):
        total = torch.stack([block.double().sum(0) for block in reader.blocks_of_rows(key)]).sum(0)
        out[:] = total / stored_rows
    offset = 0
    for span in spans:
        if kept := range(span.start, min(span.stop, stored_rows)):
            with reader.open(key) as stored:
                out[offset : offset + len(kept)] = stored[kept.start : kept.stop]
        offset += len(span)
