"""Tells whole logits from a tensor rank's part of them."""

from torch import Tensor
from transformers import PreTrainedModel

from oslo.distributed.vocabulary import VocabularySplit
from oslo.families.formula import base_layer
from oslo.parallel.tensor.layers import VocabParallel


def vocabulary_of(model: PreTrainedModel, logits: Tensor) -> VocabularySplit:
    """logits: (..., all tokens or this rank's)."""
    width = logits.shape[-1]
    head = model.get_output_embeddings()
    layer = None if head is None else base_layer(head)
    if isinstance(layer, VocabParallel) and layer.axis.size > 1 and width == len(layer.tokens):
        return VocabularySplit(layer.token_ranges, layer.axis)
    return VocabularySplit.whole(width)
