"""Keeps NaN and infinity out of the weights, and out of what is saved."""

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from oslo.distributed.collectives import failing_together
from oslo.distributed.shard import local_shards
from oslo.optim import sixteen_bits
from oslo.optim.lomo import sum_of_squares
from oslo.parallel.data.choice import engine_of
from oslo.parallel.data.engine import Engine


def has_bad_gradient(parameters: Iterable[nn.Parameter], engine: Engine, norm: Tensor | None = None) -> Tensor:
    """1.0 on every rank if any rank has a gradient that is not finite, and otherwise 0.0. It stays on the device.

    Args:
        norm: of other gradients, if it has been taken already.
    """
    mesh = engine.mesh
    sizes = [torch.zeros((), device=mesh.device) if norm is None else norm]
    for parameter in parameters:
        if (grad := parameter.grad) is not None:
            values = grad.coalesce().values() if grad.is_sparse else engine.stored_value(grad)
            sizes.append(sum_of_squares(values).to(mesh.device))
    is_bad = torch.stack(sizes).isfinite().all().logical_not().float()
    if mesh.world.size > 1:
        dist.all_reduce(is_bad, dist.ReduceOp.MAX, group=mesh.world.group)
    return is_bad


def step_unless(is_bad: Tensor, optimizer: Optimizer) -> None:
    """Takes the optimizer's step, unless the flag is set.

    Fused Adam reads the flag on the device, as it does for torch's GradScaler. In any other case the host does.
    """
    is_adam = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW, sixteen_bits.AdamW)
    groups = optimizer.param_groups
    # Adam copies the flag to each parameter's device without waiting, so on the host it would read it too early.
    is_beside_flag = all(parameter.device == is_bad.device for group in groups for parameter in group["params"])
    if is_adam and is_beside_flag and all(group.get("fused") for group in groups):
        vars(optimizer)["found_inf"] = is_bad
        try:
            optimizer.step()
        finally:
            del vars(optimizer)["found_inf"]
    elif not is_bad:
        optimizer.step()


def check_weights(model: nn.Module, step: int) -> None:
    """Raises on every rank if a trained weight is not finite, as one can be after an update by a finite gradient."""
    engine = engine_of(model)
    mesh = engine.mesh
    extremes = {}
    for parameter, shard in local_shards(model).items():
        if parameter.requires_grad and (value := engine.local_value(parameter)).numel():
            extremes[shard.name] = torch.stack(value.aminmax()).to(mesh.device)
    with failing_together(mesh.world):
        for name, pair in extremes.items():
            if not pair.isfinite().all():
                raise FloatingPointError(
                    f"{name} is not finite after step {step}, so the run stops before it replaces a checkpoint or a "
                    "model. Try a lower learning_rate."
                )
