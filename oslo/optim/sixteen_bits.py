"""torch's AdamW and SGD for a model with 16-bit weights, whose updates they would mostly round away.

The classes have torch's names, by which a checkpoint knows its optimizer, so a run may resume at another precision.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.adamw import adamw

from oslo.compat.wrapped import model_in
from oslo.distributed.random import derive_seed
from oslo.distributed.shard import Shard, local_shards
from oslo.optim import rounding
from oslo.parallel.data.choice import engine_of

_MOMENTS = ("exp_avg", "exp_avg_sq")


def shards_of(model: nn.Module) -> dict[nn.Parameter, Shard]:
    """Each parameter's shard record. A model that is not parallel holds them all whole."""
    if getattr(model, "mpu", None) is not None:
        return local_shards(model)
    return {value: Shard(name, tuple(value.shape)) for name, value in model.named_parameters()}


class Updates:
    """Updates a model's parameters. `adamw` takes a step for one group of an optimizer."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model_in(model) or model
        self.local = engine_of(self._model).stored_value
        self._names: dict[nn.Parameter, str] = {}

    def seed(self, parameter: nn.Parameter, group: dict[str, Any]) -> int:
        """For rounding it in this step. The copies of a tied weight have one name, on any stage."""
        if parameter not in self._names:
            self._names = {value: shard.name for value, shard in shards_of(self._model).items()}
        return derive_seed(self._names.get(parameter, ""), group.get("step", 0))

    def adamw(self, group: dict[str, Any], states: Mapping[Tensor, Any], found_inf: Tensor | None = None) -> None:
        """The moments are in fp32 at least. Nothing changes if `found_inf`, which may be on the device, is 1."""
        count_step(group)
        wide = []
        for parameter in group["params"]:
            if parameter.grad is None:
                continue
            weights, state = self.local(parameter), states[parameter]
            if not state:
                state["step"] = torch.zeros((), dtype=torch.float32, device=weights.device)
                dtype = torch.promote_types(parameter.dtype, torch.float32)
                state |= {name: torch.zeros_like(parameter, dtype=dtype) for name in _MOMENTS}
            companions = [self.local(tensor) for tensor in (parameter.grad, *(state[name] for name in _MOMENTS))]
            if not rounding.is_narrow(weights):
                wide.append((weights, *companions, state["step"]))
                continue
            before = state["step"]
            for values, grad, *moments in rounding.in_fp32(weights, self.seed(parameter, group), *companions):
                state["step"] = before.clone()  # which each call counts up
                _fused_adamw([(values, grad.float().contiguous(), *moments, state["step"])], group, found_inf)
        if wide:
            _fused_adamw(wide, group, found_inf)


def count_step(group: dict[str, Any]) -> None:
    """In the group, where a checkpoint keeps it and the host can read it."""
    group["step"] = group.get("step", 0) + 1


def _fused_adamw(rows: list[tuple[Tensor, ...]], group: dict[str, Any], found_inf: Tensor | None) -> None:
    """Each row has weights, their gradient, its two moments and their step."""
    weights, grads, averages, squares, steps = map(list, zip(*rows, strict=True))
    beta1, beta2 = group["betas"]
    settings = {"beta1": beta1, "beta2": beta2, **{name: group[name] for name in ("lr", "weight_decay", "eps")}}
    switches: dict[str, Any] = {"fused": True, "amsgrad": False, "maximize": False}
    adamw(weights, grads, averages, squares, [], steps, found_inf=found_inf, **switches, **settings)


class WideMoments(Optimizer):
    """For an optimizer that uses `Updates.adamw`."""

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """torch casts all state to its parameter's dtype, so the moments are taken again."""
        super().load_state_dict(state_dict)
        for group, saved_group in zip(self.param_groups, state_dict["param_groups"], strict=True):
            for parameter, index in zip(group["params"], saved_group["params"], strict=True):
                saved = state_dict["state"].get(index, {})
                if rounding.is_narrow(parameter):
                    for name in saved.keys() & _MOMENTS:
                        self.state[parameter][name] = saved[name].to(parameter.device, torch.float32)


class ByGroup(Optimizer):
    """An optimizer whose step updates one group after another."""

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            self._update(group)
        return loss

    def _update(self, group: dict[str, Any]) -> None:
        raise NotImplementedError


class AdamW(ByGroup, WideMoments, torch.optim.AdamW):
    def __init__(self, model: nn.Module, parameters: list[nn.Parameter], lr: float) -> None:
        torch.optim.AdamW.__init__(self, parameters, lr, weight_decay=0.0, fused=True)
        self._updates = Updates(model)

    def _update(self, group: dict[str, Any]) -> None:
        """The gradients are unscaled already. `found_inf` is set as for torch's fused Adam."""
        self._updates.adamw(group, self.state, getattr(self, "found_inf", None))


class SGD(ByGroup, torch.optim.SGD):
    def __init__(self, model: nn.Module, parameters: list[nn.Parameter], lr: float) -> None:
        torch.optim.SGD.__init__(self, parameters, lr)
        self._updates = Updates(model)

    def _update(self, group: dict[str, Any]) -> None:
        count_step(group)
        rate = group["lr"]
        for parameter in group["params"]:
            if parameter.grad is not None:
                weights, grad = self._updates.local(parameter), self._updates.local(parameter.grad)
                rounding.add_(weights, grad, -rate, self._updates.seed(parameter, group), rate * group["weight_decay"])
