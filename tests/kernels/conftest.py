from unittest import mock

import pytest
import torch

from oslo.kernels import matmul
from tests.support.kernels import BACKENDS, CPU_BUILDS, DEVICE, Recorder, library_of


def pytest_generate_tests(metafunc):
    """A test runs on each set of kernels that this machine can and, if it takes `dtype`, in each that they have."""
    names = metafunc.fixturenames
    backends = BACKENDS if "launches" in names else CPU_BUILDS if "cpu_launches" in names else []
    if backends and "dtype" in names:
        dtypes = (torch.float32, torch.bfloat16, torch.float16)
        pairs = [(backend, dtype) for backend in backends for dtype in dtypes[: 3 if "cuda" in backend else 2]]
        metafunc.parametrize(("backend", "dtype"), pairs, ids=str)
    elif backends:
        metafunc.parametrize("backend", backends)


@pytest.fixture
def launches(backend):
    """Counts, by name, the native kernels that run."""
    with Recorder(library_of(backend)) as recorder, torch.device(DEVICE):
        yield recorder.counts


@pytest.fixture
def cpu_launches(backend):
    """The same for the kernels that only the CPU has, whether or not this CPU would pick the native product."""
    with Recorder(library_of(backend)) as recorder, mock.patch.object(matmul, "_vendor_dtypes", tuple):
        yield recorder.counts
