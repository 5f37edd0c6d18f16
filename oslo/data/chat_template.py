"""Reads a chat template, and renders messages of the shared form with it, for training and for serving alike."""

import datetime
import functools
import itertools
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, cast

import jinja2
from jinja2 import TemplateError
from transformers import AutoTokenizer, PreTrainedTokenizerBase
from transformers.utils.chat_template_utils import render_jinja_template

from oslo.data.lines import RECORD_LIMIT, open_text
from oslo.data.messages import IS_JSON, Message
from oslo.settings import parse_mapping

# Each conversation's text, and its spans in `{% generation %}` blocks. transformers annotates it as returning a string.
_Rendering = tuple[list[str], list[list[tuple[int, int]]]]
render_chats = cast(Callable[..., _Rendering], render_jinja_template)

_NO_DATE = "oslo has no date in the format "
# transformers passes a template no function, only data. So a macro takes the place of its own, and reads a table.
_DATE_MACRO = (
    "{% macro strftime_now(format) %}"
    f"{{{{ oslo_dates[format] if format in oslo_dates else raise_exception({_NO_DATE!r} ~ format) }}}}"
    "{% endmacro %}\n"
)

CharacterSpan = tuple[int, int]  # of characters
Tools = Sequence[Mapping[str, Any]]

# Small conversations, on which a template shows how it behaves. No template has these words in its own text.
QUESTION: Message = {"role": "user", "content": "ProbeQuestion"}
ARGUMENT = "ProbeArgument"
_FUNCTION = {"name": "probe", "arguments": {"key": ARGUMENT}}
CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "id": "probe1234", "function": _FUNCTION}],
}
RESULT: Message = {"role": "tool", "content": "ProbeResult", "name": "probe", "tool_call_id": "probe1234"}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": []}
_TOOL = {"type": "function", "function": {"name": "probe", "description": "ProbeSchema", "parameters": _PARAMETERS}}
_SYSTEM: Message = {"role": "system", "content": "ProbeSystem"}
# The renderer's own arguments, which a record's variables must not replace.
_RESERVED = {"messages", "conversations", "tools", "chat_template", "add_generation_prompt", "continue_final_message"}


def today() -> datetime.date:
    """By the clock that `apply_chat_template` reads."""
    (text,), _ = render_chats([[]], chat_template="{{ strftime_now('%Y-%m-%d') }}")
    return datetime.date.fromisoformat(text)


class _StoppedClock:
    """Renders templates as they would be at the start of one day, so that records keep their tokens."""

    def __init__(self, date: datetime.date) -> None:
        self.date = date
        self._dates: dict[str, str] = {}  # by the formats that have been asked for

    def render(self, conversations: list[Any], chat_template: str, **options: Any) -> _Rendering:
        """As `render_jinja_template`."""
        options["oslo_dates"] = self._dates
        while True:
            try:
                return render_chats(conversations, chat_template=_DATE_MACRO + chat_template, **options)
            except TemplateError as error:
                format = str(error).removeprefix(_NO_DATE)
                if format == str(error) or format in self._dates:
                    raise
                self._dates[format] = self.date.strftime(format)


class TemplateRefusal(ValueError):
    """The template raised an error on some messages."""


class _Dialect(NamedTuple):
    """Where templates differ in the messages that they expect."""

    content_as_parts: bool = False
    omits_empty_content: bool = False  # beside tool calls
    arguments_as_text: bool = False
    results_as_objects: bool = False


