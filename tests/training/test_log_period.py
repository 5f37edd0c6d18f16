"""With `log_per_n_steps`, the losses stay on the device until they are logged, and none is lost."""

from unittest import mock

import torch

from oslo.training import Callback
from oslo.training.stepper import Stepper
from tests.support.compare import assert_same, error_from
from tests.support.models import Layout
from tests.support.training import records, tiny_trainer


class Arrivals(Callback):
    def __init__(self):
        self.steps = []

    def on_step_end(self, trainer, report):
        self.steps.append((report.step, trainer.state.step))


def run(folder, period):
    trainer = tiny_trainer(Layout(1, 1, 2), folder, max_steps=7, log_per_n_steps=period, data=records(80))
    trainer.callbacks.append(arrivals := Arrivals())
    trainer.train()
    return arrivals.steps, trainer.state.history.get("loss")


def test_every_step_is_logged_under_its_own_number_a_few_steps_later(ranks, tmp_path):
    _, losses = ranks.run(2, run, tmp_path / "each", None)[0]
    results = ranks.run(2, run, tmp_path / "third", 3)
    assert all(steps == [(1, 3), (2, 3), (3, 3), (4, 6), (5, 6), (6, 6), (7, 7)] for steps, _ in results)
    assert len(losses) == 7
    assert_same([results[0][1]], losses)


def with_nan_at_step_2(folder):
    trainer = tiny_trainer(
        Layout(1, 1, 2), folder, max_steps=7, log_per_n_steps=5, save_per_n_steps=3, data=records(80)
    )
    take = Stepper.take

    def poisoned(stepper, step):
        with next(trainer.model.parameters()).register_hook(lambda grad: grad * (torch.nan if step == 1 else 1)):
            take(stepper, step)

    with mock.patch.object(Stepper, "take", poisoned):
        return error_from(trainer.train)


def test_an_unread_step_that_is_not_finite_stops_the_run_before_a_checkpoint(ranks, tmp_path):
    assert all("not finite at step 2" in error for error in ranks.run(2, with_nan_at_step_2, tmp_path))
    assert not list(tmp_path.glob("checkpoint-*"))
