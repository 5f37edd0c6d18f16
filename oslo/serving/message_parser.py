"""Splits an answer's text into content, reasoning and tool calls as it comes, with transformers' response parser."""

import json
import secrets
import string
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from transformers.utils.chat_parsing import ResponseParser

from oslo.serving.response_templates import PARSE_ERRORS, ResponseTemplate

Event = dict[str, Any]

_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_CALL_ID_LENGTH = 9  # letters and digits; Mistral's templates take back no other form


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: str  # JSON


@dataclass
class MessagePart:
    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


class MessageParser:
    """White space next to a marker is dropped. From a call that cannot be parsed onwards, the text is content.

    Args:
        prefix: what the template needs of the prompt, which may have opened the reasoning.
        tools: by whose schemas the arguments of some formats get their types.
    """

    def __init__(self, template: ResponseTemplate, prefix: str, tools: list[dict[str, Any]]) -> None:
        self._parser: ResponseParser | None = ResponseParser(template, prefix, tools=list(tools))
        self._unsent = ""  # the text since the last that went into a part
        self._held_space = ""  # which is dropped if a marker follows
        self._is_structured = False  # the open field's text is parsed only when it closes
        self._follows_marker = bool(self._parser.initial_events)
        for event in self._parser.initial_events:
            self._follows_marker = event["type"] != "region_chunk" or (self._follows_marker and event["text"].isspace())

    def add(self, text: str, is_last: bool) -> MessagePart:
        part = MessagePart()
        self._unsent += text
        self._take(lambda parser: parser.feed(text), part)
        if is_last:
            self._take(lambda parser: parser.finalize()[1], part)
        if self._parser is None:
            part.content += self._unsent
            self._unsent = ""
        elif is_last and not self._follows_marker:
            part.content += self._held_space
        return part

    def _take(self, parse: Callable[[ResponseParser], list[Event]], part: MessagePart) -> None:
        if self._parser is None:
            return
        try:
            for event in parse(self._parser):
                self._handle(event, part)
        except PARSE_ERRORS:
            self._parser = None
            self._unsent = self._held_space + self._unsent

    def _handle(self, event: Event, part: MessagePart) -> None:
        name = event["field"]
        if event["type"] == "region_chunk":
            self._is_structured = event["dirty"] or name == "tool_calls"
            if not self._is_structured:
                self._add_text(name, event["text"], part)
        elif event["type"] == "region_close" and name == "tool_calls":
            calls = event["value"] if isinstance(event["value"], list) else [event["value"]]
            part.tool_calls += [_tool_call(call["function"]) for call in calls]
            self._pass_marker()
        elif event["type"] == "region_close" and self._is_structured:
            value = event["value"]
            self._add_text(name, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False), part)
        elif name in _REASONING_FIELDS:  # opens or closes
            self._pass_marker()

    def _add_text(self, name: str, text: str, part: MessagePart) -> None:
        self._unsent = self._unsent.partition(text)[2] if text in self._unsent else self._unsent
        text = text.lstrip() if self._follows_marker else self._held_space + text
        visible = text.rstrip()
        self._held_space = text[len(visible) :]
        self._follows_marker = self._follows_marker and not visible
        if name in _REASONING_FIELDS:
            part.reasoning += visible
        else:
            part.content += visible

    def _pass_marker(self) -> None:
        self._unsent = ""
        self._held_space = ""
        self._follows_marker = True
        self._is_structured = False


def _tool_call(function: dict[str, Any]) -> ToolCall:
    name = function["name"]
    arguments = function.get("arguments", {})
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise ValueError("A call has a name, and an object of arguments.")
    call_id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(_CALL_ID_LENGTH))
    return ToolCall(call_id, name, json.dumps(arguments, ensure_ascii=False))
