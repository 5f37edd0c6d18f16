"""Stock DistributedDataParallel around a sharded model."""

import weakref

import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from oslo.distributed.mesh import Mesh

# Wrappers whose reduction is switched off until their loop begins, which it never does if the caller drops it.
_paused: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()


def check_ddp_group(ddp: DistributedDataParallel, mesh: Mesh) -> None:
    """Works on a wrapper that is still being built."""
    group = vars(ddp).get("process_group")
    if group is not None and tuple(dist.get_process_group_ranks(group)) != mesh.data.ranks:
        raise ValueError(
            "DistributedDataParallel spans ranks that hold different parts of the model, and would overwrite them "
            "with rank 0's. Pass process_group=model.mpu.get_data_parallel_group(). A stock transformers.Trainer "
            "cannot do that: write the loop with oslo.forward_backward."
        )


class DdpReplicas:
    """DDP reduces gradients in the first backward pass after a call. With stages it has to be the last."""

    def __init__(self, ddp: DistributedDataParallel, mesh: Mesh) -> None:
        check_ddp_group(ddp, mesh)
        if mesh.pipeline.size > 1 and (ddp.find_unused_parameters or ddp.static_graph):
            raise ValueError("With pipeline stages, turn off DDP's find_unused_parameters and static_graph.")
        self._ddp = ddp

    def expect_micro_batches(self) -> None:
        self._reduces = self._ddp.require_backward_grad_sync or self._ddp in _paused  # False under no_sync()
        if self._reduces:
            self._ddp.require_backward_grad_sync = False
            _paused.add(self._ddp)

    def begin(self) -> None:
        if self._reduces:
            self._ddp.require_backward_grad_sync = True
            _paused.discard(self._ddp)

    def before_backward(self, losses: list[Tensor], is_final: bool) -> None:
        if is_final and self._reduces:
            self._ddp.reducer.prepare_for_backward([])

    def end(self) -> None: ...
