"""The pipeline pass: keeps one rank's chunks of a model and puts stubs in place of the rest."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import nn

from oslo.compat.mixins import add_mixin
from oslo.distributed.mesh import Mesh, axis_of_stages
from oslo.distributed.shard import Partition, records
from oslo.families.anatomy import Anatomy
from oslo.families.assumptions import argument_names
from oslo.families.block import Block
from oslo.families.feed_forward import uses_of_weights
from oslo.families.harness import stand_in
from oslo.families.vision import blocks_that_get_images, image_modules
from oslo.mixers import blocks_of
from oslo.parallel.pipeline.cuts import balance, check_sharing, check_stack
from oslo.parallel.pipeline.encoder import StagedEncoder
from oslo.parallel.pipeline.handover import Handover, cross_skipped_cuts
from oslo.parallel.pipeline.orders import chunk_owners
from oslo.parallel.pipeline.sharing import Sharing
from oslo.parallel.pipeline.stage import Stage
from oslo.parallel.pipeline.stubs import BlockStub, Boundary, ReceivingBlock, Stub, layer_stub, make_remote
from oslo.parallel.whole_batch_rope import install_whole_batch_rope

ParameterNames = dict[nn.Module, list[str]]  # some of each module's own parameters

_USUAL_KEYS = 1024  # that a token sees, on average, in a row of 2,048


def keep_stage(anatomy: Anatomy, mesh: Mesh, schedule: str, split: Sequence[int] | None) -> Stage:
    """Changes the model in place. `split` has the number of blocks in each chunk; None balances them."""
    check_stack(anatomy)
    sharing = check_sharing(anatomy)
    owners = chunk_owners(schedule, mesh.pipeline.size)
    edges = accumulate(split or balanced_split(anatomy, len(owners)), initial=0)
    chunks = [range(start, stop) for start, stop in pairwise(edges)]
    stacks = list(anatomy.stacks.values())
    stage = Stage(mesh, schedule, stacks, sharing.is_plain, chunks, owners, Boundary(mesh.device))

    outer = _outer_layers(anatomy, stage)
    tied = _note_tied_weight(anatomy, stage, outer)
    stubs = _block_stubs(stage, sharing) | _layer_stubs(anatomy, stage, outer)
    if sharing.stacks[-1].skips_blocks:
        after = anatomy.model.get_submodule(next(path for path, at in sharing.ahead_of.items() if at == len(stacks)))
        for layer in {after, stubs[after][1] if after in stubs else after}:
            layer.register_forward_pre_hook(partial(_after_skipped_blocks, stage))
    _install_stubs(anatomy.model, stage, stubs, tied)
    install_whole_batch_rope(anatomy.model)

    blocks = stage.blocks
    parameters = dict(blocks.named_parameters())
    path, _, name = max(parameters, key=lambda key: parameters[key].numel()).rpartition(".")
    stage.largest_weight = blocks.get_submodule(path), name
    return stage


def receive_shared(anatomy: Anatomy, stage: Stage) -> None:
    """Makes a stage that is not plain use what it receives. It comes after the passes that change the blocks' calls."""
    model = anatomy.model
    for path, (_, stub) in stage.spare_stubs.items():
        if isinstance(stub, BlockStub):
            attributes = {"handover": stub.handover, "boundary": stage.boundary, "index_in_stages": stub.index}
            add_mixin(model.get_submodule(path), ReceivingBlock, **attributes)
    if len(stage.stacks) > 1:
        add_mixin(model.get_encoder(), StagedEncoder, stage=stage)
    elif anatomy.decoder is not model:
        anatomy.decoder.register_forward_pre_hook(_with_whole_rows, with_kwargs=True)


