"""What the launcher of ranks on one machine tells each of them."""

import os
import stat
from datetime import timedelta
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch

from oslo.distributed import startup
from oslo.training import TrainConfig, job
from oslo.workers import launch
from tests.support.ranks import CONTEXT
from tests.support.training import train_command


def picked_by(rank, size, gpus, folder):
    """The GPU that the rank takes on a machine with so many, and the host that it tells NCCL it is."""
    picked = []
    with (
        mock.patch.dict(os.environ, OMP_NUM_THREADS="1"),
        mock.patch.multiple(torch.cuda, is_available=lambda: True, device_count=lambda: gpus, current_device=int),
        mock.patch.object(torch.cuda, "set_device", picked.append),
        mock.patch.multiple(torch.distributed, is_initialized=bool, init_process_group=mock.DEFAULT),
        mock.patch.object(startup.atexit, "register"),
    ):
        launch.join(rank, size, str(folder))
        return picked[0], os.environ.get("NCCL_HOSTID")


def test_ranks_share_a_gpu_only_if_they_are_told_to_and_have_to(tmp_path, monkeypatch):
    monkeypatch.delenv("OSLO_SHARE_GPUS", raising=False)
    with pytest.raises(ValueError, match="each needs its own"):
        picked_by(0, 2, 1, tmp_path)
    monkeypatch.setenv("OSLO_SHARE_GPUS", "1")
    gpus, hosts = zip(*(picked_by(rank, 4, 2, tmp_path) for rank in range(4)), strict=True)
    assert gpus == (0, 1, 0, 1) and len(set(hosts)) == 4
    assert picked_by(1, 2, 2, tmp_path) == (1, None)


def test_a_runs_timeout_is_that_of_the_default_group(tmp_path, monkeypatch):
    def first_rank_only(function, args, **options):
        function(0, *args)

    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr(launch, "spawn", first_rank_only)
    config = TrainConfig.from_file(train_command(tmp_path)[1], dp_size=2, model_args={"timeout": 7200})
    with mock.patch.object(startup, "start", side_effect=EOFError) as start, pytest.raises(EOFError):
        job.main(config, None)
    assert start.call_args.args[0] == timedelta(hours=2)


def listening(folder):
    torch.distributed.new_group()
    addresses = {one.laddr.ip for one in psutil.Process().net_connections() if one.status == psutil.CONN_LISTEN}
    (folder / os.environ["RANK"]).write_text(" ".join([os.environ["NCCL_SOCKET_IFNAME"], *addresses]))
    torch.distributed.barrier()


def join_where_the_environment_names_the_network(rank, folder):
    os.environ.update(GLOO_SOCKET_IFNAME="cluster0", NCCL_SOCKET_IFNAME="cluster0")
    launch.join(rank, 2, str(folder))
    listening(folder)


def test_ranks_listen_on_loopback_whatever_the_environment_names(tmp_path):
    target = join_where_the_environment_names_the_network
    processes = [CONTEXT.Process(target=target, args=(rank, tmp_path), daemon=True) for rank in range(2)]
    for process in processes:
        process.start()
    for rank, process in enumerate(processes):
        process.join(120)
        assert (tmp_path / str(rank)).read_text() == "lo 127.0.0.1"


@pytest.mark.slow
def test_a_ranks_traceback_is_written_where_no_other_user_can_go(monkeypatch):
    modes = []

    def spawn(*arguments, **options):
        ranks = torch.multiprocessing.spawn(*arguments, **options)
        modes.extend(stat.S_IMODE(Path(path).parent.stat().st_mode) for path in ranks.error_files)
        return ranks

    monkeypatch.setattr(launch, "spawn", spawn)
    with pytest.raises(ChildProcessError, match="ZeroDivisionError"):
        launch.run_on_ranks(1, divmod, 1, 0)
    assert modes == [0o700]
