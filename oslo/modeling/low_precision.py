"""Decides whether a model holds the weights of a published checkpoint widened or as stored.

Widened is how they load, since the caller may train them. An adapter freezes them, and `frozen_weights.py` then reads
them again as they are stored. A caller who knows of the adapter says so by `dequantize`, and they are never wide.
"""

import json
import os
import socket
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.utils import ADAPTER_CONFIG_NAME

from oslo.checkpoint.load import Matching
from oslo.checkpoint.origin import origin_of
from oslo.distributed.collectives import all_gather_objects
from oslo.distributed.layout import Layout
from oslo.distributed.mesh import Mesh
from oslo.modeling.configs import LoadOptions
from oslo.quantization import config as quantization
from oslo.quantization.stored import published_keys

PLAIN_STARTS = (True, False, "gaussian")  # the values of init_lora_weights that do not read the layer's weight
_WITH_FROZEN_WEIGHTS = ("LORA", "P_TUNING", "PROMPT_TUNING")
_MOST_OF_MEMORY = 0.9


def is_too_large_to_widen(whole: PreTrainedModel, layout: Layout, mesh: Mesh, options: LoadOptions) -> bool:
    """Whether some rank's share of the model would fill its device, even in 16 bits. Call it on every rank."""
    if options.dequantize is not None or options.stays_on_host or layout.fsdp_cpu_offload:
        return False
    sharers = (layout.fsdp_shard_size or mesh.data.size) * mesh.context.size if layout.fsdp else mesh.expert.size
    share = 2 * whole.num_parameters() / (mesh.tensor.size * mesh.pipeline.size * sharers)
    devices = all_gather_objects((socket.gethostname(), str(mesh.device), _memory_of(mesh.device)), mesh.world)
    return any(share * devices.count(device) > _MOST_OF_MEMORY * device[2] for device in set(devices))


def _memory_of(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else float("inf")


def settle_form(
    model: PreTrainedModel,
    matching: Matching,
    fields: Mapping[str, Any],
    dequantize: quantization.Dequantize,
    is_too_large: bool,
) -> bool:
    """Notes in the whole model's config and origin what is to become of weights in a published form.

    Args:
        fields: the checkpoint's `quantization_config`.

    Returns:
        Whether they stay as stored only because of their size.
    """
    unused = [key for key in matching.unused if published_keys(matching.reader, key)]
    stacks = [name for name in matching.missing if model.state_dict()[name].ndim == 3] if unused else []
    if stacks:
        raise ValueError(f"oslo cannot put {stacks[0]} together from quantized tensors such as {unused[0]}.")
    is_published = any(published_keys(matching.reader, entry) for entry in matching.sources.values())
    if not is_published or dequantize is True or quantization.is_quantized(model.config):
        return False
    form = origin_of(model).published_form = dict(fields) or {"quant_method": quantization.MODELOPT}
    quantization.keep_published(model.config, form, False if is_too_large else dequantize)
    return is_too_large


def dequantize_for(adapter: Mapping[str, Any]) -> list[str] | None:
    """The argument `dequantize` for a model that will get this adapter. `adapter` has the fields of peft's config.

    That is the modules which it replaces, or None if it may change any weight.
    """
    is_plain = adapter.get("init_lora_weights", True) in PLAIN_STARTS and not adapter.get("kasa_config")
    if adapter.get("peft_type") not in _WITH_FROZEN_WEIGHTS or not is_plain or adapter.get("layer_replication"):
        return None
    of_layers = [name for name in adapter.get("target_parameters") or () if name.endswith("weight")]
    return [*(adapter.get("modules_to_save") or ()), *of_layers]


def dequantize_for_saved(folder: str) -> list[str] | None:
    return dequantize_for(json.loads(Path(folder, ADAPTER_CONFIG_NAME).read_bytes()))
