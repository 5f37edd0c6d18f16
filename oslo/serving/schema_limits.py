"""The limits on a JSON schema that an answer is held to. They are checked without recursion."""

from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from oslo.serving.errors import ApiError

Schema = Mapping[str, Any]

MOST_DEPTH = 128
MOST_OPTIONAL_PROPERTIES = 1000  # of one object
MOST_PATTERN_CHARACTERS = 4096

_HOLD_SCHEMAS = ("additionalItems", "additionalProperties", "allOf", "anyOf", "items", "oneOf", "prefixItems")
_NAME_SCHEMAS = ("patternProperties", "properties")
_ANNOTATIONS = frozenset(["$comment", "$defs", "$schema", "default", "definitions", "description", "title"])


def check_schema(root: Schema, param: str) -> None:
    """A part is as deep as the shortest way to it, on which a `$ref` is one level. So a schema may be recursive."""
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
