"""Latent, indexed and compressed attention, and Gemma 4's: how they are found, divided, packed and fused."""

import warnings
from unittest import mock

import pytest
import torch
import transformers

import oslo
from oslo.compat.transformers_private import build_on_meta
from oslo.families import anatomy_of
from oslo.fusion.block import FusedBlock
from oslo.mixers import blocks_of, spans
from oslo.mixers.attention.shared import SharedHeads
from oslo.mixers.attention.written import FusedWritten
from oslo.training import Trainer
from oslo.verification.check import coverage
from tests.fusion.families import generated_logits, twin
from tests.fusion.test_fuse import doubled
from tests.mixers import hybrids, sparse
from tests.mixers.test_training import trained
from tests.quantization.support import lora, with_stock_adapter
from tests.support import models
from tests.support.compare import assert_same, backward, error_from, gradients
from tests.support.engines import sgd, start_deepspeed
from tests.support.models import Layout
from tests.support.training import config_for, records, zero

pytestmark = pytest.mark.filterwarnings("ignore:Fused modules are using PyTorch")

TENSOR, CONTEXT = Layout(2, 1), Layout(1, 1, context=2)


def batch_of(kind):
    return hybrids.batch(is_packed=kind == "packed") | {"use_cache": False}


def expected_step(model, kind):
    loss = hybrids.reference_loss(model, batch_of(kind))
    loss.backward()
    return loss.detach(), trained(model, gradients)


def attention_modules(model):
    return [block.self_attn for block in anatomy_of(model).local_blocks if hasattr(block, "self_attn")]


@pytest.mark.sampled(every=4)
@pytest.mark.parametrize("name", sparse.EVERY)
def test_whole_blocks_run_on_the_kernels_and_equal_transformers(launches, name):
    theirs = sparse.plain(name)
    assert coverage(theirs).obstacle is None
    ours = twin(theirs).fuse()
    expected = expected_step(theirs, "padded"), generated_logits(theirs)
    blocks = anatomy_of(ours).local_blocks
    softmaxes = [module for module in ours.modules() if isinstance(module, FusedWritten)]
    assert softmaxes and all(isinstance(block, FusedBlock) for block in blocks)
    with (
        mock.patch.object(blocks[0].assumptions.cls, "forward", side_effect=AssertionError),
        mock.patch.object(softmaxes[0].assumptions.cls, "forward", side_effect=AssertionError),
        mock.patch("oslo.modeling.mixin.refuse_late_patch"),
    ):
        step = backward(ours, batch_of("padded")), gradients(ours)
        assert launches["attention_backward"] == len(softmaxes)
        assert_same([(step, generated_logits(ours))], expected)


def test_the_native_step_declines_compressed_attention():
    with pytest.raises(ValueError, match="has no kernel for one token"):
        twin(sparse.plain("compressed")).fuse(weights="int8")


@pytest.mark.sampled(every=5)
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("name", sparse.EVERY)
def test_packed_documents_give_what_each_gives_alone(name, fused):
    theirs = sparse.plain(name)
    ours = twin(theirs).fuse() if fused else twin(theirs).fuse().unfuse()
    with mock.patch.object(spans, "TILE", 16):
        assert_same([(backward(ours, batch_of("packed")), gradients(ours))], expected_step(theirs, "packed"))


@pytest.mark.slow
@torch.no_grad()
def test_a_compiled_model_keeps_documents_apart():
    theirs = sparse.plain("means").eval()  # which has a delta net too
    compiled = torch.compile(twin(theirs).fuse().eval(), backend="eager")
    batch = batch_of("packed")
    assert_same([compiled(**batch).loss], hybrids.reference_loss(theirs, batch))


def step_on_ranks(name, layout, kind, fused, implementation=None):
    model = sparse.plain(name)
    if implementation:
        model.set_attn_implementation(implementation)
    oslo.parallelize(model, **layout.arguments)
    if fused:
        model.fuse().activation_checkpointing_enable({"use_reentrant": False})
        assert all(isinstance(block, FusedBlock) for block in anatomy_of(model).local_blocks)
    with mock.patch.object(spans, "TILE", 16):
        return backward(model, batch_of(kind)), gradients(model)


@pytest.mark.sampled(every=27)
@pytest.mark.parametrize(("kind", "fused"), [("padded", False), ("packed", True), ("packed", False), ("padded", True)])
@pytest.mark.parametrize("layout", [TENSOR, CONTEXT], ids=str)
@pytest.mark.parametrize("name", sparse.EVERY)
def test_on_tensor_ranks_and_context_ranks(ranks, name, layout, kind, fused):
    assert_same(ranks.run(2, step_on_ranks, name, layout, kind, fused), expected_step(sparse.plain(name), kind))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["shared indices", "ngrams", "compressed", "shared keys"])
