from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from oslo.distributed.shard import local_shards
from tests.support import models
from tests.support.compare import backward
from tests.support.kernels import Recorder
from tests.support.models import LANGUAGE_MODELS, Layout


def count_all_reduces(name, fused):
    """How many there are forward and backward, and of which sizes."""
    model = models.sharded(name, Layout(2, 1), fused).train()
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        loss = model(**models.labelled(name, rows=7, length=9)).loss
        forward = all_reduce.call_count
        loss.backward()
    sizes = {call.args[0].numel() / (7 * 9 * model.config.hidden_size) for call in all_reduce.call_args_list}
    return forward, all_reduce.call_count - forward, sizes


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_a_block_costs_two_all_reduces_of_the_hidden_states_each_way(ranks, name, fused):
    # Four blocks; the embedding adds one forward, and the head one backward.
    assert ranks.run(2, count_all_reduces, name, fused) == [(4 * 2 + 1, 4 * 2 + 1, {1})] * 2


def products_during_each_sum(name, fused):
    """How many matrix products run between the start of each backward all-reduce and the wait for it."""
    loss = models.sharded(name, Layout(2, 1), fused).train()(**models.labelled(name)).loss
    all_reduce, counts = dist.all_reduce, []

    def watched(tensor, group, async_op=False):
        work = all_reduce(tensor, group=group, async_op=async_op)
        if async_op:
            before = products()
            return mock.Mock(wait=lambda: (counts.append(products() - before), work.wait()))

    def products():
        return kernels.counts["matmul"] + operators.count

    with mock.patch.object(dist, "all_reduce", watched), Recorder() as kernels, CountsProducts() as operators:
        loss.backward()
    return counts


class CountsProducts(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += function.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_weight_gradients_are_computed_while_the_input_gradient_is_summed(ranks, name, fused):
    for counts in ranks.run(2, products_during_each_sum, name, fused):
        assert len(counts) == 4 * 2 and all(counts)


def shapes():
    model = models.sharded("GPT2LMHeadModel", Layout(2, 1))
    assert model.lm_head.weight is model.transformer.wte.weight
    assert all(type(parameter) is torch.nn.Parameter for parameter in model.parameters())
    names = ("wte.weight", "h.0.attn.c_attn.weight", "h.0.mlp.c_proj.weight", "h.0.mlp.c_proj.bias")
    return [tuple(model.transformer.get_parameter(name).shape) for name in names]


def test_shards_are_plain_uneven_tensors_under_their_own_names(ranks):
    assert ranks.run(2, shapes) == [[(51, 24), (24, 48), (19, 24), (24,)], [(50, 24), (24, 24), (18, 24), (24,)]]


def train_with_dropout(layout, fused, checkpointing):
    model = models.sharded("GPT2LMHeadModel", layout, fused, resid_pdrop=0.2, embd_pdrop=0.2, attn_pdrop=0.2).train()
    if checkpointing:
        model.gradient_checkpointing_enable()
    torch.manual_seed(dist.get_rank())
    losses = [backward(model, models.labelled("GPT2LMHeadModel")) for _ in range(2)]
    return losses, {shard.name: p.grad for p, shard in local_shards(model).items() if shard.tensor.ranges is None}


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("layout", [Layout(2, 1), Layout(2, 2), Layout(2, 1, sequence=True)], ids=str)
def test_dropout_keeps_replicated_weights_identical_however_ranks_are_seeded(ranks, layout, fused):
    results = ranks.run(layout.size, train_with_dropout, layout, fused, False)
    for first, second in zip(results[::2], results[1::2], strict=True):
        torch.testing.assert_close(first, second, rtol=0, atol=0)
    (loss, next_loss), _ = results[0]
    assert loss != next_loss
    torch.testing.assert_close(ranks.run(layout.size, train_with_dropout, layout, fused, True), results)
