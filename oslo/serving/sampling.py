"""Chooses one answer's tokens by its own settings and its own generator, whatever else is in the batch."""

import torch
import transformers
from torch import Tensor

from oslo.serving.grammar import Constraint, GrammarError
from oslo.serving.request import Logprob, Output, Request

_LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks
_NOT_FINITE = "Its logits are not finite."


def logprobs_of(logits: Tensor, tokens: list[int], alternatives: int) -> list[Logprob]:
    """logits: (positions, vocabulary), with one of `tokens` for each position."""
    logprobs = logits.float().log_softmax(-1).clamp_(min=_LOWEST_LOGPROB)
    chosen = logprobs.gather(1, torch.tensor(tokens, device=logits.device)[:, None])[:, 0]
    top_values, top_tokens = logprobs.topk(min(alternatives, logprobs.shape[1]))
    tops = [list(zip(*pair, strict=True)) for pair in zip(top_tokens.tolist(), top_values.tolist(), strict=True)]
    return [Logprob(*entry) for entry in zip(tokens, chosen.tolist(), tops, strict=True)]


class Sampler:
    """Uses transformers' own processors, in `generate`'s order, so that a seed gives what it gives there.

    Args:
        context: the decoder's tokens before the answer, which the repetition penalty counts too.
    """

    def __init__(
        self, request: Request, context: list[int], device: torch.device, constraint: Constraint | None = None
    ) -> None:
        self._request = request
        self._context = context
        self._constraint = constraint
        self._generator = torch.Generator(device).manual_seed(request.seed)
        self._warpers = _warpers(request)
        self._prompt_logprobs: list[Logprob] = []
        self._is_prompt_finite = True
        self.answer: list[int] = []
        has_penalty = request.presence_penalty or request.frequency_penalty or request.repetition_penalty != 1
        self._takes_largest = not (request.temperature or request.logit_bias or has_penalty or constraint)

    def score_prompt(self, logits: Tensor, start: int) -> None:
        """logits: (positions, vocabulary), from position `start` on. After a preemption, they start again from zero."""
        targets = self._request.prompt[start + 1 : start + 1 + len(logits)]
        if targets:
            logits = logits[: len(targets)]
            self._is_prompt_finite &= bool(logits.amax(-1).isfinite().all())
            self._prompt_logprobs[start:] = logprobs_of(logits, targets, self._request.top_logprobs or 0)

    def next_output(self, logits: Tensor, likeliest: int, is_finite: bool) -> Output:
        """logits: (vocabulary), in fp32. The caller finds their largest for the whole batch at once."""
        request = self._request
        if not (is_finite and self._is_prompt_finite):
            return Output(request.id, error=_NOT_FINITE)
        try:
            token = likeliest if self._takes_largest else self.choose(logits.clone())
            is_complete = self._constraint is not None and self._constraint.accept(token)
        except GrammarError as error:
            return Output(request.id, error=str(error))

        output = Output(request.id, token)
        if request.top_logprobs is not None:
            (output.logprob,) = logprobs_of(logits[None], [token], request.top_logprobs)
        if request.scores_prompt and not self.answer:
            output.prompt_logprobs = self._prompt_logprobs
        self.answer.append(token)
        if is_complete or (token in request.end_tokens and not request.ignores_end_tokens):
            output.finish_reason = "stop"
        elif len(self.answer) >= request.max_tokens:
            output.finish_reason = "length"
        return output

    def choose(self, logits: Tensor) -> int:
        """logits: (vocabulary), in fp32, which this overwrites."""
        request, device = self._request, logits.device
        scores = logits[None]
        if request.logit_bias:
            scores[0, list(request.logit_bias)] += torch.tensor(list(request.logit_bias.values()), device=device)
        if request.repetition_penalty != 1:
            penalty = transformers.RepetitionPenaltyLogitsProcessor(float(request.repetition_penalty))
            scores = penalty(torch.tensor([self._context + self.answer], device=device), scores)
        if self.answer and (request.presence_penalty or request.frequency_penalty):
            tokens, counts = torch.tensor(self.answer, device=device).unique(return_counts=True)
            scores[0, tokens] -= request.presence_penalty + request.frequency_penalty * counts
        if self._constraint is not None:
            self._constraint.mask(scores[0])
        if not request.temperature:
            return int(scores.argmax())
        for warper in self._warpers:
            scores = warper(None, scores)
        return int(torch.multinomial(scores.softmax(-1), 1, generator=self._generator))


def _warpers(request: Request) -> list[transformers.LogitsProcessor]:
    if not request.temperature:
        return []
    warpers = [transformers.TemperatureLogitsWarper(float(request.temperature))]
    if request.top_k:
        warpers.append(transformers.TopKLogitsWarper(request.top_k))
    if request.top_p < 1:
        warpers.append(transformers.TopPLogitsWarper(request.top_p))
    if request.min_p:
        warpers.append(transformers.MinPLogitsWarper(request.min_p))
    return warpers
