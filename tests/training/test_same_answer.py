"""The trainer at every kind of layout and engine, against `transformers.Trainer` in one process."""

import functools
import tempfile

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers

import oslo
from oslo.training import AdaLomo, GPTLMLoss, Lomo, Trainer
from oslo.training.data.loader import pad
from tests.parallel.data.test_idle_weights import some_images, with_a_tower
from tests.support import models
from tests.support.compare import assert_same, error_from, weights
from tests.support.kernels import Recorder
from tests.support.models import Layout
from tests.support.training import GLOBAL_BATCH, GPT2, config_for, outcome, records, slow, trainer_for, zero

STEPS, LLAMA = 20, "LlamaForCausalLM"
ADAM = {"learning_rate": 4e-5, "weight_decay": 0.1, "warmup_steps": 2, "max_grad_norm": 0.5}


@functools.cache
def by_transformers(name):
    """21 records in batches of 8: each epoch ends with a short one."""
    with tempfile.TemporaryDirectory() as folder:
        options = {"per_device_train_batch_size": GLOBAL_BATCH, "train_sampling_strategy": "sequential"}
        options |= {"max_steps": STEPS, "logging_steps": 1, "save_strategy": "no", "disable_tqdm": True, **ADAM}
        model = models.plain(name)
        model.loss_type = "ForCausalLM"  # or, for GPT-2's class name, it counts the labels before their shift
        arguments = transformers.TrainingArguments(folder, use_cpu=True, report_to=[], **options)
        trainer = transformers.Trainer(model, arguments, pad, records())
        trainer.train()
    return [torch.tensor([row["loss"] for row in trainer.state.log_history[:STEPS]])], weights(model)


def twenty_steps(layout, folder, name, values):
    trainer = trainer_for(layout, folder, name, max_steps=STEPS, shuffle=False, **ADAM, **values)
    with Recorder() as recorder:
        trainer.train()
    assert recorder.counts
    return outcome(trainer)


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize(
    ("layout", "name", "values"),
    [
        (Layout(1, 1), LLAMA, {}),
        (Layout(2, 1, 2), LLAMA, {"gradient_checkpointing": True}),
        (Layout(1, 2, 2), LLAMA, {"ds_config": zero(1)}),
        (Layout(2, 2, schedule="zero_bubble", sequence=True), LLAMA, {"accumulated": 1}),
        slow(Layout(2, 1, 2), LLAMA, {"ds_config": zero(3), "accumulated": 4}),
        (Layout(1, 1, 2), LLAMA, {"fsdp": True, "accumulated": 4}),
        slow(Layout(1, 2, 2), LLAMA, {"fsdp": True, "gradient_checkpointing": True}),
    ],
    ids=lambda value: str(value) if isinstance(value, Layout) else "",
)
def test_twenty_steps_match_transformers_trainer(ranks, tmp_path, layout, name, values):
    losses, results = zip(*ranks.run(layout.size, twenty_steps, layout, tmp_path, name, values), strict=True)
    expected_losses, expected = by_transformers(name)
    assert_same(losses[:1], expected_losses)
    assert_same(results, expected)
    start = models.plain(name).lm_head.weight
    assert (expected.values["lm_head.weight"][1] - start).abs().max() > 1e-4  # far more than the tolerance


