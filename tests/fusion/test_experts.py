"""The fused stack of experts against transformers' own loop over them."""

from unittest import mock

import pytest
import torch

from oslo.compat.transformers_private import is_expert_stack
from oslo.fusion.experts import FusedExperts
from oslo.kernels import permutation
from tests.fusion import families
from tests.kernels.harness import draw, integers
from tests.support.compare import assert_same

EXPERTS = 4
on_host = pytest.mark.parametrize("is_on_host", [True, False], ids=["cpu", "as on a gpu"])


def stacks(model_type):
    """A fused stack and a plain one. gpt_oss has biases, transposed weights and a gate of its own."""
    ours, theirs = families.pair(model_type)
    theirs.set_experts_implementation("eager")
    found = [next(filter(is_expert_stack, model.modules())) for model in (ours, theirs)]
    assert isinstance(found[0], FusedExperts) and found[0].num_experts == EXPERTS
    return found


def results(stack, ids, weights, dtype=torch.float32):
    inputs = [x.to(dtype).requires_grad_() for x in (draw(len(ids), 64), weights.clone())]
    output = stack(inputs[0], ids, inputs[1])
    gradients = torch.autograd.grad(output, [*inputs, *stack.parameters()], draw(*output.shape, seed=1, dtype=dtype))
    return [output.detach(), *gradients]


@on_host
@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss"])
def test_outputs_and_gradients_match_with_idle_experts_and_skipped_pairs(launches, model_type, is_on_host):
    ours, theirs = stacks(model_type)
    for tokens, top_k in [(37, 3), (5, 1), (1, 2)]:
        ids = integers(EXPERTS + 1, tokens, top_k)
        ids[ids == 1] = 2  # one expert is idle
        is_skipped = ids == EXPERTS
        weights = draw(tokens, top_k, seed=2)
        expected = results(theirs, ids.masked_fill(is_skipped, 0), weights.masked_fill(is_skipped, 0))
        expected[2] = expected[2].masked_fill(is_skipped, 0)
        with mock.patch.object(permutation, "has_counts_on_host", lambda _: is_on_host):
            assert_same([results(ours, ids, weights)], expected)
    assert launches["activation_backward"] == (3 if model_type == "qwen3_moe" else 0)


@on_host
@pytest.mark.parametrize("tokens", [0, 3])
def test_a_stack_that_gets_no_pair_gives_zeros_and_still_has_a_graph(tokens, is_on_host):
    ours, _ = stacks("qwen3_moe")
    with mock.patch.object(permutation, "has_counts_on_host", lambda _: is_on_host):
        found = results(ours, torch.full((tokens, 2), EXPERTS), torch.ones(tokens, 2))
    assert found[0].shape == (tokens, 64) and not any(tensor.any() for tensor in found)


def test_in_bf16_results_are_about_as_close_to_the_truth_as_eager():
    ours, theirs = stacks("qwen3_moe")
    routing = integers(EXPERTS, 200, 2), draw(200, 2, seed=2)
    truths = results(theirs, *routing)
    both = [results(stack.bfloat16(), *routing, torch.bfloat16) for stack in (ours, theirs)]
    for fused, eager, truth in zip(*both, truths, strict=True):
        assert (fused - truth).norm() < 2 * (eager - truth).norm()


@pytest.mark.slow
def test_a_compiled_stack_has_no_break():
    ours, theirs = stacks("qwen3_moe")
    routing = integers(EXPERTS, 16, 2), draw(16, 2, seed=2)
    ours.compile(backend="aot_eager", fullgraph=True)
    assert_same([results(ours, *routing)], results(theirs, *routing))
