"""No engine applies a gradient that is not finite, and no such weight is saved."""

import functools

import pytest
import torch

from oslo.training import Callback
from tests.support.compare import assert_same, error_from, weights
from tests.support.models import Layout
from tests.support.training import contents, slow, tiny_trainer, zero

ONE, REPLICAS = Layout(1, 1), Layout(1, 1, 2)
BF16 = {"precision": "bf16"}


class Poison(Callback):
    """From step 2 on, the last rank's final norm gets a gradient that is not finite. The loss stays finite."""

    def __init__(self, value):
        self.value = value

    def on_step_end(self, trainer, report):
        self.weights = weights(trainer.model).values
        mesh = trainer.model.mpu
        if report.step == 1 and mesh.world.rank == mesh.world.size - 1:
            trainer.model.transformer.ln_f.weight.register_hook(lambda grad: grad + self.value)


def poisoned(layout, folder, value, values):
    poison = Poison(value)
    trainer = tiny_trainer(layout, folder, **{"max_steps": 2, "save_per_n_steps": 1, "keep_checkpoints": 1, **values})
    trainer.callbacks.append(poison)
    return error_from(trainer.train), poison.weights, weights(trainer.model).values


@pytest.mark.parametrize("value", [float("nan"), slow(float("inf"))])
@pytest.mark.parametrize(
    ("layout", "values"),
    [
        (ONE, {"weight_decay": 0.1}),
        (ONE, {"arguments": {"optimizer": functools.partial(torch.optim.LBFGS, max_iter=1)}}),
        (Layout(2, 1), {}),  # where the norm does not count the last rank's copy
        (Layout(1, 2), {"max_grad_norm": 0, "optimizer": "sgd"}),
        (REPLICAS, {"max_grad_norm": 0}),
        (Layout(2, 1), {"optimizer": "lomo", "accumulated": 1}),
        (REPLICAS, {"ds_config": zero(0), "max_grad_norm": 0}),
        (REPLICAS, {"ds_config": zero(2) | {"bf16": {"enabled": True, "check_grad_overflow": False}}}),
        (REPLICAS, {"ds_config": zero(3), "max_grad_norm": 0}),
        slow(REPLICAS, {"ds_config": zero(0), **BF16}),
        slow(REPLICAS, {"ds_config": zero(1, compute_grad_norm=False), "max_grad_norm": 0}),
        slow(REPLICAS, {"ds_config": zero(1) | {"data_types": {"grad_accum_dtype": "fp32"}}, **BF16}),
        slow(REPLICAS, {"ds_config": zero(2, offload_optimizer={"device": "cpu"})}),
        slow(Layout(1, 2, 2), {"ds_config": zero(1)}),
        slow(Layout(1, 2), {"ds_config": zero(0), **BF16}),
    ],
    ids=lambda value: str(value) if isinstance(value, Layout) else "+".join(value),
)
def test_a_bad_gradient_stops_every_rank_before_the_update(ranks, tmp_path, layout, values, value):
    for error, before, after in ranks.run(layout.size, poisoned, layout, tmp_path, value, values):
        assert error.startswith("FloatingPointError") and "gradient" in error
        assert_same([after], before, 0)
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint-1"]


@pytest.mark.parametrize(
    ("layout", "values"),
    [
        (Layout(2, 1), {"optimizer": "lomo", "max_grad_norm": 0}),
        (REPLICAS, {"optimizer": "adalomo"}),
        slow(REPLICAS, {"optimizer": "adalomo", "ds_config": zero(3)}),
    ],
    ids=["LOMO", "AdaLomo", "ZeRO 3"],
)
def test_lomo_without_a_first_pass_leaves_the_bad_gradient_out(ranks, tmp_path, layout, values):
    for error, _, after in ranks.run(layout.size, poisoned, layout, tmp_path, torch.nan, {"accumulated": 1, **values}):
        assert error.startswith("FloatingPointError: A gradient is not finite")
        assert all(value.isfinite().all() for _, value in after.values())
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint-1"]


def test_fp16_skips_an_overflow_but_not_a_whole_run(ranks, tmp_path):
    values = {"precision": "fp16", "save_per_n_steps": None}
    assert ranks.run(1, poisoned, ONE, tmp_path, torch.nan, values)[0][0] == "no error"
    error, _, after = ranks.run(1, poisoned, ONE, tmp_path, torch.nan, values | {"max_steps": 40, "accumulated": 1})[0]
    assert "overflowed at every loss scale" in error
    assert all(value.isfinite().all() for _, value in after.values())


def overshoots(folder, values):
    trainer = tiny_trainer(Layout(2, 1), folder, arguments={"optimizer": torch.optim.SGD}, max_steps=1, **values)
    trainer.train()
    before, trainer.total_steps = contents(folder), 2
    trainer.optimizer.param_groups[0]["lr"] = float("inf")
    return error_from(trainer.train), before


@pytest.mark.parametrize("values", [{"save_per_n_steps": 1, "keep_checkpoints": 1}, {}], ids=["save step", "last step"])
def test_weights_that_a_finite_gradient_has_ruined_are_not_saved(ranks, tmp_path, values):
    results = ranks.run(2, overshoots, tmp_path, values)
    assert all("is not finite after step 2" in error for error, _ in results)
    assert contents(tmp_path) == results[0][1]
