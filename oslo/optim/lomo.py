"""Optimizers that update each weight as soon as its gradient exists, and then drop the gradient (Lv et al., 2023).

LOMO's update is SGD's. AdaLomo's is Adafactor's, with the statistics of whole tensors at every layout.
"""

import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from oslo.compat.wrapped import model_in
from oslo.distributed import random
from oslo.distributed.collectives import all_gather
from oslo.distributed.layout import Layout
from oslo.distributed.mesh import Mesh
from oslo.distributed.shard import Shard, local_shards
from oslo.families import anatomy_of
from oslo.families.vision import media_parameters
from oslo.kernels import buffers
from oslo.optim import rounding
from oslo.optim.sixteen_bits import Updates, count_step
from oslo.parallel.data.choice import engine_of
from oslo.parallel.data.idle import on_any_rank

_CHUNK = 1 << 18  # elements
LOOP = "loss = optimizer.step(lambda: oslo.forward_backward(model, **batch))"


def sum_of_squares(tensor: Tensor) -> Tensor:
    """In fp32 or wider. To widen a tensor on the CPU, torch would copy it whole."""
    dtype = torch.promote_types(tensor.dtype, torch.float32)
    if not tensor.is_cpu or tensor.dtype == dtype:
        return torch.linalg.vector_norm(tensor, dtype=dtype).square()
    wide = buffers.empty(tensor, (_CHUNK,), dtype)
    total = tensor.new_zeros((), dtype=dtype)
    for part in tensor.reshape(-1).split(_CHUNK):
        total += torch.linalg.vector_norm(wide[: len(part)].copy_(part)).square()
    return total


