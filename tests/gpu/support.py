"""Runs a scenario on ranks that compute on the tests' device, and compares it with plain transformers on the CPU."""

from contextlib import nullcontext
from dataclasses import asdict, replace
from importlib import import_module
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from oslo.inference import graphs
from oslo.kernels import native
from tests.support import engines
from tests.support.compare import Slices, assert_same
from tests.support.kernels import DEVICE

MARKS = [pytest.mark.gpu, pytest.mark.slow]
TOLERANCE = 1e-5 if DEVICE == "cpu" else 1e-4  # a GPU adds up in another order than the reference, on the CPU, does
LLAMA = "LlamaForCausalLM"


def on_host(value):
    if isinstance(value, Slices):
        return Slices({name: (shard, on_host(part)) for name, (shard, part) in value.values.items()})
    if isinstance(value, list | tuple):
        return [on_host(item) for item in value]
    return value.detach().cpu() if isinstance(value, torch.Tensor) else value


def _untuned():
    """Tuning Triton's kernels for a test's shapes would take minutes."""
    return import_module("oslo.compat.triton_private").without_tuning() if DEVICE == "cuda" else nullcontext()


def _checked(scenario, is_fused, *args):
    native.launched.clear()
    with _untuned():
        result = scenario(*args)
    assert ("nccl" in dist.get_backend()) == (DEVICE == "cuda")
    assert native.launched or not is_fused, native.describe(torch.device(DEVICE))
    return on_host(result)


def run(ranks, layout, scenario, *args, is_fused=True):
    """Each rank's result. The ranks must have used NCCL on a GPU and, if the model is fused, native kernels."""
    return ranks.run(layout.size, _checked, scenario, is_fused, *args)


def with_replays(scenario, *args):
    """Also returns whether a CUDA graph was kept and used, beyond its check."""
    with mock.patch.object(graphs._Graph, "replay", autospec=True, side_effect=graphs._Graph.replay) as replay:
        result = scenario(*args)
    return result, replay.call_count > len({id(one.args[0]) for one in replay.call_args_list})


class _OnDevice(engines.Recipe):
    def casting(self):
        return torch.autocast(DEVICE, torch.bfloat16, enabled=self.autocast)


def check_training(ranks, recipe, layout, folder=None):
    """Three clipped steps in fp32. Returns the reference's weights."""
    expected_norms, expected = engines.reference(recipe, layout.data)
    results = run(ranks, layout, engines.train, recipe, layout, folder, is_fused=recipe.fused)
    assert_same(results, [expected_norms, expected], TOLERANCE)
    return expected


def check_mixed_precision(ranks, recipe, layout):
    """The trained weights are at most twice as far from those of fp32 as plain transformers' are."""
    exact = engines.reference(replace(recipe, dtype=torch.float32, autocast=False), layout.data)[1].values
    mixed = engines.reference(recipe, layout.data)[1].values
    for _, result in run(ranks, layout, engines.train, _OnDevice(**asdict(recipe)), layout):
        ours, theirs = [], []
        for name, (shard, value) in result.values.items():
            truth, eager = (shard.take(whole[name][1], torch.empty(value.shape)) for whole in (exact, mixed))
            ours.append((value - truth).flatten())
            theirs.append((eager - truth).flatten())
        assert 0.1 * torch.cat(theirs).norm() < torch.cat(ours).norm() < 2 * torch.cat(theirs).norm()


def cases(*pairs):
    return pytest.mark.parametrize(("layout", "recipe"), pairs, ids=str)
