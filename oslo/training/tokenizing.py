"""Turns a record into tokens, and says which of them the model is to predict.

A prompt gets the tokens that it has by itself, as it will when someone prompts the model. The answer gets those that it
has after the prompt, which for many tokenizers are not those that it has alone.
"""

import json
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from jinja2 import TemplateError

from oslo.families.tasks import IGNORED

FORMS = (
    ("text",),
    ("input", "output"),
    ("instruction", "output"),
    ("prompt", "completion"),
    ("messages",),
    ("tokens",),
)
KEYS = (*dict.fromkeys(key for form in FORMS for key in form), "labels")
Segment = tuple[str, bool]  # text, and whether it is to be predicted
Tokens = tuple[list[int], list[int] | int]  # ids, and a label for each or one for all


class RecordTokenizer:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer, self._start, self._end = tokenizer, list[int](), list[int]()
        if tokenizer is not None:
            plain, marked = self._encode("a"), tokenizer("a")["input_ids"]
            self._start = marked[: marked.index(plain[0])] if plain and plain[0] in marked else []
            self._end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]

    def __call__(self, record: Any) -> Tokens:
        if not isinstance(record, str | Mapping):
            raise ValueError(f"a record must be a dict or a string, not a {type(record).__name__}.")
        fields = {"text": record} if isinstance(record, str) else {k: v for k, v in record.items() if v is not None}
        if "tokens" in fields:
            return _given_tokens(fields)
        if self.tokenizer is None:
            raise ValueError("it has no tokens, and there is no tokenizer to make them. Give one.")
        if "messages" in fields:
            return self._tokens(self._conversation(_listed(fields, "messages")))  # whose template adds the markers
        ids, labels = self._tokens(_segments(fields))
        end = self._end if ids and ids[-1:] != self._end else []
        return self._start + ids + end, [IGNORED] * len(self._start) + labels + end

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def _tokens(self, segments: Sequence[Segment]) -> tuple[list[int], list[int]]:
        segments = [segment for segment in segments if segment[0]]
        text = "".join(part for part, _ in segments)
        if any("\ud800" <= character <= "\udfff" for character in (() if text.isascii() else text)):
            raise ValueError("its text has half of a surrogate pair, which is no character.")
        if len(segments) > 2 and (found := self._in_one_pass(text, segments)):
            return found
        ids, labels, before = list[int](), list[int](), ""
        for part, is_predicted in segments:
            new = self.continuation(before, ids, part)
            ids, labels, before = ids + new, labels + (new if is_predicted else [IGNORED] * len(new)), before + part
        return ids, labels

    def _in_one_pass(self, text: str, segments: Sequence[Segment]) -> tuple[list[int], list[int]] | None:
        """For long conversations. None unless a token starts exactly where each segment does."""
        if not getattr(self.tokenizer, "is_fast", False):
            return None
        found = self.tokenizer(text, add_special_tokens=False, verbose=False, return_offsets_mapping=True)
        starts, edges = [start for start, _ in found["offset_mapping"]], [*accumulate(len(p) for p, _ in segments)]
        if not {*edges[:-1]} <= {*starts}:
            return None
        places = np.searchsorted(edges[:-1], starts, "right")
        ids = found["input_ids"]
        return ids, [token if segments[place][1] else IGNORED for token, place in zip(ids, places, strict=True)]

    def continuation(self, before: str, before_ids: list[int], text: str) -> list[int]:
        """The tokens of `text` where it follows. If one token would span both, it gets them as if after a break."""
        joint = self._encode(before + text)
        if joint[: len(before_ids)] == before_ids:
            return joint[len(before_ids) :]
        for anchor in ("\n", "|", "0"):  # alone, SentencePiece would put a space before it
            anchor_ids, joint = self._encode(anchor), self._encode(anchor + text)
            if joint[: len(anchor_ids)] == anchor_ids and self.tokenizer.decode(anchor_ids).endswith(anchor):
                return joint[len(anchor_ids) :]
        return self._encode(text)

    def _render(self, messages: list[Any], is_prompt: bool = False) -> str:
        try:
            return self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=is_prompt)
        except (TemplateError, TypeError) as error:
            raise ValueError(f"the chat template refuses its messages: {error}") from None

    def _conversation(self, messages: list[Any]) -> list[Segment]:
        if not self.tokenizer.chat_template:
            raise ValueError("it has messages, but the tokenizer has no chat template. Use input and output.")
        messages = list(map(_message, messages))
        text, segments, done = self._render(messages) if messages else "", list[Segment](), 0
        for index, message in enumerate(messages):
            if message["role"] == "assistant" and index:
                start, stop = self._turn(text, messages[: index + 1], done)
                segments += [(text[done:start], False), (text[start:stop], True)]
                done = stop
        return segments

    def _turn(self, text: str, messages: list[Any], after: int) -> tuple[int, int]:
        """Where the last of the messages is in the whole conversation's text, with the marker that ends it."""
        prompt, through = self._render(messages[:-1], True), self._render(messages).rstrip()
        if text.startswith(through) and through.startswith(prompt):
            return len(prompt), len(through)
        # Some templates write a turn differently when it is the last.
        content, question = (str(message.get("content") or "").strip() for message in messages[:-3:-1])
        content = content if content in text else content.rpartition("</think>")[2].strip()
        start = text.find(content, max(after, text.find(question, after) + len(question)))
        if start < 0 or not content:
            raise ValueError("the chat template rewrites an assistant's turn, so it cannot be found in the text.")
        stop = start + len(content)
        rest = text[stop:].lstrip()
        marker = max(filter(rest.startswith, self.tokenizer.get_added_vocab()), key=len, default="")
        return start, len(text) - len(rest) + len(marker) if marker else stop


