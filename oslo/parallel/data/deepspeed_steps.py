"""Makes a DeepSpeed engine's step do to the weights what an optimizer in one process does.

- A weight that has been changed since the last step, as by `load_state_dict`, is updated from its new value.
- An idle weight stays as it is.
- A weight that transformers keeps in fp32 stays in fp32. Below ZeRO 3, DeepSpeed would round it to 16 bits.
- Routing biases stay in fp32 too, and move after each step that is applied.

The optimizer updates master weights in fp32, which each step copies to the model.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import accumulate, compress
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from oslo.compat.torch_private import count_of_writes
from oslo.compat.wrapped import model_in
from oslo.parallel.balancing import biases_of, moving_biases
from oslo.parallel.data import idle
from oslo.parallel.data.deepspeed import is_partitioned, order_gathers
from oslo.parallel.data.precise import precise_parameters

# Takes an optimizer, its model, and whether ZeRO flattens the parameters. It raises if they do not go together.
OptimizerCheck = Callable[[Optimizer, nn.Module, bool], None]

if TYPE_CHECKING:
    _Engine = Any
else:
    _Engine = nn.Module


class FaithfulSteps(_Engine):
    """Mixin for the engine around a parallel model. It is added while the engine is being built."""

    _check_optimizer: OptimizerCheck
    _precise: list[nn.Parameter]  # in fp32 in the model, though DeepSpeed holds a 16-bit copy
    _writes: dict[nn.Parameter, int]  # of each trained weight, when it last matched its master
    _used: set[int]  # the indices there of those that have had a gradient since the last step

    def _configure_distributed_model(self, model: nn.Module) -> None:
        self._precise = self._to_keep_in_fp32(model)
        self._writes = {}
        values = {parameter: parameter.data.float() for parameter in self._precise}
        biases = {bias: bias.data for bias in moving_biases(model).values()}
        super()._configure_distributed_model(model)
        _set_values({parameter: value.to(parameter.device) for parameter, value in values.items()})
        for bias, value in biases.items():
            bias.data = value.to(bias.device)

    def _to_keep_in_fp32(self, model: nn.Module) -> list[nn.Parameter]:
        if self._config.keep_in_fp32_modules != "auto" or self._keeps_params_in_fp32():
            return []  # DeepSpeed sees to them
        precise = precise_parameters(model_in(model), self.get_data_types()[0])
        if precise and self.zero_optimization_stage() == 3:
            raise ValueError(
                f"transformers keeps {next(iter(precise.values()))} in fp32, and ZeRO 3 with offload_param would round "
                "it to 16 bits. Leave offload_param out, or use fsdp=True with fsdp_cpu_offload=True."
            )
        return list(precise)

    def _warn_listed_params_not_kept(self, pattern: object) -> None:
        if not self._precise:
            super()._warn_listed_params_not_kept(pattern)

    def _do_optimizer_sanity_check(self, optimizer: Optimizer) -> Any:
        knows_partitions = type(optimizer).__module__.startswith("deepspeed.runtime.zero.")  # as its own Muon does
        self._check_optimizer(optimizer, model_in(self.module), self.zero_optimization() and not knows_partitions)
        return super()._do_optimizer_sanity_check(optimizer)

    def _configure_optimizer(self, *args: Any, **kwargs: Any) -> None:
        values = {parameter: parameter.data for parameter in self._precise}
        # DeepSpeed lays the weights end to end, in one dtype.
        _set_values({parameter: value.to(self.get_data_types()[0]) for parameter, value in values.items()})
        try:
            super()._configure_optimizer(*args, **kwargs)
        finally:
            _set_values(values)
        self._precise = _with_masters(self, self._precise)  # a step leaves the others alone

        self._writes = {parameter: 0 for parameter in self.module.parameters() if parameter.requires_grad}
        self._used = set()
        for index, parameter in enumerate(self._writes):
            parameter.register_hook(partial(_note_use, self._used, index))
            idle.await_zeros(parameter)
        self._note_writes()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        order_gathers(self)  # LOMO and `load_state_dict` write to the partitions too
        return super().forward(*args, **kwargs)

    def _note_writes(self) -> None:
        self._writes = {parameter: count_of_writes(parameter) for parameter in self._writes}

    def _catch_up(self) -> list[nn.Parameter]:
        """Brings the master weights up to date with the model's, and returns the idle parameters."""
        trained = list(self._writes)
        # Under ZeRO 3 one replica may make a change, which DeepSpeed then sends to the others.
        is_changed = [count_of_writes(parameter) != writes for parameter, writes in self._writes.items()]
        is_used = [index in self._used for index in range(len(trained))]
        flags = idle.on_any_rank(is_changed + is_used, model_in(self.module).mpu.gradient)
        changed = compress(trained, flags[: len(trained)])
        _write_masters(self, [*changed, *self._precise])
        return [parameter for parameter, flag in zip(trained, flags[len(trained) :], strict=True) if not flag]

    def _take_model_step(self, *args: Any, **kwargs: Any) -> None:
        gradients = model_in(self.module)._placement.gradients
        if gradients is not None:
            gradients.untag()  # DeepSpeed takes the whole model's norm itself
        biases = biases_of(model_in(self.module))
        if biases is not None:
            biases.check_counted()
        unused = self._catch_up()
        self._used.clear()
        values = {parameter: parameter.data for parameter in self._precise}
        with _keeping_masters(self, unused) if unused else nullcontext():
            super()._take_model_step(*args, **kwargs)
        if values:
            _read_masters(self, values)
        _set_values(values)
        order_gathers(self)
        self._note_writes()
        if biases is not None and self.was_step_applied():
            biases.move()
        elif biases is not None:
            biases.forget()

    def save_checkpoint(self, *args: Any, **kwargs: Any) -> Any:
        if self._writes:
            self._catch_up()
        return super().save_checkpoint(*args, **kwargs)

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> Any:
        result = super().load_checkpoint(*args, **kwargs)
        self._note_writes()  # it has restored the master weights itself
        return result


