"""Starts the default process group and picks this rank's device."""

import atexit
import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist

# Left alone, gloo and NCCL listen on the machine's outward address, and ask no one who connects for a password. Each
# group reads these from the environment when it is made. Windows has no such name for its interface.
_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
LOOPBACK = {} if sys.platform == "win32" else dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), _INTERFACE)


def world_size() -> int:
    """How many processes are running, whether or not their group has been started."""
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))


def start(timeout: timedelta, store: dist.Store | None = None) -> torch.device:
    """Joins the other processes, unless the caller already has. Returns the device to compute on."""
    device = _pick_device()
    if not dist.is_initialized():
        backend = dist.get_default_backend_for_device(device)
        if store is None and world_size() == 1:
            store = dist.HashStore()  # one process needs no launcher
            for name, interface in LOOPBACK.items():  # even a group of one listens
                os.environ.setdefault(name, interface)
        rank = int(os.environ.get("RANK", 0))
        dist.init_process_group(backend, timeout=timeout, store=store, rank=rank, world_size=world_size())
        atexit.register(_stop)
    return device


def _pick_device() -> torch.device:
    if dist.is_initialized() and "fake" in dist.get_backend():  # a simulation
        return torch.device("meta")
    # A caller's gloo group means CPUs: gloo cannot send a GPU's tensors from one rank to another.
    if not torch.cuda.is_available() or (dist.is_initialized() and dist.get_backend() == "gloo"):
        return torch.device("cpu")
    index = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
    gpus = torch.cuda.device_count()
    processes = max(index + 1, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    if processes > gpus:
        raise ValueError(
            f"{processes} processes are running on a machine with {gpus} GPUs, and each needs its own. "
            'Start fewer, or set CUDA_VISIBLE_DEVICES="" to run on CPUs.'
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _stop() -> None:
    # After an uncaught exception the peers may be inside a collective, and a clean shutdown would wait for them.
    if dist.is_initialized() and not hasattr(sys, "last_value"):
        dist.destroy_process_group()
