"""Splits multi-head latent attention by head.

The latents are whole on every rank, and so is their KV cache. Megatron's f stands where a latent meets the heads: at
the two layers that expand them, and at the key's RoPE part, which all heads share.
"""

from typing import Any

from torch import Tensor, nn

from oslo.call_context import RegionCall
from oslo.compat.linear import matrix
from oslo.compat.mixins import add_mixin
from oslo.compat.patches import patch_of
from oslo.compat.torch_private import is_hooked
from oslo.distributed.axis import Axis
from oslo.distributed.collectives import sum_gradients
from oslo.distributed.shard import split_evenly
from oslo.families.anatomy import Anatomy
from oslo.families.latent import LatentAttention, latent_attentions
from oslo.kernels.attention_interface import route_to_entry
from oslo.parallel.tensor.divisible import mark_as_divided, stores_weight
from oslo.parallel.tensor.heads import scaled
from oslo.parallel.tensor.layers import ColumnParallel, RowParallel
from oslo.parallel.tensor.region import Region
from oslo.parallel.tensor.slices import keep_inputs, keep_outputs


class _QueryRegion(Region):
    """Keeps the random stream that the ranks share, since the KV latent is computed whole after the queries."""

    def _start_call(self) -> RegionCall:
        call = super()._start_call()
        call.needs_own_rng = False
        return call


class LatentHeads(nn.Module):
    """Mixin for latent attention that computes this rank's heads."""

    name_prefix = ""  # the module keeps the name of its class
    query_region: Region

    def expand_kv(self, latent: Tensor, shared_key: Tensor) -> tuple[Tensor, Tensor]:
        """Each is (batch, 1, length, its features) -> the keys and the values of this rank's heads."""
        self.query_region.end(latent.device)
        shared_key = sum_gradients(shared_key, self.query_region.axis)
        return super().expand_kv(latent, shared_key)  # type: ignore[misc]


def divisible_latents(anatomy: Anatomy, block: nn.Module, ranks: int) -> list[LatentAttention]:
    """Those with a head for each rank, and with no code but transformers'. The others are split layer by layer."""
    divisible = []
    for latent in latent_attentions(block, anatomy.family):
        module: Any = block.get_submodule(latent.path)
        layers = [module.get_submodule(path) for path in (latent.query, latent.kv, latent.out)]
        is_stock = not any(map(patch_of, module.modules())) and not any(map(is_hooked, layers))
        if is_stock and all(map(stores_weight, layers)) and module.num_heads >= ranks:
            divisible.append(latent)
    return divisible


def split_latent_attention(block: nn.Module, latent: LatentAttention, axis: Axis) -> None:
    """Records this rank's slices, and gives the layers their parallel classes."""
    module: Any = block.get_submodule(latent.path)
    heads = split_evenly(module.num_heads, axis.size)[axis.rank]
    query_region = _QueryRegion(axis, f"{latent.path}.{latent.query}", module, (latent.query,), None, False)
    region = Region(axis, f"{latent.path}.{latent.out}", module, (latent.kv,), None, has_dropout=True)

    for path, own_region in ((latent.query, query_region), (latent.kv, region)):
        layer = module.get_submodule(path)
        keep_outputs(layer, [scaled(heads, len(matrix(layer)) // module.num_heads)])
        add_mixin(layer, ColumnParallel, region=own_region)
        module.register_forward_pre_hook(own_region.begin, with_kwargs=True)
    out = module.get_submodule(latent.out)
    keep_inputs(out, scaled(heads, matrix(out).shape[1] // module.num_heads))
    add_mixin(out, RowParallel, region=region)

    mark_as_divided(module)
    route_to_entry(module)
    add_mixin(module, LatentHeads, query_region=query_region, num_heads=len(heads))
