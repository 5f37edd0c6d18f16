"""The engine in the caller's process, on the very weights that the model holds. Each rank runs a scheduler."""

import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import TypeVar

import torch
from torch import nn

from oslo.compat.fields import overriding
from oslo.decoding.install import free_copies
from oslo.distributed.collectives import all_gather, all_gather_objects
from oslo.distributed.random import follow_first_rank, seeded
from oslo.families.harness import identity_of
from oslo.inference.cache_size import CacheLimits, CacheSize, affordable, cache_bytes, fixed_rope_length, size_cache
from oslo.inference.engine import InferenceEngine
from oslo.inference.lora import Adapters
from oslo.inference.model_runner import IDLE, TurnRunner, compute_dtype, device_of
from oslo.inference.probes import RunnerChoice, choose_runner
from oslo.inference.request import Output, Request
from oslo.inference.scheduler import Scheduler
from oslo.kernels.weight_casts import sharing_casts
from oslo.parallel.data.choice import engine_of
from oslo.parallel.tensor import exposure
from oslo.runtime.agreement import agree
from oslo.runtime.state import ParallelModel

Result = TypeVar("Result")

MOST_ROWS = 256
_WEIGHTS_SHARE = 0.75  # of the memory that a cache may take, for weights that are gathered
_PREFILL_TOKENS = 2048  # nobody waits for a single token here

_choices: weakref.WeakKeyDictionary[ParallelModel, tuple[Hashable, RunnerChoice]] = weakref.WeakKeyDictionary()


def answer_all(
    model: ParallelModel,
    requests: Sequence[Request],
    limits: CacheLimits = CacheLimits(MOST_ROWS),  # noqa: B008
    on_output: Callable[[Output], object] = lambda output: None,
) -> list[list[Output]]:
    """Each request's outputs, of which the last has a finish reason or an error. The cache is freed before it returns.

    Call it on every rank of a replica, with the same requests. Under FSDP2, ZeRO 3 or expert ranks, every replica has
    to call it, with any number of requests. It follows the caller's autocast, and any adapter that is active.

    Args:
        requests: their ids are replaced by their places. With no `limits.max_context`, an answer is cut, with a
            warning, to what the free memory holds.
        on_output: is told of each output as it comes.
    """
    requests = [replace(request, id=place) for place, request in enumerate(requests)]
    _check(model, requests)
    if model.mpu is not None:
        follow_first_rank(model.mpu.replica, model.mpu.device)
    return _run(model, partial(_answer, model, requests, limits, on_output))


def why_not_batched(model: ParallelModel) -> str | None:
    """Why `answer_all` would refuse the model, or run one request at a time. Call it on every rank."""
    if has_prompt_adapter(model):
        return "the adapter changes or reads the prompt"
    try:
        with seeded(0, device_of(model)):  # an engine draws a seed
            runner = _run(model, lambda: _engine_for(model).runner)
    except ValueError:
        return f"{type(model).__name__} generates in a way of its own"
    return f"{type(model).__name__} cannot share a batch there" if isinstance(runner, TurnRunner) else None


def length_obstacle(model: ParallelModel, tokens: int) -> str | None:
    """Why a prompt and its answer may not have so many tokens."""
    longest = fixed_rope_length(model.config.get_text_config())
    if longest is None or tokens <= longest:
        return None
    return f"a sequence may exceed {longest} tokens, beyond which it would change this model's RoPE for all"


def shares_with_other_replicas(model: ParallelModel) -> bool:
    """Whether it has only a part of the weights or of the experts, so that all replicas must generate equally often."""
    mesh = model.mpu
    return mesh is not None and mesh.gradient.size > 1 and (engine_of(model).partitions_weights or mesh.expert.size > 1)


@torch.no_grad()
@exposure.plain_weights()
def with_whole_weights(model: ParallelModel, run: Callable[[], Result]) -> Result:
    """Gathers the weights of FSDP2 or ZeRO 3 once for all of `run`'s calls, if they fit. Call it on every rank."""
    mesh = model.mpu
    engine = engine_of(model)
    if mesh is None or not engine.gathers_in_calls:
        return run()
    # ZeRO 3's parameters have lost their shapes. Two bytes are for a copy under autocast.
    needed = sum(getattr(one, "ds_numel", one.numel()) * (one.element_size() + 2) for one in model.parameters())
    if all(all_gather_objects(needed <= _WEIGHTS_SHARE * _free_bytes(model), mesh.world)):
        return engine.with_whole_weights(run)
    warnings.warn("The whole weights do not fit beside a cache, so each token gathers them again.", stacklevel=1)
    return run()


def _run(model: ParallelModel, run: Callable[[], Result]) -> Result:
    def with_weights() -> Result:
        engine = engine_of(model)
        engine.before_call()
        with nullcontext() if engine.gathers_in_calls else sharing_casts({}), _lent_to_decoder(model):
            return engine.with_weights(run)

    with evaluating(model):
        return with_whole_weights(model, with_weights)


@contextmanager
def _lent_to_decoder(model: ParallelModel) -> Iterator[None]:
    """Afterwards the native step checks the model again, and keeps no 16-bit copies and no gathered weights."""
    if model._decoder is None:
        yield
        return
    settings = model._decoder.settings
    try:
        with overriding(settings, is_frozen=settings.is_frozen):
            yield
    finally:
        if settings.copies is settings.bfloat16 or engine_of(model).partitions_weights:
            free_copies(model)


