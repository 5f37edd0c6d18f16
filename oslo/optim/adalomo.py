"""LOMO with Adafactor's update (Lv et al., 2023). Its statistics are those of whole tensors, at every layout."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from oslo.distributed.shard import Shard
from oslo.kernels import buffers
from oslo.optim import rounding
from oslo.optim.lomo import Lomo, sum_of_squares


class AdaLomo(Lomo):
    """The update of `transformers.Adafactor(relative_step=False)`. It keeps a number for each row and column.

    Args:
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
