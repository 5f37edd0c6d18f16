"""The load-balancing loss of a mixture of experts (Switch Transformer's auxiliary loss), over stages and micro-batches.

    loss = num_experts * sum over experts e of f[e] * P[e]

f[e] is the fraction of tokens that are routed to e, and P[e] is the mean probability that the routers give to e. Both
are taken over all layers and all tokens of the batch, so the loss is no sum of the micro-batches' own losses.

But f has no gradient, and once f is known the loss is linear in P. So a first forward pass, without a graph, finds f.
In the second, each stage and micro-batch takes the gradient of its own part of P.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from oslo.compat import source
from oslo.compat.patches import author_of
from oslo.distributed.mesh import Mesh
from oslo.losses.tasks import Batch
from oslo.transfer import upload

SWITCH = "output_router_logits"  # the argument, and the config's field, that turns the loss on
_CHOICES, _PROBABILITIES, _TOKENS = range(3)  # the rows of what `_routing_totals` gives

Result = TypeVar("Result")


def is_wanted(model: PreTrainedModel, batch: Batch) -> bool:
    """Whether the call asks for the loss or, if it does not say, the config does."""
    if batch.get(SWITCH) is not None:
        return bool(batch[SWITCH])
    return bool(getattr(model.config.get_text_config(), SWITCH, False))


def is_used(model: PreTrainedModel) -> bool:
    """Whether the model has such a loss. Classifiers, and models that balance their experts by a bias, have none."""
    return "aux_loss" in source.names(model)


def _routing_totals(router_logits: Tensor, top_k: int, attention_mask: Tensor | None) -> Tensor:
    """Sums over one layer's real tokens: how often each expert is chosen, its probability, and the tokens' number.

    Args:
        router_logits: (batch x length, num_experts).
        top_k: how many experts each token goes to.
        attention_mask: (batch, length), or None if there is no padding.

    Returns:
        (3, num_experts), in fp32.
    """
    probabilities = router_logits.softmax(-1)
    chosen = torch.zeros_like(probabilities).scatter_(1, probabilities.topk(top_k).indices, 1)
    per_token = torch.stack([chosen, probabilities, torch.ones_like(chosen)]).float()  # (3, tokens, num_experts)
    if attention_mask is not None:
        per_token = per_token * upload(attention_mask, per_token.device).reshape(-1, 1)
    return per_token.sum(1)


def _balancing_loss(totals: Tensor, probability_sums: Tensor) -> Tensor:
    """The loss, with f from the whole batch's `totals`, and P from `probability_sums`, which may be a part's."""
    num_experts = len(probability_sums)
    return num_experts * (totals[_CHOICES] * probability_sums / totals[_TOKENS] ** 2).sum()


@functools.cache
def _computes_balancing_loss(function: Callable[..., Tensor] | None) -> bool:
    """Whether a family's `load_balancing_loss_func` agrees with the formula here, on two layers of a padded batch."""
    if function is None or len(inspect.signature(function).parameters) != 4:
        return False
    num_experts = 4
    top_k = 2
    with torch.device("cpu"):
        attention_mask = torch.tensor([[1, 1, 1], [1, 0, 0]])
        # Irregular numbers that come from no random stream, as (layers, tokens, num_experts).
        first, second = (torch.arange(48.0) ** 2).sin().view(2, 6, num_experts)
        totals = _routing_totals(first, top_k, attention_mask) + _routing_totals(second, top_k, attention_mask)
        theirs = function((first, second), num_experts, top_k, attention_mask)
        return torch.allclose(theirs, _balancing_loss(totals, totals[_PROBABILITIES]))


def has_usual_loss(model: PreTrainedModel) -> bool:
    """Whether the model's auxiliary loss is the one that this file computes."""
    modeling_file = sys.modules[author_of(model).__module__]
    has_settings = all(hasattr(model, name) for name in ("router_aux_loss_coef", "num_experts", "num_experts_per_tok"))
    return has_settings and _computes_balancing_loss(getattr(modeling_file, "load_balancing_loss_func", None))


class RouterLoss:
    """The loss of one batch. Each stage calls `count` for every micro-batch, `reduce`, and then `with_gradient`."""

    def __init__(self, model: PreTrainedModel, mesh: Mesh) -> None:
        if not has_usual_loss(model):
            raise ValueError(
                f"With pipeline stages, no rank has all of {type(model).__name__}'s router logits, and oslo does not "
                f"know its auxiliary loss. Pass {SWITCH}=False, or use tensor_parallel_size."
            )
        self._model = model
        self._mesh = mesh
        self._batch_totals = torch.zeros(3, model.num_experts, device=mesh.device)

    def count(self, batch: Batch, run: Callable[[], Result]) -> Result:
        """Calls `run`, a forward pass over `batch`, adds its routing to the totals, and returns its result."""
        with self._recording(batch) as totals:
            result = run()
        self._batch_totals += totals
        return result

    def reduce(self) -> tuple[Tensor, Tensor]:
        """Adds up the stages' totals. Returns the auxiliary loss, and the same times the model's coefficient for it."""
        dist.all_reduce(self._batch_totals, group=self._mesh.pipeline.group)
        loss = _balancing_loss(self._batch_totals, self._batch_totals[_PROBABILITIES])
        return loss, self._model.router_aux_loss_coef * loss

    def with_gradient(self, batch: Batch, run: Callable[[], Result]) -> tuple[Result, Tensor]:
        """Calls `run`, a forward pass over the micro-batch `batch`.

        Returns:
            Its result, and a scalar to add to the auxiliary loss. That is zero, but has the gradient of this
            stage's and this micro-batch's part of it.
        """
        with self._recording(batch) as totals:
            result = run()
        term = _balancing_loss(self._batch_totals, totals[_PROBABILITIES])
        return result, term - term.detach()

    @contextmanager
    def _recording(self, batch: Batch) -> Iterator[Tensor]:
        """Yields this stage's routing totals, which the body's forward pass fills. The head sees no router logits."""
        model = self._model
        totals = torch.zeros_like(self._batch_totals)

        def ask_for_logits(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
            return args, {**kwargs, SWITCH: True}

        def take_logits(module: nn.Module, args: tuple[Any, ...], output: ModelOutput) -> ModelOutput:
            for router_logits in output.router_logits or ():
                totals.add_(_routing_totals(router_logits, model.num_experts_per_tok, batch.get("attention_mask")))
            return type(output)(**{**output, "router_logits": None})

        with (
            model.base_model.register_forward_pre_hook(ask_for_logits, with_kwargs=True),
            model.base_model.register_forward_hook(take_logits),
        ):
            yield totals
