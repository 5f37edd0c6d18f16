"""Periodic checkpoints are whole or absent, plain transformers loads them, and any layout resumes from them."""

import json
import os
import shutil
import signal
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import transformers

import oslo
from tests.integrations import runs
from tests.integrations.runs import LLAMA, Script, assert_close, weights_in
from tests.integrations.test_same_answer import with_streams
from tests.support import models
from tests.support.compare import error_from
from tests.support.models import Layout
from tests.support.ranks import TIMEOUT, job

slow = pytest.mark.slow
SAMPLE = Path(__file__).parent / "samples" / "resume-v1"
SAVING = Script().with_arguments(save_strategy="steps", save_steps=3, save_total_limit=2)
TENSOR, STAGES, REPLICAS = Layout(2, 1), Layout(1, 2), Layout(1, 1, 2)


class DiesWhileSaving:
    """In the checkpoint of step 9, after the weights and the optimizer's state."""

    def _save_scaler(self, output_dir):
        if self.state.global_step == 9:
            torch.distributed.barrier()
            os.kill(os.getpid(), signal.SIGKILL)


def run_until_killed(script, layout, folder, loading):
    runs.run(
        Script(script.name, script.lora, script.arguments, DiesWhileSaving, script.extras), layout, folder, **loading
    )


def kill(script, layout, folder, **loading):
    with job(layout.size, run_until_killed, script, layout, folder, loading) as processes:
        for process in processes:
            process.join(TIMEOUT)
        assert -signal.SIGKILL in [process.exitcode for process in processes]
    assert sorted(path.name for path in folder.glob("checkpoint-*")) == ["checkpoint-3", "checkpoint-6"]


@pytest.mark.parametrize(
    ("script", "before", "after", "fsdp"),
    [
        pytest.param(SAVING, STAGES, Layout(2, 1, 2), False, id="other"),
        pytest.param(SAVING, Layout(2, 2), Layout(2, 2), False, id="same", marks=slow),
        pytest.param(SAVING, Layout(1, 2, 2), Layout(1, 1), False, id="one-process", marks=slow),
        pytest.param(SAVING, Layout(2, 1, 2), Layout(1, 2, 2), True, id="fsdp", marks=slow),
        pytest.param(Script(lora=True, arguments=SAVING.arguments), TENSOR, TENSOR, False, id="lora-same", marks=slow),
        pytest.param(
            Script(lora=True, arguments=SAVING.arguments), TENSOR, Layout(1, 2, 2), True, id="lora", marks=slow
        ),
        pytest.param(
            Script(extras=with_streams, arguments=SAVING.arguments), TENSOR, REPLICAS, False, id="stream", marks=slow
        ),
    ],
)
def test_killed_and_resumed_it_ends_as_an_uninterrupted_run(ranks, tmp_path, script, before, after, fsdp):
    kill(script, before, tmp_path, fsdp=fsdp)
    results = ranks.run(after.size, runs.run, script, after, tmp_path, resume=True, fsdp=fsdp)
    logs, expected = runs.reference(script, tmp_path / "start")

    assert_close(weights_in(tmp_path / "final"), weights_in(expected / "final"))
    assert_close([entry for entry in results[0] if "loss" in entry], [entry for entry in logs if "loss" in entry])
    assert_close(weights_in(tmp_path / "checkpoint-9"), weights_in(expected / "checkpoint-9"))
    assert {path.name for path in tmp_path.iterdir()} - {"start"} == {"checkpoint-9", "checkpoint-10", "final"}


def run_with_noise(layout, folder, resume):
    script = SAVING.with_arguments(
        save_total_limit=None, train_sampling_strategy="group_by_length", neftune_noise_alpha=5
    )
    model = models.sharded(LLAMA, layout, attention_dropout=0.2)
    return runs.run(script, layout, folder, resume, model=model)


