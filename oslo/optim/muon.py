"""Muon (Jordan et al., 2024) for the blocks' matrices, and AdamW for all else, with the same result at every layout.

momentum = lerp(momentum, gradient, 1 - beta)            on each rank's slice
update = NewtonSchulz(lerp(gradient, momentum, beta))    on the whole matrix, by one of its holders
weight = weight * (1 - lr * weight_decay) - lr * scale(shape) * update
"""

import math
from functools import partial
from typing import Any, Literal, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from oslo.compat.wrapped import model_in
from oslo.families import anatomy_of
from oslo.optim import rounding
from oslo.optim.sixteen_bits import ByGroup, Updates, WideMoments, count_step, shards_of
from oslo.optim.whole_matrices import WholeMatrices
from oslo.parallel.data.choice import engine_of

_COEFFICIENTS = (3.4445, -4.775, 2.0315)
_LEAST_NORM = 1e-7
NOT_WITH_DEEPSPEED = "Muon needs whole matrices, and DeepSpeed flattens them. Use fsdp in place of ds_config."


def orthogonalize(matrix: Tensor, steps: int) -> Tensor:
    """Moves the singular values towards 1, by the iteration `X = aX + (bG + cGG)X` with `G = X @ X.T`."""
    a, b, c = _COEFFICIENTS
    is_tall = matrix.shape[0] > matrix.shape[1]
    x = matrix.t() if is_tall else matrix
    x = x / x.norm().clamp(min=_LEAST_NORM)
    for _ in range(steps):
        gram = x @ x.t()
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.t() if is_tall else x


class Muon(ByGroup, WideMoments):
    """`torch.optim.Muon`'s update for each matrix in the model's blocks, and AdamW's for the other parameters.

    Make it from the model once that is sharded and has any adapter, and call `step` on every rank. Its groups are
    Muon's matrices, AdamW's matrices (such as embeddings and stacked experts), and vectors, which do not decay.
    16-bit weights are rounded stochastically.

    Args:
        model: a transformers model, parallel or not, or an adapter or DDP around one.
        lr: for both, unless `adamw_lr` is given.
        weight_decay: decoupled, as in AdamW.
        momentum: Muon's.
        nesterov: whether Muon's momentum is Nesterov's.
        ns_steps: Newton-Schulz iterations, in bf16.
        adjust_lr_fn: scales Muon's update by the matrix's shape. "match_rms_adamw" makes AdamW's rates suit it, and
            "original" is torch's default.
        adamw_lr: for the parameters that Muon leaves to AdamW.
        betas: AdamW's.
        eps: AdamW's.
    """

    handles_slices = True  # for the trainers, which refuse other optimizers that need whole tensors

    def __init__(
        self,
        model: nn.Module,
        lr: float = 1e-3,
        weight_decay: float = 0.0,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_steps: int = 5,
        adjust_lr_fn: Literal["match_rms_adamw", "original"] = "match_rms_adamw",
        adamw_lr: float | None = None,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
    ) -> None:
        base = cast(PreTrainedModel, model_in(model) or model)
        if not isinstance(base, nn.Module) or not hasattr(base, "config"):
            raise TypeError("Muon takes the transformers model itself, not its parameters.")
        for name, value in {"lr": lr, "adamw_lr": adamw_lr or 0, "weight_decay": weight_decay, "eps": eps}.items():
            if not value >= 0:
                raise ValueError(f"{name} must not be negative, but is {value}.")
        if not all(0 <= value < 1 for value in (momentum, *betas)):
            raise ValueError(f"momentum and betas must be at least 0 and below 1, but are {momentum} and {betas}.")
        if not isinstance(ns_steps, int) or ns_steps < 1:
            raise ValueError(f"ns_steps must be a whole number of at least 1, not {ns_steps!r}.")
        if adjust_lr_fn not in ("match_rms_adamw", "original"):
            raise ValueError(f'adjust_lr_fn must be "match_rms_adamw" or "original", not {adjust_lr_fn!r}.')

        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        hidden = _hidden_matrices(base)
        others = [parameter for parameter in trained if parameter not in hidden]
        for_muon = {"momentum": momentum, "nesterov": nesterov, "ns_steps": ns_steps, "adjust_lr_fn": adjust_lr_fn}
        for_adamw = {"lr": lr if adamw_lr is None else adamw_lr, "betas": tuple(betas), "eps": eps, "fused": True}
        groups: list[dict[str, Any]] = [
            {"params": [parameter for parameter in trained if parameter in hidden], **for_muon},
            {"params": [parameter for parameter in others if parameter.ndim > 1], **for_adamw},
            {"params": [parameter for parameter in others if parameter.ndim < 2], **for_adamw, "weight_decay": 0.0},
        ]
        super().__init__(groups, {"lr": lr, "weight_decay": weight_decay})
        self._model = base
        self._updates = Updates(base)
        self._local = self._updates.local
        self._matrices: WholeMatrices | None = None  # made in the first step, since that communicates

    def _update(self, group: dict[str, Any]) -> None:
        if group is self.param_groups[0]:
            self._muon_step(group)
        else:
            self._updates.adamw(group, self.state)

    def _muon_step(self, group: dict[str, Any]) -> None:
        count_step(group)
        mesh = getattr(self._model, "mpu", None)
        if self._matrices is None:
            shards = shards_of(self._model)
            if engine_of(self._model).flattens_weights or any(parameter not in shards for parameter in group["params"]):
                raise ValueError(f"The model's parameters have been replaced since Muon was made. {NOT_WITH_DEEPSPEED}")
            self._by_name = {shards[parameter].name: (parameter, shards[parameter]) for parameter in group["params"]}
            self._matrices = WholeMatrices([shard for _, shard in self._by_name.values()], mesh)

        def direction(name: str) -> Tensor:
            parameter, shard = self._by_name[name]
            device = parameter.device if mesh is None else mesh.device  # FSDP2 may keep the weights on the host
            if parameter.grad is None:  # the owner waits for this slice all the same
                return torch.zeros(shard.local_shape, dtype=torch.bfloat16, device=device)
            state = self.state[parameter]
            if not state:
                state["momentum_buffer"] = torch.zeros_like(parameter)
            grad, average = self._local(parameter.grad), self._local(state["momentum_buffer"])
            average.lerp_(grad, 1 - group["momentum"])
            return (grad.lerp(average, group["momentum"]) if group["nesterov"] else average).to(device, torch.bfloat16)

        for name, update in self._matrices.map(direction, partial(orthogonalize, steps=group["ns_steps"])):
            parameter, shard = self._by_name[name]
            if parameter.grad is not None:
                weight = self._local(parameter)
                rate = group["lr"] * _scale(shard.shape, group["adjust_lr_fn"])
                seed = self._updates.seed(parameter, group)
                rounding.add_(weight, update.to(weight.device), -rate, seed, group["lr"] * group["weight_decay"])


def _hidden_matrices(model: PreTrainedModel) -> set[nn.Parameter]:
    """The 2-D parameters of this rank's blocks, an adapter's too, but for tables that are looked up."""
    modules = (module for stack in anatomy_of(model).stacks.values() for module in stack.modules())
    layers = (module for module in modules if not isinstance(module, nn.Embedding))
    return {parameter for layer in layers for parameter in layer.parameters(recurse=False) if parameter.ndim == 2}


def _scale(shape: tuple[int, ...], rule: str) -> float:
    rows, columns = shape
    return 0.2 * math.sqrt(max(rows, columns)) if rule == "match_rms_adamw" else math.sqrt(max(1, rows / columns))
