"""A kill leaves nothing for good, and tidying up takes nothing that the run did not mean to remove."""

import os
from unittest import mock

import pytest

from oslo.training.checkpoints import saving, state_file
from tests.support.models import Layout
from tests.support.training import tiny_trainer


class Killed(BaseException):
    pass


def halfway(folder):
    (folder / state_file.STATE_FILE).unlink()
    raise Killed


KILLS = {
    "before the removal": lambda: mock.patch.object(state_file, "remove", side_effect=Killed),
    "during the removal": lambda: mock.patch.object(state_file, "remove", halfway),
}


def killed_and_resumed(folder, kill, values):
    values = {"save_per_n_steps": 1, "keep_checkpoints": 1, "max_steps": 2, **values}
    with KILLS[kill](), pytest.raises(Killed):
        tiny_trainer(Layout(1, 1), folder, **values).train()
    left = sorted(os.listdir(folder))
    tiny_trainer(Layout(1, 1), folder, **values).train(True)
    return left, sorted(os.listdir(folder))


@pytest.mark.parametrize(
    ("kill", "values"), [("before the removal", {}), ("during the removal", {"async_save": True})], ids=list(KILLS)
)
def test_a_resume_removes_the_checkpoint_that_the_killed_run_had_replaced(ranks, tmp_path, kill, values):
    ((left, kept),) = ranks.run(1, killed_and_resumed, tmp_path, kill, values)
    assert left == ["checkpoint-1", "checkpoint-2"] and kept == ["checkpoint-2"]


def killed_in_a_save(folder):
    trainer = tiny_trainer(Layout(1, 1), folder, save_per_n_steps=2, max_steps=2)
    trainer.train()
    trainer.save_checkpoint(folder / "checkpoint-1")
    with mock.patch.object(saving.ModelSave, "write", side_effect=Killed), pytest.raises(Killed):
        trainer.save_checkpoint(folder / "checkpoint-3")
    assert os.listdir(folder / "checkpoint-3")
    tiny_trainer(Layout(1, 1), folder, save_per_n_steps=2).train(True)
    return sorted(os.listdir(folder))


def test_a_killed_save_is_removed_and_one_that_the_user_made_is_not(ranks, tmp_path):
    assert ranks.run(1, killed_in_a_save, tmp_path) == [["checkpoint-1", "checkpoint-2", "checkpoint-4"]]
