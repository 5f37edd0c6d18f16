"""Runs one rank of any layout on shapes alone: the meta device stands for its GPU, and a fake group for its peers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from oslo.compat.torch_private import WatchesOperators, group_among, start_fake_world
from oslo.kernels import native
from oslo.planning.ledger import Ledger
from oslo.planning.shapes import operands, run_on_meta, traits_of

META = torch.device("meta")
_MOST_KNOWN = 1 << 22  # elements of a tensor whose values are followed
_MOST_CHOSEN = 64  # experts, by a token. An indexer chooses more keys, whose numbers steer nothing
_CROSS_DEVICES = ("copy_", "index", "index_put_", "_to_copy")
_COUNTERS = ("zeros", "zeros_like", "new_zeros")  # a router may count its choices in such floats
aten = torch.ops.aten


@contextmanager
def as_rank(rank: int, size: int) -> Iterator[None]:
    """Build the model in the body. Its step needs `on_shapes` too."""
    if dist.is_initialized():
        raise ValueError("A simulation needs a process of its own, with no process group.")
    start_fake_world(rank, size)
    try:
        with native.simulating():
            yield
    finally:
        dist.destroy_process_group()


@contextmanager
def on_shapes(ledger: Ledger | None = None) -> Iterator[None]:
    """Raises where a GPU would find a tensor on the wrong device. A ledger is faster given here than entered."""
    # Not through the function mode, which the backward pass, and so a checkpoint's second forward, does not have.
    with mock.patch.object(F, "scaled_dot_product_attention", _attention), _KeepsLiterals(), _KnownValues(ledger):
        yield


class _FlashAttention(torch.autograd.Function):
    """Holds the tensors that flash attention holds. On the meta device, torch would also keep the scores."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        out = q.new_empty(q.shape[0], q.shape[2], q.shape[1], v.shape[3]).transpose(1, 2)
        bias = None if mask is None else mask.to(q.dtype)
        ctx.save_for_backward(q, k, v, bias, out, q.new_empty(q.shape[:3], dtype=torch.float32))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v = ctx.saved_tensors[:3]
        # While it runs, it has the queries' gradient in fp32 too, and those of grouped keys and values for each head.
        workspace = [torch.empty_like(q, dtype=torch.float32)] if q.dtype != torch.float32 else []
        workspace += [torch.empty_like(q), torch.empty_like(q)] if k.shape[1] < q.shape[1] else []
        return *map(torch.empty_like, (q, k, v)), None


class _KeepsLiterals(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.tensor, torch.as_tensor) and kwargs.get("device") == META and not isinstance(args[0], Tensor):
            return func(*args, **kwargs | {"device": "cpu"}).to(META)  # or its values would be lost unseen
        return func(*args, **kwargs)


def _attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *_: Any, **__: Any
) -> Tensor:
    return _FlashAttention.apply(query, key, value, attn_mask)


def _grouped_product(a: Tensor, b: Tensor, ends: Tensor, *_: Any) -> Tensor:
    """The result of `aten._grouped_mm`. A GPU takes fp32 and fp16 too, but torch's rule for shapes refuses them."""
    if b.ndim == 3:  # a: (rows, in_features); b: (experts, in_features, out_features)
        return a.new_empty(len(a), b.shape[2])
    return a.new_empty(len(ends), len(a), b.shape[1])  # the weights' gradient, which sums over each expert's rows


def _mapped(value: Any, change: Callable[[Tensor], Tensor | None]) -> Any:
    """An operator's arguments, with each tensor changed and each device replaced by the CPU."""
    if isinstance(value, list | tuple):
        return type(value)([_mapped(part, change) for part in value])
    if isinstance(value, dict):
        return {name: _mapped(part, change) for name, part in value.items()}
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return change(value) if isinstance(value, Tensor) else value


def _known(tensor: Tensor) -> Tensor | None:
    return vars(tensor).get("known_values") if tensor.is_meta else tensor


def _known_or_ones(tensor: Tensor) -> Tensor:
    known = _known(tensor)
    return torch.ones((), dtype=tensor.dtype).expand(tensor.shape) if known is None else known


def _is_not_worth_knowing(tensor: Tensor, is_filler: bool) -> bool:
    return tensor.numel() > _MOST_KNOWN or (is_filler and tensor.is_floating_point() and tensor.numel() > 1)


