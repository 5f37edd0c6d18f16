"""What a mixer has to know of a call's rows besides their hidden states, and how that reaches it."""

import inspect
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, NoReturn, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel

from oslo import call_context
from oslo.call_context import Batch
from oslo.compat import source
from oslo.compat.mixins import add_mixin
from oslo.families.anatomy import Anatomy
from oslo.families.block import Block, State
from oslo.mixers.heads import Heads
from oslo.transfer import upload

DOCUMENT_KEYWORDS = ("seq_idx", "cu_seq_lens_q")  # in which a collator may also say where documents start
_STATE_METHODS = {"update_conv_state", "update_recurrent_state", "update_compressed_states"}  # of transformers' cache


class Rows:
    """Rows of which this rank holds all the tokens. Context ranks have a subclass.

    Attributes:
        starts: (batch, length), boolean: where a packed document begins. None if each row is one document.
        is_token: (batch, length), boolean: what is no padding. Only context ranks have it; elsewhere the model's own
            mask says so.
    """

    ranks = 1  # that divide the tokens
    own = slice(None)  # this rank's

    def __init__(self, starts: Tensor | None = None, is_token: Tensor | None = None) -> None:
        self.starts = starts
        self.is_token = is_token

    @cached_property
    def documents(self) -> list[list[range]] | None:
        """The tokens of each packed document, by row. Whoever has `starts` on the host sets it, which saves a wait."""
        return documents_in(self.starts)

    def own_tokens(self, length: int) -> range:
        """This rank's, among the `length` of a whole row."""
        return range(length)[self.own]

    def whole(self, part: Tensor) -> Tensor:
        """(batch, this rank's tokens, ...) -> (batch, length, ...), for each rank to do its own work with."""
        assert self.ranks == 1, "a subclass gathers the parts"
        return part

    def mix(
        self, compute: Callable[..., Tensor], dealt: list[Heads], by_head: Sequence[Tensor], by_group: Sequence[Tensor]
    ) -> Tensor:
        """Computes the step in which tokens meet, over whole rows.

        Args:
            compute: takes this rank's `Heads`, and then the tensors with all the tokens and only those heads or groups.
                It returns (batch, length, those heads, any width).
            dealt: each of the `ranks`' heads.
            by_head: each is (batch, this rank's tokens, heads, any width).
            by_group: likewise, with groups in place of heads.

        Returns:
            (batch, this rank's tokens, heads, the width that `compute` gave).
        """
        return compute(dealt[0], *by_head, *by_group)


PLAIN_ROWS = Rows()  # each is one document, and is whole


def documents_in(starts: Tensor | None) -> list[list[range]] | None:
    """`Rows.documents`, from `Rows.starts`."""
    if starts is None:
        return None
    edges = F.pad(starts.cpu()[:, 1:], (1, 1), value=True)
    return [[range(*pair) for pair in pairwise(row.nonzero()[:, 0].tolist())] for row in edges]


def current_rows() -> Rows:
    """Those of the block that is running."""
    return call_context.current.rows_in_block or PLAIN_ROWS


def refuse_change(cls: type, change: str) -> NoReturn:
    """For a module whose formula no longer holds, in a call that needs it."""
    raise ValueError(
        f"A {cls.__name__} has had its {change} changed since the model was sharded or fused, and its own forward "
        "cannot run on packed documents, or on a part of its heads or tokens. Change it first."
    )


def makes_cache(model: PreTrainedModel, batch: Batch) -> bool:
    """Whether plain transformers would return a cache from a call that is given none."""
    if model.training and model.is_activation_checkpointing:
        return False
    use_cache = batch.get("use_cache")
    return bool(getattr(model.config.get_text_config(), "use_cache", False) if use_cache is None else use_cache)


def _may_be_packed(batch: Batch) -> bool:
    has_cache = any(isinstance(value, Cache) for value in batch.values())
    return batch.get("position_ids") is not None and batch.get("attention_mask") is None and not has_cache


def document_starts(model: PreTrainedModel, batch: Batch, shape: Sequence[int]) -> Tensor | None:
    """transformers' rule for packed documents: with no mask and no cache, one starts where the positions jump.

    Returns:
        (batch, length) on the host, without the rows' first tokens. None if no row has two documents.
    """
    if not _may_be_packed(batch) or makes_cache(model, batch):
        return None
    positions = batch["position_ids"]
    if positions.ndim == 3:  # with images, the text's positions may come before the three for space and time
        if len(positions) != 4:
            return None
        positions = positions[0]
    is_start = torch.zeros(*shape[:2], dtype=torch.bool, device="cpu")
    is_start[:, 1:] = positions.cpu().diff() != 1
    return is_start if is_start.any() else None


