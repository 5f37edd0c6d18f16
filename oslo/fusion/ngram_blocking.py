"""Puts the n-gram kernel in the place of `generate`'s processor for `no_repeat_ngram_size`."""

from collections.abc import Iterable

from torch import Tensor
from transformers import LogitsProcessor, LogitsProcessorList, NoRepeatNGramLogitsProcessor

from oslo.compat.transformers_private import EditedProcessors
from oslo.kernels.ngram import block_ngrams


class FusedNoRepeatNGram(NoRepeatNGramLogitsProcessor):
    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        """input_ids: (rows, length); scores: (rows, vocab_size) -> the scores, with -inf for the banned tokens."""
        return block_ngrams(input_ids, scores, self.ngram_size)


def _fused(processor: LogitsProcessor) -> LogitsProcessor:
    return FusedNoRepeatNGram(processor.ngram_size) if type(processor) is NoRepeatNGramLogitsProcessor else processor


def with_fused_ngram_blocking(processors: Iterable[LogitsProcessor] | None) -> LogitsProcessorList:
    """A `logits_processor` argument that holds the caller's processors, and fuses `generate`'s own n-gram blocking.

    The kernel takes the place of transformers' processor, so the order of the processors stays.
    """
    return EditedProcessors(processors or (), _fused)
