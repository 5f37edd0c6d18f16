"""The tensor pass: cuts each block's branches and other layers, and the vocabulary, down to this rank's part."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from oslo.compat import source
from oslo.compat.linear import is_linear, is_stock_linear, matrix, refresh_sizes
from oslo.compat.mixins import add_mixin
from oslo.compat.patches import patch_of
from oslo.distributed.axis import Axis
from oslo.distributed.shard import Partition, local_shards, records, replace_parameters, split_evenly
from oslo.families.anatomy import Anatomy
from oslo.families.description import Attention, Experts, Mlp
from oslo.families.probes import norm_formula
from oslo.parallel.tensor import layers
from oslo.parallel.tensor.attention import split_attention
from oslo.parallel.tensor.divisible import check_vocabulary, divisible_branches, stores_weight
from oslo.parallel.tensor.experts import split_experts
from oslo.parallel.tensor.sequence import Tokens, split_tokens
from oslo.parallel.tensor.slices import keep_outputs, make_region, takes_input


def check_tensors(anatomy: Anatomy, size: int, splits_tokens: bool) -> None:
    """Takes the whole model, so that every rank finds the same faults."""
    if not anatomy.stacks:
        raise ValueError(f"oslo finds no list of blocks in {type(anatomy.model).__name__}.")
    check_vocabulary(anatomy)
    counts = {"tokens": anatomy.token_embedding.num_embeddings} if anatomy.token_embedding else {}
    for block in anatomy.local_blocks:
        for branch in divisible_branches(anatomy, block):
            module: Any = block.get_submodule(branch.path)
            if isinstance(branch, Attention):
                what, count = "attention heads", _count_heads(block, branch)[0]
            else:
                what = "experts" if isinstance(branch, Experts) else "MLP features"
                count = module.num_experts if isinstance(branch, Experts) else _inner_width(module, branch)
            counts[what] = min(count, counts.get(what, count))
        if splits_tokens and (name := next(_needs_whole_tokens(anatomy, block), None)):
            raise ValueError(f"sequence_parallel does not cover {name}, which needs all tokens. Leave it out.")
    what, most = min(counts.items(), key=lambda item: item[1], default=("", size))
    if size > most:
        raise ValueError(
            f"tensor_parallel_size={size} is more than the model's {most} {what}, and each rank needs one. "
            f"Use at most {most}, and give the other devices to pipeline_parallel_size or to replicas."
        )


def _count_heads(block: nn.Module, attention: Attention) -> tuple[int, int]:
    counts = attention.count_heads(block.get_submodule(attention.path))
    if counts is None:
        raise ValueError(f"The layers of {attention.path} do not come to whole heads. Check the family's description.")
    return counts


def _inner_width(module: nn.Module, mlp: Mlp) -> int:
    return matrix(module.get_submodule(mlp.down)).shape[1]


def _needs_whole_tokens(anatomy: Anatomy, block: nn.Module) -> Iterator[str]:
    """The parts of a block that are neither norms nor branches which can gather their input."""
    branches = [b for b in divisible_branches(anatomy, block) if not isinstance(b, Experts) and takes_input(block, b)]
    inside = {module for branch in branches for module in block.get_submodule(branch.path).modules()}
    for name, module in block.named_modules():
        is_norm = isinstance(module, nn.LayerNorm) or norm_formula(module) or "LayerNorm" in type(module).__name__
        if module not in inside and list(module.parameters(False)) and not is_norm:
            yield name or type(block).__name__


def split_tensors(anatomy: Anatomy, axis: Axis, sequence_runs: Sequence[Sequence[nn.Module]] = ()) -> None:
    """Works alike on real and on meta parameters. Within each of `sequence_runs` of blocks, tokens are split too."""
    model, tokens = anatomy.model, Tokens(axis)
    for module in model.modules():
        held = records(module)
        held.update({name: replace(shard, tensor=Partition(is_copy=axis.rank > 0)) for name, shard in held.items()})
    for block in anatomy.local_blocks:
        for branch in divisible_branches(anatomy, block):
            if isinstance(branch, Attention):
                split_attention(block, branch, _count_heads(block, branch), tokens)
            elif isinstance(branch, Mlp):
                _split_mlp(block, branch, tokens)
            else:
                split_experts(block.get_submodule(branch.path), axis)
        _split_other_layers(block, anatomy.width, axis)
    _split_vocabulary(model, anatomy.token_embedding, axis)

    slices: dict[nn.Parameter, Tensor] = {
        parameter: shard.take(parameter, parameter.new_empty(shard.local_shape))
        for parameter, shard in local_shards(model).items()
        if shard.tensor.ranges is not None
    }
    replace_parameters(model, slices)
    for module in filter(is_linear, model.modules()):
        if not isinstance(module, layers.GatheredColumnParallel | layers.VocabParallel):  # whose outputs are whole
            refresh_sizes(module)
    split_tokens(sequence_runs, tokens)


def _split_mlp(block: nn.Module, mlp: Mlp, tokens: Tokens) -> None:
    module = block.get_submodule(mlp.path)
    width, columns = _inner_width(module, mlp), [module.get_submodule(path) for path in mlp.columns]
    kept = split_evenly(width, tokens.axis.size)[tokens.axis.rank]
    for layer in columns:
        keep_outputs(layer, [kept, range(width + kept.start, width + kept.stop)] if mlp.is_packed else [kept])
    region = make_region(block, mlp, kept, tokens)
    for layer in columns:
        add_mixin(layer, layers.ColumnParallel, region=region)


def _split_other_layers(block: nn.Module, width: int, axis: Axis) -> None:
    """Right whatever surrounds the layer, at the price of an exchange each way. Small ones are not worth that."""
    for parent in block.modules():
        for name, layer in parent.named_children():
            if not is_stock_linear(layer) or not stores_weight(layer) or patch_of(layer):
                continue
            is_large = len(matrix(layer)) >= axis.size and 8 * matrix(layer).numel() > width**2
            if is_large and not source.may_read_weight_of(parent, name):
                parts = split_evenly(len(matrix(layer)), axis.size)
                keep_outputs(layer, [parts[axis.rank]])
                add_mixin(layer, layers.GatheredColumnParallel, axis=axis, widths=list(map(len, parts)))


def _split_vocabulary(model: Any, embedding: Any, axis: Axis) -> None:
    """The embedding or the head may be another stage's stub, which still holds the weight if it is tied."""
    ends = [end for end in (embedding, model.get_output_embeddings()) if end is not None and "weight" in records(end)]
    # Other layers may share their parameters: an encoder's and a decoder's embeddings, or a head's wrapper.
    shared = {parameter for end in ends for parameter in end.parameters(False)}
    users = [module for module in model.modules() if not shared.isdisjoint(module.parameters(False))]
    if any(
        {*records(module)} - {"weight", "bias"} or (records(module).get("weight") and list(module.children()))
        for module in users
    ):
        return  # more than a table
    for module in users:
        token_ranges = split_evenly(next(iter(records(module).values())).shape[0], axis.size)
        tokens = token_ranges[axis.rank]
        keep_outputs(module, [tokens])
        if isinstance(module, nn.Embedding):
            padding = module.padding_idx
            module.padding_idx = padding - tokens.start if padding is not None and padding in tokens else None
            module.num_embeddings = len(tokens)
            add_mixin(module, layers.VocabParallelEmbedding, axis=axis, token_ranges=token_ranges)
        elif isinstance(module, nn.Linear):
            add_mixin(module, layers.VocabParallelHead, axis=axis, token_ranges=token_ranges)
