"""Fused models under torch.compile."""

import pytest
import torch

from oslo.kernels.dropout import bias_dropout_add
from tests.support import models
from tests.support.compare import assert_same, backward, gradients
from tests.support.kernels import DEVICE
from tests.support.models import LANGUAGE_MODELS
from tests.support.tiers import slow_except


def step(call, model, name, length):
    model.zero_grad()
    batch = {key: value.to(DEVICE) for key, value in models.labelled(name, length=length).items()}
    return backward(call, batch | {"use_cache": False}), gradients(model)


@pytest.fixture(autouse=True)
def no_compiled_code():
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("name", "backend", "lengths"),
    [
        ("GPT2LMHeadModel", "aot_eager", (9,)),
        pytest.param("GPT2LMHeadModel", "aot_eager", (9, 6), marks=pytest.mark.slow),
        pytest.param("LlamaForCausalLM", "inductor", (9,), marks=pytest.mark.slow),
    ],
)
def test_a_compiled_model_trains_on_the_kernels(launches, name, backend, lengths):
    ours, theirs = (make(name, num_hidden_layers=1).to(DEVICE) for make in (models.drop_in, models.plain))
    compiled = torch.compile(ours.fuse(), backend=backend)
    for length in lengths:
        assert_same([step(compiled, ours, name, length)], step(theirs, theirs, name, length))
    assert launches["activation_backward"] == len(lengths)


def test_compiled_dropout_draws_a_new_mask_each_time_and_the_same_one_backward(launches):
    compiled = torch.compile(lambda x: bias_dropout_add(x, None, None, 0.5), backend="aot_eager", fullgraph=True)
    x = torch.ones(4, 64, device=DEVICE, requires_grad=True)
    first, second = compiled(x), compiled(x)
    assert not torch.equal(first, second) and torch.equal(torch.autograd.grad(first.sum(), x)[0], first)
    assert launches == {"dropout_forward": 2, "dropout_backward": 1}


@pytest.mark.slow
@pytest.mark.parametrize("name", slow_except(["LlamaForCausalLM"], LANGUAGE_MODELS))
def test_the_blocks_compile_without_a_break(launches, name):
    ours, theirs = models.drop_in(name).fuse().to(DEVICE), models.plain(name).to(DEVICE)
    ids = models.tokens()["input_ids"].to(DEVICE)
    compiled = torch.compile(ours.base_model, backend="eager", fullgraph=True)
    assert_same([compiled(ids, use_cache=False)[0]], theirs.base_model(ids, use_cache=False)[0])
    assert launches["activation_forward"] == 4
