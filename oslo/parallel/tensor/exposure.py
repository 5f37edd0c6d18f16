"""Refuses code that takes a sliced weight for the whole, as `hidden @ lm_head.weight.T` does.

A slice that code outside the libraries has fetched from its layer is called exposed. It has a tag whenever the model is
not computing, and so has whatever is made from it. The model's own calls pay nothing for weights that nobody fetched.

The tag refuses the products that torch computes. A kernel's, as in a fused loss, cannot be recognised, but its effect
can: outside the blocks, all tensor ranks must have the same results and the same gradients. `SliceGuard` compares them
whenever code that oslo does not know has had the hidden states.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary
from transformers import PreTrainedModel

from oslo.compat import call_stack
from oslo.compat.tags import Tag, TaggedFunction, add_tag, name_of, new_tensors, remove_tag
from oslo.distributed.axis import Axis
from oslo.distributed.collectives import all_gather_objects
from oslo.distributed.shard import records
from oslo.nested import tensors_in

# Their code either knows of the slices, or handles each element by itself.
_LIBRARIES = ("oslo.", "torch.", "transformers.", "peft.", "deepspeed.", "accelerate.")
_PRODUCTS = frozenset(
    {
        *("matmul", "rmatmul", "linalg_matmul", "linear", "bilinear", "einsum", "tensordot", "linalg_multi_dot"),
        *("mm", "bmm", "mv", "addmm", "addbmm", "baddbmm", "addmv", "inner", "linalg_vecdot", "grouped_mm"),
        *("cdist", "cosine_similarity", "pairwise_distance", "linear_cross_entropy"),
    }
)
_LOOKUPS = frozenset({"embedding", "embedding_bag", "index_select", "gather", "take_along_dim"})

_exposed = WeakIdKeyDictionary()  # each parameter's tag
_TOLERANCE = 1e-5  # a GPU's atomic additions may round differently on two ranks


class _SliceTag(Tag):
    def __init__(self, name: str) -> None:
        self._name = name

    def run(self, tensor: Tensor, function: TaggedFunction, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if _is_called_by_library():
            return function(*args, **kwargs)
        refuse_product(self._name, tensor, function, args)
        result = function(*args, **kwargs)
        if name_of(function) != "grad":
            for made in new_tensors(result, args, kwargs):
                if made.is_floating_point() and made.ndim:
                    add_tag(made, self)
        return result


def _is_called_by_library(function: str = "__torch_function__") -> bool:
    return call_stack.calling_module(function, skipped=("torch.",)).startswith(_LIBRARIES)


def refuse_product(name: str, tensor: Tensor, function: TaggedFunction, args: tuple[Any, ...]) -> None:
    """For a tag's `run`, on a slice of the weight that has that name."""
    if _takes_it_for_whole(name_of(function).strip("_"), tensor, args) and not _is_called_by_library():
        raise RuntimeError(
            f"Code outside oslo is computing with {name}. Of a weight such as lm_head.weight, each rank holds only a "
            "slice. Call the layer instead, or pass labels and let the model compute the loss."
        )


def _takes_it_for_whole(function: str, tensor: Tensor, args: tuple[Any, ...]) -> bool:
    if function == "getitem" and tensor is args[0]:
        index = args[1][0] if isinstance(args[1], tuple) and args[1] else args[1]
        return isinstance(index, list) or (isinstance(index, Tensor) and index.dtype != torch.bool)
    return function in _PRODUCTS or function in _LOOKUPS


class HoldsSlices(nn.Module):
    """Base of the mixins for layers that hold a slice of their weights."""

    def __getattr__(self, name: str) -> Any:
        value = super().__getattr__(name)
        if torch.compiler.is_compiling() or not isinstance(value, nn.Parameter):
            return value
        fetcher = call_stack.fetching_module()
        if fetcher.startswith(_LIBRARIES) or fetcher == type(self).__module__:  # the layer's own code
            if _exposed:
                remove_tag(value)  # the kernels take plain parameters only
        elif type(value) is nn.Parameter and (shard := records(self).get(name)) and shard.gathered.ranges_by_dim():
            _exposed[value] = _SliceTag(shard.name)
            add_tag(value, _exposed[value])
        return value


@torch.compiler.disable
def hide_tags() -> None:
    for parameter in list(_exposed):
        remove_tag(parameter)


@torch.compiler.disable
def restore_tags() -> None:
    for parameter, tag in list(_exposed.items()):
        add_tag(parameter, tag)


def before_listing() -> None:
    """For the model's `named_modules`. Code that asks for this rank's parameters gets plain ones."""
    if _exposed and not _is_called_by_library("named_modules"):
        hide_tags()


