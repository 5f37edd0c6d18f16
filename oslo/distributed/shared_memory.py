"""Small collectives between CPU ranks of one machine, through shared memory. csrc/cpu/channel.h has the protocol.

They take microseconds where gloo takes hundreds, which decides the speed of decoding on tensor ranks.
"""

import contextlib
import secrets
import weakref
from pathlib import Path
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from oslo import cpu_builds
from oslo.compat.torch_private import group_timeout
from oslo.distributed.axis import Axis

FOLDER = Path("/dev/shm")
SUMMED_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_MOST_BYTES = 16 << 20  # that a rank reads in one collective. Beyond about this, gloo's ring moves less


class Channel(Protocol):
    """Each collective raises a RuntimeError if a rank has died, or has not come within the group's timeout."""

    def address(self) -> int: ...

    def all_agree(self, number: int) -> bool: ...

    def all_reduce(self, floats: int, count: int) -> None: ...

    def all_gather(self, own: int, size: int, gathered: int) -> None: ...


_channels: weakref.WeakKeyDictionary[dist.ProcessGroup, Channel | None] = weakref.WeakKeyDictionary()


def channel_of(axis: Axis) -> Channel | None:
    """The axis's channel, or None if its ranks share no memory. The first call is itself a collective."""
    if axis.group not in _channels:
        _channels[axis.group] = _connect(axis)
    return _channels[axis.group]


def channel_for(x: Tensor, axis: Axis) -> Channel | None:
    """`channel_of`, if a collective of this tensor should go that way."""
    if torch.compiler.is_compiling() or type(x) is not Tensor or not x.is_cpu:
        return None
    return channel_of(axis) if axis.size > 1 and x.nbytes * axis.size <= _MOST_BYTES else None


def all_reduce(x: Tensor, channel: Channel) -> Tensor:
    """Sums a contiguous tensor over the ranks, in place. The sum is taken in fp32."""
    floats = x.float()
    channel.all_reduce(floats.data_ptr(), floats.numel())
    return x if floats is x else x.copy_(floats)


def all_gather(x: Tensor, channel: Channel, ranks: int) -> Tensor:
    """(...) on each rank -> (ranks, ...)."""
    x = x.contiguous()
    gathered = x.new_empty(ranks, *x.shape)
    channel.all_gather(x.data_ptr(), x.nbytes, gathered.data_ptr())
    return gathered


def _connect(axis: Axis) -> Channel | None:
    """The first rank makes a file of a random name. The ranks are on one machine if all can open it."""
    timeout = group_timeout(axis.group)
    if timeout is None:
        return None
    name = f"oslo-{secrets.token_hex(16)}"
    channel = _open(name, axis, timeout.total_seconds()) if axis.rank == 0 else None
    try:
        first_name = _gathered(None if channel is None else name, axis)[0]
        if axis.rank > 0 and first_name is not None:
            channel = _open(str(first_name), axis, timeout.total_seconds())
        is_connected = all(_gathered(channel is not None, axis))
    finally:  # the memory lasts while a rank has it mapped, and so nothing is left behind
        with contextlib.suppress(OSError):
            (FOLDER / name).unlink()
    return channel if is_connected else None


def _open(name: str, axis: Axis, timeout: float) -> Channel | None:
    builds = cpu_builds.usable_builds()
    if not builds:
        return None
    try:
        return cpu_builds.load(builds[0]).Channel(str(FOLDER / name), axis.rank, axis.size, timeout)
    except RuntimeError:  # another machine's file, or no such folder, or no room in it
        return None


def _gathered(value: object, axis: Axis) -> list[object]:
    values = [value] * axis.size
    with torch.inference_mode(False):
        dist.all_gather_object(values, value, group=axis.group)
    return values
