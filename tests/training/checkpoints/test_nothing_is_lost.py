"""Signals, reruns, failing logs and damaged checkpoints cost no run its results."""

import functools
import json
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
import transformers
from safetensors.torch import load_file

from oslo.training import Callback, TrainConfig
from tests.support.commands import printed_by
from tests.support.compare import assert_same, error_from, weights
from tests.support.models import Layout
from tests.support.training import Signal, contents, records, refusal_of, tiny_model, tiny_trainer, train_command

ONE = Layout(1, 1)


def train(folder, resume=None, callback=None, layout=ONE, **values):
    """Returns the exit status, and the weights."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # which a background job starts without
    trainer = tiny_trainer(layout, folder, **values)
    trainer.callbacks += [callback] if callback else []
    try:
        trainer.train(resume)
        trainer.save_model()
    except SystemExit as error:
        return error.code, None
    return 0, weights(trainer.model).values


def names(folder):
    return sorted(path.name for path in folder.iterdir() if path.is_dir())


@pytest.mark.parametrize("stop", [1, 2], ids=["before A's checkpoints", "at one of them"])
def test_a_run_that_is_terminated_in_anothers_folder_resumes_as_itself(ranks, tmp_path, stop):
    out, other = tmp_path / "out", {"data": records(seed=1)}
    ranks.run(1, train, out, save_per_n_steps=2)
    first_run = contents(out)
    assert ranks.run(1, train, out, None, Signal(signal.SIGTERM, stop), **other)[0][0] == 143
    assert_same(ranks.run(1, train, out, True, **other), ranks.run(1, train, tmp_path / "alone", **other)[0], 0)
    assert contents(out / "earlier-1") | contents(out / "earlier-2") == first_run


@pytest.mark.parametrize("flags", [["--save-per-n-steps", 3], ["--peft-type", "LoRA"]], ids=["checkpoints", "adapter"])
def test_a_rerun_works_and_sets_the_finished_run_aside(ranks, tmp_path, flags):
    command, out = [*train_command(tmp_path), *flags], tmp_path / "out"
    ranks.run(1, printed_by, command)
    first_run = contents(out)
    (out / "notes.json").write_text("mine")
    assert "earlier-1" in ranks.run(1, printed_by, [*command, "--learning-rate", 3e-5])[0]
    assert contents(out / "earlier-1") == first_run and (out / "notes.json").read_text() == "mine"
    assert TrainConfig.from_file(out / "train_config.yaml").learning_rate == 3e-5
    (result,) = out.glob("*.safetensors")
    assert result.read_bytes() != first_run[result.name]


def test_a_run_is_refused_if_it_would_have_to_move_its_own_model(ranks, tmp_path):
    command = [*train_command(tmp_path), "--save-per-n-steps", 3]
    ranks.run(1, printed_by, command)
    before = contents(tmp_path / "out")
    (error,) = ranks.run(1, refusal_of, [*command, "--model", tmp_path / "out/checkpoint-3"])
    assert "would have to make way" in error and contents(tmp_path / "out") == before


def test_a_checkpoint_of_transformers_own_trainer_is_set_aside(ranks, tmp_path):
    tiny_model().save_pretrained(tmp_path / "checkpoint-2")
    before = contents(tmp_path)
    ranks.run(1, train, tmp_path, save_per_n_steps=2)
    assert contents(tmp_path / "earlier-1") == before


def test_going_back_to_a_checkpoint_sets_the_later_ones_aside(ranks, tmp_path):
    ranks.run(1, train, tmp_path, save_per_n_steps=2)
    abandoned = contents(tmp_path / "checkpoint-4")
    ranks.run(1, train, tmp_path, tmp_path / "checkpoint-2", Signal(signal.SIGTERM, 3), learning_rate=1e-5)
    assert names(tmp_path) == ["checkpoint-2", "checkpoint-3", "earlier-1"]
    assert contents(tmp_path / "earlier-1/checkpoint-4") == abandoned


def saves_twice(folder, method, tokenizer):
    trainer = tiny_trainer(ONE, folder, arguments={"tokenizer": tokenizer})
    for _ in range(2):
        getattr(trainer, method)(folder / "saved")


@pytest.mark.parametrize("method", ["save_model", "save_checkpoint"])
def test_a_save_to_any_folder_replaces_only_its_own_runs_files(ranks, tmp_path, method):
    tokenizer = transformers.ByT5Tokenizer(extra_ids=0)
    tokenizer.chat_template = "the first run's"
    ranks.run(1, saves_twice, tmp_path, method, tokenizer)
    first_run = contents(tmp_path / "saved")
    tokenizer.chat_template = None
    ranks.run(1, saves_twice, tmp_path, method, tokenizer)
    assert contents(tmp_path / "saved/earlier-1") == first_run and not (tmp_path / "saved/earlier-2").exists()
    assert transformers.ByT5Tokenizer.from_pretrained(tmp_path / "saved").chat_template is None


def with_drawing(draw, *arguments, **values):
    """matplotlib takes longer than these runs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("oslo.training.reporting.logs.draw_curves", draw)
        return train(*arguments, report_to=["csv"], **values)


