"""A loop that was written for one process gives that process's weights, or raises before any weight changes."""

import functools

import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, clip_grads_with_norm_, get_total_norm

import oslo
from tests.support import models
from tests.support.compare import assert_same, backward, error_from, gradients, weights
from tests.support.models import Layout

GPT2, MIXTURE = "GPT2LMHeadModel", "Qwen3MoeForCausalLM"
TENSOR, STAGES, EXPERTS = Layout(2, 1), Layout(1, 2), Layout(1, 1, 2, expert=2)
LIMIT = 0.05
FSDP = {"fsdp": True}


def gradients_of(model):
    return [parameter.grad for parameter in model.parameters() if parameter.grad is not None]


def by_torch(model):
    return clip_grad_norm_(model.parameters(), LIMIT)


def by_the_largest_element(model):
    return clip_grad_norm_(list(model.parameters()), LIMIT / 10, "inf", foreach=False)


def in_two_calls(model):
    norm = get_total_norm([grad.detach().float() for grad in gradients_of(model)], 3)
    clip_grads_with_norm_(model.parameters(), LIMIT, norm)
    return norm


def by_accelerate(model):
    """Its own method, on an accelerator that starts no process group."""
    return Accelerator._clip_grad_norm_dtensor_aware(None, list(model.parameters()), LIMIT)


def after_other_changes(model):
    """Each is right on slices, as it is to look at them."""
    for parameter in model.parameters():
        if parameter.grad is not None:
            parameter.grad = parameter.grad / 2
    assert sum(grad.norm().item() for grad in gradients_of(model)) >= 0
    for grad in gradients_of(model):
        grad.data.mul_(3)
    clip_grad_value_(model.parameters(), 0.1)
    return by_torch(model)


def clipped_steps(name, layout, clip, fsdp=None, frozen=()):
    model = models.sharded(name, layout, fsdp=fsdp).train()
    for path, parameter in model.named_parameters():
        parameter.requires_grad_(not path.startswith(frozen))
    optimizer, norms = torch.optim.SGD(model.parameters(), lr=2.0, momentum=0.9), []
    for step in range(2):
        batch = models.labelled(name, 3, seed=step)
        oslo.forward_backward(model, **batch) if layout else backward(model, batch)
        norms.append(clip(model))
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(norms), weights(model)


def clipped_in_every_way(name, layout, clips, fsdp=None):
    return [clipped_steps(name, layout, clip, fsdp) for clip in clips]


ALL_CLIPS = [by_torch, by_the_largest_element, in_two_calls, by_accelerate, after_other_changes]


@pytest.mark.parametrize(
    ("name", "layout", "fsdp", "clips"),
    [
        (GPT2, TENSOR, None, [by_torch, in_two_calls]),
        (GPT2, STAGES, None, ALL_CLIPS),
        (MIXTURE, EXPERTS, FSDP, [by_torch, by_accelerate]),
        pytest.param(MIXTURE, EXPERTS, None, ALL_CLIPS, marks=pytest.mark.slow),
        pytest.param(GPT2, Layout(1, 2, schedule="zero_bubble"), None, ALL_CLIPS, marks=pytest.mark.slow),
        pytest.param(GPT2, Layout(2, 1, context=2), None, ALL_CLIPS, marks=pytest.mark.slow),
        pytest.param(GPT2, Layout(2, 1, 2), FSDP, [by_torch, by_the_largest_element], marks=pytest.mark.slow),
        pytest.param(GPT2, Layout(1, 2, 2), FSDP, [by_accelerate, after_other_changes], marks=pytest.mark.slow),
        pytest.param(MIXTURE, Layout(1, 2, 2, expert=2), FSDP, [by_torch], marks=pytest.mark.slow),
    ],
    ids=lambda value: str(value) if isinstance(value, Layout) else "fsdp" if value == FSDP else "",
)
def test_torchs_clipping_gives_the_reference_norms_and_weights(ranks, name, layout, fsdp, clips):
    expected = clipped_in_every_way(name, None, clips)
    assert all(norms.min() > LIMIT / 10 for norms, _ in expected)
    assert_same(ranks.run(layout.size, clipped_in_every_way, name, layout, clips, fsdp), expected)


