"""One test for each private attribute of another library, so that a change there fails here by name."""

import inspect
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.modules import module as torch_module
from transformers.core_model_loading import WeightRenaming

from oslo.compat import torch_private, transformers_private
from tests.support import models
from tests.support.ranks import in_new_process

NAME = "GPT2LMHeadModel"


@pytest.mark.parametrize("everywhere", [False, True], ids=["module", "global"])
@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"])
def test_torch_keeps_hooks_where_they_are_looked_for(kind, everywhere):
    layer = nn.Linear(1, 1)
    register = getattr(torch_module, f"register_module_{kind}") if everywhere else getattr(layer, f"register_{kind}")
    with register(print):
        assert torch_private.is_intercepted(layer)
        assert torch_private.is_output_watched(layer) == (kind != "forward_pre_hook")
    assert not torch_private.is_intercepted(layer)


def test_torch_module_parameters():
    layer = nn.Linear(1, 1, bias=False)
    weight = layer.weight
    with torch_private.substituted(layer, "weight", torch.tensor([[3.0]])):
        assert layer(torch.ones(1)) == 3
    assert layer.weight is weight


def composed_and_finished():
    """On two ranks, whose gradients are 1 and 2."""
    seen = []

    class Watching(nn.Linear):
        def named_modules(self, *args, **kwargs):
            frames = (frame.frame for frame in inspect.stack(0) if frame.function == torch_private.COMPOSING_FUNCTION)
            seen.extend(torch_private.being_composed(frame.f_locals) for frame in frames)
            return super().named_modules(*args, **kwargs)

    layer = fully_shard(Watching(1, 2, bias=False))
    compositions = {(one.name, one.module is layer, tuple(one.ranks)) for one in seen if one}
    layer.set_requires_gradient_sync(False)
    layer(torch.tensor([1.0 + dist.get_rank()])).sum().backward()
    layer.set_requires_gradient_sync(True)
    torch_private.finish_fsdp_backward(layer)
    rows = torch.ones(1, 1)
    shares_rows = torch_private.with_local_tensor(layer.weight, rows).to_local().data_ptr() == rows.data_ptr()
    return compositions, layer.weight.grad.to_local().item(), shares_rows


def test_torch_fully_shard_frame_final_callback_and_dtensor_spec(ranks):
    assert ranks.run(2, composed_and_finished) == [({("fully_shard", True, (0, 1))}, 1.5, True)] * 2


def test_transformers_from_config():
    model = transformers_private.build_on_meta(transformers.GPT2Model, models.config_for(NAME), dtype=torch.bfloat16)
    assert (model.device.type, model.dtype) == ("meta", torch.bfloat16)


def test_transformers_init_weights():
    model, norm = models.plain(NAME), nn.LayerNorm(2)
    nn.init.zeros_(norm.weight)
    transformers_private.run_initializer(model, norm)
    assert norm.weight.tolist() == [1, 1]


def test_transformers_loss_function():
    model = models.plain(NAME)
    assert not transformers_private.has_custom_loss(model)
    model.loss_function = print
    assert transformers_private.has_custom_loss(model)


def test_transformers_auto_factory():
    auto = transformers.AutoModelForCausalLM
    assert transformers_private.is_auto_model(auto) and not transformers_private.is_auto_model(transformers.AutoConfig)
    assert transformers_private.auto_model_class(auto, models.config_for(NAME)) is transformers.GPT2LMHeadModel
    assert transformers_private.auto_model_class(auto, transformers.ViTConfig()) is None


def test_transformers_keys_to_ignore_on_load_unexpected():
    assert any("attn" in pattern for pattern in transformers_private.harmless_keys(models.plain(NAME)))


def test_torch_module_modules():
    outer = nn.Sequential(nn.Sequential(inner := nn.Linear(1, 1))).eval()
    assert torch_private.child(outer, "0.0") is inner
    assert torch_private.member_tables(inner) == ({}, {"weight": inner.weight, "bias": inner.bias}, {})
    assert torch_private.member_tables(outer[0])[0] == {"0": inner}


def test_torch_forward_hook_tables_are_live():
    layer = nn.Linear(1, 1)
    tables = [*torch_private.forward_hook_tables(layer), *torch_private.forward_hook_tables()]
    registers = [layer.register_forward_pre_hook, layer.register_forward_hook]
    registers += [torch_module.register_module_forward_pre_hook, torch_module.register_module_forward_hook]
    for table, register in zip(tables, registers, strict=True):
        with register(print):
            assert list(table.values()) == [print]


def test_torch_tensor_version():
    x = torch.ones(1)
    assert torch_private.count_of_writes(x) + 1 == torch_private.count_of_writes(x.add_(1))


def timeout_of_a_new_group():
    return torch_private.group_timeout(dist.new_group(timeout=timedelta(seconds=17), backend="gloo"))


def test_torch_gloo_timeout(ranks):
    assert ranks.run(2, timeout_of_a_new_group) == [timedelta(seconds=17)] * 2


def test_transformers_output_capturing():
    model, seen = models.plain(NAME), []
    block = model.transformer.h[0]
    block.register_forward_pre_hook(lambda *_: seen.append(transformers_private.captured_outputs()))
    model(torch.tensor([[3]]), output_hidden_states=True)
    (hook,) = torch_private.forward_hook_tables(block)[1].values()
    assert seen == [{"hidden_states"}] and transformers_private.is_capturing_hook(hook)


