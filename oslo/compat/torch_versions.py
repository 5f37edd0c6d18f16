"""What differs between the supported releases of torch, from 2.11 on. Each difference is found by its feature."""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

if TYPE_CHECKING:
    from torch.distributed.fsdp import FSDPModule


def _renamed_collective(name: str, old_name: str) -> Callable[..., Any]:
    return getattr(dist, name if hasattr(dist, name) else old_name)


# torch 2.13 warns of the old names.
all_gather_single = _renamed_collective("all_gather_single", "all_gather_into_tensor")
reduce_scatter_single = _renamed_collective("reduce_scatter_single", "reduce_scatter_tensor")


def ddp_buffer_option() -> str:
    """The argument of DistributedDataParallel that says whether buffers are broadcast before each forward pass."""
    has_new_name = "forward_sync_buffers" in inspect.signature(DistributedDataParallel.__init__).parameters
    return "forward_sync_buffers" if has_new_name else "broadcast_buffers"


def fsdp_parameter_groups(state: Any) -> list[Any]:
    """The groups in a module's FSDP2 state, of which torch 2.11 has one at most. Other kinds of state have none."""
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    group = getattr(state, "_fsdp_param_group", None)
    return [] if group is None else [group]


def reduce_unused_parameters(module: "FSDPModule") -> None:
    """Makes FSDP2 reduce zeros for the module's parameters that got no gradient, so that all ranks send one size."""
    if hasattr(module, "set_reduce_scatter_unused_params"):
        module.set_reduce_scatter_unused_params(True)
        return
    for group in fsdp_parameter_groups(module._get_fsdp_state()):
        _fill_gradients_before_reducing(group)


def _fill_gradients_before_reducing(group: Any) -> None:
    post_backward = group.post_backward

    def fill_and_reduce(*args: Any) -> None:
        for record in group.fsdp_params:
            gathered = getattr(record, "_unsharded_param", None)  # absent until the first all-gather
            if not group.reduce_grads or gathered is None or not gathered.requires_grad:
                continue
            if gathered.grad is None and record.unsharded_accumulated_grad is None:
                gathered.grad = torch.zeros_like(gathered)
        post_backward(*args)

    group.post_backward = fill_and_reduce
