"""Forward and backward in one call, the same at every layout."""

from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn

from oslo import call_context
from oslo.compat.wrapped import model_in
from oslo.parallel.data.choice import engine_of
from oslo.parallel.pipeline.one_f_one_b import MicroBatches
from oslo.runtime.losses.tasks import DoubleHeads
from oslo.runtime.scoring import LossFunction


def forward_backward(
    wrapped: nn.Module,
    *,
    loss_fn: LossFunction | None = None,
    mean_over: Literal["tokens", "rows"] | None = None,
    loss_weight: float = 1.0,
    scaler: torch.amp.GradScaler | None = None,
    **batch: Any,
) -> Tensor:
    """Adds the batch's gradients to the model's, and returns its loss, detached and unweighted.

    Args:
        wrapped: the model, its `DistributedDataParallel` wrapper or its DeepSpeed engine.
        loss_fn: replaces the head's loss. `loss_fn(logits, labels)` gets whole logits and unshifted labels, and
            returns the batch's loss.
        mean_over: lets stages call `loss_fn` on each micro-batch, which takes less memory. It says what `loss_fn`
            averages over. "tokens" are the labelled targets. "rows" is also right for groups of rows that a
            micro-batch keeps together. With None, `loss_fn` sees the whole batch.
        loss_weight: multiplies the gradients, as accumulation needs.
        scaler: scales the loss before each backward pass. DeepSpeed has its own.
        batch: the model's arguments. All the ranks of a replica are given the same ones.

    Returns:
        The loss of the replica's batch, a scalar, on each of its ranks. With labels for two heads, it is the sum of
        their losses.
    """
    if model_in(wrapped) is None:
        raise TypeError("forward_backward takes a model from oslo, its DDP wrapper or its DeepSpeed engine.")
    engine = engine_of(wrapped)
    if scaler is not None and engine.holds_optimizer:
        raise ValueError("DeepSpeed scales the loss itself. Leave scaler out, and set fp16 in its config.")
    if not torch.is_grad_enabled():
        raise RuntimeError("forward_backward needs gradients, but was called under torch.no_grad().")

    batch["return_dict"] = True
    if loss_fn:
        batch["loss_fn"] = loss_fn
        batch["mean_over"] = mean_over
    elif mean_over not in (None, "tokens"):
        raise ValueError(f"mean_over={mean_over!r} describes a loss_fn, and none was given.")
    with engine.calling(), call_context.using(backward_follows=True):
        result = wrapped(**batch)

    def backward(output: Mapping[str, Tensor]) -> Tensor:
        loss = _loss_of(output)
        engine.backward(loss * loss_weight, scaler)
        return loss.detach()

    if not isinstance(result, MicroBatches):
        return backward(result).sum()
    losses = []
    for output in result:
        try:
            losses.append(backward(output))
        except Exception as error:
            result.fail(error)
    return torch.stack(losses).sum()


def _loss_of(output: Mapping[str, Tensor]) -> Tensor:
    """transformers' `loss` includes any other that an output has, but for that of a multiple-choice head."""
    names = [name for name in DoubleHeads.labels.values() if output.get(name) is not None]
    if not names:
        names = [name for name in output if name.endswith("loss") and name != "aux_loss"]
        if len(names) > 1:
            raise ValueError(f"The model returned {' and '.join(names)}, but no loss. Call backward on their sum.")
    if not names:
        raise ValueError("The model returned no loss. Pass labels, to a model with a head.")
    return sum((output[name] for name in names[1:]), output[names[0]])
