"""A torchrun job across two network namespaces, which reach each other and nothing else."""

import os
import shutil
import subprocess
import sys
from contextlib import ExitStack

import pytest
import torch
import transformers

from tests.support import models
from tests.support.compare import assert_same, weights

NAME = "GPT2LMHeadModel"
ADDRESSES = ["192.0.2.1", "192.0.2.2"]
JOB = """
import torch

import oslo

batch = torch.load("batch.pt")
for source, target, tensor, stages in (("start", "split", 2, 2), ("split", "merged", 1, 4)):
    model = oslo.GPT2LMHeadModel.from_pretrained_with_parallel(
        source, tensor_parallel_size=tensor, pipeline_parallel_size=stages, timeout=120
    )
    oslo.forward_backward(model.fuse().train(), **batch)
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    model.save_pretrained_with_parallel(target, save_with_merging=target == "merged")
"""


def ip(command):
    subprocess.run(["ip", *command.split()], check=True, capture_output=True, timeout=30)


@pytest.fixture
def hosts():
    names = [f"oslo-test-{os.getpid()}-{index}" for index in range(2)]
    with ExitStack() as stack:
        for name in names:
            if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", name]).returncode:
                pytest.skip("Making network namespaces needs root and iproute2.")
            stack.callback(ip, f"netns delete {name}")
        ip(f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
        for name, address in zip(names, ADDRESSES, strict=True):
            for command in (f"address add {address}/24 dev wire", "link set wire up", "link set lo up"):
                ip(f"-n {name} {command}")
        yield names


@pytest.mark.slow
def test_a_job_on_two_hosts_trains_saves_and_reloads(hosts, tmp_path):
    model, batch = models.plain(NAME).train(), models.labelled(NAME)
    model.save_pretrained(tmp_path / "start")
    torch.save(batch, tmp_path / "batch.pt")
    (tmp_path / "job.py").write_text(JOB)
    with ExitStack() as stack:
        launchers = []
        for rank, host in enumerate(hosts):
            command = ["ip", "netns", "exec", host, sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
            command += ["--nproc-per-node=2", f"--node-rank={rank}", f"--master-addr={ADDRESSES[0]}", "job.py"]
            launchers.append(subprocess.Popen(command, cwd=tmp_path, env=os.environ | {"GLOO_SOCKET_IFNAME": "wire"}))
            stack.enter_context(launchers[-1])
            stack.callback(launchers[-1].terminate)
        assert [launcher.wait(240) for launcher in launchers] == [0, 0]

    for _ in range(2):
        model.zero_grad()
        model(**batch).loss.backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert_same([weights(transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "merged"))], weights(model))
