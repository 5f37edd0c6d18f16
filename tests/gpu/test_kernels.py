"""Each operation's self-check, in every pair of dtypes and at more widths than before its first use."""

import pytest
import torch

from oslo.kernels import native, selfcheck
from tests import gpu_check
from tests.gpu.support import MARKS
from tests.support.kernels import DEVICE

pytestmark = MARKS


@pytest.mark.parametrize("operation", selfcheck.CASES)
def test_a_kernel_matches_its_reference(operation):
    device = torch.empty(0, device=DEVICE).device
    pairs = [pair for pair in gpu_check.DTYPE_PAIRS if DEVICE == "cuda" or torch.float16 not in pair]
    widths = gpu_check.WIDTHS if DEVICE == "cuda" else gpu_check.WIDTHS[:3]
    assert native.library(DEVICE) is not None, native.describe(device)
    native.launched.clear()
    faults = {pair: selfcheck.check_once.__wrapped__(operation, device, *pair, widths) for pair in pairs}
    assert not any(faults.values()), faults
    assert native.launched
