"""What a tiny model computes, and how far that is from what plain transformers does."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from transformers import PreTrainedModel

from oslo.distributed.layout import Layout
from oslo.distributed.shard import Shard, local_shards
from oslo.families import tiny, tiny_images
from oslo.families.answer import in_one_line
from oslo.families.config_fields import LENGTH
from oslo.kernels.closeness import difference
from oslo.modeling.step import forward_backward
from oslo.parallel.pipeline.orders import chunk_owners
from oslo.runtime.batch import to_device
from oslo.runtime.losses.router_loss import SWITCH, is_wanted

TOLERANCE = 1e-4
MOST_SHARE = 0.65  # of the blocks' parameters on one rank, above which a layout saves little memory
WITH_IMAGES = " with images"  # ends the name of a difference in that case
_NEW_TOKENS = 4


@dataclass
class Outcome:
    """What one rank computed, on the CPU. The last two are None for a model that cannot generate."""

    loss: Tensor
    logits: Tensor  # (rows, length, vocab_size), or (rows, num_labels) for images
    gradients: dict[Shard, Tensor]  # of the parameters that one rank holds
    tokens: Tensor | None = None  # (rows, length + new tokens)
    generated_logits: Tensor | None = None  # (new tokens, rows, vocab_size)


class Inputs(NamedTuple):
    """What a trial gives a model."""

    batch: dict[str, Tensor]  # with labels
    prompts: dict[str, Tensor] | None


class Case(NamedTuple):
    """Inputs, and what plain transformers computes from them."""

    inputs: Inputs
    expected: Outcome


class Results(NamedTuple):
    """What one rank made of a reference's inputs."""

    text: Outcome | None
    images: Outcome | None
    refusal: str | None  # the error with which it refused the images, as it will the user's


class Reference(NamedTuple):
    """The cases of one tiny model. It has one at least."""

    text: Case | None  # None if the model needs images
    images: Case | None
    no_images: str | None  # why a model with a tower has no case with images

    @classmethod
    def of(cls, plain: PreTrainedModel, device: torch.device) -> "Reference":
        """Runs a model that is neither sharded nor fused."""
        images = no_images = None
        if tiny_images.has_tower(plain):
            try:
                images = _case(plain, device, Inputs(*tiny_images.batch_and_prompts(plain)))
            except Exception as error:
                no_images = in_one_line(error)
        try:
            return cls(_case(plain, device, _usual_inputs(plain)), images, no_images)
        except Exception as error:
            if no_images:
                raise ValueError(no_images) from error
            if images is None:
                raise
            return cls(None, images, None)

    @property
    def inputs(self) -> tuple[Inputs | None, Inputs | None]:
        """Those with text alone, and those with images."""
        return self.text.inputs if self.text else None, self.images.inputs if self.images else None

    def differences(self, ranks: Sequence[Results]) -> dict[str, float]:
        """As the function of that name, for each case that the ranks ran."""
        found: dict[str, float] = {}
        if self.text:
            found |= differences([one.text for one in ranks if one.text], self.text.expected)
        if self.images and (outcomes := [one.images for one in ranks if one.images]):
            found |= {name + WITH_IMAGES: size for name, size in differences(outcomes, self.images.expected).items()}
        return found


def results_of(model: PreTrainedModel, device: torch.device, text: Inputs | None, images: Inputs | None) -> Results:
    """Runs both cases. A model may refuse the images at its layout, and still serve for text."""
    with_text = observe(model, device, text) if text else None
    try:
        return Results(with_text, observe(model, device, images) if images else None, None)
    except ValueError as error:
        if with_text is None:
            raise
        return Results(with_text, None, str(error))


def _case(plain: PreTrainedModel, device: torch.device, inputs: Inputs) -> Case:
    expected = observe(plain, device, inputs)
    if not expected.loss.isfinite():
        raise ValueError("its loss is not finite")
    return Case(inputs, expected)


def _usual_inputs(model: PreTrainedModel) -> Inputs:
    prompts = tiny.padded_tokens(model, "left")
    if getattr(model.config, "max_position_embeddings", None) == LENGTH:  # the new tokens need room
        prompts = {name: value[:, _NEW_TOKENS:] for name, value in prompts.items()}
    return Inputs(tiny.labelled_batch(model), prompts)


def heads_and_blocks(layout: Layout) -> tuple[int, int]:
    """The sizes of a tiny model that the layout can divide. It has as many experts as heads."""
    heads = 4 * math.ceil(layout.tensor_parallel_size * layout.expert_parallel_size / 4)
    return heads, max(4, len(chunk_owners(layout.pipeline_schedule, layout.pipeline_parallel_size)))


def observe(model: PreTrainedModel, device: torch.device, inputs: Inputs | None = None) -> Outcome:
    """Trains for one batch, evaluates it and generates. The model may be plain, fused or sharded."""
    inputs = inputs or _usual_inputs(model)
    batch = to_device(inputs.batch, device)
    model.train().zero_grad()
    if _is_parallel(model):
        loss = forward_backward(model, **batch)
    else:
        loss = model(**batch).loss
        loss.backward()
    gradients = gradients_of(model)

    with torch.no_grad():
        logits = model.eval()(**batch).logits
    if "attention_mask" in batch:  # what a padding position gives is nobody's concern
        mask = batch["attention_mask"]
        logits = logits[:, -mask.shape[1] :] * mask[..., None]  # an image may take positions before the text
    outcome = Outcome(loss.detach().cpu(), logits.cpu(), gradients)

    if inputs.prompts and model.can_generate():
        options = {"max_new_tokens": _NEW_TOKENS, "eos_token_id": None, "pad_token_id": 0, "do_sample": False}
        if is_wanted(model, {}):
            options[SWITCH] = False  # transformers' auxiliary loss fails with a cache
        prompts = to_device(inputs.prompts, device)
        generate = cast(Any, model).generate  # transformers declares it on a mixin alone
        generated = generate(**prompts, **options, return_dict_in_generate=True, output_logits=True)
        outcome.tokens = generated.sequences.cpu()
        outcome.generated_logits = torch.stack(generated.logits).cpu()
    return outcome


def _is_parallel(model: PreTrainedModel) -> bool:
    return getattr(model, "mpu", None) is not None


def gradients_of(model: PreTrainedModel) -> dict[Shard, Tensor]:
    """A copy of the gradient of each parameter that this rank holds. It is zero where there is none."""
    if _is_parallel(model):
        shards = local_shards(model)
    else:
        shards = {parameter: Shard(name, tuple(parameter.shape)) for name, parameter in model.named_parameters()}
    return {
        shard: (torch.zeros_like(parameter) if parameter.grad is None else parameter.grad).to(tiny.CPU, copy=True)
        for parameter, shard in shards.items()
    }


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
