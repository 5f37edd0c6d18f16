"""The path that the recurrent operations take on a GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from oslo.kernels.recurrent import backends
from tests.kernels.recurrent.cases import delta, kda, scan
from tests.support.kernels import forget_kernels


@pytest.mark.slow
@pytest.mark.cpu_kernels  # on a GPU, the families' tests make these calls
def test_the_calls_into_flash_linear_attention():
    file = Path(__file__).with_name("interpreted.py")
    environment = os.environ | {"TRITON_INTERPRET": "1", "FLA_CACHE_RESULTS": "0"}
    # `make test-all` installs the package apart, since transformers would import it, and Triton, in every process.
    paths = [file.parents[3], Path(sys.prefix, "linear-attention"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment["PYTHONPATH"] = os.pathsep.join(map(str, paths))
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", str(file)]
    subprocess.run(command, cwd=file.parents[3], env=environment, check=True, timeout=1200)


@pytest.mark.parametrize("make", [delta, kda, scan])
def test_without_the_extra_pytorchs_operations_run_and_a_warning_names_it(monkeypatch, make):
    monkeypatch.setattr(backends, "_is_on_gpu", lambda x: True)
    monkeypatch.setattr(backends, "is_installed", lambda module: False)
    monkeypatch.setattr(backends, "_why_not_fla", backends._why_not_fla.__wrapped__)
    forget_kernels()
    case = make(9)
    with pytest.warns(UserWarning, match=r"pip install '\.\[linear-attention\]'"):
        output, _ = case.operation(*case.arguments)
    assert torch.equal(output, case.operation(*case.arguments, is_native=False)[0])