def test_transformers_token_loop():
    parameters = list(inspect.signature(transformers.GenerationMixin._sample).parameters)
    assert parameters[1:5] == ["input_ids", "logits_processor", "stopping_criteria", "generation_config"]
    assert parameters[5:] == ["synced_gpus", "streamer", "model_kwargs"]
    model, ids = models.plain(NAME), torch.tensor([[3, 4]])
    assert transformers_private.has_stock_token_loop(type(model))
    given = {"use_cache": True, "attention_mask": torch.ones_like(ids)}
    logits, arguments = transformers_private.read_prompt(model, ids, model.generation_config, given)
    assert len(logits) == 1 and arguments["cache"].get_seq_length() == 2 and arguments["attention_mask"].shape == (1, 3)


def test_transformers_attn_implementation():
    for name in ("eager", "sdpa"):
        assert (
            transformers_private.attention_implementation(models.plain(NAME, attn_implementation=name).config) == name
        )


def test_transformers_get_logits_processor():
    seen = []
    processors = transformers_private.EditedProcessors([], lambda processor: seen.append(processor) or processor)
    models.drop_in(NAME).generate(max_new_tokens=1, no_repeat_ngram_size=2, logits_processor=processors)
    assert list(map(type, seen)) == [transformers.NoRepeatNGramLogitsProcessor]


def test_transformers_get_stopping_criteria():
    model, seen = models.drop_in(NAME), []
    model._edit_stopping_criteria = lambda criteria: seen.extend(criteria) or criteria
    model.generate(max_new_tokens=1)
    assert transformers.MaxLengthCriteria in map(type, seen)


def test_torch_tensor_base():
    weight = torch.ones(2, 3)
    assert torch_private.viewed(weight.t()) is weight and torch_private.viewed(weight) is None


@pytest.mark.parametrize(("is_zero_bubble", "chunks", "kinds"), [(False, {0, 2}, "BF"), (True, {0, 3}, "FIW")])
def test_torch_pipelining_pipeline_order(is_zero_bubble, chunks, kinds):
    first, _ = torch_private.pipeline_order(is_zero_bubble, ranks=2, micro_batches=4)
    assert first[0] == ("F", 0, 0) and {chunk for _, chunk, _ in first} == chunks
    assert {kind for kind, _, _ in first} == set(kinds)


def test_torch_grad_scaler_unscale_grads():
    weight, scaler = nn.Parameter(torch.ones(())), torch_private.SharesOverflow("cpu")
    scaler.share = lambda overflows: overflows.add_(1)
    scaler.scale(weight).backward()
    scaler.step(torch.optim.SGD([weight], lr=1))
    assert weight == 1


def test_torch_module_state_of_a_stand_in():
    norm = nn.LayerNorm(2, eps=3.0).eval()
    with norm.register_forward_hook(lambda *_: 0):
        twin = torch_private.stand_in(norm, nn.LayerNorm, weight=torch.full((2,), 2.0), bias=torch.zeros(2))
        assert twin.training and twin(torch.tensor([-1.0, 1.0])).tolist() == [-1, 1]


def operators_of_a_fake_all_reduce():
    seen = []

    class Watcher(torch_private.WatchesOperators):
        def run(self, operator, args, kwargs):
            seen.append((operator.namespace, torch_private.group_among(args).size()))
            return operator(*args, **kwargs)

    torch_private.start_fake_world(3, 1024)
    value = torch.ones(1)
    with Watcher():
        torch.distributed.all_reduce(value)
    return seen


def test_torch_fake_process_group_and_dispatch_mode():
    assert in_new_process(operators_of_a_fake_all_reduce) == [("c10d", 1024)]


def test_transformers_is_expert_parallel():
    config = transformers.MixtralConfig(hidden_size=8, intermediate_size=8, num_local_experts=2, num_hidden_layers=1)
    experts = transformers.MixtralModel(config.from_dict(config.to_dict() | {"head_dim": 2, "vocab_size": 3}))
    experts = experts.layers[0].mlp.experts
    assert transformers_private.is_expert_stack(experts) and not transformers_private.is_expert_stack(nn.Linear(1, 1))
    transformers_private.skip_experts_beyond_the_last(experts)
    y = experts(torch.ones(2, 8), torch.tensor([[1], [2]]), torch.ones(2, 1))
    assert y[0].any() and not y[1].any()


def test_transformers_get_dtype_plan():
    model = transformers_private.build_on_meta(transformers.T5Model, transformers.T5Config(num_layers=1))
    assert transformers_private.dtypes_by_pattern(model, torch.float16) == {"wo": torch.float32}


@pytest.mark.parametrize(("chosen", "shown"), [("sdpa", "other"), ("eager", "eager")])
def test_transformers_attn_implementation_through_a_view(chosen, shown):
    view = transformers_private.SwitchedAttention(
        models.plain(NAME, attn_implementation=chosen).config, replacement="other"
    )
    assert transformers_private.attention_implementation(view) == shown


def test_transformers_keys_to_ignore_on_save():
    config = transformers.MarianConfig(encoder_layers=1, decoder_layers=1)
    model = transformers_private.build_on_meta(transformers.MarianMTModel, config)
    assert "model.encoder.embed_positions.weight" in transformers_private.keys_left_out_of_saves(model)


def test_transformers_get_tied_weight_keys():
    is_copy = transformers_private.is_tied_copy(models.plain(NAME))
    assert is_copy("lm_head.weight") and not is_copy("transformer.wte.weight")


def test_transformers_weight_conversions(tmp_path):
    model = models.plain(NAME)
    assert transformers_private.used_conversions(model) is None
    transformers_private.set_used_conversions(model, [WeightRenaming("ln_f.gamma", "ln_f.weight")])
    model.save_pretrained(tmp_path)
    assert "transformer.ln_f.gamma" in load_file(tmp_path / "model.safetensors")
    assert transformers_private.used_conversions(type(model).from_pretrained(tmp_path)) == []
