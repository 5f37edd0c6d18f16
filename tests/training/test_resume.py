"""A run that is killed and resumed ends as one that was not."""

import functools
import json
import os
import shutil
import signal
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from oslo.checkpoint.merge import merge_folder
from oslo.training import AdaLomo, Evaluator, EvaluatorForPerplexity, Lomo, PPLMetric
from oslo.training.data.loader import pad
from oslo.training.reporting.evaluators import BaseMetric
from tests.support import models
from tests.support.compare import assert_same, error_from, weights
from tests.support.models import Layout
from tests.support.ranks import job
from tests.support.training import GPT2, TINY, Signal, StopAfter, config_for, records, slow, trainer_for, zero

DROPOUT = {"resid_pdrop": 0.2, "attn_pdrop": 0.2}
SAMPLE = Path(__file__).parent / "samples/trainer-v1"


def adam(model):
    """With an epsilon that keeps rounding from turning into whole steps, and a scheduler that has a state."""
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.01, eps=1e-3)
    return {"optimizer": optimizer, "lr_scheduler": torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 6], 0.5)}


def lomo(model, cls=Lomo):
    return {"optimizer": cls(model, 0.03, clip_grad_norm=0.5)}


def run(layout, folder, callback=None, resume=None, **values):
    """Three steps in an epoch, so step 4 is in the middle of the second."""
    trainer = trainer_for(layout, folder, **{"arguments": adam, "train_epochs": 3, "save_per_n_steps": 2, **values})
    trainer.callbacks += [callback] if callback else []
    state = trainer.train(resume)
    trainer.save_model(folder / "final")
    return state.step, state.history.get("loss")


def final(folder):
    return load_file(next((folder / "final").glob("*.safetensors")))


def killed(layout, folder, number, values):
    with job(layout.size, functools.partial(run, layout, folder, Signal(number, 5), **values)) as processes:
        for process in processes:
            process.join(120)
        return [process.exitcode for process in processes]


LORA = peft.LoraConfig(r=4, target_modules="all-linear", lora_dropout=0.0)
PROMPT = peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=3, encoder_hidden_size=8)
LOMO_UNDER_ZERO_3 = {"ds_config": zero(3), "arguments": lomo, "accumulated": 1}


@pytest.mark.slow
@pytest.mark.parametrize("layout", [Layout(2, 1), slow(Layout(2, 1, 2))], ids=str)
def test_sigkill_and_sigterm_lose_nothing_at_the_same_layout_with_dropout(ranks, tmp_path, layout):
    values = {"overrides": DROPOUT}
    whole = ranks.run(layout.size, run, layout, tmp_path / "whole", **values)[0]

    assert killed(layout, tmp_path / "kill", signal.SIGKILL, values)[-1] == -signal.SIGKILL
    assert sorted(path.name for path in (tmp_path / "kill").iterdir()) == ["checkpoint-2", "checkpoint-4"]
    assert killed(layout, tmp_path / "term", signal.SIGTERM, values) == [143] * layout.size  # one rank got it
    assert sorted(path.name for path in (tmp_path / "term").iterdir()) == ["checkpoint-4", "checkpoint-5"]
    for folder in (tmp_path / "kill", tmp_path / "term"):
        assert ranks.run(layout.size, run, layout, folder, resume=True, **values)[0] == whole
        assert_same([final(folder)], final(tmp_path / "whole"), 0)