def _note_use(used: set[int], index: int, grad: Tensor | None) -> None:
    if idle.is_real(grad):
        used.add(index)


def _set_values(values: dict[nn.Parameter, Tensor]) -> None:
    for parameter, value in values.items():
        parameter.data = value


class _Run(NamedTuple):
    """The consecutive elements of a parameter whose fp32 master weights this rank's optimizer updates."""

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


def _with_masters(engine: Any, parameters: list[nn.Parameter]) -> list[nn.Parameter]:
    """Those of the parameters that the optimizer updates, on any replica."""
    if not parameters:
        return []
    names = ("bit16_groups", "bf16_groups", "fp16_groups")
    groups = next(getattr(engine.optimizer, name) for name in names if hasattr(engine.optimizer, name))
    updated = {parameter for group in groups for parameter in group}
    return [parameter for parameter in parameters if parameter in updated]


def _write_masters(engine: Any, parameters: Iterable[nn.Parameter]) -> None:
    """Gives the master weights these parameters' values. One that rounds to its value keeps its further digits."""
    runs = _runs(engine, parameters)
    if runs and getattr(engine.optimizer, "swap_optimizer", False):  # they are on a disk
        engine.optimizer.refresh_fp32_params()
        return
    for parameter, run in runs.items():
        master = run.of(run.holder)
        stored = parameter.ds_tensor if is_partitioned(parameter) else parameter  # type: ignore[attr-defined]
        value = run.of_parameter(stored).to(master.device)
        master.copy_(torch.where(master.to(value.dtype) == value, master, value))


def _read_masters(engine: Any, values: dict[nn.Parameter, Tensor]) -> None:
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
def _keeping_masters(engine: Any, parameters: Iterable[nn.Parameter]) -> Iterator[None]:
    """A step in the body leaves these parameters' master weights, and the optimizer's state for them, as they are."""
    runs = _runs(engine, parameters).values()
    kept: list[tuple[Tensor, Tensor]] = []
    without_state: list[_Run] = []  # whose first moments would take in the weight decay

    def state_of(optimizer: Any, run: _Run) -> list[Tensor]:
        state = optimizer.state.get(run.holder, {}).values()
        return [run.of(value) for value in state if isinstance(value, Tensor) and value.shape == run.holder.shape]

    def save(optimizer: Any, *_: Any) -> None:
        groups = {holder: group for group in optimizer.param_groups for holder in group["params"]}  # one at a time
        for run in (run for run in runs if run.holder in groups):
            state = state_of(optimizer, run)
            kept.extend((tensor, tensor.clone()) for tensor in (run.of(run.holder), *state))
            if not state and groups[run.holder].get("weight_decay"):
                without_state.append(run)

    def restore(optimizer: Any, *_: Any) -> None:
        while kept:
            place, value = kept.pop()
            place.copy_(value)
        while without_state:
            for tensor in state_of(optimizer, without_state.pop()):
                tensor.zero_()

    with engine.basic_optimizer.register_step_pre_hook(save), engine.basic_optimizer.register_step_post_hook(restore):
        yield