def has_prompt_adapter(model: ParallelModel) -> bool:
    configs = getattr(model, "peft_config", {}).values()
    return hasattr(model, "has_virtual_tokens") or any(getattr(one, "alora_invocation_tokens", None) for one in configs)


def _check(model: ParallelModel, requests: Sequence[Request]) -> None:
    if has_prompt_adapter(model):
        raise ValueError("Continuous batching cannot follow an adapter that changes or reads the prompt. Use generate.")
    if model.config.is_encoder_decoder and shares_with_other_replicas(model):
        raise ValueError("An encoder-decoder whose replicas share weights or experts cannot batch so. Use generate.")
    if model._is_sharded:
        numbers = [number for one in requests for number in (len(one.prompt), one.max_tokens, *one.prompt)]
        agree(model, {"input_ids": torch.tensor([[len(requests), *numbers]], device="cpu")}, is_generating=True)
    vocabulary = (model._placement and model._placement.vocab_size) or model.config.get_text_config().vocab_size
    for request in requests:
        if not request.prompt or request.max_tokens < 1:
            raise ValueError(f"Prompt {request.id} is empty, or has no room for an answer.")
        if not 0 <= min(request.prompt) <= max(request.prompt) < vocabulary:
            raise ValueError(f"Prompt {request.id} has a token outside the model's {vocabulary}.")
        if obstacle := length_obstacle(model, len(request.prompt) + request.max_tokens):
            raise ValueError(f"With prompt {request.id}, {obstacle}. Lower max_new_tokens, or use generate.")


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Afterwards each module has the mode that it had."""
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


def runner_choice(model: ParallelModel, adapters: Adapters) -> RunnerChoice:
    """The probes run again only once the model has changed in more than its weights' values."""

    def state() -> Hashable:
        return identity_of(model), tuple(map(type, model.modules())), model.dtype, compute_dtype(model), model.device

    if model not in _choices or _choices[model][0] != state():
        choice = choose_runner(model, adapters)
        _choices[model] = state(), choice
    return _choices[model][1]


def _engine_for(model: ParallelModel) -> InferenceEngine:
    adapters = Adapters(model, {})
    return InferenceEngine(model, adapters, choice=runner_choice(model, adapters))


def _answer(
    model: ParallelModel, requests: list[Request], limits: CacheLimits, on_output: Callable[[Output], object]
) -> list[list[Output]]:
    engine = _engine_for(model)
    size = _cache_size(model, engine, requests, limits)
    capacity = engine.allocate(size)
    scheduler = Scheduler(capacity, size.rows)
    sides = 0 if model.config.is_encoder_decoder else 1
    for request in requests:
        room = size.context - sides * len(request.prompt)
        if room < 1 or len(request.prompt) > size.context:
            raise ValueError(f"Prompt {request.id} has {len(request.prompt)} tokens; the cache holds {size.context}.")
        scheduler.add(replace(request, max_tokens=min(request.max_tokens, room)))

    mesh = model.mpu
    weights_move = engine_of(model).gathers_in_calls  # each call gathers them into other memory
    in_lockstep = mesh is not None and (weights_move or mesh.expert.size > 1)
    answers: list[list[Output]] = [[] for _ in requests]
    decoding_steps = 0
    while True:
        is_busy = bool(scheduler.waiting or scheduler.running)
        step = scheduler.schedule()
        calls = engine.runner.plan(step)
        if mesh is not None and in_lockstep:
            of_replicas = all_gather(torch.tensor([is_busy, len(calls)], device="cpu"), mesh.gradient)
            is_busy, most_calls = of_replicas.amax(0).tolist()
            calls += [[IDLE]] * (most_calls - len(calls))
        if not is_busy:
            return answers
        outputs = engine.run(step, calls)
        if {len(chunk.tokens) for chunk in step.chunks} == {1}:
            decoding_steps += 1
        if model._decoder is not None and not weights_move and decoding_steps > capacity.steps_in_flight:
            model._decoder.settings.is_frozen = True  # every stage's has checked the model, which nothing here changes
        if mesh is not None and mesh.pipeline.size > 1:
            outputs = [output for own in all_gather_objects(outputs, mesh.pipeline) for output in own]
        for output in outputs:
            answers[output.request_id].append(output)
            on_output(output)
            if output.finish_reason or output.error:
                scheduler.remove(output.request_id, has_failed=bool(output.error))
            else:
                scheduler.update(output)


def _cache_size(
    model: ParallelModel, engine: InferenceEngine, requests: list[Request], limits: CacheLimits
) -> CacheSize:
    """The same on all the ranks of a replica, and no larger than these requests can fill."""
    rows = max(1, min(limits.max_batch_size, len(requests)))
    context = max((len(request.prompt) + request.max_tokens for request in requests), default=1)
    limits = limits._replace(max_batch_size=rows, is_encoder_decoder=model.config.is_encoder_decoder)
    wanted = CacheSize(0, context, rows, prefill_tokens=limits.prefill_tokens or _PREFILL_TOKENS)
    mesh = model.mpu
    own = affordable(engine.needs, wanted, _free_bytes(model))
    of_ranks = [own] if mesh is None else all_gather_objects(own, mesh.replica)
    pages, context = size_cache(limits, context, min(room.tokens for room in of_ranks))
    return wanted._replace(pages=pages, context=context, slots=min(room.slots for room in of_ranks))


def _free_bytes(model: ParallelModel) -> int:
    """What this rank's cache may take. Ranks on CPUs share their memory."""
    mesh, device = model.mpu, device_of(model)
    return cache_bytes(device) // (mesh.world.size if mesh is not None and device.type == "cpu" else 1)
