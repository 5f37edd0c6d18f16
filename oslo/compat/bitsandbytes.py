"""Imports bitsandbytes without the download that its import starts.

On a CPU with bf16 instructions, it fetches a compiled kernel from the Hub and loads it. peft imports it for any LoRA.
"""

import importlib
import os
import sys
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
