"""One token through a whole model, or a whole stage of one, without transformers' `forward`. See outline.py."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel
from transformers.utils import ModelOutput

from oslo.call_context import Batch
from oslo.compat.patches import is_stock
from oslo.decoding import layout
from oslo.decoding.cache import Room
from oslo.decoding.outline import ModelOutline, find_outline
from oslo.decoding.reader import HeadParts, Unsupported, attentions_of
from oslo.decoding.settings import DecodingSettings
from oslo.decoding.step import BlockInStep, Decoder, DecodingStep, is_decoding_mode
from oslo.distributed.collectives import join_parts
from oslo.families.answer import ask
from oslo.families.formula import base_layer, member
from oslo.parallel.pipeline.stubs import BlockStub, Stub

_RECORDED = ("output_attentions", "output_hidden_states", "output_router_logits")
_INPUTS = ("input_ids", "attention_mask", "position_ids", "cache")
_ALLOWED = {"use_cache": (True,), "return_dict": (True,), "logits_to_keep": (0, 1)}  # besides None


class TokenInputs(NamedTuple):
    """One new token in each row."""

    tokens: Tensor  # (rows, 1)
    padding_mask: Tensor | None  # (rows, the tokens so far)
    positions: Tensor | None  # (rows or 1, 1)
    cache: Cache


class ModelStep(DecodingStep):
    """The step of all of this rank's blocks, and of the head if it is here.

    Attributes:
        stubs_before: the blocks of earlier stages, the last of which receives the hidden states.
        stubs_after: those of later stages, the first of which sends them on.
    """

    def __init__(self, outline: ModelOutline, settings: DecodingSettings) -> None:
        own = [index for index, block in enumerate(outline.blocks) if not isinstance(block, BlockStub)]
        if not own or own != list(range(own[0], own[-1] + 1)):
            raise Unsupported("this rank's blocks are not one run")
        members = [BlockInStep(outline.blocks[i], outline.windows[i], outline.rope_of_block[i]) for i in own]
        has_head = not isinstance(outline.head, Stub)
        self.outline = outline
        self.stubs_before = outline.blocks[: own[0]]
        self.stubs_after = outline.blocks[own[-1] + 1 :]
        if has_head and self.stubs_after:
            raise Unsupported("the head is not on the last block's stage")
        head = HeadParts(outline.norm, outline.head, outline.scale, outline.softcap)
        super().__init__(members, settings, head if has_head else None)
        attending = [index for index in own if attentions_of(outline.blocks[index])]
        if not attending:  # the positions and the mask's length are read from the cache
            raise Unsupported("none of this rank's blocks has attention")
        if self.cache_layers != attending:  # the model then sizes its masks and positions by other layers than theirs
            raise Unsupported("the blocks are not numbered in order")

    def embedded(self, tokens: Tensor, position_embeddings: Tensor | None) -> Tensor:
        """tokens: (rows, 1) -> the first block's input, (rows, 1, hidden_size)."""
        x = self.outline.embedding.forward(tokens)
        if self.outline.multiplier != 1:
            x = x * self.outline.multiplier
        return x if position_embeddings is None else x + position_embeddings

    def by_position(self, positions: Tensor) -> tuple[Tensor | None, list[tuple[Tensor, Tensor]]]:
        """positions: (rows or 1, steps) -> their learned embeddings if the model has some, and RoPE's tables."""
        table = self.outline.position_embedding
        like = torch.empty(0, dtype=self.dtype, device="cpu")
        tables = [rope.tables(like, positions) for rope in self.outline.ropes]
        return None if table is None else table(positions), tables

    def own_logits(self, room: Room, call: layout.NativeCall) -> Tensor:
        """(rows, 1, this rank's tokens)."""
        assert self.head is not None
        logits = call.x.new_empty(len(call.x), 1, len(self.head.layer.weight))
        self.run(room, call, logits=logits)
        return logits

    def logits(self, room: Room, call: layout.NativeCall) -> Tensor:
        """(rows, 1, vocab_size), whole on every tensor rank."""
        assert self.head is not None
        logits = self.own_logits(room, call)
        if self.head.is_partial:
            head = base_layer(self.outline.head)
            logits = join_parts(logits, [len(tokens) for tokens in head.token_ranges], head.axis)
        return logits


