"""`router_bias_rate`, against a few lines over plain transformers in one process."""

import functools
import re
from typing import NamedTuple

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import oslo
from oslo.families import tiny
from oslo.parallel.balancing import find_biases
from oslo.parallel.data.choice import replicate
from oslo.training import TrainConfig, Trainer
from oslo.training.data.loader import pad
from tests.integrations import runs
from tests.support import models
from tests.support.commands import printed_by
from tests.support.compare import error_from
from tests.support.engines import start_deepspeed
from tests.support.models import Layout
from tests.support.training import GLOBAL_BATCH, config_for, records, zero

DEEPSEEK, ERNIE = "DeepseekV3ForCausalLM", "Ernie4_5_MoeForCausalLM"  # whose bias is a parameter
RATE, LEARNING_RATE, STEPS = 1 / 64, 0.05, 3
LORA = {"r": 2, "target_modules": ["o_proj"], "task_type": "CAUSAL_LM"}


def plain(name=DEEPSEEK):
    if name == DEEPSEEK:
        return models.plain(name, n_group=1, num_key_value_heads=3)
    return tiny.random_model(cls := getattr(transformers, name), tiny.tiny_config(cls, cls.config_class()))


def biases_in(tensors):
    found = {name: value.detach().clone() for name, value in tensors.items() if "correction_bias" in name}
    return {name.removeprefix("base_model.model."): value for name, value in found.items()}


def saved_biases(folder):
    (file,) = folder.glob("*model.safetensors")
    return biases_in(load_file(file))


def reference(model, global_batches):
    """The biases after a step of SGD on each batch."""
    chosen = {}
    mixtures = [block.mlp for block in model.get_decoder().layers if hasattr(block.mlp, "experts")]
    for mixture in mixtures:
        mixture.experts.register_forward_pre_hook(lambda stack, args: chosen.update({stack: args[1]}))
    optimizer = torch.optim.SGD(model.train().parameters(), LEARNING_RATE)
    for batch in global_batches:
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        for mixture in mixtures:
            (bias,) = (one for name, one in mixture.state_dict().items() if "correction_bias" in name)
            load = (
                chosen[mixture.experts][batch["attention_mask"].flatten() == 1].flatten().bincount(None, bias.numel())
            )
            bias += RATE * (load.float().mean() - load).sign()
    return biases_in(model.state_dict())


def assert_biases(by_rank, expected):
    assert {name for found in by_rank for name in found} == expected.keys()
    for found in by_rank:
        torch.testing.assert_close(found, {name: expected[name] for name in found}, rtol=0, atol=0)


class Loop(NamedTuple):
    layout: Layout
    engine: str = "ddp"
    is_fused: bool = True
    reentrant: bool | None = None  # of gradient checkpointing, if there is any
    tile: int | None = None
    name: str = DEEPSEEK

    def __str__(self):
        return "-".join(map(str, self))


def part_of_batch(step, part):
    """One of four with equally many targets."""
    return models.labelled(DEEPSEEK, rows=3, seed=10 * step + part, side="right")


@functools.cache
def after_own_steps(name):
    parts = [[part_of_batch(step, part) for part in range(4)] for step in range(STEPS)]
    return reference(plain(name), [{key: torch.cat([one[key] for one in all_]) for key in all_[0]} for all_ in parts])


def own_loop(loop):
    layout = loop.layout
    options = {"router_bias_rate": RATE, "fsdp": loop.engine == "fsdp", "mlp_tile_size": loop.tile}
    model = oslo.parallelize(plain(loop.name), micro_batch_size=2, **options, **layout.arguments)
    model = model.fuse() if loop.is_fused else model
    if loop.reentrant is not None:
        model.activation_checkpointing_enable({"use_reentrant": loop.reentrant})
    parts = range(model.mpu.data.rank, 4, layout.data)
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE)
    is_zero = loop.engine.startswith("zero")
    if is_zero:
        wrapped = start_deepspeed(model, optimizer, zero(int(loop.engine[-1])) | {"gradient_accumulation_steps": 2})
    else:
        wrapped = replicate(model).module
    for step in range(STEPS):
        with torch.no_grad():
            model.train()(**models.tokens(seed=step), use_cache=False)
            model.eval()(**models.tokens(seed=step), use_cache=False)
        model.train()
        for part in parts:
            weight = 1 if is_zero else 1 / len(parts)
            oslo.forward_backward(wrapped, loss_weight=weight, use_cache=False, **part_of_batch(step, part))
            if is_zero:
                wrapped.step()
        if not is_zero:
            optimizer.step()
            optimizer.zero_grad()
    return biases_in(dict(model.named_buffers()))


