"""The exchanges in which the ranks of a replica make sure that they are about to do the same thing."""

import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import filterfalse
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import StoppingCriteriaList

from oslo.call_context import Batch
from oslo.compat.torch_private import assert_on_device, has_values
from oslo.distributed.axis import Axis
from oslo.distributed.collectives import all_gather
from oslo.distributed.meeting import Purpose, meet
from oslo.distributed.mesh import Mesh, stage_ranks
from oslo.distributed.random import draw_seed
from oslo.nested import tensors_in
from oslo.runtime import refusals
from oslo.runtime.losses import router_loss
from oslo.runtime.state import ParallelModel, Placement

_NO_OPINION = -1  # of a rank that does not hold what the question is about
_EMBEDDINGS = "inputs_embeds"
_HOST = torch.device("cpu")
_MOST_WEIGHTED = 1 << 16  # words. A larger tensor is first folded into the sums of its rows and columns
_COLUMNS = 1021  # a prime, so that no image's or row's period lines up with it
_MIXERS = (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D)  # odd, with bits that look random


class _Facts(NamedTuple):
    """What one rank tells the others before a call."""

    seed: int
    outline: int
    values: int
    embeddings: int  # the checksum of `inputs_embeds`
    has_trained_weights: int
    inputs_need_gradients: int
    trains_tied_weight: int
    took_step: int
    micro_batch_size: int
    is_training: int
    is_grad_enabled: int


def _compared_tensors(placement: Placement, batch: Batch) -> tuple[list[Tensor], list[Tensor]]:
    """The batch's tensors: `inputs_embeds`, and all the others. A lone rank has none to compare."""
    if placement.mesh.replica.size == 1:
        return [], []
    others = [value for name, value in sorted(batch.items()) if name != _EMBEDDINGS]
    return list(tensors_in(batch.get(_EMBEDDINGS))), list(tensors_in(others))


def _on_host(tensors: list[Tensor]) -> int:
    return int(_checksum(filterfalse(_is_compared_on_device, tensors), _HOST))


def _has_made_up_embeddings(placement: Placement) -> bool:
    """Whether the caller may have computed `inputs_embeds` from a stub's zeros. Only the first stage's are used."""
    return placement.stage is not None and placement.stage.boundary.has_lent_zeros


def _own_facts(
    model: ParallelModel, batch: Batch, trains_stages: bool, needs_seed: bool, is_generating: bool
) -> _Facts:
    placement = model._placed()
    tied_weight = placement.stage.tied_weight if trains_stages and placement.stage is not None else None
    has_trained_weights = any(parameter.requires_grad for parameter in model.parameters())
    inputs = [value for value in batch.values() if isinstance(value, Tensor)]
    embeddings, others = _compared_tensors(placement, batch)
    return _Facts(
        seed=draw_seed() if needs_seed else 0,
        outline=_outline_checksum(batch, with_settings=not is_generating),  # a clock may stop one rank's `generate`
        values=_on_host(others),
        embeddings=_NO_OPINION if _has_made_up_embeddings(placement) else _on_host(embeddings),
        has_trained_weights=has_trained_weights,
        inputs_need_gradients=trains_stages and any(value.requires_grad for value in inputs),
        trains_tied_weight=_NO_OPINION if tied_weight is None else tied_weight.requires_grad,
        took_step=placement.took_step if has_trained_weights and placement.took_step is not None else _NO_OPINION,
        micro_batch_size=placement.micro_batch_size if trains_stages else 0,
        is_training=model.training,
        is_grad_enabled=torch.is_grad_enabled(),
    )


@torch.compiler.disable
def agree(
    model: ParallelModel,
    batch: Batch,
    *,
    trains_stages: bool = False,
    needs_seed: bool = False,
    is_generating: bool = False,
) -> int:
    """Compares the ranks of a replica in one all-gather between their hosts, and raises on all of them if they differ.

    Returns:
        With `needs_seed`, a seed that the first rank has drawn.
    """
    placement = model._placed()
    mesh = placement.mesh
    fault = refusals.fault_in_modules(model) if placement.is_sharded else None
    own = _own_facts(model, batch, trains_stages, needs_seed, is_generating)
    if placement.took_step:
        placement.took_step = False
    ranks = [_Facts(*numbers) for numbers in meet(mesh.replica, Purpose.CALL, own, fault)]
    micro_sizes = [rank.micro_batch_size for rank in ranks]
    if trains_stages and placement.gradients is not None:
        placement.gradients.resting_ranks = _resting_ranks(mesh, ranks)

    if _differ(rank.took_step for rank in ranks):
        raise RuntimeError(
            "Only some ranks have taken the optimizer's step, so the model's parts no longer match. Go back to a "
            "checkpoint. To skip a step, go by what all ranks share: the loss, or the result of clip_grad_norm_."
        )
    if len({(rank.outline, rank.values) for rank in ranks}) > 1 or _differ(rank.embeddings for rank in ranks):
        raise ValueError(_different_batches(mesh))
    _compare_on_device(placement, batch)
    if _differ(rank.is_training for rank in ranks) or _differ(rank.is_grad_enabled for rank in ranks):
        raise ValueError("Only some ranks are in train() mode, or under torch.no_grad(). Call the model alike on all.")
    if _differ(micro_sizes):
        raise ValueError(f"The ranks have the micro-batch sizes {micro_sizes}. Set the same one on every rank.")
    if any(rank.inputs_need_gradients for rank in ranks):
        raise ValueError("With pipeline stages, gradients do not flow to the inputs. Pass input_ids, or detach them.")
    if _differ(rank.trains_tied_weight for rank in ranks):
        raise ValueError(
            "The embedding is tied to the head, but is frozen on only one of the first and last stages. "
            "Call model.get_input_embeddings().requires_grad_(False) on every rank."
        )
    return ranks[0].seed


