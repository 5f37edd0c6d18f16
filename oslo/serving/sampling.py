"""Chooses one answer's tokens by its own settings and its own generator, whatever else is in the batch."""

from dataclasses import dataclass, field

import torch
import transformers
from torch import Tensor


@dataclass(frozen=True)
class Order:
    """One answer, as the workers are told of it."""

    id: int
    prompt: list[int]
    max_tokens: int
    end_tokens: tuple[int, ...] = ()
    seed: int = 0
    temperature: float = 0.0  # which is greedy
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = field(default_factory=dict)


class Sampler:
    """With transformers' own processors, in `generate`'s order, so that a seed gives what it gives there."""

    def __init__(self, order: Order, device: torch.device) -> None:
        self._order, self._warpers = order, []
        self._generator = torch.Generator(device).manual_seed(order.seed)
        if order.temperature:
            self._warpers = [transformers.TemperatureLogitsWarper(float(order.temperature))]
            self._warpers += [transformers.TopKLogitsWarper(order.top_k)] if order.top_k else []
            self._warpers += [transformers.TopPLogitsWarper(order.top_p)] if order.top_p < 1 else []
            self._warpers += [transformers.MinPLogitsWarper(order.min_p)] if order.min_p else []
        penalties = order.presence_penalty, order.frequency_penalty, order.repetition_penalty - 1
        self.is_plain = not (order.temperature or order.logit_bias or any(penalties))  # the largest logit wins

    def choose(self, logits: Tensor, seen: list[int], answer: list[int]) -> Tensor:
        """logits: (vocabulary), in fp32, which this may overwrite. `seen` are the decoder's tokens so far."""
        order, scores, device = self._order, logits[None], logits.device
        if order.logit_bias:
            scores[0, list(order.logit_bias)] += torch.tensor(list(order.logit_bias.values()), device=device)
        if order.repetition_penalty != 1:
            penalty = transformers.RepetitionPenaltyLogitsProcessor(float(order.repetition_penalty))
            scores = penalty(torch.tensor([seen], device=device), scores)
        if answer and (order.presence_penalty or order.frequency_penalty):
            tokens, counts = torch.tensor(answer, device=device).unique(return_counts=True)
            scores[0, tokens] -= order.presence_penalty + order.frequency_penalty * counts
        if not order.temperature:
            return scores.argmax()
        for warper in self._warpers:
            scores = warper(None, scores)
        return torch.multinomial(scores.softmax(-1), 1, generator=self._generator)[0, 0]
