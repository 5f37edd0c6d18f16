"""The auxiliary loss of a mixture of experts, across stages and micro-batches.

It is `experts * sum(share of choices * mean probability)`, both taken over all layers and all tokens of the batch. So
it is no sum over micro-batches until the shares, which have no gradient, are known. A pass without a graph counts them.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import PreTrainedModel

from oslo.compat import source
from oslo.compat.patches import author_of
from oslo.distributed.mesh import Mesh
from oslo.losses.tasks import Batch

SWITCH = "output_router_logits"


def is_wanted(model: PreTrainedModel, batch: Batch) -> bool:
    return bool(getattr(model.config.get_text_config(), SWITCH, False) if batch.get(SWITCH) is None else batch[SWITCH])


def is_used(model: PreTrainedModel) -> bool:
    """Classifiers, and models that balance their experts by a bias, have none."""
    return "aux_loss" in source.names(model)


def _totals(logits: Tensor, top_k: int, mask: Tensor | None) -> Tensor:
    """(tokens, experts) -> (3, experts): the choices, the probabilities and the tokens, each summed."""
    probabilities = logits.softmax(-1)
    chosen = torch.zeros_like(probabilities).scatter_(1, probabilities.topk(top_k).indices, 1)
    terms = torch.stack([chosen, probabilities, torch.ones_like(chosen)]).float()
    return (terms if mask is None else terms * mask.reshape(-1, 1)).sum(1)


def _loss(totals: Tensor, probabilities: Tensor) -> Tensor:
    return len(probabilities) * (totals[0] * probabilities / totals[2] ** 2).sum()


@functools.cache
def _is_usual(function: Callable[..., Tensor] | None) -> bool:
    if function is None or len(inspect.signature(function).parameters) != 4:
        return False
    with torch.device("cpu"):
        layers, mask = (torch.arange(48.0) ** 2).sin().view(2, 6, 4), torch.tensor([[1, 1, 1], [1, 0, 0]])
        totals = _totals(layers[0], 2, mask) + _totals(layers[1], 2, mask)
        return torch.allclose(function(tuple(layers), 4, 2, mask), _loss(totals, totals[1]))


def has_usual_loss(model: PreTrainedModel) -> bool:
    function = getattr(sys.modules[author_of(model).__module__], "load_balancing_loss_func", None)
    names = ("router_aux_loss_coef", "num_experts", "num_experts_per_tok")
    return all(hasattr(model, name) for name in names) and _is_usual(function)


class RouterLoss:
    def __init__(self, model: PreTrainedModel, mesh: Mesh) -> None:
        if not has_usual_loss(model):
            raise ValueError(
                f"With pipeline stages, no rank has all of {type(model).__name__}'s router logits, and oslo does not "
                f"know its auxiliary loss. Pass {SWITCH}=False, or use tensor_parallel_size."
            )
        self._model, self._mesh = model, mesh
        self._whole = torch.zeros(3, model.num_experts, device=mesh.device)

    @contextmanager
    def _recording(self, batch: Batch) -> Iterator[Tensor]:
        """Yields this stage's totals, which the body's forward pass fills. The head sees no router logits."""
        model, totals = self._model, torch.zeros_like(self._whole)

        def ask(module: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
            return args, {**kwargs, SWITCH: True}

        def take(module: Any, args: Any, output: Any) -> Any:
            for logits in output.router_logits or ():
                totals.add_(_totals(logits, model.num_experts_per_tok, batch.get("attention_mask")))
            return type(output)(**{**output, "router_logits": None})

        with (
            model.base_model.register_forward_pre_hook(ask, with_kwargs=True),
            model.base_model.register_forward_hook(take),
        ):
            yield totals

    def count(self, batch: Batch, run: Callable[[], Any]) -> Any:
        """Returns what `run`, a forward pass over the batch or a part of it, does."""
        with self._recording(batch) as totals:
            result = run()
        self._whole += totals
        return result

    def settle(self) -> tuple[Tensor, Tensor]:
        """Once all tokens are counted: the auxiliary loss, and what it adds to the loss."""
        dist.all_reduce(self._whole, group=self._mesh.pipeline.group)
        loss = _loss(self._whole, self._whole[1])
        return loss, self._model.router_aux_loss_coef * loss

    def with_gradient(self, batch: Batch, run: Callable[[], Any]) -> tuple[Any, Tensor]:
        """What `run` returns, and a zero with the gradient of this stage's and this micro-batch's term of the loss."""
        with self._recording(batch) as totals:
            result = run()
        term = self._model.router_aux_loss_coef * _loss(self._whole, totals[1])
        return result, term - term.detach()
