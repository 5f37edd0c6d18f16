"""Keeps each checkpointed block's input in the host's memory, from its forward pass until its backward pass.

The copies run on a stream of their own, and the host never waits for one. An input leaves while its block computes, and
comes back during the backward pass of the block after it.
"""

import functools
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from oslo.compat.mixins import add_inner_mixin

_SMALLEST_PIECE = 1 << 20  # bytes


def piece_sizes(size: int) -> list[int]:
    """torch rounds pinned memory up to a power of two. So a tensor's bytes go in such pieces, and one small rest."""
    whole = size - size % _SMALLEST_PIECE
    sizes = [1 << bit for bit in reversed(range(whole.bit_length())) if whole >> bit & 1]
    return sizes if whole == size else [*sizes, size - whole]


class CopyStream:
    """A GPU's stream for these copies."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)

    def host_memory(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def start(self, targets: Iterable[Tensor], sources: Iterable[Tensor]) -> Any:
        """Copies once the device has done what is queued now. Returns the event for `wait`."""
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)
        return self._stream.record_event()

    def wait(self, event: Any) -> None:
        """The device computes on only after those copies. Until this call, their memory on it must not be freed."""
        torch.cuda.current_stream(self._device).wait_event(event)


class _SimulatedStream(CopyStream):
    """For `oslo plan`, whose device has no values."""

    def __init__(self) -> None:
        pass

    def host_memory(self, size: int) -> Tensor:
        return torch.zeros((), dtype=torch.uint8, device="cpu").expand(size)

    def start(self, targets: Iterable[Tensor], sources: Iterable[Tensor]) -> None:
        pass

    def wait(self, event: Any) -> None:
        pass


@functools.cache
def copy_stream(device: torch.device) -> CopyStream | None:
    """None for the host itself."""
    if device.type == "meta":
        return _SimulatedStream()
    return CopyStream(device) if device.type == "cuda" else None


class _OnHost:
    """One block's input. `earlier` is that of the block which ran before."""

    def __init__(self, x: Tensor, stream: CopyStream, earlier: "_OnHost | None") -> None:
        self._form = x.shape, x.dtype, x.device
        self._stream = stream
        self._earlier = None if earlier is None else weakref.ref(earlier)
        self._sizes = piece_sizes(x.nbytes)
        self._pieces = [stream.host_memory(size) for size in self._sizes]
        self._on_device: Tensor | None = None  # while it is being copied, either way
        self._copying: Any = None
        self._start(x.detach().contiguous(), is_leaving=True)

    def _start(self, x: Tensor, is_leaving: bool) -> None:
        parts = x.view(-1).view(torch.uint8).split(self._sizes)
        self._on_device = x
        self._copying = self._stream.start(*((self._pieces, parts) if is_leaving else (parts, self._pieces)))

    def finish_copy(self) -> Tensor | None:
        """Lets go of the tensor on the device, and returns it."""
        x, self._on_device = self._on_device, None
        if x is not None:
            self._stream.wait(self._copying)
        return x

    __del__ = finish_copy  # a block whose input was prefetched may have no backward pass

    def prefetch(self) -> None:
        if self._on_device is None:
            shape, dtype, device = self._form
            self._start(torch.empty(shape, dtype=dtype, device=device), is_leaving=False)

    def fetch(self) -> Tensor:
        self.prefetch()
        x = self.finish_copy()
        assert x is not None
        if self._earlier is not None and (earlier := self._earlier()) is not None:
            earlier.prefetch()
        return x


class _Trail:
    """What a model's blocks share: the input that left last, and its block's index."""

    def __init__(self) -> None:
        self._last: tuple[int, weakref.ref[_OnHost]] | None = None

    def send(self, x: Tensor, stream: CopyStream, index: int) -> _OnHost:
        follows = self._last is not None and self._last[0] < index  # or a new forward pass has begun
        on_host = _OnHost(x, stream, self._last[1]() if self._last and follows else None)
        self._last = index, weakref.ref(on_host)
        return on_host

    def __reduce__(self) -> tuple[Any, ...]:
        return _Trail, ()


@contextmanager
def _offloading(x: Tensor, stream: CopyStream, trail: _Trail, index: int) -> Iterator[None]:
    # Autograd keeps the hook as long as what it packed, so the hook must let go of the input.
    held, leaving = [x], []

    def pack(saved: Tensor) -> Tensor | _OnHost:
        """Gets each tensor that checkpointing saves. Masks and RoPE tables serve other blocks too."""
        if saved is not held[0]:
            return saved.detach()
        leaving.append(trail.send(saved, stream, index))
        return leaving[-1]

    def unpack(packed: Tensor | _OnHost) -> Tensor:
        return packed.fetch() if isinstance(packed, _OnHost) else packed

    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            yield
    finally:
        held.clear()
        while leaving:
            leaving.pop().finish_copy()


class OffloadingBlock(nn.Module):
    """Mixin for a block. It does nothing while the block is not checkpointed."""

    offload_trail: _Trail
    offload_index: int

    def __call__(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        stream = copy_stream(x.device)
        if stream is None or not (self.training and torch.is_grad_enabled() and self.gradient_checkpointing):
            return super().__call__(x, *args, **kwargs)
        with _offloading(x, stream, self.offload_trail, self.offload_index):
            return super().__call__(x, *args, **kwargs)


def check_offloading(blocks: Iterable[nn.Module]) -> None:
    for block in blocks:
        if not hasattr(block, "gradient_checkpointing"):
            raise ValueError(f"offload_activations needs gradient checkpointing, which {type(block).__name__} lacks.")


def offload_inputs(blocks: Iterable[nn.Module]) -> None:
    """Beneath sequence parallelism's mixin, so that it sees the part of the tokens that checkpointing saves."""
    trail = _Trail()
    for index, block in enumerate(blocks):
        add_inner_mixin(block, OffloadingBlock, offload_trail=trail, offload_index=index)
