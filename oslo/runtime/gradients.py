"""Makes code that takes a rank's gradients for the whole model's either right or an error.

When a backward pass has ended, each gradient gets a tag, which then sees what a training loop does with it:

- torch's `get_total_norm`, and so its `clip_grad_norm_` and accelerate's, get the whole model's norm;
- torch's `GradScaler` finds an overflow on any rank;
- code that measures the gradients in another way and then scales them must use one factor on all ranks.
"""

import struct
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from oslo.compat import call_stack
from oslo.compat.tags import Tag, TaggedFunction, add_tag, name_of, new_tensors, remove_tag, tag_of
from oslo.compat.torch_private import OVERFLOW_CHECK
from oslo.distributed.axis import Axis
from oslo.distributed.collectives import all_gather_among
from oslo.distributed.meeting import Purpose, absent_ranks, meet
from oslo.distributed.mesh import Mesh
from oslo.distributed.shard import Shard, known_shards
from oslo.nested import tensors_in
from oslo.parallel.data.choice import engine_of
from oslo.parallel.data.engine import Engine
from oslo.parallel.data.fsdp_weights import stored_part

if TYPE_CHECKING:
    from oslo.runtime.state import ParallelModel

_PATIENCE = 30.0  # seconds that a rank which scales its gradients waits for the other replicas to do so
_NORMS = ("linalg_vector_norm", "_foreach_norm")  # the two ways in which `get_total_norm` measures tensors
_SCALINGS = frozenset({"mul", "multiply", "div", "divide", "truediv", "true_divide", "rmul", "imul", "itruediv"})


class Gradients:
    """The gradients of a model whose weights several ranks divide.

    Attributes:
        is_split: whether they do so by other means than FSDP2.
        resting_ranks: those of the stages that train nothing, and so take part in nothing here.
        was_measured: whether unknown code has reduced a gradient to a number, and no factor has been compared since.
    """

    def __init__(self, model: "ParallelModel", mesh: Mesh) -> None:
        self._model = model
        self._mesh = mesh
        self._shards: dict[nn.Parameter, Shard] = {}
        self.resting_ranks: frozenset[int] = frozenset()
        self.was_measured = False
        self.is_split = mesh.holders.size > 1

    def after_base_model(self, base_model: nn.Module, args: object, output: object) -> None:
        """A forward hook. Code that calls the base model passes by the model, and so by its engine."""
        Engine(self._model).watch_backward(output)

    def tag_new(self) -> None:
        """After a backward pass."""
        self._shards = known_shards(self._model)
        self.was_measured = False
        self.tag()

    def tag(self) -> None:
        owner = weakref.ref(self)  # Python's collector does not see the way back, from a parameter to its gradient
        for parameter, shard in self._shards.items():
            if parameter.grad is not None:
                add_tag(parameter.grad, _GradientTag(owner, shard))

    def untag(self) -> None:
        for parameter in self._shards:
            if parameter.grad is not None:
                remove_tag(parameter.grad)

    def total_norm(self, norm: call_stack.TotalNorm) -> Tensor:
        """The norm of those of the tensors that are this model's gradients, with their other parts on other ranks."""
        parts = [(tensor, tag.shard) for tensor, tag in _parts_in(norm.tensors) if tag.owner() is self and tag.shard]
        held = {shard.name for parameter, shard in self._shards.items() if parameter.grad is not None}
        # A stage cannot tell which of the others' tensors are meant, unless it is all of them.
        is_all = len(parts) == len(norm.tensors) and held == {shard.name for _, shard in parts}
        is_refused = not norm.order > 0 or (self._mesh.pipeline.size > 1 and not is_all)
        self._require_same(Purpose.NORM, norm.order, is_refused)
        self.was_measured = False
        return engine_of(self._model).norm(parts, norm.order, self.resting_ranks)

    def share_overflow(self, has_overflowed: Tensor) -> None:
        """Sets the flag on every rank if it is set on any."""
        self._require_same(Purpose.OVERFLOW, 0.0)
        flags = all_gather_among(has_overflowed.to(self._mesh.device), self._mesh.holders, self.resting_ranks)
        has_overflowed.copy_(flags.amax(0))

    def require_same_factor(self, factor: Tensor | float) -> None:
        """A factor on the device makes the host wait here, as code that clips by hand mostly has already."""
        mesh = self._mesh
        self.was_measured = False
        if not self._model._has_fsdp:
            self._require_same(Purpose.SCALING, float(factor))
            return
        # A replica that scales nothing would not come to a meeting of the replicas, since calls begin with none.
        if absent_ranks(mesh, "scaling", mesh.gradient.ranks, _PATIENCE):
            raise ValueError(_REFUSALS[Purpose.SCALING])
        self._require_same(Purpose.SCALING, float(factor), replicas=mesh.gradient)

    def _require_same(
        self, purpose: Purpose, value: float, is_refused: bool = False, replicas: Axis | None = None
    ) -> None:
        """Raises on all the ranks that hold the model, unless they have come for the same with the same value.

        Args:
            replicas: those that divide the weights. By default, the expert ranks.
        """
        (bits,) = struct.unpack("q", struct.pack("d", value))
        fault: Exception | None = None
        for axis, absent in ((self._mesh.replica, self.resting_ranks), (replicas or self._mesh.expert, frozenset())):
            try:
                answers = meet(axis, purpose, [bits, is_refused], fault, absent)
            except (RuntimeError, ValueError) as error:
                fault = error
                continue
            if any(answer != [bits, False] for answer in answers):
                fault = ValueError(_REFUSALS[purpose])
        if fault is not None:
            raise fault


