"""Reads a request's JSON, within limits that keep all later work on it small."""

import json
from typing import Any

from oslo.serving.errors import ApiError

MOST_LEVELS = 128
MOST_VALUES = 200_000
_TOKEN_FIELDS = ("prompt", "input")  # flat lists, which the context limits


def read_object(text: str | bytes, name: str, param: str | None = None) -> dict[str, Any]:
    """`name` says in an error what the text is."""
    try:
        given = json.loads(text)
        json.dumps(given, ensure_ascii=False).encode()  # half of a surrogate pair is no text
    except RecursionError:
        raise ApiError(f"{name} is not valid JSON of at most {MOST_LEVELS} levels.", param) from None
    except ValueError as error:
        raise ApiError(f"{name} is not valid JSON: {error}", param) from None
    if not isinstance(given, dict):
        raise ApiError(f"{name} must be a JSON object.", param)
    return given


def check_size(request: dict[str, Any]) -> None:
    level: list[Any] = [{key: value for key, value in request.items() if key not in _TOKEN_FIELDS}]
    values = 0
    for _ in range(MOST_LEVELS):
        values += sum(map(len, level))
        if values > MOST_VALUES:
            raise ApiError(f"The body has too many values: the limit is {MOST_VALUES}, besides a prompt's tokens.")
        level = [child for parent in level for child in _children(parent) if isinstance(child, dict | list)]
        if not level:
            return
    raise ApiError(f"The body is nested too deep: the limit is {MOST_LEVELS} levels.")


def _children(parent: dict[str, Any] | list[Any]) -> Any:
    return parent.values() if isinstance(parent, dict) else parent