LOOPS = [
    Loop(Layout(1, 1), is_fused=False, reentrant=True),
    Loop(Layout(2, 1), tile=5),
    Loop(Layout(1, 2), reentrant=False),
    Loop(Layout(1, 2, schedule="interleaved"), is_fused=False),
    Loop(Layout(1, 2, schedule="zero_bubble")),
    Loop(Layout(2, 1, sequence=True), reentrant=False),
    Loop(Layout(1, 1, context=2), reentrant=True),
    Loop(Layout(1, 1, 2, expert=2), tile=5),
    Loop(Layout(1, 1, 2), is_fused=False),
    Loop(Layout(1, 1, 2), "zero2"),
    Loop(Layout(1, 1, 2), "zero3", name=ERNIE),
    Loop(Layout(1, 1, 2), "fsdp", reentrant=False, name=ERNIE),
]


@pytest.mark.sampled(every=5)
@pytest.mark.parametrize("loop", LOOPS, ids=str)
def test_a_loop_of_ones_own_moves_the_biases_as_one_process_does(ranks, loop):
    expected = after_own_steps(loop.name)
    before = biases_in(plain(loop.name).state_dict())
    assert all((expected[name] != before[name]).any() for name in expected)
    assert_biases(ranks.run(loop.layout.size, own_loop, loop), expected)


RECORDS = 2 * GLOBAL_BATCH + 1  # so that one replica has only a filler in the last step


def batches_of_records():
    rows = records(RECORDS)
    return [pad(rows[start : start + GLOBAL_BATCH]) for start in range(0, RECORDS, GLOBAL_BATCH)]


def loaded(layout, has_adapter=False, **options):
    model = oslo.parallelize(plain(), router_bias_rate=RATE, **options, **layout.arguments).fuse()
    return oslo.get_peft_model(model, peft.LoraConfig(**LORA)) if has_adapter else model


def oslos_trainer(model, layout, folder, **values):
    settings = {"optimizer": "sgd", "learning_rate": LEARNING_RATE, "lr_scheduler_type": "constant", "shuffle": False}
    config = config_for(layout, folder, 1, **settings | {"max_grad_norm": 0} | values)
    return Trainer(model, config, records(RECORDS), eval_dataset=records(5, seed=1))


def drop_in_trainer(model, layout, folder, **values):
    settings = {"optim": "sgd", "learning_rate": LEARNING_RATE, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    settings |= {"max_steps": STEPS, "train_sampling_strategy": "sequential", "warmup_steps": 0, "weight_decay": 0}
    script = runs.Script(extras=lambda: {"train_dataset": records(RECORDS)}).with_arguments(**settings | values)
    return runs.trainer_for(script, layout, folder, model)


def trained(make, layout, folder, values):
    trainer = make(loaded(layout), layout, folder, **values)
    trainer.train()
    trainer.save_model()
    return biases_in(dict(trainer.model.named_buffers()))


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize(
    ("make", "layout", "values"),
    [
        (oslos_trainer, Layout(1, 2, 2, expert=2), {}),
        (oslos_trainer, Layout(1, 1, 2), {"eval_per_n_steps": 1}),
        (oslos_trainer, Layout(1, 1, 2), {"optimizer": "lomo", "max_grad_norm": 1e9}),
        (drop_in_trainer, Layout(1, 2), {}),
        (drop_in_trainer, Layout(1, 1, 2), {"eval_strategy": "steps", "eval_steps": 1}),
    ],
)
def test_the_trainers_count_no_filler_and_no_evaluation_and_save_the_biases(ranks, tmp_path, make, layout, values):
    expected = reference(plain(), batches_of_records())
    assert_biases(ranks.run(layout.size, trained, make, layout, tmp_path, values), expected)
    assert_biases([saved_biases(tmp_path)], expected)


def after_one_packed_step(folder):
    trainer = oslos_trainer(loaded(Layout(1, 1)), Layout(1, 1), folder, packing=True, max_seq_len=23)
    trainer.train()
    return biases_in(dict(trainer.model.named_buffers()))


def test_the_padding_of_packed_rows_does_not_count(ranks, tmp_path):
    assert_biases(ranks.run(1, after_one_packed_step, tmp_path), reference(plain(), [pad(records(RECORDS))]))


def interrupted(make, first, second, has_adapter, folder):
    """Saves the result of a whole run, and that of one which goes on from its first step at another layout."""
    own = {"save_per_n_steps": 1, "keep_checkpoints": STEPS}
    saving = own if make is oslos_trainer else {"save_strategy": "steps", "save_steps": 1}
    whole = make(loaded(first, has_adapter, seed=0), first, folder, **saving)
    whole.train()
    whole.save_model(folder / "whole")
    resumed = make(loaded(second, has_adapter, seed=0), second, folder / "resumed")
    resumed.train(str(folder / "checkpoint-1"))
    resumed.save_model()


@pytest.mark.sampled(every=4)
@pytest.mark.parametrize("has_adapter", [False, True])
@pytest.mark.parametrize("make", [drop_in_trainer, oslos_trainer])
def test_a_run_resumes_with_its_biases_at_another_layout(ranks, tmp_path, make, has_adapter):
    ranks.run(2, interrupted, make, Layout(1, 2), Layout(2, 1), has_adapter, tmp_path)
    expected = saved_biases(tmp_path / "whole")
    assert len(expected) == 3 and all(bias.any() for bias in expected.values())
    assert_biases([saved_biases(tmp_path / "resumed")], expected)


def with_and_without_adapter(source, folder):
    base = oslo.AutoModelForCausalLM.from_pretrained_with_parallel(source, **Layout(1, 2).arguments)
    model = oslo.load_peft_model(base, folder)
    with model.disable_adapter():
        without = biases_in(dict(model.named_buffers()))
    return biases_in(dict(model.named_buffers())), without


@pytest.mark.slow
def test_an_adapter_brings_its_biases_to_peft_to_oslo_and_to_a_merge(ranks, chatty, tmp_path):
    source, out = tmp_path / "model", tmp_path / "out"
    tokenizer = transformers.AutoTokenizer.from_pretrained(chatty)
    models.plain(DEEPSEEK, vocab_size=len(tokenizer), num_key_value_heads=3).bfloat16().save_pretrained(source)
    tokenizer.save_pretrained(source)
    (tmp_path / "data.txt").write_text("Oslo lies at the end of a fjord.\n" * 8)
    words = ["train", "--model", source, "--data", tmp_path / "data.txt", "--output-dir", out, "--peft-type", "lora"]
    ranks.run(2, printed_by, [*words, "--tp", 2, "--precision", "bf16", "--router-bias-rate", 0.001, "--batch-size", 2])
    ranks.run(1, printed_by, ["merge", out, tmp_path / "merged"])

    moved = saved_biases(out)
    assert len(moved) == 3 and all(bias.any() and bias.dtype == torch.float32 for bias in moved.values())
    stock = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(source), out)
    assert_biases([biases_in(stock.state_dict()), saved_biases(tmp_path / "merged")], moved)
    adapted, without = zip(*ranks.run(2, with_and_without_adapter, source, out), strict=True)
    assert_biases(adapted, moved)
    assert_biases(without, {name: torch.zeros_like(bias) for name, bias in moved.items()})


