"""Ten steps and an evaluation log the same, and end with the same weights, as under stock TRL in one process."""

import itertools

import peft
import pytest
import torch
import transformers

from tests.integrations.trl import runs
from tests.integrations.trl.runs import Script
from tests.support.models import Layout

METHODS = ["SFT", "DPO", "GRPO"]
LAYOUTS = [Layout(2, 1), Layout(1, 2), Layout(2, 2), Layout(2, 1, 2), Layout(1, 2, 2)]
SFT, DPO, GRPO = map(Script, METHODS)


def cases(quick, *values):
    """Those in `quick` stand for the rest."""
    return [
        pytest.param(*case, id="-".join(map(str, case)), marks=() if case in quick else pytest.mark.slow)
        for case in itertools.product(*values)
    ]


_QUICK = [("SFT", None, Layout(2, 2)), ("DPO", "config", Layout(1, 2, 2)), ("GRPO", None, Layout(2, 1, 2))]


@pytest.mark.parametrize(("method", "adapter", "layout"), cases(_QUICK, METHODS, [None, "config"], LAYOUTS))
def test_a_layout_trains_as_one_process_does(ranks, tmp_path, method, adapter, layout):
    runs.check(ranks, Script(method, adapter), layout, tmp_path)


@pytest.mark.parametrize(
    ("method", "adapter", "layout"),
    cases([("DPO", "loaded", Layout(2, 1, 2))], METHODS, [None, "loaded"], [Layout(2, 1, 2), Layout(1, 2, 2)]),
)
def test_replicas_under_fsdp_do(ranks, tmp_path, method, adapter, layout):
    runs.check(ranks, Script(method, adapter), layout, tmp_path, fsdp=True)