def draw_losses(history, path):
    path.write_text(json.dumps(history["loss"]))


def test_resuming_into_another_runs_folder_keeps_that_runs_logs(ranks, tmp_path):
    ranks.run(1, with_drawing, draw_losses, tmp_path / "a", data=records(seed=1))
    ranks.run(1, with_drawing, draw_losses, tmp_path / "b", save_per_n_steps=3)
    before = contents(tmp_path / "a")
    ranks.run(1, with_drawing, draw_losses, tmp_path / "a", tmp_path / "b")
    after = contents(tmp_path / "a")
    assert all(after[f"{name}.1"] == before[name] != after[name] for name in ("logs/loss.csv", "curves.png"))


class BreaksTheLogs(Callback):
    def on_step_end(self, trainer, report):
        if report.step == 1 and trainer.model.mpu.world.rank == 0:
            shutil.rmtree(f"{trainer.config.output_dir}/logs")  # so the evaluation's file cannot be made


def with_failing_logs(folder):
    (folder / "curves.png").mkdir(exist_ok=True)
    values = {"arguments": {"eval_dataset": records(2)}, "eval_on_start": False}
    with pytest.warns(UserWarning, match="could not be written") as caught:
        status, _ = with_drawing(draw_losses, folder, None, BreaksTheLogs(), **values)
    return status, " ".join(str(warning.message) for warning in caught)


def test_logs_that_cannot_be_written_do_not_cost_the_model(ranks, tmp_path):
    ((status, warnings),) = ranks.run(1, with_failing_logs, tmp_path)
    assert status == 0 and "curves.png" in warnings and "CsvWriter" in warnings
    assert load_file(tmp_path / "model.safetensors")


def test_ctrl_c_on_one_rank_saves_on_all(ranks, tmp_path):
    run = functools.partial(ranks.run, 2, train, layout=Layout(2, 1))
    assert run(tmp_path / "out", None, Signal(signal.SIGINT, 2)) == [(130, None)] * 2
    assert names(tmp_path / "out") == ["checkpoint-2"]
    assert_same([run(tmp_path / "out", True)], run(tmp_path / "whole"), 0)


class ClosedPipe:
    """Like the output of a run whose `tee` the same Ctrl-C has ended."""

    is_closed = False

    def write(self, text):
        if self.is_closed:
            raise BrokenPipeError

    def flush(self):
        self.write("")

    def on_step_end(self, trainer, report):
        self.is_closed = True


def interrupted_in_a_pipe(folder):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    pipe = ClosedPipe()
    trainer = tiny_trainer(ONE, folder, arguments={"callbacks": [pipe, Signal(signal.SIGINT, 2)]})
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(sys, "stdout", pipe)
        patch.setattr(sys, "stderr", pipe)
        trainer.train()
    return signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_ctrl_c_is_still_a_keyboard_interrupt_and_survives_a_closed_pipe(ranks, tmp_path):
    assert ranks.run(1, interrupted_in_a_pipe, tmp_path) == [True]
    assert names(tmp_path) == ["checkpoint-2"]