def skipped_and_cast(is_fused):
    model = loaded(Layout(1, 1)).train()
    optimizer = torch.optim.AdamW(model.parameters(), 0.0, fused=is_fused)
    scaler = oslo.GradScaler(model)
    found = []
    for step, weight in enumerate([torch.inf, 1.0]):
        oslo.forward_backward(model, scaler=scaler, loss_weight=weight, **part_of_batch(step, 0))
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        found.append(biases_in(dict(model.named_buffers())))
    return found[0], biases_in(dict(model.bfloat16().named_buffers()))


@pytest.mark.parametrize("is_fused", [False, True])
def test_a_skipped_step_moves_nothing_and_a_cast_rounds_nothing(ranks, is_fused):
    ((after_skip, after_step),) = ranks.run(1, skipped_and_cast, is_fused)
    assert_biases([after_skip], biases_in(plain().state_dict()))
    assert_biases([after_step], reference(plain(), [part_of_batch(1, 0)]))


def refusals(folder):
    model = loaded(Layout(1, 1)).eval()
    model(**part_of_batch(0, 0)).loss.backward()
    return {
        r"model\.train\(\)": error_from(torch.optim.SGD(model.parameters()).step),
        "finds none in this gpt_oss": error_from(
            oslo.parallelize, models.plain("GptOssForCausalLM"), router_bias_rate=RATE
        ),
        "finds none in this llama": error_from(oslo.parallelize, models.plain(runs.LLAMA), router_bias_rate=RATE),
        "a positive number": error_from(oslo.parallelize, plain(), router_bias_rate=-1),
        "was built with 0.015625": error_from(Trainer, model, TrainConfig(router_bias_rate=0.1, output_dir=folder)),
    }


def test_what_cannot_be_balanced_is_refused(ranks, tmp_path):
    for words, error in ranks.run(1, refusals, tmp_path)[0].items():
        assert error.startswith("ValueError") and re.search(words, error), error


@pytest.mark.sampled(every=4)
@pytest.mark.parametrize(
    ("model_type", "name"),
    [
        ("afmoe", "expert_bias"),
        ("lfm2_moe", "expert_bias"),
        ("minimax_m2", "e_score_correction_bias"),
        ("glm_moe_dsa", "e_score_correction_bias"),
        ("nemotron_h", "e_score_correction_bias"),
        ("deepseek_v4", "e_score_correction_bias"),
    ],
)
def test_every_bias_is_found_at_the_real_size(model_type, name):
    more = {"layer_types": ["conv"] * 32} if model_type == "lfm2_moe" else {}
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(model_type, **more))
    expected = {id(one) for key, one in model.state_dict(keep_vars=True).items() if key.endswith(name)}
    assert {id(one.bias) for one in find_biases(model)} == expected
