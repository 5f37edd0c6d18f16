"""The answers under way on one rank: it turns the logits of a call into their next tokens."""

import random
from collections.abc import Sequence

import torch
from torch import Tensor

from oslo import call_context
from oslo.distributed.collectives import all_gather
from oslo.distributed.random import derive_seed, draw_seed
from oslo.inference.grammar import Constraints, GrammarError
from oslo.inference.model_runner import decoder_start_token, device_of
from oslo.inference.request import Chunk, Output, Request
from oslo.inference.sampling import Sampler, next_outputs
from oslo.parallel.tensor.vocabulary import vocabulary_of
from oslo.runtime.state import ParallelModel


class Answers:
    """Each tensor rank of the last stage has one, and gives it the same calls. All return the same outputs."""

    def __init__(self, model: ParallelModel, constraints: Constraints | None) -> None:
        """A replica's ranks call it together. `torch.manual_seed` governs the answers of requests without a seed."""
        self._model = model
        self._device = device_of(model)
        self._constraints = constraints
        self._samplers: dict[int, Sampler] = {}
        self._seeds = random.Random(_seed_of_replica(model))

    def start(self, requests: Sequence[Request]) -> list[Output]:
        """Returns the errors of those that cannot start."""
        errors = []
        for request in requests:
            try:
                self._samplers[request.id] = self._sampler(request)
            except GrammarError as error:
                errors.append(Output(request.id, error=str(error), is_fault_of_request=True))
        return errors

    def end(self, request_ids: Sequence[int]) -> None:
        for request_id in request_ids:
            self._samplers.pop(request_id, None)

    def outputs(self, chunks: Sequence[Chunk], logits: Tensor) -> list[Output]:
        """logits: (positions, all tokens or this rank's), with `Chunk.wanted_logits` rows for each chunk in turn."""
        with call_context.using(generating_model=self._model):  # the ranks are in step, and may share memory
            split = vocabulary_of(self._model, logits)
            samplers: dict[int, Sampler] = {}  # by row
            stop = 0
            for chunk in chunks:
                start, stop = stop, stop + chunk.wanted_logits
                sampler = self._samplers.get(chunk.request_id)
                if sampler is None:  # it has ended while this chunk was on earlier stages
                    continue
                if chunk.scores_prompt:
                    sampler.score_prompt(logits[start:stop], chunk.start, split)
                if chunk.samples:
                    samplers[stop - 1] = sampler
            if not samplers:
                return []
            last = logits if len(samplers) == len(logits) else logits[list(samplers)]
            return next_outputs(list(samplers.values()), last, split)

    def _sampler(self, request: Request) -> Sampler:
        constraint = None
        if request.grammar is not None:
            if self._constraints is None:
                raise GrammarError("The engine was built without constraints, so it cannot follow a grammar.")
            constraint = self._constraints.start(request)
        context = request.prompt
        if self._model.config.is_encoder_decoder:
            context = [decoder_start_token(self._model)]
        return Sampler(request, context, self._device, self._seeds.getrandbits(64), constraint)


def _seed_of_replica(model: ParallelModel) -> int:
    """The same on all its ranks. Replicas differ even if they are seeded alike, or they would repeat each other."""
    seed, mesh = draw_seed(), model.mpu
    if mesh is None:
        return derive_seed(seed, 0)
    first_seed = all_gather(torch.tensor(seed, device="cpu"), mesh.replica)[0]
    return derive_seed(int(first_seed), mesh.data.rank)