class ModelDecoder(Decoder[PreTrainedModel]):
    """The model keeps it as `_decoder`. `stack` is the path of its list of blocks."""

    def __init__(self, stack: str, settings: DecodingSettings) -> None:
        super().__init__(settings)
        self._stack = stack

    def _make_step(self, model: PreTrainedModel) -> ModelStep:
        if any(module.training and not isinstance(module, nn.ModuleList) for module in model.modules()):
            raise Unsupported("the outline is that of evaluation mode")
        outline = ask(find_outline, model, tuple(member(model, self._stack)))
        if outline.finding is None:
            raise Unsupported(f"the model has no outline: {outline.reason}")
        return ModelStep(outline.finding, self.settings)

    def try_forward(self, model: PreTrainedModel, batch: Batch) -> ModelOutput | None:
        """What the model's `forward` returns, or None if the native step does not cover this call."""
        if not self.is_one_token(batch):
            return None
        step, inputs = self.prepare(model, batch) or (None, None)
        if not self.settings.on_all_ranks(step is not None) or step is None or inputs is None:
            return None

        room = step.room(inputs.cache)
        position_embeddings, tables = step.by_position(positions_of(inputs, room))
        x = _through_stubs(step.stubs_before, step.embedded(inputs.tokens, position_embeddings), inputs.cache)
        mask = None if inputs.padding_mask is None else inputs.padding_mask.bool().contiguous()[:, None, None]
        call = step.call(room, x, mask, tables)
        if step.head is not None:
            logits = step.logits(room, call)
        else:
            hidden = torch.empty_like(call.x)
            step.run(room, call, hidden=hidden)
            logits = step.outline.head(_through_stubs(step.stubs_after, hidden, inputs.cache))
        room.advance(1)
        if step.outline.widens_logits:
            logits = logits.float()
        return step.outline.output_class(logits=logits, cache=inputs.cache)

    def has_step(self, model: PreTrainedModel) -> bool:
        """Whether the model as it is now can take the step, given a call that suits it."""
        return _runs_stock_code(model, self._stack) and self.current_step(model) is not None

    def is_one_token(self, batch: Batch) -> bool:
        """The part of the decision that is the same on all tensor ranks, and that most other calls fail."""
        tokens = batch.get("input_ids")
        if not isinstance(tokens, Tensor) or not tokens.is_cpu or tokens.ndim != 2 or tokens.shape[1] != 1:
            return False
        return batch.get("cache") is not None and len(tokens) > 0 and is_decoding_mode()

    def prepare(self, model: PreTrainedModel, batch: Batch) -> tuple[ModelStep, TokenInputs] | None:
        """The step and its inputs, if this rank can take the call. It neither communicates nor changes the cache."""
        inputs = _plain_inputs(model, batch)
        if (copies := self.settings.copies) is not None:
            copies.note_token(batch["cache"])
        step = None if inputs is None or not _runs_stock_code(model, self._stack) else self.current_step(model)
        if inputs is None or not isinstance(step, ModelStep) or not step.cache.takes(inputs.cache, len(inputs.tokens)):
            return None
        rows = len(inputs.tokens)
        seen = step.cache.past(inputs.cache) + 1
        if inputs.padding_mask is not None and inputs.padding_mask.shape != (rows, seen):
            return None
        if inputs.positions is None:
            return (step, inputs) if step.outline.counts_positions else None
        return (step, inputs) if inputs.positions.shape in ((1, 1), (rows, 1)) else None


def positions_of(inputs: TokenInputs, room: Room) -> Tensor:
    """(rows or 1, 1)."""
    return torch.tensor([[room.past]], device="cpu") if inputs.positions is None else inputs.positions


def _plain_inputs(model: PreTrainedModel, batch: Batch) -> TokenInputs | None:
    """None if the call wants more than logits and the cache, or has other inputs."""
    for name, value in batch.items():
        if name in _INPUTS or value is None or (name in _RECORDED and value is False):
            continue
        if isinstance(value, Tensor) or value not in _ALLOWED.get(name, ()):
            return None
    config = model.config
    if any(batch.get(name) is None and getattr(config, name, False) for name in _RECORDED):
        return None
    if batch.get("return_dict") is None and not config.return_dict:
        return None
    inputs = TokenInputs(*map(batch.get, _INPUTS))  # type: ignore[arg-type]
    are_plain = all(x is None or (type(x) is Tensor and x.is_cpu) for x in inputs[:3])
    return inputs if are_plain else None


def _runs_stock_code(model: nn.Module, stack: str) -> bool:
    """Whether each module on the way to the blocks has the `forward` that transformers gave it."""
    module = model
    for name in stack.split("."):
        if not is_stock(module):
            return False
        module = module.get_submodule(name)
    return True


def _through_stubs(stubs: Sequence[nn.Module], x: Tensor, cache: Cache) -> Tensor:
    for stub in stubs:
        output = stub.forward(x, cache)
        x = output[0] if isinstance(output, tuple) else output
    return x
