"""Lets tensor ranks and expert ranks divide a stack that has a `forward` of another kind than transformers' experts.

Two mixins stand around the parallel ones. The outer turns the model's call into the usual one, of (tokens, expert ids,
routing weights). The inner turns that back into a call of the stack's own `forward`, for this rank's experts. It skips
the id `num_experts`, which marks another rank's.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from oslo.compat.mixins import add_inner_mixin, add_mixin, without_mixins
from oslo.compat.torch_private import assert_on_device
from oslo.families.own_experts import Calling, OwnExperts
from oslo.transfer import upload


class _Translates(nn.Module):
    """The base of both kinds of mixin."""

    all_experts: int
    num_experts: int  # this rank's
    chosen: int
    gets_others_tokens: bool  # as an expert rank does


class _FromRouted(_Translates):
    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        x, expert_ids, routing_weights = (*args, *kwargs.values())
        return super().forward(x.flatten(0, -2), expert_ids, routing_weights).view(x.shape)


class _ToRouted(_Translates):
    def forward(self, x: Tensor, expert_ids: Tensor, routing_weights: Tensor) -> Tensor:
        tokens, choices = torch.where(expert_ids < self.num_experts)
        if not len(tokens):
            return torch.zeros_like(x)
        y = super().forward(x[tokens], expert_ids[tokens, choices, None], routing_weights[tokens, choices, None])
        return y.new_zeros(x.shape).index_add_(0, tokens, y.flatten(1))


class _FromSorted(_Translates):
    def forward(self, x: Tensor, sizes: list[int]) -> Tensor:
        expert_ids = upload(torch.repeat_interleave(torch.tensor(sizes, device="cpu")), x.device)
        return super().forward(x, expert_ids[:, None], x.new_ones(len(x), 1))


class _ToSorted(_Translates):
    def forward(self, x: Tensor, expert_ids: Tensor, ones: Tensor) -> Tensor:
        ids = expert_ids.flatten()
        sizes = ids.bincount(minlength=self.num_experts).tolist()[: self.num_experts]
        rows = ids.argsort(stable=True)[: sum(sizes)]
        y = super().forward(x[rows], sizes)
        return y.new_zeros(len(x), y.shape[-1]).index_copy_(0, rows, y)


class _FromDense(_Translates):
    """Hands on each token's `chosen` rows alone. The others are zeros, as their results are, and need not travel."""

    def forward(self, x: Tensor) -> Tensor:
        """(experts * tokens, hidden_size) -> the same shape."""
        sizes = x.detach().abs().amax(-1).view(self.all_experts, -1).t()  # (tokens, experts)
        assert_on_device(
            ((sizes > 0).sum(1) <= self.chosen).all(),
            "A token has more experts than the config gave it when the model was sharded.",
        )
        expert_ids = sizes.topk(self.chosen).indices
        tokens = len(sizes)
        rows = (expert_ids * tokens + torch.arange(tokens, device=x.device)[:, None]).flatten()
        y = super().forward(x[rows], expert_ids.reshape(-1, 1), x.new_ones(len(rows), 1))
        return y.new_zeros(x.shape).index_copy_(0, rows, y)


class _ToDense(_Translates):
    def forward(self, x: Tensor, expert_ids: Tensor, ones: Tensor) -> Tensor:
        is_its = expert_ids == torch.arange(self.num_experts, device=x.device)  # (rows, experts)
        # An expert gets each token at most once, so a tensor rank need not wait for the counts.
        most = int(is_its.sum(0).max()) if self.gets_others_tokens else len(x) // self.chosen
        earlier = ((is_its.cumsum(0) - 1) * is_its).sum(1)
        places = expert_ids.flatten() * most + earlier  # other ranks' rows all go to a spare one at the end
        padded = x.new_zeros(self.num_experts * most + 1, x.shape[-1]).index_copy_(0, places, x)
        return F.pad(super().forward(padded[:-1]), (0, 0, 0, 1))[places]


_MIXINS: dict[Calling, tuple[type[_Translates], type[_Translates]]] = {
    Calling.ROUTED: (_FromRouted, _ToRouted),
    Calling.SORTED: (_FromSorted, _ToSorted),
    Calling.DENSE: (_FromDense, _ToDense),
}


def translate_calls(stack: nn.Module, body: OwnExperts, gets_others_tokens: bool) -> None:
    """Puts the two mixins around all that the stack has now."""
    outer, inner = _MIXINS[body.calling]
    stack.__class__ = without_mixins(type(stack), _Translates)
    add_inner_mixin(stack, inner)
    add_mixin(stack, outer, all_experts=body.count, chosen=body.chosen, gets_others_tokens=gets_others_tokens)
