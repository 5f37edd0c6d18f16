"""A language model's loss without its logits."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from oslo.distributed.collectives import all_gather, sum_gradients
from oslo.families.tasks import IGNORED, Batch, CausalLm
from oslo.fusion.vocabulary import FusedHead
from oslo.kernels import native
from oslo.kernels.cross_entropy import Vocabulary, head_cross_entropy
from oslo.modules.torch_private import is_intercepted
from oslo.tensor.layers import VocabParallelHead


def edited(output: ModelOutput, **changes: Any) -> ModelOutput:
    """A copy, since an output cannot lose a field, and keeps a new one out of order."""
    return type(output)(**{**output, **changes})


def forward_without_logits(
    model: PreTrainedModel, forward: Callable[..., ModelOutput], batch: Batch, is_fused: bool
) -> ModelOutput:
    """Runs `forward` without the labels, takes the hidden states on their way into the head, and scores those."""
    head, task = model.get_output_embeddings(), CausalLm()
    if not (type(head) is nn.Linear or isinstance(head, VocabParallelHead | FusedHead)) or is_intercepted(head):
        native.warn_of_fallback("the language-model head is wrapped or hooked, so it builds all the logits")
        return edited(forward(**batch), logits=None)

    taken = []

    def take(hidden: Tensor) -> Tensor:
        taken.append(hidden)
        return hidden[..., :0]

    vars(head)["forward"] = take
    try:
        output = forward(**task.without_labels(batch))
    finally:
        del vars(head)["forward"]

    (hidden,), vocabulary = taken, None
    if isinstance(head, VocabParallelHead):
        hidden = sum_gradients(hidden, head.axis)
        vocabulary = Vocabulary(model.config.vocab_size, head.tokens.start, partial(all_gather, axis=head.axis))
    count = batch.get("num_items_in_batch")
    loss = head_cross_entropy(
        hidden,
        head.weight,
        head.bias,
        task.targets(batch).to(hidden.device),
        vocabulary=vocabulary,
        reduction="mean" if count is None else "sum",
        ignore_index=batch.get("ignore_index", IGNORED),
        use_native=is_fused,
    )
    return edited(output, loss=loss if count is None else loss / count, logits=None)