@pytest.mark.parametrize("layout", [STAGES, pytest.param(Layout(2, 2), marks=pytest.mark.slow)], ids=str)
def test_also_if_a_stage_is_frozen(ranks, layout):
    name, frozen = "LlamaForCausalLM", ("model.embed_tokens", "model.layers.0", "model.layers.1", "model.layers.2")
    results = ranks.run(layout.size, clipped_steps, name, layout, by_torch, frozen=frozen)
    expected = clipped_steps(name, None, by_torch, frozen=frozen)
    assert_same([result[1] for result in results], expected[1])
    assert_same([results[-1][0]], expected[0])


def clipped_after_calling_the_parts(layout):
    model = models.sharded(GPT2, layout).train()
    model.value_head = models.randomized(torch.nn.Linear(24, 1))
    hidden = model.transformer(**models.tokens(side="right")).last_hidden_state
    (model.lm_head(hidden).square().mean() + model.value_head(hidden).mean()).backward()
    return by_torch(model)


def test_also_after_a_call_of_the_base_model_with_a_head_of_ones_own(ranks):
    assert_same(ranks.run(2, clipped_after_calling_the_parts, TENSOR), clipped_after_calling_the_parts(None))


def from_the_base_models_output(layout, replicas):
    model = models.sharded(MIXTURE, layout).train()
    for replica in replicas or [dist.get_rank()]:
        hidden = model.model(**models.tokens(2, seed=replica, side="right")).last_hidden_state
        (model.lm_head(hidden).square().mean() / max(len(replicas), 1)).backward()
    return by_torch(model), gradients(model)


def test_expert_ranks_average_their_gradients_after_such_a_call(ranks):
    assert_same(ranks.run(2, from_the_base_models_output, EXPERTS, ()), from_the_base_models_output(None, (0, 1)))


def by_hand(model):
    norm = sum(grad.data.norm(2).item() ** 2 for grad in gradients_of(model)) ** 0.5
    for grad in gradients_of(model):
        grad.data.mul_(LIMIT / norm)


def by_hand_with_tensors(model):
    norm = torch.cat([grad.flatten() for grad in gradients_of(model)]).pow(2).sum().sqrt()
    for parameter in model.parameters():
        parameter.grad = parameter.grad * (LIMIT / norm)


def by_a_norm_of_ones_own(model):
    clip_grads_with_norm_(model.parameters(), LIMIT, torch.stack([grad.norm() for grad in gradients_of(model)]).norm())


def each_weight_by_itself(model):
    for parameter in model.parameters():
        clip_grad_norm_(parameter, LIMIT)


def on_one_rank(model):
    if dist.get_rank() == 0:
        by_torch(model)
    else:
        model(**models.tokens())


def refusals(name, layout, mistakes, fsdp=None):
    """Each mistake comes between a backward pass and a step."""
    model = models.sharded(name, layout, fsdp=fsdp).train()

    def step(mistake):
        model.zero_grad()
        oslo.forward_backward(model, **models.labelled(name, 2))
        mistake(model)
        torch.optim.SGD(model.parameters(), lr=1.0).step()

    return [error_from(step, mistake) for mistake in mistakes], weights(model)


def check_refusals(ranks, name, layout, messages, fsdp=None):
    errors, results = zip(*ranks.run(layout.size, refusals, name, layout, list(messages), fsdp), strict=True)
    for of_rank in errors:
        assert all(message in error for message, error in zip(messages.values(), of_rank, strict=True)), of_rank
    assert_same(results, weights(models.plain(name)), 0)


