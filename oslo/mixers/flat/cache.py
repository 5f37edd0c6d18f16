"""One flat batch's view of the `Storage`. The model gets it as its cache, and gets masks that lead back to it."""

import weakref
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, Self

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary
from transformers import Cache

from oslo.families.answer import Mismatch
from oslo.kernels.attention_entry import AttentionFunction, AttentionResult, SplitRowsMask
from oslo.kernels.attention_mask import AttentionMask
from oslo.kernels.paged_attention import FlatTokens, Pages, paged_attention
from oslo.mixers.flat.storage import States, Storage


class Piece(NamedTuple):
    """Tokens that a recurrence takes in one call: the next of many requests, or several of one."""

    tokens: slice  # of the flat batch
    rows: int
    is_answer: bool  # the model has generated them, as against a prompt's
    has_snapshots: bool  # after a row's last token


class StateSlots(NamedTuple):
    """Where each token's recurrent states are. All have the shape (tokens), are int64, and are on the device.

    Attributes:
        slots: of its request's states. A request's tokens update them in turn.
        snapshots: the slot that gets a copy of the states after it, or `SPARE` for none.
        is_answer: 1 if the model has generated it.
    """

    slots: Tensor
    snapshots: Tensor
    is_answer: Tensor


class FlatCache(Cache):
    """Attention reads and writes it through a `FlatMask`, and so `update` keeps nothing.

    Attributes:
        tables: `Pages.tables`, by pool.
        slots: None if the model has no recurrent states.
        pieces: all the tokens, in order.
        reported_length: what a model is told if it asks. A probe changes it, to see whether the model heeds it.
    """

    def __init__(
        self,
        storage: Storage,
        tokens: FlatTokens,
        tables: Mapping[int, Tensor],
        slots: StateSlots | None = None,
        pieces: Sequence[Piece] = (),
    ) -> None:
        super().__init__(layers=[])
        self.storage = storage
        self.tokens = tokens
        self.tables = tables
        self.slots = slots
        self.pieces = pieces
        self.reported_length = 0
        self._uses: Counter[nn.Module] = Counter()
        self._stored = WeakIdKeyDictionary()  # by the keys that a module was given: its values, and its pages

    def pages(
        self, module: nn.Module, window: int, kv_heads: int, key_width: int, value_width: int, is_latent: bool = False
    ) -> Pages:
        """Those that an attention module writes. One that attends twice in a pass gets other pages the second time."""
        owner = module, self._uses[module]
        self._uses[module] += 1
        keys, values = self.storage.pages(owner, window, kv_heads, key_width, value_width, is_latent)
        return Pages(keys, values, self.tables[self.storage.pool_of(window)], window)

    def attend(self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask, scale: float) -> Tensor:
        """Each is (1, its heads, tokens, its width) -> (1, tokens, heads, the values' width)."""
        queries, keys, values = (x[0].transpose(0, 1).to(self.storage.dtype) for x in (q, k, v))
        settings = self.tokens, scale, mask.softcap, mask.sinks
        earlier_values, pages = self._stored.get(k, (None, None))  # blocks that share keys get the very same tensors
        if pages is not None and earlier_values() is v and pages.window == mask.window:
            return paged_attention(queries, None, None, pages, *settings)[None]
        pages = self.pages(module, mask.window, k.shape[1], k.shape[3], v.shape[3])
        self._stored[k] = weakref.ref(v), pages
        return paged_attention(queries, keys, values, pages, *settings)[None]

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        return key_states, value_states

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.reported_length

    def get_max_length(self, layer_idx: int | None = None) -> int:
        return -1

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise Mismatch("it keeps a state of a kind that oslo does not know")

    get_conv_state = update_conv_state = get_recurrent_state = update_recurrent_state = _refuse
    get_compression_tail = update_compressed_states = has_previous_state = _refuse


class FlatMask(SplitRowsMask):
    """To transformers, a mask of shape (1, 1, tokens, tokens). `attention_entry.attend` finds the cache by it."""

    cache: FlatCache
    window: int  # 0 for none

    @classmethod
    def of(cls, cache: FlatCache, window: int) -> Self:
        count = len(cache.tokens.positions)
        mask = cls.with_shape((1, 1, count, count), torch.bool, cache.storage.device)
        mask.cache = cache
        mask.window = window
        return mask

    def build(self) -> Tensor:
        raise Mismatch("it computes with its attention mask itself")

    def over_whole_rows(self, backend: AttentionFunction) -> AttentionFunction:
        return self._attend

    def _attend(
        self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: AttentionMask, scale: float, dropout_p: float
    ) -> AttentionResult:
        window = min(filter(None, (mask.window, self.window)), default=0)  # the module may have one of its own
        return self.cache.attend(module, q, k, v, mask._replace(window=window), scale), None


@dataclass
class PieceCache:
    """The states of one `Piece`, behind the methods of transformers' cache that a recurrence calls."""

    states: States
    slots: Tensor  # (rows)
    snapshots: Tensor | None  # (rows)

    @classmethod
    def of(cls, cache: FlatCache, piece: Piece, states: States) -> Self:
        assert cache.slots is not None
        last_tokens = slice(piece.tokens.stop - piece.rows, piece.tokens.stop)
        snapshots = cache.slots.snapshots[last_tokens] if piece.has_snapshots else None
        return cls(states, cache.slots.slots[last_tokens], snapshots)

    def get_conv_state(self, layer_idx: int) -> Tensor:
        return self.states.inputs

    def update_conv_state(self, new: Tensor, layer_idx: int, conv_kernel_size: int) -> Tensor:
        """new: (rows, channels, length) -> the same, after the earlier inputs."""
        seen = torch.cat([self.states.inputs.index_select(0, self.slots).to(new.dtype), new.mT], dim=1)
        self._write(self.states.inputs, seen[:, -conv_kernel_size:])
        return seen.mT

    def get_recurrent_state(self, layer_idx: int) -> Tensor | None:
        return None if self.states.recurrent is None else self.states.recurrent.index_select(0, self.slots)

    def update_recurrent_state(self, state: Tensor, layer_idx: int) -> None:
        assert self.states.recurrent is not None
        self._write(self.states.recurrent, state)

    def get_recurrent_states_to_keep(self, layer_idx: int) -> int:
        return 0

    def _write(self, storage: Tensor, rows: Tensor) -> None:
        for slots in (self.slots, self.snapshots):
            if slots is not None:
                storage.index_copy_(0, slots, rows.float())
