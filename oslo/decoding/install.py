"""The pass that follows `fuse`: gives each block that is fused whole, and the model, a decoder."""

from typing import Literal, get_args

from torch import nn
from transformers import PreTrainedModel

from oslo.compat.mixins import add_mixin
from oslo.decoding.block import BlockDecoder, DecodingBlock
from oslo.decoding.copies import Int8Copy, WeightCopies
from oslo.decoding.model import ModelDecoder
from oslo.decoding.reading.block import beyond_the_step
from oslo.decoding.reading.layers import Unsupported
from oslo.decoding.settings import DecodingSettings
from oslo.decoding.step import DecodingStep
from oslo.decoding.uses import BlockInStep
from oslo.distributed.mesh import Mesh
from oslo.families.anatomy import Anatomy
from oslo.fusion.block import FusedBlock
from oslo.kernels import native

Weights = Literal["int8"]


def check_weights(weights: object) -> None:
    if weights is not None and weights not in get_args(Weights):
        raise ValueError(f'weights must be "int8" or None, not {weights!r}.')


def install_decoder(anatomy: Anatomy, mesh: Mesh | None, weights: Weights | None) -> ModelDecoder | None:
    """Returns the model's decoder, or None if no block can take the native step.

    Raises:
        ValueError: if int8 weights are asked for and would not be used.
    """
    model = anatomy.model
    whole = [block for block in anatomy.local_blocks if isinstance(block, FusedBlock)]
    blocks = [block for block in whole if beyond_the_step(block) is None]
    reason = _why_not(anatomy, mesh)
    if reason is None and not blocks:
        reason = beyond_the_step(whole[0]) if whole else "none of its blocks is fused whole"
    if reason is not None:
        if weights is not None:
            raise _refusal(model, reason)
        return None

    tensor_axis = mesh.tensor if mesh is not None and mesh.tensor.size > 1 else None
    settings = DecodingSettings(tensor_axis)
    for block in blocks:
        add_mixin(block, DecodingBlock, native_decoder=BlockDecoder(block, settings))
    if weights is not None:
        for local_block in anatomy.local_blocks:
            _require_step(model, local_block, settings)
        settings.int8 = WeightCopies(Int8Copy)
    (stack,) = anatomy.stacks
    return ModelDecoder(stack, settings)


def remove_decoders(model: nn.Module) -> None:
    """Drops what `install_decoder` has left on the modules, and with that any int8 copies."""
    vars(model).pop("_decoder", None)
    for module in model.modules():
        vars(module).pop("native_decoder", None)


def free_copies(model: nn.Module) -> None:
    """Frees the copies of the weights that decoding has made, as before a training pass. A token makes them again."""
    for module in model.modules():
        for name in ("_decoder", "native_decoder"):
            if (decoder := vars(module).get(name)) is not None:
                decoder.forget_step()


def weights_of(model: nn.Module) -> Weights | None:
    """What `fuse` was given."""
    decoder: ModelDecoder | None = vars(model).get("_decoder")
    return "int8" if decoder is not None and decoder.settings.int8 is not None else None


def _why_not(anatomy: Anatomy, mesh: Mesh | None) -> str | None:
    model = anatomy.model
    if len(anatomy.stacks) != 1 or model.config.is_encoder_decoder or not model.can_generate():
        return "it is not a decoder-only language model"
    if native.library("cpu") is None:
        return "oslo was installed without native kernels"
    if mesh is not None and mesh.expert.size > 1:
        return "it has expert ranks"
    return None


def _require_step(model: PreTrainedModel, block: nn.Module, settings: DecodingSettings) -> None:
    try:
        DecodingStep([BlockInStep(block)], settings)
    except Unsupported as reason:
        raise _refusal(model, str(reason)) from None


def _refusal(model: PreTrainedModel, reason: str) -> ValueError:
    return ValueError(
        f'weights="int8" is for the native decoding step on a CPU, which {type(model).__name__} cannot take: '
        f"{reason}. Leave it out."
    )
