"""What the engine does with each field of a model's generation config: it is honoured, has no effect, or is refused."""

from dataclasses import replace
from typing import Any

import torch
from transformers import GenerationConfig

from oslo.checkpoint.generation import stop_tokens
from oslo.inference import processors
from oslo.inference.request import Request
from oslo.kernels.sampling_row import Warping

DEFAULT_TOP_K = 50  # that of `generate`

HONOURED = frozenset(
    [
        *("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty"),
        *("max_new_tokens", "max_length", "stop_strings", "bos_token_id", "eos_token_id", "decoder_start_token_id"),
        *processors.FIELDS,
    ]
)
WITHOUT_EFFECT = frozenset(
    [
        # What `generate` returns besides the tokens
        *("output_attentions", "output_hidden_states", "output_logits", "output_scores", "return_dict_in_generate"),
        *("renormalize_logits", "pad_token_id", "transformers_version"),
        # Its speed and memory
        *("use_cache", "cache_config", "max_cache_len", "compile_config", "disable_compile", "prefill_chunk_size"),
        *("continuous_batching_config", "low_memory"),
        # Speculative decoding, which draws from the same distribution
        *("use_mtp", "prompt_lookup_num_tokens", "max_matching_ngram_size", "assistant_early_exit"),
        *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
        *("assistant_lookbehind", "target_lookbehind", "speculation_type"),
        # Read by beam search alone, which is refused
        *("early_stopping", "length_penalty", "num_beam_groups", "diversity_penalty"),
    ]
)
# The values, besides None, with which these ask for nothing. Any other is refused, as is any field not listed here.
REFUSED_UNLESS: dict[str, tuple[Any, ...]] = {
    "assistant_ensemble_weight": (),
    "cache_implementation": (
        *("dynamic", "dynamic_full", "offloaded", "static", "offloaded_static", "sliding_window", "paged"),
        *("hybrid", "hybrid_chunked", "offloaded_hybrid", "offloaded_hybrid_chunked"),
    ),
    "constraints": (),
    "dola_layers": (),
    "force_words_ids": (),
    "guidance_scale": (1,),
    "is_assistant": (False,),
    "max_time": (),  # an answer would depend on its neighbours
    "num_beams": (1,),
    "num_return_sequences": (1,),
    "penalty_alpha": (0,),
    "remove_invalid_values": (False,),
    "token_healing": (False,),
    "watermarking_config": (),
}


def check(config: GenerationConfig, vocabulary: int, is_served: bool = True) -> None:
    """Raises if the engine's answers would not be those of `generate`, or transformers would fail on a value."""
    if refused := {name: value for name, value in vars(config).items() if _is_refused(name, value)}:
        settings = ", ".join(f"{name}={value!r}" for name, value in refused.items())
        if not is_served:
            raise ValueError(f"The generation config has {settings}, which a batch cannot follow. Use generate.")
        unset = ", ".join(f'"{name}": null' for name in refused)
        raise ValueError(
            f"The generation config has {settings}, which the server cannot follow. "
            f"To do without, give --generation-config '{{{unset}}}'. deployment=True runs `generate` itself."
        )
    try:
        _try_processors(config, vocabulary)
    except (ValueError, TypeError, LookupError, RuntimeError) as error:
        raise ValueError(f"The generation config is not valid: {error}") from error


def stop_strings(config: GenerationConfig) -> list[str]:
    strings = config.stop_strings or []
    return [strings] if isinstance(strings, str) else list(strings)


def _is_refused(name: str, value: object) -> bool:
    if value is None or name.startswith("_") or name in HONOURED or name in WITHOUT_EFFECT:
        return False
    return value not in REFUSED_UNLESS.get(name, ())


def _try_processors(config: GenerationConfig, vocabulary: int) -> None:
    """transformers checks their values only as it uses them, which would fail a whole step."""
    request = Request(0, [0], 1, tuple(stop_tokens(config)), rules=processors.rules_of(config, has_grammar=False))
    penalty = config.repetition_penalty or 1.0
    warping = Warping(config.temperature or 1.0, config.top_k or 0, config.top_p or 1.0, config.min_p or 0.0)
    tokens, scores = torch.tensor([request.prompt]), torch.zeros(1, vocabulary)
    steps = processors.for_answer(replace(request, repetition_penalty=penalty), request.prompt, scores.device)
    for processor in steps + warping.with_rules(request.rules).warpers(scores.device):
        scores = processor(tokens, scores)
