"""Keeps one rank's `state_dict()` from being saved as if it were the model.

Its tensors get a tag, which outlasts the copies and casts that come before a save. They compute and load as usual.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from oslo.compat import call_stack
from oslo.compat.tags import DTENSOR_METHODS, Tag, TaggedFunction, add_tag, name_of, tag_of, untagged
from oslo.distributed.mesh import Mesh
from oslo.parallel.data.deepspeed import is_deepspeed, is_partitioned
from oslo.parallel.tensor.exposure import refuse_product

_COPIES = frozenset({"detach", "data", "clone", "contiguous", "to", "cpu", "cuda", "float", "half", "bfloat16"})
_TRANSPOSES = frozenset({"T", "mT", "t", "transpose"})
_READS_BYTES = frozenset({"untyped_storage", "storage", "data_ptr", "numpy"})
_SENDERS = ("multiprocessing.", "torch.distributed.", "oslo.")  # which pickle a tensor for another process


@dataclass(frozen=True)
class _OneRanksPart(Tag):
    mesh: Mesh

    def run(self, tensor: Tensor, function: TaggedFunction, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = name_of(function)
        if name in _READS_BYTES and _caller_of("__torch_function__").startswith("safetensors."):
            _refuse()
        self._check_distributed_checkpoint()
        if self.mesh.tensor.size > 1:
            refuse_product("a tensor of a state_dict", tensor, function, args)
        result = function(*args, **kwargs)
        # Joining FSDP2's rows gives a whole weight, unless other ranks divide the model too.
        is_still_a_part = name in _COPIES | _TRANSPOSES or (name in DTENSOR_METHODS and self.mesh.holders.size > 1)
        return add_tag(result, self) if is_still_a_part and tensor is args[0] else result

    def before_pickling(self) -> None:
        is_sent = _caller_of("__reduce_ex__").startswith(_SENDERS)
        if not is_sent and not any(map(is_deepspeed, call_stack.callers_of("save_checkpoint"))):
            _refuse()

    def _check_distributed_checkpoint(self) -> None:
        """It knows FSDP2's rows and each stage's names, but takes all ranks' slices of a weight for copies."""
        ranks = call_stack.ranks_saving_together() or ()
        if any(len(set(axis.ranks).intersection(ranks)) > 1 for axis in (self.mesh.tensor, self.mesh.expert)):
            raise ValueError(
                "torch.distributed.checkpoint would keep only one rank's slice of each weight that tensor ranks or "
                "expert ranks divide. Call model.save_pretrained or save_pretrained_with_parallel on every rank."
            )


def _caller_of(function: str) -> str:
    return call_stack.calling_module(function, skipped=("torch.serialization", "torch.overrides", "torch._tensor"))


def _refuse() -> NoReturn:
    raise ValueError(
        "This state_dict has only this rank's part of the model. Call model.save_pretrained(folder) on every rank, "
        "which writes the whole model, or save_pretrained_with_parallel, with which each rank writes its part."
    )


def guard_state_dicts(model: PreTrainedModel, mesh: Mesh) -> None:
    """By hooks, which also run for the `state_dict()` of an adapter or an engine around the model."""
    for module in {model, model.base_model}:
        module.register_state_dict_post_hook(partial(_add_tags, _OneRanksPart(mesh)))
        module.register_load_state_dict_pre_hook(_remove_tags)


def _add_tags(tag: _OneRanksPart, module: nn.Module, state: dict[str, Any], prefix: str, metadata: object) -> None:
    is_split = tag.mesh.holders.size > 1
    own_tensors = set(map(id, (*module.parameters(), *module.buffers())))  # which `keep_vars` puts there
    has_partitions = any(map(is_partitioned, module.parameters()))
    for name, value in state.items():
        if not name.startswith(prefix) or type(value) not in (Tensor, DTensor) or id(value) in own_tensors:
            continue
        has_some_rows = isinstance(value, DTensor) and value.shape != value.to_local().shape
        is_left_empty = has_partitions and not value.numel()  # by ZeRO 3
        if is_split or has_some_rows or is_left_empty:
            add_tag(value, tag)


def _remove_tags(module: nn.Module, state: dict[str, Any], *_: Any) -> None:
    """With `assign=True`, the tensors become the model's parameters. `state` is torch's copy of the caller's dict."""
    state.update({name: untagged(value) for name, value in state.items() if isinstance(tag_of(value), _OneRanksPart)})
