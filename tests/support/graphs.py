"""CUDA graphs on a CPU: a stand-in that records operators and kernels with their arguments, and replays just those."""

import warnings
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import ClassVar
from unittest import mock

import torch
import torch.distributed as dist

from oslo.compat.torch_private import WatchesOperators
from oslo.distributed import shared_memory
from oslo.kernels import native, selfcheck
from oslo.nested import tensors_in
from oslo.runtime import capture
from tests.support.kernels import Recorder, library_of

_READS = ("item", "tolist", "numpy", "nonzero", "__bool__", "__int__", "__float__", "__index__")


class Graph(WatchesOperators):
    """As on a GPU, a capture changes no tensor and leaves no result, and a replay runs none of the caller's Python."""

    made: ClassVar[list] = []

    def __init__(self):
        super().__init__()
        self.work, self.replays = [], 0
        self.is_capturing = False
        self._overwritten = []
        self.made.append(self)

    def run(self, operator, args, kwargs):
        if torch.Tag.inplace_view in operator.tags:
            return operator(*args, **kwargs)
        given = dict(zip((argument.name for argument in operator._schema.arguments), args, strict=False)) | kwargs
        written = [one.name for one in operator._schema.arguments if one.alias_info and one.alias_info.is_write]
        self._keep(tensors_in([given.get(name) for name in written]))
        result = operator(*args, **kwargs)
        known = {tensor.untyped_storage().data_ptr() for tensor in _plain((args, kwargs))}
        is_new = [tensor.untyped_storage().data_ptr() not in known for tensor in _plain(result)]
        self._overwritten += [(x, torch.zeros_like(x)) for x, new in zip(_plain(result), is_new, strict=True) if new]

        def again():
            for target, source, new in zip(_plain(result), _plain(operator(*args, **kwargs)), is_new, strict=True):
                if new:
                    target.copy_(source)

        self.work.append(again)
        return result

    @contextmanager
    def capturing(self, *args, **kwargs):
        launch = native._launch_now

        def recorded(kernel, inputs, outputs, settings):
            with torch._C._DisableTorchDispatch():
                self._keep(filter(torch.is_tensor, outputs))
            launch(kernel, inputs, outputs, settings)
            self.work.append(lambda: launch(kernel, inputs, outputs, settings))

        def later(collective):
            return lambda *args, **kwargs: self.work.append(partial(collective, *args, **kwargs))

        collectives = mock.patch.multiple(dist, all_reduce=later(dist.all_reduce), all_gather=later(dist.all_gather))
        self.is_capturing = True
        try:
            with mock.patch.object(native, "_launch_now", recorded), collectives, self:
                yield
        finally:
            self.is_capturing = False
            with torch.inference_mode():
                for tensor, values in reversed(self._overwritten):
                    tensor.copy_(values)

    def replay(self):
        self.replays += 1
        for work in self.work:
            work()

    def _keep(self, tensors):
        self._overwritten += [(tensor, tensor.clone()) for tensor in tensors]


def _plain(nested):
    return [tensor for tensor in tensors_in(nested) if type(tensor) in (torch.Tensor, torch.nn.Parameter)]


@contextmanager
def standing_in():
    """In the body the CPU has graphs and the emulated CUDA kernels. Yields the graphs that are made."""
    sync_mode = mock.Mock(return_value=0)

    def noticed(read):
        def reading(*args, **kwargs):
            if sync_mode() == "warn" and not selfcheck.is_running():
                warnings.warn("called a synchronizing CUDA operation", stacklevel=2)
            return read(*args, **kwargs)

        return reading

    cuda = {
        "CUDAGraph": Graph,
        "graph": Graph.capturing,
        "graph_pool_handle": object,
        "stream": nullcontext,
        "get_sync_debug_mode": sync_mode,
        "set_sync_debug_mode": lambda mode: sync_mode.configure_mock(return_value=mode),
    }
    with ExitStack() as stack:
        stack.enter_context(Recorder(library_of("emulated cuda")))
        stack.enter_context(mock.patch.multiple(torch.cuda, **cuda))
        stack.enter_context(mock.patch.multiple(capture, has_graphs=bool, _capture_stream=mock.Mock()))
        stack.enter_context(mock.patch.object(shared_memory, "channel_for", return_value=None))
        reads = {name: noticed(getattr(torch.Tensor, name)) for name in _READS}
        stack.enter_context(mock.patch.multiple(torch.Tensor, **reads))
        yield stack.enter_context(mock.patch.object(Graph, "made", []))
