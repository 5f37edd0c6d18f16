"""Runs TRL's loss on the global batch, for the terms that are no mean over rows, such as a sort or a mean over tokens.

The loss runs twice. On the replica's own batch it calls the models, whose outputs are kept; its result is dropped. On
the global batch, each of those calls is answered with all the replicas' scores. Every replica then has the same loss,
whose gradient reaches its own rows.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import trl
from torch import Tensor, nn

from oslo.compat import trl_private
from oslo.integrations.trl.global_rows import GlobalRows
from oslo.runtime.losses.router_loss import ReplicaShare
from oslo.runtime.losses.tasks import IGNORED


def loss_of_global_batch(
    loss: trl_private.Loss, trainer: Any, model: nn.Module, inputs: Any, share: ReplicaShare
) -> Any:
    """Call it on every replica. `model` is the trainer's, or DDP's wrapper around that."""
    rows = GlobalRows(inputs, share.replicas, 2 if isinstance(trainer, trl.DPOTrainer) else 1, share.is_filler)
    models = [one for one in (trainer.model, trainer.ref_model) if one is not None]
    with trainer.accelerator.as_one_process():
        with _recording(models, None if model is trainer.model else model) as calls:
            loss(trl_private.scratch_copy(trainer), model, inputs)

        def answer(**batch: Any) -> Any:
            own_labels, output = calls.pop(0)
            if not batch.get("fused_lm_head"):  # the logits for `compute_metrics`, which stay the replica's
                return output
            return _joined(output, own_labels.shape[1] - 1, batch["labels"][:, 1:] != IGNORED, rows, share)

        with _answering(models, answer):
            return loss(trainer, trainer.model, rows.batch)


def _joined(output: Any, length: int, is_scored: Tensor, rows: GlobalRows, share: ReplicaShare) -> Any:
    """The output for the global batch.

    Args:
        output: the replica's, whose last `length` scores in each row are those of its labels.
        is_scored: (all rows, their length - 1).
    """
    own_mask = output.label_mask[:, -length:]
    own_places = rows.own(is_scored)
    fields = {"label_mask": is_scored, "aux_loss": output.aux_loss}
    for name, scores in output.items():
        if name not in fields and scores.ndim == 2:
            # The same tokens are scored in both batches, and only the padding around them differs.
            values = scores[:, -length:][own_mask]
            placed = rows.placed(scores.new_zeros(own_places.shape).masked_scatter(own_places, values))
            fields[name] = rows.sum(placed)
            if placed.requires_grad:
                fields[name] = fields[name] + (placed - placed.detach()) * share.gradient_scale
    return trl_private.FusedOutput(**fields)


@contextmanager
def _recording(models: list[nn.Module], wrapper: nn.Module | None) -> Iterator[list[tuple[Any, Any]]]:
    """Yields a list, to which the body adds the labels and the output of each call of the models."""
    calls: list[tuple[Any, Any]] = []

    def note(module: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        if module is wrapper:  # whose output replaces the model's, since DDP may have added to its graph
            calls.pop()
        calls.append((kwargs.get("labels"), output))

    with ExitStack() as hooks:
        for module in models if wrapper is None else [*models, wrapper]:
            hooks.enter_context(module.register_forward_hook(note, with_kwargs=True))
        yield calls


@contextmanager
def _answering(models: list[nn.Module], answer: Callable[..., Any]) -> Iterator[None]:
    """In the body, calling one of the models calls `answer`."""
    before = [vars(model).get("forward") for model in models]
    for model in models:
        model.forward = answer
    try:
        yield
    finally:
        for model, forward in zip(models, before, strict=True):
            del model.forward
            if forward is not None:
                model.forward = forward
