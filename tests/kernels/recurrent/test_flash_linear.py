"""The path that the recurrent operations take on a GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from oslo.kernels.recurrent import backends
from tests.kernels.recurrent.cases import conv, delta, kda, scan
from tests.support.kernels import DEVICE, forget_kernels


@pytest.mark.slow
def test_the_calls_into_flash_linear_attention():
    file = Path(__file__).with_name("interpreted.py")
    environment = os.environ | {"TRITON_INTERPRET": "1" if DEVICE == "cpu" else "0", "FLA_CACHE_RESULTS": "0"}
    # `make test-all` installs the package apart, since transformers would import it, and Triton, in every process.
    environment["PYTHONPATH"] = os.pathsep.join([str(file.parents[3]), str(Path(sys.prefix, "linear-attention"))])
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", str(file)]
    subprocess.run(command, cwd=file.parents[3], env=environment, check=True, timeout=1200)


@pytest.mark.parametrize("make", [delta, kda, scan, conv])
def test_without_the_extra_the_answer_is_exact_and_a_warning_names_it(monkeypatch, make):
    monkeypatch.setattr(backends, "_is_on_gpu", lambda x: True)
    monkeypatch.setattr(backends, "is_installed", lambda module: False)
    monkeypatch.setattr(backends, "_why_not_fla", backends._why_not_fla.__wrapped__)
    forget_kernels()
    case = make(9)
    with pytest.warns(UserWarning, match=r"pip install '\.\[linear-attention\]'"):
        output, _ = case.operation(*case.arguments)
    torch.testing.assert_close(output, case.reference(*case.arguments)[0])
