"""Writes llguidance's grammar for a request's JSON schemas, and tries it before any worker does."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping

from oslo.inference import grammar_sandbox
from oslo.inference.grammar import first_line
from oslo.serving.errors import ApiError
from oslo.serving.schema_limits import Schema, check_schema

MOST_SCHEMA_CHARACTERS = 100_000
# These replace any options in the schema itself, so that no keyword is skipped. With free whitespace, a weak model may
# write nothing else until its limit.
_OPTIONS = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}}
# Otherwise one step works out all the text that a schema forces, which may be gigabytes.
_HEADER = '%llguidance {"no_forcing": true}'
_SANDBOX_SECONDS = 60  # by the clock, on a busy machine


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
    if fault := first_line(tried.stdout.decode()):
        raise ApiError(f"The schema is too complex or not supported: {fault}", param)
