"""Multi-head latent attention.

    q = up(norm(down(x))), or one layer
    latent, shared_key = down(x)        the shared key is every head's RoPE part
    k, v = expand_kv(norm(latent), shared_key)

The latents are whole on every tensor rank, and so is their cache. Megatron's f stands where a latent meets the heads:
at the two layers that expand them, and at the shared key.
"""

from dataclasses import dataclass
from typing import Any, NoReturn, Self

from torch import Tensor, nn

from oslo.compat.mixins import add_mixin
from oslo.distributed.axis import Axis
from oslo.distributed.collectives import sum_gradients
from oslo.distributed.shard import split_evenly
from oslo.families.anatomy import Anatomy
from oslo.families.answer import Mismatch
from oslo.families.block import Mixer, Outputs, Share, State
from oslo.families.layers import has_linear, in_features, out_features
from oslo.kernels.attention_interface import route_to_entry
from oslo.mixers.heads import scaled

_QUERY_UP = ("q_b_proj", "q_proj")
_KV_UP = "kv_b_proj"
_OUT = "o_proj"
_BEFORE_THE_HEADS = ("q_a_proj", "q_a_layernorm", "kv_a_proj_with_mqa", "kv_a_layernorm")


@dataclass(frozen=True, kw_only=True)
class LatentAttention(Mixer):
    """It is divided only if it has no other parameter, such as an indexer's, which might mix the heads."""

    unit = "attention heads"
    state = State.BY_TOKEN
    may_stay_whole = True

    @classmethod
    def find(cls, module: Any, path: str, anatomy: Anatomy) -> Self | None:
        query = next((name for name in _QUERY_UP if has_linear(module, name)), None)
        has_layers = has_linear(module, _KV_UP) and has_linear(module, _OUT)
        if query is None or not has_layers or not hasattr(module, "expand_kv") or not hasattr(module, "num_heads"):
            return None
        owners = {name.partition(".")[0] for name, _ in module.named_parameters()}
        queries, values = out_features(module, query), in_features(module, _OUT)
        has_whole_heads = all(
            width % module.num_heads == 0 for width in (queries, values, out_features(module, _KV_UP))
        )
        count = module.num_heads if has_whole_heads and owners <= {query, _KV_UP, _OUT, *_BEFORE_THE_HEADS} else 0
        return cls(path=path, count=count, columns=(query, _KV_UP), row=_OUT, flops_per_key=2 * (queries + values))

    def derive(self, holder: nn.Module) -> NoReturn:
        raise Mismatch("latent attention has no formula")

    def divide(self, module: Any, axis: Axis) -> Share:
        all_heads = module.num_heads
        heads = split_evenly(all_heads, axis.size)[axis.rank]
        query, kv = ({path: Outputs([scaled(heads, out_features(module, path) // all_heads)])} for path in self.columns)
        route_to_entry(module)
        add_mixin(module, LatentHeads, tensor_axis=axis, num_heads=len(heads))
        return Share(kv, scaled(heads, in_features(module, _OUT) // all_heads), inside=(), side_columns=query)


class LatentHeads(nn.Module):
    """Mixin for latent attention that computes this rank's heads."""

    name_prefix = ""  # the module keeps the name of its class
    tensor_axis: Axis

    def expand_kv(self, latent: Tensor, shared_key: Tensor) -> tuple[Tensor, Tensor]:
        """Each is (batch, 1, length, its features) -> the keys and the values of this rank's heads."""
        return super().expand_kv(latent, sum_gradients(shared_key, self.tensor_axis))  # type: ignore[misc]
