"""Splits an answer's text into content, reasoning and tool calls as it comes, with transformers' response parser."""

import json
import secrets
import string
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import regex  # type: ignore[import-untyped]
from transformers.utils.chat_parsing import ResponseParser
from transformers.utils.chat_parsing.content_parsers import TYPED_STRUCTURED_PARSERS
from transformers.utils.chat_parsing.response_templates import ResponseTemplateField, load_response_template

from oslo.serving.grammar import Schema, referent
from oslo.serving.response_templates import PARSE_ERRORS, ResponseTemplate

Event = dict[str, Any]

_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_CALL_ID_LENGTH = 9  # letters and digits; Mistral's templates take back no other form
_BETWEEN_ARGUMENTS = regex.compile(r"[\s,]*+(?P<tag></[^<>]+>)?\s*")  # the tag is one that closes the function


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
    """White space next to a marker is dropped. From a call that is not whole onwards, the text is content.

    transformers' parser closes whatever is open when the text ends, and skips what it cannot read in a call. So this
    one follows it through the text, to see each call as it was written.

    Args:
        prefix: what the template needs of the prompt, which may have opened the reasoning.
        tools: by whose schemas the arguments of some formats get their types.
    """

    def __init__(self, template: ResponseTemplate, prefix: str, tools: list[dict[str, Any]]) -> None:
        loaded = load_response_template(template)
        self._fields: dict[str, ResponseTemplateField] = loaded.fields
        self._text: str = loaded.truncate_past_last_anchor(prefix)
        self._read = 0  # how far the parser's events have come in the text
        self._sent = len(self._text)  # how much of it is in parts
        self._field_start = 0  # after the open field's marker
        self._held_space = ""  # which is dropped if a marker follows
        self._follows_marker = False
        self._is_structured = False  # the open field's text is parsed only when it closes
        self._is_cut = False
        self._parser: ResponseParser | None = None
        try:
            self._parser = ResponseParser(loaded, prefix, tools=[_with_types(tool) for tool in tools])
        except PARSE_ERRORS:  # a message that is being continued has a broken call
            return
        for event in self._parser.initial_events:
            self._follow(event)
            self._follows_marker = event["type"] != "region_chunk" or (self._follows_marker and event["text"].isspace())

    def add(self, text: str, is_last: bool, is_cut: bool = False) -> MessagePart:
        """`is_cut` says that a limit or a stop string ends the text, and not the model."""
        part = MessagePart()
        self._text += text
        self._is_cut = is_cut
        if self._parser is not None:
            try:
                for event in self._parser.feed(text):
                    self._handle(event, part)
                if is_last:
                    for event in self._parser.finalize()[1]:
                        self._handle(event, part)
            except PARSE_ERRORS:
                self._parser = None
        if self._parser is None:
            part.content += self._held_space + self._text[self._sent :]
            self._held_space = ""
            self._sent = len(self._text)
        elif is_last and not self._follows_marker:
            part.content += self._held_space
        return part

    def _follow(self, event: Event) -> None:
        """Moves past what the event stands for: a field's marker, or a piece of its text."""
        own = self._fields[event["field"]]
        if event["type"] == "region_chunk":
            self._read = max(self._text.find(event["text"], self._read), self._read) + len(event["text"])
        elif event["type"] == "region_open":
            if own.open_re and (marker := own.open_re.search(self._text, self._read)):
                self._sent = max(self._sent, marker.start())
                self._read = marker.end()
            self._field_start = self._read
        elif own.close_re and (marker := own.close_re.match(self._text, self._read)):
            self._read = marker.end()

    def _handle(self, event: Event, part: MessagePart) -> None:
        name = event["field"]
        if event["type"] == "region_close" and name == "tool_calls":
            self._check_whole(self._fields[name])
        self._follow(event)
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

    def _check_whole(self, call: ResponseTemplateField) -> None:
        """For the call whose text has just been read."""
        is_closed = call.close_re is not None and call.close_re.match(self._text, self._read)
        # Brackets show the end of such a call, whose closing marker may be the model's end token.
        ends_itself = call.content in TYPED_STRUCTURED_PARSERS or call.close_re is None
        if not is_closed and (self._is_cut or not ends_itself):
            raise ValueError("The call has no end.")
        if pattern := call.content_args.get("tag_pattern"):
            unread = regex.sub(pattern, "", self._text[self._field_start : self._read], flags=regex.DOTALL)
            between = _BETWEEN_ARGUMENTS.fullmatch(unread)
            if between is None or (between["tag"] and between["tag"] in pattern):
                raise ValueError("Part of the call is in none of its arguments.")

    def _add_text(self, name: str, text: str, part: MessagePart) -> None:
        self._sent = max(self._sent, self._read)
        text = text.lstrip() if self._follows_marker else self._held_space + text
        visible = text.rstrip()
        self._held_space = text[len(visible) :]
        self._follows_marker = self._follows_marker and not visible
        if name in _REASONING_FIELDS:
            part.reasoning += visible
        else:
            part.content += visible

    def _pass_marker(self) -> None:
        self._sent = max(self._sent, self._read)
        self._held_space = ""
        self._follows_marker = True
        self._is_structured = False


def _with_types(tool: dict[str, Any]) -> dict[str, Any]:
    """transformers follows no `$ref` to find an argument's type, and would leave an object as text."""
    match tool:
        case {"function": {"name": name, "parameters": {"properties": dict(properties)} as root}}:
            typed = {key: _resolved(one, root) for key, one in properties.items() if isinstance(one, dict)}
            return {"name": name, "parameters": {"properties": typed}}
    return tool


def _resolved(schema: Schema, root: Schema) -> Schema:
    for union in ("anyOf", "oneOf"):
        if isinstance(choices := schema.get(union), list):
            return {**schema, union: [referent(one, root) or one for one in choices if isinstance(one, dict)]}
    return referent(schema, root) or schema


def _tool_call(function: dict[str, Any]) -> ToolCall:
    name = function["name"]
    arguments = function.get("arguments", function.get("parameters", {}))
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise ValueError("A call has a name, and an object of arguments.")
    call_id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(_CALL_ID_LENGTH))
    return ToolCall(call_id, name, json.dumps(arguments, ensure_ascii=False, allow_nan=False))
