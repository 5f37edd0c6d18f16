import pytest
import torch

from oslo.kernels.attention_mask import AttentionMask
from oslo.kernels.softmax import masked_softmax, masked_softmax_reference
from tests.kernels.harness import assert_matches, draw, strided
from tests.kernels.masks import attention_mask, masks


@masks
@pytest.mark.parametrize("shape", [(2, 3, 5, 5), (2, 2, 19, 67), (2, 1, 4, 4616), (0, 2, 4, 4)], ids=str)
def test_softmax_matches_its_reference(launches, shape, mask, dtype):
    def bound(function):
        def run(x):
            # Where a query sees no key, the result depends on how the mask's lowest number compares with fp32's.
            is_wide = x.dtype == torch.float16 or mask == "added and window"
            mask_dtype = torch.promote_types(x.dtype, torch.float32) if is_wide else x.dtype
            return function(x, 0.3, attention_mask(mask, shape[0], *shape[2:], mask_dtype))

        return run

    assert_matches(bound(masked_softmax), bound(masked_softmax_reference), strided(draw(*shape, dtype=dtype, scale=4)))
    assert launches == {"softmax_forward": 1, "softmax_backward": 1}


def test_a_mask_that_does_not_fit_never_reaches_the_kernel(launches):
    with pytest.raises(RuntimeError, match="must match"):
        masked_softmax(draw(2, 3, 5, 5), 1.0, AttentionMask(draw(2, 1, 5, 4)))
    assert not launches


def test_a_mask_that_learns_gets_its_gradient_from_the_reference(launches):
    mask = draw(5, 5).requires_grad_()
    with pytest.warns(UserWarning, match="no gradient for a mask"):
        masked_softmax(draw(2, 3, 5, 5), 1.0, AttentionMask(mask)).square().sum().backward()
    assert mask.grad.abs().min() > 0 and not launches
