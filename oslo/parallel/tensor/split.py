"""The tensor pass: cuts each block's branches and other layers, and the vocabulary, down to this rank's part."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch import Tensor, nn

from oslo.compat import source
from oslo.compat.linear import is_linear, is_stock_linear, matrix, refresh_sizes
from oslo.compat.mixins import add_mixin
from oslo.compat.patches import patch_of
from oslo.distributed.axis import Axis
from oslo.distributed.shard import Partition, local_shards, records, replace_parameters, split_evenly
from oslo.families.anatomy import Anatomy
from oslo.families.block import Block, Branch
from oslo.families.feed_forward import Experts
from oslo.families.own_experts import OwnExperts, SharedExperts
from oslo.families.probes import norm_formula
from oslo.mixers.recurrent.mixer import RecurrentMixer
from oslo.parallel.tensor import layers
from oslo.parallel.tensor.branch import divide_branch, enters_at_input, keep_outputs
from oslo.parallel.tensor.divisible import check_description, check_vocabulary, divisible_branches, stores_weight
from oslo.parallel.tensor.experts import split_experts, split_shared_experts
from oslo.parallel.tensor.seeds import share_seeds
from oslo.parallel.tensor.sequence import gather_tokens_in, split_tokens


def check_tensors(anatomy: Anatomy, blocks: Sequence[Block], size: int, splits_tokens: bool) -> None:
    """Raises if the model cannot be split like this.

    Args:
        anatomy: the whole model, before any pass, so that every rank finds the same faults.
        blocks: all of its blocks.
        size: the number of tensor ranks.
        splits_tokens: whether sequence parallelism is asked for.
    """
    if not anatomy.stacks:
        raise ValueError(f"oslo finds no list of blocks in {type(anatomy.model).__name__}.")
    check_vocabulary(anatomy)

    fewest: dict[str, int] = {}  # of each thing that ranks divide, in any one layer
    if anatomy.token_embedding:
        fewest["tokens"] = anatomy.token_embedding.num_embeddings
    are_mixers_divided: set[bool] = set()
    for block in blocks:
        check_description(anatomy, block)
        divided = divisible_branches(anatomy, block, size)
        are_mixers_divided.update(any(mixer is branch.body for branch in divided) for mixer in block.mixers)
        for branch in divided:
            unit, count = branch.body.unit, branch.body.count or 0
            fewest[unit] = min(count, fewest.get(unit, count))
        uncovered = next(_parts_that_need_all_tokens(block, divided), None) if splits_tokens else None
        if uncovered:
            raise ValueError(f"sequence_parallel does not cover {uncovered}, which needs all tokens. Leave it out.")

    if anatomy.shares_kv and len(are_mixers_divided) > 1:
        raise ValueError(
            "Blocks of this model share their keys, so tensor ranks must divide the heads of all or of none, but some "
            "are patched or hooked. Pass split_shared_attention=False."
        )
    unit, limit = min(fewest.items(), key=lambda item: item[1], default=("", size))
    if size > limit:
        raise ValueError(
            f"tensor_parallel_size={size} is more than the model's {limit} {unit}, and each rank needs one. "
            f"Use at most {limit}, and give the other devices to pipeline_parallel_size or to replicas."
        )


def split_tensors(
    anatomy: Anatomy,
    blocks: Sequence[Block],
    axis: Axis,
    sequence_runs: Sequence[Sequence[nn.Module]],
    by_layer: tuple[type, ...],
) -> None:
    """Makes the model tensor-parallel in place. Works alike on real and on meta parameters.

    Args:
        anatomy: the model, whose parameters have shard records.
        blocks: this rank's.
        axis: the tensor ranks.
        sequence_runs: the runs of consecutive blocks within which the tokens are split too.
        by_layer: the kinds of body whose layers are split one by one, and not by head.
    """
    # Until a slice is recorded for it, a parameter is replicated, and the first rank's counts as the original.
    replicated = Partition(is_copy=axis.rank > 0)
    for module in anatomy.model.modules():
        shards = records(module)
        for name, shard in shards.items():
            shards[name] = replace(shard, tensor=replicated)

    for block in blocks:
        divided = divisible_branches(anatomy, block, axis.size, by_layer)
        if sequence_runs:
            gather_tokens_in(block.module, _children_that_gather(block, divided), axis)
        for branch in divided:
            if isinstance(branch.body, Experts | OwnExperts):
                split_experts(block.module_of(branch.body), branch.body, axis)
            elif isinstance(branch.body, SharedExperts):
                split_shared_experts(block.module_of(branch.body), branch.body, axis)
            else:
                divide_branch(block, branch, axis)
        share_seeds(block.module, axis)
        _split_other_layers(block.module, anatomy.hidden_size, axis)
        if RecurrentMixer not in by_layer:  # only hybrids have such tables, which stay whole in their split by layers
            _split_tables(block.module, anatomy.hidden_size, axis)
    _split_vocabulary(anatomy, axis)
    _cut_parameters(anatomy.model)
    split_tokens(sequence_runs, axis)


def _children_that_gather(block: Block, divided: list[Branch]) -> list[str]:
    """The block's children that compute something whole on every rank, as a router or a latent is."""
    gathering = [
        branch.body.path.partition(".")[0]
        for branch in block.branches
        if branch.body.may_stay_whole and not (branch in divided and enters_at_input(branch))
    ]
    return [
        name for name in dict.fromkeys(gathering) if not isinstance(block.module.get_submodule(name), nn.ModuleList)
    ]


