import pytest
import torch

from tests.quantization.support import CHECKPOINTS, write_checkpoint


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    return {key: write_checkpoint(tmp_path_factory.mktemp(key), *made) for key, made in CHECKPOINTS.items()}


@pytest.fixture(autouse=True)
def references_are_not_compiled():
    """For a row of an odd length, bitsandbytes would run the compiler for half a minute."""
    with torch.compiler.set_stance("force_eager"):
        yield
