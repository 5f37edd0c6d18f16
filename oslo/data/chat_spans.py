"""The text of a chat, and the spans of it that are trained: each assistant's turn, through the marker that stops it.

A template's `{% generation %}` blocks give the spans if it has them. Otherwise sentinels show where each message lies,
and a turn runs from the generation prompt before it to the closer after it. No text of a record is ever searched for.
"""

import datetime
import functools
import json
import os
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from oslo.data.chat_template import CharacterSpan, ChatTemplate, TemplateRefusal
from oslo.data.fields import refusal
from oslo.data.messages import IS_JSON, Chat, Message
from oslo.data.sentinels import MessagePositions, place_messages
from oslo.data.turn_markers import Ending, Opening, TurnMarkers

_OWN_KEYS = {"role", "content", "reasoning_content", "tool_calls", IS_JSON}
_NO_MESSAGE: Message = {"role": "", "content": ""}
OTHER_TEMPLATE = "Choose another with chat_template."
_NO_SCHEMAS = "lose their tools' schemas, which the chat template does not write. Put them in the system prompt."


class Rendered(NamedTuple):
    chat: Chat
    text: str
    spans: list[CharacterSpan]
    stops: set[str]  # the markers at which it trains a model to stop
    remarks: set[str]  # for the summary, which puts a number of records before each
    unused: set[str]  # fields that the template does not read
    lost: dict[int, set[str]]  # by a message's index, its fields that the text lacks
    date: datetime.date | None  # that the template was given, if it reads one
    is_joined: bool = False  # whether it is a generation prompt and a turn, and not the text of the whole chat


@dataclass
class _Piece:
    """A stretch of the text that one message's texts fill. Some templates write a message in several."""

    message: int
    start: int
    end: int
    ends_in_call: bool
    is_seen: bool = True  # False for an assistant's turn without any text, which is known only by its place in line