class Lomo(Optimizer):
    """SGD that updates each weight during the backward pass, and so stores no gradients.

    Give it to a `Trainer`, or call `optimizer.step(closure)` with one that runs forward and backward.

    It averages each gradient over the replicas itself, so the model needs no `DistributedDataParallel`. bf16
    weights are rounded stochastically, so that they get SGD's update in expectation.

    Args:
        model: whose trained parameters are updated.
        lr, weight_decay: as in `torch.optim.SGD`.
        clip_grad_norm: clips by the whole model's norm. A first pass finds it, so the closure runs twice, with the same
            dropout. If it is None, a `Trainer` sets it to its `max_grad_norm`.
        clip_grad_value: clamps each element, before any clipping by norm.
    """

    keeps_state_as_it_is = True  # in fp32, when a checkpoint is loaded beside 16-bit weights

    def __init__(
        self,
        model: nn.Module,
        lr: float = 1e-3,
        clip_grad_norm: float | None = None,
        clip_grad_value: float | None = None,
        weight_decay: float = 0.0,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"{type(self).__name__} takes the model itself, not its parameters.")
        settings = {"lr": lr, "weight_decay": weight_decay}
        for name, value in (settings | {"clip_grad_norm": clip_grad_norm, "clip_grad_value": clip_grad_value}).items():
            if not (value or 0) >= 0:
                raise ValueError(f"{name} must not be negative, but is {value}.")
        super().__init__([parameter for parameter in model.parameters() if parameter.requires_grad], settings)
        self.model = model
        self.clip_grad_norm = clip_grad_norm
        self.clip_grad_value = clip_grad_value
        self.grad_norm: float | None = None  # of the last step, if it was clipped by it
        self._updates = Updates(model)
        self._look_at_model()

    def _look_at_model(self) -> None:
        """Again at the first step, if it was not parallel before."""
        base = model_in(self.model)
        self._engine = engine_of(base or self.model)
        self.mesh: Mesh | None = base and base.mpu
        self.shards: dict[nn.Parameter, Shard] = local_shards(base) if self.mesh else {}
        # One replica's rows may have an image and another's none. All other weights get gradients on all or on none.
        has_replicas = self.mesh and self.mesh.gradient.size > 1
        self._may_be_idle = set(media_parameters(base) if has_replicas else ())
        if self.mesh:
            sizes = {"pipeline_parallel_size": self.mesh.pipeline.size, "expert_parallel_size": self.mesh.expert.size}
            Layout.take_from(sizes | self._engine.loading_arguments()).check(has_lomo=True)
        if has_replicas and anatomy_of(base).has_layerdrop:
            raise ValueError("With layerdrop, replicas would have gradients for different blocks. Turn it off.")
        if any(parameter.dtype == torch.float16 for parameter in self.param_groups[0]["params"]):
            raise ValueError("LOMO cannot take an update back when fp16 overflows. Load the model in bf16.")

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if closure is None:
            raise ValueError(f"LOMO updates the weights during the backward pass, so it has to run that: {LOOP}")
        if self.mesh is None:
            self._look_at_model()
        self._engine = engine_of(self._engine.model)  # ZeRO 3 partitions the weights after the optimizer is made
        for group in self.param_groups:
            count_step(group)
        if not self.clip_grad_norm:
            return self._unclipped_pass(closure)
        scale = self._clipping(closure)
        return self._pass(closure, lambda parameter, grad, group: self.update(parameter, grad, scale, group))

    def _unclipped_pass(self, closure: Callable[[], Any]) -> Any:
        """From the first gradient that is not finite, all count as zero. The device decides, so that nothing waits."""
        has_failed = torch.zeros((), dtype=torch.bool, device=self._device)

        def update_if_finite(parameter: nn.Parameter, grad: Tensor, group: dict[str, Any]) -> None:
            has_failed.logical_or_(~sum_of_squares(grad).isfinite())
            self.update(parameter, grad.masked_fill_(has_failed, 0), 1.0, group)

        loss = self._pass(closure, update_if_finite)
        failures = all_gather(has_failed.float(), self.mesh.replica) if self.mesh else has_failed
        if failures.any():
            raise FloatingPointError(
                "A gradient is not finite, and was not applied. LOMO had already updated the layers after that one, "
                "so go back to a checkpoint, and try a lower learning rate or clip_grad_norm."
            )
        return loss

    @property
    def _device(self) -> torch.device:
        return self.mesh.device if self.mesh else self.param_groups[0]["params"][0].device

    def update(self, parameter: nn.Parameter, grad: Tensor, scale: float, group: dict[str, Any]) -> None:
        """`scale * grad` is the gradient of this rank's whole slice, and may be overwritten."""
        weights, grad = self._engine.own_part(parameter, grad)
        rate = group["lr"]
        rounding.add_(weights, grad, -rate * scale, self._updates.seed(parameter, group), rate * group["weight_decay"])

    def _clipping(self, closure: Callable[[], Any]) -> float:
        device = self._device
        total = torch.zeros((), device=device)
        states = random.states(device)

        def measure(parameter: nn.Parameter, grad: Tensor, group: dict[str, Any]) -> None:
            if not self.mesh or self.shards[parameter].is_primary:
                total.add_(sum_of_squares(grad))
            else:  # a copy adds nothing to the norm, unless it is not finite
                total.add_(0 * sum_of_squares(grad))

        self._pass(closure, measure)
        random.restore(states, device)
        self.grad_norm = math.sqrt(all_gather(total, self.mesh.model).sum() if self.mesh else total)
        if not math.isfinite(self.grad_norm):
            raise FloatingPointError(f"The gradient's norm is {self.grad_norm}. The weights have not been changed.")
        return min(1.0, (self.clip_grad_norm or 0) / (self.grad_norm + 1e-6))

    def _as_the_others(self, parameter: nn.Parameter, grad: Tensor | None) -> Tensor | None:
        """Zeros in place of no gradient, if another replica has one."""
        if not on_any_rank([grad is not None], self._engine.mesh.gradient)[0]:
            return None
        if grad is None:
            return torch.zeros(self.shards[parameter].local_shape, dtype=parameter.dtype, device=self._device)
        return grad

    def _pass(self, closure: Callable[[], Any], use: Callable[[nn.Parameter, Tensor, dict[str, Any]], None]) -> Any:
        groups = {parameter: group for group in self.param_groups for parameter in group["params"]}
        seen: set[nn.Parameter] = set()

        @torch.no_grad()
        def take(parameter: nn.Parameter) -> None:
            grad = parameter.grad
            parameter.grad = None
            if parameter in self._may_be_idle:
                grad = self._as_the_others(parameter, grad)
            if grad is None:
                return
            if parameter in seen:
                raise RuntimeError(
                    "A weight got a second gradient in one step of LOMO, which cannot add them. Call backward once, "
                    "and use non-reentrant gradient checkpointing."
                )
            seen.add(parameter)
            if self.mesh and self.mesh.gradient.size > 1:
                dist.all_reduce(grad := grad.contiguous(), group=self.mesh.gradient.group)
                grad /= self.mesh.gradient.size
            if self.clip_grad_value:
                grad.clamp_(-self.clip_grad_value, self.clip_grad_value)
            use(parameter, grad, groups[parameter])

        self.zero_grad()
        with ExitStack() as hooks, torch.enable_grad():
            for parameter in filter(lambda parameter: parameter.requires_grad, groups):
                hooks.enter_context(parameter.register_post_accumulate_grad_hook(take))
            loss = closure()
        if not seen:
            raise RuntimeError(
                f"None of the optimizer's parameters got a gradient. Call backward in the closure: {LOOP}"
            )
        return loss


