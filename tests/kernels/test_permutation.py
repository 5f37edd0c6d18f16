import pytest
import torch

from oslo.kernels.permutation import combine, dispatch, route
from tests.kernels.harness import assert_matches, draw, integers, strided

EXPERTS = 5
# tokens, top_k, hidden size
SIZES = [(3, 1, 5), (14, 3, 67), (130, 4, 304), (3, 2, 4616), (0, 2, 16)]


def with_spare_rows(expert_ids):
    """As on a GPU that has not been told how many pairs are skipped."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("oslo.kernels.permutation.has_counts_on_host", lambda _: False)
        return route(expert_ids, EXPERTS)


def poisoned(y, routes):
    """With NaN in the spare rows, and in those of its gradient."""
    is_spare = (routes.experts == EXPERTS)[:, None]
    y = y.masked_fill(is_spare, torch.nan).clone()
    y.register_hook(lambda grad: grad.masked_fill(is_spare, torch.nan))
    return y


@pytest.mark.parametrize("size", SIZES, ids=str)
@pytest.mark.parametrize("has_weights", [False, True])
@pytest.mark.parametrize("use_native", [False, True])
def test_tokens_go_to_their_rows_and_come_back_as_weighted_sums(launches, use_native, has_weights, size, dtype):
    tokens, top_k, width = size
    ids = integers(EXPERTS + 1, tokens, top_k)
    routes = with_spare_rows(ids)

    def ours(x, weights=None):
        rows = poisoned(dispatch(x, routes, use_native), routes)
        return combine(poisoned(rows * 2.0 ** routes.experts[:, None].to(x.dtype), routes), weights, routes, use_native)

    def by_pairs(x, weights=None):
        factors = (2.0**ids).to(x.dtype) * (ids < EXPERTS) * (1 if weights is None else weights)
        return (factors[:, :, None] * x[:, None]).sum(1)

    weights = [draw(tokens, top_k, dtype=dtype, seed=1)] if has_weights else []
    assert_matches(ours, by_pairs, strided(draw(tokens, width, dtype=dtype)), *weights)
    assert launches == ({"spread_rows": 2, "combine_rows": 2} if use_native else {})


def test_rows_that_do_not_fit_their_routes_never_reach_the_kernel(launches):
    routes = route(integers(EXPERTS, 4, 2), EXPERTS)
    with pytest.raises(ValueError, match="There are 3 tokens"):
        dispatch(draw(3, 8), routes)
    with pytest.raises(ValueError, match="not those of"):
        combine(draw(7, 8), None, routes)
    assert not launches
