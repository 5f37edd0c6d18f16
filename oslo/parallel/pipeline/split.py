"""The pipeline pass: keeps one rank's chunks of a model and puts stubs in place of the rest."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

from torch import nn

from oslo.distributed.mesh import Mesh
from oslo.distributed.shard import Partition, records
from oslo.families.anatomy import Anatomy
from oslo.families.feed_forward import uses_of_weights
from oslo.families.vision import blocks_that_get_images, image_modules
from oslo.mixers import blocks_of
from oslo.parallel.pipeline.cuts import balance, check_stack
from oslo.parallel.pipeline.orders import chunk_owners
from oslo.parallel.pipeline.stage import Stage
from oslo.parallel.pipeline.stubs import BlockStub, Boundary, Stub, layer_stub, make_remote
from oslo.parallel.whole_batch_rope import install_whole_batch_rope

ParameterNames = dict[nn.Module, list[str]]  # some of each module's own parameters

_USUAL_KEYS = 1024  # that a token sees, on average, in a row of 2,048


def keep_stage(anatomy: Anatomy, mesh: Mesh, schedule: str, split: Sequence[int] | None) -> Stage:
    """Changes the model in place. `split` has the number of blocks in each chunk; None balances them."""
    blocks = check_stack(anatomy)
    owners = chunk_owners(schedule, mesh.pipeline.size)
    edges = accumulate(split or balanced_split(anatomy, len(owners)), initial=0)
    chunks = [range(start, stop) for start, stop in pairwise(edges)]
    stage = Stage(mesh, schedule, blocks, chunks, owners, Boundary(mesh.device))

    _note_tied_weight(anatomy, stage)
    _install_stubs(anatomy, stage, _make_stubs(anatomy, stage))
    install_whole_batch_rope(anatomy.model)

    parameters = dict(blocks.named_parameters())
    path, _, name = max(parameters, key=lambda key: parameters[key].numel()).rpartition(".")
    stage.largest_weight = blocks.get_submodule(path), name
    return stage


def _note_tied_weight(anatomy: Anatomy, stage: Stage) -> None:
    """If the embedding and the head share a weight across two ranks, the last stage's counts as the copy."""
    embedding = anatomy.token_embedding
    head = anatomy.model.get_output_embeddings()
    is_tied = embedding is not None and getattr(head, "weight", None) is embedding.weight
    if not is_tied or stage.is_first == stage.is_last:
        return
    stage.tied_layer = embedding if stage.is_first else head
    for layer in (embedding, head):
        records(layer)["weight"] = replace(records(layer)["weight"], pipeline=Partition(is_copy=stage.is_last))


def _make_stubs(anatomy: Anatomy, stage: Stage) -> dict[nn.Module, tuple[int, Stub]]:
    """Each module's chunk and its stub. A module for which there is no stub becomes a `RemoteModule` on other ranks."""
    before_blocks, after_blocks = ends_of(anatomy)
    stubs: dict[nn.Module, tuple[int, Stub]] = {}
    for index, block in enumerate(stage.blocks):
        stubs[block] = stage.chunk_of(index), BlockStub(stage.boundary, block, index)
    for chunk, end in ((0, before_blocks), (len(stage.chunks) - 1, after_blocks)):
        for layer, names in end.items():
            stub = layer_stub(layer, stage.boundary, layer is anatomy.token_embedding)
            if stub is not None:
                stubs[layer] = chunk, stub
            elif stage.owners[chunk] != stage.mesh.pipeline.rank:
                make_remote(layer, names, stage.boundary)
    return stubs


def _install_stubs(anatomy: Anatomy, stage: Stage, stubs: dict[nn.Module, tuple[int, Stub]]) -> None:
    """Replaces the modules of other ranks, and keeps the stubs of this rank's own as spares."""
    model = anatomy.model
    ends = (anatomy.token_embedding, model.get_output_embeddings())
    for path, module in list(model.named_modules()):
        if module not in stubs:
            continue
        chunk, stub = stubs[module]
        if stage.owners[chunk] == stage.mesh.pipeline.rank:
            stage.spare_stubs[path] = chunk, stub
            continue
        if stage.tied_layer is not None and module in ends:
            # Both stages have the weight under both of its names, so code that freezes or groups parameters by name
            # treats the two copies alike.
            stub.weight = module.weight
            records(stub)["weight"] = records(module)["weight"]
        model.set_submodule(path, stub.train(model.training))


def ends_of(anatomy: Anatomy) -> tuple[ParameterNames, ParameterNames]:
    """The parameters outside the blocks: those that are used before the blocks, and those that are used after them."""
    model = anatomy.model
    early_paths = [f"{path}." for path in anatomy.before_blocks()]
    early_paths += [f"{path}." for part in image_modules(model) for path in part]
    in_blocks = set(check_stack(anatomy).modules())
    embedding = anatomy.token_embedding
    head = model.get_output_embeddings()

    before: ParameterNames = {}
    after: ParameterNames = {}
    for path, module in model.named_modules():
        if module in in_blocks:
            continue
        for name, _ in module.named_parameters(recurse=False):
            full_name = f"{path}.{name}" if path else name
            is_early = module is embedding or f"{full_name}.".startswith(tuple(early_paths))
            end = before if is_early and module is not head else after
            end.setdefault(module, []).append(name)
    return before, after


def balanced_split(anatomy: Anatomy, chunks: int) -> list[int]:
    """The number of blocks in each chunk, so that the slowest is fastest."""
    _, after_blocks = ends_of(anatomy)
    head_size = sum(layer.get_parameter(name).numel() for layer, names in after_blocks.items() for name in names)
    block_sizes = _costs(anatomy)
    counts = balance(block_sizes, chunks, head_size)
    least = blocks_that_get_images(anatomy.model.config)  # which must be with the tower
    if counts[0] < least <= len(block_sizes) - chunks + 1:
        return [least, *balance(block_sizes[least:], chunks - 1, head_size)]
    return counts


def _costs(anatomy: Anatomy) -> list[float]:
    """Of each block, in multiplications for a token.

    Where the blocks mix tokens alike, their parameters count, which balances the memory too. In a hybrid those
    mislead: a recurrence has few, and a token meets only some of the experts.
    """
    stack = check_stack(anatomy)
    blocks = blocks_of(anatomy)
    if len(blocks) != len(stack) or not any(mixer.flops_per_token for block in blocks for mixer in block.mixers):
        return [sum(parameter.numel() for parameter in block.parameters()) for block in stack]
    return [
        sum(parameter.numel() * share for parameter, share in uses_of_weights(block).items())
        + sum(mixer.flops_per_token + mixer.flops_per_key * _USUAL_KEYS for mixer in block.mixers) / 2
        for block in blocks
    ]
