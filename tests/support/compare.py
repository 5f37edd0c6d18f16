"""Runs one scenario on a sharded model and on plain transformers, and compares what comes out."""

from dataclasses import dataclass

import torch

from oslo.distributed.shard import Shard, local_shards
from oslo.parallel.data.choice import engine_of
from oslo.parallel.pipeline.one_f_one_b import MicroBatches

TOLERANCE = 1e-5


@dataclass
class Slices:
    """A value for each parameter that a rank holds, with the record of which part that is."""

    values: dict[str, tuple[Shard | None, torch.Tensor | None]]


def _slices(model, read):
    shards = local_shards(model) if getattr(model, "mpu", None) else {}
    values = {
        name: (shards[parameter].gathered if shards else None, read(parameter))
        for name, parameter in model.named_parameters()
    }
    return Slices(values)


def weights(model):
    gathered = engine_of(model).gathered_value
    return _slices(model, lambda parameter: gathered(parameter).clone())


def gradients(model):
    gathered = engine_of(model).gathered_value
    return _slices(model, lambda parameter: None if parameter.grad is None else gathered(parameter.grad).clone())


def outputs_of(result):
    """What a training call returned, as outputs to loop over."""
    return result if isinstance(result, MicroBatches) else [result]


def backward(model, batch):
    """The loop that users write. Returns the batch's loss."""
    total = 0
    for output in outputs_of(model(**batch)):
        output.loss.backward()
        total += output.loss.detach()
    return total


def assert_same(results, expected, tolerance=TOLERANCE, where="result"):
    """Every rank's result equals the reference's. Between them, the ranks' slices must cover every parameter."""
    if isinstance(expected, dict | list | tuple):
        keys = list(expected) if isinstance(expected, dict) else range(len(expected))
        assert all(len(result) == len(expected) for result in results), where
        for key in keys:
            assert_same([result[key] for result in results], expected[key], tolerance, f"{where}[{key!r}]")
    elif isinstance(expected, Slices):
        _assert_same_slices(results, expected, tolerance, where)
    else:
        for rank, result in enumerate(results):
            _assert_close(result, expected, tolerance, f"{where} on rank {rank}")


def _assert_close(actual, expected, tolerance, where):
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, msg=lambda m: f"{where}: {m}")
    else:
        assert actual == expected, where


def _assert_same_slices(results, expected, tolerance, where):
    wholes = {name: value for name, (_, value) in expected.values.items()}
    covered = {name: torch.zeros_like(value, dtype=torch.bool) for name, value in wholes.items() if value is not None}
    for rank, result in enumerate(results):
        for name, (shard, value) in result.values.items():
            whole = wholes[name]
            shard = shard or Shard(name, None if whole is None else whole.shape)
            part = None if whole is None else shard.take(whole, whole.new_empty(shard.local_shape))
            _assert_close(value, part, tolerance, f"{where}, {name} on rank {rank}")
            if whole is not None:
                shard.put(torch.ones_like(part, dtype=torch.bool), covered[name])
    assert not [name for name, mask in covered.items() if not mask.all()], f"{where}: held by no rank"


def check(ranks, layout, scenario, name, *args, tolerance=TOLERANCE, **kwargs):
    """`scenario(name, layout, ...)` gives on every rank what it gives with no layout, on plain transformers."""
    expected = scenario(name, None, *args, **{key: value for key, value in kwargs.items() if key != "fused"})
    assert_same(ranks.run(layout.size, scenario, name, layout, *args, **kwargs), expected, tolerance)


def error_from(function, *args, **kwargs):
    """For running on ranks: the exception that the call raises, as text."""
    try:
        function(*args, **kwargs)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "no error"
