"""The check that a CUDA kernel makes of itself, with faults put into the kernels."""

import os
import subprocess
import sys
import warnings
from types import SimpleNamespace

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from oslo.kernels import native, selfcheck
from oslo.kernels.norm import Norm, normalize, normalize_reference
from tests import gpu_check
from tests.kernels.harness import draw
from tests.support.kernels import BACKENDS, DEVICE, Recorder, library_of

# Each kernel, its operation, and the place among its arguments of its first output.
KERNELS = {
    "norm_forward": ("norm", 6),
    "norm_backward": ("norm", 7),
    "activation_forward": ("activation", 2),
    "activation_backward": ("activation", 3),
    "dropout_forward": ("dropout", 4),
    "dropout_backward": ("dropout", 2),
    "rotary": ("rotary", 3),
    "softmax_forward": ("softmax", 2),
    "softmax_backward": ("softmax", 2),
    "cross_entropy_stats": ("cross_entropy", 2),
    "cross_entropy_gradient": ("cross_entropy", 2),
    "divergence_sums": ("divergence", 3),
    "divergence_gradient": ("divergence", 3),
    "causal_conv_forward": ("causal_conv", 4),
    "causal_conv_backward": ("causal_conv", 5),
    "ngram_block": ("ngram", 1),
    "paged_attention": ("paged_attention", 10),
}


@pytest.fixture
def kernels():
    """The CUDA kernels, unchecked so far, and open to change."""
    library = SimpleNamespace(**vars(library_of(BACKENDS[-1])))
    selfcheck.check_once.cache_clear()
    with Recorder(library) as recorder, torch.device(DEVICE):
        library.counts = recorder.counts
        yield library
    selfcheck.check_once.cache_clear()


def spoil(kernels, name):
    kernel = getattr(kernels, name)

    def spoilt(*arguments):
        kernel(*arguments)
        arguments[KERNELS[name][1]][-1].fill_(3)

    setattr(kernels, name, spoilt)


@pytest.mark.parametrize("operation", selfcheck.CASES)
@pytest.mark.parametrize("narrow", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("under_autocast", [False, True])
def test_sound_kernels_pass(kernels, under_autocast, narrow, operation):
    dtypes = [narrow, torch.float32 if under_autocast else narrow]
    assert selfcheck.find_fault(operation, torch.empty(0).device, dtypes) is None


@pytest.mark.parametrize("name", KERNELS)
def test_one_wrong_row_from_any_kernel_is_noticed(kernels, name):
    spoil(kernels, name)
    with pytest.warns(UserWarning, match=f"the {KERNELS[name][0]} kernel .* differs from its reference"):
        assert not native.supports(KERNELS[name][0], draw(1, dtype=torch.bfloat16))


def test_a_kernel_that_cannot_launch_warns_once_and_steps_aside(kernels):
    def refuse(*arguments):
        raise RuntimeError("CUDA: no kernel image is available")

    kernels.norm_backward, x, norm = refuse, draw(3, 8), Norm(draw(8), None, 1e-5, False)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert torch.equal(normalize(x, norm), normalize_reference(x, norm))
    assert ["no kernel image" in str(warning.message) for warning in caught] == [True]
    assert not kernels.counts


def test_the_check_runs_once_and_disturbs_neither_checkpointing_nor_the_generator(kernels):
    x, state = draw(3, 8).requires_grad_(), torch.get_rng_state()
    for _ in range(2):
        checkpoint(normalize, x, Norm(None, None, 1e-5, True), use_reentrant=False).sum().backward()
    assert selfcheck.check_once.cache_info().misses == 1 and kernels.counts["norm_backward"] == 2
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.slow
def test_the_gpu_check_counts_the_dtypes_of_a_faulty_kernel_and_no_others(kernels):
    spoil(kernels, "rotary")
    assert gpu_check.faults(torch.empty(0).device) == 5


def test_the_gpu_check_and_the_kernel_benchmark_need_only_torch():
    program = "import sys, each_kernel, tests.gpu_check; sys.exit('transformers' in sys.modules)"
    environment = os.environ | {"PYTHONPATH": "benchmarks"}
    subprocess.run([sys.executable, "-c", program], cwd=gpu_check.ROOT, env=environment, check=True, timeout=120)


def test_the_check_does_not_wait_for_the_devices_autograd_thread(kernels):
    """That thread may be the one that is waiting for the check."""
    kernel, uses_other_threads = kernels.norm_backward, []

    def watched(*arguments):
        uses_other_threads.append(torch.autograd.is_multithreading_enabled())
        kernel(*arguments)

    kernels.norm_backward = watched
    assert native.supports("norm", draw(1))
    assert set(uses_other_threads) == {False}


def test_every_operation_has_cases_and_one_without_any_is_not_trusted(kernels):
    assert {operation for operation, _ in KERNELS.values()} <= set(selfcheck.CASES)
    with pytest.warns(UserWarning, match="the unknown kernel has no self-check"):
        assert not native.supports("unknown", draw(1))
