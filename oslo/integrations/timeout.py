"""`ddp_timeout`, which accelerate applies only to a process group that it starts itself."""

from datetime import timedelta

import torch.distributed as dist
from transformers import TrainingArguments

from oslo.distributed.layout import Layout
from oslo.distributed.mesh import Mesh


def apply_timeout(args: TrainingArguments, mesh: Mesh) -> None:
    """Sets it on the groups of the mesh, and on the default one. Its default yields to a `timeout` from loading."""
    was_given_at_loading = mesh.timeout.total_seconds() != Layout.timeout
    if args.ddp_timeout == TrainingArguments.ddp_timeout and was_given_at_loading:
        return
    if not args.ddp_timeout > 0:
        raise ValueError(f"ddp_timeout must be a positive number of seconds, not {args.ddp_timeout!r}.")
    timeout = timedelta(seconds=args.ddp_timeout)
    mesh.set_timeout(timeout)
    assert dist.group.WORLD is not None
    dist.group.WORLD.set_timeout(timeout)
