"""Learns, from small conversations, what a chat template writes before and after an assistant's turn."""

import re
from collections.abc import Callable
from itertools import takewhile
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from oslo.data.chat_template import ARGUMENT, CALL, QUESTION, RESULT, ChatTemplate
from oslo.data.messages import Message

_ANSWER: Message = {"role": "assistant", "content": "ProbeAnswer"}
_FOLLOW_UP: Message = {"role": "user", "content": "ProbeFollowUp"}
_LAST: Message = {"role": "assistant", "content": "ProbeLast"}
_REASONED: Message = _ANSWER | {"reasoning_content": "ProbeReasoning"}
_TAG = r"<[^<>\n]{1,40}>|\[/?[A-Z_]+\]"


class Opening(NamedTuple):
    """The generation prompt, from the end of the last message's text."""

    always: str  # the part that is there in every assistant's turn of a finished conversation
    prefill: str  # the rest, such as "<think>\n", which only some turns begin with


class Ending(NamedTuple):
    closer: str  # ends a turn that is not the last, with any line break after it
    stop: str  # the marker at which a model stops
    missing: str = ""  # what the template leaves off a last turn, up to and with that marker


class TurnMarkers:
    """A marker is one of the tokenizer's added tokens, or text that looks like one.

    Attributes:
        openings: by the role of the message before the turn.
        header: the opening without the end of that message.
        text_ending, call_ending: of a turn that ends in text, and of one that ends in a tool call.
        always_prompts: whether the template writes the generation prompt unasked.
        has_generation_blocks: whether it has `{% generation %}` blocks that hold each turn with its stop.
    """

    def __init__(
        self, template: ChatTemplate, tokenizer: PreTrainedTokenizerBase, is_token: Callable[[str], bool]
    ) -> None:
        self._template = template
        self._end_token = tokenizer.eos_token or ""
        self._is_token = is_token
        dialogue = template.probe([QUESTION, _ANSWER, _FOLLOW_UP, _LAST]) or template.probe([QUESTION, _ANSWER])
        if dialogue is None:
            template.render([QUESTION, _ANSWER])  # raises, with the template's reason
        known = (dialogue or "") + template.source + self._end_token
        added = [token for token in tokenizer.get_added_vocab() if token.strip() and token in known]
        self._marker = re.compile("|".join([*map(re.escape, sorted(added, key=len, reverse=True)), _TAG]))
        self._unit = re.compile(rf"{self._marker.pattern}|\w+|.", re.DOTALL)

        after_user = self._opening([QUESTION])
        if after_user is None:
            raise ValueError("the chat template does not write the text of a user's message.")
        self.openings = {"user": after_user}
        if after_tool := self._opening([QUESTION, CALL, RESULT]):
            self.openings["tool"] = after_tool
        self.header = self._header(after_user)

        last = self._after([QUESTION, _ANSWER], _ANSWER["content"]) or ""
        middle = self._after([QUESTION, _ANSWER, _FOLLOW_UP, _LAST], _ANSWER["content"], _FOLLOW_UP["content"])
        self.always_prompts = bool(self.header.always.strip()) and self.header.always in last
        if self.always_prompts:
            last = last[: last.index(self.header.always)]
        self.text_ending = self._text_ending(last, last if middle is None else middle)
        self.call_ending = self._call_ending()
        self.has_generation_blocks = self._blocks_hold_turns()

    def _after(self, messages: list[Message], word: str, until: str = "", is_prompt: bool = False) -> str | None:
        """The template's text from the word on, up to another word if one is given."""
        _, found, rest = (self._template.probe(messages, is_prompt) or "").rpartition(word)
        if not found or until not in rest:
            return None
        return rest[: rest.index(until)] if until else rest

    def _shared(self, *texts: str) -> str:
        """The start that the texts have in common, without half a marker or half a word."""
        columns = zip(*map(self._unit.findall, texts), strict=False)
        return "".join(column[0] for column in takewhile(lambda column: len({*column}) == 1, columns))

    def _through_first_marker(self, text: str) -> str:
        found = re.search(rf"(?:{self._marker.pattern})\s*", text)
        return text[: found.end()] if found else text

    def _opening(self, before: list[Message]) -> Opening | None:
        word = before[-1]["content"]
        prompt = self._after(before, word, is_prompt=True)
        if prompt is None:
            return None
        continuations = [_ANSWER, _FOLLOW_UP, _LAST], [_REASONED], [CALL]
        written = [self._after(before + turns, word) for turns in continuations]
        always = self._shared(prompt, *filter(None, written)).partition("<think>")[0]
        return Opening(always, prompt[len(always) :])

    def _header(self, after_user: Opening) -> Opening:
        end_of_user = self._shared(after_user.always, self._after([QUESTION], QUESTION["content"]) or "")
        if end_of_user == after_user.always:
            end_of_user = self._through_first_marker(end_of_user)
        return Opening(after_user.always[len(end_of_user) :], after_user.prefill)

    def _text_ending(self, last: str, middle: str) -> Ending:
        """From what follows an answer at the end of a conversation, and what follows it before a question."""
        if ending := self._shared_ending(last, middle):
            return ending
        if own := self._marker.search(last):  # the last turn has a marker of its own, as gpt-oss's <|return|>
            return Ending(self._through_first_marker(middle), own[0])
        shared = self._shared(last, middle)
        return self._next_role(last, middle) or Ending(shared, self._end_token, self._end_token)

    def _call_ending(self) -> Ending:
        last = self._after([QUESTION, CALL], ARGUMENT)
        middle = self._after([QUESTION, CALL, RESULT], ARGUMENT, RESULT["content"])
        if last is None or middle is None or self.always_prompts or last.rstrip().endswith(self.text_ending.stop):
            return self.text_ending
        if self.text_ending.missing:
            return self._next_role(last, middle) or self.text_ending
        return self._shared_ending(last, middle) or self.text_ending

    def _shared_ending(self, last: str, middle: str) -> Ending | None:
        shared = self._shared(last, middle)
        markers = list(self._marker.finditer(shared))
        return Ending(shared[markers[-1].start() :].rstrip(" "), markers[-1][0]) if markers else None

    def _next_role(self, last: str, middle: str) -> Ending | None:
        """For a template whose turns end only where the next role's marker begins, as GLM's do."""
        rest = middle[len(self._shared(last, middle)) :]
        found = self._marker.match(rest, len(rest) - len(rest.lstrip()))
        if found is None or not self._is_token(found[0]):
            return None
        return Ending(found[0], found[0], rest[: found.end()])

    def _blocks_hold_turns(self) -> bool:
        text, spans = self._template.probe_spans([QUESTION, _ANSWER, _FOLLOW_UP, _LAST])
        inside = "".join(text[start:end] for start, end in spans)
        after_answer = inside.partition(_ANSWER["content"])[2].partition(_LAST["content"])
        has_stop = self.text_ending.closer.strip() in after_answer[0]
        return bool(after_answer[1]) and has_stop and _FOLLOW_UP["content"] not in inside
