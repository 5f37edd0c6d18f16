"""A script's own `deepspeed=` or `fsdp=` changes where the state lies, and not what the stock Trainer computes."""

import json
from functools import partial

import pytest
import torch
import transformers

import oslo
from oslo.parallel.data.deepspeed import DeepSpeedEngine
from tests.integrations import runs
from tests.integrations.runs import LLAMA, Script, assert_close, weights_in
from tests.integrations.test_same_answer import FromLogProbs
from tests.running.runs import ZERO_2
from tests.support import models
from tests.support.compare import error_from
from tests.support.models import Layout

slow = pytest.mark.slow
REPLICAS = Layout(1, 1, 2)
# The last step of each epoch has one batch of its three, and one replica has no rows in it.
SCRIPT = Script().with_arguments(max_steps=5, use_cpu=True, gradient_accumulation_steps=3, max_grad_norm=0.5)
WITH_SECTIONS = {
    "optimizer": {"type": "AdamW", "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")},
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": dict.fromkeys(("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"), "auto"),
    },
}


def zero(stage, sections=None, **options):
    config = ZERO_2 | {"zero_optimization": ZERO_2["zero_optimization"] | {"stage": stage, **options}}
    return {"deepspeed": json.dumps(config | (sections or {}))}


def trainer_with(script, setting, layout, folder):
    extras = partial(dict, layout=layout.arguments | {"micro_batch_size": 3})
    script = Script(arguments=script.with_arguments(**setting).arguments, mixin=script.mixin, extras=extras)
    return runs.trainer_for(script, layout, folder, models.plain(LLAMA))


def train(script, setting, layout, folder, resume=None):
    trainer = trainer_with(script, setting, layout, folder)
    trainer.train(resume)
    trainer.evaluate()
    trainer.save_model(str(folder / "final"))
    engine = trainer.accelerator.engine
    described = f"ZeRO {engine.zero_stage}" if isinstance(engine, DeepSpeedEngine) else engine.loading_arguments()
    return [runs.without_timings(logged) for logged in trainer.state.log_history], described


class WithOwnLoss:
    def compute_loss(self, *args, **kwargs):
        return super().compute_loss(*args, **kwargs)


FSDP = {"fsdp": True, "fsdp_shard_size": 2, "fsdp_param_dtype": None, "fsdp_cpu_offload": False}
HYBRID = json.dumps({"version": 1, "activation_checkpointing": True})
OFFLOADED = FSDP | {"fsdp_cpu_offload": True}


@pytest.mark.parametrize(
    ("setting", "layout", "mixin", "engine"),
    [
        pytest.param(zero(0), REPLICAS, None, "ZeRO 0", marks=slow),
        pytest.param(zero(1), REPLICAS, FromLogProbs, "ZeRO 1", marks=slow),
        pytest.param(zero(2), REPLICAS, FromLogProbs, "ZeRO 2", marks=slow),
        pytest.param(zero(2, offload_optimizer={"device": "cpu"}), REPLICAS, None, "ZeRO 2", marks=slow),
        pytest.param(zero(2), Layout(2, 1, 2), None, "ZeRO 2", marks=slow),
        pytest.param(zero(1), Layout(1, 2, 2), None, "ZeRO 1", marks=slow),
        pytest.param(zero(1), Layout(1, 2, 2), WithOwnLoss, "ZeRO 1", marks=slow),
        pytest.param(zero(2), Layout(1, 2, 2), None, FSDP, marks=slow),
        pytest.param(zero(3, offload_param={"device": "cpu"}), REPLICAS, None, OFFLOADED, marks=slow),
        pytest.param({"fsdp": "full_shard auto_wrap"}, REPLICAS, None, FSDP, marks=slow),
        pytest.param({"fsdp": True, "fsdp_config": '{"cpu_offload": true}'}, REPLICAS, None, OFFLOADED, marks=slow),
        pytest.param({"fsdp": "hybrid_shard", "fsdp_config": HYBRID}, REPLICAS, None, FSDP, marks=slow),
        pytest.param(zero(2), Layout(1, 1, context=2), None, "ZeRO 2", marks=slow),
    ],
)
def test_the_run_is_the_stock_trainers(ranks, tmp_path, setting, layout, mixin, engine):
    script = Script(arguments=SCRIPT.arguments, mixin=mixin)
    logs, expected = runs.reference(script, None)
    for result, described in ranks.run(layout.size, train, script, setting, layout, tmp_path):
        assert described == engine
        assert_close(result, logs)
    assert_close(weights_in(tmp_path / "final"), weights_in(expected / "final"))