def interrupted_while_saving(folder):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    trainer, replace = tiny_trainer(ONE, folder), os.replace

    def interrupt_first(*paths):
        patch.undo()
        signal.raise_signal(signal.SIGINT)
        replace(*paths)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "replace", interrupt_first)
        trainer.save_model()


def test_ctrl_c_waits_for_the_model_to_be_saved(ranks, tmp_path):
    ranks.run(1, interrupted_while_saving, tmp_path)
    assert transformers.GPT2LMHeadModel.from_pretrained(tmp_path).config.n_embd == 4


def pressed_three_times():
    from oslo.workers.signals import on_stop_request

    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt), on_stop_request() as received:
        for now in (10.0, 10.1, 15.0):
            patch.setattr(time, "monotonic", lambda now=now: now)
            signal.raise_signal(signal.SIGINT)
    return len(received)


def test_a_second_ctrl_c_ends_the_job_but_an_echo_of_the_first_does_not(ranks):
    assert ranks.run(1, pressed_three_times) == [2]


TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launcher", "send"),
    [([], os.killpg), ([], os.kill), ([*TORCHRUN, "--local-addr=127.0.0.1"], os.killpg)],
    ids=["from a terminal", "to the launcher alone", "torchrun"],
)
def test_ctrl_c_saves_under_a_launcher(tmp_path, launcher, send):
    flags = ["--tp", 2, "--max-steps", 100000, "--report-to", "csv"]
    command = [sys.executable, *launcher, "-m", "oslo", *map(str, [*train_command(tmp_path), *flags])]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    heed_ctrl_c = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, preexec_fn=heed_ctrl_c, **options) as process:
        try:
            deadline = time.monotonic() + 300
            while not (tmp_path / "out/logs/loss.csv").exists() and process.poll() is None:
                assert time.monotonic() < deadline
                time.sleep(0.1)
            send(process.pid, signal.SIGINT)
            output = process.communicate(timeout=120)[0]
        finally:
            process.terminate()
    assert "from which --resume continues" in output
    assert process.returncode == (1 if launcher else 130)  # torchrun reports the signal as its own failure
    (state_file,) = tmp_path.glob("out/checkpoint-*/oslo_trainer.json")
    assert json.loads(state_file.read_text())["checksums"]


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def zero_half(path):
    data = path.read_bytes()
    path.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))


@pytest.fixture(scope="module")
def three_checkpoints(ranks, tmp_path_factory):
    """The folder of a run that saved after steps 1, 2 and 3, and its weights after step 4."""
    folder = tmp_path_factory.mktemp("run")
    ((_, result),) = ranks.run(1, train, folder, save_per_n_steps=1, keep_checkpoints=4)
    shutil.rmtree(folder / "checkpoint-4")
    return folder, result


@pytest.mark.parametrize("damage", [truncate, zero_half, os.remove])
@pytest.mark.parametrize("pattern", ["*.safetensors", "oslo_split.json", "*/*.safetensors", "*/others.pt"])
def test_a_damaged_checkpoint_names_the_intact_one(ranks, three_checkpoints, tmp_path, pattern, damage):
    shutil.copytree(three_checkpoints[0], tmp_path, dirs_exist_ok=True)
    damage(path := next((tmp_path / "checkpoint-3").glob(pattern)))
    (error,) = ranks.run(1, error_from, train, tmp_path, True)
    assert error.startswith(f"OSError: {path} is") and f"--resume {tmp_path / 'checkpoint-2'}" in error


def test_the_way_out_passes_over_damaged_checkpoints_and_works(ranks, three_checkpoints, tmp_path):
    shutil.copytree(three_checkpoints[0], tmp_path, dirs_exist_ok=True)
    zero_half(tmp_path / "checkpoint-3/oslo_trainer.json")
    zero_half(next(tmp_path.glob("checkpoint-2/*.safetensors")))
    errors = ranks.run(2, error_from, train, tmp_path, True, layout=Layout(2, 1))
    assert all(f"--resume {tmp_path / 'checkpoint-1'}" in error for error in errors)
    assert_same(ranks.run(1, train, tmp_path, tmp_path / "checkpoint-1"), (0, three_checkpoints[1]), 0)
