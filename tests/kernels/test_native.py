import os
import shutil
import warnings
from unittest import mock

import pytest
import torch

from oslo.kernels import native
from oslo.kernels.norm import Norm, normalize, normalize_reference
from tests.kernels.harness import draw

CPU_ONLY = {"DecodeStep", "Int8Matrix", "RowDigests", "Channel", "decode", "hold_same_items"}
CPU_ONLY |= {"matmul", "matvec", "grouped_matmul", "grouped_outer", "widen_four_bits"}
CPU_ONLY |= {"attention_forward", "attention_backward", "int8_rows", "int8_matmul", "reserve_noise", "sample"}
RECURRENT = ("delta_rule", "selective_scan", "gated_norm")
CPU_ONLY |= {f"{operation}_{direction}" for operation in RECURRENT for direction in ("forward", "backward")}


@pytest.mark.parametrize(
    ("capability", "has_bf16", "builds"),
    [
        ("AVX512", True, ["avx512_bf16", "avx512", "avx2", "portable"]),
        ("AVX512", False, ["avx512", "avx2", "portable"]),
        ("AVX2", True, ["avx2", "portable"]),
        ("SVE256", False, ["portable"]),
    ],
)
def test_a_cpu_gets_only_builds_that_it_can_run(capability, has_bf16, builds):
    with (
        mock.patch("torch.backends.cpu.get_cpu_capability", return_value=capability),
        mock.patch("torch.cpu.get_capabilities", return_value={"avx512_bf16": has_bf16}),
        mock.patch("importlib.util.find_spec", return_value=True),
    ):
        assert native.usable_builds() == builds


def test_the_cuda_kernels_are_built_wherever_there_is_nvcc():
    if shutil.which("nvcc") and os.environ.get("OSLO_BUILD_CUDA") != "0":
        kernels = {name for name in dir(native.library("cpu")) if not name.startswith(("_", "is_"))}
        assert kernels - set(dir(native.library("cuda"))) == CPU_ONLY
    with mock.patch.object(native, "library", {"cpu": object(), "cuda": None}.get):
        assert "nvcc" in native.describe(torch.device("cuda"))


def test_tensors_on_two_devices_never_reach_a_kernel(launches):
    with pytest.raises(RuntimeError, match="on one device"):
        normalize(draw(3, 8), Norm(torch.empty(8, device="meta"), None, 1e-5, False))
    assert not launches


def test_a_dtype_without_a_kernel_uses_the_reference_and_warns_once(launches):
    x, norm = draw(3, 8, dtype=torch.float64), Norm(draw(8, dtype=torch.float64), None, 1e-5, False)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert torch.equal(normalize(x, norm), normalize_reference(x, norm))
    assert ["float64" in str(warning.message) for warning in caught] == [True]
    assert not launches
