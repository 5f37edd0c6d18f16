"""Records a function's work on a GPU as a CUDA graph, and finds out beforehand whether that can work."""

import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from oslo.compat.torch_private import WatchesOperators
from oslo.nested import tensors_in

_SYNC_WARNING = "called a synchronizing CUDA operation"


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


@contextmanager
def finding_obstacles() -> Iterator[list[str]]:
    """Yields a list that ends up with what the body has done and a graph could not repeat, as clauses.

    A capture would find a wait too, but one that fails leaves torch's allocator and generators in a bad state.
    """
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as caught, _Transfers() as transfers:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield transfers.found
        finally:
            torch.cuda.set_sync_debug_mode(before)
    if wait := next((one for one in caught if _SYNC_WARNING in str(one.message)), None):
        transfers.found.insert(0, f"it waits for the device at {wait.filename}:{wait.lineno}")


class _Transfers(WatchesOperators):
    """A graph would repeat a copy from the host's memory long after that has been freed."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[str] = []

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = operator(*args, **kwargs)
        given = list(tensors_in((args, kwargs)))
        if len(given) > 1 and "copy_" not in operator.__name__:  # a number beside a tensor is part of the launch
            given = [tensor for tensor in given if tensor.ndim]
        if len({tensor.device for tensor in (*given, *tensors_in(result))}) > 1:
            self.found.append(f"it moves a tensor between devices, in {operator}")
        return result


class GraphPool:
    """Graphs that share their memory. The replay of one may overwrite the result of another."""

    def __init__(self, device: torch.device) -> None:
        self._stream = _capture_stream(device)
        self._handle = torch.cuda.graph_pool_handle()

    def capture(self, compute: Callable[[], Tensor]) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        """Runs nothing. Returns the graph, and the tensor that each replay fills."""
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog and a loader's threads go on calling CUDA meanwhile.
        capturing = torch.cuda.graph(graph, self._handle, self._stream, capture_error_mode="thread_local")
        is_inference, has_grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
        with (
            torch.cuda.stream(self._stream),  # torch.cuda.graph does not go back to the caller's if the capture fails
            _without_cached_casts(),
            torch.inference_mode(False),  # a capture makes tensors for the generator, which any later one writes to
            capturing,
            torch.inference_mode(is_inference),
            torch.set_grad_enabled(has_grad),
        ):
            return graph, compute()


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Always the same, since cuBLAS keeps a workspace for each."""
    return torch.cuda.Stream(device)


@contextmanager
def _without_cached_casts() -> Iterator[None]:
    """Autocast frees its copies of weights when it ends, and a graph would go on reading them."""
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)
