"""A model on expert ranks: what each rank holds, how replicas with different batches keep in step, and refusals."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import oslo
from oslo.parallel import expert
from tests.support import models
from tests.support.compare import assert_same, backward, error_from, gradients, weights
from tests.support.engines import Recipe, deepspeed_engine
from tests.support.models import Layout

QWEN3 = "Qwen3MoeForCausalLM"
TWO, STAGES = Layout(1, 1, 2, expert=2), Layout(1, 2, 2, expert=2)


def held_experts():
    model = models.sharded(QWEN3, TWO)
    return len(model.model.layers[0].mlp.experts.gate_up_proj), model.mpu.get_expert_parallel_rank()


def test_five_experts_are_three_and_two(ranks):
    assert ranks.run(2, held_experts) == [(3, 0), (2, 1)]


def batch_for(replica):
    """The replicas' batches differ in their rows' length, and in their number of micro-batches."""
    return models.labelled(QWEN3, rows=5 - 3 * replica, length=9 + 4 * replica, seed=replica) | {
        "output_router_logits": True
    }


def only_experts_0_and_1(model):
    """A constant feature in the hidden states makes every token choose them."""
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 0] = 100
        for block in model.model.layers:
            block.mlp.gate.weight[:, 0] = torch.tensor([1.0, 0.9, -1, -1, -1])
    return model


def uneven_step(layout, is_idle, fused, **options):
    model = only_experts_0_and_1(models.plain(QWEN3)) if is_idle else models.plain(QWEN3)
    if layout is None:
        losses = [backward(model.train(), batch_for(replica)) for replica in range(2)]
        for parameter in model.parameters():
            parameter.grad /= 2
        return losses, gradients(model)
    oslo.parallelize(model, micro_batch_size=2, **layout.arguments, **options)
    model = model.fuse() if fused else model
    replica = model.mpu.get_data_parallel_rank()
    return replica, oslo.forward_backward(model.train(), **batch_for(replica)), gradients(model)


@pytest.mark.parametrize("layout", [TWO, STAGES], ids=str)
@pytest.mark.parametrize("is_idle", [False, True], ids=["routed", "a rank gets no token"])
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("tile_size", [None, 16])
def test_each_replica_has_its_own_loss_and_all_the_mean_gradient(ranks, layout, is_idle, fused, tile_size):
    expected_losses, expected = uneven_step(None, is_idle, fused)
    results = ranks.run(layout.size, uneven_step, layout, is_idle, fused, mlp_tile_size=tile_size)
    for replica, loss, _ in results:
        assert_same([loss], expected_losses[replica])
    assert_same([found for *_, found in results], expected)
    assert is_idle != bool(expected.values["model.layers.0.mlp.experts.down_proj"][1][3:].any())


def step_in_halves(*args, checkpointing):
    """Also returns the order in which rows of tokens began to travel, and the experts computed."""
    events, exchange, compute = [], dist.all_to_all_single, expert.AllToAllExperts._weighted_sums

    def noted_exchange(result, rows, *sizes, **options):
        events.extend(["travels"] * (rows.shape[-1] == models.config_for(QWEN3).hidden_size))
        return exchange(result, rows, *sizes, **options)

    with (
        mock.patch.object(expert, "_FEWEST_ROWS_IN_A_HALF", 0),
        mock.patch.object(dist, "all_to_all_single", noted_exchange),
        mock.patch.object(
            expert.AllToAllExperts, "_weighted_sums", lambda *a: events.append("computes") or compute(*a)
        ),
    ):
        return uneven_step(*args, offload_activations=checkpointing), events


@pytest.mark.parametrize("is_idle", [False, True], ids=["routed", "a rank gets no token"])
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_one_half_of_a_large_batch_travels_while_the_other_is_computed(ranks, is_idle, fused, checkpointing):
    results, events = zip(*ranks.run(2, step_in_halves, TWO, is_idle, fused, checkpointing=checkpointing), strict=True)
    assert_same([found for *_, found in results], uneven_step(None, is_idle, fused)[1])
    assert events[0] == events[1]
    assert events[0][:6] == ["travels", "travels", "computes", "travels", "computes", "travels"]


def scored(layout, replica=None):
    model = models.sharded(QWEN3, layout, micro_batch_size=2) if layout else models.drop_in(QWEN3)
    replica = model.mpu.get_data_parallel_rank() if layout else replica
    with torch.no_grad():
        return replica, model.token_log_probs(**models.labelled(QWEN3, rows=5 - 3 * replica))


def test_a_replica_with_fewer_micro_batches_gets_only_its_own_rows_back(ranks):
    for replica, log_probs in ranks.run(4, scored, STAGES):
        assert_same([log_probs], scored(None, replica)[1])


def generated(layout, replica=None, fused=False):
    model = models.sharded(QWEN3, layout, fused).eval()
    replica = model.mpu.get_data_parallel_rank() if layout else replica
    prompts = models.tokens(2 + replica, seed=replica, side="left")
    return replica, model.generate(**prompts, max_new_tokens=3 + 3 * replica, do_sample=False)


@pytest.mark.parametrize(("layout", "fused"), [(TWO, False), (TWO, True), (STAGES, True)], ids=str)
def test_replicas_generate_for_different_prompts_and_lengths(ranks, layout, fused):
    for replica, tokens in ranks.run(layout.size, generated, layout, fused=fused):
        assert torch.equal(tokens, generated(None, replica)[1])


def adam_step(layout, **options):
    model = models.sharded(QWEN3, layout, fsdp={"fsdp": True}).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3, **options)
    backward(model, models.labelled(QWEN3))
    optimizer.step()
    return weights(model)


@pytest.mark.parametrize("kind", ["foreach", "fused"])
def test_an_optimizer_takes_fsdps_two_meshes(ranks, kind):
    assert_same(ranks.run(4, adam_step, Layout(1, 1, 4, expert=2), **{kind: True}), adam_step(None))


def reloaded(folder, layout):
    return weights(oslo.AutoModelForCausalLM.from_pretrained_with_parallel(folder, **layout.arguments))


def save_split(folder, layout):
    models.sharded(QWEN3, layout).save_pretrained_with_parallel(folder)


def test_a_split_checkpoint_loads_at_other_layouts(ranks, tmp_path):
    ranks.run(4, save_split, tmp_path, Layout(2, 1, 2, expert=2))
    for layout in (Layout(1, 1), Layout(1, 1, 4, expert=4)):
        assert_same(ranks.run(layout.size, reloaded, tmp_path, layout), weights(models.plain(QWEN3)))


def one_replica_evaluates():
    model = models.sharded(QWEN3, TWO)
    model.train(model.mpu.get_data_parallel_rank() == 0)(**models.labelled(QWEN3))


def a_bad_token_on_one_replica():
    model = models.sharded(QWEN3, TWO)
    model(torch.tensor([[5, 1000 * model.mpu.get_data_parallel_rank()]]))


def under_deepspeed():
    deepspeed_engine(models.sharded(QWEN3, TWO), Recipe("zero1"))


def ddp_around_another_module():
    DistributedDataParallel(torch.nn.Sequential(models.sharded(QWEN3, TWO)))


@pytest.mark.parametrize(
    ("size", "mistake", "message"),
    [
        (2, one_replica_evaluates, "Call the model alike on all replicas"),
        (2, a_bad_token_on_one_replica, "input_ids contains 1000"),
        (2, under_deepspeed, "DeepSpeed would mix different experts"),
        (2, ddp_around_another_module, "would overwrite every replica's experts"),
    ],
)
def test_a_mistake_raises_on_every_rank(ranks, size, mistake, message):
    errors = ranks.run(size, error_from, mistake)
    assert all(message in error for error in errors), errors


@pytest.mark.parametrize(
    ("name", "sizes", "message"),
    [
        ("LlamaForCausalLM", {"expert_parallel_size": 2}, "has no stacked experts"),
        (QWEN3, {"expert_parallel_size": 3, "tensor_parallel_size": 2}, "more than the model's 5 experts"),
        (QWEN3, {"expert_parallel_size": 2}, "expert_parallel_size=2 needs a multiple of 2 processes"),
    ],
)
def test_layouts_that_cannot_be(name, sizes, message):
    with pytest.raises(ValueError, match=message):
        oslo.parallelize(models.plain(name), **sizes)
