"""A language model's loss without its logits: the model runs as far as its head, and the hidden states are taken."""

from collections.abc import Callable
from functools import partial
from typing import TypedDict

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from oslo.call_context import Batch
from oslo.compat.diversion import diverted
from oslo.compat.mixins import original_classes
from oslo.compat.patches import class_patch
from oslo.compat.torch_private import is_intercepted
from oslo.distributed.collectives import all_gather, sum_gradients
from oslo.kernels import native
from oslo.kernels.chunked_head import Vocabulary, soft_capped
from oslo.kernels.cross_entropy import head_cross_entropy
from oslo.nested import edited
from oslo.parallel.context.decoder import current_split
from oslo.parallel.tensor.layers import VocabParallelHead
from oslo.runtime.losses.router_loss import coefficient_of
from oslo.runtime.losses.tasks import IGNORED, CausalLm, has_plain_loss, share
from oslo.transfer import upload

# The head returns these as its logits. What the model makes of them shows how it scales and caps real ones.
_PROBE = (-64.0, -1.0, 0.5, 8.0, 256.0)
LABELS = ("labels", "shift_labels")


class HeadArguments(TypedDict):
    """For a fused loss. This rank's logits are `soft_capped(F.linear(hidden, weight, bias), soft_cap)`."""

    hidden: Tensor  # (rows, length, hidden_size)
    weight: Tensor
    bias: Tensor | None
    soft_cap: float | None
    vocabulary: Vocabulary | None  # None where the rank has all of it


@torch.compiler.disable
def can_skip_logits(model: PreTrainedModel) -> bool:
    """Whether nothing would be lost if the head were not called. If something would, the user is told."""
    head = model.get_output_embeddings()
    is_plain_head = original_classes(type(head))[0] is nn.Linear and not is_intercepted(head) and not class_patch(head)
    if is_plain_head and has_plain_loss(model):
        return True
    native.warn_of_fallback("the language-model head is wrapped or hooked, or unusual, so it builds all the logits")
    return False


def _scale_and_cap(model: PreTrainedModel, probed: Tensor) -> tuple[float, float | None]:
    """Solves `probed = soft_capped(scale * _PROBE, cap)` for the scale, with the cap that the config gives."""
    cap = getattr(model.config.get_text_config(), "final_logit_softcapping", None)
    given = torch.tensor(_PROBE, dtype=torch.float64, device="cpu")
    found = probed.flatten().cpu().double()
    uncapped = cap * (found / cap).atanh() if cap else found
    scale = float(uncapped[1] / given[1])
    if not torch.allclose(found, soft_capped(scale * given, cap), rtol=1e-5):
        raise RuntimeError(f"oslo cannot tell what {type(model).__name__} does to its logits. Pass output_logits=True.")
    return 1.0 if abs(scale - 1) < 1e-6 else scale, cap


def forward_to_head(
    model: PreTrainedModel, forward: Callable[..., ModelOutput], batch: Batch, temperature: float = 1.0
) -> tuple[ModelOutput, HeadArguments]:
    """Runs `forward` with the head left out, on a model for which `can_skip_logits` holds.

    Args:
        batch: has no labels.
        temperature: divides the logits, after the model's own scale and cap.

    Returns:
        The model's output, whose `logits` mean nothing, and what to compute the real ones from.
    """
    head = model.get_output_embeddings()
    probe = torch.tensor(_PROBE, dtype=torch.float64, device="cpu").view(1, 1, -1)
    taken = []

    def take(hidden: Tensor) -> Tensor:
        taken.append(hidden)
        return probe

    with diverted(head, take):
        output = forward(**batch)
    (hidden,) = taken

    vocabulary = None
    if isinstance(head, VocabParallelHead):
        hidden = sum_gradients(hidden, head.axis)
        vocabulary = Vocabulary(head.token_ranges[-1].stop, head.tokens.start, partial(all_gather, axis=head.axis))

    # soft_capped(x, cap) / t == soft_capped(x / t, cap / t), so the temperature joins the scale and the cap.
    scale, cap = (1.0, None) if output["logits"] is probe else _scale_and_cap(model, output["logits"])
    scale /= temperature
    bias = head.bias
    if scale != 1:
        hidden = hidden * scale
        bias = None if bias is None else bias * scale
    cap = cap / temperature if cap else None
    return output, HeadArguments(hidden=hidden, weight=head.weight, bias=bias, soft_cap=cap, vocabulary=vocabulary)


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
