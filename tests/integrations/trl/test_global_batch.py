"""Terms of a loss that are no mean over rows are still those of one process with the global batch."""

import dataclasses

import pytest
import trl

from oslo.integrations.trl.global_batch import LOSS_TYPES
from tests.integrations.trl import runs
from tests.integrations.trl.runs import Script
from tests.support.models import Layout

SFT, DPO, GRPO = (Script(method).with_options(max_steps=4) for method in ["SFT", "DPO", "GRPO"])
REPLICAS = Layout(1, 1, 2)
slow = pytest.mark.slow


def on(model, script, **options):
    return dataclasses.replace(script.with_options(**options), model=model)


# The fourth step has one record, so the second replica has a filler.
_DPO_TERMS = {
    "sft": DPO.with_options(loss_type=["sigmoid", "sft"], loss_weights=[1.0, 0.5]),
    "weighted sft": DPO.with_options(loss_type=["sft"], use_weighting=True, gradient_accumulation_steps=2),
    "aot": DPO.with_options(loss_type=["aot", "aot_unpaired"], ld_alpha=0.5, precompute_ref_log_probs=True),
    "an adapter": dataclasses.replace(DPO.with_options(loss_type=["aot_unpaired", "sft"]), adapter="loaded"),
}


@pytest.mark.parametrize(
    ("term", "layout", "fsdp"),
    [
        ("sft", REPLICAS, False),
        pytest.param("weighted sft", Layout(1, 2, 2), False, marks=slow),
        pytest.param("aot", Layout(2, 1, 2), False, marks=slow),
        pytest.param("an adapter", REPLICAS, True, marks=slow),
    ],
    ids=str,
)
def test_dpo(ranks, tmp_path, term, layout, fsdp):
    runs.check(ranks, _DPO_TERMS[term], layout, tmp_path, fsdp=fsdp)


@slow
def test_the_other_types_of_dpo_are_means_over_rows(ranks, tmp_path):
    script = DPO.with_options(loss_type=list(LOSS_TYPES[trl.DPOConfig].additive), label_smoothing=0.1, beta=1.0)
    runs.check(ranks, script.with_options(use_weighting=True, ld_alpha=0.5), REPLICAS, tmp_path)


def uneven_completions(prompts, trainer):
    """The first replica's are the shorter ones, and their lengths repeat, so that the shuffle decides their steps."""
    rollouts = runs.scripted_completions(prompts, trainer)
    first_row = trainer.accelerator.process_index * len(prompts)
    for row, ids in enumerate(rollouts["completion_ids"], first_row):
        ids[:0] = [5 + row] * (row // 3)
    return rollouts


def grpo_run(script, layout, source, folder):
    return runs.finish(runs.trainer_for(script, layout, source, folder, rollout_func=uneven_completions), folder)


_GRPO_TERMS = {
    "entropy bonus": GRPO.with_options(entropy_coef=0.1, gradient_accumulation_steps=2),
    "adaptive entropy": GRPO.with_options(use_adaptive_entropy=True, entropy_target=9.0, top_entropy_quantile=0.5),
    "bnpo": GRPO.with_options(loss_type="bnpo"),
    "a generation for two steps": GRPO.with_options(steps_per_generation=2, loss_type="grpo"),
    # Its positions are learned, and TRL counts them from the start of the padding.
    "padded prompts": on("gpt2", GRPO, num_generations=2, loss_type="dr_grpo"),
    **{name: GRPO.with_options(loss_type=name, num_iterations=2) for name in ("cispo", "sapo", "luspo", "vespo")},
    "experts": on("mixtral", GRPO, entropy_coef=0.1),
}


@pytest.mark.parametrize(
    ("term", "layout"),
    [
        ("entropy bonus", REPLICAS),
        *(pytest.param(term, REPLICAS, marks=slow) for term in list(_GRPO_TERMS)[1:]),
        pytest.param("entropy bonus", Layout(1, 2, 2), marks=slow),
    ],
    ids=str,
)
def test_grpo(ranks, tmp_path, term, layout):
    script = _GRPO_TERMS[term]
    results = ranks.run(layout.size, grpo_run, script, layout, runs.sources(), tmp_path)
    runs.assert_close(results, [grpo_run(script, None, runs.sources(), tmp_path / "stock")] * layout.size)
    runs.assert_close(runs.weights_in(tmp_path / "final"), runs.weights_in(tmp_path / "stock" / "final"))


@pytest.mark.parametrize(
    ("layout", "fused"),
    [
        (Layout(1, 2), True),  # its first stage has no router
        (REPLICAS, False),
        pytest.param(Layout(2, 1), True, marks=slow),
        pytest.param(Layout(2, 1, sequence=True), False, marks=slow),
        pytest.param(Layout(1, 1, context=2), False, marks=slow),
        pytest.param(Layout(1, 1, 2, expert=2), True, marks=slow),
        pytest.param(Layout(1, 2, 2), False, marks=slow),
    ],
    ids=str,
)
def test_trls_routers_loss_holds_for_a_model_that_has_none_of_its_own(ranks, tmp_path, layout, fused):
    script = on("glm4_moe", SFT, router_aux_loss_coef=0.1)
    runs.check(ranks, script, layout, tmp_path, fused=fused)
    assert runs.reference(script, None)[0][0]["aux_loss"] > 1


@slow
@pytest.mark.parametrize("script", [SFT.with_options(gradient_accumulation_steps=2), DPO], ids=["SFT", "DPO"])
def test_a_models_own_routers_loss(ranks, tmp_path, script):
    runs.check(ranks, on("mixtral", script), REPLICAS, tmp_path)


@slow
def test_a_fused_model_in_one_process_keeps_the_routers_loss(tmp_path):
    script = on("glm4_moe", SFT, router_aux_loss_coef=0.1)
    runs.assert_close(runs.run(script, "whole", runs.sources(), tmp_path), runs.reference(script, None)[0])


@slow
@pytest.mark.parametrize("script", [SFT, SFT.with_options(loss_type="nll")], ids=["by default", "by the model's loss"])
def test_a_multimodal_mixtures_routers_loss_over_stages(ranks, tmp_path, script):
    script = on(runs.WITH_TOWER, script, max_steps=2)
    runs.check(ranks, script, Layout(1, 2), tmp_path)
    assert runs.reference(script, None)[0][0]["aux_loss"] > 1
