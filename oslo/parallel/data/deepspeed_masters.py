"""The fp32 master weights that a DeepSpeed engine's optimizer updates. Each step copies them to the model."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from oslo.parallel.data.deepspeed import is_partitioned


class _Run(NamedTuple):
    """The consecutive elements of a parameter whose master weights this rank has."""

    holder: Tensor  # one of the optimizer's parameters
    start: int  # in the flattened holder
    offset: int  # in the flattened parameter or, under ZeRO 3, its partition
    size: int

    def of(self, like_holder: Tensor) -> Tensor:
        return like_holder.detach().view(-1)[self.start : self.start + self.size]

    def of_parameter(self, value: Tensor) -> Tensor:
        return value.detach().view(-1)[self.offset : self.offset + self.size]


def _all_runs(engine: Any) -> Iterator[tuple[nn.Parameter, _Run]]:
    """Each of DeepSpeed's optimizers has a layout of its own."""
    optimizer = engine.optimizer
    if engine.zero_optimization_stage() == 3:
        for parameter in (parameter for group in optimizer.fp16_groups for parameter in group):
            group, start, size = optimizer.grad_position[optimizer.get_param_id(parameter)]
            yield parameter, _Run(optimizer.fp32_partitioned_groups_flat[group], start, 0, size)
    elif engine.zero_optimization():
        holders = getattr(optimizer, "single_partition_of_fp32_groups", None) or optimizer.fp32_groups_flat_partition
        for parameter in engine.module.parameters():
            if (found := getattr(parameter, "_hp_mapping", None)) is not None:
                master, own = found.hp_fragment_address, found.lp_fragment_address
                yield parameter, _Run(holders[found.param_group_index], master.start, own.start, own.numel)
    elif hasattr(optimizer, "fp32_groups_flat"):
        for group, holder in zip(optimizer.fp16_groups, optimizer.fp32_groups_flat, strict=True):
            for parameter, start in zip(group, accumulate(map(torch.numel, group), initial=0), strict=False):
                yield parameter, _Run(holder, start, 0, parameter.numel())
    else:
        holders = [group["params"] for group in engine.basic_optimizer.param_groups]
        for group, of_group in zip(getattr(optimizer, "fp16_groups", holders), holders, strict=True):
            for parameter, holder in zip(group, of_group, strict=True):
                yield parameter, _Run(holder, 0, 0, parameter.numel())


def _runs(engine: Any, parameters: Iterable[nn.Parameter]) -> dict[nn.Parameter, _Run]:
    wanted = set(parameters)
    return {parameter: run for parameter, run in _all_runs(engine) if parameter in wanted} if wanted else {}


def with_masters(engine: Any, parameters: list[nn.Parameter]) -> list[nn.Parameter]:
    """Those of the parameters that the optimizer updates, on any replica."""
    if not parameters:
        return []
    names = ("bit16_groups", "bf16_groups", "fp16_groups")
    groups = next(getattr(engine.optimizer, name) for name in names if hasattr(engine.optimizer, name))
    updated = {parameter for group in groups for parameter in group}
    return [parameter for parameter in parameters if parameter in updated]


def write_masters(engine: Any, parameters: Iterable[nn.Parameter]) -> None:
    """Gives them these parameters' values. One that rounds to its parameter's value keeps its further digits."""
    runs = _runs(engine, parameters)
    if runs and getattr(engine.optimizer, "swap_optimizer", False):  # they are on a disk
        engine.optimizer.refresh_fp32_params()
        return
    for parameter, run in runs.items():
        master = run.of(run.holder)
        stored = parameter.ds_tensor if is_partitioned(parameter) else parameter  # type: ignore[attr-defined]
        value = run.of_parameter(stored).to(master.device)
        master.copy_(torch.where(master.to(value.dtype) == value, master, value))


def read_masters(engine: Any, values: dict[nn.Parameter, Tensor]) -> None:
    """Overwrites each fp32 value with its parameter's master weights, below ZeRO 3. Call it on every rank."""
    joined = torch.zeros(sum(map(torch.numel, values.values())), dtype=torch.float32, device=engine.device)
    parts = dict(zip(values, joined.split(list(map(torch.numel, values.values()))), strict=True))
    for parameter, run in _runs(engine, values).items():
        run.of_parameter(parts[parameter]).copy_(run.of(run.holder))
    if engine.zero_optimization():  # each element is on one rank
        dist.all_reduce(joined, group=engine.seq_data_parallel_group)
    for parameter, value in values.items():
        value.copy_(parts[parameter].view_as(value))


@contextmanager
def keeping_masters(engine: Any, parameters: Iterable[nn.Parameter]) -> Iterator[None]:
    """A step in the body leaves these parameters' master weights, and the optimizer's state for them, as they are."""
    runs = _runs(engine, parameters).values()
    kept: list[tuple[Tensor, Tensor]] = []

    def save(optimizer: Any, *_: Any) -> None:
        stepped = {holder for group in optimizer.param_groups for holder in group["params"]}  # one group at a time
        for run in (run for run in runs if run.holder in stepped):
            state = optimizer.state.get(run.holder, {}).values()
            tensors = [value for value in state if isinstance(value, Tensor) and value.shape == run.holder.shape]
            kept.extend((run.of(tensor), run.of(tensor).clone()) for tensor in (run.holder, *tensors))

    def restore(*_: Any) -> None:
        while kept:
            place, value = kept.pop()
            place.copy_(value)

    with engine.basic_optimizer.register_step_pre_hook(save), engine.basic_optimizer.register_step_post_hook(restore):
        yield
