"""Makes the int8 weights a model's only ones, for an owner who will neither train, change nor save it."""

import ctypes
from contextlib import suppress

from torch import Tensor, nn
from transformers import PreTrainedModel

from oslo.compat.torch_private import member_tables
from oslo.decoding.block import DecodingBlock
from oslo.decoding.copies import Int8Copy
from oslo.decoding.install import free_copies
from oslo.decoding.step import DecodingStep
from oslo.decoding.uses import BlockInStep
from oslo.fusion.layers import FusedEmbedding, FusedHead
from oslo.kernels.int8 import Int8Weight


def keep_only_int8(model: PreTrainedModel) -> None:
    """Puts an `Int8Weight` in the place of each weight that decoding reads in int8, and of the table of tokens.

    It goes block by block, so the model never takes much more memory than it did.

    Args:
        model: fused with `weights="int8"`.
    """
    free_copies(model)
    for module in model.modules():
        if isinstance(module, DecodingBlock):
            _replace(module, _int8_weights_of(module))
            _return_freed_memory()
    for module in model.modules():  # after a tied table, the head has its weight already
        if isinstance(module, FusedEmbedding | FusedHead) and type(module.weight) is nn.Parameter:
            _replace(model, {module.weight: Int8Weight.of(module.weight, is_transposed=False)})
    _return_freed_memory()


def _int8_weights_of(block: DecodingBlock) -> dict[Tensor, Int8Weight]:
    """The block's step knows which they are: not a router's, for example."""
    settings = block.native_decoder.settings
    assert settings.int8 is not None
    step = DecodingStep([BlockInStep(block)], settings)
    weights = {copy.parameter: copy.values for copy in settings.int8.in_use() if isinstance(copy, Int8Copy)}
    del step
    return weights


def _replace(root: nn.Module, weights: dict[Tensor, Int8Weight]) -> None:
    for module in root.modules():
        _, parameters, _ = member_tables(module)
        parameters.update({name: weights[value] for name, value in parameters.items() if value in weights})


def _return_freed_memory() -> None:
    """glibc keeps freed blocks of up to 32 MB for later."""
    with suppress(AttributeError):  # another C library
        ctypes.CDLL(None).malloc_trim(0)
