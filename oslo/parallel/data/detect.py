"""The libraries that wrap a model: DeepSpeed, DistributedDataParallel and peft."""

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from oslo.compat.callers import callers
from oslo.compat.peft import refuse_stock_peft
from oslo.distributed.mesh import Mesh
from oslo.parallel.data.ddp import DdpReplicas, check_ddp_group
from oslo.parallel.data.deepspeed import DeepSpeedReplicas, check_engine, is_engine
from oslo.parallel.data.other_wrappers import check_new_composition, check_wrapper


class NoReplicas:
    def expect_micro_batches(self) -> None: ...
    def begin(self) -> None: ...
    def before_backward(self, losses: list[Tensor], is_final: bool) -> None: ...
    def end(self) -> None: ...


def check_new_engine(mesh: Mesh) -> None:
    """Refuses an engine that is being built around the model now, if it is set up wrongly."""
    check_new_composition(mesh)
    for caller in callers("__init__"):
        if isinstance(caller, DistributedDataParallel):
            check_ddp_group(caller, mesh)
        elif is_engine(caller):
            check_engine(caller, mesh)
        else:
            refuse_stock_peft(caller)
        if type(caller).__module__.startswith("torch.distributed."):
            check_wrapper(caller, mesh)


def calling_engine(model: nn.Module, mesh: Mesh) -> DeepSpeedReplicas | DdpReplicas | NoReplicas:
    """The engine whose `forward` is calling the model now. Refuses one that is set up wrongly."""
    for caller in callers("forward"):
        if isinstance(caller, DistributedDataParallel) and model in caller.modules():
            return DdpReplicas(caller, mesh)
        if is_engine(caller) and model in caller.modules():
            return DeepSpeedReplicas(caller, mesh)
        if isinstance(caller, nn.Module) and "process_group" in vars(caller) and model in caller.modules():
            check_wrapper(caller, mesh)
    return NoReplicas()
