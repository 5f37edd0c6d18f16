"""Lists what oslo offers, one fact to a line. surface.txt has those that the user docs of a release show.

At a release, `python -m tests.released.surface` prints the facts that are not in it. Add those that the docs show.
"""

import argparse
import dataclasses
import dis
import enum
import importlib
import inspect
import re
from pathlib import Path
from unittest import mock

import pydantic

import oslo
from oslo.adapters.model import AdaptedModel
from oslo.cli import make_parser
from oslo.distributed.layout import Layout
from oslo.distributed.mesh import Mesh
from oslo.families import verified
from oslo.modeling.deployed import DeployedModel
from oslo.serving import DeployConfig, protocol
from oslo.serving.app import Api

RELEASED = Path(__file__).with_name("surface.txt")
PACKAGES = ("oslo", "oslo.serving", "oslo.training", "oslo.trl")


def _is_oslos(value):
    return getattr(value, "__module__", "").startswith("oslo.")


def _shown(default):
    if isinstance(default, enum.Enum):
        default = default.value
    return re.sub(r" at 0x\w+", "", repr(default))


def _signature(path, function):
    """An argument may be added, if it has a default and takes no older one's place."""
    parameters = [one for one in inspect.signature(function).parameters.values() if one.name not in ("self", "cls")]
    required = []
    for place, parameter in enumerate(parameters):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            yield f"{path}({'*' if parameter.kind is parameter.VAR_POSITIONAL else '**'})"
            continue
        default = "" if parameter.default is parameter.empty else f"={_shown(parameter.default)}"
        yield f"{path}({parameter.name}{default})"
        if parameter.kind is not parameter.KEYWORD_ONLY:
            yield f"{path}({place}: {parameter.name}{default})"
        required += [] if default else [parameter.name]
    yield f"{path} requires ({', '.join(required)})"


def _fields(path, cls):
    for name, field in cls.model_fields.items():
        yield f"{path}.{name}" + (
            "" if field.is_required() else f" = {_shown(field.get_default(call_default_factory=True))}"
        )
    for alias, name in getattr(cls, "aliases", {}).items():
        yield f"{path}.{alias} means {name}"


def _attributes(cls):
    """Those that it declares, or that its methods assign."""
    methods = filter(inspect.isfunction, map(inspect.unwrap, vars(cls).values()))
    steps = (step for method in methods for step in dis.get_instructions(method))
    assigned = [step.argval for step in steps if step.opname == "STORE_ATTR"]
    return [name for name in (*inspect.get_annotations(cls), *assigned) if not name.startswith("_")]


def _members(path, cls):
    """Those that oslo defines, and not those of the library that the class extends."""
    if issubclass(cls, enum.Enum):
        yield from (f"{path}.{member.name} = {member.value!r}" for member in cls)
        return
    if issubclass(cls, pydantic.BaseModel):
        yield from _fields(path, cls)
    ancestors = list(filter(_is_oslos, cls.__mro__))
    for ancestor in ancestors:
        yield from (f"{path}.{name}" for name in _attributes(ancestor))
    for name in {name for ancestor in ancestors for name in vars(ancestor)}:
        member = inspect.getattr_static(cls, name)
        function = getattr(member, "__func__", member)
        if name.startswith(("_", "model_")) and name not in ("__call__", "__getitem__", "__iter__", "__len__"):
            continue
        if inspect.isfunction(function) and _is_oslos(function):
            yield from _signature(f"{path}.{name}", function)
        elif not callable(function):
            yield f"{path}.{name}"


def _names():
    for package in PACKAGES:
        module = importlib.import_module(package)
        for name in module.__all__:
            value, path = getattr(module, name), f"{package}.{name}"
            yield path
            if not _is_oslos(value) or not callable(value):
                continue
            if not (isinstance(value, type) and issubclass(value, pydantic.BaseModel | enum.Enum)):
                yield from _signature(path, value)
            if isinstance(value, type):
                yield from _members(path, value)


def _objects():
    """What the public functions take and return."""
    yield from _members("model", oslo.LlamaForCausalLM)
    yield from _members("AutoModel", oslo.AutoModel)
    yield from _members("adapted model", AdaptedModel)
    yield from _members("deployed model", DeployedModel)
    yield from _members("model.mpu", Mesh)
    yield from (f"layout({field.name}={field.default!r})" for field in dataclasses.fields(Layout))


def _flags():
    (commands,) = (action for action in make_parser()._actions if isinstance(action, argparse._SubParsersAction))
    for command, parser in commands.choices.items():
        for action in parser._actions:
            for flag in action.option_strings or [f"<{action.dest}>"]:
                yield f"oslo {command} {flag}"
        required = sorted((action.option_strings or [action.dest])[0] for action in parser._actions if action.required)
        yield f"oslo {command} requires ({', '.join(required)})"


def _routes():
    app = Api(DeployConfig(), mock.MagicMock(), mock.MagicMock()).app()
    yield from (f"{method} {route.path}" for route in app.routes for method in route.methods)
    for request in (protocol.CompletionRequest, protocol.ChatRequest, protocol.EmbeddingRequest):
        yield from (f"{request.__name__}.{name}" for name in (*request.model_fields, *request.ignored))


def _model_types():
    for key, entry in verified.results().items():
        yield from (f"type {key}: {feature}" for feature in verified.FEATURES if feature not in entry["refused"])


def facts():
    return {*_model_types(), *_names(), *_objects(), *_flags(), *_routes()}


def released():
    return set(RELEASED.read_text(encoding="utf-8").splitlines())


if __name__ == "__main__":
    print(*sorted(facts() - released()), sep="\n")
