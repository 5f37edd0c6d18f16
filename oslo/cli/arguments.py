"""Flags that several commands have, and a flag for each field of a config."""

import argparse
import enum
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from oslo.settings import Settings, parse_mapping


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {text!r}")
    return int(text)


def add_layout(parser: argparse.ArgumentParser, defaults: str) -> None:
    parser.add_argument("--tensor-parallel-size", "--tp", type=positive, metavar="N", help=defaults)
    parser.add_argument("--pipeline-parallel-size", "--pp", type=positive, metavar="N", help=defaults)


def add_revision(parser: argparse.ArgumentParser, of: str = "a hub name") -> None:
    parser.add_argument("--revision", help=f"the branch, tag or commit of {of} (default: main)")


def kinds_of(annotation: Any) -> list[Any]:
    """The types that a field takes, without pydantic's rules."""
    if get_origin(annotation) is Annotated:
        return kinds_of(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return [kind for part in get_args(annotation) for kind in kinds_of(part)]
    return [annotation]


def shows_default(field: FieldInfo) -> bool:
    return isinstance(field.default, str | int | float) and field.default != ""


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
        text = f"{field.description}" + (f" (default: {field.default})" if shows_default(field) else "")
        parser.add_argument(
            *(f"--{one.replace('_', '-')}" for one in cls.names_of(name)),
            default=argparse.SUPPRESS,
            help=text.replace("%", "%%"),
            **_options(kinds_of(field.annotation)[0]),
        )


def given_fields(arguments: argparse.Namespace, cls: type[Settings]) -> dict[str, Any]:
    return {name: value for name, value in vars(arguments).items() if name in cls.model_fields and value is not None}
