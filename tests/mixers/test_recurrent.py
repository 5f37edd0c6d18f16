"""Delta nets, Mamba-2 and short convolutions: how they are found, divided, packed, fused and decoded."""

import sys
import types
import warnings
from unittest import mock

import pytest
import torch
import transformers

import oslo
from oslo.compat.transformers_private import build_on_meta
from oslo.families import anatomy_of
from oslo.families.block import State
from oslo.fusion.block import FusedBlock
from oslo.mixers import blocks_of
from oslo.parallel.pipeline.split import balanced_split
from tests.fusion.families import twin
from tests.fusion.test_fuse import doubled
from tests.mixers import hybrids
from tests.quantization.support import lora, with_stock_adapter
from tests.support import models
from tests.support.compare import assert_same, backward, error_from, gradients

pytestmark = pytest.mark.filterwarnings("ignore:Fused modules are using PyTorch")

QWEN, NEMOTRON, GRANITE = "qwen3_5_moe_text", "nemotron_h", "granitemoehybrid"
KERNELS = {QWEN: "delta_rule", NEMOTRON: "selective_scan", GRANITE: "selective_scan", "kimi_linear": "delta_rule"}


def recurrent_modules(model):
    blocks = blocks_of(anatomy_of(model))
    return [block.module_of(mixer) for block in blocks for mixer in block.mixers if mixer.state != State.BY_TOKEN]


@pytest.mark.parametrize(
    ("model_type", "kind", "heads", "groups"),
    [("qwen3_5_text", "DeltaNet", 32, 16), ("nemotron_h", "Mamba2", 128, 8), ("kimi_linear", "Kda", 32, 32)],
)
def test_a_full_size_mixer_is_found_without_weights(model_type, kind, heads, groups):
    config = transformers.AutoConfig.for_model(model_type)
    model = build_on_meta(transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], config)
    (mixer,) = blocks_of(anatomy_of(model))[0].mixers
    assert (type(mixer).__name__, mixer.count, mixer.groups) == (kind, heads, groups)


@pytest.mark.parametrize("model_type", hybrids.MAIN)
def test_its_blocks_are_fused_whole_and_run_the_kernels(launches, model_type):
    theirs = hybrids.plain(model_type)
    ours = twin(theirs).fuse()
    assert all(isinstance(block, FusedBlock) for block in anatomy_of(ours).local_blocks)
    batch = hybrids.batch(is_packed=False)
    assert_same([(backward(ours, batch), gradients(ours))], (backward(theirs, batch), gradients(theirs)))
    assert launches["causal_conv_backward"]
    if model_type in KERNELS:
        assert launches[f"{KERNELS[model_type]}_backward"] == launches["gated_norm_backward"] > 0


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("model_type", hybrids.MAIN)
@torch.no_grad()
def test_no_document_changes_another_by_a_bit(model_type, fused):
    model = twin(hybrids.plain(model_type, num_hidden_layers=1, layer_types=[first_kind(model_type)])).fuse().eval()
    if not fused:
        model.unfuse()
    (mixer,) = recurrent_modules(model)
    outputs = []
    mixer.register_forward_hook(lambda _, __, output: outputs.append(output))
    batch = hybrids.batch(is_packed=True)
    model.model(input_ids=batch["input_ids"], position_ids=batch["position_ids"], use_cache=False)
    batch["input_ids"][0, :3] = 7  # its first two documents
    model.model(input_ids=batch["input_ids"], position_ids=batch["position_ids"], use_cache=False)
    first, second = (output[0] for output in outputs)
    assert not torch.equal(first[:3], second[:3])
    torch.testing.assert_close(first[3:], second[3:], rtol=0, atol=0 if fused else 1e-6)


def first_kind(model_type):
    return "conv" if model_type == "lfm2_moe" else "linear_attention"