class ChatRenderer:
    """`date` is what a template gets for today's."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, date: datetime.date | None = None) -> None:
        self._date = date
        self._tokenizer = tokenizer
        self._template_for = functools.lru_cache(64)(self._study)
        self.token_of = functools.cache(self._token_of)

    def render(self, chat: Chat) -> Rendered:
        if not self._tokenizer.chat_template:
            raise ValueError(
                "it has messages, but the tokenizer has no chat template. Give chat_template, or use input and output."
            )
        try:
            return self._render(chat)
        except TemplateRefusal as error:
            raise ValueError(f"the chat template refuses its messages: {error}") from None

    def prompt(self, chat: Chat, index: int) -> str | None:
        """The text after which a model would generate that message, or None if the template has none."""
        try:
            return self._studied(chat)[0].render(chat.messages[:index], chat.tools, is_prompt=True) if index else None
        except TemplateRefusal:
            return None

    def header(self, chat: Chat) -> str:
        """What opens a turn of the assistant's, or else what ends the user's before it."""
        _, markers = self._studied(chat)
        return markers.header.always if markers.header.always.strip() else markers.openings["user"].always

    def with_parts(self, rendered: Rendered, parts: Mapping[int, list[dict[str, Any]]]) -> Rendered:
        """The same chat, with these contents for some messages that are not trained, by their index.

        The spans are found in the chat's text alone, and are then moved by what each content adds.
        """
        chat = rendered.chat
        if not parts:
            return rendered
        template, _ = self._studied(chat)
        messages = list(chat.messages[:-1] if rendered.is_joined else chat.messages)
        text = template.render(messages, chat.tools, is_prompt=rendered.is_joined)
        spans = rendered.spans
        shared = len(os.path.commonprefix([text, rendered.text]))  # noqa: RUF071
        replaced, ending = text[shared:], rendered.text[shared:]
        for index in sorted(parts):
            messages[index] = messages[index] | {"content": parts[index]}
            try:
                longer = template.render(messages, chat.tools, is_prompt=rendered.is_joined)
            except TemplateRefusal as error:
                raise ValueError(f"the chat template refuses its images: {error}") from None
            place = len(os.path.commonprefix([text, longer]))  # noqa: RUF071
            text, spans = longer, moved(spans, place, len(longer) - len(text))
        text = text.removesuffix(replaced) + ending
        if [text[slice(*span)] for span in spans] != [rendered.text[slice(*span)] for span in rendered.spans]:
            raise ValueError(f"with images, the chat template writes the assistant's turns otherwise. {OTHER_TEMPLATE}")
        return rendered._replace(text=text, spans=spans)

    def stops(self) -> set[str]:
        """The markers at which the template's turns stop."""
        _, markers = self._template_for(False, "{}")
        return {markers.text_ending.stop, markers.call_ending.stop}

    def _token_of(self, marker: str) -> int | None:
        """The marker's token, or None if the tokenizer writes it in several."""
        if marker in (added := self._tokenizer.get_added_vocab()):
            return added[marker]
        ids = self._tokenizer(marker, add_special_tokens=False)["input_ids"]
        return ids[0] if len(ids) == 1 and ids[0] != self._tokenizer.unk_token_id else None

    def _studied(self, chat: Chat) -> tuple[ChatTemplate, TurnMarkers]:
        return self._template_for(bool(chat.tools), json.dumps(chat.variables) if chat.variables else "{}")

    def _study(self, has_tools: bool, variables: str) -> tuple[ChatTemplate, TurnMarkers]:
        template = ChatTemplate(self._tokenizer, has_tools, json.loads(variables), self._date)
        return template, TurnMarkers(template, self._tokenizer, lambda marker: self.token_of(marker) is not None)

    def _render(self, chat: Chat) -> Rendered:
        template, markers = self._studied(chat)
        has_calls = any("tool_calls" in message for message in chat.messages)
        if not template.writes_calls and (has_calls or (chat.tools and not template.writes_schemas)):
            reason = "which the chat template does not write. Choose one that does with chat_template"
            raise refusal("tool_calls" if has_calls else "tools", reason)
        if markers.has_generation_blocks:
            text, blocks = template.render_with_spans(chat.messages, chat.tools)
        else:
            text = template.render(chat.messages, chat.tools)
            blocks = None
        placed = place_messages(template, chat.messages, chat.tools, text)
        spans = _trained_spans(chat, text, blocks, placed, markers)

        remarks = set()
        if chat.tools and not template.writes_schemas:
            remarks.add(_NO_SCHEMAS)
        missing = _ending_of(markers, "tool_calls" in chat.messages[-1]).missing
        if missing and chat.trained[-1]:
            spans.append((len(text), len(text) + len(missing)))
            text += missing
            remarks.add(f"got {missing!r} at their end, where the chat template writes nothing to stop at.")
        stops = {markers.text_ending.stop, _ending_of(markers, has_calls).stop} - {""}
        for stop in stops:
            if self.token_of(stop) is None:
                remarks.add(f"end their turns with {stop!r}, which is no token to stop at. List it in add_tokens.")
        keys = {key for message in chat.messages for key in message}.union(chat.variables) - _OWN_KEYS
        unused = {key for key in keys if not template.reads(key)}
        lost: dict[int, set[str]] = {}
        for index, field in placed.lost:
            lost.setdefault(index, set()).add(field)
        return Rendered(
            chat, text, spans, stops, remarks, unused, lost, template.clock.date if template.clock else None
        )


def moved(spans: list[CharacterSpan], place: int, added: int) -> list[CharacterSpan]:
    """The spans of a text, once it has grown by so many characters at that place."""
    return [(start + added, end + added) if start >= place else (start, end) for start, end in spans]


def _ending_of(markers: TurnMarkers, is_call: bool) -> Ending:
    return markers.call_ending if is_call else markers.text_ending


def _trained_spans(
    chat: Chat, text: str, blocks: list[CharacterSpan] | None, placed: MessagePositions, markers: TurnMarkers
) -> list[CharacterSpan]:
    trains_all = sum(chat.trained) == sum(message["role"] == "assistant" for message in chat.messages)
    if blocks is not None and trains_all:
        return [(start, end) for start, end in blocks if start < end]
    if not placed.is_exact:
        raise ValueError(
            "the chat template rewrites the text of its messages, so the assistant's turns cannot be located. Give a "
            "chat_template that puts {% generation %} and {% endgeneration %} around them, and train them all."
        )
    turns = _turns(chat, text, _pieces(chat, placed), markers)
    if blocks is None:
        return [span for index, span in turns if chat.trained[index]]
    ends = [end for _, (_, end) in turns[:-1]]
    return [
        (start, end)
        for start, end in blocks
        if start < end and turns and chat.trained[turns[bisect_right(ends, start)][0]]
    ]


