"""Balances experts without an auxiliary loss, as DeepSeek-V3 does. After each optimizer step, in each mixture:

    bias[e] += rate * sign(mean(load) - load[e])

load[e] is how many tokens of the step's global batch have chosen the expert e. Tensor ranks all route the same tokens,
and a stage has its own mixtures, so the loads are added up over the replicas and the context ranks.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import PreTrainedModel

from oslo import call_context
from oslo.call_context import Batch
from oslo.compat.fields import overriding
from oslo.compat.mixins import add_mixin
from oslo.compat.torch_private import backward_pass_id
from oslo.distributed.mesh import Mesh
from oslo.distributed.shard import Partition, Shard
from oslo.families import anatomy_of
from oslo.families.derivation.routing_bias import routing_bias
from oslo.families.feed_forward import Experts
from oslo.mixers import blocks_of
from oslo.mixers.shared_prompts import SEGMENTS
from oslo.transfer import upload

Result = TypeVar("Result")


class BiasedStack(NamedTuple):
    """A stack of experts, and where its routing bias is."""

    stack: nn.Module
    holder: nn.Module
    name: str

    @property
    def bias(self) -> Tensor:
        return getattr(self.holder, self.name)


def find_biases(model: PreTrainedModel) -> list[BiasedStack]:
    """Takes the whole model, with or without weights. Raises if it has none, or a mixture that cannot be judged."""
    anatomy = anatomy_of(model)
    found: dict[nn.Module, BiasedStack] = {}  # blocks may share a stack
    for block in blocks_of(anatomy):
        for body in (branch.body for branch in block.walk() if isinstance(branch.body, Experts)):
            path, _, name = body.path.rpartition(".")
            mixture = block.module.get_submodule(path)
            stack: Any = block.module_of(body)
            answer = routing_bias(mixture, name, stack.num_experts, anatomy.hidden_size)
            if not answer and path:  # a block that routes by itself cannot be tried, and none has such a bias
                raise ValueError(
                    f"oslo cannot tell whether {type(mixture).__name__} has a routing bias: {answer.reason}. Leave "
                    "router_bias_rate out."
                )
            if answer.finding is not None:
                holder, _, attribute = answer.finding.rpartition(".")
                found[stack] = BiasedStack(stack, mixture.get_submodule(holder), attribute)
    if not found:
        raise ValueError(
            f"router_bias_rate moves a bias with a number for each stacked expert, and oslo finds none in this "
            f"{model.config.model_type} model. Leave it out. Most other mixtures are balanced by an auxiliary loss, "
            "which output_router_logits=True adds."
        )
    return list(found.values())


def take_biases(model: PreTrainedModel) -> list[BiasedStack]:
    """Runs before the other passes. Each bias becomes a buffer in fp32, which no engine shards, rounds or updates."""
    stacks = find_biases(model)
    for one in stacks:
        value = one.bias.detach().float()
        delattr(one.holder, one.name)
        one.holder.register_buffer(one.name, value)
        add_mixin(one.holder, KeepsBias, bias_name=one.name)
    return stacks


class KeepsBias(nn.Module):
    """Mixin for the module that holds a bias. In 16 bits, a step of 0.001 would be lost on a bias above 0.5."""

    name_prefix = ""
    bias_name: str

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        before = getattr(self, self.bias_name)
        super()._apply(fn, recurse)
        after = getattr(self, self.bias_name)
        if after.dtype.itemsize < before.dtype.itemsize:
            setattr(self, self.bias_name, before.to(after.device))
        return self


def moving_biases(model: nn.Module) -> dict[str, Tensor]:
    """This rank's, by their names in the model."""
    holders = ((path, module) for path, module in model.named_modules() if isinstance(module, KeepsBias))
    return {f"{path}.{module.bias_name}": getattr(module, module.bias_name) for path, module in holders}


def buffer_shard(name: str, buffer: Tensor, mesh: Mesh) -> Shard:
    """The record of a block's buffer, which each tensor rank has whole."""
    return Shard(name, tuple(buffer.shape), tensor=Partition(is_copy=mesh.tensor.rank > 0))


@dataclass
class PassLoads:
    """Those of one forward pass. It is the call context's `expert_loads`, which no recomputation sees."""

    biases: "RouterBiases"
    counts: Tensor  # (the experts of all this rank's mixtures)
    is_token: Tensor | None  # (this rank's tokens), how often each counts: 0 for padding


