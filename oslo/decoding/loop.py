"""`generate`'s loop for greedy decoding and sampling, in which a token costs one native call and a few lines of Python.

In plain greedy decoding no logits reach Python, and tensor ranks exchange only each one's best token. With settings
that this loop does not take, transformers' own runs, and each of its calls of the model takes the native step.
"""

import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import (
    GenerationConfig,
    LogitsProcessorList,
    MaxLengthCriteria,
    PreTrainedModel,
    StoppingCriteriaList,
)
from transformers.generation import BaseStreamer, GenerateDecoderOnlyOutput
from transformers.utils import ModelOutput

from oslo.call_context import Batch
from oslo.compat import transformers_private
from oslo.compat.mixins import original_classes
from oslo.compat.patches import is_foreign, package_of
from oslo.compat.torch_private import forward_hook_tables
from oslo.decoding.cache import give_back_room
from oslo.decoding.copies import doubt_copies
from oslo.decoding.model import ModelDecoder, ModelStep, TokenInputs, positions_of
from oslo.decoding.rows import GrowingRows
from oslo.decoding.watch import is_harmless
from oslo.fusion.base import Arguments

_STRETCH = 64  # tokens for which RoPE's tables and the mask are made at once
_PER_TOKEN_OUTPUTS = ("output_scores", "output_logits", "output_attentions", "output_hidden_states")


def generate_tokens(
    model: PreTrainedModel,
    decoder: ModelDecoder,
    stock_loop: Callable[..., Tensor | ModelOutput],
    input_ids: Tensor,
    logits_processor: LogitsProcessorList,
    stopping_criteria: StoppingCriteriaList,
    generation_config: GenerationConfig,
    synced_gpus: bool = False,
    streamer: BaseStreamer | None = None,
    **arguments: Any,
) -> Tensor | ModelOutput:
    """Takes the arguments of transformers' loop, and returns what it does."""
    rows = None
    if input_ids.is_cpu:
        is_plain = has_plain_settings(generation_config, logits_processor, stopping_criteria) and not synced_gpus
        callbacks = [streamer, *logits_processor, *stopping_criteria]
        if is_plain and arguments.get("use_cache") and _may_skip_calls(model, decoder, callbacks):
            rows = GrowingRows(model, input_ids, logits_processor, stopping_criteria, generation_config, streamer)
        plan = 0 if rows is None else zlib.crc32(repr(rows.plan()).encode())
        if not decoder.settings.on_all_ranks(rows is not None, plan):
            rows = None

    with _one_answer(arguments.get("cache")):
        if rows is None:
            settings = {"generation_config": generation_config, "synced_gpus": synced_gpus, "streamer": streamer}
            return stock_loop(input_ids, logits_processor, stopping_criteria, **settings, **arguments)
        logits, arguments = transformers_private.read_prompt(model, input_ids, generation_config, arguments)
        copies = decoder.settings.copies
        if copies is not None and rows.length + 1 < rows.max_length:
            copies.note_token(arguments["cache"])
            decoder.has_step(model)  # compares the copies with the weights now, so that the tokens come at an even pace
        rows.add(rows.choose(logits))
        del logits
        while not rows.are_done:
            arguments = _decode_stretch(model, decoder, rows, arguments)
    sequences = rows.sequences()
    if streamer is not None:
        streamer.end()
    if generation_config.return_dict_in_generate:
        return GenerateDecoderOnlyOutput(sequences=sequences, cache=arguments.get("cache"))  # type: ignore[arg-type]
    return sequences


@contextmanager
def _one_answer(cache: object) -> Iterator[None]:
    """The weights may be written to before and after it, whether or not a prompt is read in between."""
    doubt_copies()
    try:
        yield
    finally:
        doubt_copies()
        give_back_room(cache)


def has_plain_settings(
    config: GenerationConfig, processors: LogitsProcessorList, criteria: StoppingCriteriaList
) -> bool:
    """A user's own processor rules the loop out, since it may change the model between two tokens."""
    if config.is_assistant or any(getattr(config, name) for name in _PER_TOKEN_OUTPUTS):
        return False
    if config.cache_implementation not in (None, "dynamic") or config.compile_config is not None:
        return False
    has_own_processor = any(package_of(type(one)) not in ("transformers", "oslo") for one in processors)
    return not has_own_processor and MaxLengthCriteria in map(type, criteria)