@slow
def test_dropout_noise_and_the_order_of_records_resume_exactly(ranks, tmp_path):
    layout = Layout(2, 1, 2)
    ranks.run(4, run_with_noise, layout, tmp_path / "whole", None)
    ranks.run(4, run_with_noise, layout, tmp_path / "resumed", str(tmp_path / "whole" / "checkpoint-6"))
    resumed, whole = (weights_in(tmp_path / name / "final") for name in ("resumed", "whole"))
    torch.testing.assert_close(resumed, whole, rtol=0, atol=1e-7)


def with_early_stopping():
    return {"callbacks": [transformers.EarlyStoppingCallback(2)]}


@pytest.mark.parametrize(
    ("layout", "lora", "only_model"),
    [
        (STAGES, False, False),
        pytest.param(Layout(2, 2), True, False, marks=slow),
        pytest.param(TENSOR, True, True, marks=slow),
    ],
    ids=str,
)
def test_the_best_model_is_loaded_at_the_end(ranks, tmp_path, layout, lora, only_model):
    """The metric never improves, so the first checkpoint stays the best, and the run stops early."""
    script = Script(lora=lora, extras=with_early_stopping).with_arguments(
        eval_strategy="steps",
        save_strategy="steps",
        eval_steps=2,
        save_steps=2,
        save_total_limit=1,
        save_only_model=only_model,
        load_best_model_at_end=True,
        metric_for_best_model="targets",
    )
    expected = runs.check(ranks, script, layout, tmp_path)
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-2"]
    assert_close(weights_in(tmp_path / "final"), weights_in(tmp_path / "checkpoint-2"))
    state, expected_state = (runs.saved_state(folder / "checkpoint-2") for folder in (tmp_path, expected))
    assert state["stateful_callbacks"] == expected_state["stateful_callbacks"]
    assert state["best_model_checkpoint"] == str(tmp_path / "checkpoint-2")


def run_experts(layout, folder, resume):
    """A Mixtral's files have a tensor for each expert, and the model has them stacked."""
    sizes = {"hidden_size": 16, "intermediate_size": 12, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(vocab_size=models.VOCABULARY, num_hidden_layers=2, num_local_experts=4, **sizes)
    model = oslo.parallelize(models.randomized(transformers.MixtralForCausalLM(config)), **layout.arguments)
    runs.run(SAVING.with_arguments(max_steps=5), layout, folder, resume, model=model)


def run_p_tuning(layout, folder, resume):
    torch.manual_seed(0)
    config = peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=2, encoder_hidden_size=8)
    model = oslo.get_peft_model(models.sharded(LLAMA, layout), config)
    trainer = runs.trainer_for(SAVING.with_arguments(max_steps=5), layout, folder, model=model)
    trainer.train(resume)
    trainer.save_model(str(folder / "final"))


@slow
@pytest.mark.parametrize("run", [run_experts, run_p_tuning])
def test_weights_whose_files_differ_from_the_model_resume(ranks, tmp_path, run):
    ranks.run(2, run, TENSOR, tmp_path / "whole", None)
    ranks.run(2, run, STAGES, tmp_path / "resumed", str(tmp_path / "whole" / "checkpoint-3"))
    assert_close(*(weights_in(tmp_path / name / "final") for name in ("resumed", "whole")))


