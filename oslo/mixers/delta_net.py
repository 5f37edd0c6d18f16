"""The gated delta net (Yang et al., 2024), as in Qwen3.5. A key head serves a group of value heads.

q, k, v = silu(convolution(q, k, v))
y = delta_rule(q, k, v, log_decay=-exp(log_rate) * softplus(a + bias), beta=most_beta * sigmoid(b))
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import torch.nn.functional as F
from torch import Tensor, nn

from oslo.families.formula import member
from oslo.kernels.recurrent.delta_rule import delta_rule
from oslo.mixers.recurrent.formula import Carry, Observed, Recurrence, Section
from oslo.mixers.recurrent.mixer import RecurrentMixer


@dataclass(frozen=True, kw_only=True)
class DeltaRule(Recurrence):
    """What the delta nets share, whatever gives their decay. The sections are q, k, v, a, b and the gate."""

    convolved = 3

    key_dim: int
    value_dim: int
    most_beta: float  # 2 allows negative eigenvalues

    @staticmethod
    def sizes(seen: Observed) -> Iterator[dict[str, Any]]:
        """The fields above and the head counts, as far as the shapes allow them."""
        if len(seen.state) != 3 or seen.bounds is not None:
            return
        heads, key_dim, value_dim = seen.state
        groups, rest = divmod(seen.channels - heads * value_dim, 2 * key_dim)
        if groups > 0 and not rest and not heads % groups:
            known = {"heads": heads, "groups": groups, "key_dim": key_dim, "value_dim": value_dim}
            yield from (known | {"most_beta": most} for most in (1, 2))

    @property
    def decay_width(self) -> int:
        return 1

    def log_decay(self, module: nn.Module, heads: slice, a: Tensor) -> Tensor:
        raise NotImplementedError

    @property
    def sections(self) -> tuple[Section, ...]:
        keys, values = Section(self.key_dim, is_by_group=True), Section(self.value_dim)
        return keys, keys, values, Section(self.decay_width), Section(1), values

    @property
    def head_state(self) -> tuple[int, int]:
        return self.key_dim, self.value_dim

    @property
    def flops(self) -> int:
        return 6 * self.heads * self.key_dim * self.value_dim  # the state is read twice, and written once

    def recur(self, module: nn.Module, carry: Carry, *sections: Tensor) -> tuple[Tensor, Tensor | None]:
        q, k, v, a, b = sections
        beta = b[..., 0].sigmoid() if self.most_beta == 1 else self.most_beta * b[..., 0].sigmoid()
        return delta_rule(q, k, v, self.log_decay(module, carry.heads, a), beta, **carry.keywords)


@dataclass(frozen=True, kw_only=True)
class GatedDeltaRule(DeltaRule):
    """Each head has one decay."""

    log_rate: str
    bias: str

    @classmethod
    def candidates(cls, seen: Observed) -> Iterator[Self]:
        if seen.opaque is None and len(seen.by_head) == 2:
            for sizes, (bias, log_rate) in itertools.product(cls.sizes(seen), itertools.permutations(seen.by_head)):
                yield cls(log_rate=log_rate, bias=bias, **sizes)

    @property
    def by_head(self) -> tuple[str, ...]:
        return self.log_rate, self.bias

    def log_decay(self, module: nn.Module, heads: slice, a: Tensor) -> Tensor:
        log_rate, bias = (member(module, path)[heads].float() for path in self.by_head)
        return -log_rate.exp() * F.softplus(a[..., 0].float() + bias)


@dataclass(frozen=True, kw_only=True)
class DeltaNet(RecurrentMixer):
    kind = GatedDeltaRule