def check_documents(model: PreTrainedModel, batch: Batch) -> None:
    """Raises if a collator has marked a document's start where the positions show none. Mixers go by those."""
    numbers, edges = (batch.get(name) for name in DOCUMENT_KEYWORDS)
    if (tokens := _tokens(batch)) is None or (numbers is None and edges is None):
        return
    is_marked = torch.zeros(tokens.shape[:2], dtype=torch.bool, device="cpu")
    if edges is not None:  # of the rows laid end to end. It may end with empty documents
        is_marked.view(-1)[edges.cpu()[edges.cpu() < is_marked.numel()]] = True
    if numbers is not None:
        is_marked[:, 1:] |= numbers.cpu().diff() != 0
    if (starts := document_starts(model, batch, tokens.shape)) is not None:
        is_marked &= ~starts
    if is_marked[:, 1:].any():
        raise ValueError(
            "seq_idx or cu_seq_lens_q marks other documents than the position ids do. Pass position_ids that restart "
            "with each document, and no attention_mask."
        )


def _tokens(batch: Batch) -> Tensor | None:
    return next((batch[name] for name in ("input_ids", "inputs_embeds") if batch.get(name) is not None), None)


def rows_of(model: PreTrainedModel, batch: Batch, device: torch.device) -> Rows:
    """For a call that divides no row. Position ids that are not on the host cost a wait."""
    tokens = _tokens(batch)
    starts = None if tokens is None else document_starts(model, batch, tokens.shape)
    if starts is None:
        return PLAIN_ROWS
    rows = Rows(upload(starts, device))
    rows.documents = documents_in(starts)
    return rows


class FindsRows(nn.Module):
    """Mixin for the model that holds the blocks, for a caller who passes by the model around it."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if call_context.current.rows is not None:
            return super().forward(*args, **kwargs)
        if torch.compiler.is_compiling() and len(args) <= 1 and not _may_be_packed(kwargs):
            return super().forward(*args, **kwargs)  # with no break in the graph
        rows = self._rows_of_call(args, kwargs)
        if rows is PLAIN_ROWS:
            return super().forward(*args, **kwargs)
        return _with_rows(rows, super().forward, args, kwargs)

    @torch.compiler.disable
    def _rows_of_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Rows:
        batch = dict(zip(inspect.signature(self.forward).parameters, args, strict=False)) | kwargs
        device = next((value.device for value in batch.values() if isinstance(value, Tensor)), torch.device("cpu"))
        decoder = cast(PreTrainedModel, self)
        check_documents(decoder, batch)
        return rows_of(decoder, batch, device)


@torch.compiler.disable  # a graph would hold for one batch's documents only
def _with_rows(rows: Rows, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with call_context.using(rows=rows):
        return forward(*args, **kwargs)


class HandsOnRows(nn.Module):
    """Mixin for a block. The rows become an argument, so that gradient checkpointing replays `forward` with them."""

    name_prefix = ""  # FSDP and accelerate find blocks by their class's name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        rows = call_context.current.rows
        if rows is not None and rows is not PLAIN_ROWS:
            kwargs["rows_of_call"] = rows
        return super().__call__(*args, **kwargs)

    def forward(self, *args: Any, rows_of_call: Rows | None = None, **kwargs: Any) -> Any:
        if rows_of_call is None:
            return super().forward(*args, **kwargs)
        with call_context.using(rows_in_block=rows_of_call):
            return super().forward(*args, **kwargs)


class Following(NamedTuple):
    """How a model's mixers follow its rows."""

    is_needed: bool  # one has to be told where packed documents start
    obstacle: str | None  # why a state would still pass from one document, or one context rank, to the next


def follow_rows(anatomy: Anatomy, blocks: Sequence[Block]) -> Following:
    """Makes the mixers keep packed documents apart where no mask does."""
    stateful = [(block, mixer) for block in blocks for mixer in block.mixers if mixer.follows_rows]
    for block, mixer in stateful:
        mixer.follow_rows(block.module_of(mixer))
        add_mixin(block.module, HandsOnRows)
    if stateful and len(anatomy.stacks) == 1:
        add_mixin(anatomy.decoder, FindsRows)
    return Following(bool(stateful), unknown_state(blocks))


def unknown_state(blocks: Sequence[Block]) -> str | None:
    """Names a module that keeps a state and is no known mixer. A tiny model would not show an edit to one instance."""
    for block in blocks:
        following = [block.module_of(mixer) for mixer in block.mixers if mixer.follows_rows]
        known = {part for module in following for part in module.modules()}
        stateful = {block.module_of(mixer) for mixer in block.mixers if mixer.state != State.BY_TOKEN}
        for module in block.module.modules():
            if module not in known and (module in stateful or source.names(module) & _STATE_METHODS):
                return f"its {type(module).__name__} carries a state along the row, in a way that oslo does not know"
    return None
