"""The slow imports, done once in the process that ranks fork from."""

import gc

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
import oslo.planning.search
import oslo.trainers.mixin
import oslo.training.job
import oslo.training.trainer
import oslo.verification.trial
from tests.support import models

for name in models.LANGUAGE_MODELS:
    getattr(oslo, name)
torch.set_num_threads(1)
gc.freeze()  # DeepSpeed collects garbage many times as it starts, and need not look through the imports