def by_hand(make_optimizer, steps=4, name=GPT2, norm=None, value=None, loss_fn=None, data=None):
    model, losses, data = models.plain(name).train(), [], data or records()
    optimizer, per_epoch = make_optimizer(model.parameters()), -(-len(data) // GLOBAL_BATCH)
    for step in range(steps):
        batch = pad(data[step % per_epoch * GLOBAL_BATCH :][:GLOBAL_BATCH])
        output = model(**batch)
        (loss := loss_fn(output.logits, batch["labels"]) if loss_fn else output.loss).backward()
        if value:
            torch.nn.utils.clip_grad_value_(model.parameters(), value)
        if norm:
            assert torch.nn.utils.clip_grad_norm_(model.parameters(), norm) > norm
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return [torch.tensor(losses)], weights(model)


def run(layout, folder, arguments, **values):
    trainer = trainer_for(layout, folder, arguments=arguments, **{"max_steps": 4, "shuffle": False, **values})
    trainer.train()
    return outcome(trainer)


def check(ranks, layout, folder, expected, arguments, **values):
    losses, results = zip(*ranks.run(layout.size, run, layout, folder, arguments, **values), strict=True)
    assert_same(losses[:1], expected[0])
    assert_same(results, expected[1])


@pytest.mark.slow
def test_zero_3_keeps_in_step_when_the_short_batch_leaves_a_replica_no_rows(ranks, tmp_path):
    values = {"ds_config": zero(3), "accumulated": 4, "max_steps": 3, "max_grad_norm": 0.3}
    check(ranks, Layout(2, 1, 2), tmp_path, by_hand(SGD, 3, norm=0.3), {"optimizer": SGD}, **values)


def with_optimizer(cls, options, model):
    return {"optimizer": cls(model, **options)}


SGD = functools.partial(torch.optim.SGD, lr=0.3)
OFFLOADED = zero(3, offload_optimizer={"device": "cpu"}, offload_param={"device": "cpu"})


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize(
    ("layout", "clipping", "values"),
    [
        (Layout(1, 1), {}, {}),
        (Layout(2, 1), {"clip_grad_norm": 0.3}, {"gradient_checkpointing": True}),
        (Layout(2, 1, 2, sequence=True), {"clip_grad_norm": 0.3, "clip_grad_value": 0.02}, {"ds_config": zero(2)}),
        slow(Layout(2, 1, 2), {"clip_grad_norm": 0.3}, {"ds_config": zero(3)}),
        (Layout(1, 1, 2), {"clip_grad_value": 0.02}, {"ds_config": OFFLOADED}),
    ],
    ids=lambda value: str(value) if isinstance(value, Layout) else "",
)
def test_lomo_matches_clipped_sgd(ranks, tmp_path, layout, clipping, values):
    sgd = functools.partial(SGD, weight_decay=0.01)
    if "clip_grad_norm" not in clipping:
        values = values | {"max_grad_norm": 0}
    expected = by_hand(sgd, STEPS // 2, norm=clipping.get("clip_grad_norm"), value=clipping.get("clip_grad_value"))
    lomo = functools.partial(with_optimizer, Lomo, {"lr": 0.3, "weight_decay": 0.01, **clipping})
    check(ranks, layout, tmp_path, expected, lomo, accumulated=1, max_steps=STEPS // 2, **values)


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize(
    ("layout", "values"), [(Layout(4, 1), {}), (Layout(2, 1, 2), {"ds_config": zero(3)})], ids=["4x1", "ZeRO 3"]
)
def test_adalomo_matches_adafactor_on_whole_tensors(ranks, tmp_path, layout, values):
    options = {"lr": 0.01, "weight_decay": 0.1}
    expected = by_hand(functools.partial(transformers.Adafactor, relative_step=False, **options), name=LLAMA)
    adalomo = functools.partial(with_optimizer, AdaLomo, options)
    check(ranks, layout, tmp_path, expected, adalomo, name=LLAMA, accumulated=1, max_grad_norm=0, **values)


@pytest.mark.parametrize(
    ("cls", "reference"),
    [(Lomo, torch.optim.SGD), (AdaLomo, functools.partial(transformers.Adafactor, relative_step=False))],
    ids=["Lomo", "AdaLomo"],
)
def test_a_lomo_with_no_norm_of_its_own_clips_at_the_configs_default(ranks, tmp_path, cls, reference):
    expected = by_hand(functools.partial(reference, lr=0.01), name=LLAMA, norm=1.0)
    lomo = functools.partial(with_optimizer, cls, {"lr": 0.01})
    check(ranks, Layout(2, 1), tmp_path, expected, lomo, name=LLAMA, accumulated=1)


def test_lomo_never_holds_many_gradients_and_repeats_its_dropout():
    model, batch = models.drop_in(LLAMA, attention_dropout=0.3).fuse(), pad(records(4))
    reference, held = models.drop_in(LLAMA, attention_dropout=0.3).fuse(), []
    for parameter in model.parameters():
        parameter.register_hook(lambda _: held.append(sum(p.grad is not None for p in model.parameters())))
    torch.manual_seed(0)
    Lomo(model, 0.3, clip_grad_norm=0.2).step(lambda: model(**batch).loss.backward())
    torch.manual_seed(0)
    reference(**batch).loss.backward()
    reference.clip_grad_norm_(0.2)
    SGD(reference.parameters()).step()
    assert_same([weights(model)], weights(reference))
    assert held and not any(held)


def focal(logits, labels):
    losses = F.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="none")
    return (losses * (1 - (-losses).exp()))[labels[:, 1:] != -100].mean()


@pytest.mark.parametrize("loss_fn", [focal, GPTLMLoss(7), GPTLMLoss(label_smoothing=0.1)], ids=["own", "7", "smooth"])
def test_a_loss_fn_is_a_mean_over_the_global_batch(ranks, tmp_path, loss_fn):
    arguments = {"loss_fn": loss_fn, "optimizer": SGD}
    check(ranks, Layout(1, 2, 2), tmp_path, by_hand(SGD, loss_fn=loss_fn), arguments, max_grad_norm=0)


def test_accumulated_rows_of_three_and_nine_labels_count_by_token(ranks, tmp_path):
    ids = torch.arange(3, 15)
    data = [{"input_ids": ids, "labels": ids.masked_fill(torch.arange(12) < 12 - count, -100)} for count in (3, 9, 0)]
    values = {"data": data, "batch_size": 1, "gradient_accumulation_steps": 3, "max_grad_norm": 0}
    check(ranks, Layout(2, 1), tmp_path, by_hand(SGD, data=data), {"optimizer": SGD}, **values)


def test_a_classifier_trains_too(ranks, tmp_path):
    name = "GPT2ForSequenceClassification"
    data = [{"input_ids": row["input_ids"], "labels": index % 3} for index, row in enumerate(records())]
    expected = by_hand(SGD, name=name, data=data, norm=1.0)
    check(ranks, Layout(1, 2, 2), tmp_path, expected, {"optimizer": SGD}, name=name, data=data)


def adapter_after(layout, folder, adapter, values):
    trainer = trainer_for(layout, folder, adapter=adapter, arguments={"optimizer": SGD}, max_steps=3, **values)
    trainer.train()
    return outcome(trainer)[0], trainer.model.gather_adapter()


PROMPT = peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=3, encoder_hidden_size=8)
LORA = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize(
    ("layout", "adapter", "values"),
    [
        (Layout(1, 2, 2), PROMPT, {}),
        (Layout(1, 2, 2), PROMPT, {"ds_config": zero(2)}),
        (Layout(1, 2, 2), LORA, {"ds_config": zero(1), "gradient_checkpointing": True}),
        (Layout(2, 1, 2), LORA, {"ds_config": zero(3)}),
        (Layout(2, 1, 2), PROMPT, {"ds_config": zero(3)}),
    ],
    ids=["P-tuning, DDP", "P-tuning, ZeRO 2", "LoRA, ZeRO 1", "LoRA, ZeRO 3", "P-tuning, ZeRO 3"],
)
def test_adapters_train_under_each_engine_as_in_stock_peft(ranks, tmp_path, layout, adapter, values):
    start = ranks.run(1, start_of, adapter)[0]
    model, losses = peft.get_peft_model(models.plain(GPT2), adapter).train(), []
    model.load_state_dict(start, strict=False)
    optimizer = SGD(model.parameters())
    for step in range(3):
        (loss := model(**pad(records()[step * GLOBAL_BATCH :][:GLOBAL_BATCH])).loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    expected = [torch.tensor(losses)], {name: model.get_parameter(name).detach() for name in start}
    values = {"shuffle": False, "max_grad_norm": 0.1, **values}
    assert_same(ranks.run(layout.size, adapter_after, layout, tmp_path, adapter, values)[:1], expected)


def start_of(adapter):
    return trainer_for(Layout(1, 1), "unused", adapter=adapter).model.gather_adapter()


def falls(layout, folder, arguments, values):
    trainer = trainer_for(layout, folder, arguments=arguments, data=records(8), max_steps=5, **values)
    losses = trainer.train().history.get("loss")
    return (losses[-1][1] < losses[0][1] - 0.05, trainer.model.dtype) if losses else None


def with_plateau(model):
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
    return {"optimizer": optimizer, "lr_scheduler": scheduler, "eval_dataset": records(3)}


_OWN = {"optimizer": {"type": "AdamW", "params": {"lr": "auto", "torch_adam": True}}, "train_batch_size": "auto"}
LBFGS = functools.partial(torch.optim.LBFGS, max_iter=2, max_eval=4, line_search_fn="strong_wolfe")
_FAST = {"learning_rate": 0.01}


@pytest.mark.filterwarnings("ignore:For ALL")
@pytest.mark.parametrize(
    ("layout", "arguments", "values", "dtype"),
    [
        (Layout(1, 2), None, {"precision": "bf16", **_FAST}, torch.float32),
        (Layout(2, 1), None, {"precision": "fp16", **_FAST}, torch.float32),
        (Layout(1, 1, 2), None, {"ds_config": zero(2) | _OWN | {"bf16": {"enabled": True}}, **_FAST}, torch.bfloat16),
        (Layout(1, 1, 2), {"optimizer": LBFGS}, {"max_grad_norm": 0}, torch.float32),
        (Layout(1, 2), with_plateau, {}, torch.float32),
    ],
    ids=["autocast", "scaled fp16", "DeepSpeed's own optimizer in bf16", "LBFGS", "on a plateau"],
)
def test_the_loss_falls_with(ranks, tmp_path, layout, arguments, values, dtype):
    assert ranks.run(layout.size, falls, layout, tmp_path, arguments, values)[0] == (True, dtype)


class Factored(torch.optim.Adafactor):
    """Under a name that says nothing."""


def refusal(layout, folder, arguments, values):
    return error_from(run, layout, folder, arguments, **values)


@pytest.mark.parametrize(
    ("layout", "arguments", "values", "words"),
    [
        (Layout(2, 1), {"optimizer": torch.optim.Adafactor}, {}, "Adafactor is not known to update each element"),
        (Layout(2, 1), {"optimizer": Factored}, {}, "Factored is not known to update each element"),
        (Layout(1, 1, 2), {"optimizer": torch.optim.Adafactor}, {"ds_config": zero(1)}, "Adafactor is not known to"),
        (Layout(1, 2), functools.partial(with_optimizer, Lomo, {}), {}, "does not work with pipeline stages"),
        (Layout(2, 1), functools.partial(with_optimizer, Lomo, {}), {}, "does not work with gradient accumulation"),
        (Layout(2, 1), None, {"tp_size": 1}, "the model was built with 2"),
        (Layout(2, 1), {"optimizer": functools.partial(SGD, lr=float("inf"))}, {}, "The loss is nan at step 2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_exact_is_refused_on_every_rank(ranks, tmp_path, layout, arguments, values, words):
    assert all(words in error for error in ranks.run(layout.size, refusal, layout, tmp_path, arguments, values))


def from_plain(folder):
    config = config_for(Layout(2, 1), folder, tp_size=2, max_steps=4, shuffle=False, max_grad_norm=0)
    trainer = Trainer(models.plain(GPT2), config, records(), optimizer=SGD)
    trainer.train()
    return weights(trainer.model), trainer.model.mpu.tensor.size


def test_a_plain_model_is_sharded_as_the_config_says(ranks, tmp_path):
    assert_same(ranks.run(2, from_plain, tmp_path), (by_hand(SGD)[1], 2))


def lomo_with_some_images():
    model = oslo.parallelize(with_a_tower()).train()
    optimizer = Lomo(model, 0.1, weight_decay=0.1)
    for step in range(3):
        optimizer.step(functools.partial(oslo.forward_backward, model, **some_images(step, model.mpu.data.rank)))
    return weights(model)


def test_lomo_averages_a_tower_that_one_replica_used_and_leaves_one_that_none_did(ranks):
    model = with_a_tower().train()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, weight_decay=0.1)
    for step in range(3):
        for replica in range(2):
            (model(**some_images(step, replica)).loss / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_same(ranks.run(2, lomo_with_some_images), weights(model))
