"""Holds an answer to a JSON schema with llguidance: the server compiles a grammar, and a worker masks logits by it."""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from oslo.serving.errors import ApiError

Schema = Mapping[str, Any]

MOST_SCHEMA_CHARACTERS = 100_000
# These replace any options in the schema itself, so that no keyword is skipped. With free whitespace, a weak model may
# write nothing else until its limit.
_OPTIONS = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}}


class GrammarError(ValueError):
    """A grammar has exceeded llguidance's limits on the way, or allows no token."""


def json_grammar(schema: Schema) -> str:
    """For `response_format`."""
    return _checked(f"start: {_rule(schema)}", "response_format")


def call_grammar(functions: Mapping[str, Schema]) -> str:
    """For `{"name": ..., "arguments": ...}`, with one of these names and arguments of its schema."""
    rules = ["start: " + " | ".join(f"call_{index}" for index in range(len(functions)))]
    for index, (name, schema) in enumerate(functions.items()):
        opening = f'{{"name": {json.dumps(name)}, "arguments": '
        # A rule of its own, so that each schema is the root of its `$ref`s.
        rules.append(f'call_{index}: {json.dumps(opening)} arguments_{index} "}}"')
        rules.append(f"arguments_{index}: {_rule(schema)}")
    return _checked("\n".join(rules), "tools")


def _rule(schema: Schema) -> str:
    return f"%json {json.dumps({**schema, **_OPTIONS})}"


def _checked(lark: str, param: str) -> str:
    from llguidance import LLMatcher

    if len(lark) > MOST_SCHEMA_CHARACTERS:
        raise ApiError(
            f"The schema has about {len(lark)} characters, and the limit is {MOST_SCHEMA_CHARACTERS}.", param
        )
    grammar = LLMatcher.grammar_from_lark(lark)
    has_failed, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    if has_failed or messages:  # a warning is about something that would not be enforced
        raise ApiError(f"The schema is too complex or not supported: {_first_line(messages[0])}", param)
    return grammar


def _first_line(message: str) -> str:
    """llguidance goes on to quote the grammar."""
    return message.strip().partition("\n")[0][:400]


class Constraint:
    """One answer's place in its grammar."""

    def __init__(self, tokenizer: Any, grammar: str) -> None:
        from llguidance import LLMatcher

        self._matcher = LLMatcher(tokenizer, grammar, log_level=0)

    def mask(self, scores: Tensor) -> None:
        """scores: (vocabulary). Sets those of the tokens that may not come next to minus infinity."""
        allowed = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8)
        self._check()
        scores.masked_fill_((allowed[: len(scores)] == 0).to(scores.device), -torch.inf)
        if not scores.max().isfinite():
            raise GrammarError("It has no token that the schema allows.")

    def accept(self, token: int) -> bool:
        """Returns whether the answer is now complete."""
        self._matcher.consume_token(token)
        self._check()
        return self._matcher.is_stopped()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise GrammarError(f"The schema could not be followed: {_first_line(self._matcher.get_error())}")


class Constraints:
    """Makes the constraints of one worker.

    Args:
        tokenizer_json: the tokenizers library's form of the tokenizer.
        vocabulary: the larger of the model's and the tokenizer's.
    """

    def __init__(self, tokenizer_json: str, vocabulary: int) -> None:
        self._tokenizer_json = tokenizer_json
        self._vocabulary = vocabulary
        self._tokenizers: dict[tuple[int, ...], Any] = {}  # by end tokens; each takes up to a second to build

    def start(self, grammar: str, end_tokens: tuple[int, ...]) -> Constraint:
        from llguidance import LLTokenizer

        if end_tokens not in self._tokenizers:
            try:
                tokenizer = LLTokenizer(self._tokenizer_json, self._vocabulary, list(end_tokens) or None)
            except ValueError as error:
                raise GrammarError(f"llguidance cannot use its tokenizer: {_first_line(str(error))}") from None
            self._tokenizers[end_tokens] = tokenizer
        return Constraint(self._tokenizers[end_tokens], grammar)
