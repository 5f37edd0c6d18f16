"""Writes docs/reference.md from the public names' signatures and docstrings, and docs/config.md from the configs."""

import enum
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel

import oslo
import oslo.serving
import oslo.training
import oslo.trl
from oslo.cli.arguments import kinds_of, shows_default
from oslo.distributed.mesh import Mesh
from oslo.modeling.deployed import DeployedModel
from oslo.modeling.mixin import GeneratingMixin, ParallelMixin
from oslo.settings import Settings

DOCS = Path(__file__).parents[1] / "docs"
_MODEL_METHODS = (
    *("from_pretrained_with_parallel", "from_config_with_parallel", "fuse", "unfuse", "generate", "token_log_probs"),
    *("clip_grad_norm_", "set_micro_batch_size", "save_pretrained", "save_pretrained_with_parallel"),
    *("summary", "gpu_modules", "gpu_parameters"),
)
# Of the other classes, the methods that users call or override. The rest serve oslo itself.
_METHODS = {
    "DeployedModel": ("forward", "generate", "fuse", "save_pretrained", "save_pretrained_with_parallel", "close"),
    "DatasetPreprocessor": ("preprocess", "open_jsonl"),
    "DistributedProxySampler": ("set_epoch", "state_dict"),
    "InfiniteDataLoader": ("load_state_dict",),
    "BaseMetric": ("reset", "update"),
    "BaseProvider": ("ask",),
    "Callback": ("on_step_end", "on_epoch_end"),
    "DatasetForTraining": ("summary",),
    "Evaluator": ("eval_fn",),
    "TrainConfig": ("from_pretrained", "from_file", "to_file", "build_model", "build_tokenizer"),
    "Trainer": ("train", "stop", "eval", "save_model", "save_checkpoint", "load_checkpoint"),
}
_REFERENCE_HEAD = """# Reference

`make docs` writes this page from the code. [config.md](config.md) has the fields of the configs.

## Models

`oslo` has each of transformers' model and `AutoModel*` classes under the same name, with the methods below added. Its
configs, tokenizers and `TrainingArguments` are transformers' own.
"""
_CONFIG_HEAD = """# Config fields

`make docs` writes this page from the code. A field is a key of a YAML or JSON file, an argument in Python, and a flag:
`max_seq_len` is `--max-seq-len`. A flag overrides the file.
"""


def _signature(name: str, function: Any) -> str:
    """Without annotations, which the descriptions make plainer. A long one has a line for each parameter."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    listed = str(inspect.Signature(parameters))
    if len(name + listed) <= 120:
        return name + listed
    lines = "".join(f"    {part},\n" for part in re.split(r", (?=[*/]|\w+(?:=|,|$))", listed[1:-1]))
    return f"{name}(\n{lines})"


def _as_markdown(docstring: str) -> str:
    """Google's sections become lists."""
    parts = re.split(r"^(Args|Returns|Raises|Attributes):\n((?: {4}.*\n?)+)", docstring, flags=re.MULTILINE)
    blocks = [parts[0].strip()]
    for title, body, after in zip(parts[1::3], parts[2::3], parts[3::3], strict=True):
        if title == "Returns":
            blocks.append(f"Returns: {' '.join(body.split())}")
        else:
            entries = (" ".join(entry.split()).partition(": ") for entry in re.split(r"\n(?= {4}\S)", body))
            items = "\n".join(f"- `{name}`: {text}" for name, _, text in entries)
            blocks.append(items if title == "Args" else f"{title}:\n\n{items}")
        blocks.append(after.strip())
    return "\n\n".join(filter(None, blocks))


def _entry(name: str, found: Any, level: str = "###", has_signature: bool = True) -> str:
    docstring = inspect.cleandoc(found.__doc__ or "")
    if not docstring:
        raise ValueError(f"{name} is public, and has no docstring.")
    call = f"```python\n{_signature(name, found)}\n```\n\n" if has_signature else ""
    return f"\n{level} `{name}`\n\n{call}{_as_markdown(docstring)}\n"


def _class_entries(name: str, cls: type, has_constructor: bool = True) -> Iterator[str]:
    takes_fields = issubclass(cls, BaseModel | enum.Enum)
    yield _entry(name, cls, has_signature=has_constructor and not takes_fields and "__init__" in vars(cls))
    for method in () if cls is oslo.Trainer else _METHODS.get(name, ()):  # that one has transformers' methods
        yield _entry(f"{name}.{method}", getattr(cls, method), "####")


def _module_entries(module: ModuleType) -> Iterator[str]:
    yield f"\n## `{module.__name__}`\n"
    for name in sorted(module.__all__, key=str.lower):
        found = getattr(module, name)
        is_model = hasattr(found, "from_pretrained_with_parallel")
        if is_model or not getattr(found, "__module__", "").startswith("oslo"):
            continue
        yield from _class_entries(name, found) if inspect.isclass(found) else [_entry(name, found)]


def reference_page() -> str:
    entries = [_REFERENCE_HEAD]
    for method in _MODEL_METHODS:
        owner = GeneratingMixin if method == "generate" else ParallelMixin
        receiver = "AutoModel" if method.startswith("from_") else "model"
        entries.append(_entry(f"{receiver}.{method}", getattr(owner, method)))
    entries.append(_entry("model.mpu", Mesh, has_signature=False))
    entries += _class_entries("DeployedModel", DeployedModel, has_constructor=False)
    for module in (oslo, oslo.trl, oslo.training, oslo.serving):
        entries += _module_entries(module)
    return "".join(entries)


def _values(annotation: Any) -> str:
    kind = kinds_of(annotation)[0]
    if get_origin(kind) is Literal or isinstance(kind, enum.EnumType):
        return ", ".join(f"`{value}`" for value in get_args(kind) or kind)
    names = {bool: "true or false", int: "whole number", float: "number", list: "list", dict: "mapping"}
    return names.get(get_origin(kind) or kind, "text")


def _fields_table(cls: type[Settings], command: str) -> str:
    lines = [f"\n## `{cls.__name__}`, for `{command}`\n", "| Field | Takes | Default | Meaning |", "|---|---|---|---|"]
    for name, field in cls.model_fields.items():
        names = cls.names_of(name)
        default = f"`{field.default}`" if shows_default(field) else ""
        cells = [", ".join(f"`{one}`" for one in names), _values(field.annotation), default, field.description or ""]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def config_page() -> str:
    training = _fields_table(oslo.training.TrainConfig, "oslo train")
    return _CONFIG_HEAD + training + _fields_table(oslo.serving.DeployConfig, "oslo serve")


PAGES = {"reference.md": reference_page, "config.md": config_page}

if __name__ == "__main__":
    for file, page in PAGES.items():
        (DOCS / file).write_text(page(), encoding="utf-8")
