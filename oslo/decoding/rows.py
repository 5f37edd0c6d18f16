"""The rows of one call of `generate`: their next tokens, and their ends."""

from dataclasses import replace

import torch
from torch import Tensor
from transformers import (
    EosTokenCriteria,
    GenerationConfig,
    LogitsProcessorList,
    MaxLengthCriteria,
    PreTrainedModel,
    StoppingCriteriaList,
)
from transformers.generation import BaseStreamer

from oslo.compat.transformers_private import padding_token
from oslo.decoding.processors import divide_processors
from oslo.distributed.vocabulary import VocabularySplit
from oslo.kernels.sampling import sample
from oslo.kernels.sampling_reference import adjusted
from oslo.kernels.sampling_row import SamplingRow
from oslo.parallel.tensor.vocabulary import vocabulary_of


class GrowingRows:
    """How each row gets its next token, and when it ends. It makes the same choices as transformers' loop.

    Attributes:
        needs_logits: false if each token is the likeliest one, and only end tokens and the length stop a row. The
            native step then chooses the token, and tensor ranks need not compare their rows.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        prompt: Tensor,
        processors: LogitsProcessorList,
        criteria: StoppingCriteriaList,
        config: GenerationConfig,
        streamer: BaseStreamer | None,
    ) -> None:
        self.length = prompt.shape[1]
        self.max_length = min(one.max_length for one in criteria if isinstance(one, MaxLengthCriteria))
        has_plain_criteria = all(type(one) in (MaxLengthCriteria, EosTokenCriteria) for one in criteria)
        self.needs_logits = bool(config.do_sample or processors) or not has_plain_criteria
        # Tensor ranks compare their tokens through the criteria, if they choose them from logits.
        compares_ranks = self.needs_logits and type(criteria) is not StoppingCriteriaList
        self._asks_criteria = compares_ranks or not has_plain_criteria
        self._model = model
        self._splits: dict[int, VocabularySplit] = {}  # by the width of the logits
        self._processors = processors
        self._criteria = criteria
        self._samples = bool(config.do_sample)
        self._streamer = streamer
        ends = [one.eos_token_id.flatten().tolist() for one in criteria if type(one) is EosTokenCriteria]
        self._end_tokens = {token for tokens in ends for token in tokens}
        self._padding_token = padding_token(config) if any(hasattr(one, "eos_token_id") for one in criteria) else None
        self._sequences = prompt
        self._newest: list[list[int]] = []  # not yet in `_sequences`
        self._ended: set[int] = set()

    @property
    def are_done(self) -> bool:
        return self.length >= self.max_length or len(self._ended) == len(self._sequences)

    def plan(self) -> tuple[object, ...]:
        """What tensor ranks must have in common to stay in step."""
        others, *settings = divide_processors(self._processors, self._samples)
        return self.needs_logits, self.max_length, sorted(self._end_tokens), self._padding_token, len(others), settings

    def choose(self, logits: Tensor) -> Tensor:
        """logits: (rows, positions, all tokens or this rank's) -> the tokens for the last position, (rows)."""
        width = logits.shape[-1]
        if width not in self._splits:
            self._splits[width] = vocabulary_of(self._model, logits)
        scores, split = logits[:, -1], self._splits[width]
        others, warping, penalty, ignored = divide_processors(self._processors, self._samples)
        if others:
            scores = others(self.sequences(), split.join(scores).to(torch.float32, copy=True))  # type: ignore[arg-type]
            split = VocabularySplit.whole(split.size)
        row = SamplingRow(warping, repetition_penalty=penalty, generator=torch.default_generator)
        rows = [row] * len(scores)
        if penalty != 1:
            sequences = self.sequences().long().contiguous().numpy()
            starts = torch.as_tensor(ignored, device="cpu").expand(len(rows)).tolist()
            rows = [replace(row, tokens=tokens[start:]) for tokens, start in zip(sequences, starts, strict=True)]
        tokens = [token for token, _ in sample(scores, rows, split)]
        if min(tokens) >= 0:
            return torch.tensor(tokens, device="cpu")
        if self._samples:
            raise RuntimeError("The scores of the next token have `inf` or `nan`, so no token can be sampled.")
        return adjusted(split.join(scores), rows, range(split.size)).argmax(-1)  # as transformers goes on

    def add(self, tokens: Tensor) -> None:
        """tokens: (rows). Those of the rows that have ended are overwritten with padding."""
        if self._ended and self._padding_token is not None:
            tokens[list(self._ended)] = self._padding_token
        chosen = tokens.tolist()
        self._newest.append(chosen)
        self.length += 1
        if self._asks_criteria:
            self._ended.update(self._criteria(self.sequences(), None).nonzero().flatten().tolist())
        elif not self._end_tokens.isdisjoint(chosen):
            self._ended.update(row for row, token in enumerate(chosen) if token in self._end_tokens)
        if self._streamer is not None:
            self._streamer.put(tokens.clone())

    def sequences(self) -> Tensor:
        """(rows, length)."""
        if self._newest:
            self._sequences = torch.cat([self._sequences, torch.tensor(self._newest, device="cpu").T], dim=1)
            self._newest = []
            if not self._asks_criteria:
                for criterion in self._criteria:
                    criterion(self._sequences, None)  # which warns of a length beyond the model's context
        return self._sequences
