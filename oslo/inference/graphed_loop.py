"""`generate`'s loop on a GPU, where each token is one replay of a CUDA graph over a paged cache.

The tokens are chosen by transformers' own processors and draws. A call that could tell the difference, by a hook or by
the cache that it gets back, runs transformers' loop.
"""

import os
import threading
import warnings
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import DynamicCache, GenerationConfig, LogitsProcessorList, MaxLengthCriteria, StoppingCriteriaList
from transformers.generation import BaseStreamer

from oslo.compat.torch_private import forward_hook_tables
from oslo.compat.transformers_private import padding_token
from oslo.decoding.loop import has_plain_settings, has_stock_steps
from oslo.decoding.watch import is_harmless, may_reach_model
from oslo.distributed.collectives import all_gather_objects
from oslo.distributed.random import seeded
from oslo.families.answer import in_one_line
from oslo.inference import local
from oslo.inference.block_manager import pages_for
from oslo.inference.cache_size import cache_bytes
from oslo.inference.flat_runner import FlatRunner
from oslo.inference.graphs import runs_calls, warn_of_no_graphs, why_never
from oslo.inference.lora import Adapters
from oslo.inference.model_runner import CallChunks
from oslo.inference.request import Chunk, Step
from oslo.kernels.weight_casts import sharing_casts
from oslo.mixers.flat.storage import STATES, WHOLE_CONTEXT, Copy
from oslo.runtime.state import ParallelModel

_FEWEST_TOKENS = 16  # that may follow the prompt. A capture costs several eager steps
_CACHE_SHARE = 0.5  # of what a server's cache would take, since the prompts are read in one pass
_ARGUMENTS = {"attention_mask", "position_ids", "cache", "use_cache", "logits_to_keep"}


def generate_tokens(model: ParallelModel, other_loop: Callable[..., Any], input_ids: Tensor, **call: Any) -> Any:
    """Takes the arguments of transformers' loop, and returns what it does. Tensor ranks call it together."""
    arguments = dict(call)  # what is left of them is the model's
    logits_processor: LogitsProcessorList = arguments.pop("logits_processor")
    stopping_criteria: StoppingCriteriaList = arguments.pop("stopping_criteria")
    generation_config: GenerationConfig = arguments.pop("generation_config")
    streamer: BaseStreamer | None = arguments.pop("streamer", None)
    if arguments.pop("synced_gpus", False) or os.environ.get("OSLO_CUDA_GRAPHS") == "0":
        return other_loop(input_ids, **call)

    is_plain = (
        has_plain_settings(generation_config, logits_processor, stopping_criteria)
        and not generation_config.return_dict_in_generate
        and _is_unwatched(model, [streamer, *logits_processor, *stopping_criteria])
    )
    prompts = _prompts_of(input_ids, arguments) if is_plain else None
    new_tokens = min(_max_lengths(stopping_criteria), default=0) - input_ids.shape[1]
    all_are_ready = _on_all_ranks(model, prompts is not None and new_tokens >= _FEWEST_TOKENS)
    answers = _start(model, prompts, new_tokens) if all_are_ready and prompts else None
    if answers is None:
        return other_loop(input_ids, **call)

    has_end_tokens = any(hasattr(criterion, "eos_token_id") for criterion in stopping_criteria)
    padding = padding_token(generation_config) if has_end_tokens else None
    has_ended = torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)
    with sharing_casts({}):
        logits = answers.read_prompts()
        while True:
            scores = logits_processor(input_ids, logits.to(torch.float32, copy=True))  # type: ignore[arg-type]
            tokens = scores.softmax(-1).multinomial(1)[:, 0] if generation_config.do_sample else scores.argmax(-1)
            if padding is not None:
                tokens = tokens.masked_fill(has_ended, padding)
            input_ids = torch.cat([input_ids, tokens[:, None]], dim=1)
            has_ended = has_ended | stopping_criteria(input_ids, None)
            chosen, ended = torch.stack([tokens, has_ended]).tolist()  # the one wait for the device
            if streamer is not None:
                streamer.put(torch.tensor(chosen, device="cpu"))
            if all(ended):
                break
            logits = answers.read_tokens(chosen)
    if streamer is not None:
        streamer.end()
    return input_ids


