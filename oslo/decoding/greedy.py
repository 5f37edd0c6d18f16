"""`generate`'s loop for plain greedy decoding, in which a token costs one native call and a few lines of Python.

No logits reach Python, and tensor ranks exchange only each one's best token. With any other setting transformers' own
loop runs, and each of its calls of the model takes the native step.
"""

import zlib
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import EosTokenCriteria, GenerationConfig, MaxLengthCriteria, StoppingCriteriaList
from transformers.generation import GenerateDecoderOnlyOutput

from oslo.compat import transformers_private
from oslo.compat.mixins import original_classes
from oslo.compat.patches import is_foreign
from oslo.compat.torch_private import forward_hook_tables
from oslo.decoding.model import Inputs, ModelDecoder, ModelStep, positions_of
from oslo.decoding.watch import is_harmless
from oslo.fusion.base import Arguments

_STRETCH = 64  # tokens between two looks at the model, for which RoPE's tables and the mask are made at once
_PER_TOKEN_OUTPUTS = ("output_scores", "output_logits", "output_attentions", "output_hidden_states")


class _Rows:
    """The tokens so far, and which rows have ended."""

    def __init__(self, prompt: Tensor, criteria: StoppingCriteriaList, config: GenerationConfig, streamer: Any) -> None:
        self.max_length = min(one.max_length for one in criteria if isinstance(one, MaxLengthCriteria))
        ends = [one.eos_token_id.flatten().tolist() for one in criteria if isinstance(one, EosTokenCriteria)]
        self.end_tokens = {token for tokens in ends for token in tokens}
        self.padding_token = transformers_private.padding_token(config)
        self.length = prompt.shape[1]
        self._criteria = criteria
        self._streamer = streamer
        self._sequences = prompt
        self._newest: list[list[int]] = []  # not yet in `_sequences`
        self._ended: set[int] = set()

    @property
    def are_done(self) -> bool:
        return self.length >= self.max_length or len(self._ended) == len(self._sequences)

    def add(self, tokens: Tensor) -> None:
        """tokens: (rows). Those of the rows that have ended are overwritten with padding."""
        if self._ended:
            tokens[list(self._ended)] = self.padding_token  # type: ignore[assignment]
        chosen = tokens.tolist()
        self._newest.append(chosen)
        self.length += 1
        if not self.end_tokens.isdisjoint(chosen):
            self._ended.update(row for row, token in enumerate(chosen) if token in self.end_tokens)
        if self._streamer is not None:
            self._streamer.put(tokens.clone())

    def sequences(self) -> Tensor:
        """(rows, length)."""
        if self._newest:
            self._sequences = torch.cat([self._sequences, torch.tensor(self._newest, device="cpu").T], dim=1)
            self._newest = []
            for criterion in self._criteria:  # which warns of a length beyond the model's context
                criterion(self._sequences, None)
        return self._sequences


def generate_tokens(
    model: Any,
    decoder: ModelDecoder,
    stock_loop: Callable[..., Any],
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: StoppingCriteriaList,
    generation_config: GenerationConfig,
    synced_gpus: bool = False,
    streamer: Any = None,
    **arguments: Any,
) -> Any:
    """Takes the arguments of transformers' loop, and returns what it does."""
    if not input_ids.is_cpu:
        rows = None
    else:
        is_plain = not (logits_processor or synced_gpus) and _is_plain_greedy(generation_config, stopping_criteria)
        is_plain = is_plain and arguments.get("use_cache", False) and _may_skip_calls(model, decoder)
        rows = _Rows(input_ids, stopping_criteria, generation_config, streamer) if is_plain else None
        plan = () if rows is None else (rows.max_length, sorted(rows.end_tokens), rows.padding_token)
        if not decoder.settings.on_all_ranks(rows is not None, zlib.crc32(repr(plan).encode())):
            rows = None
    if rows is None:
        settings = {"generation_config": generation_config, "synced_gpus": synced_gpus, "streamer": streamer}
        return stock_loop(input_ids, logits_processor, stopping_criteria, **settings, **arguments)

    logits, arguments = transformers_private.read_prompt(model, input_ids, generation_config, arguments)
    rows.add(logits[:, -1].argmax(-1))
    del logits
    while not rows.are_done:
        arguments = _decode_stretch(model, decoder, rows, arguments)
    sequences = rows.sequences()
    if streamer is not None:
        streamer.end()
    if generation_config.return_dict_in_generate:
        return GenerateDecoderOnlyOutput(sequences=sequences, cache=arguments.get("cache"))
    return sequences


