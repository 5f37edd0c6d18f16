"""New tokens through a whole model, or a whole stage of one, without transformers' `forward`. See outline.py."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedConfig, PreTrainedModel
from transformers.utils import ModelOutput

from oslo.call_context import Batch, current
from oslo.compat.patches import is_stock
from oslo.decoding import layout
from oslo.decoding.flat import answers_in, is_for_step
from oslo.decoding.outline import ModelOutline, find_outline
from oslo.decoding.reading.block import HeadParts
from oslo.decoding.reading.layers import Unsupported
from oslo.decoding.settings import DecodingSettings
from oslo.decoding.step import Decoder, DecodingStep, is_decoding_mode
from oslo.decoding.uses import BlockInStep, KeyUse, Room, StateUse
from oslo.decoding.watch import POSITION_OFFSETS
from oslo.distributed.collectives import join_parts
from oslo.families.answer import Answer, ask
from oslo.families.formula import base_layer, member
from oslo.mixers.flat.cache import FlatCache
from oslo.parallel.pipeline.stubs import BlockStub, Stub

_RECORDED = ("output_attentions", "output_hidden_states", "output_router_logits")
_INPUTS = ("input_ids", "attention_mask", "position_ids", "cache")
_MODALITIES = "mm_token_type_ids"  # which are zero for text
_ALLOWED = {"use_cache": (True,), "return_dict": (True,), "logits_to_keep": (0, 1)}  # besides None


class TokenInputs(NamedTuple):
    """One new token in each row."""

    tokens: Tensor  # (rows, 1)
    padding_mask: Tensor | None  # (rows, the tokens so far)
    positions: Tensor | None  # (rows or 1, 1), after any planes that RoPE takes
    cache: Cache


class ModelStep(DecodingStep):
    """The step of all of this rank's blocks, and of the head if it is here.

    Attributes:
        stubs_before: the blocks of earlier stages, the last of which receives the hidden states.
        stubs_after: those of later stages, the first of which sends them on.
    """

    is_whole_pass = True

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
        every_use: list[KeyUse | StateUse] = [*self.key_uses, *self.state_uses]
        uses = [use for use in every_use if use.layer is not None]
        if not uses:  # the positions and the mask's length are read from the cache
            raise Unsupported("none of this rank's blocks has a mixer")
        if any(
            use.layer != own[use.block] for use in uses
        ):  # the model then sizes its masks by other layers than theirs
            raise Unsupported("the blocks are not numbered in order")
        _require_own_keys(self.key_uses, has_stages=len(own) < len(outline.blocks))
        self._first_block = own[0]

    def embedded(self, tokens: Tensor, position_embeddings: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """tokens: (rows, length) -> the first block's input, and the `factors` of a call."""
        outline = self.outline
        for token, substitute in outline.substitutes:
            tokens = tokens.masked_fill(tokens == token, substitute)
        x = outline.embedding.forward(tokens)
        if outline.multiplier != 1:
            x = x * outline.multiplier
        if position_embeddings is not None:
            x = x + position_embeddings
        return x, None if outline.factors is None else outline.factors.of(tokens, x, len(outline.blocks))

    def by_position(self, positions: Tensor) -> tuple[Tensor | None, list[tuple[Tensor, Tensor]]]:
        """positions: (rows or 1, steps) -> their learned embeddings if the model has some, and RoPE's tables."""
        table = self.outline.position_embedding
        like = torch.empty(0, dtype=self.dtype, device="cpu")
        tables = [rope.tables(like, positions) for rope in self.outline.ropes]
        return None if table is None else table(positions), tables

    def takes_positions(self, positions: Tensor | None, shapes: Sequence[tuple[int, int]]) -> bool:
        """Whether it follows the model for these `position_ids`, whose last dimensions must have one of the shapes."""
        if positions is None:
            offsets = [vars(module)[POSITION_OFFSETS] for module in self.outline.with_offsets]
            return self.outline.counts_positions and all(one is None for one in offsets)
        has_planes = positions.ndim == 3 and len(positions) in self.outline.position_planes
        return (positions.ndim == 2 or has_planes) and positions.shape[-2:] in shapes

    def masks_of_blocks(self, masks: object, config: PreTrainedConfig) -> Callable[[int], Any]:
        """Gives a block's mask by its place among the step's, from what `by_layer_type` has made."""
        if not isinstance(masks, dict):
            return lambda _: masks
        return lambda block: masks.get(config.get_text_config().layer_types[self._first_block + block])

    def own_logits(self, room: Room, call: layout.NativeCall) -> Tensor:
        """(rows, 1, this rank's tokens), or for a flat batch (1, the wanted rows, those)."""
        assert self.head is not None
        layer = self.head.layer
        rows = call.x.shape[:2] if call.wanted is None else (1, len(call.wanted))
        dtype = torch.bfloat16 if call.is_autocast else call.x.dtype
        logits = call.x.new_empty(*rows, layer.all_outputs or len(layer.weight), dtype=dtype)
        self.run(room, call, logits=logits)
        return logits

    def logits(self, room: Room, call: layout.NativeCall, cache: Cache) -> Tensor:
        """As the model's head gives them. On a stage without it, the hidden states go on to the next."""
        if self.head is None:
            hidden = torch.empty_like(call.x)
            self.run(room, call, hidden=hidden)
            hidden = _through_stubs(self.stubs_after, hidden, cache)
            return self.outline.head(hidden if call.wanted is None else hidden[:, call.wanted])
        logits = self.own_logits(room, call)
        if self.head.is_partial and not current.divides_logits:
            head = base_layer(self.outline.head)
            logits = join_parts(logits, [len(tokens) for tokens in head.token_ranges], head.axis)
        return logits

    def forward(self, room: Room, inputs: TokenInputs, positions: Tensor, wanted: Tensor | None = None) -> ModelOutput:
        """What the model's `forward` returns."""
        position_embeddings, tables = self.by_position(positions)
        x, factors = self.embedded(inputs.tokens, position_embeddings)
        x = _through_stubs(self.stubs_before, x, inputs.cache)
        mask = None if inputs.padding_mask is None else inputs.padding_mask.bool().contiguous()[:, None, None]
        logits = self.logits(room, self.call(room, x, mask, tables, factors)._replace(wanted=wanted), inputs.cache)
        room.advance(1)
        if self.outline.widens_logits:
            logits = logits.float()
        return self.outline.output_class(logits=logits, cache=inputs.cache)