@slow
@pytest.mark.parametrize("stage", [2, 3])
def test_the_configs_own_optimizer_and_scheduler_take_the_steps(ranks, tmp_path, stage):
    from deepspeed.runtime.lr_schedules import WarmupDecayLR

    model = models.plain(LLAMA)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, eps=1e-5, weight_decay=0.1)
    scheduler = WarmupDecayLR(optimizer, 5, 0, 1e-3, 2)
    stock = Script(arguments=SCRIPT.arguments, extras=partial(dict, optimizers=(optimizer, scheduler)))
    logs = runs.run(stock, None, tmp_path / "stock", model=model)

    for result, _ in ranks.run(2, train, SCRIPT, zero(stage, WITH_SECTIONS), REPLICAS, tmp_path):
        assert_close(result, logs)
    assert_close(weights_in(tmp_path / "final"), weights_in(tmp_path / "stock/final"))


@slow
def test_zero_resumes_at_its_own_layout_and_is_refused_at_another(ranks, tmp_path):
    script = SCRIPT.with_arguments(save_strategy="steps", save_steps=3)
    checkpoint = str(tmp_path / "checkpoint-3")
    ranks.run(2, train, script, zero(2), REPLICAS, tmp_path)
    ranks.run(2, train, script, zero(2), REPLICAS, tmp_path / "again", checkpoint)
    assert_close(weights_in(tmp_path / "again/final"), weights_in(tmp_path / "final"))
    for setting, layout in ((zero(2), Layout(2, 1)), ({}, REPLICAS)):
        for error in ranks.run(2, error_from, train, script, setting, layout, tmp_path / "other", checkpoint):
            assert "ZeRO 2 in fp32 at tensor x pipeline x context x data = 1 x 1 x 1 x 2" in error


def in_bf16(setting, folder):
    trainer = trainer_with(SCRIPT.with_arguments(bf16=True), setting, REPLICAS, folder)
    trainer.train()
    dtype = trainer.accelerator.engine.loading_arguments().get("fsdp_param_dtype", trainer.model.dtype)
    return dtype, [logged["loss"] for logged in trainer.state.log_history[:5]]


@slow
@pytest.mark.parametrize("setting", [zero(2), zero(3), {"fsdp": True}])
def test_bf16_is_the_engines_own(ranks, tmp_path, setting):
    expected = [logged["loss"] for logged in runs.reference(SCRIPT, None)[0][:5]]
    for dtype, losses in ranks.run(2, in_bf16, setting, tmp_path):
        assert dtype == torch.bfloat16 and losses == pytest.approx(expected, rel=0.02)


def twice(setting, layout, folder):
    model = models.plain(LLAMA)
    for own in (setting, {}):
        extras = partial(dict, layout={}) if layout else None
        script = Script(arguments=SCRIPT.with_arguments(max_steps=3, **own).arguments, extras=extras)
        runs.run(script, layout, folder, model=model)


@slow
def test_a_second_trainer_takes_the_model_from_deepspeed(ranks, tmp_path):
    ranks.run(2, twice, zero(2), REPLICAS, tmp_path)
    twice({}, None, tmp_path / "stock")
    assert_close(weights_in(tmp_path / "final"), weights_in(tmp_path / "stock/final"))


MISTAKES = {
    "ds gradient_clipping=3.0 vs hf max_grad_norm=0.5": zero(2, {"gradient_clipping": 3.0}),
    "Give the layout tensor_parallel_size": zero(1, {"tensor_parallel": {"autotp_size": 2}}),
    'Offload to "cpu"': zero(3, offload_optimizer={"device": "nvme", "nvme_path": "."}),
    "must be one of torch's": zero(2, {"optimizer": {"type": "OneBitLamb"}}),
    "Leave one of them out": zero(2) | {"fsdp": True},
}


def errors_of_mistakes(folder):
    errors = {text: error_from(train, SCRIPT, setting, REPLICAS, folder) for text, setting in MISTAKES.items()}
    args = transformers.TrainingArguments(str(folder), use_cpu=True, fsdp=True)
    return errors | {"Pass fsdp=True when loading": error_from(oslo.Trainer, models.sharded(LLAMA, REPLICAS), args)}


def test_what_cannot_be_followed_is_refused(ranks, tmp_path):
    for errors in ranks.run(2, errors_of_mistakes, tmp_path):
        for text, error in errors.items():
            assert error.startswith("ValueError") and text in error
