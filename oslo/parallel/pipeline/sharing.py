"""Finds what else than hidden states a model's blocks get from each other, or from the layers before them.

A tiny model runs several times, each time with new weights in one more of its parts. An argument of a block that then
changes depends on that part, so a stage that lacks the part has to be sent the argument.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel

from oslo.compat.torch_private import viewed
from oslo.families import anatomy_of, tiny
from oslo.families.answer import ask, require
from oslo.families.assumptions import argument_names
from oslo.families.harness import probe
from oslo.nested import tensors_in


class ArgumentSource(Enum):
    """Where an argument of a block comes from."""

    CONSTANT = auto()  # the layers before the blocks make it, and every block gets the same: a learned position bias
    SLICE = auto()  # they make one tensor, and each block gets its own view of it: per-layer inputs
    ENCODER = auto()  # the stack before this one
    RESULT = auto()  # an earlier block has returned it: top-k indices
    COLLECTION = auto()  # earlier blocks have written to it, or the model has built it from their results: shared keys


@dataclass(frozen=True)
class StackSharing:
    """What the blocks of one stack share.

    Attributes:
        arguments: by name, those that depend on weights.
        echoes: for an entry of a block's result that is always one of its arguments, such as a cache, that name.
        edits_hidden: whether the model changes the hidden states between two blocks.
        skips_blocks: whether it leaves some out, as those that attend to images when there are none.
        token_dim: of the hidden states. The rows' comes just before it.
        streams: how many entries that dimension has for each token that the cache keeps.
    """

    arguments: Mapping[str, ArgumentSource] = field(default_factory=dict)
    echoes: Mapping[int, str] = field(default_factory=dict)
    edits_hidden: bool = False
    skips_blocks: bool = False
    token_dim: int = 1
    streams: int = 1


@dataclass(frozen=True)
class Sharing:
    """What crosses a cut between two blocks.

    Attributes:
        stacks: in the order of `Anatomy.stacks`.
        ahead_of: by its path, for each layer outside the blocks that ran, how many stacks had run before it.
    """

    stacks: Sequence[StackSharing]
    ahead_of: Mapping[str, int]

    @property
    def is_plain(self) -> bool:
        """Whether the hidden states are all, and have one shape everywhere."""
        return len(self.stacks) == 1 and self.stacks[0] == StackSharing()


@dataclass
class _BlockCall:
    """One call of a block. The first of its `arguments` and of its `results` is the hidden states."""

    stack: int
    index: int
    arguments: dict[str, Any]
    values: dict[str, list[Tensor]]  # copies of each argument's tensors, as they were then
    results: Sequence[Any] = ()
    output: Tensor | None = None  # a copy of the first result


@probe
def sharing_of(model: PreTrainedModel) -> Sharing:
    """The answer is no if stages cannot follow the model at all."""
    small = tiny.like(model)
    stacks = list(anatomy_of(small).stacks.values())
    in_blocks = {module for stack in stacks for module in stack.modules()}
    outer = [module for module in small.modules() if module not in in_blocks]
    # The last stack changes first, so that a change is put down to the latest part that causes it.
    parts: list[tuple[int | None, list[nn.Module]]] = [
        (number, list(stack.modules())) for number, stack in reversed(list(enumerate(stacks)))
    ]

    passes, ahead_of = _record(small, stacks, outer)
    causes: list[dict[str, int | None]] = [{} for _ in stacks]  # for each argument, a stack or else the outer layers
    earlier = passes
    for cause, modules in (*parts, (None, outer)):
        for parameter in {parameter: None for module in modules for parameter in module.parameters(recurse=False)}:
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
        later, _ = _record(small, stacks, outer)
        for before, after in zip(_calls(earlier), _calls(later), strict=True):
            for name in list(before.arguments)[1:]:
                if not _are_equal(before.values[name], after.values[name]):
                    causes[before.stack].setdefault(name, cause)
        earlier = later
    found = [
        _of_stack([[call for call in calls if call.stack == number] for calls in passes], number, len(stack), own)
        for number, (stack, own) in enumerate(zip(stacks, causes, strict=True))
    ]
    return Sharing(found, ahead_of)


def _calls(passes: list[list[_BlockCall]]) -> Iterator[_BlockCall]:
    return (call for calls in passes for call in calls)


def _are_equal(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    return len(first) == len(second) and all(map(torch.equal, first, second))


def _record(
    model: PreTrainedModel, stacks: list[nn.ModuleList], outer: list[nn.Module]
) -> tuple[list[list[_BlockCall]], dict[str, int]]:
    """The blocks' calls in a forward pass and in the first step of `generate`, and `Sharing.ahead_of`."""
    passes: list[list[_BlockCall]] = [[]]
    ahead_of: dict[str, int] = {}

    def note_layer(path: str, *_: object) -> None:
        ahead_of.setdefault(path, len({call.stack for call in passes[-1]}))

    def note_call(stack: int, index: int, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        arguments = dict(zip(argument_names(block), args, strict=False)) | kwargs
        values = {name: [tensor.clone() for tensor in tensors_in(value)] for name, value in arguments.items()}
        passes[-1].append(_BlockCall(stack, index, arguments, values))

    def note_result(block: nn.Module, args: object, result: Any) -> None:
        call = passes[-1][-1]
        call.results = result if isinstance(result, tuple | list) else (result,)
        call.output = call.results[0].clone()

    with ExitStack() as hooks:
        for path, module in model.named_modules():
            if module in outer and not list(module.children()):
                hooks.enter_context(module.register_forward_pre_hook(partial(note_layer, path)))
        for number, stack in enumerate(stacks):
            for index, block in enumerate(stack):
                hooks.enter_context(
                    block.register_forward_pre_hook(partial(note_call, number, index), with_kwargs=True)
                )
                hooks.enter_context(block.register_forward_hook(note_result))
        inputs = _inputs(model)
        model.base_model(**inputs)
        if model.can_generate():
            passes.append([])
            inputs.pop("decoder_input_ids", None)
            with suppress(Exception):  # what plain transformers cannot do, no stage has to
                cast(Any, model).generate(**inputs, max_new_tokens=1, do_sample=False, num_beams=1, pad_token_id=0)

    for calls in passes:
        order = [(call.stack, call.index) for call in calls]
        require(order == sorted(set(order)), "it runs some of its blocks more than once, or out of order")
    return passes, ahead_of


def _inputs(model: PreTrainedModel) -> dict[str, Tensor]:
    if model.main_input_name != "input_ids":
        return {model.main_input_name: tiny.labelled_batch(model)[model.main_input_name]}
    inputs = tiny.padded_tokens(model, "left")
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = inputs["input_ids"][:, -4:]
    return inputs


def _of_stack(
    passes: list[list[_BlockCall]], number: int, depth: int, causes: Mapping[str, int | None]
) -> StackSharing:
    echoes = _echoes(list(_calls(passes)))
    sources: dict[str, ArgumentSource] = {}
    edits_hidden = False
    for calls in passes:
        returned = [tensor for call in calls for tensor in tensors_in(call.results[1:])]
        for call, previous in zip(calls[1:], calls, strict=False):
            hidden_name, *names = call.arguments
            edits_hidden |= previous.output is None or not _are_equal(call.values[hidden_name], [previous.output])
            for name in names:
                # By identity, since indices may happen to stay the same under other weights.
                if any(tensor is one for tensor in tensors_in(call.arguments[name]) for one in returned):
                    sources[name] = ArgumentSource.RESULT

    for name, cause in causes.items():
        if cause == number:
            sources.setdefault(name, ArgumentSource.COLLECTION)
        elif cause is not None:
            sources.setdefault(name, ArgumentSource.ENCODER)
        elif name not in sources:
            sources[name] = _source_before_blocks(name, passes)
    arguments = {name: source for name, source in sources.items() if name not in echoes.values()}
    skips_blocks = len(passes[0]) < depth
    require(
        not (skips_blocks and arguments), "it skips some of its blocks, and the others share more than hidden states"
    )
    return StackSharing(arguments, echoes, edits_hidden, skips_blocks, *_place_of_tokens(passes[-1]))


def _place_of_tokens(calls: list[_BlockCall]) -> tuple[int, int]:
    """`token_dim` and `streams`, from the number of tokens that the pass has left in its cache."""
    cache = next((value for call in calls for value in call.arguments.values() if isinstance(value, Cache)), None)
    tokens = 0 if cache is None else ask(cache.get_seq_length).finding
    if not tokens:
        return 1, 1
    shape = next(iter(calls[0].arguments.values())).shape
    if tokens in shape[1:]:
        return shape.index(tokens, 1), 1
    return 1, max(1, shape[1] // tokens)


def _echoes(calls: list[_BlockCall]) -> dict[int, str]:
    """Only mutable arguments count, which a stage keeps for its own blocks as it does a cache."""
    candidates = {
        (slot, name)
        for call in calls
        for slot, result in enumerate(call.results)
        for name, value in call.arguments.items()
        if result is value and isinstance(value, list | Mapping)
    }
    return {
        slot: name
        for slot, name in candidates
        if all(slot < len(call.results) and call.results[slot] is call.arguments.get(name) for call in calls)
    }


def _source_before_blocks(name: str, passes: list[list[_BlockCall]]) -> ArgumentSource:
    given = [[call for call in calls if name in call.arguments] for calls in passes]
    if all(_are_equal(call.values[name], calls[0].values[name]) for calls in given for call in calls):
        return ArgumentSource.CONSTANT
    if all(_are_views_of_one([call.arguments[name] for call in calls]) for calls in given):
        return ArgumentSource.SLICE
    grows = any(len({tensor.shape for call in calls for tensor in call.values[name]}) > 1 for calls in given)
    require(grows, f"the layers before its blocks make a separate {name} for each of them")
    return ArgumentSource.COLLECTION  # though a tiny model may add nothing of its blocks' to it


def _are_views_of_one(values: list[Any]) -> bool:
    bases = [viewed(value) if isinstance(value, Tensor) else None for value in values]
    return all(base is not None and base is bases[0] for base in bases)
