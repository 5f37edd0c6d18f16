"""A branch that adds the embeddings of hashed n-grams to the streams, through a gate and a dilated convolution.

Its own `forward` always runs. Tokens meet in two places, which follow the block's rows: an n-gram has the ids before
its last, and the convolution its earlier inputs. The probes for packing and context ranks check both on a tiny model.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch.nn.functional as F
from torch import Tensor, nn

from oslo.compat.mixins import add_mixin
from oslo.compat.short_conv import ReplacesShortConv, has_short_conv
from oslo.families.anatomy import Anatomy
from oslo.families.assumptions import Derived, argument_names
from oslo.families.block import Mixer, State
from oslo.families.derivation.recall import foreign_part
from oslo.families.formula import MixerFormula
from oslo.mixers.heads import Heads, deal_evenly
from oslo.mixers.rows import DOCUMENT_KEYWORDS, PLAIN_ROWS, Rows, current_rows
from oslo.mixers.spans import places_in_documents

_EMBEDDING = "ple_embedding"


@dataclass(frozen=True, kw_only=True)
class NgramFormula(MixerFormula):
    """Says only how a block calls the module."""

    @property
    def takes_mask(self) -> bool:
        return False


@dataclass(frozen=True, kw_only=True)
class NgramInput(Mixer):
    """Tensor ranks split its linear layers one by one."""

    state = State.WINDOW

    @classmethod
    def find(cls, module: nn.Module, path: str, anatomy: Anatomy) -> Self | None:
        if not (has_short_conv(module) and hasattr(getattr(module, _EMBEDDING, None), "context_len")):
            return None
        return cls(path=path) if isinstance(module, GatesOverRows) or not foreign_part(module) else None

    def derive(self, holder: nn.Module) -> Derived[NgramFormula]:
        return Derived(NgramFormula(cache_layer=None))

    def follow_rows(self, module: nn.Module) -> None:
        add_mixin(module, GatesOverRows, argument_names=argument_names(module))
        add_mixin(module.get_submodule(_EMBEDDING), NgramsOverRows)


class NgramsOverRows(nn.Module):
    """Mixin for the embedding. It is given the few ids before this rank's too, and the numbers of their documents."""

    context_len: int

    def forward(self, input_ids: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        rows = current_rows()
        if rows is PLAIN_ROWS:
            return super().forward(input_ids, *args, **kwargs)
        ids = rows.whole(input_ids)
        own = rows.own_tokens(ids.shape[1])
        read = slice(max(own.start - self.context_len, 0), own.stop)
        kwargs["seq_idx"] = None if rows.starts is None else rows.starts.cumsum(1)[:, read]
        return super().forward(ids[:, read], *args, **kwargs)[:, -len(own) :]


class GatesOverRows(ReplacesShortConv):
    """Mixin for the module itself."""

    argument_names: tuple[str, ...]  # of its own `forward`
    conv1d: nn.Conv1d

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        arguments = dict(zip(self.argument_names, args, strict=False), **kwargs)
        rows = current_rows()
        if rows.is_token is not None:  # on context ranks the model has no mask by which to do this
            is_token = arguments["conv_mask"] = rows.is_token[:, rows.own]
            padding = self.get_submodule(_EMBEDDING).eos_token_id
            arguments["input_ids"] = arguments["input_ids"].where(is_token, padding)
        return super().forward(**{name: value for name, value in arguments.items() if name not in DOCUMENT_KEYWORDS})

    def convolve(self, x: Tensor, own_code: Callable[[], Tensor]) -> Tensor:
        rows = current_rows()
        if rows is PLAIN_ROWS:
            return own_code()
        conv, channels = self.conv1d, x.shape[-1]

        def compute(own: Heads, whole: Tensor) -> Tensor:
            mine = slice(own.heads.start, own.heads.stop)
            inputs = whole[..., 0].to(conv.weight.dtype)
            places = places_in_documents(Rows(rows.starts), len(inputs), inputs.shape[1], x.device)[..., None]
            *earlier, last = conv.weight[mine, 0].unbind(-1)
            y = inputs * last if conv.bias is None else inputs * last + conv.bias[mine]
            for tap, weight in enumerate(reversed(earlier), start=1):
                reach = tap * conv.dilation[0]
                y = y.addcmul(F.pad(inputs, (0, 0, reach, 0))[:, :-reach].where(places >= reach, 0), weight)
            return F.silu(y).to(x.dtype)[..., None]

        return rows.mix(compute, deal_evenly(channels, 1, rows.ranks), [x[..., None]], [])[..., 0]
