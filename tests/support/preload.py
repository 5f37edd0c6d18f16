"""The slow imports, done once in the process that ranks fork from."""

import gc
from contextlib import suppress
from unittest import mock

import deepspeed  # noqa: F401
import peft  # noqa: F401
import torch
import torch._inductor.compile_fx  # which deepspeed.initialize imports
import torch._inductor.lowering
import torch.distributed.fsdp
import torch.distributed.pipelining
import torch.utils.cpp_extension

import oslo.adapters.attach
import oslo.cli
import oslo.integrations.mixin
import oslo.planning.search
import oslo.training.job
import oslo.training.trainer
import oslo.verification.check
from tests.support import models

# peft imports it, if it is installed. On some CPUs it would ask the hub for a kernel, over a connection that every
# rank would then inherit.
with suppress(ImportError), mock.patch("kernels.get_kernel", side_effect=OSError("not in tests")):
    import bitsandbytes  # noqa: F401

for name in models.LANGUAGE_MODELS:
    getattr(oslo, name)
torch.set_num_threads(1)
gc.freeze()  # DeepSpeed collects garbage many times as it starts, and need not look through the imports