def _may_skip_calls(model: PreTrainedModel, decoder: ModelDecoder, callbacks: list[object]) -> bool:
    """Whether nobody expects to see the model called for each token, or can change it between two."""
    hooks = [hook for table in forward_hook_tables(model) for hook in table.values()]
    if "forward" in vars(model) or not all(is_harmless(hook, decoder.settings) for hook in hooks):
        return False
    return has_stock_steps(model) and decoder.has_step(model) and not decoder.may_be_changed_by(callbacks)


def has_stock_steps(model: PreTrainedModel) -> bool:
    """Whether what `generate` does between two calls of the model is transformers' code, or peft's."""
    prepare = model.prepare_inputs_for_generation
    if is_foreign(getattr(prepare, "__func__", prepare), "peft"):
        return False
    return transformers_private.has_stock_token_loop(original_classes(type(model))[0])


def _decode_stretch(
    model: PreTrainedModel, decoder: ModelDecoder, rows: GrowingRows, arguments: Arguments
) -> Arguments:
    """Adds at least one token. Returns `generate`'s arguments for the next."""
    batch = _next_batch(model, rows.sequences(), arguments)
    step, inputs = (decoder.is_for_step(batch) and decoder.prepare(model, batch)) or (None, None)
    if not decoder.settings.on_all_ranks(step is not None) or step is None or inputs is None:
        outputs = model(**batch, return_dict=True)
        rows.add(rows.choose(outputs.logits))
        return transformers_private.next_arguments(model, outputs, arguments)

    count = _stretch_length(model, step, rows, arguments, inputs)
    room = step.room(inputs.cache, count)
    position_embeddings, tables = step.by_position(positions_of(inputs, room) + torch.arange(count, device="cpu"))
    mask = None
    if inputs.padding_mask is not None and not inputs.padding_mask.all():
        mask = F.pad(inputs.padding_mask.bool(), (0, count), value=True)[:, None, None]
    column = inputs.tokens.to(torch.long, copy=True)
    tokens = column[:, 0]

    done = 0
    try:
        while done < count and not rows.are_done:
            own_position = None if position_embeddings is None else position_embeddings[:, done, None]
            x, factors = step.embedded(column, own_position)
            call = step.call(room, x, mask, tables, factors)._replace(seen=room.past + done + 1, step=done)
            if rows.needs_logits:
                tokens.copy_(rows.choose(step.own_logits(room, call)))
            else:
                step.run(room, call, tokens=tokens)
            done += 1
            rows.add(tokens)
    finally:
        room.advance(done)
    return transformers_private.next_arguments(model, step.outline.output_class(cache=inputs.cache), arguments, done)


def _next_batch(model: PreTrainedModel, sequences: Tensor, arguments: Arguments) -> Batch:
    """What `generate` would call the model with for the last token of each sequence."""
    return model.prepare_inputs_for_generation(sequences, next_sequence_length=1, **arguments)  # type: ignore[operator]


def _stretch_length(
    model: PreTrainedModel, step: ModelStep, rows: GrowingRows, arguments: Arguments, inputs: TokenInputs
) -> int:
    """How many tokens can be prepared at once."""
    count = min(_STRETCH, rows.max_length - rows.length)
    # A table of positions ends with the context, and a row may end before that.
    last_position = step.cache.past(inputs.cache) if inputs.positions is None else int(inputs.positions.max())
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    if last_position < context:
        count = min(count, context - last_position)
    if last_position + count > step.outline.fixed_angles:
        count = max(1, step.outline.fixed_angles - last_position)

    # The model may prepare a later token in another way, as Phi-3 drops its cache at one length.
    later = F.pad(rows.sequences(), (0, count - 1))
    is_unchanged = inputs.padding_mask is arguments.get("attention_mask") and inputs.cache is arguments.get("cache")
    later_batch = _next_batch(model, later, arguments)
    return count if is_unchanged and later_batch.get("cache") is inputs.cache else 1