@pytest.mark.parametrize("model_type", [QWEN, NEMOTRON])
@pytest.mark.parametrize("lengths", [[5, 1, 9], [7]], ids=["packed", "one document"])
@torch.no_grad()
def test_a_collators_other_marks_of_documents_are_taken(model_type, lengths):
    theirs = hybrids.plain(model_type).eval()
    rows = [list(range(3, 3 + length)) for length in lengths]
    collator = transformers.DataCollatorWithFlattening(return_seq_idx=True, return_flash_attn_kwargs=True)
    batch = collator([{"input_ids": row} for row in rows])
    expected = torch.cat([theirs(torch.tensor([row])).logits for row in rows], dim=1)
    assert_same([twin(theirs).fuse().eval()(**batch).logits], expected)


def test_documents_that_the_positions_do_not_mark_are_refused():
    model = twin(hybrids.plain(QWEN)).fuse()
    with pytest.raises(ValueError, match="marks other documents"):
        model(torch.arange(3, 7)[None], seq_idx=torch.tensor([[0, 0, 1, 1]]))


def decoded(model_type, tensor_ranks, fused):
    """Greedy, beam and assisted decoding, and how much of a mixer's weights and state this rank holds."""
    model = hybrids.plain(model_type).eval()
    if tensor_ranks:
        oslo.parallelize(model, tensor_parallel_size=tensor_ranks)
    if fused:
        model.fuse()
    options = {"max_new_tokens": 5, "min_new_tokens": 5, "do_sample": False, "return_dict_in_generate": True}
    prompts = models.tokens(3, 6, side="left")
    repeating = torch.tensor([[5, 6, 7, 8, 5, 6, 7, 8, 5, 6]])
    with warnings.catch_warnings(action="ignore"):  # that the native decoding step does not take these blocks
        greedy = model.generate(**prompts, **options, output_logits=True)
        beams = model.generate(**prompts, **options, num_beams=2).sequences
        assisted = model.generate(repeating, **options, prompt_lookup_num_tokens=3).sequences
    layer = greedy.cache.layers[0]
    states = [state for state in (layer.conv_states[0], layer.recurrent_states[0]) if state is not None]
    held = [sum(map(torch.numel, tensors)) for tensors in (recurrent_modules(model)[0].parameters(), states)]
    return (torch.stack(greedy.logits), beams, assisted), torch.tensor(held)


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("model_type", hybrids.EVERY)
def test_tensor_ranks_decode_alike_and_divide_the_weights_and_the_state(ranks, model_type, fused):
    expected, whole = decoded(model_type, None, False)
    results, held = zip(*ranks.run(2, decoded, model_type, 2, fused), strict=True)
    assert_same(results, expected)
    weights, state = sum(held) / whole
    assert state == 1 and 1 <= weights < (1.1 if "linear" in model_type else 1.03)  # KDA's low-rank layers stay whole


def all_reduces_in_a_mixer():
    model = oslo.parallelize(hybrids.plain(QWEN), tensor_parallel_size=2)
    x = torch.ones(1, 5, model.config.hidden_size, requires_grad=True)
    sizes = []
    all_reduce = torch.distributed.all_reduce

    def counted(tensor, *args, **kwargs):
        sizes.append(tensor.numel())
        return all_reduce(tensor, *args, **kwargs)

    with mock.patch("torch.distributed.all_reduce", counted):
        recurrent_modules(model)[0](x).sum().backward()
    return sorted(sizes), x.numel(), model.config.linear_value_head_dim


def test_a_mixer_has_one_all_reduce_each_way_and_one_for_its_shared_norm(ranks):
    for sizes, hidden, norm in ranks.run(2, all_reduces_in_a_mixer):
        assert sizes == [norm, hidden, hidden]


def saved_by_layers_and_loaded_by_head(folder):
    model = oslo.parallelize(hybrids.plain(GRANITE), tensor_parallel_size=2, split_recurrent_layers=False)
    assert recurrent_modules(model)[0].division is None
    model.save_pretrained_with_parallel(folder)
    again = oslo.AutoModelForCausalLM.from_pretrained_with_parallel(folder, tensor_parallel_size=2).train()
    assert recurrent_modules(again)[0].division is not None
    return [backward(one, hybrids.batch(is_packed=True)) for one in (model, again)]