def sample_model():
    sizes = {"hidden_size": 4, "num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 4}
    return models.plain(LLAMA, num_hidden_layers=2, tie_word_embeddings=True, **sizes)


SAMPLE_SCRIPT = Script().with_arguments(max_steps=5, save_strategy="steps", save_steps=3)


def run_sample(layout, folder, resume=None, **arguments):
    """The sample is checkpoint-3 of this run on two stages, without its training_args.bin."""
    model = sample_model() if layout is None else oslo.parallelize(sample_model(), **layout.arguments)
    runs.run(SAMPLE_SCRIPT.with_arguments(**arguments), layout, folder, resume, model=model)


def test_version_1_of_the_format_still_resumes(ranks, tmp_path):
    ranks.run(2, run_sample, TENSOR, tmp_path / "resumed", str(SAMPLE))
    run_sample(None, tmp_path / "stock")
    assert_close(weights_in(tmp_path / "resumed" / "final"), weights_in(tmp_path / "stock" / "final"))
    transformers.AutoModelForCausalLM.from_pretrained(SAMPLE)


def from_the_future(folder):
    record = json.loads((folder / "oslo_resume.json").read_text())
    (folder / "oslo_resume.json").write_text(json.dumps(record | {"version": 2}))


def truncated(folder):
    os.truncate(folder / "optimizer" / "groups.pt", 100)


def of_one_process(folder):
    (folder / "optimizer.pt").touch()


def of_another_model(folder):
    models.plain(LLAMA).save_pretrained(folder)


@pytest.mark.parametrize(
    ("change", "arguments", "message"),
    [
        (from_the_future, {}, "format version 2"),
        (truncated, {}, "is damaged"),
        (of_one_process, {}, "a model that is not parallel"),
        (of_another_model, {}, "is of another model"),
        (os.listdir, {"per_device_train_batch_size": 4}, "took 8 records a step, and this run takes 4"),
    ],
)
@pytest.mark.sampled(every=2)
def test_a_checkpoint_that_does_not_fit_is_refused_on_every_rank(ranks, tmp_path, change, arguments, message):
    change(checkpoint := shutil.copytree(SAMPLE, tmp_path / "checkpoint-3"))
    for error in ranks.run(2, error_from, run_sample, TENSOR, tmp_path, str(checkpoint), **arguments):
        assert message in error


@pytest.fixture(scope="module")
def fresh_checkpoint(ranks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    ranks.run(2, run_sample, STAGES, folder, max_steps=3)
    return folder / "checkpoint-3"


@pytest.mark.parametrize("pattern", ["model.safetensors", "optimizer/*.safetensors"])
def test_one_changed_bit_is_found_on_every_rank(ranks, fresh_checkpoint, tmp_path, pattern):
    checkpoint = shutil.copytree(fresh_checkpoint, tmp_path / "checkpoint-3")
    path = next(checkpoint.glob(pattern))
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    for error in ranks.run(2, error_from, run_sample, TENSOR, tmp_path, str(checkpoint)):
        assert f"{path} is damaged: its checksum" in error


def test_the_weights_still_load_once_the_optimizers_state_is_removed(ranks, fresh_checkpoint, tmp_path):
    checkpoint = shutil.copytree(fresh_checkpoint, tmp_path / "checkpoint-3")
    shutil.rmtree(checkpoint / "optimizer")
    ranks.run(2, run_sample, TENSOR, tmp_path, str(checkpoint), max_steps=3)
    assert_close(weights_in(tmp_path / "final"), weights_in(fresh_checkpoint))


def test_a_model_that_is_not_parallel_does_not_resume_without_the_optimizer(tmp_path):
    shutil.copytree(SAMPLE, tmp_path / "checkpoint-3")
    args = oslo.TrainingArguments(str(tmp_path), max_steps=5)
    with pytest.raises(ValueError, match="load the model with from_pretrained_with_parallel"):
        oslo.Trainer(sample_model(), args, runs.collate, runs.records(LLAMA, 8, 0)).train(True)
    with pytest.raises(FileNotFoundError, match=r"optimizer\.pt"):
        run_sample(None, tmp_path, True)


def uploads(layout, folder):
    script = SAVING.with_arguments(max_steps=3, push_to_hub=True, hub_model_id="me/model", hub_strategy="checkpoint")
    found = []
    with mock.patch("transformers.trainer.hf_api") as api:
        api().upload_folder.side_effect = lambda folder_path, **_: found.append(os.listdir(folder_path)) or mock.Mock()
        runs.trainer_for(script, layout, folder).train()
    return found


@slow
def test_the_first_rank_uploads_the_finished_checkpoint(ranks, tmp_path):
    (model, checkpoint), others = ranks.run(2, uploads, TENSOR, tmp_path)
    assert "model.safetensors" in model and {"trainer_state.json", "optimizer"} <= set(checkpoint) and not others