def _different_batches(mesh: Mesh) -> str:
    return (
        f"Ranks {list(mesh.replica.ranks)} hold parts of one model, but were given different batches. Shard the data "
        "by model.mpu.get_data_parallel_rank(), and seed any shuffling, cropping or noise by that rank too."
    )


def _compare_on_device(placement: Placement, batch: Batch) -> None:
    """The device makes the comparison, and stops before it computes with a batch that differs. Nothing waits."""
    mesh = placement.mesh
    embeddings, others = (list(filter(_is_compared_on_device, part)) for part in _compared_tensors(placement, batch))
    if not embeddings and not others:
        return
    has_opinion = torch.full((), not _has_made_up_embeddings(placement), dtype=torch.int64, device=mesh.device)
    own = torch.stack([_checksum(others, mesh.device), _checksum(embeddings, mesh.device), has_opinion])
    of_others, of_embeddings, opinions = all_gather(own, mesh.replica).unbind(1)
    is_same = (of_others == of_others[0]) & ((of_embeddings == of_embeddings[0]) | (opinions == 0))
    assert_on_device(is_same.all(), _different_batches(mesh))


def _resting_ranks(mesh: Mesh, ranks: list[_Facts]) -> frozenset[int]:
    """All the ranks of the stages that train nothing."""
    per_stage = mesh.replica.size // mesh.pipeline.size
    stages = [stage for stage in range(mesh.pipeline.size) if not ranks[stage * per_stage].has_trained_weights]
    return frozenset(rank for stage in stages for rank in stage_ranks(mesh, stage))


@contextmanager
def agreeing_with_expert_ranks(model: ParallelModel, batch: Batch, has_loss: bool) -> Iterator[None]:
    """Surrounds a replica's own checks of a call, and raises on all its expert ranks if any would not join the others.

    Each pass through a block is an all-to-all between them, so they must make the same passes.
    """
    placement = model._placed()
    axis = placement.mesh.expert
    fault = None
    try:
        yield
    except Exception as error:
        fault = error
    modes = [model.training, torch.is_grad_enabled()]
    if placement.stage is not None:  # whose passes these decide too
        modes += [has_loss, router_loss.is_wanted(model, batch)]
    if any(other != modes for other in meet(axis, Purpose.CALL, modes, fault)):
        raise ValueError(
            f"Ranks {list(axis.ranks)} divide the experts, but differ in train() mode, torch.no_grad(), labels or "
            f"{router_loss.SWITCH}. Call the model alike on all replicas."
        )


def _differ(answers: Iterable[int]) -> bool:
    return len(set(answers) - {_NO_OPINION}) > 1


class StopTogether(StoppingCriteriaList):
    """A row ends on every rank when it ends on any, as a clock or a client may decide on one alone.

    All rows end if the ranks choose different tokens. That is found on the device, so a token costs no further wait.
    """

    def __init__(self, criteria: StoppingCriteriaList, axis: Axis) -> None:
        super().__init__(criteria)
        self._axis = axis
        self._have_differed: Tensor | bool = False

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
        mine = torch.stack([super().__call__(input_ids, scores, **kwargs).long(), input_ids[:, -1]])
        ended, tokens = all_gather(mine, self._axis).unbind(1)  # each (ranks, rows)
        self._have_differed = (tokens != tokens[0]).any() | self._have_differed
        return ended.any(0) | self._have_differed

    def check(self) -> None:
        """Raises on every rank if they have chosen different tokens."""
        if self._have_differed:
            raise ValueError(
                f"Ranks {list(self._axis.ranks)} hold parts of one model, but chose different tokens. Give generate "
                "the same settings and logits processors on all of them."
            )


def _is_compared_on_device(tensor: Tensor) -> bool:
    """Pixels and embeddings that are on a GPU already. Tokens and labels are on the host for the other checks."""
    return tensor.is_floating_point() and not tensor.is_cpu


def _outline_checksum(batch: Batch, with_settings: bool) -> int:
    """Of the tensors' names, shapes and places and, if asked, of the arguments that are numbers or words."""
    outline: list[tuple[object, ...]] = []
    for name, value in sorted(batch.items()):
        outline += [(name, one.shape, _is_compared_on_device(one)) for one in tensors_in(value)]
        if with_settings and isinstance(value, int | float | str):
            outline.append((name, value))
    return zlib.crc32(repr(outline).encode())


def _checksum(tensors: Iterable[Tensor], device: torch.device) -> Tensor:
    """An int64 scalar of the tensors' values, computed on that device. Every bit counts, and the sums wrap around."""
    parts = [_words(tensor.detach().to(device)) for tensor in tensors if has_values(tensor) and tensor.numel()]
    if not parts:
        return torch.zeros((), dtype=torch.int64, device=device)
    words = torch.cat(parts).long()
    weights = torch.arange(1, len(words) + 1, device=device) * _MIXERS[0]
    weights = (weights ^ (weights >> 29)) * _MIXERS[1] | 1
    return (words * weights).sum()


def _words(tensor: Tensor) -> Tensor:
    """The tensor's bytes as int32, or fewer words that change when any of those does."""
    flat = tensor.reshape(-1)
    data = (flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)).view(torch.uint8)
    if len(data) % 4 or data.storage_offset() % 4:
        data = torch.cat([data, data.new_zeros(-len(data) % 4)])
    words = data.view(torch.int32)
    if len(words) <= _MOST_WEIGHTED:
        return words
    in_rows = len(words) // _COLUMNS * _COLUMNS
    table = words[:in_rows].view(-1, _COLUMNS)
    return torch.cat([table.sum(0, dtype=torch.int32), table.sum(1, dtype=torch.int32), words[in_rows:]])
