"""Groups of consecutive tokens, which leave padding out and start anew with each document."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from oslo.mixers.rows import Rows
from oslo.mixers.spans import Span, by_documents, by_tiles, places_in_documents, spans_of


class TokenGroups:
    """Those of whole rows. A document's last group may be incomplete, and no query sees that one.

    Attributes:
        own: this rank's tokens.
        count: of the groups in the row that has most.
        places: (batch, length), as `places_in_documents` gives them.
    """

    def __init__(self, rows: Rows, whole: Tensor, size: int) -> None:
        """`whole` is any tensor of (batch, length, ...)."""
        batch, length = whole.shape[:2]
        self.size = size
        self.own = rows.own_tokens(length)
        self.spans = spans_of(rows, length, size)
        self.count = max(row[-1].groups.stop for row in self.spans)
        self.places = places_in_documents(rows, batch, length, whole.device)
        is_token = self.places >= 0
        group = (is_token & (self.places % size == 0)).cumsum(1) - 1
        self._slots = torch.where(is_token, group * size + self.places % size, self.count * size)

    def members(self, x: Tensor) -> Tensor:
        """(batch, length, features) -> (batch, groups, size, features), with zeros where a group has no token."""
        slots = x.new_zeros(len(x), self.count * self.size + 1, x.shape[-1])  # padding goes to the last
        return slots.scatter(1, self._slots[..., None].expand_as(x), x)[:, :-1].unflatten(1, (self.count, self.size))

    def first_places(self) -> Tensor:
        """(batch, groups): the place of each group's first token in its document."""
        return self.members(self.places[..., None])[:, :, 0, 0]

    def are_complete(self, span: Span, tokens: range) -> Tensor:
        """(the span's rows, these tokens, its groups): whether the group has ended by then."""
        seen = self.places[span.rows, tokens.start : tokens.stop, None] + 1
        return torch.arange(len(span.groups), device=seen.device) < seen // self.size

    def best(self, score: Callable[..., Tensor], budget: int, keys: Tensor, q: Tensor, *others: Tensor) -> Tensor:
        """For each of this rank's tokens, the complete groups with the highest scores: (batch, tokens, budget), or -1.

        A query's scores are those of its own document and no others, so `topk` breaks ties as if that ran alone.

        Args:
            score: takes the products of queries and keys, (batch, tokens, heads, groups), and the `others` for those
                tokens. It returns (batch, tokens, groups).
            keys: (batch, groups, head_dim).
            q: (batch, this rank's tokens, heads, head_dim).
        """

        def in_tile(span: Span, tokens: range, q: Tensor, *others: Tensor) -> Tensor:
            own_keys = keys[span.rows, span.groups.start : span.groups.stop]
            scores = score(q.float() @ own_keys.mT.float().unsqueeze(1), *others)
            scores = scores.masked_fill(~self.are_complete(span, tokens), -torch.inf)
            highest, chosen = scores.topk(min(budget, len(span.groups)), dim=-1)
            chosen = (chosen + span.groups.start).masked_fill(highest == -torch.inf, -1)
            return F.pad(chosen, (0, budget - chosen.shape[-1]), value=-1)

        return by_documents(partial(by_tiles, in_tile), self.spans, self.own, q, *others)

    def tokens_of(self, chosen: Tensor, with_tail: bool) -> Tensor:
        """The places in the row of the chosen groups' tokens, or -1. The tail is a query's own incomplete group."""
        offsets = torch.arange(self.size, device=chosen.device)
        slots = (chosen[..., None] * self.size + offsets).flatten(2)
        if with_tail:
            own = slice(self.own.start, self.own.stop)
            in_tail = (self.places[:, own, None] + 1) % self.size
            tail = self._slots[:, own, None] + 1 - in_tail + offsets[:-1]
            slots = torch.cat([slots, tail.masked_fill(offsets[:-1] >= in_tail, -1)], dim=-1)
        in_row = torch.arange(self.places.shape[1], dtype=torch.int32, device=chosen.device).expand_as(self.places)
        tokens = self.members(in_row[..., None]).flatten(1).gather(1, slots.clamp_min(0).flatten(1))
        return tokens.view_as(slots).masked_fill(slots < 0, -1)
