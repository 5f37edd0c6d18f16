"""New tokens through one block in a native call, for when transformers' own `forward` has to call the blocks."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache

from oslo.compat.transformers_private import captured_outputs
from oslo.decoding.copies import doubt_copies
from oslo.decoding.flat import answers_in, is_for_step
from oslo.decoding.reading.block import attentions_of, classes_inside, has_recurrence, rotary_of, takes_factor
from oslo.decoding.reading.layers import Unsupported
from oslo.decoding.settings import DecodingSettings
from oslo.decoding.step import Decoder, DecodingStep, is_decoding_mode
from oslo.decoding.uses import BlockInStep
from oslo.families.assumptions import FACTOR_ARGUMENT
from oslo.families.formula import member
from oslo.fusion.base import Arguments, Fused, cache_in
from oslo.fusion.block import FusedBlock
from oslo.kernels import native
from oslo.mixers.flat.cache import FlatCache
from oslo.mixers.rows import DOCUMENT_KEYWORDS

# The block that stores them gives the warning. This one may also get just the last token of a prompt.
_READS_KEYS = "it reads another block's keys"


class BlockDecoder(Decoder[FusedBlock]):
    """A block keeps it as `native_decoder`.

    Attributes:
        classes: of the modules in the block, by path, when its formula was found.
    """

    def __init__(self, block: nn.Module, settings: DecodingSettings) -> None:
        super().__init__(settings)
        self.classes = classes_inside(block)
        self._attention_paths = [attention.path for attention in attentions_of(block)]
        self._rotary = rotary_of(block)
        self._has_recurrence = has_recurrence(block)
        self._takes_factor = takes_factor(block)

    def _make_step(self, block: FusedBlock) -> DecodingStep:
        step = DecodingStep([BlockInStep(block)], self.settings)
        if any(use.layer is None for use in step.key_uses):
            raise Unsupported(_READS_KEYS)
        if any(use.shared_as is not None for use in step.key_uses):
            raise Unsupported("blocks share their keys, and are called one by one")
        return step

    def _decline(self, reason: Unsupported) -> None:
        if str(reason) != _READS_KEYS:
            self.settings.warn(str(reason))

    def try_decode(self, block: FusedBlock, arguments: Arguments) -> Tensor | None:
        """The block's hidden states, or None if the native step does not cover this call."""
        x = arguments[block.argument_names[0]]
        cache = cache_in(arguments)
        if cache is None or x.ndim != 3 or not is_for_step(cache, x):
            return None
        if not x.is_cpu:
            if self.settings.int8 is not None:
                self.settings.warn("the model is not on the CPU")
            return None
        if not native.supports("matmul", x):
            return None
        mask = arguments.get("attention_mask") if self._attention_paths else None
        step = self.current_step(block) if self._is_plain_call(block, arguments) else None
        is_ready = step is not None and self._takes(step, cache, x, mask)
        if not self.settings.on_all_ranks(is_ready) or step is None:
            return None

        factors = arguments[FACTOR_ARGUMENT].flatten(0, 1)[:, None] if self._takes_factor else None
        if isinstance(cache, FlatCache):
            room = step.flat_room(cache, lambda _: arguments["attention_mask"])
            mask = None
        else:
            room = step.room(cache)
        first_masked = 0 if mask is None else room.past + 1 - mask.shape[3]  # a window's mask is as short as its cache
        call = step.call(room, x, mask, self._tables(arguments), factors)._replace(first_masked=first_masked)
        y = torch.empty_like(call.x)
        try:
            step.run(room, call, hidden=y)
        except (TypeError, ValueError) as error:
            self._decline(Unsupported.of(error))
            return None
        room.advance(1)
        return y

    def _takes(self, step: DecodingStep, cache: Cache, x: Tensor, mask: object) -> bool:
        if x.dtype != step.dtype and not torch.is_autocast_enabled("cpu"):
            return False
        if isinstance(cache, FlatCache):
            if step.flat.takes(cache, lambda _: mask):
                return True
            self.settings.warn("some rows add an adapter to the layer that expands the latents, or that has a bias")
            return False
        if step.takes(cache, len(x)):
            return _fits(mask, step.cache.past(cache) + 1)
        if type(cache) is not DynamicCache:
            self.settings.warn(f"the cache is a {type(cache).__name__}")
        elif step.cache.past(cache):
            self.settings.warn("a layer of the cache cannot be written in place")
        return False

    def _is_plain_call(self, block: FusedBlock, arguments: Arguments) -> bool:
        """Whether the call wants nothing from inside the block, and gives it nothing that its formula leaves out."""
        if arguments.get("output_attentions") or captured_outputs() - {"hidden_states"}:
            return False
        unknown = block.derived.unknown_arguments
        for path in self._attention_paths:
            unknown += getattr(member(block, path), "derived", block.derived).unknown_arguments
        if self._has_recurrence:
            unknown += DOCUMENT_KEYWORDS
            if not self._attention_paths:  # a mask then marks padding
                unknown += ("attention_mask",)
        if any(arguments.get(name) is not None for name in unknown):
            return False
        if self._takes_factor and arguments.get(FACTOR_ARGUMENT) is None:
            return False
        return self._rotary is None or self._rotary.is_optional or arguments.get("position_embeddings") is not None

    def _tables(self, arguments: Arguments) -> list[tuple[Tensor, Tensor]]:
        """RoPE's cosines and sines, if the block takes them."""
        if self._rotary is None or arguments.get("position_embeddings") is None:
            return []
        first, second = arguments["position_embeddings"]
        return [(second, first) if self._rotary.has_sin_first else (first, second)]


class DecodingBlock(Fused):
    """Mixin for a `FusedBlock`."""

    name_prefix = ""  # FSDP and accelerate find blocks by their class's name
    native_decoder: BlockDecoder

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        assert isinstance(self, FusedBlock)
        if torch.compiler.is_compiling():
            return super().forward(*args, **kwargs)
        copies = self.native_decoder.settings.copies
        if copies is None and not is_decoding_mode():
            return super().forward(*args, **kwargs)
        arguments = dict(zip(self.argument_names, args, strict=False), **kwargs)
        if copies is not None:
            cache = cache_in(arguments)
            if cache is not None and is_for_step(cache, arguments[self.argument_names[0]]) and is_decoding_mode():
                copies.note_token(answers_in(cache))
            else:
                doubt_copies()
        if is_decoding_mode():
            y = self.native_decoder.try_decode(self, arguments)
            if y is not None:
                return self.returned(y)
        return super().forward(*args, **kwargs)


def _fits(mask: object, seen: int) -> bool:
    return mask is None or (type(mask) is Tensor and mask.is_cpu and mask.ndim == 4 and mask.shape[3] <= seen)
