"""Turns a step's chunks into calls of the model, on each rank. Every rank makes the same calls in the same order."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, PreTrainedModel
from transformers.utils import ModelOutput

from oslo import call_context
from oslo.inference.lora import Adapters
from oslo.inference.request import Chunk, Step
from oslo.kernels.arguments import autocast_dtype
from oslo.mixers.flat.storage import STATES, WHOLE_CONTEXT, Copy, Storage

Forward = Callable[..., ModelOutput]
CallChunks = list[Chunk]  # what one call of the model reads

IDLE = Chunk(-1, [0], 0, {}, samples=False)  # for a call that a replica makes only because others do


def trial_chunk(row: int, tokens: list[int], start: int = 0) -> Chunk:
    """For a probe, whose requests each fit in one page."""
    place = 1 + row
    copies = [] if start else [Copy(STATES, None, place)]
    prompt_length = start or len(tokens)
    return Chunk(row, tokens, start, {WHOLE_CONTEXT: [place]}, prompt_length=prompt_length, state=place, copies=copies)


class ModelRunner:
    """What the runners share. `forward` runs the model, or this rank's stage of it."""

    def __init__(self, model: PreTrainedModel, adapters: Adapters) -> None:
        self.model = model
        self.adapters = adapters
        self.forward: Forward = model
        self.argument_names = inspect.signature(model.forward).parameters
        self.device = device_of(model)
        self.options = {"use_cache": True, "return_dict": True}
        for name in ("output_router_logits", "output_hidden_states", "output_attentions"):
            if getattr(model.config.get_text_config(), name, False):
                self.options[name] = False

    def plan(self, step: Step) -> list[CallChunks]:
        raise NotImplementedError

    def run(self, call: CallChunks) -> Tensor:
        """The logits, (positions, vocabulary), with `Chunk.wanted_logits` rows for each chunk in turn."""
        raise NotImplementedError

    def call_model(self, **arguments: Any) -> ModelOutput:
        # All ranks have the same steps, so they need not compare their tokens.
        with call_context.using(generating_model=self.model):
            return self.forward(**arguments, **self.options)

    def call_rows(self, call: CallChunks, **arguments: Any) -> ModelOutput:
        """For a call with a row for each chunk."""
        self.adapters.select([chunk.adapter for chunk in call])
        return self.call_model(**arguments)

    def row_arguments(self, call: CallChunks, rows: list[list[int]]) -> dict[str, Any]:
        """`rows` are tokens that end where the chunks do."""
        arguments: dict[str, Any] = {"input_ids": self._tensor(rows)}
        if "position_ids" in self.argument_names:
            stops = torch.tensor([[chunk.stop] for chunk in call])
            arguments["position_ids"] = (stops + torch.arange(-len(rows[0]), 0)).to(self.device)
        if "logits_to_keep" in self.argument_names and not call[0].scores_prompt:
            arguments["logits_to_keep"] = 1
        return arguments

    @staticmethod
    def wanted_rows(call: CallChunks, logits: Tensor) -> Tensor:
        """(rows, the last positions, vocabulary) -> what `run` returns."""
        return torch.cat([row[len(row) - chunk.wanted_logits :] for chunk, row in zip(call, logits, strict=True)])

    def _tensor(self, rows: list[list[int]]) -> Tensor:
        return torch.tensor(rows, device=self.device)


class PagedRunner(ModelRunner):
    """Base of those that run many requests in a call.

    Attributes:
        mixes_adapters: whether the requests of one call may have different adapters.
    """

    def __init__(self, model: PreTrainedModel, adapters: Adapters) -> None:
        super().__init__(model, adapters)
        self.storage = Storage(compute_dtype(model), self.device, adapters.layers)
        self.mixes_adapters = True


def device_of(model: PreTrainedModel) -> torch.device:
    """Where it computes. Its weights may be offloaded."""
    mesh = getattr(model, "mpu", None)
    return model.device if mesh is None else mesh.device


def compute_dtype(model: PreTrainedModel) -> torch.dtype:
    """Of its products, under the present autocast."""
    placement = getattr(model, "_placement", None)
    gathered = placement and placement.units and placement.units.options.param_dtype
    return autocast_dtype(torch.empty(0, device=device_of(model))) or gathered or model.dtype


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

    def plan(self, step: Step) -> list[CallChunks]:
        self._prompts |= {request.id: request.prompt for request in step.started}
        for request_id in (*step.preempted, *step.ended):
            self._turns.pop(request_id, None)
        for request_id in step.ended:
            self._prompts.pop(request_id, None)
        return [[chunk] for chunk in step.chunks]

    def run(self, call: CallChunks) -> Tensor:
        (chunk,) = call
        turn = _Turn() if chunk is IDLE else self._turns.setdefault(chunk.request_id, _Turn())
        turn.tokens += chunk.tokens
        if self.model.config.is_encoder_decoder:
            output = self._run_encoder_decoder(chunk, turn)
        else:
            arguments = self.row_arguments(call, [turn.tokens[turn.cached :]])
            output = self.call_rows(call, **arguments, **turn.carried)
        caches = {name: value for name, value in output.items() if isinstance(value, Cache)}
        if caches:
            turn.carried |= caches
            turn.cached = len(turn.tokens)
        return self.wanted_rows(call, output["logits"])

    def _run_encoder_decoder(self, chunk: Chunk, turn: _Turn) -> ModelOutput:
        prompt = self._prompts[chunk.request_id]
        if chunk.start == 0:
            turn.tokens[: len(prompt)] = [decoder_start_token(self.model)]
        unread = self._tensor([turn.tokens[turn.cached :]])
        output = self.call_rows([chunk], input_ids=self._tensor([prompt]), decoder_input_ids=unread, **turn.carried)
        turn.carried["encoder_outputs"] = (output["encoder_last_hidden_state"],)
        return output


def decoder_start_token(model: PreTrainedModel) -> int:
    settings = model.generation_config
    return settings.bos_token_id if settings.decoder_start_token_id is None else settings.decoder_start_token_id
