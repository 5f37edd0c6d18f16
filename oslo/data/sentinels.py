"""Finds where a chat template puts each message, by rendering it with sentinels around the message's texts.

The sentinels are then taken out again. What is left must be the template's text for the messages as they are, which
shows that they changed nothing. A sentinel that did not appear belongs to a text that the template leaves out.
"""

import re
import secrets
from typing import NamedTuple

from oslo.data.chat_template import ChatTemplate, TemplateRefusal, Tools
from oslo.data.messages import Message

_PREFIX = f"s{secrets.token_hex(6)}n"  # letters and digits, which no template escapes
_SENTINEL = re.compile(rf"{_PREFIX}(\d+)e")
# Templates look at how a message begins and ends (<tool_response>, /nothink), so the sentinels go inside these.
_LEADING_TAG = re.compile(r"<[\w|]+>")
_TRAILING_TAG = re.compile(r"(?:</[\w|]+>|/\w+)\Z")
_LEADING_THINK = re.compile(r"\s*<think>")


class Mark(NamedTuple):
    message: int  # its index
    field: str  # "content", "reasoning" or "call"
    shift: int = 0  # from the sentinel to the edge of the text that it stands for


class MessagePositions(NamedTuple):
    found: list[tuple[int, Mark]]  # with their positions in the text, in that order
    lost: set[tuple[int, str]]  # the messages and fields that the text lacks
    is_exact: bool  # False if the sentinels changed the text, so that the positions mean nothing


def place_messages(template: ChatTemplate, messages: list[Message], tools: Tools, text: str) -> MessagePositions:
    """`text` is the template's for these messages. Sentinels that a template reacts to are left out in turn."""
    placed = MessagePositions([], set(), False)
    for marks_blanks, marks_calls in ((True, True), (False, True), (False, False)):
        marker = _Marker(marks_blanks, marks_calls)
        marked = [
            message if template.keeps_objects(message) else marker.message(message, index)
            for index, message in enumerate(messages)
        ]
        try:
            placed = marker.locate(template.render(marked, tools), text)
        except TemplateRefusal:
            continue
        if placed.is_exact:
            break
    return placed


class _Marker:
    def __init__(self, marks_blanks: bool, marks_calls: bool) -> None:
        self._marks_blanks = marks_blanks
        self._marks_calls = marks_calls
        self._marks: list[Mark] = []

    def message(self, message: Message, index: int) -> Message:
        marked = dict(message)
        if message["role"] != "assistant":
            marked["content"] = self._context(message["content"], index)
            return marked
        if "reasoning_content" in message:
            marked["reasoning_content"] = self._around(message["reasoning_content"], index, "reasoning")
        marked["content"] = self._answer(message["content"], index)
        if self._marks_calls and "tool_calls" in message:
            marked["tool_calls"] = [self._call(call, index) for call in message["tool_calls"]]
        return marked

    def locate(self, marked_text: str, text: str) -> MessagePositions:
        parts = _SENTINEL.split(marked_text)
        positions: dict[int, int] = {}
        position = 0
        for before, number in zip(parts[::2], parts[1::2], strict=False):
            position += len(before)
            positions.setdefault(int(number), position)  # a function's name may come again, over its result
        found = [(position + self._marks[number].shift, self._marks[number]) for number, position in positions.items()]
        lost = {(mark.message, mark.field) for number, mark in enumerate(self._marks) if number not in positions}
        return MessagePositions(found, lost, "".join(parts[::2]) == text)

    def _sentinel(self, mark: Mark) -> str:
        self._marks.append(mark)
        return f"{_PREFIX}{len(self._marks) - 1}e"

    def _around(self, text: str, index: int, field: str, head: int = 0, tail: int = 0) -> str:
        """Puts the sentinels within any outer white space, which may be trimmed, and `head` and `tail` further in."""
        if not text or text.isspace():
            return text
        start = len(text) - len(text.lstrip()) + head
        end = len(text.rstrip()) - tail
        first = self._sentinel(Mark(index, field, -head))
        last = self._sentinel(Mark(index, field, tail))
        return f"{text[:start]}{first}{text[start:end]}{last}{text[end:]}"

    def _context(self, text: str, index: int) -> str:
        body = text.strip()
        if not body:
            return text + self._sentinel(Mark(index, "blank")) if self._marks_blanks else text
        leading = _LEADING_TAG.match(body)
        head = leading.end() if leading else 0
        trailing = _TRAILING_TAG.search(body, max(head, len(body) - 40))
        return self._around(text, index, "content", head, len(trailing[0]) if trailing else 0)

    def _answer(self, text: str, index: int) -> str:
        thought, closing, answer = text.rpartition("</think>")
        opening = _LEADING_THINK.match(text)
        head = opening.end() if opening else 0
        if not closing:
            return text[:head] + self._around(text[head:], index, "content")
        thought = thought[:head] + self._around(thought[head:], index, "reasoning")
        return thought + closing + self._around(answer, index, "content")

    def _call(self, call: Message, index: int) -> Message:
        name = call["function"]["name"] + self._sentinel(Mark(index, "call"))
        return call | {"function": call["function"] | {"name": name}}