@pytest.mark.parametrize(
    ("adapter", "layout", "fsdp"),
    [
        (None, Layout(2, 1), False),
        pytest.param("loaded", Layout(1, 2, 2), False, marks=pytest.mark.slow),
        pytest.param("config", Layout(2, 1, 2), True, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_rloo_does(ranks, tmp_path, adapter, layout, fsdp):
    script = Script("RLOO", adapter).with_options(max_steps=3, gradient_accumulation_steps=2)
    runs.check(ranks, script, layout, tmp_path, fsdp=fsdp)


@pytest.mark.parametrize(("method", "adapter"), cases([("DPO", None)], METHODS, [None, "config"]))
def test_context_ranks_do(ranks, tmp_path, method, adapter):
    runs.check(ranks, Script(method, adapter), Layout(1, 1, context=2), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_expert_ranks_do(ranks, tmp_path, method):
    runs.check(ranks, Script(method, model="mixtral"), Layout(1, 1, 2, expert=2), tmp_path)


@pytest.mark.slow
def test_a_reference_model_takes_fsdps_options_too(ranks, tmp_path):
    runs.check(ranks, DPO, Layout(1, 1, 4), tmp_path, fsdp=True, fsdp_shard_size=2, fsdp_cpu_offload=True)


_OPTIONS = {
    "packing": SFT.with_options(packing=True, max_length=20, assistant_only_loss=True),
    "padding-free": SFT.with_options(padding_free=True, max_length=None),
    "accumulation": SFT.with_options(gradient_accumulation_steps=2, assistant_only_loss=True, loss_type="dft"),
    "smoothing": SFT.with_options(label_smoothing_factor=0.1),
    "precomputed": DPO.with_options(precompute_ref_log_probs=True, use_weighting=True),
    "synced": DPO.with_options(sync_ref_model=True, ref_model_sync_steps=3, loss_type="ipo", beta=1.0),
    "DPO's ref adapter": Script("DPO", "loaded"),
    "GRPO's ref adapter": Script("GRPO", "loaded"),
    "accumulated pairs": DPO.with_options(gradient_accumulation_steps=3, activation_checkpointing=False),
    "two iterations": GRPO.with_options(num_iterations=2, generation_batch_size=4, loss_type="grpo"),
}


@pytest.mark.parametrize(
    ("option", "layout"),
    cases([("packing", Layout(2, 2))], _OPTIONS, [Layout(2, 2), Layout(1, 2, 2), Layout(1, 1, 2, context=2)]),
)
def test_an_option_means_the_same(ranks, tmp_path, option, layout):
    runs.check(ranks, _OPTIONS[option], layout, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(("method", "schedule"), [("SFT", "zero_bubble"), ("DPO", "interleaved")])
def test_another_schedule_does(ranks, tmp_path, method, schedule):
    runs.check(ranks, Script(method, model="deep llama"), Layout(1, 2, 1, schedule), tmp_path)


def with_more_arguments(method, layout, source, folder):
    def best_logit(prediction):
        return {"best": float(prediction.predictions.max(-1)[prediction.label_ids != -100].mean())}

    arguments = {"compute_metrics": best_logit}
    script = Script(method).with_options(max_steps=3)
    if method == "DPO":
        script = script.with_options(loss_type=["sigmoid", "sft"])
        arguments = {"compute_metrics": lambda prediction: {"rows": len(prediction.predictions)}}
    if method == "GRPO":
        scorer = transformers.AutoModelForSequenceClassification.from_pretrained(source / "scorer")
        arguments = {"reward_funcs": [scorer, runs.mean_id], "reward_processing_classes": [runs.tokenizer(), None]}
    trainer = runs.trainer_for(script, layout, source, folder, **arguments)
    return runs.finish(trainer, folder)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS, ids=["compute_metrics", "with the global batch's loss", "a reward model"])
def test_a_trainers_argument_means_the_same(ranks, tmp_path, method):
    results = ranks.run(4, with_more_arguments, method, Layout(1, 2, 2), runs.sources(), tmp_path)
    runs.assert_close(results, [with_more_arguments(method, None, runs.sources(), tmp_path / "stock")] * 4)


def with_virtual_tokens(method, layout, source, folder):
    """A prompt that starts from a text has the same first values at every layout."""
    config = peft.PromptTuningConfig(
        task_type="CAUSAL_LM",
        num_virtual_tokens=2,
        prompt_tuning_init="TEXT",
        prompt_tuning_init_text="w7 w9",
        tokenizer_name_or_path=str(source / "tokenizer"),
    )
    script = Script(method).with_options(max_steps=3)
    return runs.finish(runs.trainer_for(script, layout, source, folder, peft_config=config), folder)


@pytest.mark.parametrize("method", [pytest.param("SFT", marks=pytest.mark.slow), "DPO"])
def test_prompt_tuning_does(ranks, tmp_path, method):
    results = ranks.run(4, with_virtual_tokens, method, Layout(2, 2), runs.sources(), tmp_path)
    runs.assert_close(results, [with_virtual_tokens(method, None, runs.sources(), tmp_path / "stock")] * 4)


def losses_in_bf16(method, layout, source, folder):
    script = Script(method).with_options(bf16=True, use_cpu=True, max_steps=3)
    trainer = runs.trainer_for(script, layout, source, folder)
    trainer.train()
    return [logged["loss"] for logged in trainer.state.log_history[:3]]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["SFT", "DPO"])
def test_bf16_which_is_trls_default_agrees_to_its_rounding(ranks, tmp_path, method):
    expected = losses_in_bf16(method, None, runs.sources(), tmp_path)
    for losses in ranks.run(4, losses_in_bf16, method, Layout(2, 2), runs.sources(), tmp_path):
        assert losses == pytest.approx(expected, rel=2**-7)


def losses_from_fp16(script, layout, source, folder):
    script = script.with_options(bf16=None, use_cpu=True, max_steps=2, optim="sgd")
    trainer = runs.trainer_for(script, layout, source, folder, {"dtype": torch.float16})
    trainer.train()
    assert trainer.args.bf16
    return [logged["loss"] for logged in trainer.state.log_history[:2]]


@pytest.mark.parametrize(
    ("method", "layout"),
    cases([("SFT", Layout(2, 1))], ["SFT", "DPO"], [Layout(2, 1), Layout(1, 2), Layout(1, 2, context=2)]),
)
def test_an_fp16_model_with_biases_trains_under_that_default(ranks, tmp_path, method, layout):
    script = Script(method, model="biased llama")
    expected = losses_from_fp16(script, None, runs.sources(), tmp_path)
    for losses in ranks.run(layout.size, losses_from_fp16, script, layout, runs.sources(), tmp_path):
        assert losses == pytest.approx(expected, rel=2**-7)


@pytest.mark.parametrize(
    ("method", "layout"), cases([("SFT", Layout(1, 1, 2))], METHODS, [Layout(1, 1, 2), Layout(2, 1, 2)])
)
def test_reentrant_checkpointing_works_with_an_adapter_under_ddp(ranks, tmp_path, method, layout):
    reentrant = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}}
    runs.check(ranks, Script(method, "config").with_options(max_steps=3, **reentrant), layout, tmp_path)


_ONE_REPLICA = {
    "experts": Script("SFT", model="mixtral"),
    "accumulated groups": GRPO.with_options(gradient_accumulation_steps=2, loss_type="bnpo"),
    "entropy bonus": GRPO.with_options(entropy_coef=0.1),
}


@pytest.mark.slow
@pytest.mark.parametrize("layout", [Layout(2, 1), Layout(1, 2)], ids=str)
@pytest.mark.parametrize("option", _ONE_REPLICA)
def test_a_term_that_couples_the_rows_means_the_same_on_one_replica(ranks, tmp_path, option, layout):
    runs.check(ranks, _ONE_REPLICA[option], layout, tmp_path, fused=False)


@pytest.mark.parametrize(("method", "adapter"), cases([("DPO", None)], METHODS, [None, "loaded"]))
def test_a_fused_model_in_one_process_uses_the_native_head(launches, tmp_path, method, adapter):
    script = Script(method, adapter)
    logs = runs.run(script, "whole", runs.sources(), tmp_path)
    runs.assert_close((logs, runs.weights_in(tmp_path / "final")), runs.reference(script, None))
    assert launches["cross_entropy_gradient"] == 10


@pytest.mark.parametrize("method", cases([], METHODS))
def test_a_plain_model_gets_trls_own_code(launches, tmp_path, method):
    logs = runs.run(Script(method), "whole", runs.sources(), tmp_path, fused=False)
    assert logs == runs.reference(Script(method), None)[0]
    assert not launches