class _KnownValues(WatchesOperators):
    """Token ids, masks and counts steer the code, so their values are computed on the CPU beside the shapes."""

    def __init__(self, ledger: Ledger | None) -> None:
        super().__init__()
        self._ledger = ledger

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = operands(*args, *kwargs.values())
        result = self._compute(operator, args, kwargs, given)
        if self._ledger is not None:
            self._ledger.note(operator, args, given, result)
        return result

    def _compute(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], given: list[Tensor]) -> Any:
        traits = traits_of(operator)
        name, device = traits.name, kwargs.get("device")
        if traits.communicates:
            return self._communicate(operator, args, given)
        on_host = [tensor for tensor in given if not tensor.is_meta]
        if len(on_host) == len(given) and device != META:
            return operator(*args, **kwargs)
        if len(on_host) < len(given) and name not in _CROSS_DEVICES and any(tensor.ndim for tensor in on_host):
            raise RuntimeError(f"{operator} was given tensors on the CPU and on the device.")
        if operator is aten._grouped_mm.default and args[0].dtype != torch.bfloat16:
            return _grouped_product(*args)

        def on_cpu() -> Any:
            return operator(*_mapped(args, _known_or_ones), **_mapped(kwargs, _known_or_ones))

        if traits.gives_values or str(device) == "cpu":
            return on_cpu()
        is_made = traits.ignores_values or not given
        is_known = is_made or (name != "histc" and all(_known(t) is not None for t in given))  # the CPU's takes no ints
        if is_known and traits.is_sized_by_values:
            return _stand_in(on_cpu())
        if name == "index":
            args = args[0], [one for index in args[1] for one in _as_positions(index)]
            given = operands(*args)
        result = run_on_meta(operator, args, kwargs, given)
        made = operands(result)
        is_filler = is_made and name not in _COUNTERS
        if is_known and not any(_is_not_worth_knowing(one, is_filler) for one in made):
            for one, values in zip(made, operands(on_cpu()), strict=True):
                vars(one)["known_values"] = values.zero_() if "empty" in name else values
            return result
        for one in made:
            vars(one).pop("known_values", None)
        if name == "topk" and args[1] <= _MOST_CHOSEN:  # experts, chosen evenly
            result[1].known_values = _even_choices(result[1].shape, args[0].shape[-1])
        return result

    def _communicate(self, operator: Any, args: tuple[Any, ...], given: list[Tensor]) -> Any:
        if not all(tensor.is_meta for tensor in given):
            if group_among(args) is not dist.group.WORLD:  # oslo's own groups have gloo for the host's tensors
                return operator(*args)
            raise RuntimeError(f"{operator} was given a tensor on the CPU, which NCCL cannot send.")
        if operator.__name__.startswith("alltoall_base"):  # its list of sizes must fit its tensors
            args[0].known_values = _echoed(args[1], group_among(args).rank(), *args[3:5])
            return operator(torch.empty(0), torch.empty(0), args[2], [], [], *args[5:])
        is_known = all(_known(tensor) is not None for tensor in given)
        result = operator(*_mapped(args, _known if is_known else lambda tensor: torch.empty(0)))
        return (args[0], result[1]) if isinstance(result, tuple) else result


def _even_choices(shape: torch.Size, experts: int) -> Tensor:
    """Each expert is chosen equally often, and a token's experts lie on the ranks at random."""
    draws = torch.rand(-(-shape.numel() // experts), experts, generator=torch.Generator().manual_seed(0))
    return draws.argsort().flatten()[: shape.numel()].view(shape)


def _echoed(message: Tensor, rank: int, received: list[int], sent: list[int]) -> Tensor | None:
    """What an all-to-all gives if every rank sends what this one does, as far as that is known."""
    if (known := _known(message)) is None or not sent or set(received) != {sent[rank]}:
        return None
    return torch.cat([known.split(sent)[rank]] * len(received))


def _as_positions(index: Tensor | None) -> list[Tensor | None]:
    """A mask as the indices that it selects, by which the result has a known shape."""
    if index is None or index.dtype != torch.bool:
        return [index]
    return [*map(_stand_in, _known_or_ones(index).nonzero(as_tuple=True))]


def _stand_in(values: Tensor) -> Tensor:
    tensor = torch.empty_like(values, device=META)
    tensor.known_values = values  # type: ignore[attr-defined]
    return tensor
