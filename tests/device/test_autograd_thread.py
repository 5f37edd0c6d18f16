"""A GPU has one autograd thread. A two-chunk schedule runs on it, and so meets a kernel's self-check there."""

import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import torch
from torch.utils._pytree import tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from oslo.kernels import selfcheck


class OnDevice(torch.Tensor):
    """A tensor on a device that is written in Python, and has an autograd thread as a GPU does."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        made = cls._make_wrapper_subclass(cls, values.shape, dtype=values.dtype, device="python_device:0")
        made.values_on_host = values
        return made

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda tensor: tensor.values_on_host, (args, kwargs or {}))
        kwargs.pop("device", None)
        return tree_map_only(torch.Tensor, cls, func(*args, **kwargs))


def check_inside_a_backward_pass():
    _setup_privateuseone_for_python_backend("python_device")
    seen = []

    def cases(draw, row_length):
        yield selfcheck.KernelCase(torch.square, lambda x: x * x, [OnDevice(torch.ones(3)).requires_grad_()], {})

    def run_the_check(grad):
        seen.append(threading.get_ident())
        seen.append(selfcheck.find_fault("square", torch.device("cpu"), [torch.float32]))

    x = OnDevice(torch.ones(())).requires_grad_()
    x.register_hook(run_the_check)
    with (
        mock.patch.dict(selfcheck.CASES, square=cases),
        mock.patch.object(selfcheck, "_output_gradient", torch.ones_like),
    ):
        (x * 2).backward()
    thread, fault = seen
    assert thread != threading.get_ident() and fault is None


def test_the_self_check_does_not_hang_on_the_devices_own_autograd_thread():
    program = f"import {__name__} as test; test.check_inside_a_backward_pass()"
    subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parents[2], check=True, timeout=120)