def _is_plain_greedy(config: GenerationConfig, criteria: StoppingCriteriaList) -> bool:
    kinds = set(map(type, criteria))
    if config.do_sample or config.is_assistant or any(getattr(config, name) for name in _PER_TOKEN_OUTPUTS):
        return False
    is_compiled = config.cache_implementation not in (None, "dynamic") or config.compile_config is not None
    return not is_compiled and MaxLengthCriteria in kinds and kinds <= {MaxLengthCriteria, EosTokenCriteria}


def _may_skip_calls(model: Any, decoder: ModelDecoder) -> bool:
    """Whether nobody expects to see the model called, or its inputs prepared, for each token."""
    hooks = [hook for table in forward_hook_tables(model) for hook in table.values()]
    if "forward" in vars(model) or not all(is_harmless(hook, decoder.settings) for hook in hooks):
        return False
    prepare = model.prepare_inputs_for_generation
    if is_foreign(getattr(prepare, "__func__", prepare), "peft"):
        return False
    is_stock_loop = transformers_private.has_stock_token_loop(original_classes(type(model))[0])
    return is_stock_loop and decoder.has_step(model)


def _decode_stretch(model: Any, decoder: ModelDecoder, rows: _Rows, arguments: Arguments) -> Arguments:
    """Adds at least one token. Returns `generate`'s arguments for the next."""
    batch = model.prepare_inputs_for_generation(rows.sequences(), next_sequence_length=1, **arguments)
    step, inputs = (decoder.is_one_token(batch) and decoder.prepare(model, batch)) or (None, None)
    if not decoder.settings.on_all_ranks(step is not None) or step is None or inputs is None:
        outputs = model(**batch, return_dict=True)
        rows.add(outputs.logits[:, -1].argmax(-1))
        return transformers_private.next_arguments(model, outputs, arguments)

    count = _stretch_length(model, step, rows, arguments, inputs)
    storages = decoder.storages()  # a streamer is user code, and might free the weights
    room = step.cache.room(inputs.cache, count)
    position_embeddings, tables = step.by_position(positions_of(inputs, room) + torch.arange(count, device="cpu"))
    mask = None
    if inputs.padding_mask is not None and not inputs.padding_mask.all():
        mask = F.pad(inputs.padding_mask.bool(), (0, count), value=True)[:, None, None]
    column = inputs.tokens.to(torch.long, copy=True)
    tokens = column[:, 0]

    done = 0
    try:
        while done < count and not rows.are_done:
            x = step.embedded(column, None if position_embeddings is None else position_embeddings[:, done, None])
            call = step.call(room, x, mask, tables)._replace(seen=room.past + done + 1, step=done)
            step.run(room, call, tokens=tokens)
            done += 1
            rows.add(tokens)
    finally:
        room.advance(inputs.cache, done)
    del storages
    return transformers_private.next_arguments(model, {"cache": inputs.cache}, arguments, done)


def _stretch_length(model: Any, step: ModelStep, rows: _Rows, arguments: Arguments, inputs: Inputs) -> int:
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
    later_batch = model.prepare_inputs_for_generation(later, next_sequence_length=1, **arguments)
    return count if is_unchanged and later_batch.get("cache") is inputs.cache else 1
