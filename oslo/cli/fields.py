"""A flag for each field of a config."""

import argparse
import enum
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from oslo.settings import Settings, parse_mapping


def kinds_of(annotation: Any) -> list[Any]:
    """The types that a field takes, without pydantic's rules."""
    if get_origin(annotation) is Annotated:
        return kinds_of(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return [kind for part in get_args(annotation) for kind in kinds_of(part)]
    return [annotation]


def _mapping(text: str) -> Any:
    try:
        return parse_mapping(text, "it") if text.lstrip().startswith("{") else text
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _options(kind: Any) -> dict[str, Any]:
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    if get_origin(kind) is list:
        return {"nargs": "+", "action": "extend", "metavar": "ITEM"}
    if get_origin(kind) is dict:
        return {"type": _mapping, "metavar": "JSON"}
    if get_origin(kind) is Literal or isinstance(kind, enum.EnumType):
        return {"metavar": "{" + ",".join(get_args(kind) or kind) + "}"}
    return {"metavar": {int: "N", float: "X"}.get(kind, "TEXT")}


def add_fields(parser: argparse.ArgumentParser, cls: type[Settings], skipped: tuple[str, ...] = ()) -> None:
    """The config checks the values."""
    for name, field in cls.model_fields.items():
        if name in skipped:
            continue
        names = [name, *(alias for alias, target in cls.aliases.items() if target == name)]
        has_default = isinstance(field.default, str | int | float) and field.default != ""
        text = f"{field.description}" + (f" (default: {field.default})" if has_default else "")
        parser.add_argument(
            *(f"--{one.replace('_', '-')}" for one in names),
            default=argparse.SUPPRESS,
            help=text.replace("%", "%%"),
            **_options(kinds_of(field.annotation)[0]),
        )


def given_fields(arguments: argparse.Namespace, cls: type[Settings]) -> dict[str, Any]:
    return {name: value for name, value in vars(arguments).items() if name in cls.model_fields and value is not None}
