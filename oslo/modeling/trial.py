"""What a tiny model computes, and how far that is from what plain transformers does."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor
from transformers import PreTrainedModel

from oslo.distributed.layout import Layout
from oslo.distributed.shard import Shard, local_shards
from oslo.families import tiny
from oslo.kernels.closeness import difference
from oslo.modeling.step import forward_backward
from oslo.parallel.pipeline.orders import chunk_owners
from oslo.runtime.batch import to_device
from oslo.runtime.losses.router_loss import SWITCH, is_wanted

TOLERANCE = 1e-4
MOST_SHARE = 0.65  # of the blocks' parameters on one rank, above which a layout saves little memory
_NEW_TOKENS = 4


@dataclass
class Outcome:
    """What one rank computed, on the CPU. The last two are None for a model that cannot generate."""

    loss: Tensor
    logits: Tensor  # (rows, length, vocab_size), or (rows, num_labels) for images
    gradients: dict[Shard, Tensor]  # of the parameters that one rank holds
    tokens: Tensor | None = None  # (rows, length + new tokens)
    generated_logits: Tensor | None = None  # (new tokens, rows, vocab_size)


def heads_and_blocks(layout: Layout) -> tuple[int, int]:
    """The sizes of a tiny model that the layout can divide. It has as many experts as heads."""
    heads = 4 * math.ceil(layout.tensor_parallel_size * layout.expert_parallel_size / 4)
    return heads, max(4, len(chunk_owners(layout.pipeline_schedule, layout.pipeline_parallel_size)))


def observe(model: PreTrainedModel, device: torch.device) -> Outcome:
    """Trains for one batch, evaluates it and generates. The model may be plain, fused or sharded."""
    is_parallel = getattr(model, "mpu", None) is not None
    batch = to_device(tiny.labelled_batch(model), device)
    model.train().zero_grad()
    if is_parallel:
        loss = forward_backward(model, **batch)
        shards = local_shards(model)
    else:
        loss = model(**batch).loss
        loss.backward()
        shards = {parameter: Shard(name, tuple(parameter.shape)) for name, parameter in model.named_parameters()}
    gradients = {}
    for parameter, shard in shards.items():
        gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        gradients[shard] = gradient.cpu()

    with torch.no_grad():
        logits = model.eval()(**batch).logits
    if "attention_mask" in batch:  # what a padding position gives is nobody's concern
        logits = logits * batch["attention_mask"][..., None]
    outcome = Outcome(loss.detach().cpu(), logits.cpu(), gradients)

    if model.can_generate():
        options = {"max_new_tokens": _NEW_TOKENS, "eos_token_id": None, "pad_token_id": 0, "do_sample": False}
        if is_wanted(model, {}):
            options[SWITCH] = False  # transformers' auxiliary loss fails with a cache
        prompts = to_device(tiny.padded_tokens(model, "left"), device)
        generate = cast(Any, model).generate  # transformers declares it on a mixin alone
        generated = generate(**prompts, **options, return_dict_in_generate=True, output_logits=True)
        outcome.tokens = generated.sequences.cpu()
        outcome.generated_logits = torch.stack(generated.logits).cpu()
    return outcome


def differences(outcomes: Sequence[Outcome], expected: Outcome) -> dict[str, float]:
    """For each quantity, the largest difference in any outcome, as a fraction of the reference's largest value."""
    found = {}
    for name in ("loss", "logits", "generated_logits", "tokens"):
        if (whole := getattr(expected, name)) is not None:
            found[name.replace("_", " ")] = max(difference(getattr(one, name), whole) for one in outcomes)
    found["gradients"] = max(_gradient_differences(outcomes, expected))
    return found


def faults(found: dict[str, float]) -> list[str]:
    """The names of the differences that rounding does not explain."""
    return [name for name, size in found.items() if size > TOLERANCE]


def _gradient_differences(outcomes: Sequence[Outcome], expected: Outcome) -> Iterator[float]:
    wholes = {shard.name: gradient for shard, gradient in expected.gradients.items()}
    # Some gradients, such as that of a key's bias, are zero but for rounding.
    least = 1e-2 * max(float(gradient.abs().max()) for gradient in wholes.values() if gradient.numel())
    for outcome in outcomes:
        for shard, gradient in outcome.gradients.items():
            expected_slice = shard.take(wholes[shard.name], torch.empty(shard.local_shape))
            yield difference(gradient, expected_slice, least)