class _Answers:
    """Rows that advance together. Each has pages of its own for its longest answer, and a slot for its states."""

    def __init__(self, runner: FlatRunner, prompts: list[list[int]], pages: int) -> None:
        runner.storage.resize({WHOLE_CONTEXT: len(prompts) * pages, STATES: len(prompts)})
        runner.divides_logits = False
        self._runner = runner
        self._run = runs_calls(runner)
        self._tables = [range(1 + row * pages, 1 + (row + 1) * pages) for row in range(len(prompts))]
        self._chunks: CallChunks = [
            Chunk(row, prompt, 0, {}, prompt_length=len(prompt), state=1 + row, copies=[Copy(STATES, None, 1 + row)])
            for row, prompt in enumerate(prompts)
        ]

    def read_prompts(self) -> Tensor:
        """The logits that follow them: (rows, vocabulary)."""
        (call,) = self._runner.plan(Step(list(map(self._with_pages, self._chunks)), [], [], []))
        places = {chunk.request_id: place for place, chunk in enumerate(call)}
        return self._run(call)[[places[row] for row in range(len(call))]]

    def read_tokens(self, tokens: list[int]) -> Tensor:
        """The logits that follow each row's next token. They last until the next call."""
        pairs = zip(self._chunks, tokens, strict=True)
        self._chunks = [chunk._replace(tokens=[token], start=chunk.stop, copies=()) for chunk, token in pairs]
        return self._run(list(map(self._with_pages, self._chunks)))

    def _with_pages(self, chunk: Chunk) -> Chunk:
        return chunk._replace(tables={WHOLE_CONTEXT: list(self._tables[chunk.request_id][: pages_for(chunk.stop)])})


def _start(model: ParallelModel, prompts: list[list[int]], new_tokens: int) -> _Answers | None:
    """None, with a warning, if the model cannot have graphs or a cache for the longest answers would not fit."""
    longest = max(map(len, prompts)) + new_tokens
    if obstacle := local.length_obstacle(model, longest):
        warn_of_no_graphs(model, obstacle)
        return None
    adapters = Adapters(model, {})
    try:
        with local.evaluating(model), seeded(0, model.device), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* (copies its cache|cannot share a batch)")  # this call does neither
            choice = local.runner_choice(model, adapters)
    except ValueError as error:
        warn_of_no_graphs(model, f"the engine refuses it ({in_one_line(error)})")
        return None
    runner = choice.build(model, adapters)
    if obstacle := why_never(runner):
        warn_of_no_graphs(model, obstacle)
        return None
    pages = pages_for(longest)
    row_bytes = sum(size * (1 if pool == STATES else pages) for pool, size in choice.needs.bytes_per_place.items())
    if not _on_all_ranks(model, len(prompts) * row_bytes <= _CACHE_SHARE * cache_bytes(model.device)):
        warn_of_no_graphs(model, "a cache for its longest answers does not fit. Lower max_new_tokens")
        return None
    return _Answers(cast(FlatRunner, runner), prompts, pages)


def _max_lengths(criteria: StoppingCriteriaList) -> list[int]:
    return [criterion.max_length for criterion in criteria if isinstance(criterion, MaxLengthCriteria)]


def _is_unwatched(model: ParallelModel, callbacks: list[object]) -> bool:
    """Whether nobody would miss the Python that a replay leaves out, or be disturbed by a capture.

    While a graph is captured, no other thread may draw on that GPU. So a pool of threads keeps transformers' loop.
    """
    decoder = model._decoder
    if decoder is None or model.training or threading.current_thread() is not threading.main_thread():
        return False
    tables = [*forward_hook_tables(), *(table for module in model.modules() for table in forward_hook_tables(module))]
    if not all(is_harmless(hook, decoder.settings) for table in tables for hook in table.values()):
        return False
    if any("forward" in vars(module) for module in model.modules()) or local.has_prompt_adapter(model):
        return False
    return has_stock_steps(model) and not may_reach_model(callbacks, lambda value: isinstance(value, nn.Parameter))


def _prompts_of(input_ids: Tensor, arguments: dict[str, Any]) -> list[list[int]] | None:
    """Each row's tokens. None unless they are all that the call has, with any padding on the left."""
    given = {name: value for name, value in arguments.items() if value is not None}
    kinds = given.pop("mm_token_type_ids", None)  # an image-text model gets these two for text too
    if given.pop("mm_encoder_outputs", None) or (kinds is not None and kinds.any()):
        return None
    cache = given.get("cache")
    has_new_cache = type(cache) is DynamicCache and not getattr(cache, "_is_user_defined", False)
    if not (given.keys() <= _ARGUMENTS and has_new_cache and input_ids.numel()):
        return None
    mask = given.get("attention_mask", torch.ones_like(input_ids))
    if mask.shape != input_ids.shape:
        return None
    is_token = mask.bool()
    is_plain = is_token[:, -1].all() & (is_token[:, 1:] >= is_token[:, :-1]).all() & (mask == is_token).all()
    if (positions := given.get("position_ids")) is not None:  # (rows or 1, length), after any planes
        if positions.shape[-1] != mask.shape[1]:
            return None
        is_plain &= ((positions == is_token.cumsum(1) - 1) | ~is_token).all()
    if not is_plain:
        return None
    return [row[-length:] for row, length in zip(input_ids.tolist(), is_token.sum(1).tolist(), strict=True)]


def _on_all_ranks(model: ParallelModel, holds: bool) -> bool:
    """One rank alone may have a hook, or less memory."""
    mesh = model.mpu
    return holds if mesh is None or mesh.replica.size == 1 else all(all_gather_objects(holds, mesh.replica))