def _after_skipped_blocks(stage: Stage, layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """Precedes the first layer after the blocks, of which the model may have skipped the last."""
    call = stage.boundary.call
    return None if call is None else (cross_skipped_cuts(call, args[0], stage.chunks[-1].stop - 1), *args[1:])


def _with_whole_rows(decoder: nn.Module, args: object, kwargs: dict[str, Any]) -> tuple[object, dict[str, Any]]:
    """Given `logits_to_keep`, some models drop the other tokens between two blocks, and stages would not agree."""
    return args, {name: value for name, value in kwargs.items() if name != "logits_to_keep"}


class _OuterLayer(NamedTuple):
    """Some parameters of a module outside the blocks, and the chunk that uses them."""

    module: nn.Module
    names: list[str]
    chunk: int
    is_after_blocks: bool


def _outer_layers(anatomy: Anatomy, stage: Stage) -> list[_OuterLayer]:
    """What comes before a stack goes with its first block, and what comes after all of them with the last block."""
    *starts, _ = accumulate(map(len, stage.stacks), initial=0)
    chunks = [*map(stage.chunk_of, starts), len(stage.chunks) - 1]
    return [
        _OuterLayer(module, names, chunks[place], place == len(starts))
        for place, layers in enumerate(ends_of(anatomy))
        for module, names in layers.items()
    ]


def _has_token_table(anatomy: Anatomy, module: nn.Module) -> bool:
    embedding = anatomy.token_embedding
    return embedding is not None and dict(module.named_parameters(recurse=False)).get("weight") is embedding.weight


def _note_tied_weight(anatomy: Anatomy, stage: Stage, outer: list[_OuterLayer]) -> list[nn.Module]:
    """Returns the layers that have the embedding's weight, if this is one of several stages that use it.

    The first stage's counts as the original, and the others as copies.
    """
    rank = stage.mesh.pipeline.rank
    owners = {layer.module: stage.owners[layer.chunk] for layer in outer if _has_token_table(anatomy, layer.module)}
    holders = sorted(set(owners.values()))
    stage.tied_axis = axis_of_stages(stage.mesh, holders) if len(holders) > 1 else None
    if stage.tied_axis is None:
        return []
    stage.tied_layer, *stage.tied_twins = [module for module, owner in owners.items() if owner == rank]
    for module in owners:
        records(module)["weight"] = replace(records(module)["weight"], pipeline=Partition(is_copy=rank != holders[0]))
    return list(owners)


def _block_stubs(stage: Stage, sharing: Sharing) -> dict[nn.Module, tuple[int, Stub]]:
    """Each block's chunk and its stub."""
    stubs: dict[nn.Module, tuple[int, Stub]] = {}
    for stack, shared in zip(stage.stacks, sharing.stacks, strict=True):
        offset = len(stubs)
        for index, block in enumerate(stack, offset):
            chunk = stage.chunk_of(index)
            ends_stack = block is stack[-1] and stack is not stage.stacks[-1]
            handover = None if stage.is_plain else Handover(shared, argument_names(block), ends_stack)
            is_own = stage.owners[chunk] == stage.mesh.pipeline.rank
            shadow = block if is_own else stand_in(block, furnish=_without_values)
            stubs[block] = chunk, BlockStub(stage.boundary, block, index, offset, handover, shadow)
    return stubs


def _without_values(path: str, module: nn.Module, copy: nn.Module) -> None:
    for name, parameter in module.named_parameters(recurse=False):
        setattr(copy, name, nn.Parameter(torch.empty(parameter.shape, device="meta"), requires_grad=False))


def _layer_stubs(anatomy: Anatomy, stage: Stage, outer: list[_OuterLayer]) -> dict[nn.Module, tuple[int, Stub]]:
    """Each layer's chunk and its stub. A module for which there is no stub becomes a `RemoteModule` on other ranks."""
    embeddings = {layer.module for layer in outer if _has_token_table(anatomy, layer.module)}
    stubs: dict[nn.Module, tuple[int, Stub]] = {}
    for module, names, chunk, is_after_blocks in outer:
        takes_tokens = module is anatomy.token_embedding or (module in embeddings and isinstance(module, nn.Embedding))
        stub = layer_stub(module, stage.boundary, takes_tokens, is_after_blocks)
        if stub is not None:
            stubs[module] = chunk, stub
        elif stage.owners[chunk] != stage.mesh.pipeline.rank:
            make_remote(module, names, stage.boundary)
    return stubs


def _install_stubs(
    model: nn.Module, stage: Stage, stubs: dict[nn.Module, tuple[int, Stub]], tied: list[nn.Module]
) -> None:
    """Replaces the modules of other ranks, and keeps the stubs of this rank's own as spares."""
    for path, module in list(model.named_modules()):
        if module not in stubs:
            continue
        chunk, stub = stubs[module]
        if stage.owners[chunk] == stage.mesh.pipeline.rank:
            stage.spare_stubs[path] = chunk, stub
            continue
        if module in tied:
            # Each stage has the weight under all of its names, so code that freezes or groups parameters by name
            # treats the copies alike.
            stub.weight = module.weight
            records(stub)["weight"] = records(module)["weight"]
        model.set_submodule(path, stub.train(model.training))


def ends_of(anatomy: Anatomy) -> list[ParameterNames]:
    """The parameters outside the blocks: those that are used before each stack, and then those used after them all."""
    model = anatomy.model
    stacks = len(anatomy.stacks)
    sharing = check_sharing(anatomy)
    early_paths = [f"{path}." for path in anatomy.before_blocks()] if stacks == 1 else []
    early_paths += [f"{path}." for part in image_modules(model) for path in part]
    in_blocks = set(check_stack(anatomy).modules())
    embedding = anatomy.token_embedding
    head = model.get_output_embeddings()

    ends: list[ParameterNames] = [{} for _ in range(stacks + 1)]
    for path, module in model.named_modules():
        if module in in_blocks:
            continue
        for name, _ in module.named_parameters(recurse=False):
            full_name = f"{path}.{name}" if path else name
            is_early = module is embedding or f"{full_name}.".startswith(tuple(early_paths))
            place = 0 if is_early and module is not head else stacks
            if anatomy.family.embeddings is None:
                place = sharing.ahead_of.get(path, place)
            ends[place].setdefault(module, []).append(name)
    return ends


def balanced_split(anatomy: Anatomy, chunks: int, blocks: Sequence[Block] | None = None) -> list[int]:
    """The number of blocks in each chunk, so that the slowest is fastest. `blocks` saves describing them again."""
    *_, after_blocks = ends_of(anatomy)
    head_size = sum(layer.get_parameter(name).numel() for layer, names in after_blocks.items() for name in names)
    block_sizes = _costs(anatomy, blocks or blocks_of(anatomy))
    # Each weight of a tower meets about four patches for an image token. So this is its work if a quarter are such.
    image_path = (module for part in image_modules(anatomy.model) for module in part.values())
    block_sizes[0] += sum(parameter.numel() for module in image_path for parameter in module.parameters(recurse=False))
    counts = balance(block_sizes, chunks, head_size)
    least = blocks_that_get_images(anatomy.model.config)  # which must be with the tower
    if counts[0] < least <= len(block_sizes) - chunks + 1:
        return [least, *balance(block_sizes[least:], chunks - 1, head_size)]
    return counts


def _costs(anatomy: Anatomy, blocks: Sequence[Block]) -> list[float]:
    """Of each block, in multiplications for a token.

    Where the blocks mix tokens alike, their parameters count, which balances the memory too. In a hybrid those
    mislead: a recurrence has few, and a token meets only some of the experts.
    """
    stack = check_stack(anatomy)
    if len(blocks) != len(stack) or not any(mixer.flops_per_token for block in blocks for mixer in block.mixers):
        return [sum(parameter.numel() for parameter in block.parameters()) for block in stack]
    return [
        sum(parameter.numel() * share for parameter, share in uses_of_weights(block).items())
        + sum(mixer.flops_per_token + mixer.flops_per_key * _USUAL_KEYS for mixer in block.mixers) / 2
        for block in blocks
    ]
