"""Refuses a product with a sliced weight in code that takes it for the whole, as `hidden @ lm_head.weight.T` does.

A slice that code outside the libraries has fetched from its layer is called exposed. It has a tag whenever the model is
not computing, and so has whatever is made from it. The model's own calls pay nothing for weights that nobody fetched.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from oslo.compat import call_stack
from oslo.compat.tags import Function, Tag, add_tag, name_of, new_tensors, remove_tag
from oslo.distributed.shard import records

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


class _SliceTag(Tag):
    def __init__(self, name: str) -> None:
        self._name = name

    def run(self, tensor: Tensor, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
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


def refuse_product(name: str, tensor: Tensor, function: Function, args: tuple[Any, ...]) -> None:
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
