"""Chooses a model's runner, by trying each on a few tokens against the model's own `generate`.

Every rank gets the same logits from these calls, so all choose alike.
"""

import bisect
import math
import warnings
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from transformers import DynamicCache, GenerationConfig, PreTrainedModel
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from oslo.compat.fields import overriding
from oslo.decoding.install import weights_of
from oslo.distributed.collectives import all_gather_objects
from oslo.families.answer import Mismatch, ask, require
from oslo.inference.cache_size import CacheNeeds
from oslo.inference.flat_probe import prepare_for_flat_batches
from oslo.inference.flat_runner import FlatRunner
from oslo.inference.lora import Adapters
from oslo.inference.model_runner import ModelRunner, PagedRunner, TurnRunner, compute_dtype, trial_chunk
from oslo.inference.padded_runner import PaddedRunner
from oslo.inference.request import Request, Step
from oslo.inference.stages import forward_alone, stage_to_overlap
from oslo.kernels.closeness import difference
from oslo.kernels.paged_attention import PAGE_TOKENS
from oslo.mixers.flat.storage import STATES, WHOLE_CONTEXT
from oslo.runtime.state import ParallelModel

_PROMPT = [3, 4, 5]
_LONGER_PROMPT = list(range(3, 14))
_LONGEST = 2**16  # tokens, for a model that states no limit


@dataclass(frozen=True)
class RunnerChoice:
    """What the probes have found. It holds no reference to the model."""

    kind: type[ModelRunner]
    attributes: dict[str, object] = field(default_factory=dict)
    needs: CacheNeeds = field(default_factory=CacheNeeds)

    def build(self, model: PreTrainedModel, adapters: Adapters) -> ModelRunner:
        runner = self.kind(model, adapters)
        vars(runner).update(self.attributes)
        return runner


@torch.no_grad()
def choose_runner(model: ParallelModel, adapters: Adapters) -> RunnerChoice:
    """The fastest that changes no logits: a flat batch, padded rows, or one request at a time."""
    name = type(model).__name__
    token, expected = _second_step_of_generate(model)
    if flat := ask(_takes_flat_batches, FlatRunner(model, adapters), token, expected):
        return cast(RunnerChoice, flat.finding)
    if not (answer := ask(_runs_in_turn, TurnRunner(model, adapters), token, expected)):
        raise ValueError(f"{name} generates in a way of its own ({answer.reason}). Use deployment=True for it.")
    if padded := ask(_takes_padded_rows, PaddedRunner(model, adapters), token, expected):
        warnings.warn(f"{name} copies its cache for attention in each step, since {flat.reason}.", stacklevel=1)
        return cast(RunnerChoice, padded.finding)
    warnings.warn(f"{name} cannot share a batch, so its answers take turns: {flat.reason}.", stacklevel=1)
    return RunnerChoice(TurnRunner)


def _require_same(model: PreTrainedModel, found: Tensor, expected: Tensor, otherwise: str) -> None:
    """Compares logits by the 2-norm, in which the rounding of 16 bits or of int8 weights averages out."""
    is_exact = compute_dtype(model) == torch.float32 and weights_of(model) is None
    require(difference(found, expected, norm=2) <= (1e-4 if is_exact else 0.2), otherwise)


def _second_step_of_generate(model: PreTrainedModel) -> tuple[int, Tensor]:
    """The first token that `generate` chooses, and the logits that follow it."""
    prompt = torch.tensor([_PROMPT], device=model.device)
    own = model.generation_config
    tokens = {name: getattr(own, name) for name in ("bos_token_id", "decoder_start_token_id")}
    # Not its own settings, by which it might stop early, need a tokenizer, or take several tokens in a step.
    with overriding(model, generation_config=GenerationConfig(**tokens, pad_token_id=0, use_cache=own.use_cache)):
        options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
        generate = cast(Any, model).generate  # transformers declares it on a mixin alone
        made = generate(prompt, attention_mask=torch.ones_like(prompt), **options)
    return int(made.sequences[0, -2]), made.logits[1][0]


