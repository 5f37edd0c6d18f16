"""Makes a DeepSpeed engine's step do to the weights what an optimizer in one process does.

- A weight that has been changed since the last step, as by `load_state_dict`, is updated from its new value.
- An idle weight stays as it is.
- A weight that transformers keeps in fp32 stays in fp32. Below ZeRO 3, DeepSpeed would round it to 16 bits.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from itertools import compress
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.optim import Optimizer

from oslo.compat.torch_private import count_of_writes
from oslo.compat.wrapped import model_in
from oslo.parallel.data import idle
from oslo.parallel.data.deepspeed_masters import keeping_masters, read_masters, with_masters, write_masters
from oslo.parallel.data.precise import precise_parameters

# Takes an optimizer, its model, and whether ZeRO flattens the parameters. It raises if they do not go together.
OptimizerCheck = Callable[[Optimizer, nn.Module, bool], None]

if TYPE_CHECKING:
    _Engine = Any
else:
    _Engine = nn.Module


class FaithfulSteps(_Engine):
    """Mixin for the engine around a parallel model. It is added while the engine is being built."""

    name_prefix = ""  # the engine keeps the name of its class
    _check_optimizer: OptimizerCheck
    _precise: list[nn.Parameter]  # in fp32 in the model, though DeepSpeed holds a 16-bit copy
    _writes: dict[nn.Parameter, int]  # of each trained weight, when it last matched its master
    _used: set[int]  # the indices there of those that have had a gradient since the last step

    def _configure_distributed_model(self, model: nn.Module) -> None:
        self._precise = self._to_keep_in_fp32(model)
        self._writes = {}
        values = {parameter: parameter.data.float() for parameter in self._precise}
        super()._configure_distributed_model(model)
        _set_values({parameter: value.to(parameter.device) for parameter, value in values.items()})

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
        self._precise = with_masters(self, self._precise)  # a step leaves the others alone

        self._writes = {parameter: 0 for parameter in self.module.parameters() if parameter.requires_grad}
        self._used = set()
        for index, parameter in enumerate(self._writes):
            parameter.register_hook(partial(_note_use, self._used, index))
            idle.await_zeros(parameter)
        self._note_writes()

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
        write_masters(self, [*changed, *self._precise])
        return [parameter for parameter, flag in zip(trained, flags[len(trained) :], strict=True) if not flag]

    def _take_model_step(self, *args: Any, **kwargs: Any) -> None:
        gradients = model_in(self.module)._placement.gradients
        if gradients is not None:
            gradients.untag()  # DeepSpeed takes the whole model's norm itself
        unused = self._catch_up()
        self._used.clear()
        values = {parameter: parameter.data for parameter in self._precise}
        with keeping_masters(self, unused) if unused else nullcontext():
            super()._take_model_step(*args, **kwargs)
        if values:
            read_masters(self, values)
        _set_values(values)
        self._note_writes()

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
