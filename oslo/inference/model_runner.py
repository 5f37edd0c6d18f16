"""Turns a step's chunks into calls of the model, on each rank. Every rank makes the same calls in the same order."""

import inspect
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, PreTrainedModel
from transformers.utils import ModelOutput

from oslo import call_context
from oslo.inference.lora import Adapters
from oslo.inference.paged_cache import KvPool, PagedCache, slots_of
from oslo.inference.request import Chunk, Step
from oslo.kernels.matmul import MAX_MATVEC_ROWS
from oslo.kernels.paged_attention import PADDING_SLOT

Forward = Callable[..., ModelOutput]
Call = list[Chunk]  # the rows of one call of the model, which all have the same number of tokens

_MOST_PADDING = 4096  # tokens in one call. Beyond about this, a second call costs less than gathering them.


class ModelRunner:
    """What the two runners share. `forward` runs the model, or this rank's stage of it."""

    def __init__(self, model: PreTrainedModel, adapters: Adapters) -> None:
        self.model = model
        self.adapters = adapters
        self.forward: Forward = model
        self.argument_names = inspect.signature(model.forward).parameters
        self._device = model.device
        self.options = {"use_cache": True, "return_dict": True}
        if getattr(model.config.get_text_config(), "output_router_logits", False):
            self.options["output_router_logits"] = False  # their loss fails on a mask that covers cached tokens

    def plan(self, step: Step) -> list[Call]:
        raise NotImplementedError

    def run(self, call: Call) -> Tensor:
        """The logits, (rows, positions, vocabulary): of the last position, or of all if a prompt is being scored."""
        raise NotImplementedError

    def _call_model(self, call: Call, **arguments: Any) -> ModelOutput:
        self.adapters.select([chunk.adapter for chunk in call])
        # All ranks have the tokens from one scheduler, so they need not compare them.
        with call_context.using(generating_model=self.model):
            return self.forward(**arguments, **self.options)

    def _decoder_arguments(self, call: Call, rows: list[list[int]]) -> dict[str, Any]:
        """`rows` are tokens that end where the chunks do."""
        arguments: dict[str, Any] = {"input_ids": self._tensor(rows)}
        if "position_ids" in self.argument_names:
            stops = torch.tensor([[chunk.stop] for chunk in call])
            arguments["position_ids"] = (stops + torch.arange(-len(rows[0]), 0)).to(self._device)
        if "logits_to_keep" in self.argument_names and not call[0].scores_prompt:
            arguments["logits_to_keep"] = 1
        return arguments

    def _tensor(self, rows: list[list[int]]) -> Tensor:
        return torch.tensor(rows, device=self._device)


