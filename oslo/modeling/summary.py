"""`model.summary()`: what oslo has made of a model, in a few lines. It needs no other rank."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple, cast

from torch import nn

from oslo.compat.linear import is_linear
from oslo.compat.mixins import original_classes
from oslo.compat.peft import without_adapters
from oslo.families import anatomy_of
from oslo.families.anatomy import Anatomy
from oslo.families.block import Block, Branch
from oslo.fusion.block import FusedBlock
from oslo.kernels import native
from oslo.mixers import blocks_of
from oslo.parallel.data.deepspeed import DeepSpeedEngine
from oslo.parallel.data.engine import Engine
from oslo.parallel.tensor.divisible import divisible_branches
from oslo.quantization.convert import quantized_weights
from oslo.runtime.state import ParallelModel, Placement

_KINDS, _KIND = "_block_kinds", "_block_kind"  # attributes of the model, and of each block


class _Part(NamedTuple):
    """A branch of a block."""

    name: str
    division: str  # what tensor ranks divide; empty if they do not
    layers: int  # linear ones


class _BlockKind(NamedTuple):
    parts: tuple[_Part, ...]
    obstacle: str | None  # to fusing it whole


def note_blocks(anatomy: Anatomy, blocks: Sequence[Block], ranks: int, by_layer: tuple[type, ...]) -> None:
    """Remembers the whole model's blocks, before a stage drops the others'. The rest is as for `split_tensors`."""
    kinds = []
    for block in blocks:
        kinds.append(_kind_of(block, divisible_branches(anatomy, block, ranks, by_layer) if ranks > 1 else ()))
        vars(block.module)[_KIND] = kinds[-1]
    vars(anatomy.model)[_KINDS] = kinds


def _kind_of(block: Block, divided: Collection[Branch]) -> _BlockKind:
    parts = []
    for branch in block.branches:
        module = block.module_of(branch.body)
        bodies = [one.body for one in (branch, *branch.inner) if any(one is other for other in divided)]
        division = " and ".join(dict.fromkeys(f"{body.count} {body.unit}" for body in bodies))
        name = original_classes(type(module))[0].__name__ if branch.body.path else "MLP"
        parts.append(_Part(name, division, sum(map(is_linear, module.modules()))))
    return _BlockKind(tuple(parts), None if block.whole else block.obstacle or "it has no formula")


def summary(engine: Engine) -> str:
    """The layout, the dtypes, how each kind of block is split and fused, and each fallback with its cost.

    Args:
        engine: the model's, which a trainer may have put around it.
    """
    model = cast(ParallelModel, engine.model)
    placement = model._placement
    if placement is None:
        with without_adapters(model):
            anatomy = anatomy_of(model)
            note_blocks(anatomy, blocks_of(anatomy), 1, ())
    device = model.device if placement is None else placement.mesh.device
    is_fused = bool(model._fuses_head or model._replaced_classes)
    has_tensor_ranks = placement is not None and placement.mesh.tensor.size > 1
    is_whole_here = {vars(one)[_KIND]: isinstance(one, FusedBlock) for one in model.modules() if _KIND in vars(one)}

    lines = [
        f"Layout: {_layout(placement, engine)}.",
        f"Kernels: {native.describe(device) if is_fused else 'not fused'}.",
    ]
    fallbacks: list[str] = []
    for kind, count in Counter(vars(model)[_KINDS]).items():
        is_whole = is_whole_here.get(kind, model._fuses_head and kind.obstacle is None)
        fusing = "fused whole" if is_whole else "fused by layers" if is_fused else "not fused"
        parts = " + ".join(_described(part, has_tensor_ranks) for part in kind.parts) or "unknown branches"
        lines.append(f"{count} {'block' if count == 1 else 'blocks'}: {parts}; {fusing}.")
        if has_tensor_ranks:
            fallbacks += _split_by_layers(kind)
        if is_fused and not is_whole:
            fallbacks.append(
                f"{count} of the blocks run their own forward, since {kind.obstacle or 'fuse() has left them out'}. "
                "They keep more activations, and decode layer by layer."
            )
    if is_fused and not native.describe(device).startswith("native"):
        fallbacks.append("PyTorch's operations run in the kernels' place, at about the speed of transformers.")
    if placement is not None and placement.fusing_refusal:
        fallbacks.append(f"It runs at the speed of transformers. {placement.fusing_refusal}")
    lines += [f"Fallback: {text}" for text in dict.fromkeys(fallbacks)]
    title = f"{original_classes(type(model))[0].__name__} in {_dtypes(model)}, on {device.type}"
    return "\n  ".join([title, *lines])


def _described(part: _Part, has_tensor_ranks: bool) -> str:
    if not has_tensor_ranks:
        return part.name
    return f"{part.name} (split by {'its ' + part.division if part.division else 'layers'})"


def _split_by_layers(kind: _BlockKind) -> Iterator[str]:
    for part in kind.parts:
        if not part.division:
            yield (
                f"Tensor ranks split {part.name} layer by layer. That takes up to {part.layers} exchanges in place of "
                "one, and each rank computes what lies between the layers whole."
            )


def _layout(placement: Placement | None, engine: Engine) -> str:
    if placement is None:
        return "not parallel"
    mesh = placement.mesh
    words = [f"tensor x pipeline x data = {mesh.tensor.size} x {mesh.pipeline.size} x {mesh.data.size}"]
    for kind, axis in (("context", mesh.context), ("expert", mesh.expert)):
        if axis.size > 1:
            words.append(f"{axis.size} {kind} ranks")
    if placement.splits_tokens:
        words.append("sequence parallelism")
    if placement.stage is not None:
        sizes = " + ".join(str(len(chunk)) for chunk in placement.stage.chunks)
        words.append(f"{placement.stage.schedule} over {sizes} blocks")
    if placement.units is not None:
        words.append("FSDP2 with CPU offload" if placement.units.options.cpu_offload else "FSDP2")
    if isinstance(engine, DeepSpeedEngine):
        words.append(f"ZeRO {engine.zero_stage} in DeepSpeed")
    return ", ".join(words)


def _dtypes(model: nn.Module) -> str:
    """Of this rank's weights, the commonest first."""
    sizes: Counter[str] = Counter()
    for parameter in model.parameters():
        if parameter.is_floating_point() and not hasattr(parameter, "quant_state"):
            sizes[str(parameter.dtype).removeprefix("torch.")] += parameter.numel()
    names = " and ".join(name for name, _ in sizes.most_common())
    return f"{names}, with quantized layers" if quantized_weights(model) else names