class CountsLoads(nn.Module):
    """Mixin for a stack of experts. It is the outermost, and so sees all the tokens and the experts' own numbers."""

    name_prefix = ""
    router_biases: "RouterBiases"
    own_loads: slice

    def __call__(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        self._count((*args, *kwargs.values())[1])
        return super().__call__(*args, **kwargs)

    @torch.compiler.disable
    def _count(self, expert_ids: Tensor) -> None:
        """expert_ids: (tokens, top_k)."""
        loads = call_context.current.expert_loads
        if loads is None or loads.biases is not self.router_biases:
            self.router_biases.has_missed_a_pass |= torch.is_grad_enabled() and backward_pass_id() < 0
            return
        expert_ids = expert_ids.flatten(0, -2).long()
        if loads.is_token is not None and len(loads.is_token) != len(expert_ids):
            raise ValueError(
                f"A mixture routes {len(expert_ids)} tokens, and the batch has {len(loads.is_token)}, so oslo cannot "
                "tell which are padding. Leave router_bias_rate out, or pad no row."
            )
        ones = torch.ones_like(expert_ids) if loads.is_token is None else loads.is_token[:, None].expand_as(expert_ids)
        loads.counts[self.own_loads].scatter_add_(0, expert_ids.flatten(), ones.flatten())


class RouterBiases:
    """This rank's biases, and their experts' loads since the last step.

    Attributes:
        has_missed_a_pass: whether the experts have run with a graph, outside a training call of the model.
    """

    def __init__(self, model: nn.Module, stacks: list[BiasedStack], rate: float, mesh: Mesh) -> None:
        """Runs after the other passes, with what `take_biases` gave."""
        on_this_stage = set(model.modules())
        self.rate = rate
        self.has_missed_a_pass = False
        self._stacks = [one for one in stacks if one.stack in on_this_stage]
        self._sizes = [one.bias.numel() for one in self._stacks]
        self._mesh = mesh
        self._loads: Tensor | None = None
        self._is_filler = False
        for index, one in enumerate(self._stacks):
            start = sum(self._sizes[:index])
            add_mixin(one.stack, CountsLoads, router_biases=self, own_loads=slice(start, start + self._sizes[index]))

    @torch.compiler.disable(recursive=False)
    def count(self, run: Callable[[Batch], Result], whole_rows: Batch, batch: Batch) -> Result:
        """Calls `run(batch)`, a training pass. `whole_rows` is the batch before its masks were made."""
        loads = self._new_pass(whole_rows)
        with call_context.using(expert_loads=loads):
            result = run(batch)
        counts = torch.zeros_like(loads.counts) if self._is_filler else loads.counts.clone()
        self._loads = counts if self._loads is None else self._loads + counts
        return result

    @torch.compiler.disable
    def _new_pass(self, batch: Batch) -> PassLoads:
        is_token = _real_tokens(batch)
        if is_token is not None:
            rows = call_context.current.rows
            own = is_token if rows is None else is_token[:, rows.own]
            is_token = upload(own.flatten().long(), self._mesh.device)
        return PassLoads(self, self._no_loads(), is_token)

    def _no_loads(self) -> Tensor:
        return torch.zeros(sum(self._sizes), dtype=torch.int64, device=self._mesh.device)

    def as_filler(self) -> AbstractContextManager[None]:
        """The body's passes only keep this replica in step with the others, and do not count."""
        return overriding(self, _is_filler=True)

    def check_counted(self) -> None:
        """Raises before a step whose gradients come only from passes that were not counted."""
        if self._loads is None and self.has_missed_a_pass:
            raise ValueError(
                "router_bias_rate goes by the calls of the model in training mode, and this step has had none. Call "
                "model.train(), and call the model itself and not a part of it."
            )

    def forget(self) -> None:
        """For a step that is skipped."""
        self._loads = None
        self.has_missed_a_pass = False

    @torch.no_grad()
    def move(self, is_skipped: Tensor | None = None) -> None:
        """Call it on every rank after a step. `is_skipped` is not 0 if the device has left that step out."""
        loads = self._no_loads() if self._loads is None else self._loads
        self.forget()
        if not self._stacks:
            return
        if self._mesh.gradient.size > 1:
            dist.all_reduce(loads, group=self._mesh.gradient.group)
        if is_skipped is not None:
            loads = loads * (upload(is_skipped, loads.device) == 0)
        for one, load in zip(self._stacks, loads.split(self._sizes), strict=True):
            if one.bias.dtype.itemsize < 4:  # as a new weight, or a state dict that was assigned, may be
                setattr(one.holder, one.name, one.bias.float())
            direction = (load.sum() - len(load) * load).sign()  # in whole numbers, so that a tie is exact
            one.bias.add_(direction.view_as(one.bias), alpha=self.rate)


def biases_of(model: nn.Module) -> RouterBiases | None:
    """Takes a transformers model, parallel or not."""
    placement = getattr(model, "_placement", None)
    return None if placement is None else placement.router_biases


def counting_loads(model: nn.Module, run: Callable[[Batch], Result], batch: Batch) -> Callable[[Batch], Result]:
    """`run`, a pass over the batch, which then counts the experts' loads if it trains a model that has a rate."""
    biases = biases_of(model)
    if biases is None or not (model.training and torch.is_grad_enabled()):
        return run
    return lambda prepared: biases.count(run, batch, prepared)


@contextmanager
def uncounted(model: nn.Module, is_filler: bool) -> Iterator[None]:
    """Leaves the body's passes out of the loads, if their batch is a filler."""
    biases = biases_of(model)
    with biases.as_filler() if biases is not None and is_filler else nullcontext():
        yield


def _real_tokens(batch: Batch) -> Tensor | None:
    """(rows, length): what is no padding, or for how many tokens one of a shared prompt stands. None if all count."""
    tokens = next((batch[name] for name in ("input_ids", "inputs_embeds") if batch.get(name) is not None), None)
    mask, positions = batch.get("attention_mask"), batch.get("position_ids")
    if isinstance(mask, Mapping):  # one for each kind of layer
        mask = next((one for one in mask.values() if isinstance(one, Tensor)), None)
    if tokens is None:
        return None
    rows, length = tokens.shape[:2]
    if SEGMENTS in batch:
        return mask
    if isinstance(mask, Tensor) and mask.ndim == 2:
        return mask[:, -length:] != 0
    if isinstance(mask, Tensor):  # (rows, heads, queries, keys), in which padding does not see itself
        own = mask[:, 0, :, -length:].diagonal(dim1=1, dim2=2).expand(rows, -1)
        return own == 0 if own.is_floating_point() else own != 0
    if positions is None or positions.ndim != 2:
        return None
    return (positions.flip(-1).cumsum(-1).flip(-1) > 0).expand(rows, -1)  # packed rows end in padding at position 0
