"""How large the cache is."""

import bisect
import os
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import PreTrainedConfig

from oslo.inference.block_manager import pages_for
from oslo.inference.request import PREFILL_TOKENS
from oslo.kernels.paged_attention import PAGE_TOKENS
from oslo.mixers.flat.storage import STATES, WHOLE_CONTEXT

# Of the memory that is free once the model has loaded. A GPU needs the rest for activations; a host has other users,
# and counts weights that are mapped from their file as free.
_GPU_SHARE = 0.8
_HOST_SHARE = 0.25
_SPARE_SNAPSHOTS = 16


class CacheLimits(NamedTuple):
    """What the cache must hold, and may. None leaves a limit to the model and to the free memory."""

    max_batch_size: int
    max_context: int | None = None
    max_cache_tokens: int | None = None
    is_encoder_decoder: bool = False  # whose prompt and answer may each be as long as the context
    prefill_tokens: int | None = None


class CacheNeeds(NamedTuple):
    """What a model keeps for its requests.

    Attributes:
        bytes_per_place: on this rank, of a page for each window and of a slot for states. It names every stage's.
        steps_differ: as in `Storage`.
    """

    bytes_per_place: Mapping[int, int] = {}
    steps_differ: bool = False


class CacheSize(NamedTuple):
    pages: int  # for attention over the whole context
    context: int
    rows: int  # requests that run at once
    slots: int | None = None  # for recurrent states. By default each row has its own, and two snapshots
    prefill_tokens: int = PREFILL_TOKENS

    def places(self, needs: CacheNeeds) -> dict[int, int]:
        """In each pool. A window's has as much again as its rows need, for prefixes that nobody holds."""
        places = {WHOLE_CONTEXT: self.pages}
        for kind in needs.bytes_per_place:
            if kind == STATES:
                places[kind] = self.slots or 3 * self.rows + _SPARE_SNAPSHOTS
            elif kind != WHOLE_CONTEXT and kind < self.context:
                places[kind] = min(self.pages, 2 * self.rows * (1 + pages_for(kind + self.prefill_tokens)))
        return places


class Affordable(NamedTuple):
    """What a rank has the memory for."""

    tokens: int
    slots: int


def affordable(needs: CacheNeeds, size: CacheSize, budget: int) -> Affordable:
    """The most of `size`, whose `pages` do not count, that fits in so many bytes. States get at most half of them."""
    slot_bytes = needs.bytes_per_place.get(STATES, 0)
    slots = size.places(needs).get(STATES, 1)
    if slot_bytes:
        slots = max(1, min(slots, budget // 2 // slot_bytes))

    def is_too_large(pages: int) -> bool:
        places = size._replace(pages=pages, slots=slots).places(needs)
        return sum(cost * places.get(kind, pages) for kind, cost in needs.bytes_per_place.items()) > budget

    most = size.rows * pages_for(2 * size.context)
    return Affordable(PAGE_TOKENS * bisect.bisect_left(range(1, most + 1), True, key=is_too_large), slots)


def fixed_rope_length(config: PreTrainedConfig) -> int | None:
    """The most tokens of a request, if a longer one would change RoPE's frequencies for all that share its call."""
    rope = getattr(config, "rope_parameters", None) or {}
    lengths = []
    for own in (one for one in (rope, *rope.values()) if isinstance(one, dict)):  # some have one for each kind of layer
        if own.get("rope_type") == "longrope" or "long_mscale" in own:
            lengths.append(own.get("original_max_position_embeddings"))
        elif own.get("rope_type") == "dynamic":
            lengths.append(config.max_position_embeddings)
    return min(filter(None, lengths), default=None)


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
        The number of pages, and the context.
    """
    sides = 2 if limits.is_encoder_decoder else 1
    for_one_request = pages_for(sides * context)
    if limits.max_cache_tokens is not None:
        pages = limits.max_cache_tokens // PAGE_TOKENS
    else:
        pages = limits.max_batch_size * for_one_request
        if affordable is not None:
            pages = min(pages, max(affordable // PAGE_TOKENS, for_one_request if limits.max_context else 1))
    if pages >= for_one_request:
        return pages, context

    if limits.max_context is not None:
        needed = for_one_request * PAGE_TOKENS
        raise ValueError(f"max_context={context} needs a max_cache_tokens of {needed}. Raise one, or lower the other.")
    lowered = pages * PAGE_TOKENS // sides
    if limits.max_cache_tokens is None:
        message = f"Free memory limits the context to {lowered} of the model's {context} tokens. See max_cache_tokens."
        warnings.warn(message, stacklevel=1)
    return pages, lowered
