"""The build's switch and its errors."""

import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import pytest


def build(folder, **environment):
    command = [sys.executable, "setup.py", "build_ext", "--build-lib", folder, "--build-temp", folder]
    options = {"cwd": Path(__file__).parents[1], "env": os.environ | environment, "timeout": 120}
    return subprocess.run(command, capture_output=True, text=True, **options)


def test_a_missing_compiler_names_the_switch(tmp_path):
    result = build(tmp_path, CXX="no-such-compiler", CPP_AVAILABLE="1")
    assert result.returncode and "'no-such-compiler' was not found" in result.stderr
    assert "CPP_AVAILABLE=0" in result.stderr


def test_the_switch_needs_no_compiler(tmp_path):
    assert build(tmp_path, CXX="no-such-compiler", CPP_AVAILABLE="0").returncode == 0
    assert not list(tmp_path.iterdir())


def test_a_misspelt_switch_is_refused(tmp_path):
    assert "CPP_AVAILABLE must be 0 or 1" in build(tmp_path, CPP_AVAILABLE="no").stderr


def fake_nvcc(folder):
    """It notes its arguments and fails. The C++ compiler does nothing."""
    (folder / "bin").mkdir()
    (folder / "bin/nvcc").write_text(f'#!/bin/sh\necho "$@" > "{folder}/arguments"\nexit 1\n')
    (folder / "bin/nvcc").chmod(0o755)
    return {"CUDA_HOME": str(folder), "CXX": "true", "CPP_AVAILABLE": "1", "OSLO_BUILD_CUDA": ""}


@pytest.mark.parametrize(
    ("architectures", "codes"),
    [("", ["sm_80", "sm_90", "compute_90"]), ("8.6;12.0a", ["sm_86", "sm_120a"])],
)
def test_nvcc_is_told_the_architectures_and_its_failure_names_the_switch(tmp_path, architectures, codes):
    result = build(tmp_path, TORCH_CUDA_ARCH_LIST=architectures, **fake_nvcc(tmp_path))
    assert result.returncode and "OSLO_BUILD_CUDA=0" in result.stderr
    assert re.findall(r",code=(\w+)", (tmp_path / "arguments").read_text()) == codes


def test_an_unknown_architecture_is_refused(tmp_path):
    assert "not 'Hopper'" in build(tmp_path, TORCH_CUDA_ARCH_LIST="Hopper", **fake_nvcc(tmp_path)).stderr


def test_a_build_for_this_machine_has_one_instruction_set(tmp_path):
    (tmp_path / "cxx").write_text(f'#!/bin/sh\necho "$@" >> "{tmp_path}/calls"\necho __AVX2__ __FMA__ __AVX512F__\n')
    (tmp_path / "cxx").chmod(0o755)
    build(tmp_path, CXX=str(tmp_path / "cxx"), CPP_AVAILABLE="1", OSLO_BUILD_FOR_HOST="1", OSLO_BUILD_CUDA="0")
    expected = "_cpu_avx2" if platform.machine() == "x86_64" else "_cpu_portable"
    assert set(re.findall(r"OSLO_MODULE=(\w+)", (tmp_path / "calls").read_text())) == {expected}
