"""Imports bitsandbytes without the download that its import starts.

On a CPU with bf16 instructions, it fetches a compiled kernel from the Hub and loads it. peft imports it for any LoRA.
"""

import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace

from transformers.utils import ENV_VARS_TRUE_VALUES

from oslo import extras
from oslo.compat.fields import overriding


def import_bitsandbytes_offline() -> None:
    """Call it before anything that may import bitsandbytes. Setting `USE_HUB_KERNELS` asks for the download."""
    is_wanted = os.environ.get("USE_HUB_KERNELS", "").upper() in ENV_VARS_TRUE_VALUES
    if is_wanted or "bitsandbytes" in sys.modules or not all(map(extras.is_installed, ("bitsandbytes", "kernels"))):
        return
    no_kernel = SimpleNamespace(gemm_4bit_forward=None)  # so it uses the one that it ships
    with overriding(importlib.import_module("kernels"), get_kernel=lambda *_, **__: no_kernel):
        importlib.import_module("bitsandbytes")


@contextmanager
def without_bitsandbytes() -> Iterator[None]:
    """In the body it counts as not installed, unless it is loaded already. Its import takes seconds."""
    if "bitsandbytes" in sys.modules:
        yield
        return
    sys.modules["bitsandbytes"] = None  # type: ignore[assignment]  # Python's own mark for a module that is absent
    try:
        yield
    finally:
        del sys.modules["bitsandbytes"]
        if checks := sys.modules.get("peft.import_utils"):
            checks.is_bnb_available.cache_clear()
            checks.is_bnb_4bit_available.cache_clear()
