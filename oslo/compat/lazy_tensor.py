"""A tensor that has a shape, a dtype and a device, and computes its values only when an operation needs them."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only


class LazyTensor(Tensor):
    """A read-only tensor that is computed on use. A write would be lost, so it raises `ValueError(refusal)`."""

    _compute: Callable[[], Tensor]
    _refusal: str

    def __new__(
        cls, compute: Callable[[], Tensor], shape: Sequence[int], dtype: torch.dtype, device: torch.device, refusal: str
    ) -> "LazyTensor":
        tensor = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        vars(tensor).update(_compute=compute, _refusal=refusal)
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if operator._schema.is_mutable and isinstance(args[0], cls):
            args[0]._refuse()
        args, kwargs = tree_map_only(cls, lambda tensor: tensor._compute(), (args, kwargs or {}))
        return operator(*args, **kwargs)

    def _refuse(self) -> NoReturn:
        raise ValueError(self._refusal)

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, value: Tensor) -> None:
        self._refuse()

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._compute())
