"""One whole training step of one rank, at any size, on shapes alone."""

import warnings
from dataclasses import dataclass

import torch

from oslo.distributed.layout import Layout
from oslo.modeling import passes
from oslo.modeling.mixin import ParallelMixin
from oslo.modeling.step import forward_backward
from oslo.planning.ledger import Ledger
from oslo.planning.simulation import as_rank, on_shapes


@dataclass(frozen=True)
class Rehearsal:
    parameter_bytes: int
    peak: int  # of activations and gradients
    sent: float  # within its replica; with context or expert ranks, also to average the gradients
    collectives: int


def rehearse(
    model: ParallelMixin, layout: Layout, rank: int, ranks: int, rows: int, length: int, recomputes: bool = False
) -> Rehearsal:
    """Uses up the model, which is whole and on the meta device. It has no engine, and keeps whole gradients."""
    with as_rank(rank, ranks), warnings.catch_warnings(action="ignore"):
        passes.shard(model, layout, layout.mesh())
        model.fuse().train()
        if recomputes:
            model.activation_checkpointing_enable({"use_reentrant": False})
        ids = torch.ones(rows, length, dtype=torch.long)
        with on_shapes(), Ledger() as ledger:
            forward_backward(model, input_ids=ids, labels=ids, use_cache=False)
            model.clip_grad_norm_(1.0)
    if lacking := [name for name, p in model.named_parameters() if p.grad is None or p.grad.shape != p.shape]:
        raise RuntimeError(f"{lacking[0]} got no gradient of its shape.")
    held = sum(parameter.nbytes for parameter in model.parameters())
    return Rehearsal(held, ledger.peak, ledger.sent, ledger.collectives)
