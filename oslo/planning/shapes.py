"""Runs operators on the meta device quickly. torch's own rules for it are in Python, and take up to a millisecond each.

A step repeats a few operators on a few layouts, so each result's layout is remembered.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

aten = torch.ops.aten
_PLAIN = {Tensor, torch.nn.Parameter}
_PRODUCTS = (aten.mm.default, aten.bmm.default, aten.addmm.default)


class _Form(NamedTuple):
    shape: Sequence[int]
    strides: Sequence[int]
    dtype: torch.dtype

    def new(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="meta")


_forms: dict[Hashable, _Form | tuple[_Form, ...] | None] = {}  # by operator and arguments; None for one in place
_pointwise: dict[Hashable, tuple[list[int], torch.dtype]] = {}  # the dimensions from the innermost on, and the dtype


class Traits(NamedTuple):
    """Of an operator. Asking torch for them takes as long as running it."""

    name: str  # without its overload
    communicates: bool
    gives_values: bool  # to the host
    ignores_values: bool
    is_sized_by_values: bool
    is_pointwise: bool  # with one new result
    may_be_remembered: bool  # its results are new tensors, or its first argument in the same layout


@functools.cache
def traits_of(operator: Any) -> Traits:
    name, tags = operator.__name__.partition(".")[0], operator.tags
    is_pointwise = torch.Tag.pointwise in tags and not name.endswith("_") and name not in ("frexp", "equal")
    return Traits(
        name,
        communicates=operator.namespace == "c10d",
        gives_values=torch.Tag.data_dependent_output in tags,
        ignores_values=name.startswith("new_") or name.endswith("_like"),
        is_sized_by_values=torch.Tag.dynamic_output_shape in tags,
        is_pointwise=is_pointwise,
        may_be_remembered=not operator.is_view and torch.Tag.inplace_view not in tags,
    )


def operands(*values: Any) -> list[Tensor]:
    """The tensors among an operator's arguments or results."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += operands(*value)
    return found


def run_on_meta(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], given: list[Tensor]) -> Any:
    """`operator(*args, **kwargs)`, whose tensors are `given`."""
    traits = traits_of(operator)
    if not traits.may_be_remembered or not given or "out" in kwargs or not {*map(type, given)} <= _PLAIN:
        return operator(*args, **kwargs)
    if operator in _PRODUCTS and args[-2].shape[-1] == args[-1].shape[-2] and args[-2].dtype == args[-1].dtype:
        return args[-1].new_empty(*args[-2].shape[:-1], args[-1].shape[-1])

    key = operator, _described((*args, *kwargs.items()), _layout)
    if key in _forms:
        forms = _forms[key]
        if forms is None:
            return args[0]
        return forms.new() if isinstance(forms, _Form) else tuple(form.new() for form in forms)
    result = _run_pointwise(operator, args, kwargs, given) if traits.is_pointwise else operator(*args, **kwargs)
    if traits.name.endswith("_") and result is args[0]:
        _forms[key] = None
    elif isinstance(result, Tensor) and _is_new(result, given):
        _forms[key] = _layout(result)
    elif isinstance(result, tuple) and all(isinstance(one, Tensor) and _is_new(one, given) for one in result):
        _forms[key] = tuple(map(_layout, result))
    return result


def _run_pointwise(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], given: list[Tensor]) -> Tensor:
    """The result's dtype and order of dimensions do not depend on the sizes."""
    key = operator, _described((*args, *kwargs.items()), _pattern)
    if key not in _pointwise:
        result = operator(*args, **kwargs)
        _pointwise[key] = sorted(range(result.ndim), key=lambda dim: (result.stride(dim), -dim)), result.dtype
        return result
    order, dtype = _pointwise[key]
    shape = given[0].shape
    if any(one.shape != shape for one in given):
        shape = torch.broadcast_tensors(*given)[0].shape
    strides = [0] * len(shape)
    step = 1
    for dim in order:
        strides[dim] = step
        step *= max(shape[dim], 1)
    return _Form(shape, strides, dtype).new()


def _layout(tensor: Tensor) -> _Form:
    return _Form(tensor.shape, tensor.stride(), tensor.dtype)


def _pattern(tensor: Tensor) -> Hashable:
    """Its dtype, which of its dimensions are real, and how they lie in memory."""
    strides = [stride if size > 1 else -1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    ranks = sorted({-1, 0, *strides})
    return tensor.dtype, *map(ranks.index, strides)


def _described(value: Any, of_tensor: Any) -> Any:
    if isinstance(value, Tensor):
        return of_tensor(value)
    if isinstance(value, list | tuple):
        return tuple([_described(part, of_tensor) for part in value])
    return type(value), value  # since 1, 1.0 and True are equal


def _is_new(result: Tensor, given: list[Tensor]) -> bool:
    """Whether it has memory of its own, and no more than its layout needs."""
    storage = result.untyped_storage()
    is_own = result.is_meta and all(storage is not one.untyped_storage() for one in given)
    return is_own and storage.nbytes() == result.nbytes
