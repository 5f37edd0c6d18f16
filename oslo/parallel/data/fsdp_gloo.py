"""FSDP2's two collectives for ranks on CPUs.

gloo's all-gather goes through a copy of the whole result, and its reduce-scatter is an all-reduce of a copy. These send
each part straight to its place, in pooled memory that costs no page faults.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from oslo.distributed.collectives import wait_for_transfer
from oslo.kernels import buffers


def use_direct_collectives(unit: Any) -> None:
    """Takes a module that `fully_shard` has been applied to."""
    unit.set_custom_all_gather(_AllGather())
    unit.set_custom_reduce_scatter(_ReduceScatter())


def _exchange(send: Tensor, receive: Tensor, group: dist.ProcessGroup, distance: int) -> None:
    """Sends to the rank that is `distance` ahead in a ring, and receives from the one that far behind."""
    receiving = dist.irecv(receive, group=group, group_src=(group.rank() - distance) % group.size())
    sending = dist.isend(send, group=group, group_dst=(group.rank() + distance) % group.size())
    assert receiving is not None and sending is not None
    wait_for_transfer(receiving, receive, group)
    wait_for_transfer(sending, send, group)


class _PooledMemory:
    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return buffers.empty(torch.empty(0, dtype=dtype, device=device), tuple(size))


class _AllGather(_PooledMemory):
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, async_op: bool = False
    ) -> None:
        parts = output_tensor.view(group.size(), -1)
        if parts[group.rank()].data_ptr() != input_tensor.data_ptr():  # FSDP2 puts the input in its place beforehand
            parts[group.rank()].copy_(input_tensor)
        for distance in range(1, group.size()):
            _exchange(input_tensor, parts[group.rank() - distance], group, distance)


class _ReduceScatter(_PooledMemory):
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, op: Any, async_op: bool = False
    ) -> None:
        if op not in (dist.ReduceOp.SUM, dist.ReduceOp.AVG):
            raise ValueError(f"On CPUs, FSDP2's gradients can be summed or averaged, but not reduced by {op}.")
        parts = input_tensor.view(group.size(), -1)
        total = parts[group.rank()]  # FSDP2 has no further use for its input
        for distance in range(1, group.size()):
            _exchange(parts[(group.rank() + distance) % group.size()], output_tensor, group, distance)
            total += output_tensor
        torch.div(total, group.size() if op == dist.ReduceOp.AVG else 1, out=output_tensor)
