"""Keeps tensor ranks on one random stream in a block that seeds torch itself.

A reversible block takes a new seed from the system before each branch, and sets it again to replay that branch. Ranks
would then draw different dropout masks and hashes for the same hidden states.
"""

from functools import partial

import torch
from torch import nn

from oslo.compat import source
from oslo.distributed.axis import Axis
from oslo.distributed.collectives import all_gather_objects


def share_seeds(block: nn.Module, axis: Axis) -> None:
    """Makes each child of such a block start from the first rank's seed. Other blocks stay as they are."""
    if "manual_seed" in source.names(block):
        for child in block.children():
            child.register_forward_pre_hook(partial(_take_first_seed, axis))


def _take_first_seed(axis: Axis, module: nn.Module, args: object) -> None:
    if module.training:
        torch.manual_seed(all_gather_objects(torch.initial_seed(), axis)[0])
