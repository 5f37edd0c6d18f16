"""Runs an encoder alone over the stages, as `generate` does before it decodes."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from oslo.nested import edited
from oslo.parallel.pipeline.failure import Failure
from oslo.parallel.pipeline.runner import Runner
from oslo.parallel.pipeline.stage import Stage


class StagedEncoder(nn.Module):
    """Mixin for an encoder. Called by itself, on every rank of a replica, it gives them all its output."""

    name_prefix = ""  # the module keeps the name of its class
    stage: Stage

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        stage = self.stage
        if stage.boundary.call is not None:
            return super().forward(*args, **kwargs)
        if torch.is_grad_enabled():
            raise RuntimeError("With pipeline stages, an encoder alone has no gradient. Call it under torch.no_grad().")
        blocks = range(len(stage.stacks[0]))
        runner = Runner(stage, Failure(stage, None, spans_replicas=False), rows=())
        output = runner.relay(partial(super().forward, *args, **(kwargs | {"return_dict": True})), blocks)
        # The encoder's last layers go with the decoder's first block.
        pipeline = stage.mesh.pipeline
        hidden = output["last_hidden_state"].to(stage.dtype).contiguous()
        dist.broadcast(hidden, pipeline.ranks[stage.owners[stage.chunk_of(blocks.stop)]], group=pipeline.group)
        return edited(output, last_hidden_state=hidden)