def _parts_that_need_all_tokens(block: Block, divided: list[Branch]) -> Iterator[str]:
    """The names of the block's modules with parameters that are neither norms nor in a branch that can gather."""
    paths = [*_children_that_gather(block, divided), *(one.body.path for one in divided if enters_at_input(one))]
    in_gathering_branch = {module for path in paths for module in block.module.get_submodule(path).modules()}
    for name, module in block.module.named_modules():
        if module in in_gathering_branch or not list(module.parameters(recurse=False)):
            continue
        is_norm = isinstance(module, nn.LayerNorm) or norm_formula(module) or "LayerNorm" in type(module).__name__
        if not is_norm:
            yield name or type(block.module).__name__


def _split_other_layers(block: nn.Module, hidden_size: int, axis: Axis) -> None:
    """Splits the outputs of each large linear layer that is in no divided branch, and gathers them again.

    That is right whatever surrounds the layer, but costs an exchange each way, which a small layer is not worth.
    """
    for parent in block.modules():
        for name, layer in parent.named_children():
            if not is_stock_linear(layer) or not stores_weight(layer) or patch_of(layer):
                continue
            out_features, in_features = matrix(layer).shape
            is_large = out_features >= axis.size and out_features * in_features > hidden_size**2 / 8
            if is_large and not source.may_read_weight_of(parent, name):
                parts = split_evenly(out_features, axis.size)
                keep_outputs(layer, [parts[axis.rank]])
                add_mixin(layer, layers.GatheredColumnParallel, axis=axis, features_by_rank=list(map(len, parts)))


def _split_tables(block: nn.Module, hidden_size: int, axis: Axis) -> None:
    """Splits the rows of each large embedding in a block, such as one of n-grams, which may be most of the model."""
    for parent in block.modules():
        for name, table in parent.named_children():
            if type(table) is not nn.Embedding or not stores_weight(table) or patch_of(table):
                continue
            is_large = table.num_embeddings >= axis.size and table.weight.numel() > hidden_size**2 / 8
            is_divided = records(table)["weight"].tensor.ranges is not None  # by head, as a position bias is
            if is_large and not is_divided and not source.may_read_weight_of(parent, name):
                _split_by_token(table, axis)


def _split_vocabulary(anatomy: Anatomy, axis: Axis) -> None:
    """Splits the embedding and the head by token, with every module that shares their parameters."""
    # Either may be another stage's stub, which still holds the weight if it is tied.
    parameters: set[nn.Parameter] = set()
    for layer in (anatomy.token_embedding, anatomy.model.get_output_embeddings()):
        if layer is not None and "weight" in records(layer):
            parameters.update(layer.parameters(recurse=False))
    # Others that may share them are an encoder's and a decoder's embeddings, or a wrapper of the head.
    users = [module for module in anatomy.model.modules() if parameters & set(module.parameters(recurse=False))]
    if not all(map(_is_only_a_table, users)):
        return

    for module in users:
        _split_by_token(module, axis)


def _split_by_token(module: nn.Module, axis: Axis) -> None:
    vocab_size = next(iter(records(module).values())).shape[0]
    token_ranges = split_evenly(vocab_size, axis.size)
    tokens = token_ranges[axis.rank]
    keep_outputs(module, [tokens])
    if isinstance(module, nn.Embedding):
        if module.padding_idx is not None:
            module.padding_idx = module.padding_idx - tokens.start if module.padding_idx in tokens else None
        module.num_embeddings = len(tokens)
        add_mixin(module, layers.VocabParallelEmbedding, axis=axis, token_ranges=token_ranges)
    elif isinstance(module, nn.Linear):
        add_mixin(module, layers.VocabParallelHead, axis=axis, token_ranges=token_ranges)


def _is_only_a_table(module: nn.Module) -> bool:
    """Whether the module has nothing but a weight and a bias, and no children that may compute with the weight."""
    names = set(records(module))
    return names <= {"weight", "bias"} and not ("weight" in names and list(module.children()))


def _cut_parameters(model: nn.Module) -> None:
    """Replaces each parameter that has a recorded slice by that slice."""
    slices: dict[nn.Parameter, Tensor] = {
        parameter: shard.take(parameter, parameter.new_empty(shard.local_shape))
        for parameter, shard in local_shards(model).items()
        if shard.tensor.ranges is not None
    }
    replace_parameters(model, slices)
    for module in filter(is_linear, model.modules()):
        has_whole_output = isinstance(module, layers.GatheredColumnParallel | layers.VocabParallel)
        if not has_whole_output:
            refresh_sizes(module)