@pytest.mark.parametrize(("name", "layout"), [(GPT2, TENSOR), (GPT2, STAGES), (MIXTURE, EXPERTS)], ids=str)
def test_clipping_that_would_be_wrong_is_refused(ranks, name, layout):
    messages = dict.fromkeys([by_hand, by_hand_with_tensors, by_a_norm_of_ones_own], "by different factors")
    messages[on_one_rank] = "some are calling the model and others are taking the gradients' norm"
    if layout == STAGES:
        messages[each_weight_by_itself] = "all the model's parameters"
    check_refusals(ranks, name, layout, messages)


def with_dtensors_alone():
    """torch's clipping is right by itself, and returns what it always does."""
    model = models.sharded(GPT2, Layout(1, 1, 2), fsdp=FSDP).train()
    backward(model, models.labelled(GPT2, 2))
    return error_from(by_hand, model), by_torch(model).full_tensor(), gradients(model)


def test_under_fsdp_too_clipping_by_hand_is_refused(ranks):
    plain = models.plain(GPT2).train()
    backward(plain, models.labelled(GPT2, 2))
    errors, *results = zip(*ranks.run(2, with_dtensors_alone), strict=True)
    assert all("by different factors" in error for error in errors), errors
    assert_same(list(zip(*results, strict=True)), (by_torch(plain), gradients(plain)))


class Normalized(torch.optim.AdamW):
    """A known class with a `step` of its own."""

    def step(self, closure=None):
        return super().step(closure)


def step_with(make_optimizer, model):
    matrices = [parameter for parameter in model.parameters() if parameter.ndim == 2]
    make_optimizer(matrices).step(lambda: torch.ones(()))


PER_TENSOR = [torch.optim.Adafactor, torch.optim.Muon, transformers.Adafactor]
UNKNOWN = [torch.optim.LBFGS, Normalized]


@pytest.mark.parametrize(
    ("name", "layout", "fsdp", "classes"),
    [
        (GPT2, TENSOR, None, PER_TENSOR + UNKNOWN),
        (GPT2, Layout(1, 1, 2), FSDP, PER_TENSOR + UNKNOWN),
        (MIXTURE, EXPERTS, None, PER_TENSOR[:1]),
        (GPT2, STAGES, None, UNKNOWN),
    ],
    ids=["tensor ranks", "fsdp", "expert ranks", "stages"],
)
def test_an_optimizer_that_needs_more_than_a_rank_holds_is_refused(ranks, name, layout, fsdp, classes):
    messages = {functools.partial(step_with, cls): f"{cls.__name__} is not known to update each" for cls in classes}
    check_refusals(ranks, name, layout, messages, fsdp)


def declared(parameters):
    optimizer = Normalized(parameters, eps=1.0, lr=0.1)
    optimizer.is_elementwise = True
    return optimizer


def one_step(layout, make_optimizer):
    model = models.sharded("LlamaForCausalLM", layout).train()
    backward(model, models.labelled("LlamaForCausalLM"))
    make_optimizer(model.parameters()).step()
    return weights(model)


@pytest.mark.parametrize(("layout", "make_optimizer"), [(STAGES, torch.optim.Adafactor), (TENSOR, declared)])
def test_one_that_does_not_is_right(ranks, layout, make_optimizer):
    assert_same(ranks.run(2, one_step, layout, make_optimizer), one_step(None, make_optimizer))


def with_an_earlier_optimizer():
    model = models.plain(GPT2)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    backward(oslo.parallelize(model, **TENSOR.arguments).train(), models.labelled(GPT2))
    return error_from(optimizer.step)


def test_an_optimizer_from_before_sharding_is_refused(ranks):
    assert all("from before it was sharded" in error for error in ranks.run(2, with_an_earlier_optimizer))


def skipping_on_one_rank():
    model = models.sharded(GPT2, STAGES).train()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(3):
        backward(model, models.labelled(GPT2))
        if step == 0 or dist.get_rank() == 0:
            optimizer.step()


def test_a_step_that_only_some_ranks_take_stops_all_at_the_next_call(ranks):
    assert all("Only some ranks have taken" in error for error in ranks.run(2, error_from, skipping_on_one_rank))
