"""Turns a request's JSON schemas into llguidance's grammar, within limits, and tries it before any worker does."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from oslo.inference import grammar_sandbox
from oslo.inference.grammar import first_line
from oslo.serving.errors import ApiError

Schema = Mapping[str, Any]

MOST_SCHEMA_CHARACTERS = 100_000
MOST_DEPTH = 128
MOST_OPTIONAL_PROPERTIES = 1000  # of one object
MOST_PATTERN_CHARACTERS = 4096

# These replace any options in the schema itself, so that no keyword is skipped. With free whitespace, a weak model may
# write nothing else until its limit.
_OPTIONS = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}}
# Otherwise one step works out all the text that a schema forces, which may be gigabytes.
_HEADER = '%llguidance {"no_forcing": true}'
_SANDBOX_SECONDS = 60  # by the clock, on a busy machine
_HOLD_SCHEMAS = ("additionalItems", "additionalProperties", "allOf", "anyOf", "items", "oneOf", "prefixItems")
_NAME_SCHEMAS = ("patternProperties", "properties")
_ANNOTATIONS = frozenset(["$comment", "$defs", "$schema", "default", "definitions", "description", "title"])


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
    _check_schema(schema, param)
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


def _check_schema(root: Schema, param: str) -> None:
    """Checks the limits on a schema, without recursion.

    A part is as deep as the shortest way to it, on which a `$ref` is one level. So a schema may be recursive.
    """
    level = [root]
    seen = {id(root)}
    for _ in range(MOST_DEPTH):
        for schema in level:
            _check_part(schema, root, param)
        below = {id(part): part for schema in level for part in _parts(schema, root) if id(part) not in seen}
        if not below:
            return
        seen.update(below)
        level = list(below.values())
    raise ApiError(f"The schema is nested too deep: the limit is {MOST_DEPTH} levels, counting each $ref.", param)


def referent(schema: Schema, root: Schema) -> Schema | None:
    """What the schema's `$ref` points to, if that is a JSON pointer to an object within the root."""
    reference = schema.get("$ref")
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    found: Any = root
    for step in unquote(reference).split("/")[1:]:
        try:
            found = found[int(step) if isinstance(found, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            return None
    return found if isinstance(found, dict) else None


def _parts(schema: Schema, root: Schema) -> Iterator[Schema]:
    found: list[Any] = [referent(schema, root)]
    for keyword in _HOLD_SCHEMAS:
        held = schema.get(keyword)
        found += held if isinstance(held, list) else [held]
    for keyword in _NAME_SCHEMAS:
        found += _named(schema, keyword).values()
    return (part for part in found if isinstance(part, dict))


def _named(schema: Schema, keyword: str) -> dict[str, Any]:
    named = schema.get(keyword)
    return named if isinstance(named, dict) else {}


def _check_part(schema: Schema, root: Schema, param: str) -> None:
    required = schema.get("required")
    optional = len(_named(schema, "properties")) - (len(required) if isinstance(required, list) else 0)
    if optional > MOST_OPTIONAL_PROPERTIES:
        message = f"An object has {optional} optional properties, and the limit is {MOST_OPTIONAL_PROPERTIES}."
        raise ApiError(message, param)
    for pattern in (schema.get("pattern"), *_named(schema, "patternProperties")):
        if isinstance(pattern, str) and len(pattern) > MOST_PATTERN_CHARACTERS:
            message = f"A pattern has {len(pattern)} characters, and the limit is {MOST_PATTERN_CHARACTERS}."
            raise ApiError(message, param)
    if _is_alias_of_itself(schema, root):
        raise ApiError(f"The $ref {schema['$ref'][:200]} leads back to itself, so no value fits the schema.", param)


def _is_alias_of_itself(schema: Schema, root: Schema) -> bool:
    found: Schema | None = schema
    for _ in range(MOST_DEPTH):
        if found is None or found.keys() - _ANNOTATIONS != {"$ref"}:
            return False
        found = referent(found, root)
        if found is schema:
            return True
    return False
