"""The ways in which attention is masked, for its tests and the softmax kernel's."""

import pytest
import torch

from oslo.kernels.softmax import Visibility
from tests.kernels.harness import draw

masks = pytest.mark.parametrize("mask", ["none", "causal", "window", "bool", "added", "added and window", "bias"])


def visibility(kind, batch, queries, keys, dtype):
    """Rows are padded on the left and on the right in turn, so some queries see no key at all."""
    shown = torch.ones(batch, 1, queries, keys, dtype=torch.bool).tril(keys - queries)
    shown[0::2, ..., : keys // 2], shown[1::2, ..., keys - keys // 3 :] = False, False
    added = torch.zeros_like(shown, dtype=dtype).masked_fill(~shown, torch.finfo(dtype).min)
    return {
        "none": Visibility(),
        "causal": Visibility(None, True),
        "window": Visibility(None, True, keys // 4 + 1),
        "bool": Visibility(shown),
        "added": Visibility(added),
        "added and window": Visibility(added, True, keys // 4 + 1),
        "bias": Visibility(draw(keys, dtype=torch.bfloat16, seed=7).to(dtype), True),
    }[kind]
