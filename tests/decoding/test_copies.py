"""The bf16 copies that the step reads under autocast, and the freeing of copies."""

import weakref

import pytest
import torch

from oslo.decoding.copies import StepWeights
from oslo.decoding.install import free_copies
from oslo.decoding.settings import DecodingSettings
from tests.decoding.support import fused, logits


@pytest.mark.parametrize("is_transposed", [False, True])
def test_bf16_copies_follow_a_fused_optimizer_where_they_lie(is_transposed):
    settings, stack = DecodingSettings(None), torch.nn.Parameter(torch.randn(2, 700, 300))
    assert settings.copies is None
    with torch.autocast("cpu", torch.bfloat16), torch.inference_mode():
        weights = StepWeights(settings.copies)
        matrices = weights.matrices(stack, is_transposed)
        narrow = stack.bfloat16()
        assert weights.matrices(narrow, is_transposed)[0].weight.data_ptr() == narrow.data_ptr()

    stack.grad = torch.zeros_like(stack)
    stack.grad[1, 345, 6] = 1
    torch.optim.AdamW([stack], lr=1, weight_decay=0, fused=True).step()
    assert weights.are_current()
    expected = (stack.mT if is_transposed else stack).bfloat16()
    assert torch.equal(torch.stack([matrix.weight for matrix in matrices]), expected)


def test_freed_copies_go_at_once_and_come_back_with_the_next_token():
    model = fused("llama", weights="int8")
    expected = logits(model)
    copies = list(map(weakref.ref, model._decoder.settings.int8.in_use()))
    free_copies(model)
    assert copies and not any(copy() for copy in copies)
    assert torch.equal(logits(model), expected)
