"""All that decides how one row's next token is chosen."""

from array import array
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from transformers import LogitsProcessor

# In a token's place
NOT_FINITE = -1  # a score is NaN or plus infinity
NONE_LEFT = -2  # every score is minus infinity

Draw = tuple[int, float]  # a token and, if the row wants it, its log-probability


class Warping(NamedTuple):
    """The settings that reshape a distribution, as in transformers. A temperature of zero takes the likeliest token."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    top_h: float | None = None
    typical_p: float = 1.0
    epsilon_cutoff: float = 0.0
    eta_cutoff: float = 0.0

    @property
    def is_rare(self) -> bool:
        """Whether it has a setting that is left to transformers' warpers."""
        has_cutoff = 0 < self.epsilon_cutoff < 1 or 0 < self.eta_cutoff < 1
        return self.temperature > 0 and (self.top_h is not None or self.typical_p < 1 or has_cutoff)

    def with_rules(self, rules: Mapping[str, Any]) -> "Warping":
        return self._replace(**{name: rules[name] for name in self._fields if name in rules})

    def warpers(self, device: torch.device) -> list[LogitsProcessor]:
        """transformers' own, in the order in which `generate` applies them."""
        found: list[LogitsProcessor] = [transformers.TemperatureLogitsWarper(float(self.temperature))]
        if self.top_h is not None:
            found.append(transformers.TopHLogitsWarper(self.top_h))
        if self.top_k:
            found.append(transformers.TopKLogitsWarper(self.top_k))
        if self.top_p < 1:
            found.append(transformers.TopPLogitsWarper(self.top_p))
        if self.min_p:
            found.append(transformers.MinPLogitsWarper(self.min_p))
        if self.typical_p < 1:
            found.append(transformers.TypicalLogitsWarper(self.typical_p))
        if 0 < self.epsilon_cutoff < 1:
            found.append(transformers.EpsilonLogitsWarper(self.epsilon_cutoff))
        if 0 < self.eta_cutoff < 1:
            found.append(transformers.EtaLogitsWarper(self.eta_cutoff, device=str(device)))
        return found


@dataclass(slots=True)
class SamplingRow:
    """The logits go through the bias, the repetition penalty, the other two penalties, the mask and the warping.

    Attributes:
        tokens: those so far, in int64. The repetition penalty counts them all, and the others from `answer_start` on.
        allowed: a byte for each token of the whole vocabulary, which is zero if it may not come next.
        generator: with one, the token is that of `torch.multinomial`, and the generator moves on as it would there.
            Rows that share one are as the rows of one call.
        uniform: in [0, 1). Without a generator, the token is the one at which the cumulative probability passes this.
        wants_logprob: of the token, in the distribution from which it is drawn. For the likeliest token, that is the
            one before the warping.
    """

    warping: Warping
    logit_bias: dict[int, float] = field(default_factory=dict)
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    tokens: "array[int] | NDArray[np.int64]" = field(default_factory=lambda: array("q"))
    answer_start: int = 0
    allowed: bytearray | None = None
    generator: torch.Generator | None = None
    uniform: float = 0.0
    wants_logprob: bool = False

    @property
    def noise_source(self) -> torch.Generator | None:
        """The generator, if this row draws from it."""
        return self.generator if self.warping.temperature else None
