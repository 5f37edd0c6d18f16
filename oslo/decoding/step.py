"""The native step for a run of consecutive blocks, and perhaps the head after them."""

import operator
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn
from transformers import Cache

from oslo.compat.mixins import original_classes
from oslo.compat.torch_private import viewed
from oslo.decoding import layout
from oslo.decoding.cache import CacheAccess
from oslo.decoding.flat import FlatAccess
from oslo.decoding.reading.block import BlockReader, HeadParts, classes_inside
from oslo.decoding.reading.layers import DROPS_OUT, Unsupported
from oslo.decoding.settings import DecodingSettings
from oslo.decoding.uses import BlockInStep, Room
from oslo.decoding.watch import Watch, may_reach_model
from oslo.distributed import shared_memory
from oslo.fusion.base import Fused
from oslo.kernels import native
from oslo.mixers.attention.fused import FusedSoftmax
from oslo.mixers.flat.cache import FlatCache, FlatMask
from oslo.nested import tensors_in

_HOOKED = Unsupported("a module inside a block has a hook")

Root = TypeVar("Root", bound=nn.Module)  # a block, or a model


class DecodingStep:
    """Has the addresses of the weights as they are now. It may run for as long as a `Watch` sees no change.

    It holds the tensors, and while it runs their memory too. In between, `model.to(...)` is free to give that back.

    Attributes:
        dtype: of the blocks' weights.
        key_uses: of the attention branches, in order.
        state_uses: of the recurrences.

    Raises:
        Unsupported: if it cannot compute the blocks.
    """

    is_whole_pass = False  # it has all the blocks that this rank runs in a call of the model

    def __init__(
        self, members: Sequence[BlockInStep], settings: DecodingSettings, head: HeadParts | None = None
    ) -> None:
        self._settings = settings
        self._library = native.required_library("cpu")
        self.row_adapters = settings.row_adapters
        reader = BlockReader(settings)
        for member in members:
            _require_same_classes(member.block)
        blocks = [reader.block(member.block) for member in members]
        self.head = None if head is None else reader.head(head)
        self._weights = reader.layers.weights
        owners = [tensor if (whole := viewed(tensor)) is None else whole for tensor in tensors_in([blocks, self.head])]
        self._tensors = list(dict.fromkeys(owners))
        self._storages = [weakref.ref(tensor.untyped_storage()) for tensor in self._tensors]

        assert reader.layers.dtype is not None
        self.dtype = reader.layers.dtype
        self.key_uses, self.state_uses = reader.key_uses, reader.state_uses
        self.cache = CacheAccess(members, self.key_uses, self.state_uses, self.dtype)
        self.flat = FlatAccess(members, self.key_uses, self.state_uses, self.is_whole_pass)
        try:
            self._native = self._library.DecodeStep(blocks, self.head, _input_width(blocks[0].branches[0].body))
        except (TypeError, ValueError) as error:  # a dtype, a shape or a stride
            raise Unsupported.of(error) from None

    def is_current(self) -> bool:
        """Whether its copies are of the weights' present values. Only if the `Watch` sees no change."""
        return self._library is native.library("cpu") and self.follows_settings() and self._weights.are_current()

    def follows_settings(self) -> bool:
        """Whether it has the adapters and the kind of weights that a call is to read now."""
        return self.row_adapters is self._settings.row_adapters and self._weights.copies is self._settings.copies

    def takes(self, cache: Cache, rows: int) -> bool:
        """Whether `room` can be called, for a cache of so many sequences. It changes nothing."""
        return self.cache.takes(cache, rows, () if self.row_adapters is None else self.row_adapters.layers)

    def room(self, cache: Cache, tokens: int = 1) -> Room:
        """Room in the cache for so many tokens of each sequence. The weights' memory lasts for as long as it does."""
        return self.cache.room(cache, tokens, self._memory())

    def flat_room(self, cache: FlatCache, mask_of: Callable[[int], FlatMask]) -> Room:
        """The same for a flat batch. `mask_of` is given a block's place among the step's."""
        return self.flat.room(cache, mask_of, self._memory())

    def _memory(self) -> Sequence[object]:
        storages = list(map(operator.call, self._storages))
        if None in storages:
            raise RuntimeError("A weight was replaced while the model was decoding.")
        return storages

    def call(
        self,
        room: Room,
        x: Tensor,
        mask: Tensor | None,
        tables: Sequence[tuple[Tensor, Tensor]],
        factors: Tensor | None = None,
    ) -> layout.NativeCall:
        """The arguments for a flat batch, or for the first token that the room has not seen."""
        return layout.NativeCall(
            x=x.contiguous(),
            tables=tables,
            adapters=None if self.row_adapters is None else self.row_adapters.numbers,
            factors=factors,
            wanted=None,
            is_autocast=torch.is_autocast_enabled("cpu"),
            flat=room.flat,
            mask=mask,
            first_masked=0,
            seen=room.past + 1,
            step=0,
        )

    def run(
        self,
        room: Room,
        call: layout.NativeCall,
        hidden: Tensor | None = None,
        logits: Tensor | None = None,
        tokens: Tensor | None = None,
    ) -> None:
        """Writes the new keys, values and states into the room, and the outputs that are given.

        Args:
            hidden: shaped as `call.x`, after the last block.
            logits: (..., this rank's tokens).
            tokens: (rows), those of the largest logits over all ranks.

        Raises:
            ValueError: having done nothing, if a tensor does not fit.
        """
        axis = self._settings.tensor_axis
        channel = None if axis is None else shared_memory.channel_of(axis)
        address = 0 if channel is None else channel.address()
        self._library.decode(self._native, room.contexts, call, address, hidden, logits, tokens)
        native.launched.add("decode")