def _runs_in_turn(runner: TurnRunner, token: int, expected: Tensor) -> None:
    (call,) = runner.plan(Step([trial_chunk(0, _PROMPT)], [Request(0, _PROMPT, 2)], [], []))
    runner.run(call)
    found = runner.run([trial_chunk(0, [token], len(_PROMPT))])[0]
    _require_same(runner.model, found, expected, "its forward gives other logits than its generate")


def _shares_a_batch(runner: PagedRunner, token: int, expected: Tensor) -> None:
    runner.storage.resize({WHOLE_CONTEXT: 3, STATES: 2})
    prompts = [_PROMPT, _LONGER_PROMPT]
    for call in runner.plan(Step([trial_chunk(row, prompt) for row, prompt in enumerate(prompts)], [], [], [])):
        runner.run(call)
    found = runner.run([trial_chunk(row, [token], len(prompt)) for row, prompt in enumerate(prompts)])[0]
    _require_same(runner.model, found, expected, "a row's logits change beside a longer one")


def _choice(runner: PagedRunner, **attributes: object) -> RunnerChoice:
    """For a runner that has passed."""
    model = cast(ParallelModel, runner.model)
    mixes_adapters = all(ask(_mixes_with_base, runner, adapter) for adapter in runner.adapters.names)
    if not mixes_adapters:
        name = type(model).__name__
        warnings.warn(f"{name} reorders rows before an adapted layer, so its adapters take turns.", stacklevel=1)
    sizes = runner.storage.bytes_per_place()
    of_stages = [(sizes, runner.storage.steps_differ)]
    if model.mpu is not None:
        of_stages = all_gather_objects(of_stages[0], model.mpu.pipeline)
    own = Counter({kind: sizes[kind] for theirs, _ in of_stages for kind in theirs})
    needs = CacheNeeds(own, steps_differ=any(differ for _, differ in of_stages))
    return RunnerChoice(type(runner), attributes | {"mixes_adapters": mixes_adapters}, needs)


def _takes_flat_batches(runner: FlatRunner, token: int, expected: Tensor) -> RunnerChoice:
    model = cast(ParallelModel, runner.model)
    prepare_for_flat_batches(model)
    _shares_a_batch(runner, token, expected)
    call = [trial_chunk(0, _PROMPT)]
    logits = runner.run(call)
    with overriding(runner, reported_length=_context_of(model) - len(_PROMPT)):
        require(torch.equal(runner.run(call), logits), "it takes its cache's length for a token's position")
    choice = _choice(runner)
    return replace(choice, attributes=choice.attributes | {"divides_logits": bool(ask(_divides_logits, runner))})


def _divides_logits(runner: FlatRunner) -> None:
    """Whether what the model does to its head's output works on a tensor rank's part of that."""
    model = cast(ParallelModel, runner.model)
    mesh, stage = model.mpu, stage_to_overlap(model)
    if mesh is None or mesh.tensor.size == 1 or (mesh.pipeline.size > 1 and stage is None):
        raise Mismatch("it has no tensor ranks, or all its stages get the logits")
    call = [trial_chunk(0, _PROMPT)]

    def has_own_part(whole: Tensor) -> None:
        # Only the head runs otherwise, after the last exchange between the ranks, so each may fail by itself.
        with overriding(runner, divides_logits=True):
            part = runner.run(call)
        if mesh.is_pipeline_last_stage():
            own = model.get_output_embeddings().tokens
            require(torch.equal(part, whole[:, own.start : own.stop]), "it needs all of its logits")

    with overriding(runner, forward=model if stage is None else partial(forward_alone, model, stage)):
        answer = ask(has_own_part, runner.run(call))
    require(all(all_gather_objects(bool(answer), mesh.model)), "it needs all of its logits")


