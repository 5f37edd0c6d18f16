import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from oslo.kernels.chunked_head import soft_capped
from oslo.kernels.divergence import FrozenHead, divergences_of_logits, head_divergences
from tests.kernels.harness import assert_matches, draw


def by_definition(student, teacher, beta):
    """With torch's own KL divergence, whose first argument is the distribution on the right."""
    log_p, log_q = student.log_softmax(-1), teacher.log_softmax(-1)
    kl = partial(F.kl_div, reduction="none", log_target=True)
    if beta in (0, 1):
        return (kl(log_q, log_p) if beta else kl(log_p, log_q)).sum(-1)
    log_m = ((1 - beta) * log_p.exp() + beta * log_q.exp()).log()
    return (beta * kl(log_m, log_q) + (1 - beta) * kl(log_m, log_p)).sum(-1)


def check(beta, dtype, rows=12, tokens=1051, soft_cap=None, teacher_dtype=None, is_summed=False, **options):
    targets = torch.zeros(rows, dtype=torch.long)
    targets[::3] = -100
    is_scored = targets == 0
    drawn = partial(draw, dtype=teacher_dtype or dtype)
    tensors = drawn(int(is_scored.sum()), 10, seed=3), drawn(tokens, 10, seed=4), drawn(tokens, seed=5)
    teacher = FrozenHead(*tensors, soft_cap and 2 * soft_cap)

    def ours(hidden, weight, bias):
        found = head_divergences(hidden, weight, bias, targets, teacher, beta, soft_cap=soft_cap, **options)
        assert not found.divergence[~is_scored].any()
        return found.divergence.sum() if is_summed else found.divergence[is_scored]

    def reference(hidden, weight, bias):
        wide = torch.promote_types(hidden.dtype, torch.float32)
        student = soft_capped(F.linear(hidden[is_scored], weight, bias).to(wide), soft_cap)
        logits = F.linear(*(one.double() if wide == torch.float64 else one for one in tensors))
        values = by_definition(student, soft_capped(logits.to(wide), teacher.soft_cap), beta)
        return values.sum() if is_summed else values

    student = draw(rows, 24, dtype=dtype), draw(tokens, 24, dtype=dtype, seed=1, scale=0.5)
    assert_matches(ours, reference, *student, draw(tokens, dtype=dtype, seed=2))


@pytest.mark.parametrize("beta", [0, 0.3, 1])
@pytest.mark.parametrize("soft_cap", [None, 3.0])
def test_each_divergence_matches_its_definition(launches, soft_cap, beta, dtype):
    check(beta, dtype, soft_cap=soft_cap)
    assert {"divergence_sums", "divergence_gradient"} <= set(launches)


@pytest.mark.parametrize("beta", [0, 0.3, 1])
def test_the_unfused_form_matches_without_a_kernel(launches, beta):
    check(beta, torch.float32, soft_cap=3.0, use_native=False)
    assert not launches


@pytest.mark.parametrize("is_summed", [True, False])
def test_a_sum_builds_the_logits_once_and_other_weights_twice(launches, is_summed):
    check(0.5, torch.float32, rows=900, tokens=37, is_summed=is_summed, expects_equal_weights=True)
    assert launches["divergence_sums"] == 2 and launches["divergence_gradient"] == (2 if is_summed else 4)


def test_the_teacher_may_have_another_dtype(launches):
    check(0.3, torch.bfloat16, teacher_dtype=torch.float32)
    assert launches["divergence_gradient"]


@pytest.mark.parametrize("beta", [0, 0.5, 1])
def test_tokens_that_both_rule_out_add_nothing(launches, beta):
    hidden, weight, bias = draw(4, 8).requires_grad_(), draw(37, 8, seed=1), draw(37, seed=2) - 300
    bias[30:] = -math.inf
    teacher = FrozenHead(draw(4, 8, seed=3), weight, bias)
    found = head_divergences(hidden, weight, bias, torch.zeros(4, dtype=torch.long), teacher, beta)
    logits = [F.linear(x, weight, bias)[:, :30] for x in (hidden, teacher.hidden)]
    expected = divergences_of_logits(*logits, beta)
    close = partial(torch.testing.assert_close, rtol=1e-3, atol=1e-3)  # fp32 rounds a logit of 300 by 2e-5
    close(found, expected)
    close(found.entropy, torch.distributions.Categorical(logits=logits[0]).entropy().detach())
    close(*(torch.autograd.grad(one.divergence.sum(), hidden) for one in (found, expected)))


def test_a_teacher_of_another_shape_is_refused():
    teacher = FrozenHead(draw(4, 8), draw(36, 8))
    with pytest.raises(ValueError, match="over 37 tokens"):
        head_divergences(draw(4, 8), draw(37, 8), None, torch.zeros(4, dtype=torch.long), teacher, 1.0)