@pytest.mark.sampled(every=4)
@pytest.mark.parametrize(
    ("before", "after", "values"),
    [
        slow(Layout(2, 2), Layout(1, 1, 2), {}),
        (Layout(1, 1, 2), Layout(2, 2, schedule="interleaved"), {}),
        (Layout(2, 2), Layout(1, 1), {"adapter": LORA}),
        (Layout(2, 1), Layout(1, 2), {"adapter": PROMPT}),
        slow(Layout(1, 2), Layout(1, 2), {"adapter": PROMPT}),
        (Layout(1, 2, 2), Layout(1, 2, 2), {"ds_config": zero(1), "overrides": DROPOUT}),
        (Layout(1, 1, 2), Layout(1, 1, 2), {"ds_config": zero(3), "adapter": LORA, "overrides": TINY}),
        slow(Layout(2, 1, 2), Layout(2, 1, 2), {"ds_config": zero(3), "adapter": LORA}),
        (Layout(2, 1, 2), Layout(1, 1, 2), {**LOMO_UNDER_ZERO_3, "overrides": TINY}),
        slow(Layout(2, 1, 2), Layout(1, 1, 2), LOMO_UNDER_ZERO_3),
        (
            Layout(2, 1),
            Layout(1, 1, 2),
            {"name": "LlamaForCausalLM", "arguments": functools.partial(lomo, cls=AdaLomo), "accumulated": 1},
        ),
    ],
    ids=lambda value: str(value) if isinstance(value, Layout) else "+".join(value),
)
def test_a_run_resumes_in_the_middle_of_epoch_two(ranks, tmp_path, before, after, values):
    steps, losses = ranks.run(before.size, run, before, tmp_path / "whole", keep_checkpoints=4, **values)[0]
    resumed = ranks.run(after.size, run, after, tmp_path / "rest", None, tmp_path / "whole/checkpoint-4", **values)[0]
    assert steps == 9
    tolerance = 0 if before == after else 1e-5
    assert_same([torch.tensor(resumed[1])], torch.tensor(losses), tolerance)
    assert_same([final(tmp_path / "rest")], final(tmp_path / "whole"), tolerance)


def resume_error(layout, folder, resume, values):
    return error_from(run, layout, folder, None, resume, **values)


def test_what_cannot_resume_says_why_on_every_rank(ranks, tmp_path):
    layout, values = Layout(1, 1, 2), {"ds_config": zero(2)}
    ranks.run(2, run, layout, tmp_path, StopAfter(2), **values)
    for other, resume, changes, words in [
        (Layout(2, 1), True, {}, "cannot move to"),
        (layout, True, {"ds_config": None}, "optimizer_held_by=ZeRO 2"),
        (layout, True, {"batch_size": 1}, "global_batch=8, not 4"),
        (layout, True, {"data": records(20)}, "records=21, not 20"),
        (layout, None, {}, "has checkpoints, which this run would overwrite"),
        (layout, tmp_path / "final", {}, "is not a trainer's checkpoint"),
    ]:
        errors = ranks.run(2, resume_error, other, tmp_path, resume, values | changes)
        assert all(words in error for error in errors), errors


@pytest.mark.parametrize(
    "pattern", ["oslo_trainer.json", "*/ranks.pt", "*/others.pt", "*/*.safetensors", "*.safetensors"]
)
def test_a_damaged_checkpoint_is_named(ranks, tmp_path, pattern):
    shutil.copytree(SAMPLE / "checkpoint-4", tmp_path / "saved")
    path = next((tmp_path / "saved").glob(pattern))
    path.write_bytes(path.read_bytes()[:60])
    (error,) = ranks.run(1, resume_error, Layout(1, 1), tmp_path, tmp_path / "saved", {"overrides": TINY})
    assert error.startswith("OSError") and str(tmp_path / "saved") in error


def test_version_1_resumes(ranks, tmp_path):
    """The sample was saved at 2 x 2."""
    assert json.loads((SAMPLE / "checkpoint-4/oslo_trainer.json").read_text())["version"] == 1
    ranks.run(1, run, Layout(1, 1), tmp_path, None, SAMPLE, overrides=TINY)
    assert_same([final(tmp_path)], final(SAMPLE))


