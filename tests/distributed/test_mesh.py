from unittest import mock

import pytest
import torch
import torch.distributed as dist

from oslo.distributed.axis import DEFAULT_TIMEOUT, ProcessGroups
from oslo.distributed.collectives import failing_together
from oslo.distributed.layout import Layout
from tests.support.compare import error_from


def places(tensor_size, pipeline_size):
    mpu = Layout(tensor_size, pipeline_size).mesh()
    found = {"ends": (mpu.is_pipeline_first_stage(), mpu.is_pipeline_last_stage())}
    for kind in ("tensor", "pipeline", "data", "model"):
        group, rank, size = (getattr(mpu, f"get_{kind}_parallel_{what}")() for what in ("group", "rank", "world_size"))
        assert (rank, size) == (dist.get_rank(group), dist.get_world_size(group))
        found[kind] = dist.get_process_group_ranks(group)
    return found


def test_tensor_ranks_are_neighbours_and_the_rest_are_replicas(ranks):
    expected = {"tensor": [2, 3], "pipeline": [1, 3], "data": [3], "model": [0, 1, 2, 3], "ends": (False, True)}
    assert ranks.run(4, places, 2, 2)[3] == expected
    expected = {"tensor": [1], "pipeline": [1, 3], "data": [0, 1], "model": [1, 3], "ends": (True, False)}
    assert ranks.run(4, places, 1, 2)[1] == expected


def fail_on_rank_one():
    with failing_together(Layout().mesh().world):
        if dist.get_rank() == 1:
            raise FileNotFoundError("no such folder")


def test_one_ranks_error_reaches_them_all(ranks):
    errors = ranks.run(2, error_from, fail_on_rank_one)
    assert errors == ["FileNotFoundError: On rank 1: no such folder", "FileNotFoundError: no such folder"]


def named_axes():
    mpu = Layout(2, 1).mesh()
    return mpu.device_mesh.mesh_dim_names, mpu.device_mesh["data"].mesh.tolist(), mpu.tensor.group is mpu.model.group


def test_the_device_mesh_has_named_axes_and_equal_axes_share_a_group(ranks):
    assert ranks.run(4, named_axes)[1] == (("pipeline", "data", "context", "tensor"), [1, 3], True)


@pytest.mark.parametrize(("default", "new"), [("cuda:nccl", "cpu:gloo,cuda:nccl"), ("cpu:gloo,cuda:gloo", None)])
def test_groups_on_gpus_also_get_gloo_for_the_hosts_tensors(default, new):
    with (
        mock.patch.object(dist, "get_backend_config", return_value=default),
        mock.patch.object(dist, "get_rank", return_value=5),
        mock.patch.object(dist, "new_group") as new_group,
    ):
        ProcessGroups(torch.device("cuda", 0), DEFAULT_TIMEOUT).axis_if_member(torch.tensor([[0, 1]]), (1,))
    assert new_group.call_args.kwargs["backend"] == new
