"""Which of `generate`'s logits processors the sampling kernel stands in for."""

import math
from typing import NamedTuple

from torch import Tensor
from transformers import (
    LogitNormalization,
    LogitsProcessorList,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from oslo.kernels.sampling_row import Warping

# From the last that the kernel applies to the first, each with the name of its setting.
_WARPERS = {MinPLogitsWarper: "min_p", TopPLogitsWarper: "top_p", TopKLogitsWarper: "top_k"}


class DividedProcessors(NamedTuple):
    others: LogitsProcessorList  # which come first, and need whole logits
    warping: Warping
    repetition_penalty: float = 1.0
    ignored_length: int | Tensor = 0  # of the start of all rows or of each, which that penalty does not count


def divide_processors(processors: LogitsProcessorList, samples: bool) -> DividedProcessors:
    """The kernel takes as many from the end of the list as are of its kinds and in its order."""
    others = list(processors)

    def ends_with(kind: type) -> bool:
        return bool(others) and type(others[-1]) is kind

    warping = Warping(temperature=1.0 if samples else 0.0)
    if ends_with(LogitNormalization):  # which changes no choice
        others.pop()
    if samples:
        for kind, name in _WARPERS.items():
            if ends_with(kind) and _is_usual(others[-1]):
                warping = warping._replace(**{name: getattr(others.pop(), name)})
        if ends_with(TemperatureLogitsWarper):
            warping = warping._replace(temperature=others.pop().temperature)
    if not ends_with(RepetitionPenaltyLogitsProcessor):
        return DividedProcessors(LogitsProcessorList(others), warping)
    repetition = others.pop()
    ignored = 0 if repetition.prompt_ignore_length is None else repetition.prompt_ignore_length
    return DividedProcessors(LogitsProcessorList(others), warping, repetition.penalty, ignored)


def _is_usual(warper: MinPLogitsWarper | TopPLogitsWarper | TopKLogitsWarper) -> bool:
    return warper.filter_value == -math.inf and warper.min_tokens_to_keep == 1
