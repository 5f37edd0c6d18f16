from functools import partial

import pytest
import torch.nn.functional as F

from oslo.kernels.embedding import embedding
from tests.kernels.harness import assert_matches, draw, integers


@pytest.mark.parametrize("padding", [None, 2])
@pytest.mark.parametrize("shape", [(3, 40), (0, 4)], ids=str)
def test_the_gradient_matches_with_repeated_tokens(shape, padding):
    ids = integers(7, *shape)
    assert_matches(
        partial(embedding, ids, padding_idx=padding), partial(F.embedding, ids, padding_idx=padding), draw(3000, 32)
    )