class PagedRunner(ModelRunner):
    """Runs many requests in a call, over the paged cache.

    Attributes:
        mixes_adapters: whether the rows of one call may have different adapters.
        decodes_in_place: whether a decoding call gathers nothing, so that its padding costs nothing.
        pads_within: the length up to which padding leaves a row's logits alone. A longer call has rows of one length.
        padded_up_to: if set, a decoding call's rows and length are rounded up to powers of two, though the length to no
            more than this. The few shapes that remain, over a pool that never moves, are what CUDA graphs need.
    """

    def __init__(self, model: PreTrainedModel, adapters: Adapters, blocks: int) -> None:
        super().__init__(model, adapters)
        self.pool = KvPool(blocks)
        self.mixes_adapters = True
        self.decodes_in_place = False
        self.pads_within = math.inf
        self.padded_up_to: int | None = None

    def plan(self, step: Step) -> list[Call]:
        alike = defaultdict(list)
        for chunk in self._with_short_prompts_as_rows(step.chunks) if self.decodes_in_place else step.chunks:
            adapter = None if self.mixes_adapters else chunk.adapter
            alike[len(chunk.tokens), chunk.scores_prompt, adapter].append(chunk)
        return [self._with_spare_rows(call) for chunks in alike.values() for call in self._by_length(chunks)]

    def run(self, call: Call) -> Tensor:
        length = max(chunk.stop for chunk in call)
        limit = self._shape_limit(call)
        if limit:
            length = min(_power_of_two(length), limit)
        slots = torch.from_numpy(slots_of(call, length)).to(self._device)
        arguments = self._decoder_arguments(call, [chunk.tokens for chunk in call])
        if limit or any(chunk.stop < length for chunk in call):
            arguments["attention_mask"] = (slots != PADDING_SLOT).long()
        cache = PagedCache(self.pool, slots, len(call[0].tokens))
        return self._call_model(call, cache=cache, **arguments)["logits"]

    def _with_short_prompts_as_rows(self, chunks: list[Chunk]) -> list[Chunk]:
        """Lets a few tokens of a prompt join the decoding call, a row each, which saves a pass over the weights.

        That is sound because each layer stores the keys and values of all rows before any row attends.
        """
        planned: list[Chunk] = []
        rows = 0  # of the decoding call
        for chunk in sorted(chunks, key=lambda chunk: len(chunk.tokens)):
            rows += len(chunk.tokens)
            if chunk.scores_prompt or len(chunk.tokens) == 1 or rows > MAX_MATVEC_ROWS:
                planned.append(chunk)
                continue
            for position, token in enumerate(chunk.tokens, chunk.start):
                samples = chunk.samples and position == chunk.stop - 1
                planned.append(chunk._replace(tokens=[token], start=position, samples=samples))
        return planned

    def _by_length(self, chunks: list[Chunk]) -> list[Call]:
        """Keeps long requests apart from short ones, and a call's buffer within the size of one layer of the pool."""
        chunks = sorted(chunks, key=lambda chunk: chunk.stop)
        if self.decodes_in_place and len(chunks[0].tokens) == 1 and chunks[-1].stop <= self.pads_within:
            return [chunks]
        calls: list[Call] = [[]]
        tokens = 0  # of the last call, without padding
        for chunk in chunks:
            padded = len(calls[-1]) * chunk.stop
            most_padding = _MOST_PADDING if chunk.stop <= self.pads_within else 0
            if calls[-1] and (padded - tokens > most_padding or padded + chunk.stop > self.pool.slots):
                calls.append([])
                tokens = 0
            calls[-1].append(chunk)
            tokens += chunk.stop
        return calls

    def _shape_limit(self, call: Call) -> int | None:
        if self.padded_up_to is None or len(call[0].tokens) > 1:
            return None
        limit = int(min(self.padded_up_to, self.pads_within))
        return limit if max(chunk.stop for chunk in call) <= limit else None

    def _with_spare_rows(self, call: Call) -> Call:
        """A spare row repeats the first, so it writes the same values to the same slot."""
        if not self._shape_limit(call):
            return call
        spare = call[0]._replace(samples=False)
        return call + [spare] * (_power_of_two(len(call)) - len(call))


@dataclass
class _Turn:
    """One request's state between its turns."""

    tokens: list[int] = field(default_factory=list)  # the decoder's
    cached: int = 0
    carried: dict[str, Any] = field(default_factory=dict)  # the model's cache, and its encoder's output


class TurnRunner(ModelRunner):
    """Runs one request in a call, with whatever cache the model makes. If it makes none, it reads all tokens again."""

    def __init__(self, model: PreTrainedModel, adapters: Adapters) -> None:
        super().__init__(model, adapters)
        self._prompts: dict[int, list[int]] = {}
        self._turns: dict[int, _Turn] = {}

    def plan(self, step: Step) -> list[Call]:
        self._prompts |= {request.id: request.prompt for request in step.started}
        for request_id in (*step.preempted, *step.ended):
            self._turns.pop(request_id, None)
        for request_id in step.ended:
            self._prompts.pop(request_id, None)
        return [[chunk] for chunk in step.chunks]

    def run(self, call: Call) -> Tensor:
        (chunk,) = call
        turn = self._turns.setdefault(chunk.request_id, _Turn())
        turn.tokens += chunk.tokens
        if self.model.config.is_encoder_decoder:
            output = self._run_encoder_decoder(chunk, turn)
        else:
            arguments = self._decoder_arguments(call, [turn.tokens[turn.cached :]])
            output = self._call_model(call, **arguments, **turn.carried)
        caches = {name: value for name, value in output.items() if isinstance(value, Cache)}
        if caches:
            turn.carried |= caches
            turn.cached = len(turn.tokens)
        return output["logits"]

    def _run_encoder_decoder(self, chunk: Chunk, turn: _Turn) -> ModelOutput:
        prompt = self._prompts[chunk.request_id]
        if chunk.start == 0:
            turn.tokens[: len(prompt)] = [decoder_start_token(self.model)]
        unread = self._tensor([turn.tokens[turn.cached :]])
        output = self._call_model([chunk], input_ids=self._tensor([prompt]), decoder_input_ids=unread, **turn.carried)
        turn.carried["encoder_outputs"] = (output["encoder_last_hidden_state"],)
        return output


def decoder_start_token(model: PreTrainedModel) -> int:
    settings = model.generation_config
    return settings.bos_token_id if settings.decoder_start_token_id is None else settings.decoder_start_token_id


def _power_of_two(number: int) -> int:
    """The smallest that is at least the number."""
    return 1 << (number - 1).bit_length()