def test_on_both_at_once(ranks, name):
    results = ranks.run(4, step_on_ranks, name, Layout(2, 1, context=2), "packed", True)
    assert_same(results, expected_step(sparse.plain(name), "packed"))


@pytest.mark.slow
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("name", ["shared indices", "means"])
def test_eager_attention_on_context_ranks(ranks, name, fused):
    theirs = sparse.plain(name)
    theirs.set_attn_implementation("eager")
    results = ranks.run(2, step_on_ranks, name, CONTEXT, "padded", fused, "eager")
    assert_same(results, expected_step(theirs, "padded"))


@pytest.mark.slow
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("name", ["shared indices", "keys as values"])
def test_sequence_parallelism(ranks, name, fused):
    results = ranks.run(2, step_on_ranks, name, Layout(2, 1, sequence=True), "packed", fused)
    assert_same(results, expected_step(sparse.plain(name), "packed"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["compressed", "shared keys"])
def test_sequence_parallelism_is_refused_where_a_block_has_other_layers(ranks, name):
    errors = ranks.run(2, error_from, step_on_ranks, name, Layout(2, 1, sequence=True), "padded", False)
    assert all("sequence_parallel does not cover" in error for error in errors), errors


def generated_and_held(name, fused):
    model = oslo.parallelize(sparse.plain(name), tensor_parallel_size=2)
    (mixer,) = blocks_of(anatomy_of(model))[-1].mixers
    held = attention_modules(model)[-1].get_submodule(mixer.row).weight.shape[1]
    return generated_logits(model.fuse() if fused else model), held


@pytest.mark.sampled(every=22)
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("name", sparse.EVERY)
def test_tensor_ranks_divide_the_heads_and_decode_alike(ranks, name, fused):
    theirs = sparse.plain(name)
    logits, held = zip(*ranks.run(2, generated_and_held, name, fused), strict=True)
    assert_same(logits, generated_logits(theirs))
    (mixer,) = blocks_of(anatomy_of(theirs))[-1].mixers
    assert sum(held) == attention_modules(theirs)[-1].get_submodule(mixer.row).in_features


def saved_by_layers_and_loaded_by_head(name, folder):
    model = oslo.parallelize(sparse.plain(name), tensor_parallel_size=2, split_shared_attention=False)
    model.save_pretrained_with_parallel(folder)
    again = oslo.AutoModelForCausalLM.from_pretrained_with_parallel(folder, tensor_parallel_size=2).train()
    assert [isinstance(attention_modules(one)[-1], SharedHeads) for one in (model, again)] == [False, True]
    return [backward(one, batch_of("packed")) for one in (model, again)]


@pytest.mark.sampled(every=4)
@pytest.mark.parametrize("name", ["shared indices", "means", "shared keys", "compressed"])
def test_a_checkpoint_that_is_split_by_layers_loads_by_head(ranks, tmp_path, name):
    expected, _ = expected_step(sparse.plain(name), "packed")
    assert_same(ranks.run(2, saved_by_layers_and_loaded_by_head, name, tmp_path), [expected, expected])


def resumed_under_deepspeed(folder, by_head, steps, resume=None):
    model = oslo.parallelize(sparse.plain("shared keys"), tensor_parallel_size=2, split_shared_attention=by_head)
    config = config_for(TENSOR, folder, max_steps=steps, save_per_n_steps=1, ds_config=zero(1))
    return Trainer(model, config, records()).train(resume).step


@pytest.mark.slow
def test_deepspeeds_state_that_is_cut_by_layer_names_the_option_that_resumes_it(ranks, tmp_path):
    ranks.run(2, resumed_under_deepspeed, tmp_path, False, 1)
    errors = ranks.run(2, error_from, resumed_under_deepspeed, tmp_path, True, 2, True)
    assert all("split_shared_attention: false" in error for error in errors), errors
    assert ranks.run(2, resumed_under_deepspeed, tmp_path, False, 2, True) == [2, 2]


def step_of_replicas(name, engine):
    """The second replica's rows have fewer documents, so a module that ran for each would leave the first waiting."""
    model = oslo.parallelize(sparse.plain(name), fsdp=engine == "fsdp").fuse()
    batch = batch_of(("packed", "padded")[model.mpu.data.rank])
    if engine == "fsdp":
        return oslo.forward_backward(model, **batch), None
    wrapped = start_deepspeed(model, sgd, {"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}})
    return oslo.forward_backward(wrapped, **batch), wrapped.step()


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["fsdp", "zero3"])
@pytest.mark.parametrize("name", ["pooled", "ngrams", "compressed"])
def test_replicas_with_other_documents(ranks, name, engine):
    losses, _ = zip(*ranks.run(2, step_of_replicas, name, engine), strict=True)
    assert_same([losses], [expected_step(sparse.plain(name), kind)[0] for kind in ("packed", "padded")])


@pytest.mark.sampled(every=4)
@pytest.mark.parametrize("name", ["latent", "shared indices", "shared keys", "compressed"])
@torch.no_grad()
def test_eager_attention_returns_its_weights_when_asked(name):
    theirs = sparse.plain(name).eval()
    theirs.set_attn_implementation("eager")
    ours = twin(theirs).fuse().eval()
    batch = models.tokens(side="right") | {"output_attentions": True}
    assert_same([ours(**batch).attentions], theirs(**batch).attentions)


@pytest.mark.slow
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", sparse.EVERY)
def test_in_bf16(name, autocast):
    theirs = sparse.plain(name).to(torch.float32 if autocast else torch.bfloat16)
    ours = twin(theirs).to(theirs.dtype).fuse()
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        loss = ours(**batch_of("packed")).loss
        expected = hybrids.reference_loss(theirs, batch_of("packed"))
    loss.backward()
    torch.testing.assert_close(loss.float(), expected.float(), rtol=1e-2, atol=0)
    assert all(one.grad is None or one.grad.isfinite().all() for one in ours.parameters())


ADAPTER = lora(target_modules=r".*\.layers\..*\.([qkvo]_proj|q_[ab]_proj|kv_\w*proj\w*|o_b_proj|per_layer_\w+)")


def step_with_adapter(name, layout, fused):
    model = oslo.parallelize(sparse.plain(name), **layout.arguments)
    model = oslo.get_peft_model(model.fuse() if fused else model, ADAPTER).train()
    return model.gather_adapter(), (backward(model, batch_of("packed")), trained(model, gradients))


@pytest.mark.sampled(every=12)
@pytest.mark.parametrize(("layout", "fused"), [(TENSOR, False), (CONTEXT, True), (TENSOR, True)], ids=str)
@pytest.mark.parametrize("name", ["shared indices", "ngrams", "shared keys", "compressed"])
def test_lora(ranks, name, layout, fused):
    starts, results = zip(*ranks.run(2, step_with_adapter, name, layout, fused), strict=True)
    assert_same(results, expected_step(with_stock_adapter(sparse.plain(name), starts[0], ADAPTER).train(), "packed"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["shared indices", "compressed", "experts beside"])
def test_a_hook_on_any_module_of_a_block_takes_effect(name):
    theirs = sparse.plain(name)
    ours = twin(theirs).fuse()
    batch = models.labelled("LlamaForCausalLM")
    blocks = [anatomy_of(model).local_blocks[1] for model in (ours, theirs)]
    for path, _ in blocks[1].named_modules():
        if path.endswith("indexer"):  # whose result is no number to double
            continue
        hooks = [block.get_submodule(path).register_forward_hook(doubled) for block in blocks]
        assert_same([ours(**batch).loss], theirs(**batch).loss, where=path)
        for hook in hooks:
            hook.remove()


def test_an_indexer_that_is_changed_or_unknown_is_refused_packed_documents():
    model = twin(sparse.plain("indexed")).fuse()
    indexer = model.model.layers[1].self_attn.indexer
    indexer.softmax_scale = -1.0
    with pytest.raises(ValueError, match="softmax_scale changed"):
        model(**batch_of("packed"))

    model = twin(sparse.plain("indexed"))
    model.model.layers[1].self_attn.indexer.register_parameter("gain", torch.nn.Parameter(torch.ones(1)))
    with pytest.raises(ValueError, match="Indexer carries a state along the row"):
        model.fuse()(**batch_of("packed"))


@pytest.mark.parametrize("name", ["indexed", "ngrams", "compressed"])
@torch.no_grad()
def test_a_collators_other_marks_of_documents_are_taken(name):
    theirs = sparse.plain(name).eval()
    rows = [list(range(3, 3 + length)) for length in (11, 1, 9)]
    collator = transformers.DataCollatorWithFlattening(return_seq_idx=True, return_flash_attn_kwargs=True)
    expected = torch.cat([theirs(torch.tensor([row])).logits for row in rows], dim=1)
    assert_same([twin(theirs).fuse().eval()(**collator([{"input_ids": row} for row in rows])).logits], expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "kinds"),
    [
        ("deepseek_v4", {"CompressedAttention"}),
        ("glm_moe_dsa", {"IndexedLatentAttention"}),
        ("qwen4_text", {"DeltaNet", "IndexedAttention"}),
        ("gemma4_text", {"NormedAttention"}),
    ],
)
def test_full_size_blocks_are_described_without_weights(model_type, kinds):
    config = transformers.AutoConfig.for_model(model_type)
    with warnings.catch_warnings(action="ignore"):
        blocks = blocks_of(anatomy_of(build_on_meta(transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], config)))
    assert {type(mixer).__name__ for block in blocks for mixer in block.mixers} == kinds
    assert {block.obstacle for block in blocks} == {None}
