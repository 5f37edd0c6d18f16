"""Lets a whole job run as one rank on shapes: loading, FSDP2, autocast, the trainers and their optimizers.

The meta device stands for the GPU. torch gives it no streams, no autocast and no fused optimizer, so it borrows the
CPU's. All of this changes the process for good, which therefore has to be one of its own.
"""

import os
import warnings
import weakref
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import torch.nn.functional as F
from torch.distributed.fsdp._fully_shard import _fsdp_param_group
from transformers import TrainingArguments

from oslo.checkpoint.load import keep_precise_weights
from oslo.compat.torch_private import LazyTensor
from oslo.distributed import mesh
from oslo.distributed.layout import Layout
from oslo.families import verified
from oslo.modeling import build, passes
from oslo.nested import tensors_in
from oslo.parallel.data.choice import engine_of
from oslo.parallel.pipeline.manifests import Manifests
from oslo.planning.simulation import as_rank, on_shapes
from oslo.quantization.convert import Quantization
from tests.support.device import Waits, asking_frame


def _without_weights(class_for, source, arguments, is_auto):
    """In place of `build.from_pretrained`."""
    layout, dtype = Layout.take_from(dict(arguments)), arguments["dtype"]
    model = build.outline(class_for, source, arguments).to(dtype)
    model.config.dtype = dtype
    keep_precise_weights(model)
    passes._run_passes(model.eval(), layout, layout.mesh(), Quantization(model))
    passes._prepare_engine(model, layout.mesh())
    return model


def _with_cpu_for_meta(function):
    return lambda device="cuda", *args, **kwargs: function("cpu" if device == "meta" else device, *args, **kwargs)


def _lend_autocast():
    for name in ("is_autocast_enabled", "get_autocast_dtype"):
        setattr(torch, name, _with_cpu_for_meta(getattr(torch, name)))
    torch.amp.is_autocast_available = _with_cpu_for_meta(torch.amp.is_autocast_available)
    start, linear = torch.autocast.__init__, F.linear
    torch.autocast.__init__ = lambda self, device_type, *args, **kwargs: start(
        self, "cpu" if device_type == "meta" else device_type, *args, **kwargs
    )

    def cast_linear(*tensors):
        if tensors[0].is_meta and torch.is_autocast_enabled("cpu"):
            tensors = [x if x is None else x.to(torch.get_autocast_dtype("cpu")) for x in tensors]
        return linear(*tensors)

    F.linear = cast_linear


def _lend_fsdp():
    torch.meta = SimpleNamespace(**vars(torch.cpu) | {"current_device": lambda: None})
    mesh._device_type = lambda device: device.type
    _fsdp_param_group.FSDPParamGroup._validate_no_meta_params = lambda self: None


class Habits(Waits):
    """Also follows the device's memory, and notes each tensor with two dimensions as long as a rank's part of a row.

    Attributes:
        squares: the lines that made those.
    """

    def __init__(self, lengths):
        super().__init__()
        self.squares = set()
        self.level = self.peak = 0
        self._lengths = lengths
        self._sizes = {}

    def run(self, operator, args, kwargs):
        result = super().run(operator, args, kwargs)
        for tensor in tensors_in(result):
            if not isinstance(tensor, LazyTensor) and not operator.is_view:
                self.count(tensor)
                if tensor.ndim > 1 and tensor.shape[-1] in self._lengths and tensor.shape[-2] in self._lengths:
                    self.squares.add(f"{Path(asking_frame().filename).name}: {asking_frame().line}")
        return result

    def count(self, tensor):
        storage = getattr(tensor, "_local_tensor", tensor).untyped_storage()
        if tensor.is_meta and id(storage) not in self._sizes:
            self._sizes[id(storage)] = 0
            weakref.finalize(storage, self._forget, id(storage)).atexit = False
            self.note_size(storage)

    def note_size(self, storage):
        if id(storage) in self._sizes:
            self.level += storage.nbytes() - self._sizes[id(storage)]
            self._sizes[id(storage)] = storage.nbytes()
            self.peak = max(self.peak, self.level)

    def _forget(self, key):
        self.level -= self._sizes.pop(key)


@contextmanager
def job_as_rank(rank, size):
    """Models that are loaded in the body have no weights."""
    _lend_autocast()
    _lend_fsdp()
    build.from_pretrained = _without_weights
    torch.isnan = lambda x: torch.zeros_like(x, dtype=torch.bool)  # or what is not known would count as NaN
    os.environ.update(ACCELERATE_TORCH_DEVICE="meta", MASTER_ADDR="127.0.0.1", WORLD_SIZE=str(size))
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(size))
    TrainingArguments.device = property(lambda self: self._setup_devices and torch.device("meta"))
    torch.distributed.ProcessGroup.set_timeout = lambda self, timeout: None  # which a fake group refuses
    with (
        mock.patch("torch.optim.optimizer._get_fused_kernels_supported_devices", lambda: ["cpu", "meta"]),
        as_rank(rank, size),
        verified.checking(),
        warnings.catch_warnings(action="ignore"),
    ):
        yield


@contextmanager
def relaying(received):
    """Hands this stage the manifests that the one before has sent, and yields a list of its own."""
    incoming, sent, announce = iter(received), [], Manifests.announce

    def noted(self, transfer):
        earlier = len(self._sends)
        announce(self, transfer)
        sent.extend(tensor.numpy().copy() for _, tensor in self._sends[earlier:])

    with mock.patch.multiple(Manifests, announce=noted, _received=lambda *_: torch.from_numpy(next(incoming))):
        yield sent


@contextmanager
def watching(models, lengths):
    """Yields the `Habits` of the body. FSDP2 takes and frees its memory by resizing it."""
    habits, resize = Habits(lengths), torch.UntypedStorage.resize_
    for model in models:
        engine_of(model).before_call()  # unwatched, since FSDP2 is set up on tensors that are truly on the meta device
        for tensor in (*model.parameters(), *model.buffers()):
            habits.count(tensor)

    def noted_resize(storage, size):
        resize(storage, size)
        habits.note_size(storage)

    with mock.patch.object(torch.UntypedStorage, "resize_", noted_resize), on_shapes(), habits:
        yield habits
