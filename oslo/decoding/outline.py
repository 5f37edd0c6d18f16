"""Finds what a language model computes around its blocks, by running its `forward` with probes in place of its layers.

    x = multiplier * embedding(tokens) + position_embedding(positions)
    x = block(x, a causal mask with padding and a window, rope(positions), its factors)      for each block
    logits = softcap * tanh(scale * head(norm(x)) / softcap)

A probe returns new random numbers, so the trial needs no weights and no other rank. A model that does anything else
has no outline, and its own `forward` then calls its blocks one by one.
"""

import bisect
import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from oslo.decoding.probes import OutlineTrial, Use
from oslo.decoding.reading.block import attentions_of, has_recurrence, rotary_of, takes_factor
from oslo.decoding.watch import POSITION_OFFSETS
from oslo.families.answer import Mismatch, ask, require
from oslo.families.assumptions import FACTOR_ARGUMENT
from oslo.kernels.closeness import is_close

_POSITIONS, _HIDDEN = "<positions>", "<hidden states>"  # stand for those tensors among a module's arguments
_LONGEST_TRIAL = 1 << 20
_MOST_POSITIONS = 1 << 24


class Rope(NamedTuple):
    """One call of a module that makes RoPE's tables."""

    module: nn.Module
    args: tuple[object, ...]
    kwargs: tuple[tuple[str, object], ...]
    has_sin_first: bool
    planes: int  # of the positions that it takes, as for an image's time, height and width. 0 if it takes one without

    def tables(self, like: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """positions: (rows or 1, steps) -> the cosines and the sines, each (rows or 1, steps, width)."""
        if self.planes:
            positions = positions[-self.planes :] if positions.ndim == 3 else positions.expand(self.planes, -1, -1)
        given: dict[object, object] = {_POSITIONS: positions, _HIDDEN: like}
        args = [given.get(value, value) for value in self.args]
        first, second = self.module(*args, **{name: given.get(value, value) for name, value in self.kwargs})
        return (second, first) if self.has_sin_first else (first, second)


class BlockFactors(NamedTuple):
    """An input for each block: `scale * (norm(projection_scale * projection(x)) + embedding(tokens))`."""

    embedding: nn.Module
    projection: nn.Module
    projection_scale: float
    norm: nn.Module
    scale: float

    def of(self, tokens: Tensor, x: Tensor, blocks: int) -> Tensor:
        """x: the first block's input -> (all tokens, blocks, width)."""
        projected = (self.projection(x) * self.projection_scale).unflatten(-1, (blocks, -1))
        return ((self.norm(projected) + self.embedding(tokens).view(projected.shape)) * self.scale).flatten(0, 1)


@dataclass(frozen=True)
class ModelOutline:
    """The parts of the formula above. `windows` and `rope_of_block` have an entry for each block."""

    embedding: nn.Module
    multiplier: float
    position_embedding: nn.Module | None
    factors: BlockFactors | None
    blocks: tuple[nn.Module, ...]
    windows: tuple[int, ...]
    ropes: tuple[Rope, ...]
    rope_of_block: tuple[int, ...]
    norm: nn.Module | None
    head: nn.Module
    scale: float
    softcap: float  # 0 for none
    widens_logits: bool  # to fp32
    output_class: type[ModelOutput]
    counts_positions: bool = False  # without `position_ids`, a token's position is the length of the cache
    fixed_angles: int = 0  # up to so many positions, one's angles do not depend on the last, as dynamic RoPE's do
    position_planes: tuple[int, ...] = ()  # `position_ids` may have so many, of which RoPE gets the last
    substitutes: tuple[tuple[int, int], ...] = ()  # tokens that stand for an image or the like, and what is embedded
    with_offsets: tuple[nn.Module, ...] = ()  # `counts_positions` holds while these have no `POSITION_OFFSETS`


def find_outline(model: PreTrainedModel, blocks: Sequence[nn.Module]) -> ModelOutline:
    """A trial, for `ask`, that finds the model's outline."""
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 4096
    past = min(context, _LONGEST_TRIAL)
    outline = _observe(OutlineTrial(model, blocks, past, gives_positions=True))

    def require_same(past: int, gives_positions: bool, planes: int = 0) -> None:
        found = _observe(OutlineTrial(model, blocks, past, gives_positions, planes), outline.windows)
        if planes == 1:  # which RoPE then takes for all
            found = replace(found, ropes=tuple(rope._replace(planes=most_planes) for rope in found.ropes))
        require(found == outline, "it computes something else at another length")

    require_same(past - 1, gives_positions=True)  # here a mask of chunks no longer looks like a window
    most_planes = max((rope.planes for rope in outline.ropes), default=0)
    planes = (1, most_planes, most_planes + 1) if most_planes else ()  # the last with the text's own positions first
    return replace(
        outline,
        counts_positions=bool(ask(require_same, 3, gives_positions=False)),
        fixed_angles=min((_fixed_angles(rope) for rope in outline.ropes), default=_MOST_POSITIONS),
        position_planes=tuple(count for count in planes if ask(require_same, 3, True, count)),
        substitutes=_substitutes(model, blocks),
        with_offsets=tuple(
            module for module in model.modules() if POSITION_OFFSETS in vars(module) and module is not model
        ),
    )


def _substitutes(model: PreTrainedModel, blocks: Sequence[nn.Module]) -> tuple[tuple[int, int], ...]:
    """Each of the config's own tokens for which a model with several modalities embeds another."""
    config = model.config
    named = [value for name, value in vars(config).items() if name.endswith(("_token_id", "_token_index"))]
    found = []
    for token in dict.fromkeys(one for one in named if type(one) is int and config.get_text_config() is not config):
        trial = OutlineTrial(model, blocks, 3, gives_positions=True, first_token=token)
        (embedded,) = {int(use.only_input()[0]) for use in trial.uses if trial.is_lookup_of_tokens(use)}
        if embedded != token:
            found.append((token, embedded))
    return tuple(found)


def _observe(trial: OutlineTrial, windows: tuple[int, ...] | None = None) -> ModelOutline:
    """Raises unless the trial went as the formula says, with these windows if they are given."""
    uses = [use for use in trial.uses if use.module not in trial.blocks]
    block_uses = [use for use in trial.uses if use.module in trial.blocks]
    require([use.module for use in block_uses] == list(trial.blocks), "it does not call each block once, in order")
    rope_uses = [use for use in uses if isinstance(use.output, tuple)]
    first_block = trial.uses.index(block_uses[0])
    before = [use for use in trial.uses[:first_block] if use not in rope_uses]
    *norms, head = [use for use in trial.uses[first_block:] if use not in (*block_uses, *rope_uses)]

    embedding, *others = sorted(before, key=lambda use: use.module is not trial.embedding)
    embeds_tokens = embedding.module is trial.embedding and torch.equal(embedding.only_input(), trial.tokens)
    require(embeds_tokens, "it does not embed the tokens as they are")
    has_factors = any(takes_factor(block) for block in trial.blocks if trial.is_own(block))
    position_embeddings = [] if has_factors else others
    require(len(position_embeddings) <= 1 and len(norms) <= 1 and head.module is trial.head, "it has other layers")
    embedded = block_uses[0].first_input()
    for use in position_embeddings:
        require(trial.are_positions(use.only_input()), "it embeds other positions")
        embedded = embedded - use.output
    multiplier = _factor_between(embedded, embedding.output, "it does more than scale the embeddings")

    chain = [*block_uses, *norms, head]
    for earlier, later in pairwise(chain):
        given = later.first_input() if later in block_uses else later.only_input()
        require(torch.equal(given, earlier.hidden_output()), "it changes the hidden states between two layers")

    ropes: list[Rope] = []
    rope_of_block = []
    for use in block_uses:
        rope = _rope_of(use, rope_uses, trial)
        if rope is not None and rope not in ropes:
            ropes.append(rope)
        rope_of_block.append(0 if rope is None else ropes.index(rope))

    scale, softcap = _scale_and_softcap(head.output, trial.output.logits)
    is_plain_output = set(trial.output.keys()) == {"logits", "cache"} and trial.output.cache is trial.cache
    require(is_plain_output, "it returns more than the logits and its cache")
    return ModelOutline(
        embedding=embedding.module,
        multiplier=multiplier,
        position_embedding=position_embeddings[0].module if position_embeddings else None,
        factors=_block_factors(others, block_uses, trial) if has_factors else None,
        blocks=tuple(trial.blocks),
        windows=_windows(block_uses, trial, windows),
        ropes=tuple(ropes),
        rope_of_block=tuple(rope_of_block),
        norm=norms[0].module if norms else None,
        head=head.module,
        scale=scale,
        softcap=softcap,
        widens_logits=trial.output.logits.dtype == torch.float32,
        output_class=type(trial.output),
    )


def _block_factors(uses: Sequence[Use], block_uses: Sequence[Use], trial: OutlineTrial) -> BlockFactors:
    """`uses` are of the layers before the blocks, but for the tokens' embedding."""
    otherwise = "it makes its blocks' inputs in another way"
    require(len(uses) == 3 and all(map(trial.is_own, trial.blocks)), otherwise)
    embedding, projection, norm = uses
    reads_hidden_states = torch.equal(projection.only_input(), block_uses[0].first_input())
    require(torch.equal(embedding.only_input(), trial.tokens) and reads_hidden_states, otherwise)
    given = torch.stack([use.arguments()[FACTOR_ARGUMENT] for use in block_uses], dim=2)
    projection_scale = _factor_between(norm.only_input(), projection.output.view(given.shape), otherwise)
    scale = _factor_between(given, norm.output + embedding.output.view(given.shape), otherwise)
    return BlockFactors(embedding.module, projection.module, projection_scale, norm.module, scale)


def _factor_between(product: Tensor, given: Tensor, otherwise: str) -> float:
    factor = _rounded((product * given).sum() / given.square().sum())
    require(is_close(product, given * factor, 1e-6), otherwise)
    return factor


def _rounded(number: Tensor) -> float:
    """To fp32, so that two trials find the same."""
    return float(number.float())


def _windows(block_uses: Sequence[Use], trial: OutlineTrial, known: tuple[int, ...] | None) -> tuple[int, ...]:
    """Each block's window, or 0. Raises unless its mask hides the padding and what lies beyond that, and no more."""
    by_mask: dict[tuple[int, int | None], int] = {}
    windows = []
    for index, use in enumerate(block_uses):
        is_own = trial.is_own(use.module)
        attends, recurs = is_own and attentions_of(use.module), is_own and has_recurrence(use.module)
        arguments = use.arguments() if attends or recurs else {}
        has_cache = any(value is trial.cache for value in arguments.values())
        require(has_cache or not arguments, "a block is not given the cache")
        if not attends:
            require(arguments.get("attention_mask") is None, "a recurrence is given a mask for one token")
            windows.append(0)
            continue
        key = id(arguments["attention_mask"]), None if known is None else known[index]
        if key not in by_mask:
            by_mask[key] = _window_of(arguments["attention_mask"], trial.padding_mask, key[1])
        windows.append(by_mask[key])
    return tuple(windows)


def _window_of(mask: Tensor, padding_mask: Tensor, window: int | None) -> int:
    rows, length = padding_mask.shape
    require(mask.shape == (rows, 1, 1, length), "a mask has another shape")
    shown = mask[:, 0, 0]
    if mask.dtype != torch.bool:
        require(((shown == 0) | (shown < -1e30)).all(), "a mask holds a bias")
        shown = shown == 0
    if window is None:  # the first row has no padding
        window = 0 if shown[0].all() else int(shown[0].sum())
    expected = padding_mask.bool()
    if window:
        expected[:, :-window] = False
    require(torch.equal(shown, expected), "a mask is more than padding and a window")
    return window


def _rope_of(block_use: Use, rope_uses: Sequence[Use], trial: OutlineTrial) -> Rope | None:
    """The call that made the block's tables. None if the block takes none, or is another stage's."""
    rotary = rotary_of(block_use.module) if trial.is_own(block_use.module) else None
    if rotary is None or (
        rotary.is_optional and not rope_uses and block_use.arguments()["position_embeddings"] is None
    ):
        return None
    first, second = block_use.arguments()["position_embeddings"]
    for use in rope_uses:
        if use.output[0] is first and use.output[1] is second:
            args = tuple(_named(value, trial) for value in use.args)
            kwargs = tuple((name, _named(value, trial)) for name, value in use.kwargs.items())
            require(_POSITIONS in (*args, *dict(kwargs).values()), "RoPE is not given the positions")
            (positions,) = (one for one in (*use.args, *use.kwargs.values()) if _named(one, trial) == _POSITIONS)
            planes = len(positions) if positions.ndim == 3 else 0
            return Rope(use.module, args, kwargs, rotary.has_sin_first, planes)
    raise Mismatch("it changes RoPE's tables")


def _named(value: object, trial: OutlineTrial) -> object:
    if not isinstance(value, Tensor):
        require(value is None or isinstance(value, str), "RoPE is given a number")
        return value
    if value.is_floating_point():
        return _HIDDEN
    require(trial.are_positions(value) or trial.are_last_planes(value), "RoPE is given other positions")
    return _POSITIONS


def _fixed_angles(rope: Rope) -> int:
    """How many positions may be asked for before the angles of the earlier ones change."""
    rope = rope._replace(module=copy.deepcopy(rope.module))  # dynamic RoPE remembers the longest row
    like = torch.empty(0, device="cpu")

    def early_sines(last_position: int) -> Tensor:
        return rope.tables(like, torch.tensor([[1, last_position]], device="cpu"))[1][:, 0]

    def changes_them(last_position: int) -> bool:
        expected = early_sines(1)
        try:
            return not torch.equal(early_sines(last_position), expected)
        except (IndexError, RuntimeError):  # its table ends before that
            return True

    early_sines(1)  # raises if the module reads more of the hidden states than their dtype
    if not changes_them(_MOST_POSITIONS):
        return _MOST_POSITIONS
    return bisect.bisect_left(range(_MOST_POSITIONS), True, key=changes_them)


def _scale_and_softcap(given: Tensor, logits: Tensor) -> tuple[float, float]:
    """`given` is what the head's probe returned: its first number is tiny, and its second huge."""
    require(logits.shape == given.shape, "it changes the shape of the logits")
    logits = logits.double()
    tiny, huge = logits.flatten()[:2] / given.flatten()[:2]
    is_capped = not torch.isclose(tiny, huge, rtol=1e-5)
    scale = _rounded(tiny)
    softcap = _rounded(logits.flatten()[1]) if is_capped else 0.0
    expected = softcap * torch.tanh(scale * given / softcap) if is_capped else scale * given
    require(torch.allclose(logits, expected, rtol=1e-6, atol=0), "it does more than scale and cap the logits")
    return scale, softcap
