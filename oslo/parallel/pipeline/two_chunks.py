"""The interleaved and the zero-bubble schedule, in which each rank holds two chunks of blocks.

They mix forward and backward passes in ways that cannot be handed to a caller one by one. So the model returns a loss
that is not computed yet, and the whole schedule runs inside that loss's `backward`.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from oslo.parallel.data.engine import Engine
from oslo.parallel.pipeline.orders import plan
from oslo.parallel.pipeline.runner import Runner
from oslo.parallel.pipeline.single_backward import SingleBackward
from oslo.parallel.pipeline.stage import Stage
from oslo.parallel.pipeline.work import Work


def pending_loss(model: nn.Module, stage: Stage, work: Work, engine: Engine) -> Tensor:
    """The sum of the batch's losses, which has its value on every rank once `backward` has run."""
    axis = stage.mesh.pipeline
    total = torch.zeros((), dtype=torch.float32, device=stage.mesh.device)
    auxiliary = work.auxiliary_loss
    loss_gradient: Tensor | None = None  # the caller's factor, such as a loss scale

    def forward(chunk: int, micro_batch: int) -> list[Tensor | None]:
        output, router_term = work.forward(chunk, micro_batch)
        losses = [output[name] for name in work.losses if name in output]
        loss = sum(losses[1:], losses[0]) if losses else None
        if loss is not None:
            total.data.add_(loss.detach())
        return [loss, router_term]

    def gradients(chunk: int, micro_batch: int) -> list[Tensor | None]:
        if auxiliary is None or loss_gradient is None:
            return [loss_gradient, None]
        return [loss_gradient, loss_gradient * auxiliary.coefficient]

    runner = Runner.with_mailbox(stage, work.failure, work.rows)

    def run_schedule(output_gradients: Sequence[Tensor | None]) -> None:
        nonlocal loss_gradient
        (loss_gradient,) = output_gradients
        runner.run(plan(stage.schedule, axis.size, len(work.rows))[axis.rank], forward, gradients)
        if auxiliary is not None:
            total.data.add_(auxiliary.coefficient * auxiliary.value)
        dist.broadcast(total.data, stage.last_rank, group=axis.group)

    (loss,) = SingleBackward(model, stage, engine, work.failure).outputs([total], run_schedule)
    return loss