def _message(given: Any) -> dict[str, Any]:
    has_role = isinstance(given, Mapping) and isinstance(given.get("role"), str)
    if not has_role or (given.get("content") is None and not given.get("tool_calls")):
        raise ValueError('each of its messages needs a "role" and a "content".')
    return {**given, "role": given["role"].strip().lower()}


def _text(fields: Mapping[str, Any], key: str) -> str:
    if isinstance(value := fields.get(key, ""), bool) or not isinstance(value, str | int | float):
        raise ValueError(f"its {key} must be text, not a {type(value).__name__}.")
    return str(value)


def _segments(fields: Mapping[str, Any]) -> list[Segment]:
    if "instruction" in fields and "output" in fields:
        prompt = "".join(f"{part}\n\n" for key in ("instruction", "input") if (part := _text(fields, key)))
        return [(prompt, False), (_text(fields, "output"), True)]
    for prompt, answer in (("input", "output"), ("prompt", "completion")):
        if prompt in fields and answer in fields:
            return [(_text(fields, prompt), False), (_text(fields, answer), True)]
    if "text" in fields:
        return [(_text(fields, "text") if _text(fields, "text").strip() else "", True)]
    forms = "; or ".join(" and ".join(form) for form in FORMS)
    raise ValueError(f"it has {', '.join(map(repr, fields)) or 'no values'}, and a record needs {forms}.")


def _listed(fields: Mapping[str, Any], key: str) -> Any:
    """A table's cell holds a list as JSON."""
    value = fields[key]
    try:
        value = json.loads(value) if isinstance(value, str) else value.tolist() if hasattr(value, "tolist") else value
    except ValueError:
        value = None
    if not (isinstance(value, list | tuple) or (key == "labels" and type(value) is int)):
        raise ValueError(f"its {key} must be a list.")
    return value


def _given_tokens(fields: Mapping[str, Any]) -> Tokens:
    ids = _listed(fields, "tokens")
    labels = _listed(fields, "labels") if "labels" in fields else ids
    every = [labels] if isinstance(labels, int) else labels
    if not all(
        isinstance(one, int | np.integer) and 0 <= one < 2**31 for one in (*ids, *(x for x in every if x != IGNORED))
    ):
        raise ValueError(f"its tokens and labels must be whole numbers from 0, or {IGNORED} for no label.")
    if not isinstance(labels, int) and len(labels) != len(ids):
        raise ValueError(f"it has {len(ids)} tokens and {len(labels)} labels. Give one for each, not shifted.")
    return list(ids), labels if isinstance(labels, int) else list(labels)
