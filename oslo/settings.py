"""The base of oslo's configs: checked on every assignment, and read from YAML or JSON. It imports no torch."""

import difflib
import json
import os
import re
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

VERSION = 1  # of config files
PathText = Annotated[str, BeforeValidator(lambda value: os.fspath(value) if isinstance(value, os.PathLike) else value)]
QuantizationName = Literal["nf4", "nf4-double", "fp4", "int8"]  # "-double" also quantizes the scales


def setting(default: Any, description: str, **rules: Any) -> Any:
    """The description is its flag's help."""
    return Field(default, description=description, **rules)


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", validate_assignment=True, allow_inf_nan=False, hide_input_in_errors=True)
    aliases: ClassVar[dict[str, str]] = {}  # other names for some fields

    @model_validator(mode="before")
    @classmethod
    def _by_field_names(cls, given: Any) -> Any:
        return cls.renamed(given) if isinstance(given, dict) else given

    @classmethod
    def renamed(cls, given: dict[Any, Any]) -> dict[str, Any]:
        named: dict[str, Any] = {}
        for key, value in given.items():
            if (name := cls._field(key)) in named:
                raise ValueError(f"{name} is given twice, under two of its names.")
            named[name] = value
        return named

    @classmethod
    def _field(cls, key: Any) -> str:
        if (name := cls.aliases.get(key, key)) in cls.model_fields:
            return name
        close = difflib.get_close_matches(str(key), [*cls.model_fields, *cls.aliases], 1)
        raise ValueError(f"{cls.__name__} has no field {key!r}." + (f" Did you mean {close[0]}?" if close else ""))

    @classmethod
    def names_of(cls, field: str) -> list[str]:
        """The field's own name, and then its aliases."""
        return [field, *(alias for alias, target in cls.aliases.items() if target == field)]

    def __getattr__(self, name: str) -> Any:
        return getattr(self, self.aliases[name]) if name in self.aliases else super().__getattr__(name)  # type: ignore[misc]

    def __setattr__(self, name: str, value: Any) -> None:
        values = dict(vars(self))
        given = set(self.model_fields_set)
        try:
            super().__setattr__(name if name.startswith("_") else self._field(name), value)
        except Exception:  # pydantic keeps a value that only a check of several fields has refused
            vars(self).update(values)
            self.model_fields_set.intersection_update(given)
            raise

    @classmethod
    def from_values(cls, values: dict[str, Any]) -> Self:
        """Like the constructor, with its errors as plain sentences."""
        try:
            return cls(**cls.renamed(values))
        except ValidationError as error:
            faults = {
                ".".join(map(str, fault["loc"][:1])): fault["msg"].removeprefix("Value error, ").rstrip(".")
                for fault in reversed(error.errors())
            }
            sentences = [f"{name}: {text}." if name else f"{text}." for name, text in faults.items()]
            raise ValueError(" ".join(sentences)) from None

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], **overrides: Any) -> Self:
        """Reads a config.

        Args:
            path: a YAML or JSON file.
            **overrides: fields that replace the file's.

        Returns:
            The config.
        """
        values = read_mapping(path)
        if (version := values.pop("version", VERSION)) != VERSION:
            raise ValueError(f"{path} has version {version!r}, and this oslo reads version {VERSION}. Upgrade oslo.")
        return cls.from_values(cls.renamed(values) | cls.renamed(overrides))

    def to_file(self, path: str | os.PathLike[str]) -> None:
        """Writes the fields that were given.

        Args:
            path: the file, which is JSON if the name ends so, and otherwise YAML.
        """
        values = {"version": VERSION, **self.model_dump(mode="json", exclude_unset=True)}
        is_json = Path(path).suffix.lower() == ".json"
        text = json.dumps(values, indent=2) if is_json else yaml.dump(values, Dumper=_Dumper, sort_keys=False)
        Path(path).write_text(text, encoding="utf-8")


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        _once([(key.value, None) for key, _ in node.value if isinstance(key.value, str) and key.value != "<<"])
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    pass


for _side in (_Loader, _Dumper):  # by YAML 1.1, which PyYAML follows, 2e-5 is text
    _side.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), None)


def _once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    keys = [key for key, _ in pairs]
    if repeated := [key for key in keys if keys.count(key) > 1]:
        raise yaml.YAMLError(f"it has {repeated[0]!r} twice")
    return dict(pairs)


def parse_mapping(content: str | bytes, source: object) -> dict[str, Any]:
    try:
        try:
            values = json.loads(content, object_pairs_hook=_once)  # which, unlike YAML, may be indented with tabs
        except ValueError:
            values = yaml.load(content, _Loader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ValueError(f"{source} is not valid YAML or JSON: {' '.join(str(error).split())}") from None
    if not isinstance(values, dict):
        raise ValueError(f"{source} must hold names with their values, as in `name: value`.")
    return values


def read_mapping(path: str | os.PathLike[str]) -> dict[str, Any]:
    return parse_mapping(Path(path).read_bytes(), path)
