"""`async_save`: steps go on while a checkpoint is written, and it holds the step at which it was asked for."""

import functools
import os
import signal
import threading
from unittest import mock

import pytest

from oslo.checkpoint import optimizer_state
from oslo.training import Callback
from oslo.training.checkpoints import state_file
from tests.support.compare import assert_same, error_from
from tests.support.models import Layout
from tests.support.ranks import job
from tests.training.test_resume import LORA, final, run


class HoldsTheWriter(Callback):
    """The checkpoint of step 4 cannot be written until step 5 has changed the weights and the optimizer."""

    def __init__(self):
        self.may_write = threading.Event()
        self.may_write.set()
        self.events = []

    def on_step_end(self, trainer, report):
        self.events.append(f"step {report.step}")
        if report.step == 4:
            trainer._writer.finish()
            self.may_write.clear()
        elif report.step == 5:
            self.may_write.set()

    def on_save(self, trainer, folder):
        self.events.append(folder.name)


def with_a_slow_disk(layout, folder, values):
    callback, write = HoldsTheWriter(), optimizer_state.write

    def write_later(*args):
        assert callback.may_write.wait(100), "the trainer waited for the checkpoint"
        write(*args)

    with mock.patch.object(optimizer_state, "write", write_later):
        run(layout, folder, callback, async_save=True, keep_checkpoints=4, **values)
    return callback.events


@pytest.mark.sampled(every=4)
@pytest.mark.parametrize(
    ("layout", "values"),
    [
        (Layout(1, 1), {}),
        (Layout(2, 1, 2), {}),
        (Layout(1, 2, 2), {"fsdp": True}),
        (Layout(1, 1, 2), {"fsdp": True, "adapter": LORA}),
    ],
    ids=lambda value: str(value) if isinstance(value, Layout) else "+".join(value),
)
def test_the_next_step_runs_during_the_save_and_does_not_reach_it(ranks, tmp_path, layout, values):
    for events in ranks.run(layout.size, with_a_slow_disk, layout, tmp_path / "whole", values):
        assert events.index("step 5") < events.index("checkpoint-4") < events.index("checkpoint-8")
    ranks.run(layout.size, run, layout, tmp_path / "rest", None, tmp_path / "whole/checkpoint-4", **values)
    assert_same([final(tmp_path / "rest")], final(tmp_path / "whole"), 0)


def killed_in_the_second_save(layout, folder):
    write = optimizer_state.write

    def write_then_die(state, mesh, read, inner):
        write(state, mesh, read, inner)
        if inner.parent.name == "checkpoint-4":
            os.kill(os.getpid(), signal.SIGKILL)

    with mock.patch.object(optimizer_state, "write", write_then_die):
        run(layout, folder, async_save=True, fsdp=True)


def with_a_full_disk(layout, folder):
    write = state_file.write

    def write_until_full(path, stored):
        if stored.state.step == 4:
            raise OSError("No space left on device")
        write(path, stored)

    with mock.patch.object(state_file, "write", write_until_full):
        return error_from(run, layout, folder, async_save=True, fsdp=True)


@pytest.mark.slow
def test_a_kill_or_a_full_disk_during_the_save_leaves_the_last_checkpoint_whole(ranks, tmp_path):
    layout = Layout(1, 1, 2)
    ranks.run(2, run, layout, tmp_path / "whole", fsdp=True)
    with job(2, functools.partial(killed_in_the_second_save, layout, tmp_path / "killed")) as processes:
        for process in processes:
            process.join(120)
        assert -signal.SIGKILL in [process.exitcode for process in processes]
    errors = ranks.run(2, with_a_full_disk, layout, tmp_path / "full")
    assert all("No space left on device" in error for error in errors), errors

    for folder in (tmp_path / "killed", tmp_path / "full"):
        assert [path.name for path in state_file.periodic(folder)] == ["checkpoint-2"]
        ranks.run(2, run, layout, folder, resume=True, fsdp=True, async_save=True)
        assert_same([final(folder)], final(tmp_path / "whole"), 0)
