"""Reuses the memory of the kernels' large CPU tensors, as torch does on a GPU.

malloc hands large blocks back to the system when they are freed, so each training step pays a page fault for every
page of every activation. This pool keeps them. It changes nothing for other tensors in the process.
"""

import bisect
import collections
import math
import mmap
import os
import sys
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

from oslo.compat.torch_private import backward_pass_id

_MIN_POOLED_BYTES = 256 << 10  # below this, malloc reuses memory itself
_SEGMENT_BYTES = 1 << 30  # of address space; a page takes memory once it is used


class _Segment:
    """One mapping of memory, and the list of its free byte ranges."""

    def __init__(self, size: int) -> None:
        self.memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with suppress(AttributeError, OSError):  # not every system has huge pages
            self.memory.madvise(mmap.MADV_HUGEPAGE)
        self.gaps = [(0, size)]  # free (start, stop), in order

    def take(self, size: int) -> int | None:
        """The offset of `size` bytes in the smallest gap that has them, or None if none has.

        A backward pass frees activations from the last down. It takes the end of a gap, so that the gradients which it
        keeps lie together above them, and the room below stays in one piece.
        """
        fitting = [(stop - start, index) for index, (start, stop) in enumerate(self.gaps) if stop - start >= size]
        if not fitting:
            return None
        room, index = min(fitting)
        start, stop = self.gaps[index]
        if room == size:
            del self.gaps[index]
            return start
        if stop < len(self.memory) and backward_pass_id() >= 0:  # the last gap's pages have never been used
            self.gaps[index] = (start, stop - size)
            return stop - size
        self.gaps[index] = (start + size, stop)
        return start

    def give_back(self, start: int, stop: int) -> None:
        """Frees a range, and joins it with the gaps that touch it."""
        low = high = bisect.bisect(self.gaps, (start, stop))
        if low and self.gaps[low - 1][1] == start:
            low -= 1
            start = self.gaps[low][0]
        if high < len(self.gaps) and self.gaps[high][0] == stop:
            stop = self.gaps[high][1]
            high += 1
        self.gaps[low:high] = [(start, stop)]


class _Pool:
    """Hands out blocks of its segments, and takes each back when the last reference to it has gone."""

    def __init__(self) -> None:
        self.segments: list[_Segment] = []
        self.lock = threading.Lock()
        # A tensor may die on any thread, even one that holds the lock, so its block only joins a queue.
        self.returned: collections.deque[tuple[_Segment, int, int]] = collections.deque()

    def take(self, size: int) -> memoryview:
        size += -size % mmap.PAGESIZE  # round up to whole pages
        with self.lock:
            self._collect()
            segment, start = self._reserve(size)
        block = memoryview(segment.memory)[start : start + size]
        weakref.finalize(block, self.returned.append, (segment, start, start + size))
        return block

    def release(self) -> None:
        """Unmaps the segments that are wholly free, and gives the others' free pages back to the system."""
        with self.lock:
            self._collect()
            self.segments = [segment for segment in self.segments if segment.gaps != [(0, len(segment.memory))]]
            for segment in self.segments:
                for start, stop in segment.gaps:
                    segment.memory.madvise(mmap.MADV_DONTNEED, start, stop - start)

    def _reserve(self, size: int) -> tuple[_Segment, int]:
        """A segment, and the offset in it of `size` bytes that are now taken."""
        for segment in self.segments:
            start = segment.take(size)
            if start is not None:
                return segment, start
        segment = _Segment(max(size, _SEGMENT_BYTES))
        self.segments.append(segment)
        segment.take(size)
        return segment, 0

    def _collect(self) -> None:
        """Frees the blocks whose tensors have died."""
        while self.returned:
            segment, start, stop = self.returned.popleft()
            segment.give_back(start, stop)


_pool = _Pool()
_IS_USABLE = sys.platform != "win32"
if _IS_USABLE:
    os.register_at_fork(
        before=_pool.lock.acquire, after_in_parent=_pool.lock.release, after_in_child=_pool.lock.release
    )


def empty(like: Tensor, shape: Sequence[int] | None = None, dtype: torch.dtype | None = None) -> Tensor:
    """An uninitialised, contiguous tensor on the device of `like`, by default with its shape and dtype."""
    if shape is None:
        shape = like.shape
    if dtype is None:
        dtype = like.dtype
    if not torch.compiler.is_compiling():
        count = math.prod(shape)
        if count * dtype.itemsize >= _MIN_POOLED_BYTES and like.is_cpu and _IS_USABLE:
            # `resize_` gives the shape without making a view, which autograd would not let a caller change in place.
            return torch.frombuffer(_pool.take(count * dtype.itemsize), dtype=dtype, count=count).resize_(shape)
    return like.new_empty(shape, dtype=dtype)


def empty_cache() -> None:
    """Hands back to the system the CPU memory that fused models keep for their next step."""
    _pool.release()