_REFUSALS = {
    Purpose.NORM: (
        "The ranks hold parts of one model, so they take its gradients' norm together: give all the same positive "
        "norm_type and, with pipeline stages, all the model's parameters and no others. Or call "
        "model.clip_grad_norm_(max_norm)."
    ),
    Purpose.SCALING: (
        "The ranks hold parts of one model, and are scaling their gradients by different factors, as they do when each "
        "takes the norm of its own. Use torch.nn.utils.clip_grad_norm_, or get_total_norm, which count all the ranks'."
    ),
}


@dataclass(slots=True)
class _GradientTag(Tag):
    """On a gradient, and on what is computed from one. `shard` is None if that has other elements than it has."""

    owner: weakref.ref[Gradients]
    shard: Shard | None

    def run(self, tensor: Tensor, function: TaggedFunction, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        gradients = self.owner()
        if gradients is None:
            return function(*args, **kwargs)
        name = name_of(function)
        if name in _NORMS and self.shard is not None and (norm := call_stack.total_norm_being_taken()):
            if not gradients.is_split:  # DTensors alone give the right norm, as the DTensor that callers expect
                gradients.was_measured = False
                return function(*args, **kwargs)
            terms = _terms_of(norm, list(tensors_in(args[0])))
            return terms[0] if isinstance(args[0], Tensor) else terms
        if gradients.was_measured and (factor := _factor(name, args)) is not None:
            gradients.require_same_factor(factor)
        if name == "_foreach_mul_" and type(args[1]) is Tensor:
            return function([stored_part(grad) for grad in args[0]], *args[1:])  # DTensors may be of two meshes

        result = function(*args, **kwargs)
        if function is OVERFLOW_CHECK:
            gradients.share_overflow(args[1])
        for made in new_tensors(result, args, kwargs):
            self._pass_on(tensor, made, gradients, is_alone=isinstance(result, Tensor))
        return result

    def _pass_on(self, source: Tensor, made: Tensor, gradients: Gradients, is_alone: bool) -> None:
        if not made.is_floating_point():
            return
        if made.numel() == 1 and made.ndim < source.ndim:
            gradients.was_measured = True
            return
        is_stored_alike = isinstance(source, DTensor) == isinstance(made, DTensor)
        is_same_part = is_alone and is_stored_alike and made.numel() == source.numel()
        add_tag(made, self if is_same_part else _GradientTag(self.owner, None))


def _parts_in(tensors: list[Tensor]) -> Iterator[tuple[Tensor, _GradientTag]]:
    """The tensors that are a known part of a model's gradient."""
    for tensor in tensors:
        if isinstance(tag := tag_of(tensor), _GradientTag) and tag.shard is not None:
            yield tensor, tag


def _terms_of(norm: call_stack.TotalNorm, tensors: list[Tensor]) -> list[Tensor]:
    """What to give `get_total_norm` for these tensors' norms: each model's for its first gradient, and 0 after."""
    terms = []
    zero = torch.zeros((), dtype=tensors[0].dtype, device=tensors[0].device)
    owners = {id(tensor): tag.owner() for tensor, tag in _parts_in(tensors)}
    for tensor in tensors:
        if (gradients := owners.get(id(tensor))) is None:  # of a parameter outside the model, which all ranks have
            terms.append(torch.linalg.vector_norm(tensor, norm.order))
        elif tensor is next(first for first, tag in _parts_in(norm.tensors) if tag.owner() is gradients):
            terms.append(gradients.total_norm(norm).to(zero))
        else:
            terms.append(zero)
    return terms


def _factor(name: str, args: tuple[Any, ...]) -> Tensor | float | None:
    """The number by which this call multiplies or divides, if it does."""
    if name.strip("_").removeprefix("foreach_") not in _SCALINGS:
        return None
    numbers = (one for one in args if isinstance(one, int | float) or (isinstance(one, Tensor) and one.numel() == 1))
    return next((number for number in numbers if tag_of(number) is None), None)
