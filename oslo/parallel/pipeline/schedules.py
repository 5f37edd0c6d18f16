"""Hands a training call's micro-batches to the model's schedule.

    pipeline_schedule               runs in         its order of passes is in
    "1f1b"                          one_f_one_b.py  one_f_one_b_order.py
    "interleaved", "zero_bubble"    two_chunks.py   two_chunks_order.py

GPipe, in gpipe.py, cannot be selected. `runtime/call.py` uses it for a call that needs the whole batch's output.
"""

from torch import Tensor, nn

from oslo.parallel.data.engine import Engine
from oslo.parallel.pipeline.one_f_one_b import MicroBatches
from oslo.parallel.pipeline.stage import Stage
from oslo.parallel.pipeline.two_chunks import pending_loss
from oslo.parallel.pipeline.work import Work


def train(
    model: nn.Module, stage: Stage, work: Work, engine: Engine, returns_tuples: bool
) -> MicroBatches | dict[str, Tensor]:
    """Nothing has been computed when this returns.

    Under 1F1B, the passes run as the caller loops over the micro-batches. Under the other schedules, they run when it
    calls `backward` on the loss.
    """
    if stage.schedule == "1f1b":
        engine.expect_micro_batches()
        return MicroBatches.scheduled(stage, work, engine, returns_tuples)
    return {"loss": pending_loss(model, stage, work, engine)}
