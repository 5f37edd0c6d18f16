"""The tests of a GPU's habits, and of QLoRA under FSDP2, on the oldest release of torch that oslo supports."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
OLDEST = Path(sys.prefix, "oldest-torch")  # which `make test-all` installs


@pytest.mark.slow
@pytest.mark.parametrize("path", ["tests/device", "tests/gpu/test_qlora.py", "tests/checkpoint/test_fsdp.py"])
def test_they_pass_on_torch_2_11(path):
    assert list(OLDEST.glob("torch-2.11.*")), f"{OLDEST} has no torch 2.11. Run `make test-all`."
    paths = os.pathsep.join(filter(None, [str(OLDEST), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--ignore", __file__, path]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": paths}, check=True, timeout=1800)