def _takes_padded_rows(runner: PaddedRunner, token: int, expected: Tensor) -> RunnerChoice:
    require(_has_plain_cache(runner), "its cache or its positions are not those of plain attention")
    _shares_a_batch(runner, token, expected)
    _masks_window(runner)
    return _choice(runner, pads_within=_harmless_padding(runner))


def _context_of(model: PreTrainedModel) -> int:
    return max(getattr(model.config.get_text_config(), "max_position_embeddings", None) or _LONGEST, len(_PROMPT) + 1)


def _harmless_padding(runner: PaddedRunner) -> float:
    """The length up to which a row may be padded. Llama 4, for one, takes the cache's length for a token's position.

    Only the reported length changes between these calls, and no shape does. So the logits must agree bit for bit,
    which shows in 16 bits what a tolerance would hide.
    """
    own = len(_PROMPT) + 1
    longest = _context_of(runner.model)

    def logits_at(length: int) -> Tensor:
        with overriding(runner, feigned_padding=length - own):
            return runner.run([trial_chunk(0, _PROMPT[:1], len(_PROMPT))])

    def differs(length: int) -> bool:
        return not torch.equal(logits_at(length), expected)

    runner.run([trial_chunk(0, _PROMPT)])
    expected = logits_at(own)
    try:
        if differs(own + 1):
            return 0
        if not differs(longest):
            return math.inf
    except Exception:  # it takes the length for a tensor's size, which `_shares_a_batch` has tried with real padding
        return math.inf
    return bisect.bisect_left(range(longest), True, lo=own, key=differs) - 1


def _has_plain_cache(runner: PaddedRunner) -> bool:
    """Whether each layer caches only its own keys and values, and the model takes any positions row by row."""
    config = runner.model.config.get_text_config()
    if runner.model.config.is_encoder_decoder or "cache" not in runner.argument_names:
        return False
    if "position_ids" not in runner.argument_names and hasattr(config, "max_position_embeddings"):
        return False
    kinds = {type(layer) for layer in DynamicCache(config=config).layers}
    return kinds <= {DynamicLayer, DynamicSlidingWindowLayer} and not getattr(config, "num_kv_shared_layers", 0)


def _masks_window(runner: PaddedRunner) -> None:
    """Padded rows keep every token, and some models rely on their cache to drop those beyond a sliding window.

    One that has layers of both kinds cannot: their caches differ in length, so each kind has its own mask.
    """
    config = runner.model.config.get_text_config()
    windows = [getattr(layer, "sliding_window", math.inf) for layer in DynamicCache(config=config).layers]
    window = max(windows, default=math.inf)
    if window < getattr(config, "max_position_embeddings", math.inf):
        expected = _logits_after(runner, 0, int(window))
        found = _logits_after(runner, 1e4, int(window))
        _require_same(runner.model, found, expected, "it relies on its cache to drop tokens beyond its window")


def _logits_after(runner: PaddedRunner, value: float, distance: int) -> Tensor:
    """The logits of a token that has cached values of this size that far behind it, and zeros between."""
    for keys, values in runner.storage.all_pages():
        keys.zero_()
        values.zero_()[1, :, 0] = value
    last = distance // PAGE_TOKENS
    table = [1, *[2] * (last - 1), 3] if last else [1]
    return runner.run([trial_chunk(0, _PROMPT[:1], distance)._replace(tables={WHOLE_CONTEXT: table})])[0]


def _mixes_with_base(runner: PagedRunner, adapter: str) -> None:
    """Whether a row with the adapter and one without give in one call what they give in two."""
    chunks = [trial_chunk(0, _LONGER_PROMPT)._replace(adapter=adapter), trial_chunk(1, _LONGER_PROMPT[::-1])]
    expected = torch.cat([runner.run([chunk]) for chunk in chunks])
    _require_same(runner.model, runner.run(chunks), expected, "it reorders rows before an adapted layer")
