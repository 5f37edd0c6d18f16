"""Reads the chat template that a `chat_template` setting names."""

import os
import re
from pathlib import Path
from typing import Any

import jinja2
from transformers import AutoTokenizer
from transformers.utils.chat_template_utils import render_jinja_template

from oslo.data.chat_template import QUESTION
from oslo.data.lines import RECORD_LIMIT, open_text
from oslo.settings import parse_mapping


def read_chat_template(name: str) -> str | dict[str, str]:
    """From a Jinja file, from a JSON file with the key `chat_template`, or from a model's folder or hub name."""
    template = _from_file(Path(name)) if os.path.isfile(name) else _from_model(name)
    if isinstance(template, list):  # as tokenizer_config.json holds several
        template = {entry["name"]: entry["template"] for entry in template}
    sources = list(template.values()) if isinstance(template, dict) else [template]
    if not all(isinstance(source, str) and "{" in source for source in sources):
        raise ValueError(f"chat_template is {name}, which has no chat template.")
    for source in sources:
        try:
            render_jinja_template([[QUESTION]], chat_template=source)
        except jinja2.TemplateSyntaxError as error:
            raise ValueError(
                f"The chat template of {name} is not valid Jinja, at line {error.lineno}: {error}"
            ) from None
        except (jinja2.TemplateError, TypeError):
            continue  # it wants other messages, or the tokenizer's special tokens
    return template


def _from_file(path: Path) -> Any:
    with open_text(path, None, RECORD_LIMIT) as text:
        content = text.read(RECORD_LIMIT)
    if path.suffix.lower() == ".json":
        return parse_mapping(content, path).get("chat_template")
    # Jinja drops two line breaks after the last tag. Any other white space there is an editor's, and would be trained.
    return content if re.search(r"\S\n{0,2}\Z", content) or not content.rstrip().endswith("%}") else content.rstrip()


def _from_model(name: str) -> Any:
    try:
        return AutoTokenizer.from_pretrained(name, trust_remote_code=False).chat_template
    except (OSError, ValueError, TypeError) as error:
        raise ValueError(
            f"chat_template is {name[:200]!r}, which is neither a file nor a model with a tokenizer. "
            "Give the path of a template, or a model whose template to take."
        ) from error
