"""The load-balancing loss of a mixture of experts (Switch Transformer's auxiliary loss), over stages and micro-batches.

    loss = num_experts * sum over experts e of f[e] * P[e]

f[e] is the fraction of tokens that are routed to e, and P[e] is the mean probability that the routers give to e. Both
are taken over all layers and all tokens of the batch, so the loss is no sum of the micro-batches' own losses.

But f has no gradient, and once f is known the loss is linear in P. So a first forward pass, without a graph, finds f.
In the second, each stage and micro-batch takes the gradient of its own part of P. Under a trainer, the batch is
the global one, and each replica is one more part.
"""

import functools
import inspect
import operator
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from oslo import call_context
from oslo.call_context import Batch
from oslo.compat import source
from oslo.compat.patches import author_of
from oslo.distributed.axis import Axis
from oslo.distributed.collectives import all_gather
from oslo.distributed.mesh import Mesh
from oslo.transfer import upload

SWITCH = "output_router_logits"  # the argument, and the config's field, that turns the loss on
_CHOICES, _PROBABILITIES, _TOKENS = range(3)  # the rows of what `_routing_totals` gives
# Families keep these settings under many names, so each is found by its place in the code of `forward`.
_COEFFICIENT = r"loss \+= self\.([\w.]+) \* aux_loss"
_TOP_K = r"load_balancing_loss_func\([\w.]+, [\w.]+, self\.([\w.]+), attention_mask\)"
_CONDITION = r"router_logits is not None and self\.([\w.]+):"

Result = TypeVar("Result")


class ReplicaShare(NamedTuple):
    """A replica's part in a trainer's global batch. It is the call context's `replica_share`."""

    replicas: Axis
    weight: Tensor  # the trainer multiplies this replica's loss by it, and the engine then averages the gradients
    is_filler: bool  # the batch only keeps the replica in step

    @property
    def gradient_scale(self) -> Tensor:
        """Undoes the weight and the average, for this replica's part of a loss that all the replicas compute alike."""
        return torch.where(self.weight > 0, self.replicas.size / self.weight, 0)


def is_wanted(model: PreTrainedModel, batch: Batch) -> bool:
    """Whether the call asks for the loss or, if it does not say, the config does."""
    if batch.get(SWITCH) is not None:
        return bool(batch[SWITCH])
    return bool(getattr(model.config.get_text_config(), SWITCH, False))


def is_used(model: PreTrainedModel) -> bool:
    """Whether the model has such a loss. Classifiers, and models that balance their experts by a bias, have none."""
    return "aux_loss" in source.names(model) and _read_by_forward(model, _CONDITION) is not False


def _read_by_forward(model: PreTrainedModel, pattern: str) -> Any:
    """The attribute that the model's `forward` reads at that place in its code, or None if it has no such place."""
    found = re.search(pattern, source.text(model) or "")
    return operator.attrgetter(found[1])(model) if found else None


def _top_k(model: PreTrainedModel) -> int:
    """A model without such a loss of its own has it in its config, for TRL's."""
    return _read_by_forward(model, _TOP_K) or model.config.get_text_config().num_experts_per_tok


def coefficient_of(model: PreTrainedModel) -> float:
    """The weight of the auxiliary loss in `loss`, for a model that `has_usual_loss`."""
    return _read_by_forward(model, _COEFFICIENT)


def _routing_totals(router_logits: Tensor, top_k: int, attention_mask: Tensor | None) -> Tensor:
    """Sums over one layer's real tokens: how often each expert is chosen, its probability, and the tokens' number.

    Args:
        router_logits: (batch x length, num_experts).
        top_k: how many experts each token goes to.
        attention_mask: (batch, length), how often each token counts. None if there is no padding.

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
    num_experts = totals.shape[1]
    return num_experts * (totals[_CHOICES] * probability_sums / totals[_TOKENS].clamp(min=1) ** 2).sum()


def _totals_of_layers(model: PreTrainedModel, router_logits: Sequence[Tensor], attention_mask: Tensor | None) -> Tensor:
    """`_routing_totals`, added up. Without any layer it is zeros of shape (3, 1), which add to any other totals."""
    if not router_logits:
        mesh = getattr(model, "mpu", None)
        return torch.zeros(3, 1, device=mesh.device if mesh else model.device)
    top_k = _top_k(model)
    return torch.stack([_routing_totals(logits, top_k, attention_mask) for logits in router_logits]).sum(0)


def _over_replicas(totals: Tensor, share: ReplicaShare | None) -> Tensor:
    if share is None:
        return totals
    return all_gather(torch.zeros_like(totals) if share.is_filler else totals, share.replicas).sum(0)


def _gradient_term(batch_totals: Tensor, totals: Tensor, share: ReplicaShare | None) -> Tensor:
    """Zero, with the gradient of the part of the batch's loss whose routing is in `totals`."""
    term = _balancing_loss(batch_totals, totals[_PROBABILITIES])
    term = term - term.detach()
    return term if share is None else term * share.gradient_scale


