"""Chooses a model's runner, by trying each on a few tokens against the model's own `generate`.

Every rank gets the same logits from these calls, so all choose alike.
"""

import bisect
import math
import warnings
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import DynamicCache, GenerationConfig, PreTrainedModel
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from oslo.compat.fields import overriding
from oslo.decoding.install import weights_of
from oslo.families.answer import ask, require
from oslo.inference.lora import Adapters
from oslo.inference.model_runner import ModelRunner, PagedRunner, TurnRunner
from oslo.inference.paged_cache import FIRST_SLOT
from oslo.inference.request import BLOCK_TOKENS, Chunk, Request, Step
from oslo.kernels.closeness import difference
from oslo.runtime.state import ParallelModel

_PROMPT = [3, 4, 5]
_LONGER_PROMPT = list(range(3, 14))
_LONGEST = 2**16  # tokens, for a model that states no limit


@torch.inference_mode()
def choose_runner(model: PreTrainedModel, adapters: Adapters) -> ModelRunner:
    """The runner that batches requests, if that changes no logits, or else the one that takes them in turn."""
    name = type(model).__name__
    token, expected = _second_step_of_generate(model)
    if not (answer := ask(_runs_in_turn, TurnRunner(model, adapters), token, expected)):
        raise ValueError(f"{name} generates in a way of its own ({answer.reason}). Use deployment=True for it.")

    paged = PagedRunner(model, adapters, blocks=3)
    if not (answer := ask(_shares_a_batch, paged, token, expected)):
        warnings.warn(f"{name} cannot share a batch, so its answers take turns: {answer.reason}.", stacklevel=1)
        return TurnRunner(model, adapters)
    paged.pads_within = _harmless_padding(paged)
    paged.decodes_in_place = _decodes_in_place(paged)
    paged.mixes_adapters = all(ask(_mixes_with_base, paged, adapter) for adapter in adapters.names)
    if not paged.mixes_adapters:
        warnings.warn(f"{name} reorders rows before an adapted layer, so its adapters take turns.", stacklevel=1)
    return paged


def _require_same(model: PreTrainedModel, found: Tensor, expected: Tensor, otherwise: str) -> None:
    """Compares logits by the 2-norm, in which the rounding of 16 bits or of int8 weights averages out."""
    is_exact = model.dtype == torch.float32 and weights_of(model) is None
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
    (call,) = runner.plan(Step([Chunk(0, _PROMPT, 0, [])], [Request(0, _PROMPT, 2)], [], []))
    runner.run(call)
    found = runner.run([Chunk(0, [token], len(_PROMPT), [])])[0, -1]
    _require_same(runner.model, found, expected, "its forward gives other logits than its generate")


def _shares_a_batch(runner: PagedRunner, token: int, expected: Tensor) -> None:
    require(_has_plain_cache(runner), "its cache or its positions are not those of plain attention")
    prompts = [_PROMPT, _LONGER_PROMPT]
    for row, prompt in enumerate(prompts):
        runner.run([Chunk(row, prompt, 0, [row])])
    found = runner.run([Chunk(row, [token], len(prompt), [row]) for row, prompt in enumerate(prompts)])[0, -1]
    _require_same(runner.model, found, expected, "a row's logits change beside a longer one")
    _masks_window(runner)


def _harmless_padding(runner: PagedRunner) -> float:
    """The length up to which a row may be padded. Llama 4, for one, takes the cache's length for a token's position.

    Only the reported length changes between these calls, and no shape does. So the logits must agree bit for bit,
    which shows in 16 bits what a tolerance would hide.
    """
    own = len(_PROMPT) + 1
    longest = max(getattr(runner.model.config.get_text_config(), "max_position_embeddings", None) or _LONGEST, own)

    def logits_at(length: int) -> Tensor:
        with overriding(runner.pool, feigned_padding=length - own):
            return runner.run([Chunk(0, _PROMPT[:1], len(_PROMPT), [0])])

    def differs(length: int) -> bool:
        return not torch.equal(logits_at(length), expected)

    runner.run([Chunk(0, _PROMPT, 0, [0])])
    expected = logits_at(own)
    try:
        if differs(own + 1):
            return 0
        if not differs(longest):
            return math.inf
    except Exception:  # it takes the length for a tensor's size, which `_shares_a_batch` has tried with real padding
        return math.inf
    return bisect.bisect_left(range(longest), True, lo=own, key=differs) - 1


def _has_plain_cache(runner: PagedRunner) -> bool:
    """Whether each layer caches only its own keys and values, and the model takes any positions row by row."""
    config = runner.model.config.get_text_config()
    if runner.model.config.is_encoder_decoder or "cache" not in runner.argument_names:
        return False
    if "position_ids" not in runner.argument_names and hasattr(config, "max_position_embeddings"):
        return False
    kinds = {type(layer) for layer in DynamicCache(config=config).layers}
    return kinds <= {DynamicLayer, DynamicSlidingWindowLayer} and not getattr(config, "num_kv_shared_layers", 0)


def _masks_window(runner: PagedRunner) -> None:
    """The paged cache keeps every token, and some models rely on theirs to drop those beyond a sliding window.

    One that has layers of both kinds cannot: their caches differ in length, so each kind has its own mask.
    """
    config = runner.model.config.get_text_config()
    windows = [getattr(layer, "sliding_window", math.inf) for layer in DynamicCache(config=config).layers]
    window = max(windows, default=math.inf)
    if window < getattr(config, "max_position_embeddings", math.inf):
        expected = _logits_after(runner, 0, int(window))
        found = _logits_after(runner, 1e4, int(window))
        _require_same(runner.model, found, expected, "it relies on its cache to drop tokens beyond its window")


def _logits_after(runner: PagedRunner, value: float, distance: int) -> Tensor:
    """The logits of a token that has cached values of this size that far behind it, and zeros between."""
    for index, layer in runner.pool.layers.items():
        layer.zero_()
        layer[FIRST_SLOT, runner.pool.key_features[index] :] = value
    last = distance // BLOCK_TOKENS
    blocks = [0, *[1] * (last - 1), 2] if last else [0]
    return runner.run([Chunk(0, _PROMPT[:1], distance, blocks)])[0, -1]


def _decodes_in_place(runner: PagedRunner) -> bool:
    """Whether no layer gathers for a decoding call, on any stage: all stages must plan the same calls."""
    before = runner.pool.gathers
    runner.run([Chunk(0, _PROMPT[:1], 1, [0])])
    gathers = torch.tensor(runner.pool.gathers - before, device=runner.model.device)
    pipeline = cast(ParallelModel, runner.model)._placed().mesh.pipeline
    if pipeline.size > 1:
        dist.all_reduce(gathers, group=pipeline.group)
    return not gathers.item()


def _mixes_with_base(runner: PagedRunner, adapter: str) -> None:
    """Whether a row with the adapter and one without give in one call what they give in two."""
    chunks = [Chunk(0, _LONGER_PROMPT, 0, [0], adapter), Chunk(1, _LONGER_PROMPT[::-1], 0, [1])]
    expected = torch.cat([runner.run([chunk]) for chunk in chunks])
    _require_same(runner.model, runner.run(chunks), expected, "it reorders rows before an adapted layer")
