"""Gives a tied embedding and head a weight each, so that merging an adapter into one does not change the other."""

from dataclasses import replace

from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import ModulesToSaveWrapper
from torch import nn

from oslo.distributed.shard import Partition, records
from oslo.parallel.pipeline.stubs import RemoteModule
from oslo.runtime.state import ParallelModel


def untie(model: ParallelModel) -> None:
    """Takes the base model, at any layout, with the adapter's layers still in it."""
    paths = {module: path for path, module in model.named_modules()}
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    if None in ends or _has_tied_copies(*ends):
        return
    embedding, head = map(_base_layer, ends)
    if "weight" in records(head) and "weight" in records(embedding) and head.weight is embedding.weight:
        weight = head.get_parameter("weight")
        head.weight = nn.Parameter(weight.detach().clone(), weight.requires_grad)
    for end, layer in zip(ends, (embedding, head), strict=True):
        if "weight" not in records(layer):
            continue
        if isinstance(layer, RemoteModule):  # it only showed this stage's weight under the other end's name
            del layer.weight, records(layer)["weight"]
        else:
            records(layer)["weight"] = replace(
                records(layer)["weight"], name=f"{paths[end]}.weight", pipeline=Partition()
            )
    if stage := model._placed().stage:
        stage.tied_layer = None
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False


def _has_tied_copies(embedding: nn.Module, head: nn.Module) -> bool:
    """As peft makes them under `ensure_weight_tying`. They replace both ends, and stay tied."""
    are_copies = isinstance(embedding, ModulesToSaveWrapper) and isinstance(head, ModulesToSaveWrapper)
    return are_copies and embedding.weight is head.weight


def _base_layer(end: nn.Module) -> nn.Module:
    if isinstance(end, ModulesToSaveWrapper):
        return end.original_module
    return end.get_base_layer() if isinstance(end, BaseTunerLayer) else end
