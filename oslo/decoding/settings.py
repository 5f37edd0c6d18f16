"""What all the decoders of one model share."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from oslo.decoding.copies import BFloat16Copy, WeightCopies
from oslo.distributed import shared_memory
from oslo.distributed.axis import Axis
from oslo.fusion.projections import LoraModules
from oslo.kernels import native

_NOT_READY = 0  # a rank's vote, which no plan gives


class RowAdapters:
    """Base of an object whose hooks add a different LoRA adapter to each row. The step does that in their place.

    Attributes:
        numbers: (rows), the number of each row's adapter in the calls that follow. None if no row has one.
    """

    numbers: Tensor | None = None

    @property
    def layers(self) -> Collection[nn.Module]:
        """Those that any of them adapts."""
        raise NotImplementedError

    def of_layer(self, layer: nn.Module) -> Mapping[int, LoraModules]:
        """The layer's adapters, by their numbers."""
        raise NotImplementedError


@dataclass
class DecodingSettings:
    tensor_axis: Axis | None  # None unless there are several tensor ranks
    int8: WeightCopies | None = None
    row_adapters: RowAdapters | None = None
    is_frozen: bool = False  # the model's owner promises not to change it, so a step is not checked again
    bfloat16: WeightCopies = field(default_factory=lambda: WeightCopies(BFloat16Copy))

    @property
    def copies(self) -> WeightCopies | None:
        """Those that a call reads, if it is made now. Under autocast the step rounds fp32 weights once."""
        if self.int8 is not None:
            return self.int8
        is_autocast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") == torch.bfloat16
        return self.bfloat16 if is_autocast else None

    def on_all_ranks(self, is_ready: bool, plan: int = 0) -> bool:
        """Whether every tensor rank is ready, with the same plan. One rank alone may have a hook, for example."""
        if self.tensor_axis is None:
            return is_ready
        channel = shared_memory.channel_of(self.tensor_axis)
        if channel is None:
            self.warn(f"the tensor ranks share no memory in {shared_memory.FOLDER}")
            return False
        vote = plan + 1 if is_ready else _NOT_READY
        return channel.all_agree(vote) and is_ready

    def warn(self, reason: str) -> None:
        """Tells the user why a token does not take the native step."""
        unused = "" if self.int8 is None else ", and without the int8 weights"
        native.warn_of_fallback(f"decoding runs layer by layer{unused}, since {reason}")
