"""Chooses a batch's next tokens at once. Each answer goes by its own settings and generator, whatever the others'."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from oslo.inference import processors
from oslo.inference.grammar import Constraint, GrammarError
from oslo.inference.request import Logprob, Output, Request

_LOWEST_LOGPROB = -9999.0  # stands for minus infinity, which JSON lacks
_NOT_FINITE = "Its logits are not finite."
_NO_TOKEN = -1  # for a row whose logits are not finite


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
        self._constraint = constraint
        self.generator = torch.Generator(device).manual_seed(request.seed or 0)
        self._error: str | None = None
        self._prompt_logprobs: list[Logprob] = []
        self._is_prompt_finite = True
        self.answer: list[int] = []
        self._processors = processors.for_answer(request, context, device)
        self._tokens = torch.tensor([context if self._processors else []], device=device)  # as they take them
        warping = processors.Warping(request.temperature, request.top_k, request.top_p, request.min_p)
        self.warping = warping.with_rules(request.rules)
        has_penalty = request.presence_penalty or request.frequency_penalty
        is_adjusted = request.logit_bias or has_penalty or self._processors or constraint
        self.takes_largest = not (request.temperature or is_adjusted)

    def score_prompt(self, logits: Tensor, start: int) -> None:
        """logits: (positions, vocabulary), from position `start` on. After a preemption, they start again from zero."""
        targets = self._request.prompt[start + 1 : start + 1 + len(logits)]
        if targets:
            logits = logits[: len(targets)]
            self._is_prompt_finite &= bool(logits.amax(-1).isfinite().all())
            self._prompt_logprobs[start:] = logprobs_of(logits, targets, self._request.top_logprobs or 0)

    def next_output(self, logits: Tensor, token: int) -> Output:
        """Adds the token that `choose_tokens` gave for these logits, of shape (vocabulary), to the answer."""
        request = self._request
        if token == _NO_TOKEN or not self._is_prompt_finite:
            return Output(request.id, error=_NOT_FINITE)
        if self._error is not None:
            return Output(request.id, error=self._error, is_fault_of_request=True)
        output = Output(request.id, token)
        if self._constraint is None:
            is_complete = token in request.end_tokens and not request.ignores_end_tokens
        elif token in request.end_tokens and self._constraint.may_end:
            is_complete = True
            output.has_text = False
        else:
            try:
                is_complete = self._constraint.accept(token)
            except GrammarError as error:
                return Output(request.id, error=str(error), is_fault_of_request=True)

        if request.top_logprobs is not None:
            (output.logprob,) = logprobs_of(logits[None], [token], request.top_logprobs)
        if request.scores_prompt and not self.answer:
            output.prompt_logprobs = self._prompt_logprobs
        self.answer.append(token)
        if self._processors:
            self._tokens = torch.cat([self._tokens, self._tokens.new_tensor([[token]])], 1)
        is_full = len(self.answer) >= request.max_tokens
        is_end_forced = is_full and "forced_eos_token_id" in request.rules
        if is_complete and not is_end_forced:
            output.finish_reason = "stop"
        elif is_full:
            output.finish_reason = "length"
        return output

    def adjust(self, scores: Tensor) -> None:
        """Applies this answer's biases, penalties and grammar to its logits, of shape (vocabulary), in place."""
        request = self._request
        device = scores.device
        if request.logit_bias:
            scores[list(request.logit_bias)] += torch.tensor(list(request.logit_bias.values()), device=device)
        try:
            for processor in self._processors:
                scores.copy_(processor(self._tokens, scores[None])[0])
        except OverflowError:  # of a length penalty, long after the end tokens that the request ignores
            self._error = "The answer is too long for the generation config's length penalty."
        if self.answer and (request.presence_penalty or request.frequency_penalty):
            tokens, counts = torch.tensor(self.answer).unique(return_counts=True)
            scores[tokens.to(device)] -= (request.presence_penalty + request.frequency_penalty * counts).to(device)
        if self._constraint is not None:
            try:
                self._constraint.mask(scores)
            except GrammarError as error:
                self._error = str(error)


def choose_tokens(samplers: Sequence[Sampler], logits: Tensor) -> list[int]:
    """Each row's next token, with one read from the device. logits: (rows, vocabulary), in fp32."""
    largest, tokens = logits.max(-1)
    rows_by_warping: dict[processors.Warping, list[int]] = defaultdict(list)
    for row, sampler in enumerate(samplers):
        if not sampler.takes_largest:
            rows_by_warping[sampler.warping].append(row)
    for warping, rows in rows_by_warping.items():
        tokens[rows] = _draw([samplers[row] for row in rows], logits[rows], warping)
    return tokens.masked_fill(~largest.isfinite(), _NO_TOKEN).tolist()


def _draw(samplers: Sequence[Sampler], scores: Tensor, warping: processors.Warping) -> Tensor:
    """scores: (rows, vocabulary), which this overwrites -> (rows)."""
    for sampler, row in zip(samplers, scores, strict=True):
        sampler.adjust(row)
    if not warping.temperature:
        return scores.argmax(-1)
    for warper in warping.warpers(scores.device):
        scores = warper(None, scores)
    # The largest of probability / exponential noise is a sample, and is how `torch.multinomial` takes one.
    noise = torch.empty_like(scores)
    for sampler, row in zip(samplers, noise, strict=True):
        row.exponential_(generator=sampler.generator)
    return scores.softmax(-1).div_(noise).argmax(-1)
