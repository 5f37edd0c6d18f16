"""Mamba-2 (Dao and Gu, 2024), as in Nemotron-H and Granite 4. The heads of a group share B and C.

x, B, C = silu(convolution(x, B, C))
y = selective_scan(x, dt=clamp(softplus(dt + bias)), A=-exp(log_rate), B, C, D=skip)
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import torch.nn.functional as F
from torch import Tensor, nn

from oslo.families.formula import member
from oslo.kernels.recurrent.selective_scan import selective_scan
from oslo.mixers.recurrent.formula import Carry, Observed, Recurrence, Section
from oslo.mixers.recurrent.mixer import RecurrentMixer


@dataclass(frozen=True, kw_only=True)
class SelectiveScan(Recurrence):
    """The sections are x, B, C, dt and the gate."""

    convolved = 3
    masks_convolved = True

    head_dim: int
    state_dim: int
    bias: str
    log_rate: str
    skip: str
    bounds: tuple[float, float]  # of dt

    @classmethod
    def candidates(cls, seen: Observed) -> Iterator[Self]:
        if len(seen.state) != 3 or len(seen.by_head) != 3 or seen.bounds is None or seen.opaque is not None:
            return
        heads, head_dim, state_dim = seen.state
        groups, rest = divmod(seen.channels - heads * head_dim, 2 * state_dim)
        if groups > 0 and not rest and not heads % groups:
            for bias, log_rate, skip in itertools.permutations(seen.by_head):
                yield cls(
                    heads=heads,
                    groups=groups,
                    head_dim=head_dim,
                    state_dim=state_dim,
                    bias=bias,
                    log_rate=log_rate,
                    skip=skip,
                    bounds=seen.bounds,
                )

    @property
    def sections(self) -> tuple[Section, ...]:
        values, shared = Section(self.head_dim), Section(self.state_dim, is_by_group=True)
        return values, shared, shared, Section(1), values

    @property
    def by_head(self) -> tuple[str, ...]:
        return self.bias, self.log_rate, self.skip

    @property
    def head_state(self) -> tuple[int, int]:
        return self.head_dim, self.state_dim

    @property
    def steps_differ(self) -> bool:
        return self.bounds[0] > 0 or self.bounds[1] < math.inf

    @property
    def flops(self) -> int:
        return 4 * self.heads * self.head_dim * self.state_dim  # the state is written once, and read once

    def recur(self, module: nn.Module, carry: Carry, *sections: Tensor) -> tuple[Tensor, Tensor | None]:
        x, B, C, dt = sections
        bias, log_rate, skip = (member(module, path)[carry.heads].float() for path in self.by_head)
        dt = F.softplus(dt[..., 0].float() + bias)
        if not carry.is_step:  # transformers leaves the clamp out for one token
            dt = dt.clamp(*self.bounds)
        return selective_scan(x, dt, -log_rate.exp(), B, C, skip, **carry.keywords)


@dataclass(frozen=True, kw_only=True)
class Mamba2(RecurrentMixer):
    kind = SelectiveScan
