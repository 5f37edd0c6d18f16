"""The key-value store through which a job's processes have met."""

import torch.distributed as dist


def job_store() -> dist.Store:
    """For a process whose default group has been started."""
    return dist.distributed_c10d._get_default_store()
