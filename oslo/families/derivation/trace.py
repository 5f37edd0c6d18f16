"""Records the tensor operations of a `forward` as a graph, in which a layer is one node."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from oslo.families.answer import Mismatch, require
from oslo.families.formula import Attribute, Dropout, Number
from oslo.kernels.closeness import is_close
from oslo.nested import tensors_in

# These leave a tensor's values and their order alone, so their result is the same node.
_RESHAPES = {"view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "contiguous", "clone"}
# With these, other values could take another path through the code.
_READS_VALUES = {"bool", "item", "tolist", "nonzero", "index"}
_SYNONYMS = {"iadd": "add", "radd": "add", "imul": "mul", "rmul": "mul", "truediv": "div", "itruediv": "div"}
_TOLERANCE = 1e-4


def agrees(actual: Tensor, expected: Tensor) -> bool:
    """Whether two results of a stand-in differ by no more than fp32's rounding."""
    return is_close(actual, expected, _TOLERANCE)


class NamedNumber(float):
    """A module's attribute that remembers its path, so that an operation shows where its number came from."""

    path: str

    def __new__(cls, value: float, path: str) -> Self:
        number = super().__new__(cls, value)
        number.path = path
        return number


def as_number(value: float) -> Number:
    """The attribute that the value was read from, or else the value."""
    return Attribute(value.path) if isinstance(value, NamedNumber) else float(value)


@dataclass(eq=False)
class Node:
    """One step of a call.

    Attributes:
        op: the name of a torch function; or "input", "argument" (another one), "parameter", "buffer", "linear",
            "layer" (any other module that is not looked into), "branch" (a mixer or a feed-forward module), or the
            kind of another module that a block calls.
        inputs: the nodes of its tensor arguments.
        shape: of its result.
        dtype: likewise.
        path: the module or parameter, or the name of the input.
        numbers: its arguments that are Python numbers.
    """

    op: str
    inputs: tuple["Node", ...]
    shape: torch.Size
    dtype: torch.dtype
    path: str = ""
    numbers: tuple[float, ...] = ()

    def history(self) -> set["Node"]:
        """This node, and all that it was computed from."""
        found = {self}
        waiting = [self]
        while waiting:
            new = set(waiting.pop().inputs) - found
            found |= new
            waiting += new
        return found


def peel(node: Node, op: str) -> tuple[Node | None, Node]:
    """The node and its one input if it is such an operation. Otherwise None, and the node."""
    return (node, node.inputs[0]) if node.op == op and len(node.inputs) == 1 else (None, node)


def path_of(node: Node | None) -> str | None:
    """The path of a layer that may be absent."""
    return None if node is None else node.path


def dropout_of(node: Node | None) -> Dropout | None:
    """Where a dropout that may be absent has its rate."""
    if node is None:
        return None
    (rate,) = node.numbers
    if not isinstance(rate, NamedNumber):
        raise Mismatch("a dropout's rate is no attribute")
    return Attribute(rate.path.removesuffix(".p"))


class Trace(TorchFunctionMode):
    """While it is entered, records each operation.

    It also changes two that a few tokens would not show. Dropout becomes a fixed factor for each feature, whatever its
    rate, and a clamp's bounds come within reach.
    """

    def __init__(self) -> None:
        super().__init__()
        self.nodes: list[Node] = []
        self.called: list[str] = []  # the paths of the modules that were looked into
        self._known: dict[int, tuple[Tensor, Node]] = {}  # the tensor is held so that no other gets its id
        self._is_in_layer = False

    def add(self, value: Tensor, op: str, inputs: Any = (), path: str = "", numbers: tuple[float, ...] = ()) -> Tensor:
        """Records `value` as the result of a step on the tensors in `inputs`, and returns it."""
        node = Node(op, tuple(map(self.node_of, tensors_in(inputs))), value.shape, value.dtype, path, numbers)
        self._known[id(value)] = (value, node)
        self.nodes.append(node)
        return value

    def node_of(self, value: Tensor) -> Node:
        """The step that gave the tensor. One from elsewhere is a "constant"."""
        if id(value) not in self._known:
            self.add(value, "constant")
        return self._known[id(value)][1]

    def with_op(self, *ops: str) -> Iterator[Node]:
        """The steps of those kinds, in order."""
        return (node for node in self.nodes if node.op in ops)

    def as_one_step(self, op: str, path: str, compute: Callable[..., Any], *inputs: Tensor) -> Any:
        """`compute(*inputs)`, recorded without its own operations. Each tensor that it returns gets a node."""
        self._is_in_layer = True
        try:
            result = compute(*inputs)
        finally:
            self._is_in_layer = False
        for value in tensors_in(result):
            self.add(value, op, inputs, path)
        return result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._is_in_layer:
            return func(*args, **kwargs)
        name = func.__name__.strip("_")
        name = _SYNONYMS.get(name, name)
        require(name not in _READS_VALUES, "it branches on a tensor's values")
        if func is F.dropout:
            return self._dropout(*args, **kwargs)

        numbers = tuple(value for value in (*args, *kwargs.values()) if isinstance(value, float | int))
        if name == "clamp":
            args = tuple(map(_within_reach, args))
            kwargs = {key: _within_reach(value) for key, value in kwargs.items()}
        result = func(*args, **kwargs)
        for value in tensors_in(result):
            if name in _RESHAPES:
                self._known[id(value)] = (value, self.node_of(args[0]))
            else:
                self.add(value, name, (args, kwargs), numbers=numbers)
        return result

    def _dropout(self, x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        if not training or not (p or isinstance(p, NamedNumber)):
            return x
        factors = 1 + 0.5 * torch.arange(x.shape[-1]).cos()
        return self.add(x * factors.to(x.dtype), "dropout", x, numbers=(p,))


def _within_reach(bound: Any) -> Any:
    return bound / (1 + abs(bound)) if isinstance(bound, float | int) and math.isfinite(bound) else bound
