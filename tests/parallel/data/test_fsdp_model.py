"""What else a model under FSDP2 does: loading, generating, adapters, loss scaling, and what it refuses."""

import copy

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import oslo
from tests.adapters.test_adapters import P_TUNING, answers, lora, train
from tests.support import models
from tests.support.compare import assert_same, error_from, gradients, weights
from tests.support.engines import Recipe, deepspeed_engine
from tests.support.kernels import ARE_BUILT, Recorder
from tests.support.models import Layout
from tests.support.reads import counting_reads

GPT2, LLAMA = "GPT2LMHeadModel", "LlamaForCausalLM"
FSDP = {"fsdp": True}
REPLICAS, TENSOR, STAGES = Layout(1, 1, 2), Layout(2, 1, 2), Layout(1, 2, 2)
layouts = pytest.mark.parametrize("layout", [REPLICAS, TENSOR, STAGES], ids=str)


def load(layout, folder, **options):
    return oslo.GPT2LMHeadModel.from_pretrained_with_parallel(folder, fsdp=True, **layout.arguments, **options)


def loaded_while_counting(layout, folder):
    with counting_reads() as sizes:
        model = load(layout, folder)
    held = sum(parameter.to_local().numel() for parameter in model.parameters())
    return sum(sizes), held, weights(model)


@layouts
def test_a_rank_reads_only_the_rows_that_it_keeps(ranks, tmp_path, layout):
    whole = models.plain(GPT2)
    whole.save_pretrained(tmp_path)
    read, held, results = zip(*ranks.run(layout.size, loaded_while_counting, layout, tmp_path), strict=True)
    assert read == held
    assert max(held) < 1.4 * whole.num_parameters() / layout.size
    assert_same(results, weights(whole))


def with_new_rows(layout, folder, options):
    loader = oslo.GPT2LMHeadModel.from_pretrained_with_parallel
    model = loader(folder, resize_token_embeddings=110, seed=3, **layout.arguments, **options)
    with torch.no_grad():
        return model(**models.tokens(side="right")).logits


def from_a_config(layout, options):
    model = oslo.GPT2LMHeadModel.from_config_with_parallel(
        models.config_for(GPT2), seed=3, **layout.arguments, **options
    )
    with torch.no_grad():
        return model.eval()(**models.tokens(side="right")).logits


def test_new_weights_are_those_that_the_seed_gives_without_fsdp(ranks, tmp_path):
    models.plain(GPT2).save_pretrained(tmp_path)
    alone = Layout(1, 1)
    assert_same(
        ranks.run(4, with_new_rows, TENSOR, tmp_path, FSDP), ranks.run(1, with_new_rows, alone, tmp_path, {})[0]
    )
    assert_same(ranks.run(4, from_a_config, STAGES, FSDP), ranks.run(1, from_a_config, alone, {})[0])


def prompt_of(replica):
    """The replicas have different prompts, and end after different numbers of tokens."""
    return {**models.tokens(2 + replica, 6, seed=replica, side="left"), "max_new_tokens": 3 + 4 * replica}


def generated(layout, fused):
    model = models.sharded(LLAMA, layout, fused, fsdp=FSDP).eval()
    replica = model.mpu.get_data_parallel_rank()
    return replica, [model.generate(**prompt_of(replica)), model.generate(**prompt_of(replica), num_beams=2)]


@pytest.mark.sampled(every=3)
@layouts
@pytest.mark.parametrize("fused", [False, True], ids=["unfused", "fused"])
def test_replicas_generate_answers_of_different_lengths(ranks, layout, fused):
    plain = models.plain(LLAMA).eval()
    for replica, tokens in ranks.run(layout.size, generated, layout, fused):
        assert_same([tokens], [plain.generate(**prompt_of(replica)), plain.generate(**prompt_of(replica), num_beams=2)])


def in_an_own_loop(layout):
    """An evaluation and a call whose graph is dropped come between the steps."""
    model = models.sharded(LLAMA, layout, fused=layout is not None, fsdp=FSDP).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3, fused=True)
    losses = []
    for step in range(2):
        with Recorder() as recorder:
            model(**models.labelled(LLAMA, seed=step)).loss.backward()
        assert bool(recorder.counts) == (layout is not None and ARE_BUILT)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(model(**models.labelled(LLAMA, seed=8)).loss.detach())
        with torch.no_grad():
            losses.append(model(**models.labelled(LLAMA, seed=9)).loss)
    return losses, weights(model)


@pytest.mark.parametrize("layout", [REPLICAS, TENSOR], ids=str)
def test_a_plain_backward_and_a_fused_optimizer_work_with_the_kernels_on(ranks, layout):
    assert_same(ranks.run(layout.size, in_an_own_loop, layout), in_an_own_loop(None))