class AdaLomo(Lomo):
    """The update of `transformers.Adafactor(relative_step=False)`. It keeps a number for each row and column.

    Args:
        model, lr, clip_grad_norm, clip_grad_value, weight_decay: as for `Lomo`.
        eps: added to squared gradients; and the least size of a weight, to which the rate is relative.
        clip_threshold: the most that an update's root mean square may be.
        decay_rate: the old statistics count `1 - step ** decay_rate`.
    """

    def __init__(
        self,
        model: nn.Module,
        lr: float = 1e-3,
        eps: tuple[float, float] = (1e-30, 1e-3),
        clip_threshold: float = 1.0,
        decay_rate: float = -0.8,
        clip_grad_norm: float | None = None,
        clip_grad_value: float | None = None,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(model, lr, clip_grad_norm, clip_grad_value, weight_decay)
        self.eps = eps
        self.clip_threshold = clip_threshold
        self.decay_rate = decay_rate

    def update(self, parameter: nn.Parameter, grad: Tensor, scale: float, group: dict[str, Any]) -> None:
        shard = self.shards.get(parameter) or Shard("", tuple(grad.shape))
        state = self.state[parameter]
        state["step"] = state.get("step", 0) + 1
        change = (grad if grad.element_size() > 2 else buffers.empty(grad, dtype=torch.float32).copy_(grad)).mul_(scale)
        if grad.ndim < 2:
            change *= self._average(state, "squares", change.square()).rsqrt()
        else:
            rows, columns = (self._mean_square(change, shard, grad.ndim + dim) for dim in (-1, -2))
            rows, columns = self._average(state, "rows", rows), self._average(state, "columns", columns)
            for dim, factor in ((-1, rows / rows.mean(-1, keepdim=True)), (-2, columns)):
                change *= _local(factor.rsqrt().unsqueeze(dim), shard, grad.ndim + dim)

        weights, own = self._engine.own_part(parameter, change)
        sizes = torch.stack([sum_of_squares(weights).to(change), sum_of_squares(change)])
        self._engine.sum_over_parts_(sizes[:1], parameter)
        weight_size, change_size = (self._over_slices(sizes, shard) / math.prod(shard.shape)).sqrt().to(own.device)
        own /= (change_size / self.clip_threshold).clamp(min=1)
        if group["weight_decay"]:
            own.add_(weights, alpha=group["weight_decay"])
        own *= group["lr"] * weight_size.clamp(min=self.eps[1])
        rounding.add_(weights, own, -1.0, self._updates.seed(parameter, group))

    def _average(self, state: dict[str, Any], name: str, squares: Tensor) -> Tensor:
        old = state[name].to(squares) if name in state else torch.zeros_like(squares)
        state[name] = old.lerp(squares + self.eps[0], state["step"] ** self.decay_rate)
        return state[name]

    def _mean_square(self, grad: Tensor, shard: Shard, dim: int) -> Tensor:
        """Of the whole tensor along a dimension, which it loses."""
        sums = torch.linalg.vector_norm(grad, dim=dim, keepdim=True).square()
        if shard.tensor.ranges is not None and shard.tensor.dim != dim:
            sums, own = sums.new_zeros([1 if axis == dim else size for axis, size in enumerate(shard.shape)]), sums
            shard.put(own, sums)
        return self._over_slices(sums, shard).squeeze(dim) / shard.shape[dim]

    def _over_slices(self, sums: Tensor, shard: Shard) -> Tensor:
        if shard.tensor.ranges is not None:
            dist.all_reduce(sums.zero_() if shard.tensor.is_copy else sums, group=self._engine.mesh.tensor.group)
        return sums


def _local(factor: Tensor, shard: Shard, spread: int) -> Tensor:
    """This rank's part of a factor for the whole tensor, which is the same all along the dimension `spread`."""
    if shard.tensor.ranges is None or shard.tensor.dim == spread:
        return factor
    return torch.cat([factor[there] for there, _ in shard.pieces()], shard.tensor.dim)