def _pieces(chat: Chat, placed: MessagePositions) -> list[_Piece]:
    """In the order of the text."""
    pieces: list[_Piece] = []
    ends: dict[int, int] = {}
    for position, mark in placed.found:
        if not pieces or pieces[-1].message != mark.message:
            pieces.append(_Piece(mark.message, position, position, False))
        pieces[-1].end = ends[mark.message] = position
        pieces[-1].ends_in_call = mark.field == "call"
    reached = 0
    for index, message in enumerate(chat.messages):
        reached = max(reached, ends.get(index, 0))
        if index not in ends and message["role"] == "assistant":
            pieces.append(_Piece(index, reached, reached, "tool_calls" in message, is_seen=False))
    return sorted(pieces, key=lambda piece: piece.start)


def _turns(chat: Chat, text: str, pieces: list[_Piece], markers: TurnMarkers) -> list[tuple[int, CharacterSpan]]:
    """The span of each piece of an assistant's, with its message's index."""
    limits = [len(text)]  # for each piece from the last, where the next that was seen starts
    for piece in reversed(pieces):
        limits.append(piece.start if piece.is_seen else limits[-1])
    limits.reverse()

    turns = []
    cursor = 0
    previous = _NO_MESSAGE
    for place, piece in enumerate(pieces):
        message = chat.messages[piece.message]
        start = (
            _start(text, cursor, limits[place], piece, previous, markers) if message["role"] == "assistant" else None
        )
        if start is None:
            cursor = max(cursor, piece.end)
        elif piece is pieces[-1] and piece.message == len(chat.messages) - 1 and not markers.always_prompts:
            end = len(text) if markers.text_ending.missing else len(text.rstrip(" "))
            turns.append((piece.message, (start, end)))
        else:
            following = pieces[place + 1] if place + 1 < len(pieces) else None
            is_answered = following is not None and chat.messages[following.message]["role"] != "assistant"
            cursor = _end(text, max(start, piece.end), limits[place + 1], piece.ends_in_call, is_answered, markers)
            turns.append((piece.message, (start, cursor)))
        previous = message
    return turns


def _start(text: str, cursor: int, limit: int, piece: _Piece, previous: Message, markers: TurnMarkers) -> int | None:
    """Where the generation prompt ends. Between `cursor` and `limit` there is only the template's own text."""
    usual = markers.openings.get(previous["role"])
    openings = [usual] if usual else []
    if markers.header.always or previous["role"] == "assistant":
        openings.append(markers.header)
    for opening in openings:
        if (found := text.find(opening.always, cursor, limit)) >= 0:
            return _past_prefill(text, found + len(opening.always), limit, opening, markers.header)
    if not piece.is_seen:
        return None  # the template leaves this turn out
    if usual is None:
        return cursor if previous["role"] == "assistant" else piece.start
    # This turn has no header, so it starts where the last message has ended.
    white_space = previous["content"][len(previous["content"].rstrip()) :]
    for ending in (white_space, usual.always.removesuffix(markers.header.always)):
        cursor += len(ending) if text.startswith(ending, cursor, limit) else 0
    return cursor


def _past_prefill(text: str, start: int, limit: int, opening: Opening, header: Opening) -> int:
    if header.always.strip() and text.startswith(header.always, start, limit):  # which the prompt after a tool lacks
        start += len(header.always)
    if not opening.prefill or not text.startswith(opening.prefill, start):
        return start
    start += len(opening.prefill)
    own = text[start:limit]
    if opening.prefill.endswith("\n") and own.strip():  # the template's further breaks are one token with the prompt's
        start += len(own) - len(own.lstrip("\n"))
    return start


def _end(text: str, cursor: int, limit: int, is_call: bool, is_answered: bool, markers: TurnMarkers) -> int:
    """Where the turn's closer ends. `cursor` is past its last text, or past the name in its last call."""
    closers = [markers.text_ending.closer]
    if is_call or markers.text_ending.missing:
        closers.insert(0, markers.call_ending.closer)
    if is_call and is_answered:  # from behind, since the call's arguments may have a closer in their text
        places = [text.rfind(closer, cursor, limit) for closer in closers]
    else:
        places = [text.find(closer, cursor, limit) for closer in closers]
    ends = [place + len(closer) for place, closer in zip(places, closers, strict=True) if place >= 0]
    if ends:
        return max(ends) if is_call and is_answered else min(ends)
    if not is_call:
        return cursor
    next_header = text.rfind(markers.header.always, cursor, limit)
    return limit if next_header < 0 else next_header
