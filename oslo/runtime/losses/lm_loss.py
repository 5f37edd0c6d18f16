"""A language model's loss without its logits."""

from collections.abc import Callable

from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from oslo.call_context import Batch
from oslo.kernels.cross_entropy import head_cross_entropy
from oslo.nested import edited
from oslo.parallel.context.decoder import current_split
from oslo.runtime.losses.head_input import can_skip_logits, forward_to_head
from oslo.runtime.losses.router_loss import coefficient_of
from oslo.runtime.losses.tasks import IGNORED, CausalLm, share
from oslo.transfer import upload

LABELS = ("labels", "shift_labels")


def forward_without_logits(
    model: PreTrainedModel, forward: Callable[..., ModelOutput], batch: Batch, is_fused: bool
) -> ModelOutput:
    """What `forward(**batch)` returns for a batch with labels, except that `logits` is None.

    Args:
        forward: transformers' own, bound to the model.
        batch: its labels may still be on the host, where finding the targets waits for no GPU.
        is_fused: whether to use the native kernels.
    """
    if not can_skip_logits(model):
        labels = {name: upload(batch[name], model.device) for name in LABELS if batch.get(name) is not None}
        return edited(forward(**{**batch, **labels}), logits=None)

    task = CausalLm()
    output, head = forward_to_head(model, forward, task.without_labels(batch))
    count = batch.get("num_items_in_batch")
    split = current_split()
    all_targets = task.targets(batch)
    targets = all_targets if split is None else split.parts.cut(all_targets)
    ignore_index = batch.get("ignore_index", IGNORED)
    reduction = "mean" if count is None else "sum"
    loss = head_cross_entropy(
        **head, targets=targets, reduction=reduction, ignore_index=ignore_index, use_native=is_fused
    )
    if count is not None:
        loss = loss / count
    elif split is not None:
        loss = share(loss, (targets != ignore_index).sum(), (all_targets != ignore_index).sum())
    if split is not None:
        loss = split.parts.sum(loss)
    if isinstance(output.get("aux_loss"), Tensor):
        loss = loss + coefficient_of(model) * output["aux_loss"]
    return edited(output, loss=loss, logits=None)