def adapted(name, config, layout, folder):
    model = oslo.get_peft_model(models.sharded(name, layout, fused=True, fsdp=FSDP), config)
    start = model.gather_adapter()
    results = [train(model, name, True), answers(model)]
    model.save_pretrained(folder)
    again = oslo.load_peft_model(models.sharded(name, layout, fsdp=FSDP), folder)
    results.append(answers(again))
    if not config.is_prompt_learning:
        assert "merge it into a freshly loaded model" in error_from(again.merge_and_unload)
    return start, results


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize(
    ("name", "config", "layout"),
    [
        (LLAMA, lora(), REPLICAS),
        (GPT2, lora(), TENSOR),
        (LLAMA, lora(), STAGES),
        (GPT2, lora(target_modules=["c_fc"], modules_to_save=["wte", "lm_head"]), STAGES),
        (GPT2, lora(target_modules=["c_attn"], layers_to_transform=[0]), STAGES),
        (GPT2, P_TUNING, REPLICAS),
        (GPT2, P_TUNING, STAGES),
    ],
    ids=lambda value: str(value) if isinstance(value, Layout) else "",
)
def test_an_adapter_trains_saves_and_loads_as_in_stock_peft(ranks, tmp_path, name, config, layout):
    starts, results = zip(*ranks.run(layout.size, adapted, name, config, layout, tmp_path), strict=True)
    reference = peft.get_peft_model(models.plain(name), copy.deepcopy(config))
    reference.load_state_dict(starts[0], strict=False)
    figures = train(reference, name, False)
    expected = answers(reference)
    assert_same(results, [figures, expected, expected])
    assert_same([answers(peft.PeftModel.from_pretrained(models.plain(name), tmp_path))], expected)


def overflowing_at_step_1(layout):
    model = models.sharded(GPT2, layout, fsdp=FSDP).train()
    scaler = oslo.GradScaler(model) if layout else torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scales = []
    for step in range(3):
        batch = models.labelled(GPT2, seed=step)
        if layout:
            oslo.forward_backward(model, scaler=scaler, **batch)
        else:
            scaler.scale(model(**batch).loss).backward()
        if step == 1 and (not layout or dist.get_rank() == 0):
            gradient = model.transformer.wpe.weight.grad
            (gradient.to_local() if layout else gradient)[0, 0] = torch.inf
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        scales.append(scaler.get_scale())
    return scales, weights(model)


@layouts
def test_an_overflow_in_one_ranks_rows_makes_every_rank_skip_the_step(ranks, layout):
    expected = overflowing_at_step_1(None)
    assert expected[0] == [2**16, 2**15, 2**15]
    assert_same(ranks.run(layout.size, overflowing_at_step_1, layout), expected)


def after_a_failed_step(layout):
    def broken(logits, labels):
        raise ArithmeticError("in the loss")

    model = models.sharded(GPT2, layout, fsdp=FSDP).train()
    error = error_from(oslo.forward_backward, model, loss_fn=broken, **models.labelled(GPT2))
    model.zero_grad()
    oslo.forward_backward(model, **models.labelled(GPT2))
    return error, gradients(model)


@layouts
def test_the_step_after_an_error_is_right(ranks, layout):
    errors, results = zip(*ranks.run(layout.size, after_a_failed_step, layout), strict=True)
    assert all("in the loss" in error for error in errors), errors
    plain = models.plain(GPT2).train()
    plain(**models.labelled(GPT2)).loss.backward()
    assert_same(results, gradients(plain))


def with_idle_experts(layout):
    """Two tokens go to one of eight experts each, so the replicas use different ones."""
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.MixtralConfig(
        vocab_size=101, num_key_value_heads=2, num_experts_per_tok=1, output_router_logits=True, **sizes
    )
    model = models.randomized(transformers.MixtralForCausalLM(config)).train()
    rows = torch.tensor([[5, 6], [70, 80]])
    if layout is None:
        for row in rows.split(1):
            (model(input_ids=row, labels=row).loss / 2).backward()
    else:
        oslo.parallelize(model, fsdp=True, **layout.arguments)
        row = rows[model.mpu.get_data_parallel_rank()][None]
        oslo.forward_backward(model, input_ids=row, labels=row)
    return gradients(model)


@layouts
def test_a_mixture_of_experts_gets_the_mean_of_the_replicas_gradients(ranks, layout):
    assert_same(ranks.run(layout.size, with_idle_experts, layout), with_idle_experts(None))


def under_ddp(model):
    DistributedDataParallel(model, process_group=model.mpu.get_data_parallel_group())


def under_deepspeed(model):
    deepspeed_engine(model, Recipe("zero1"))


def misused(mistake):
    model = models.sharded(GPT2, REPLICAS, fsdp=FSDP)
    return error_from(mistake, model), weights(model)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (under_ddp, "cannot take DistributedDataParallel"),
        (under_deepspeed, "cannot take DeepSpeedEngine"),
        (fully_shard, "cannot take fully_shard"),
        (copy.deepcopy, "cannot be copied"),
    ],
    ids=["DDP", "DeepSpeed", "fully_shard", "deepcopy"],
)
def test_a_second_engine_and_a_copy_are_refused_and_the_weights_stay(ranks, mistake, message):
    errors, results = zip(*ranks.run(2, misused, mistake), strict=True)
    assert all(message in error for error in errors), errors
    assert_same(results, weights(models.plain(GPT2)), tolerance=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fsdp": True, "fsdp_shard_size": 3}, "must divide the number of replicas, which is 2"),
        ({"fsdp_shard_size": 2}, "Pass fsdp=True as well"),
        ({"fsdp": "full_shard"}, "must be True or False"),
        ({"fsdp": True, "fsdp_param_dtype": "bf16"}, "must be a dtype"),
    ],
)
def test_wrong_options_are_refused_on_every_rank(ranks, options, message):
    errors = ranks.run(2, error_from, models.sharded, GPT2, REPLICAS, fsdp=options)
    assert all(message in error for error in errors), errors