@contextmanager
def plain_weights() -> Iterator[None]:
    """Surrounds the model's own work."""
    if not _exposed or torch.compiler.is_compiling():
        yield
        return
    hide_tags()
    try:
        yield
    finally:
        restore_tags()


class _Checksum(NamedTuple):
    """A few numbers by which ranks compare a tensor without sending it."""

    shape: tuple[int, ...]
    total: float  # of the elements, weighted by column so that a permutation shows
    magnitude: float  # the sum of their absolute values

    def matches(self, other: "_Checksum") -> bool:
        tolerance = _TOLERANCE * self.magnitude
        return (
            self.shape == other.shape
            and math.isclose(self.total, other.total, rel_tol=0, abs_tol=tolerance)
            and math.isclose(self.magnitude, other.magnitude, rel_tol=0, abs_tol=tolerance)
        )


def _checksum(tensor: Tensor) -> _Checksum:
    rows = torch.atleast_2d(tensor.detach()).flatten(0, -2).float().nan_to_num(0, 0, 0)
    column_weights = torch.linspace(0.5, 1, rows.shape[-1], device=rows.device)
    total = (rows * column_weights).sum(dtype=torch.float64)
    magnitude = rows.abs().sum(dtype=torch.float64)
    return _Checksum(tuple(tensor.shape), float(total), float(magnitude))


class SliceGuard:
    """Hooks on a tensor-parallel model and on its base model, which compare the ranks around unknown code."""

    def __init__(self, model: PreTrainedModel, axis: Axis, on_direct_call: Callable[..., None]) -> None:
        """`on_direct_call` is a forward hook for when someone calls the base model, and not the model."""
        self._axis = axis
        self._on_direct_call = on_direct_call
        self._is_checked_call = False  # oslo's own `forward` is running, and has compared the ranks' batches
        self._is_known_code = False  # that call runs one of transformers' own heads
        self._has_exposed = False  # unknown code has had the hidden states since the model was last called
        model.base_model.register_forward_hook(self._after_base_model)
        if model.base_model is not model:
            model.base_model.register_forward_pre_hook(self._before_base_model, with_kwargs=True)
            model.register_forward_pre_hook(self._before_model)
            model.register_forward_hook(self._after_model, always_call=True)

    @contextmanager
    def checked_call(self, is_known_code: bool) -> Iterator[None]:
        """Surrounds a call whose batch the ranks have compared. If it runs known code, nothing more is compared."""
        self._is_checked_call = True
        self._is_known_code = is_known_code
        try:
            yield
        finally:
            self._is_checked_call = False
            self._is_known_code = False

    def _before_model(self, model: nn.Module, args: object) -> None:
        self._has_exposed = False

    def _before_base_model(self, base: nn.Module, args: object, kwargs: dict[str, object]) -> None:
        """Compares the batches if someone calls the base model directly."""
        if not self._is_checked_call and not self._is_same_on_all_ranks((args, kwargs)):
            raise ValueError(
                f"Ranks {list(self._axis.ranks)} hold parts of one model, but were given different batches. "
                "Shard the data by model.mpu.get_data_parallel_rank()."
            )

    def _after_base_model(self, base: nn.Module, args: object, output: object) -> None:
        """If unknown code gets the hidden states, has its results and its gradient for them compared."""
        if self._is_known_code:
            return
        self._has_exposed = True
        if not self._is_checked_call:
            self._on_direct_call(base, args, output)
        restore_tags()
        hidden = next(tensors_in(output), None)
        if hidden is not None and hidden.ndim > 1 and hidden.requires_grad:
            self._watch_gradient(hidden)

    @torch.compiler.disable
    def _watch_gradient(self, hidden: Tensor) -> None:
        hidden.register_hook(lambda grad: self._require_same(grad, "gradients for the hidden states"))

    def _after_model(self, model: nn.Module, args: object, output: object) -> None:
        """Compares the results. On a rank where `forward` raised it runs with no output, so the others raise here."""
        if self._has_exposed:
            self._has_exposed = False
            self._require_same(output, "results")

    def _require_same(self, value: object, what: str) -> None:
        if not self._is_same_on_all_ranks(value):
            raise RuntimeError(
                f"Tensor ranks {list(self._axis.ranks)} got different {what}. Code outside oslo has probably computed "
                "with a weight such as lm_head.weight, of which each rank holds only a slice. Call the layer instead, "
                "or pass labels and let the model compute the loss, which builds no logits."
            )

    @torch.compiler.disable
    def _is_same_on_all_ranks(self, value: object) -> bool:
        checksums = [_checksum(tensor) for tensor in tensors_in(value)]
        first, *others = all_gather_objects(checksums, self._axis)
        return all(len(first) == len(other) and all(map(_Checksum.matches, first, other)) for other in others)
