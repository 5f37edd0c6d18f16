"""The tensor pass: cuts each block's attention and MLP, and the vocabulary, down to this rank's part."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from oslo.distributed.mesh import Axis
from oslo.distributed.shard import local_shards, records, replace_parameters, split_evenly
from oslo.families.description import Attention, Family, Mlp, Packed, Size
from oslo.modules.linear import is_linear, matrix, output_dim, refresh_sizes
from oslo.modules.mixins import add_mixin
from oslo.tensor import layers
from oslo.tensor.heads import deal_heads
from oslo.tensor.region import Region
from oslo.tensor.sequence import Tokens, split_tokens


def check_tensor_size(config: PreTrainedConfig, size: int) -> None:
    for what, count in (("attention heads", config.num_attention_heads), ("tokens", config.vocab_size)):
        if size > count:
            raise ValueError(
                f"tensor_parallel_size={size} is more than the model's {count} {what}, and each rank needs one. "
                f"Use at most {count}, and give the other devices to pipeline_parallel_size or to replicas."
            )


def split_tensors(model: PreTrainedModel, family: Family, axis: Axis, sequence_runs: Sequence[range] = ()) -> None:
    """Works alike on real and on meta parameters. Within each of `sequence_runs` of blocks, tokens are split too."""
    tokens = Tokens(axis)
    for module in model.modules():
        held = records(module)
        held.update({name: replace(shard, tensor_copy=axis.rank > 0) for name, shard in held.items()})
    for block in family.local_blocks(model):
        _split_attention(block.get_submodule(family.attention.path), family.attention, model.config, tokens)
        _split_mlp(block.get_submodule(family.mlp.path), family.mlp, tokens)
    _split_vocabulary(family.token_embedding(model), model.get_output_embeddings(), model.config.vocab_size, axis)

    slices: dict[nn.Parameter, Tensor] = {
        parameter: shard.take(parameter, parameter.new_empty(shard.local_shape))
        for parameter, shard in local_shards(model).items()
        if shard.ranges is not None
    }
    replace_parameters(model, slices)
    for module in filter(is_linear, model.modules()):
        refresh_sizes(module)
    split_tokens([[family.block_list(model)[index] for index in run] for run in sequence_runs], tokens)


def _keep(module: nn.Module, name: str, dim: int, ranges: list[range], is_copy: bool = False) -> None:
    held = records(module)
    if name in held:
        held[name] = replace(held[name], dim=dim, ranges=tuple(ranges), tensor_copy=is_copy)


def _keep_outputs(layer: nn.Module, ranges: list[range], is_copy: bool = False) -> None:
    _keep(layer, "weight", output_dim(layer), ranges, is_copy)
    _keep(layer, "bias", 0, ranges, is_copy)


def _make_column(layer: nn.Module, ranges: list[range]) -> None:
    _keep_outputs(layer, ranges)
    add_mixin(layer, layers.ColumnParallel)


def _make_row(branch: nn.Module, layer: nn.Module, features: range, region: Region) -> None:
    _keep(layer, "weight", 1 - output_dim(layer), [features])
    add_mixin(layer, layers.RowParallel, region=region)
    branch.register_forward_pre_hook(region.enter, with_kwargs=True)


def _split_attention(module: nn.Module, attention: Attention, config: PreTrainedConfig, tokens: Tokens) -> None:
    axis, out = tokens.axis, module.get_submodule(attention.out)
    queries = config.num_attention_heads
    key_values = getattr(config, "num_key_value_heads", None) or queries
    head_width = matrix(out).shape[1] // queries
    dealt = deal_heads(queries, key_values, axis.size)
    mine = dealt[axis.rank]

    def features(heads: range, after: int = 0) -> range:
        return range((after + heads.start) * head_width, (after + heads.stop) * head_width)

    if isinstance(attention.qkv, Packed):
        keys, values = features(mine.key_values, queries), features(mine.key_values, queries + key_values)
        _make_column(module.get_submodule(attention.qkv.path), [features(mine.queries), keys, values])
    else:
        query, *key_and_value = map(module.get_submodule, attention.qkv)
        _make_column(query, [features(mine.queries)])
        for layer in key_and_value:
            is_copy = any(other.key_values == mine.key_values for other in dealt[: axis.rank])
            _keep_outputs(layer, [features(mine.key_values)], is_copy)
            if axis.size > key_values:
                add_mixin(layer, layers.SharedColumnParallel, axis=axis)
            else:
                add_mixin(layer, layers.ColumnParallel)
    _make_row(module, out, features(mine.queries), Region(tokens, attention.input_layers, has_dropout=True))

    sizes = {
        Size.HEADS: len(mine.queries),
        Size.QUERY_WIDTH: len(features(mine.queries)),
        Size.QUERIES_PER_KV_HEAD: len(mine.queries) // len(mine.key_values),
    }
    for name, size in attention.local_sizes.items():
        setattr(module, name, sizes[size])


def _split_mlp(module: nn.Module, mlp: Mlp, tokens: Tokens) -> None:
    down, columns = module.get_submodule(mlp.down), tuple(filter(None, (mlp.gate, mlp.up)))
    features = split_evenly(matrix(down).shape[1], tokens.axis.size)[tokens.axis.rank]
    for path in columns:
        _make_column(module.get_submodule(path), [features])
    _make_row(module, down, features, Region(tokens, columns, has_dropout=False))


def _split_vocabulary(embedding: Any, head: Any, size: int, axis: Axis) -> None:
    """Either may be another stage's stub, which still holds the weight if it is tied to this stage's layer."""
    token_ranges = split_evenly(size, axis.size)
    tokens = token_ranges[axis.rank]
    for module in filter(None, (embedding, head)):
        _keep_outputs(module, [tokens])
    if isinstance(embedding, nn.Embedding):
        padding = embedding.padding_idx
        embedding.padding_idx = padding - tokens.start if padding is not None and padding in tokens else None
        embedding.num_embeddings = len(tokens)
        add_mixin(embedding, layers.VocabParallelEmbedding, axis=axis, token_ranges=token_ranges)
    if isinstance(head, nn.Linear):
        add_mixin(head, layers.VocabParallelHead, axis=axis, token_ranges=token_ranges)
