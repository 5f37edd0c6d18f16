"""A run that is stopped and resumed ends with the weights of one that is not."""

from pathlib import Path

import pytest
import torch
import transformers

from oslo.integrations.trl import rollouts_file
from tests.integrations.trl import runs
from tests.integrations.trl.runs import Script
from tests.support.compare import error_from
from tests.support.models import Layout


class DiesAfterSix(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 6:
            raise RuntimeError("killed")


def _trainer(script, layout, source, folder, **arguments):
    if script.method == "GRPO" and (layout.data == 1 or "steps_per_generation" in dict(script.options)):
        arguments["rollout_func"] = None  # the model samples
    return runs.trainer_for(script, layout, source, folder, **arguments)


def killed(script, layout, source, folder, **loading):
    saving = script.with_options(save_strategy="steps", save_steps=5)
    return error_from(_trainer(saving, layout, source, folder, loading=loading, callbacks=[DiesAfterSix()]).train)


def uninterrupted_then_killed(script, layout, source, folder):
    runs.finish(_trainer(script, layout, source, folder / "whole"), folder / "whole")
    return killed(script, layout, source, folder)


def resumed(script, layout, source, folder, **loading):
    trainer = _trainer(script, layout, source, folder, loading=loading)
    runs.finish(trainer, folder, resume=True)
    return trainer.state.global_step


_SCRIPTS = {
    "SFT": Script("SFT"),
    "SFT with LoRA": Script("SFT", "config"),
    "DPO with a synced reference": Script("DPO").with_options(sync_ref_model=True, ref_model_sync_steps=3),
    "DPO with a ref adapter": Script("DPO", "loaded"),
    "GRPO": Script("GRPO"),
}


@pytest.mark.slow
@pytest.mark.parametrize("layout", [Layout(2, 1), Layout(1, 2)], ids=["same layout", "another"])
@pytest.mark.parametrize("name", _SCRIPTS)
def test_a_killed_run_resumes(ranks, tmp_path, name, layout):
    script = _SCRIPTS[name]
    errors = ranks.run(2, uninterrupted_then_killed, script, Layout(2, 1), runs.sources(), tmp_path)
    assert errors == ["RuntimeError: killed"] * 2
    assert (tmp_path / "checkpoint-5").is_dir()
    assert ranks.run(2, resumed, script, layout, runs.sources(), tmp_path) == [10, 10]
    runs.assert_close(runs.weights_in(tmp_path / "final"), runs.weights_in(tmp_path / "whole" / "final"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "fsdp_before", "fsdp_after"),
    [("SFT", True, False), ("DPO with a synced reference", True, True), ("GRPO", False, True)],
)
def test_replicas_resume_with_or_without_fsdp(ranks, tmp_path, name, fsdp_before, fsdp_after):
    script = _SCRIPTS[name]
    errors = ranks.run(4, killed, script, Layout(1, 2, 2), runs.sources(), tmp_path, fsdp=fsdp_before)
    assert errors == ["RuntimeError: killed"] * 4
    assert ranks.run(4, resumed, script, Layout(2, 1, 2), runs.sources(), tmp_path, fsdp=fsdp_after) == [10] * 4
    runs.assert_close(runs.weights_in(tmp_path / "final"), runs.reference(script, None)[1])


@pytest.mark.slow
def test_replicas_go_on_with_the_rollouts_that_they_had_drawn(ranks, tmp_path):
    script, layout = Script("GRPO").with_options(steps_per_generation=3, max_steps=7), Layout(1, 1, 2)
    ranks.run(2, uninterrupted_then_killed, script, layout, runs.sources(), tmp_path)
    assert ranks.run(2, resumed, script, layout, runs.sources(), tmp_path) == [7, 7]
    runs.assert_close(runs.weights_in(tmp_path / "final"), runs.weights_in(tmp_path / "whole" / "final"))


def test_the_first_version_of_a_checkpoints_rollouts_opens():
    first, second = rollouts_file.read(Path(__file__).parents[1] / "samples" / "rollouts-v1", torch.device("cpu"))
    assert (len(first.batches), first.batches_taken, first.are_of_all_replicas) == (3, 5, True)
    assert len(second.batches[2]["completion_ids"]) == runs.GLOBAL_BATCH
