"""`model.generate_batch`: transformers' arguments and results, on oslo's engine."""

import copy
import time
from contextlib import nullcontext
from dataclasses import replace

from tqdm.auto import tqdm
from transformers import ContinuousBatchingConfig, GenerationConfig
from transformers.generation.continuous_batching.requests import GenerationOutput, RequestStatus

from oslo.checkpoint.generation import stop_tokens
from oslo.distributed.random import seeded
from oslo.inference import generation_settings, processors
from oslo.inference.cache_size import CacheLimits, fixed_rope_length
from oslo.inference.local import MOST_ROWS, answer_all
from oslo.inference.request import Output, Request
from oslo.runtime.state import ParallelModel

_LONGEST = 2**16  # tokens, for a model that states no limit


def generate_batch(
    model: ParallelModel,
    inputs: list[list[int]],
    config: GenerationConfig,
    batching: ContinuousBatchingConfig,
    record_timestamps: bool,
    progress_bar: bool,
    max_new_tokens: int | None,
) -> dict[str, GenerationOutput]:
    """See the model's method."""
    copies = config.num_return_sequences or 1
    max_new_tokens = config.max_new_tokens if max_new_tokens is None else max_new_tokens
    template = _template(model, config, batching)
    text_config = model.config.get_text_config()
    context = fixed_rope_length(text_config) or getattr(text_config, "max_position_embeddings", None) or _LONGEST
    requests, results = [], []
    for place, given in enumerate(inputs):
        prompt = [int(token) for token in given]
        max_tokens = context - len(prompt) if max_new_tokens is None else max_new_tokens
        for name in (*(f"req_{place}__child#{child}" for child in range(copies - 1)), f"req_{place}"):
            cache_key = None if batching.allow_block_sharing else name
            requests.append(replace(template, prompt=prompt, max_tokens=max_tokens, cache_key=cache_key))
            results.append(GenerationOutput(name, list(prompt), timestamps=[] if record_timestamps else None))

    limits = CacheLimits(
        max_batch_size=batching.max_requests_per_batch or MOST_ROWS,
        max_context=max_new_tokens and max((len(one.prompt) + one.max_tokens for one in requests), default=None),
        max_cache_tokens=batching.num_blocks and batching.num_blocks * batching.page_size,
        prefill_tokens=batching.max_batch_tokens,
    )
    is_first_rank = model.mpu is None or model.mpu.world.rank == 0
    with (
        tqdm(total=len(requests), unit="request", disable=not (progress_bar and is_first_rank)) as progress,
        nullcontext() if batching.seed is None else seeded(batching.seed, model.device),
    ):
        answer_all(model, requests, limits, lambda output: progress.update(_note(results[output.request_id], output)))
    return {result.request_id: result for result in results}


def _template(model: ParallelModel, config: GenerationConfig, batching: ContinuousBatchingConfig) -> Request:
    """What all the requests share. As in transformers, a setting that the config leaves out does nothing."""
    if config.stop_strings:
        raise ValueError("generate_batch has no tokenizer with which to find stop_strings. Use generate.")
    checked = copy.copy(config)
    checked.num_return_sequences = None
    generation_settings.check(checked, model.config.get_text_config().vocab_size, is_served=False)
    return Request(
        id=0,
        prompt=[],
        max_tokens=0,
        end_tokens=tuple(token for token in stop_tokens(config) or stop_tokens(model.config) if token >= 0),
        reports_sampled_logprob=batching.return_logprobs,
        temperature=(config.temperature or 1.0) if config.do_sample else 0.0,
        top_k=config.top_k or 0,
        top_p=1.0 if config.top_p is None else config.top_p,
        min_p=config.min_p or 0.0,
        repetition_penalty=config.repetition_penalty or 1.0,
        rules=processors.rules_of(config, has_grammar=False),
    )


def _note(result: GenerationOutput, output: Output) -> bool:
    """Adds an output to its result, and returns whether that is complete."""
    now = time.perf_counter()
    if output.error is None:
        result.generated_tokens.append(output.token)
        if output.sampled_logprob is not None:
            result.logprobs.append(output.sampled_logprob)
        if result.timestamps is not None:
            result.timestamps.append(now)
    is_first = result.status == RequestStatus.PENDING
    result.lifespan = now if is_first else result.lifespan[0], now
    result.error = output.error
    result.status = RequestStatus.DECODING
    if output.error or output.finish_reason:
        result.status = RequestStatus.FAILED if output.error else RequestStatus.FINISHED
    return result.is_finished()
