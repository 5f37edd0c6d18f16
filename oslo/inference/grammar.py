"""Holds an answer to a grammar: llguidance masks the logits of each token."""

import copy
import functools
from typing import TYPE_CHECKING

from transformers import PreTrainedTokenizerBase

from oslo.inference import grammar_sandbox
from oslo.inference.request import Request

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_PUNCTUATION = frozenset(b'"{}[],:')
_UNUSED_END = "<|end of the schema|>"
_KEPT_MATCHERS = 8


class GrammarError(ValueError):
    """A grammar has exceeded llguidance's limits on the way, or allows no token."""


def first_line(message: str) -> str:
    """llguidance goes on to quote the grammar."""
    return message.strip().partition("\n")[0][:400]


class Constraint:
    """One answer's place in its grammar.

    An end token ends the answer only where that is valid. Elsewhere, one that llguidance takes for text is held back,
    unless it is JSON's own punctuation or nothing else may follow.
    """

    def __init__(self, matcher: "LLMatcher", tokenizer: "LLTokenizer", end_tokens: tuple[int, ...]) -> None:
        self._matcher = matcher
        self._unused_end = tokenizer.eos_token
        self._end_tokens = [token for token in end_tokens if token < tokenizer.vocab_size]
        self._held_back = [token for token in self._end_tokens if set(tokenizer.decode_bytes([token])) - _PUNCTUATION]

    @property
    def may_end(self) -> bool:
        return self._matcher.is_accepting()

    def accept(self, token: int) -> bool:
        """Returns whether the answer is now complete."""
        self._matcher.consume_token(token)
        self._check()
        return self._matcher.is_stopped()

    def allowed(self) -> bytearray:
        """A byte for each token, which is zero if it may not come next."""
        allowed = bytearray(self._matcher.compute_logit_bias())
        self._check()
        allowed[self._unused_end] = 0
        if self.may_end:
            for token in self._end_tokens:
                allowed[token] = 1
            return allowed
        held = [token for token in self._held_back if allowed[token]]
        if held and len(allowed) - allowed.count(0) > len(held):
            for token in held:
                allowed[token] = 0
        return allowed

    def _check(self) -> None:
        if self._matcher.is_error():
            raise GrammarError(f"The schema could not be followed: {first_line(self._matcher.get_error())}")


class Constraints:
    """Makes the constraints of one engine. `vocabulary` is the model's."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, vocabulary: int) -> None:
        backend = copy.copy(tokenizer.backend_tokenizer)
        backend.no_padding()
        backend.no_truncation()
        # llguidance needs an end token that is never text, which a model's may be.
        backend.add_special_tokens([_UNUSED_END])
        self._unused_end = backend.token_to_id(_UNUSED_END)
        self._tokenizer_json = backend.to_str()
        self._vocabulary = max(vocabulary, self._unused_end + 1)

    def start(self, request: Request) -> Constraint:
        matcher = _compiled(self._tokenizer, request.grammar, request.cache_key).deep_copy()
        return Constraint(matcher, self._tokenizer, request.end_tokens)

    @functools.cached_property
    def _tokenizer(self) -> "LLTokenizer":
        """It takes up to a second to build."""
        from llguidance import LLTokenizer

        try:
            return LLTokenizer(self._tokenizer_json, self._vocabulary, self._unused_end)
        except ValueError as error:
            raise GrammarError(f"llguidance cannot use the model's tokenizer: {first_line(str(error))}") from None


@functools.lru_cache(_KEPT_MATCHERS)
def _compiled(tokenizer: "LLTokenizer", grammar: str, cache_key: str | None) -> "LLMatcher":
    """Requests with one grammar compile it once, unless their keys differ."""
    return grammar_sandbox.new_matcher(tokenizer, grammar)
