"""Blocks with experts, scans, tables or attention of their own kinds, over tensor ranks against plain transformers."""

import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from transformers.models.mamba import modeling_mamba

import oslo
from oslo.distributed.shard import local_shards
from oslo.families import anatomy_of, verified
from oslo.mixers import blocks_of
from tests.parallel.tensor import unusual
from tests.quantization.support import lora, with_stock_adapter
from tests.support import models
from tests.support.compare import assert_same, backward, check, error_from, gradients
from tests.support.models import Layout

TWO = Layout(2, 1)


def step(model_type, layout, fused=False, checkpointing=False):
    model = unusual.sharded(model_type, layout, fused)
    if checkpointing:
        model.activation_checkpointing_enable()
    return backward(model, unusual.batch()), gradients(model)


@pytest.mark.parametrize("model_type", unusual.CONFIGS)
def test_loss_and_gradients(ranks, model_type):
    check(ranks, TWO, step, model_type)


@pytest.mark.sampled(every=4)
@pytest.mark.parametrize("model_type", ["dbrx", "llama4_text", "falcon_mamba", "mamba", "jamba"])
def test_with_sequence_parallelism_fused_and_replayed(ranks, model_type):
    check(ranks, Layout(2, 1, sequence=True), step, model_type, fused=True, checkpointing=True)


def shape_of(model_type, name, **options):
    block = anatomy_of(unusual.sharded(model_type, TWO, options=options)).local_blocks[-1 if "shared" in name else 0]
    return tuple(block.get_parameter(name).shape)


@pytest.mark.parametrize(
    ("model_type", "name", "shapes"),
    [
        ("dbrx", "ffn.experts.mlp.w1", [(39, 36), (26, 36)]),
        ("jetmoe", "self_attention.experts.input_linear.weight", [(3, 12, 20), (2, 12, 20)]),
        ("llama4_text", "feed_forward.experts.down_proj", [(3, 37, 36), (2, 37, 36)]),
        ("inkling_text", "mlp.shared_experts.down_proj", [(2, 36, 10)] * 2),
        ("mamba", "mixer.A_log", [(14, 5), (13, 5)]),
        ("xlnet", "rel_attn.o", [(24, 2, 8), (24, 1, 8)]),
        ("qwen4_moe_text", "ple.ple_embedding.ngram_embedding.weight", [(63, 9)] * 2),
    ],
)
def test_each_rank_holds_its_own_part(ranks, model_type, name, shapes):
    assert ranks.run(2, shape_of, model_type, name) == shapes


def saved_by_layers_and_loaded_by_channel(folder):
    model = unusual.sharded("jamba", TWO, options={"split_recurrent_layers": False})
    model.save_pretrained_with_parallel(folder)
    with verified.checking():
        again = oslo.AutoModelForCausalLM.from_pretrained_with_parallel(folder, tensor_parallel_size=2).train()
    assert [len(one.model.layers[0].mamba.D) for one in (model, again)] == [72, 36]
    return backward(again, unusual.batch()), gradients(again)


def test_a_checkpoint_with_mamba_split_by_layers_loads_by_channel(ranks, tmp_path):
    assert_same(ranks.run(2, saved_by_layers_and_loaded_by_channel, tmp_path), step("jamba", None))


MAMBA_LORA = lora(target_modules=["in_proj", "x_proj"])


def adapted_mamba():
    """With mamba_ssm installed, transformers would hand that package's kernel the weights of three layers."""
    model = oslo.get_peft_model(unusual.sharded("mamba", TWO), MAMBA_LORA).train()
    kernel = types.FunctionType((lambda *_, **__: 1 / 0).__code__, vars(modeling_mamba))
    with mock.patch.object(modeling_mamba, "mamba_inner_fn", kernel):
        return model.gather_adapter(), (backward(model, unusual.batch()), gradients(model))


def test_lora_on_mambas_inner_layer_which_no_fused_kernel_passes_by(ranks):
    starts, results = zip(*ranks.run(2, adapted_mamba), strict=True)
    reference = with_stock_adapter(unusual.plain("mamba"), starts[0], MAMBA_LORA)
    assert_same(results, (backward(reference, unusual.batch()), gradients(reference)))


def two_streams(model_type, layout):
    model = unusual.sharded(model_type, layout)
    ids = models.tokens(rows=2)["input_ids"]
    last = torch.nn.functional.one_hot(torch.full((2, 1), 8), 9).float()
    arguments = {"perm_mask": last.expand(2, 9, 9), "target_mapping": last, "token_type_ids": ids % 2}
    return backward(model, {"input_ids": ids, "labels": ids[:, -1:], **arguments}), gradients(model)


def test_xlnets_query_stream_and_segments(ranks):
    check(ranks, TWO, two_streams, "xlnet")


def with_dropout(model_type, **rates):
    model = unusual.sharded(model_type, TWO, **rates)
    torch.manual_seed(dist.get_rank())
    losses = [backward(model, unusual.batch()) for _ in range(2)]
    return losses, {shard.name: p.grad for p, shard in local_shards(model).items() if shard.tensor.ranges is None}


@pytest.mark.parametrize(
    ("model_type", "noise"),
    [("xlnet", {"dropout": 0.2}), ("reformer", {"hidden_dropout_prob": 0.2, "hash_seed": None})],
    ids=["uneven heads", "a block that seeds torch itself"],
)
def test_dropout_keeps_the_ranks_alike(ranks, model_type, noise):
    first, second = ranks.run(2, with_dropout, model_type, **noise)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert first[0][0] != first[0][1]


def test_an_mlp_that_takes_a_mean_over_its_features_is_not_divided_by_them():
    blocks = blocks_of(anatomy_of(unusual.plain("gemma3n_text")))
    counts = [branch.body.count for block in blocks for branch in block.branches if branch.body.path == "mlp"]
    assert counts == [0, 37]


def with_more_experts_for_each_token():
    model = unusual.sharded("llama4_text", TWO)
    model.model.layers[0].feed_forward.router.top_k = 3
    return error_from(model, **unusual.batch())


def test_a_dense_stack_refuses_more_experts_than_it_was_divided_for(ranks):
    for error in ranks.run(2, with_more_experts_for_each_token):
        assert "more experts than the config gave it" in error
