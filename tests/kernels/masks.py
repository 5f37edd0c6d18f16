"""The ways in which attention is masked, for its tests and the softmax kernel's."""

import pytest
import torch

from oslo.kernels.attention_mask import AttentionMask
from tests.kernels.harness import draw

masks = pytest.mark.parametrize("mask", ["none", "causal", "window", "bool", "added", "added and window", "bias"])


def attention_mask(kind, batch, queries, keys, dtype):
    """Rows are padded on the left and on the right in turn, so some queries see no key at all."""
    shown = torch.ones(batch, 1, queries, keys, dtype=torch.bool).tril(keys - queries)
    shown[0::2, ..., : keys // 2], shown[1::2, ..., keys - keys // 3 :] = False, False
    added = torch.zeros_like(shown, dtype=dtype).masked_fill(~shown, torch.finfo(dtype).min)
    return {
        "none": AttentionMask(),
        "causal": AttentionMask(None, True),
        "window": AttentionMask(None, True, keys // 4 + 1),
        "bool": AttentionMask(shown),
        "added": AttentionMask(added),
        "added and window": AttentionMask(added, True, keys // 4 + 1),
        "bias": AttentionMask(draw(keys, dtype=torch.bfloat16, seed=7).to(dtype), True),
    }[kind]