def test_a_checkpoint_that_is_split_by_layers_loads_by_head(ranks, tmp_path):
    expected = hybrids.reference_loss(hybrids.plain(GRANITE), hybrids.batch(is_packed=True)).detach()
    assert_same(ranks.run(2, saved_by_layers_and_loaded_by_head, tmp_path), [expected, expected])


@pytest.mark.parametrize("model_type", [QWEN, "kimi_linear"])
def test_a_hook_on_any_module_of_a_mixer_takes_effect(model_type):
    theirs = hybrids.plain(model_type)
    ours = twin(theirs).fuse()
    batch = models.labelled("LlamaForCausalLM")
    for path, _ in recurrent_modules(theirs)[0].named_modules():
        hooks = [recurrent_modules(one)[0].get_submodule(path).register_forward_hook(doubled) for one in (ours, theirs)]
        assert_same([ours(**batch).loss], theirs(**batch).loss, where=path)
        for hook in hooks:
            hook.remove()


def test_a_changed_mixer_runs_its_own_code_and_is_refused_packed_documents():
    theirs = hybrids.plain(NEMOTRON)
    ours = twin(theirs).fuse()
    for model in (ours, theirs):
        recurrent_modules(model)[0].time_step_limit = (0.0, 0.3)
    batch = hybrids.batch(is_packed=False)
    assert_same([ours(**batch).loss], theirs(**batch).loss)
    with pytest.raises(ValueError, match="time_step_limit changed"):
        ours(**hybrids.batch(is_packed=True))
    packed = hybrids.batch(is_packed=True)
    assert_same([ours.fuse()(**packed).loss], hybrids.reference_loss(theirs, packed))


def test_a_mixer_with_another_recurrence_is_not_taken_for_a_known_one():
    ours = twin(hybrids.plain(QWEN))
    ours.model.layers[2].linear_attn.activation = "gelu"
    assert len(recurrent_modules(ours)) == 2
    with pytest.raises(ValueError, match="carries a state along the row"):
        ours.fuse()(**hybrids.batch(is_packed=True))


def with_mamba_ssm(tensor_ranks):
    """transformers hands that package's kernel the last layer's weight, and returns whatever it gives."""
    model = oslo.parallelize(hybrids.plain(GRANITE), tensor_parallel_size=tensor_ranks)
    model = oslo.get_peft_model(model, lora(target_modules=["out_proj"])).train()
    start = model.gather_adapter()
    code = sys.modules[type(model.get_base_model()).__module__]
    kernel = types.FunctionType((lambda *_, **__: 1 / 0).__code__, vars(code))  # no patch: transformers has chosen it
    with mock.patch.object(code, "mamba2_split_conv1d_scan_combined", kernel):
        return start, backward(model, hybrids.batch(is_packed=False) | {"use_cache": False})


@pytest.mark.parametrize("tensor_ranks", [1, 2])
def test_an_installed_mamba_ssm_passes_by_neither_lora_nor_a_split(ranks, tensor_ranks):
    starts, losses = zip(*ranks.run(tensor_ranks, with_mamba_ssm, tensor_ranks), strict=True)
    reference = with_stock_adapter(hybrids.plain(GRANITE), starts[0], lora(target_modules=["out_proj"]))
    assert_same(losses, reference(**hybrids.batch(is_packed=False)).loss.detach())


def test_more_context_ranks_than_heads_are_refused(ranks):
    sizes = {"linear_num_key_heads": 1, "linear_num_value_heads": 1}
    errors = ranks.run(2, error_from, oslo.parallelize, hybrids.plain(QWEN, **sizes), context_parallel_size=2)
    assert all("more than the 1 heads" in error for error in errors), errors


def test_stages_are_balanced_by_what_a_token_costs():
    """The experts are most of the parameters, but a token meets two of the 64."""
    kinds = ["moe", "moe", "linear_attention", "linear_attention"]
    sizes = {"layer_types": kinds, "n_routed_experts": 64, "vocab_size": 4, "mamba_num_heads": 18}
    assert balanced_split(anatomy_of(hybrids.plain(NEMOTRON, **sizes)), 2) == [3, 1]