def test_a_sample_with_its_record_and_checksums_resumes_as_its_own_run_only(ranks, tmp_path):
    """The sample was saved on two tensor ranks."""
    sample = SAMPLE.with_name("trainer-v1-record")
    ranks.run(1, run, Layout(1, 1), tmp_path, None, sample, overrides=TINY)
    assert_same([final(tmp_path)], final(sample))
    (error,) = ranks.run(1, resume_error, Layout(1, 1), tmp_path, sample, {"overrides": TINY, "data": records(seed=1)})
    assert "other training data" in error


def saves_with_snapshots(folder):
    """Copies the folder before each rename of the second save, as a kill would leave it."""
    trainer = trainer_for(Layout(1, 1), folder, overrides=TINY, arguments=adam, max_steps=1)
    trainer.train()
    trainer.save_checkpoint(folder / "one")
    states = {1: weights(trainer.model)}
    trainer.total_steps = 2
    trainer.train()
    states[2], replace, copies = weights(trainer.model), os.replace, []

    def copy_first(*paths):
        copies.append(shutil.copytree(folder / "one", folder / f"copy-{len(copies)}"))
        replace(*paths)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "replace", copy_first)
        trainer.save_checkpoint(folder / "one")
    steps = []
    for copy in (*copies, folder / "one"):
        trainer.load_checkpoint(copy)
        assert_same([weights(trainer.model)], states[trainer.state.step], 0)
        assert {int(state["step"]) for state in trainer.optimizer.state.values()} == {trainer.state.step}
        steps.append(trainer.state.step)
    return steps, len(list((folder / "one").glob("optimizer-*")))


def test_a_kill_at_any_moment_of_a_save_leaves_weights_and_state_of_one_step(ranks, tmp_path):
    ((steps, folders),) = ranks.run(1, saves_with_snapshots, tmp_path)
    assert steps == sorted(steps) and steps.count(1) > 1 and steps.count(2) > 1 and folders == 1


class Scripted(BaseMetric):
    greater_is_better = False

    def __init__(self):
        self.values = iter([9, 5, 1, 4, 3, 2])

    def update(self, result): ...

    def get_metric(self):
        return next(self.values)


class Nothing(Evaluator):
    def eval_fn(self, batch):
        return {}


def keeps_the_best(folder):
    def arguments(model):
        return {"evaluators": [Nothing(model, config_for(Layout(2, 1), folder), records(1), {"score": Scripted()})]}

    values = {"max_steps": 5, "eval_per_n_steps": 1, "save_per_n_steps": 1, "load_best_at_end": True}
    trainer = trainer_for(Layout(2, 1), folder, arguments=arguments, **values)
    return trainer.train().best_checkpoint, weights(trainer.model)


def test_the_last_few_and_the_best_are_kept(ranks, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    best, results = zip(*ranks.run(2, keeps_the_best, tmp_path), strict=True)
    assert best == ("checkpoint-2",) * 2
    assert sorted(os.listdir(tmp_path)) == ["checkpoint-2", "checkpoint-4", "checkpoint-5", "notes.txt"]
    merge_folder(tmp_path / "checkpoint-2", tmp_path / "merged")
    assert_same(results, weights(transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "merged")))


def lomo_loss(folder):
    layout = Layout(2, 1, 2)
    trainer = trainer_for(layout, folder, arguments=lomo, ds_config=zero(3), accumulated=1, max_steps=3)
    evaluator = EvaluatorForPerplexity(trainer.model, trainer.config, records(5, seed=1), {"ppl": PPLMetric()})
    before = evaluator.eval()["ppl"]
    trainer.train()
    trainer.save_model(folder)
    return before, evaluator.eval()["ppl"]


def test_lomo_under_zero_3_has_the_same_loss_when_reloaded(ranks, tmp_path):
    (before, after), *_ = ranks.run(4, lomo_loss, tmp_path)
    reloaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(**pad(records(5, seed=1))).loss.exp()
    assert after == pytest.approx(reloaded.item(), rel=1e-5)
    assert before == pytest.approx(models.plain(GPT2)(**pad(records(5, seed=1))).loss.exp().item(), rel=1e-5)
    assert abs(after / before - 1) > 1e-4
