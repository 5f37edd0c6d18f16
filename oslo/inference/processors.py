"""transformers' own logits processors for one answer, in the order in which `generate` applies them."""

from typing import Any, cast

import torch
import transformers
from transformers import GenerationConfig, LogitsProcessor

from oslo.inference.request import Request

# The fields of a generation config that no request can set, each with the value at which it does nothing.
FIELDS: dict[str, Any] = {
    "sequence_bias": None,
    "encoder_repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "bad_words_ids": None,
    "min_length": 0,
    "min_new_tokens": None,  # even zero replaces min_length
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "exponential_decay_length_penalty": None,
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "top_h": None,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
}
_AGAINST_GRAMMARS = ("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty")


def rules_of(config: GenerationConfig, has_grammar: bool) -> dict[str, Any]:
    """Those of the fields that do something, which for most models is none."""
    rules = {name: value for name, idle in FIELDS.items() if (value := getattr(config, name)) not in (None, idle)}
    return {name: value for name, value in rules.items() if not (has_grammar and name in _AGAINST_GRAMMARS)}


def for_answer(request: Request, context: list[int], device: torch.device) -> list[LogitsProcessor]:
    """Those that act with or without sampling. `context` is the decoder's tokens before the answer."""
    rules = request.rules
    prompt = cast(torch.LongTensor, torch.tensor([request.prompt], device=device))
    ends = torch.tensor(request.end_tokens, device=device) if request.end_tokens else None
    start = len(context)
    found: list[LogitsProcessor] = []
    if bias := rules.get("sequence_bias"):
        found.append(transformers.SequenceBiasLogitsProcessor(bias))
    if penalty := rules.get("encoder_repetition_penalty"):
        found.append(transformers.EncoderRepetitionPenaltyLogitsProcessor(penalty, prompt))
    if request.repetition_penalty != 1:
        found.append(transformers.RepetitionPenaltyLogitsProcessor(float(request.repetition_penalty)))
    if size := rules.get("no_repeat_ngram_size"):
        found.append(transformers.NoRepeatNGramLogitsProcessor(size))
    if size := rules.get("encoder_no_repeat_ngram_size"):
        found.append(transformers.EncoderNoRepeatNGramLogitsProcessor(size, prompt))
    if words := rules.get("bad_words_ids"):
        found.append(transformers.NoBadWordsLogitsProcessor(words, ends))
    shortest = start + rules["min_new_tokens"] if "min_new_tokens" in rules else rules.get("min_length", 0)
    if ends is not None and shortest > start:
        found.append(transformers.MinLengthLogitsProcessor(shortest, ends, str(device)))
    if "forced_bos_token_id" in rules:
        found.append(transformers.ForcedBOSTokenLogitsProcessor(rules["forced_bos_token_id"]))
    if "forced_eos_token_id" in rules:
        longest = start + request.max_tokens
        found.append(transformers.ForcedEOSTokenLogitsProcessor(longest, rules["forced_eos_token_id"], str(device)))
    if decay := rules.get("exponential_decay_length_penalty"):
        if ends is None:
            raise ValueError("exponential_decay_length_penalty needs an end token to favour.")
        found.append(transformers.ExponentialDecayLengthPenalty(decay, ends, start))
    if tokens := rules.get("suppress_tokens"):
        found.append(transformers.SuppressTokensLogitsProcessor(tokens, str(device)))
    if tokens := rules.get("begin_suppress_tokens"):
        first_free = 2 if start == 1 and "forced_bos_token_id" in rules else start
        found.append(transformers.SuppressTokensAtBeginLogitsProcessor(tokens, first_free, str(device)))
    return found
