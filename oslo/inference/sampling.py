"""Chooses a batch's next tokens at once. Each answer goes by its own settings and generator, whatever the others'."""

import math
import random
from array import array
from collections.abc import Sequence

import torch
from torch import Tensor

from oslo.distributed.vocabulary import VocabularySplit
from oslo.inference import processors
from oslo.inference.grammar import Constraint, GrammarError
from oslo.inference.logprobs import logprobs_of
from oslo.inference.request import Logprob, Output, Request
from oslo.kernels.sampling import sample
from oslo.kernels.sampling_row import NONE_LEFT, Draw, SamplingRow, Warping

_NOT_FINITE = "Its logits are not finite."


class Sampler:
    """One answer's settings and state. With a request's seed, it gives the tokens that `generate` gives.

    Args:
        context: the decoder's tokens before the answer, which the repetition penalty counts too.
        spare_seed: for a request without one. Its tokens then have the same distribution, by a cheaper draw.
    """

    def __init__(
        self,
        request: Request,
        context: list[int],
        device: torch.device,
        spare_seed: int,
        constraint: Constraint | None = None,
    ) -> None:
        self.request = request
        self._constraint = constraint
        self._error: str | None = None
        self._prompt_logprobs: list[Logprob] = []
        self._is_prompt_finite = True
        self._tokens = array("q", context)
        self._row = SamplingRow(
            Warping(request.temperature, request.top_k, request.top_p, request.min_p).with_rules(request.rules),
            presence_penalty=request.presence_penalty,
            frequency_penalty=request.frequency_penalty,
            tokens=self._tokens,
            answer_start=len(context),
            wants_logprob=request.reports_sampled_logprob,
        )
        self._uniforms: random.Random | None = None
        if request.seed is not None:
            self._row.generator = torch.Generator(device).manual_seed(request.seed)
        elif request.temperature:
            self._uniforms = random.Random(spare_seed)

        # The bias and the repetition penalty have their places among transformers' processors, if there are any.
        self.has_rules = not request.rules.keys() <= set(Warping._fields)
        if self.has_rules:
            self._processors = processors.for_answer(request, context, device)
        else:
            self._row.logit_bias = request.logit_bias
            self._row.repetition_penalty = request.repetition_penalty

    def score_prompt(self, logits: Tensor, start: int, split: VocabularySplit) -> None:
        """logits: (positions, this rank's tokens), from position `start` on. After a preemption, from zero again."""
        targets = self.request.prompt[start + 1 : start + 1 + len(logits)]
        if targets:
            logprobs = logprobs_of(logits[: len(targets)], targets, self.request.top_logprobs or 0, split)
            self._is_prompt_finite &= not any(math.isnan(logprob.value) for logprob in logprobs)
            self._prompt_logprobs[start:] = logprobs

    def apply_rules(self, scores: Tensor) -> None:
        """Runs transformers' processors on this answer's logits, of shape (vocabulary), in place."""
        if self.request.logit_bias:
            scores[list(self.request.logit_bias)] += scores.new_tensor(list(self.request.logit_bias.values()))
        tokens = torch.frombuffer(self._tokens[:], dtype=torch.int64).to(scores.device, non_blocking=True)
        try:
            for processor in self._processors:
                scores.copy_(processor(tokens[None], scores[None])[0])
        except OverflowError:  # of a length penalty, long after the end tokens that the request ignores
            self._error = "The answer is too long for the generation config's length penalty."

    def next_row(self) -> SamplingRow:
        """How to choose the next token."""
        if self._uniforms is not None:
            self._row.uniform = self._uniforms.random()
        if self._constraint is not None:
            try:
                self._row.allowed = self._constraint.allowed()
            except GrammarError as error:
                self._error = str(error)
        return self._row

    def next_output(self, draw: Draw) -> Output:
        """Adds the token that was drawn for `next_row` to the answer."""
        request = self.request
        token, sampled_logprob = draw
        if token == NONE_LEFT and self._constraint is not None:
            self._error = self._error or "The model has no token left that the schema allows."
        elif token < 0 or not self._is_prompt_finite:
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

        self._tokens.append(token)
        length = len(self._tokens) - self._row.answer_start
        if request.reports_sampled_logprob:
            output.sampled_logprob = sampled_logprob
        if request.scores_prompt and length == 1:
            output.prompt_logprobs = self._prompt_logprobs
        is_full = length >= request.max_tokens
        is_end_forced = is_full and "forced_eos_token_id" in request.rules
        if is_complete and not is_end_forced:
            output.finish_reason = "stop"
        elif is_full:
            output.finish_reason = "length"
        return output


def next_outputs(samplers: Sequence[Sampler], logits: Tensor, split: VocabularySplit) -> list[Output]:
    """Adds a token to each answer. logits: (answers, this rank's tokens)."""
    scores, scores_split = logits, split
    if ruled := [index for index, sampler in enumerate(samplers) if sampler.has_rules]:
        scores, scores_split = split.join(logits).to(torch.float32, copy=True), VocabularySplit.whole(split.size)
        for index in ruled:
            samplers[index].apply_rules(scores[index])
    draws = sample(scores, [sampler.next_row() for sampler in samplers], scores_split)
    outputs = list(map(Sampler.next_output, samplers, draws))
    _add_logprobs(outputs, [sampler.request.top_logprobs for sampler in samplers], logits, split)
    return outputs


def _add_logprobs(
    outputs: list[Output], alternatives: list[int | None], logits: Tensor, split: VocabularySplit
) -> None:
    wanted = {row: count for row, count in enumerate(alternatives) if count is not None and not outputs[row].error}
    if not wanted:
        return
    tokens = [outputs[row].token for row in wanted]
    logprobs = logprobs_of(logits[list(wanted)], tokens, max(wanted.values()), split)
    for (row, count), logprob in zip(wanted.items(), logprobs, strict=True):
        if math.isnan(logprob.value):  # for a token that the grammar rules out
            outputs[row] = Output(outputs[row].request_id, error=_NOT_FINITE)
        else:
            outputs[row].logprob = logprob._replace(top=logprob.top[:count])