class ChatTemplate:
    """A tokenizer's template, for conversations with tools or without, and with some variables set.

    Args:
        date: what `strftime_now` gives it. By default it reads the clock each time.

    Attributes:
        writes_calls: whether tool calls appear in its text.
        clock: None unless it has been given a date, and may write one.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        has_tools: bool = False,
        variables: Mapping[str, Any] | None = None,
        date: datetime.date | None = None,
    ) -> None:
        self._probe_tools = [_TOOL] if has_tools else []
        self.source: str = tokenizer.get_chat_template(None, self._probe_tools or None)
        if reserved := _RESERVED.intersection(variables or ()):
            raise ValueError(f"its chat_template_kwargs must not set {min(reserved)}.")
        self._variables = {**tokenizer.special_tokens_map, **(variables or {})}
        self._words = {*re.findall(r"\w+", self.source)}
        self.clock = _StoppedClock(date) if date and "strftime_now" in self.source else None
        self._dialect = _Dialect()
        self.writes_calls = False
        self._learn_dialect()

    def reads(self, name: str) -> bool:
        """False if the template certainly makes no use of a variable, or of a key of a message."""
        return name in self._words

    @functools.cached_property
    def writes_schemas(self) -> bool:
        return "ProbeSchema" in (self.probe([QUESTION], is_prompt=True) or "")

    def render(self, messages: Sequence[Message], tools: Tools = (), is_prompt: bool = False) -> str:
        """The text of `apply_chat_template`. With `is_prompt`, it ends in the generation prompt."""
        return self._run(messages, tools, add_generation_prompt=is_prompt)[0][0]

    def render_with_spans(self, messages: Sequence[Message], tools: Tools = ()) -> tuple[str, list[CharacterSpan]]:
        """The text, and the parts of it that the template puts in `{% generation %}` blocks."""
        texts, spans = self._run(messages, tools, return_assistant_tokens_mask=True)
        return texts[0], spans[0]

    def probe(self, messages: list[Message], is_prompt: bool = False) -> str | None:
        """The text of a small conversation, or None if the template refuses it."""
        for first in ([], [_SYSTEM]):  # some insist on a system prompt
            with suppress(TemplateRefusal):
                return self.render(first + messages, self._probe_tools, is_prompt)
        return None

    def probe_spans(self, messages: list[Message]) -> tuple[str, list[CharacterSpan]]:
        """As `render_with_spans`, with no spans if the template has no such blocks or refuses the conversation."""
        if self.reads("endgeneration"):
            with suppress(TemplateRefusal):
                return self.render_with_spans(messages, self._probe_tools)
        return "", []

    def _run(self, messages: Sequence[Message], tools: Tools, **options: bool) -> _Rendering:
        conversation = [self._in_dialect(message) for message in messages]
        render = self.clock.render if self.clock else render_chats
        try:
            return render(
                [conversation], tools=list(tools) or None, chat_template=self.source, **self._variables | options
            )
        except (TemplateError, TypeError, ValueError, LookupError, AttributeError) as error:
            raise TemplateRefusal(str(error)) from None

    def _in_dialect(self, message: Message) -> Message:
        dialect = self._dialect
        message = dict(message)
        if message.pop(IS_JSON, False) and dialect.results_as_objects:
            message["content"] = json.loads(message["content"])
        elif dialect.omits_empty_content and "tool_calls" in message and not message["content"]:
            del message["content"]
        elif dialect.content_as_parts and isinstance(message["content"], str):
            message["content"] = [{"type": "text", "text": message["content"]}]
        if dialect.arguments_as_text and "tool_calls" in message:
            message["tool_calls"] = [_with_arguments_as_text(call) for call in message["tool_calls"]]
        if "reasoning_content" in message and not self.reads("reasoning_content"):
            message["reasoning"] = message["reasoning_content"]  # transformers fills in `thinking`
        return message

    def _learn_dialect(self) -> None:
        """Takes the shared form as it is wherever that comes through, and otherwise the first variant that does."""
        if QUESTION["content"] not in (self.probe([QUESTION], is_prompt=True) or ""):
            self._try(_Dialect(content_as_parts=True), [QUESTION], QUESTION["content"])
        for as_text, omits in itertools.product((False, True), repeat=2):
            dialect = self._dialect._replace(arguments_as_text=as_text, omits_empty_content=omits)
            self.writes_calls = self._try(dialect, [QUESTION, CALL], ARGUMENT)
            if self.writes_calls:
                break
        result = RESULT | {"content": '{"key": "ProbeResult"}', IS_JSON: True}
        self._try(self._dialect._replace(results_as_objects=True), [QUESTION, CALL, result], "ProbeResult")

    def _try(self, dialect: _Dialect, messages: list[Message], word: str) -> bool:
        """Adopts the dialect if the word appears under it, and not within Python's repr of a dict."""
        before = self._dialect
        self._dialect = dialect
        text = self.probe(messages) or ""
        comes_through = word in text and f"'key': '{word}'" not in text
        if not comes_through:
            self._dialect = before
        return comes_through

    def keeps_objects(self, message: Message) -> bool:
        """Whether the template gets this message's content as an object, and not as text."""
        return IS_JSON in message and self._dialect.results_as_objects


def _with_arguments_as_text(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}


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
