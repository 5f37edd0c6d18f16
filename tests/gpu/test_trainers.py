"""TRL's trainers against stock TRL's on the same device, and Muon against torch's."""

import pytest
import torch

from oslo.training import Muon
from tests.gpu.support import LLAMA, MARKS, TOLERANCE, run
from tests.integrations.trl import runs
from tests.optim import test_muon
from tests.support import models
from tests.support.compare import backward, weights
from tests.support.models import Layout

pytestmark = MARKS
TENSOR = Layout(2, 1)


@pytest.mark.parametrize(("method", "layout"), [("SFT", Layout(1, 1, 2)), ("DPO", TENSOR), ("GRPO", TENSOR)], ids=str)
def test_a_run_ends_with_the_weights_of_stock_trl(ranks, tmp_path, method, layout):
    script = runs.Script(method).with_options(max_steps=3)
    run(ranks, layout, runs.run, script, layout, runs.sources(), tmp_path)
    _, expected = runs.reference(script, tmp_path)
    torch.testing.assert_close(runs.weights_in(tmp_path / "final"), expected, rtol=TOLERANCE, atol=TOLERANCE)


def after_a_step_of_muon(layout):
    model = models.sharded(LLAMA, layout, fused=layout is not None).train()
    optimizers = [Muon(model, test_muon.RATE, test_muon.DECAY)] if layout else test_muon.torchs_optimizers(model)
    backward(model, models.labelled(LLAMA))
    for optimizer in optimizers:
        optimizer.step()
    return weights(model)


def test_muon_on_slices_moves_each_weight_as_torchs_does(ranks):
    """Both orthogonalise in bf16, whose rounding differs between devices."""
    expected, start = after_a_step_of_muon(None).values, dict(models.plain(LLAMA).named_parameters())
    for result in run(ranks, TENSOR, after_a_step_of_muon, TENSOR):
        for name, (shard, value) in result.values.items():
            truth, before = (shard.take(whole, torch.empty(value.shape)) for whole in (expected[name][1], start[name]))
            assert (value - truth).norm() < 0.1 * (truth - before).norm(), name
