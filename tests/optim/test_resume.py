"""A run is matched with the saved groups that gave its parameters their settings."""

from pathlib import Path

import pytest
import torch
from torch import nn

from oslo.distributed.shard import Shard, records
from oslo.optim import resume
from oslo.parallel.data.engine import Engine


def match(*saved):
    """For a stage that has only the weight named "second"."""
    layer = nn.Linear(1, 1, bias=False)
    records(layer)["weight"] = Shard("second", (1, 1))
    return resume.matching(saved, Engine(layer), torch.optim.SGD(layer.parameters()), Path("saved"))


def stage(*rates, names=None):
    return {"groups": [{"lr": rate} for rate in rates], "scheduler": None} | ({"names": names} if names else {})


def test_names_choose_among_stages_with_different_settings():
    assert match(stage(0.1, names=[["first"]]), stage(0.2, names=[["second"]])) == 1


def test_without_names_stages_with_as_many_groups_must_be_alike():
    assert match(stage(0.3, 0.4), stage(0.1), stage(0.1)) == 1
    with pytest.raises(ValueError, match="other parameter groups"):
        match(stage(0.1), stage(0.2))


def test_groups_that_would_change_a_parameters_settings_are_refused():
    with pytest.raises(ValueError, match="other parameter groups"):
        match(stage(0.1, names=[["first"]]), stage(0.1, 0.2, names=[["third"], ["second"]]))
