"""Runs `generate`'s `no_repeat_ngram_size` in the native kernel."""

from collections.abc import Iterable

from torch import Tensor
from transformers import LogitsProcessor, LogitsProcessorList, NoRepeatNGramLogitsProcessor

from oslo.compat.transformers_private import EditedProcessors
from oslo.kernels.ngram import block_ngrams


class FusedNoRepeatNGram(NoRepeatNGramLogitsProcessor):
    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        return block_ngrams(input_ids, scores, self.ngram_size)


def _fused(processor: LogitsProcessor) -> LogitsProcessor:
    return FusedNoRepeatNGram(processor.ngram_size) if type(processor) is NoRepeatNGramLogitsProcessor else processor


def with_fused_ngram_blocking(processors: Iterable[LogitsProcessor] | None) -> LogitsProcessorList:
    """The caller's `logits_processor`. The kernel takes the place of transformers' step, so the order stays."""
    return EditedProcessors(processors or (), _fused)
