"""Holds an answer to a JSON schema with llguidance: the server writes a grammar, and a worker masks logits by it."""

import copy
import functools
import json
import os
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from oslo.serving import grammar_sandbox
from oslo.serving.errors import ApiError
from oslo.serving.request import Request
from oslo.serving.schema_limits import Schema, check_schema

MOST_SCHEMA_CHARACTERS = 100_000
# These replace any options in the schema itself, so that no keyword is skipped. With free whitespace, a weak model may
# write nothing else until its limit.
_OPTIONS = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}}
# Otherwise one step works out all the text that a schema forces, which may be gigabytes.
_HEADER = '%llguidance {"no_forcing": true}'
_PUNCTUATION = frozenset(b'"{}[],:')
_UNUSED_END = "<|end of the schema|>"
_KEPT_MATCHERS = 8
_SANDBOX_SECONDS = 60  # by the clock, on a busy machine


class GrammarError(ValueError):
    """A grammar has exceeded llguidance's limits on the way, or allows no token."""


def json_grammar(schema: Schema) -> str:
    """For `response_format`."""
    return _grammar([f"start: {_rule(schema, 'response_format')}"], "response_format")


def call_grammar(functions: Mapping[str, Schema]) -> str:
    """For `{"name": ..., "arguments": ...}`, with one of these names and arguments of its schema."""
    rules = ["start: " + " | ".join(f"call_{index}" for index in range(len(functions)))]
    for index, (name, schema) in enumerate(functions.items()):
        opening = f'{{"name": {json.dumps(name)}, "arguments": '
        # A rule of its own, so that each schema is the root of its `$ref`s.
        rules.append(f'call_{index}: {json.dumps(opening)} arguments_{index} "}}"')
        rules.append(f"arguments_{index}: {_rule(schema, 'tools')}")
    return _grammar(rules, "tools")


def _rule(schema: Schema, param: str) -> str:
    text = json.dumps({**schema, **_OPTIONS})
    _check_length(text, param)
    check_schema(schema, param)
    return f"%json {text}"


def _grammar(rules: list[str], param: str) -> str:
    lark = "\n".join([_HEADER, *rules])
    _check_length(lark, param)
    return lark


def _check_length(text: str, param: str) -> None:
    if len(text) > MOST_SCHEMA_CHARACTERS:
        message = f"The schema has about {len(text)} characters, and the limit is {MOST_SCHEMA_CHARACTERS}."
        raise ApiError(message, param)


def try_in_sandbox(grammar: str, param: str) -> None:
    """Refuses a grammar that a worker could not compile quickly, or would not enforce."""
    tried = subprocess.run(
        [sys.executable, "-P", grammar_sandbox.__file__],
        input=grammar.encode(),
        capture_output=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        timeout=_SANDBOX_SECONDS,
    )
    if tried.returncode < 0:  # a signal
        limits = f"{grammar_sandbox.MOST_SECONDS:g} s and {grammar_sandbox.MOST_BYTES >> 30} GiB"
        raise ApiError(f"The schema is too deep or too complex to compile within the limits of {limits}.", param)
    if tried.returncode:
        raise RuntimeError(f"A schema could not be tried: {tried.stderr.decode(errors='replace')}")
    if fault := _first_line(tried.stdout.decode()):
        raise ApiError(f"The schema is too complex or not supported: {fault}", param)


def _first_line(message: str) -> str:
    """llguidance goes on to quote the grammar."""
    return message.strip().partition("\n")[0][:400]


class Constraint:
    """One answer's place in its grammar.

    An end token ends the answer only where that is valid. Elsewhere, one that llguidance takes for text is held back,
    unless it is JSON's own punctuation or nothing else may follow.
    """

    def __init__(self, matcher: Any, tokenizer: Any, end_tokens: tuple[int, ...]) -> None:
        self._matcher = matcher
        self._unused_end = tokenizer.eos_token
        self._end_tokens = [token for token in end_tokens if token < tokenizer.vocab_size]
        self._held_back = [token for token in self._end_tokens if not _is_punctuation(tokenizer.decode_bytes([token]))]

    @property
    def may_end(self) -> bool:
        return self._matcher.is_accepting()

    def mask(self, scores: Tensor) -> None:
        """scores: (vocabulary). Sets those of the tokens that may not come next to minus infinity."""
        allowed = torch.frombuffer(self._allowed(), dtype=torch.uint8)
        scores.masked_fill_((allowed[: len(scores)] == 0).to(scores.device), -torch.inf)
        if not scores.max().isfinite():
            raise GrammarError("The model has no token left that the schema allows.")

    def accept(self, token: int) -> bool:
        """Returns whether the answer is now complete."""
        self._matcher.consume_token(token)
        self._check()
        return self._matcher.is_stopped()

    def _allowed(self) -> bytearray:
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
            raise GrammarError(f"The schema could not be followed: {_first_line(self._matcher.get_error())}")


def _is_punctuation(text: bytes) -> bool:
    return _PUNCTUATION.issuperset(text)


class Constraints:
    """Makes the constraints of one worker. `vocabulary` is the model's."""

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
    def _tokenizer(self) -> Any:
        """It takes up to a second to build."""
        from llguidance import LLTokenizer

        try:
            return LLTokenizer(self._tokenizer_json, self._vocabulary, self._unused_end)
        except ValueError as error:
            raise GrammarError(f"llguidance cannot use the model's tokenizer: {_first_line(str(error))}") from None


@functools.lru_cache(_KEPT_MATCHERS)
def _compiled(tokenizer: Any, grammar: str, cache_key: str | None) -> Any:
    """The `n` answers of a request compile once. Clients with different keys share nothing."""
    return grammar_sandbox.new_matcher(tokenizer, grammar)
