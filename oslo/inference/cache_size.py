"""How large the cache is."""

import os
import re
import warnings
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

from oslo.inference.block_manager import blocks_for
from oslo.inference.request import BLOCK_TOKENS

# Of the memory that is free once the model has loaded. A GPU needs the rest for activations; a host has other users,
# and counts weights that are mapped from their file as free.
_GPU_SHARE = 0.8
_HOST_SHARE = 0.25


class CacheLimits(NamedTuple):
    """What the cache must hold, and may. None leaves a limit to the model and to the free memory."""

    max_batch_size: int
    max_context: int | None = None
    max_cache_tokens: int | None = None
    is_encoder_decoder: bool = False  # whose prompt and answer may each be as long as the context


def cache_bytes(device: torch.device) -> int:
    """What the caches on this device may take by default."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return int(_GPU_SHARE * torch.cuda.mem_get_info(device)[0])
    return int(_HOST_SHARE * _free_host_bytes())


def _free_host_bytes() -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with suppress(OSError):
        kibibytes = re.findall(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())
        limits += [1024 * int(number) for number in kibibytes]
    with suppress(OSError, ValueError):  # a container's limit, which is "max" if it has none
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits)


def size_cache(limits: CacheLimits, context: int, affordable: int | None) -> tuple[int, int]:
    """Makes the cache and the context agree, so that any request that is accepted fits in an empty cache.

    Args:
        context: the most tokens of a request so far.
        affordable: the tokens for which every rank has the memory, if that is known.

    Returns:
        The number of blocks, and the context.
    """
    sides = 2 if limits.is_encoder_decoder else 1
    for_one_request = blocks_for(sides * context)
    if limits.max_cache_tokens is not None:
        blocks = limits.max_cache_tokens // BLOCK_TOKENS
    else:
        blocks = limits.max_batch_size * for_one_request
        if affordable is not None:
            blocks = min(blocks, max(affordable // BLOCK_TOKENS, for_one_request if limits.max_context else 1))
    if blocks >= for_one_request:
        return blocks, context

    if limits.max_context is not None:
        needed = for_one_request * BLOCK_TOKENS
        raise ValueError(f"max_context={context} needs a max_cache_tokens of {needed}. Raise one, or lower the other.")
    lowered = blocks * BLOCK_TOKENS // sides
    if limits.max_cache_tokens is None:
        message = f"Free memory limits the context to {lowered} of the model's {context} tokens. See max_cache_tokens."
        warnings.warn(message, stacklevel=1)
    return blocks, lowered