def _require_own_keys(uses: Sequence[KeyUse], has_stages: bool) -> None:
    """Raises unless each block that reads another's keys comes after that one in the step."""
    stored = set()
    for use in uses:
        if use.layer is not None:
            stored.add(use.shared_as)
        if use.shared_as is not None and (has_stages or use.shared_as not in stored):
            raise Unsupported("blocks on several stages may share their keys")


class ModelDecoder(Decoder[PreTrainedModel]):
    """The model keeps it as `_decoder`. `stack` is the path of its list of blocks."""

    def __init__(self, stack: str, settings: DecodingSettings) -> None:
        super().__init__(settings)
        self._stack = stack
        self._outline: Answer[ModelOutline] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_outline": None}

    def _forget_findings(self) -> None:
        self._outline = None

    def _make_step(self, model: PreTrainedModel) -> ModelStep:
        if any(module.training and not isinstance(module, nn.ModuleList) for module in model.modules()):
            raise Unsupported("the outline is that of evaluation mode")
        if self._outline is None:
            with torch.autocast("cpu", enabled=False):
                self._outline = ask(find_outline, model, tuple(member(model, self._stack)))
        if self._outline.finding is None:
            raise Unsupported(f"the model has no outline: {self._outline.reason}")
        return ModelStep(self._outline.finding, self.settings)

    def try_forward(self, model: PreTrainedModel, batch: Batch) -> ModelOutput | None:
        """What the model's `forward` returns, or None if the native step does not cover this call."""
        if not self.is_for_step(batch):
            return None
        if isinstance(batch["cache"], FlatCache):
            return self._try_flat(model, batch)
        step, inputs = self.prepare(model, batch) or (None, None)
        if not self.settings.on_all_ranks(step is not None) or step is None or inputs is None:
            return None
        room = step.room(inputs.cache)
        return step.forward(room, inputs, positions_of(inputs, room))

    def _try_flat(self, model: PreTrainedModel, batch: Batch) -> ModelOutput | None:
        cache, wanted = batch["cache"], batch.get("logits_to_keep")
        inputs = _plain_inputs(model, {**batch, "attention_mask": None, "logits_to_keep": None})
        step = self._step_for(model, inputs, cache)
        is_ready = False
        if step is not None and inputs is not None:
            mask_of = step.masks_of_blocks(batch.get("attention_mask"), model.config)
            has_positions = inputs.positions is not None and inputs.positions.shape == inputs.tokens.shape
            has_rows = wanted is None or (isinstance(wanted, Tensor) and wanted.ndim == 1)
            is_ready = has_positions and has_rows and step.flat.takes(cache, mask_of)
        if not self.settings.on_all_ranks(is_ready) or step is None or inputs is None:
            return None
        return step.forward(step.flat_room(cache, mask_of), inputs, batch["position_ids"], wanted)

    def _step_for(self, model: PreTrainedModel, inputs: TokenInputs | None, cache: Cache) -> ModelStep | None:
        if (copies := self.settings.copies) is not None:
            copies.note_token(answers_in(cache))
        step = None if inputs is None or not _runs_stock_code(model, self._stack) else self.current_step(model)
        return step if isinstance(step, ModelStep) else None

    def has_step(self, model: PreTrainedModel) -> bool:
        """Whether the model as it is now can take the step, given a call that suits it."""
        return _runs_stock_code(model, self._stack) and self.current_step(model) is not None

    def is_for_step(self, batch: Batch) -> bool:
        """The part of the decision that is the same on all tensor ranks, and that most other calls fail."""
        tokens, cache = batch.get("input_ids"), batch.get("cache")
        if not isinstance(tokens, Tensor) or not tokens.is_cpu or tokens.ndim != 2 or cache is None:
            return False
        return is_for_step(cache, tokens) and is_decoding_mode()

    def prepare(self, model: PreTrainedModel, batch: Batch) -> tuple[ModelStep, TokenInputs] | None:
        """The step and its inputs, if this rank can take the call. It neither communicates nor changes the cache."""
        inputs = _plain_inputs(model, batch)
        step = self._step_for(model, inputs, batch["cache"])
        if inputs is None or step is None or not step.takes(inputs.cache, len(inputs.tokens)):
            return None
        rows = len(inputs.tokens)
        seen = step.cache.past(inputs.cache) + 1
        if inputs.padding_mask is not None and inputs.padding_mask.shape != (rows, seen):
            return None
        return (step, inputs) if step.takes_positions(inputs.positions, [(1, 1), (rows, 1)]) else None


def positions_of(inputs: TokenInputs, room: Room) -> Tensor:
    """(rows or 1, 1), after any planes."""
    return torch.tensor([[room.past]], device="cpu") if inputs.positions is None else inputs.positions


def _plain_inputs(model: PreTrainedModel, batch: Batch) -> TokenInputs | None:
    """None if the call wants more than logits and the cache, or has other inputs."""
    for name, value in batch.items():
        if name in _INPUTS or value is None or (name in _RECORDED and value is False):
            continue
        if name == _MODALITIES and batch.get("position_ids") is not None and not value.any():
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
