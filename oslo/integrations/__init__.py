"""The data-parallel engines that wrap a model: DeepSpeed and DistributedDataParallel."""

import sys
from types import FrameType

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from oslo.distributed.mesh import Mesh
from oslo.integrations.ddp import DdpReplicas
from oslo.integrations.deepspeed import DeepSpeedReplicas, is_engine


class NoReplicas:
    def expect_micro_batches(self) -> None: ...
    def begin(self) -> None: ...
    def before_backward(self, losses: list[Tensor], is_final: bool) -> None: ...
    def end(self) -> None: ...


def calling_engine(model: nn.Module, mesh: Mesh) -> DeepSpeedReplicas | DdpReplicas | NoReplicas:
    """The engine whose `forward` is calling the model now. Refuses one that is set up wrongly.

    Neither engine tells its module that it exists, so the call stack is the only place to learn it.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        caller = frame.f_locals.get("self") if frame.f_code.co_name == "forward" else None
        if isinstance(caller, DistributedDataParallel) and model in caller.modules():
            return DdpReplicas(caller, mesh)
        if isinstance(caller, nn.Module) and is_engine(caller) and model in caller.modules():
            return DeepSpeedReplicas(caller, mesh)
        frame = frame.f_back
    return NoReplicas()