def with_router_logits(model: PreTrainedModel, run: Callable[[], Result]) -> tuple[Result, list[Tensor]]:
    """The result of `run`, a forward pass, and the logits of this stage's routers. The head sees none of those."""
    router_logits: list[Tensor] = []

    def ask_for_logits(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        return args, {**kwargs, SWITCH: True}

    def take_logits(module: nn.Module, args: tuple[Any, ...], output: ModelOutput) -> ModelOutput:
        router_logits.extend(output.get("router_logits") or ())
        return type(output)(**{name: value for name, value in output.items() if name != "router_logits"})

    with (
        model.base_model.register_forward_pre_hook(ask_for_logits, with_kwargs=True),
        model.base_model.register_forward_hook(take_logits),
    ):
        result = run()
    return result, router_logits


def loss_of(model: PreTrainedModel, router_logits: Sequence[Tensor], attention_mask: Tensor | None) -> Tensor:
    """The loss of a call without stages, from each layer's logits. Under a trainer, call it on every replica."""
    share = call_context.current.replica_share
    totals = _totals_of_layers(model, router_logits, attention_mask)
    batch_totals = _over_replicas(totals.detach(), share)
    return _balancing_loss(batch_totals, batch_totals[_PROBABILITIES]) + _gradient_term(batch_totals, totals, share)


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
    has_settings = all(_read_by_forward(model, pattern) is not None for pattern in (_COEFFICIENT, _TOP_K))
    return has_settings and _computes_balancing_loss(getattr(modeling_file, "load_balancing_loss_func", None))


class RouterLoss:
    """The loss of one batch. Each stage calls `count` for every micro-batch, `reduce`, and then `with_gradient`."""

    def __init__(self, model: PreTrainedModel, mesh: Mesh, is_for_head: bool = False) -> None:
        """`is_for_head`: a head of the caller's replaces the model's losses, and takes this one for any model."""
        if not is_for_head and not has_usual_loss(model):
            raise ValueError(
                f"With pipeline stages, no rank has all of {type(model).__name__}'s router logits, and oslo does not "
                f"know its auxiliary loss. Set {SWITCH} to False in the model's config and in any call, or use "
                "tensor_parallel_size."
            )
        self._model = model
        self._mesh = mesh
        self.coefficient = 0.0 if is_for_head else coefficient_of(model)
        context = call_context.current
        self._share = context.replica_share if context.generating_model is None else None
        self._batch_totals = torch.zeros(3, 1, device=mesh.device)

    def count(self, batch: Batch, run: Callable[[], Result]) -> Result:
        """Calls `run`, a forward pass over `batch`, adds its routing to the totals, and returns its result."""
        result, totals = self._routed(batch, run)
        self._batch_totals = self._batch_totals + totals
        return result

    def reduce(self) -> Tensor:
        """Adds up the stages' totals, and returns the auxiliary loss."""
        stages = self._mesh.pipeline
        # A stage with only dense blocks has not seen how many experts there are.
        num_experts = int(all_gather(torch.tensor(self._batch_totals.shape[1], device="cpu"), stages).max())
        totals = self._batch_totals.expand(-1, num_experts).contiguous()
        dist.all_reduce(totals, group=stages.group)
        self._batch_totals = _over_replicas(totals, self._share)
        return _balancing_loss(self._batch_totals, self._batch_totals[_PROBABILITIES])

    def with_gradient(self, batch: Batch, run: Callable[[], Result]) -> tuple[Result, Tensor]:
        """Calls `run`, a forward pass over the micro-batch `batch`.

        Returns:
            Its result, and a scalar to add to the auxiliary loss. That is zero, but has the gradient of this
            stage's and this micro-batch's part of it.
        """
        result, totals = self._routed(batch, run)
        return result, _gradient_term(self._batch_totals, totals, self._share)

    def _routed(self, batch: Batch, run: Callable[[], Result]) -> tuple[Result, Tensor]:
        """The result of `run`, and the totals of this stage's routers in it."""
        result, router_logits = with_router_logits(self._model, run)
        return result, _totals_of_layers(self._model, router_logits, batch.get("attention_mask"))
