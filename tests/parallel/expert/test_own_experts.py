"""Experts that a model stacks in a way of its own, on expert ranks, against plain transformers."""

import pytest
import torch

import oslo
from oslo.families import anatomy_of, verified
from tests.parallel.tensor import unusual
from tests.support.compare import assert_same, backward, gradients
from tests.support.models import Layout
from tests.support.tiers import slow_except

EXPERTS = Layout(1, 1, 2, expert=2)
STACKS = ["dbrx", "jetmoe", "llama4_text"]


def model_for(model_type, is_idle):
    """If a rank is to be idle, a constant feature in the hidden states makes every token choose experts 0 and 1."""
    model = unusual.plain(model_type)
    routers = [weight for name, weight in model.named_parameters() if "router" in name]
    with torch.no_grad():
        for weight in routers if is_idle else ():
            weight[:, 0] = torch.tensor([1.0, 0.9, -1, -1, -1])
            model.get_input_embeddings().weight[:, 0] = 10
    return model


def batch_for(replica):
    return unusual.batch(seed=replica, rows=3 - replica)


def reference(model_type, is_idle, replicas):
    model = model_for(model_type, is_idle)
    losses = [backward(model, batch_for(replica)) for replica in range(replicas)]
    for parameter in model.parameters():
        parameter.grad /= replicas
    stacks = [weight for name, weight in anatomy_of(model).local_blocks[0].named_parameters() if ".experts." in name]
    last_expert = max(stacks, key=torch.numel).grad[-1]
    assert bool(last_expert.any()) != is_idle
    return losses, gradients(model)


def step(model_type, is_idle, layout, fsdp):
    with verified.checking():
        model = oslo.parallelize(model_for(model_type, is_idle), fsdp=fsdp, **layout.arguments)
    replica = model.mpu.get_data_parallel_rank()
    return replica, oslo.forward_backward(model, **batch_for(replica)), gradients(model)


def compare(ranks, model_type, is_idle, layout, fsdp=False):
    losses, expected = reference(model_type, is_idle, layout.data)
    results = ranks.run(layout.size, step, model_type, is_idle, layout, fsdp)
    for replica, loss, _ in results:
        assert_same([loss], losses[replica])
    assert_same([found for _, _, found in results], expected)


@pytest.mark.parametrize("model_type", STACKS)
@pytest.mark.parametrize(
    ("layout", "is_idle"),
    [(EXPERTS, False), (EXPERTS, True), (Layout(2, 1), True)],
    ids=["expert ranks", "an idle expert rank", "an idle tensor rank"],
)
def test_each_replica_has_its_own_loss_and_all_the_mean_gradient(ranks, model_type, layout, is_idle):
    compare(ranks, model_type, is_idle, layout)


@pytest.mark.parametrize("model_type", slow_except(["llama4_text"], STACKS))
def test_beside_tensor_ranks_under_fsdp(ranks, model_type):
    compare(ranks, model_type, False, Layout(2, 1, 2, expert=2), fsdp=True)