class Decoder(Generic[Root]):
    """Keeps a module's step up to date. The module keeps the decoder, and is passed to its methods."""

    def __init__(self, settings: DecodingSettings) -> None:
        self.settings = settings
        self._watch: Watch | None = None
        self._step: DecodingStep | Unsupported | None = None  # None until the module is seen without hooks

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_watch": None, "_step": None}

    def current_step(self, module: Root) -> DecodingStep | None:
        """The step for the module as it is now, or None if the module's own code has to run."""
        step = self._refreshed(module)
        if isinstance(step, DecodingStep):
            return step
        self._decline(step)
        return None

    def forget_step(self) -> None:
        """Frees the step, and the copies of weights that no other uses."""
        self._step = None

    def _refreshed(self, module: Root) -> DecodingStep | Unsupported:
        step, settings = self._step, self.settings
        if settings.is_frozen and isinstance(step, DecodingStep) and step.follows_settings():
            return step
        if native.required_library("cpu").is_cuda:
            return Unsupported("there is no kernel for it on this device")
        watch = self._watch
        if watch is not None and watch.has_hooks(settings) and watch.has_same_modules():
            return _HOOKED
        earlier = step  # which keeps its copies of the weights for a new step
        is_same_module = watch is not None and watch.has_same_objects(module) and watch.has_same_constants()
        if not is_same_module:
            self._forget_findings()
        if watch is None or not (is_same_module and watch.has_same_tensors()):
            step = self._step = None
            self._watch = Watch(module)
            if self._watch.has_hooks(settings):
                return _HOOKED
        if step is None or (isinstance(step, DecodingStep) and not step.is_current()):
            step = self._step = self._step_or_reason(module)
        del earlier
        return step

    def may_be_changed_by(self, callbacks: Iterable[object]) -> bool:
        """Whether these could change the module that `current_step` was last given, or look into a cache."""
        return self._watch is None or may_reach_model(callbacks, self._watch.covers)

    def _step_or_reason(self, module: Root) -> DecodingStep | Unsupported:
        try:
            _require_idle(module)
            return self._make_step(module)
        except Unsupported as reason:
            return Unsupported(*reason.args)  # without the traceback, which holds the module

    def _make_step(self, module: Root) -> DecodingStep:
        raise NotImplementedError

    def _forget_findings(self) -> None:
        """Drops what is kept from one step to the next while only parameters move, as FSDP2 moves them."""

    def _decline(self, reason: Unsupported) -> None:
        """By default no warning is due: where a model has no step, each block tries by itself."""


def is_decoding_mode() -> bool:
    """Whether nothing records the operations of this thread, or changes them but to multiply in bf16."""
    if torch.is_grad_enabled() or torch.compiler.is_compiling():
        return False
    return not torch.is_autocast_enabled("cpu") or torch.get_autocast_dtype("cpu") == torch.bfloat16


def _require_idle(root: nn.Module) -> None:
    """Raises if a module inside is in a state in which it has to be called, hooks aside."""
    for module in root.modules():
        if isinstance(module, nn.Dropout) and module.training and module.p:
            raise Unsupported(DROPS_OUT)
        if module is not root and "forward" in vars(module):
            raise Unsupported(f"the forward of one {type(module).__name__} is patched")
        if isinstance(module, FusedSoftmax) and module.implementation() not in ("sdpa", "eager"):
            raise Unsupported(f"attention is left to {module.implementation()}")
        if isinstance(module, Fused) and "assumptions" in vars(module):
            name = module.assumptions.cls.__name__
            if original_classes(type(module))[0] is not module.assumptions.cls:
                raise Unsupported(f"a {name} has had its class changed since fuse()")
            if change := module.change_since_fusing():
                raise Unsupported(f"a {name} {change}")


def _require_same_classes(block: nn.Module) -> None:
    decoder = vars(block).get("native_decoder")
    if decoder is None:
        raise Unsupported(f"{type(block).__name__} is not fused whole")
    if classes_inside(block) != decoder.classes:
        raise Unsupported(f"a module in a {type(block).__name__} was replaced after fuse()")


def _input_width(body: layout.NativeBody) -> int:
    if isinstance(body, layout.NativeMixture):
        return body.router.scores.weight.shape[1]
    return (body.columns if isinstance(body, layout.NativeMlp) else body.inputs)[0].weight.shape[1]
