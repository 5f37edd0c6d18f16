"""A language model's loss without its logits."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from oslo.compat.diversion import diverted
from oslo.compat.mixins import original_classes
from oslo.compat.patches import class_patch
from oslo.compat.torch_private import is_intercepted
from oslo.distributed.collectives import all_gather, sum_gradients
from oslo.kernels import native
from oslo.kernels.cross_entropy import Vocabulary, head_cross_entropy
from oslo.losses.tasks import IGNORED, Batch, CausalLm, has_plain_loss
from oslo.parallel.tensor.layers import VocabParallelHead

_PROBE = (-64.0, -1.0, 0.5, 8.0, 256.0)


def edited(output: ModelOutput, **changes: Any) -> ModelOutput:
    """A copy, since an output cannot lose a field, and keeps a new one out of order."""
    return type(output)(**{**output, **changes})


def _scale_and_cap(model: PreTrainedModel, probed: Tensor) -> tuple[float, float | None]:
    """From what the model made of `_PROBE` in place of the head's output: `cap * tanh(scale * logits / cap)`."""
    cap = getattr(model.config.get_text_config(), "final_logit_softcapping", None)
    given, found = torch.tensor(_PROBE, dtype=torch.float64, device="cpu"), probed.flatten().cpu().double()
    scale = float((cap * (found / cap).atanh() if cap else found)[1] / given[1])
    expected = cap * (scale * given / cap).tanh() if cap else scale * given
    if not torch.allclose(found, expected, rtol=1e-5):
        raise RuntimeError(f"oslo cannot tell what {type(model).__name__} does to its logits. Pass output_logits=True.")
    return 1.0 if abs(scale - 1) < 1e-6 else scale, cap


@torch.compiler.disable
def _can_skip_logits(model: PreTrainedModel, head: nn.Module) -> bool:
    is_plain_head = original_classes(type(head))[0] is nn.Linear and not is_intercepted(head) and not class_patch(head)
    return is_plain_head and has_plain_loss(model)


def forward_without_logits(
    model: PreTrainedModel, forward: Callable[..., ModelOutput], batch: Batch, is_fused: bool
) -> ModelOutput:
    """Runs `forward` without the labels, takes the hidden states on their way into the head, and scores those."""
    head, task = model.get_output_embeddings(), CausalLm()
    if not _can_skip_logits(model, head):
        native.warn_of_fallback("the language-model head is wrapped or hooked, or unusual, so it builds all the logits")
        return edited(forward(**batch), logits=None)

    taken = []

    def take(hidden: Tensor) -> Tensor:
        probe = torch.tensor(_PROBE, dtype=torch.float64, device="cpu").view(1, 1, -1)
        taken.append((hidden, probe))
        return probe

    with diverted(head, take):
        output = forward(**task.without_labels(batch))

    ((hidden, probe),), vocabulary = taken, None
    scale, cap = (1.0, None) if output.logits is probe else _scale_and_cap(model, output.logits)
    if isinstance(head, VocabParallelHead):
        hidden = sum_gradients(hidden, head.axis)
        vocabulary = Vocabulary(head.token_ranges[-1].stop, head.tokens.start, partial(all_gather, axis=head.axis))
    count = batch.get("num_items_in_batch")
    loss = head_cross_entropy(
        hidden if scale == 1 else hidden * scale,
        head.weight,
        head.bias if scale == 1 or head.bias is None else head.bias * scale,
        task.targets(batch).to(hidden.device),
        vocabulary=vocabulary,
        reduction="mean" if count is None else "sum",
        ignore_index=batch.get("ignore_index", IGNORED),
        soft_cap=cap,
        use_native=is_fused,
    )
    loss = loss if count is None else loss / count
    if isinstance(output.get("aux_loss"), Tensor):
        loss = loss + model.router_aux_loss_coef * output.aux_loss
    return edited(output, loss=loss, logits=None)
