"""Mamba (Gu and Dao, 2023), as in FalconMamba and Jamba. Divided by channel, its own `forward` runs on this rank's.

x, gate = in_proj(hidden_states)
x = silu(convolution(x))                   channel by channel
dt, B, C = x_proj(x)                       a few features, from all the channels: one small all-reduce each way
y = selective_scan(x, dt_proj(dt), B, C)   channel by channel
output = out_proj(y * silu(gate))
"""

from dataclasses import dataclass
from typing import Any, NoReturn, Self

from torch import Tensor, nn

from oslo.compat.fields import overriding
from oslo.compat.mixins import add_mixin
from oslo.distributed.axis import Axis
from oslo.distributed.shard import Partition, split_evenly
from oslo.families.anatomy import Anatomy
from oslo.families.answer import Mismatch
from oslo.families.block import Mixer, Outputs, Share, State
from oslo.families.layers import has_linear, in_features, out_features, parameters_outside

_IN, _INNER, _STEP, _OUT = _LAYERS = ("in_proj", "x_proj", "dt_proj", "out_proj")
_BY_CHANNEL = ("conv1d.weight", "conv1d.bias", "A_log", "D")


@dataclass(frozen=True, kw_only=True)
class Mamba1(Mixer):
    """It is divided only if its other parameters are those of norms of dt, B and C."""

    unit = "channels"
    state = State.WINDOW | State.RECURRENT
    may_stay_whole = True

    @classmethod
    def find(cls, module: Any, path: str, anatomy: Anatomy) -> Self | None:
        if not all(has_linear(module, name) for name in _LAYERS):
            return None
        channels = in_features(module, _OUT)
        conv = getattr(module, "conv1d", None)
        if not isinstance(conv, nn.Conv1d) or conv.groups != channels:
            return None
        widths = (out_features(module, _IN), in_features(module, _INNER), out_features(module, _STEP))
        fits = widths == (2 * channels, channels, channels) and module.get_submodule(_INNER).bias is None
        for name, parameter in parameters_outside(module, _LAYERS):
            fits &= len(parameter) == channels if name in _BY_CHANNEL else name.startswith(("dt_", "b_", "c_"))
        return cls(path=path, count=channels if fits else 0, columns=(_IN, _STEP), row=_OUT, has_one_input=True)

    @property
    def follows_rows(self) -> bool:
        return False

    def derive(self, holder: nn.Module) -> NoReturn:
        raise Mismatch("Mamba-1 has no formula")

    def divide(self, module: Any, axis: Axis) -> Share:
        all_channels = in_features(module, _OUT)
        channels = split_evenly(all_channels, axis.size)[axis.rank]
        gate = range(all_channels + channels.start, all_channels + channels.stop)
        add_mixin(module, MambaChannels)
        vars(module.conv1d).update(dict.fromkeys(("in_channels", "out_channels", "groups"), len(channels)))
        tensors = dict.fromkeys(_BY_CHANNEL, Partition(0, (channels,)))
        tensors[f"{_INNER}.weight"] = Partition(1, (channels,))
        columns = {_IN: Outputs([channels, gate]), _STEP: Outputs([channels])}
        return Share(columns, channels, list(module.modules()), tensors)


class MambaChannels(nn.Module):
    """Mixin for a mixer that computes this rank's channels."""

    name_prefix = ""  # the module keeps the name of its class

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        # In training it would give its layers' weights to one kernel of mamba_ssm, which leaves out their all-reduces.
        with overriding(self, training=False):
            return super().forward(*args, **kwargs)
