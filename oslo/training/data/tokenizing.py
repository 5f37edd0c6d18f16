"""Turns a batch of examples into tokens, and says which of them the model is to predict.

A chat has exactly its template's tokens, and each that overlaps a trained span is predicted. In plain text, a prompt
gets the tokens that it has by itself, as it will when someone prompts the model. The answer gets those that it has
after the prompt, which for many tokenizers are not those that it has alone.
"""

import datetime
import itertools
import re
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence, Set
from operator import itemgetter
from typing import Any, NamedTuple, cast

from transformers import PreTrainedTokenizerBase

from oslo.data.chat_sequences import sequences_of
from oslo.data.chat_spans import ChatRenderer, Rendered, moved
from oslo.data.forms import IGNORED, Completion, Example, Tokens
from oslo.data.messages import Chat

# Of a text that is far over the limit, only the start is tokenised. Tokens near the cut may not be those of the whole
# text, so that start must give some more tokens than are kept.
_CHARACTERS_PER_TOKEN = 8
_SPARE_TOKENS = 256
_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](?:role|from|content)["']""")
_MESSAGES_AS_TEXT = "are trained as plain text, though they look like messages. For a chat, make both parts valid JSON."


class Tokenized(NamedTuple):
    """One sequence. An example gives one, and a chat may give several."""

    ids: list[int]  # may end early, but only beyond the limit
    labels: list[int] | int
    stop_tokens: Set[int] = frozenset()
    remarks: Set[str] = frozenset()
    unused: Set[str] = frozenset()
    date: datetime.date | None = None  # that its chat template read


class BadExample(ValueError):
    def __init__(self, index: int, cause: str) -> None:
        super().__init__(cause)
        self.index = index  # within its batch


class _Encoded(NamedTuple):
    ids: list[int]
    offsets: list[tuple[int, int]] | None  # each token's characters, if they were asked for and can be had


class ExampleTokenizer:
    """`limit` is the most tokens of an example that will be used, and `date` what a chat template takes for today."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase | None, limit: int | None = None, date: datetime.date | None = None
    ) -> None:
        self.tokenizer = cast(PreTrainedTokenizerBase, tokenizer)  # None only for examples that are tokens already
        self.limit = limit
        self._chats = ChatRenderer(self.tokenizer, date)
        self._start: list[int] = []
        self._end: list[int] = []
        if tokenizer is not None:
            plain = self._encode("a")
            marked = tokenizer("a")["input_ids"]
            self._start = marked[: marked.index(plain[0])] if plain and plain[0] in marked else []
            self._end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]

    def __call__(self, examples: Sequence[Example]) -> list[list[Tokenized]]:
        """The sequences of each example. Raises BadExample."""
        chats = {}
        for index, example in enumerate(examples):
            try:
                if self.tokenizer is None and not isinstance(example, Tokens):
                    raise ValueError("it has no tokens, and there is no tokenizer to make them. Give one.")
                if isinstance(example, Chat):
                    chats[index] = sequences_of(example, self._chats, self._is_too_long)
            except ValueError as error:
                raise BadExample(index, str(error)) from None
        completions = [example for example in examples if isinstance(example, Completion)]
        sequences = itertools.chain.from_iterable(chats.values())
        chat_tokens = iter(self._encode_batch([sequence.text for sequence in sequences], with_offsets=True))
        prompts = iter(self._encode_batch([completion.prompt for completion in completions]))
        wholes = iter(self._encode_batch([completion.prompt + completion.answer for completion in completions]))

        results = []
        for index, example in enumerate(examples):
            if isinstance(example, Tokens):
                results.append([Tokenized(example.ids, example.labels)])
            elif isinstance(example, Completion):
                results.append([self._completion(example, next(prompts).ids, next(wholes).ids)])
            else:
                results.append([self._chat(sequence, next(chat_tokens)) for sequence in chats[index]])
        return results

    def with_images(
        self, chat: Chat, parts: Mapping[int, list[Any]], marker: str, expansions: Sequence[str]
    ) -> list[tuple[Tokenized, list[range]]]:
        """The sequences of a chat with images, each with the tokens of those images that come before its end.

        Args:
            parts: the contents of the messages that have images, by index.
            marker: what the chat template writes for an image.
            expansions: for each image, the text that takes the marker's place.
        """
        results = []
        for sequence in sequences_of(chat, self._chats, self._is_too_long):
            own = {index: content for index, content in parts.items() if index < len(sequence.chat.messages)}
            count = sum(part["type"] == "image" for content in own.values() for part in content)
            results.append(self._expanded(self._chats.with_parts(sequence, own), marker, expansions[:count]))
        return results

    def _expanded(self, rendered: Rendered, marker: str, expansions: Sequence[str]) -> tuple[Tokenized, list[range]]:
        text, *after_markers = rendered.text.split(marker)
        if len(after_markers) != len(expansions):
            raise ValueError(
                f"it has {len(expansions)} images, but its text in the chat template has {len(after_markers)} "
                f"{marker}. Remove any from its messages, and use a chat_template that writes one for each image."
            )
        spans = rendered.spans
        places = []
        for expansion, following in zip(expansions, after_markers, strict=True):
            spans = moved(spans, len(text), len(expansion) - len(marker))
            places.append((len(text), len(text) + len(expansion)))
            text += expansion + following
        (encoded,) = self._encode_whole([text], with_offsets=True)
        if encoded.offsets is None:
            raise ValueError("images need a tokenizer that gives offsets, as one with a tokenizer.json does.")
        ranges = [range(*_overlapping(encoded.offsets, place)) for place in places]
        return self._chat(rendered._replace(text=text, spans=spans), encoded), ranges

    def continuation(self, before: str, before_ids: list[int], text: str) -> list[int]:
        """The tokens of `text` where it follows. If one token would span both, it gets them as if after a break."""
        joint = self._encode(before + text)
        return joint[len(before_ids) :] if joint[: len(before_ids)] == before_ids else self._after_break(text)

    def _after_break(self, text: str) -> list[int]:
        for anchor in ("\n", "|", "0"):  # alone, SentencePiece would put a space before it
            anchor_ids, joint = self._encode(anchor), self._encode(anchor + text)
            if joint[: len(anchor_ids)] == anchor_ids and str(self.tokenizer.decode(anchor_ids)).endswith(anchor):
                return joint[len(anchor_ids) :]
        return self._encode(text)

    def _completion(self, example: Completion, prompt: list[int], whole: list[int]) -> Tokenized:
        if whole[: len(prompt)] == prompt:
            answer = whole[len(prompt) :]
        else:
            answer = self._after_break(example.answer) if example.answer else []
        ids, labels = prompt + answer, [IGNORED] * len(prompt) + answer
        if self._start and ids[: len(self._start)] == self._start:  # the text has its own
            ids, labels = ids[len(self._start) :], labels[len(self._start) :]
        end = self._end if ids and ids[-1:] != self._end else []
        remarks = {_MESSAGES_AS_TEXT} if any(map(_MESSAGES.match, example)) else set()
        return Tokenized(self._start + ids + end, [IGNORED] * len(self._start) + labels + end, {*self._end}, remarks)

    def _chat(self, chat: Rendered, encoded: _Encoded) -> Tokenized:
        ids, offsets = encoded
        labels = [IGNORED] * len(ids)
        for start, end in chat.spans:
            if offsets is None:
                first = self._tokens_before(chat.text[:start], ids)
                last = len(self._encode(chat.text[:end]))
            else:
                first, last = _overlapping(offsets, (start, end))
            if first >= len(ids):
                break
            labels[first:last] = ids[first:last]
        stop_tokens = {token for stop in chat.stops if (token := self._chats.token_of(stop)) is not None}
        return Tokenized(ids, labels, stop_tokens, chat.remarks, chat.unused, chat.date)

    def _is_too_long(self, prompt: str) -> bool:
        """It may miss one, which only costs time. So a text is not tokenised if it is likely to fit."""
        return self.limit is not None and len(prompt) > 2 * self.limit and len(self._encode(prompt)) >= self.limit

    def _tokens_before(self, text: str, ids: list[int]) -> int:
        """For a tokenizer that gives no offsets: how many of the tokens lie wholly within the text."""
        own = self._encode(text)
        return next((place for place, token in enumerate(own) if ids[place : place + 1] != [token]), len(own))

    def _encode(self, text: str) -> list[int]:
        return self._encode_batch([text])[0].ids

    def _encode_batch(self, texts: list[str], with_offsets: bool = False) -> list[_Encoded]:
        if self.limit is None:
            return self._encode_whole(texts, with_offsets)
        wanted = self.limit + _SPARE_TOKENS
        first_size = wanted * _CHARACTERS_PER_TOKEN
        results = self._encode_whole([text[:first_size] for text in texts], with_offsets)
        for index, text in enumerate(texts):
            size = first_size
            while size < len(text) and len(results[index].ids) < wanted:
                size *= 2
                results[index] = self._encode_whole([text[:size]], with_offsets)[0]
        return results

    def _encode_whole(self, texts: list[str], with_offsets: bool) -> list[_Encoded]:
        if not texts:
            return []
        backend = plain_backend(self.tokenizer)
        if backend is None:
            rows = self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
            return [_Encoded(ids, None) for ids in rows]
        if with_offsets:
            return [_Encoded(one.ids, one.offsets) for one in backend.encode_batch(texts, add_special_tokens=False)]
        return [_Encoded(one.ids, None) for one in backend.encode_batch_fast(texts, add_special_tokens=False)]


def _overlapping(offsets: list[tuple[int, int]], span: tuple[int, int]) -> tuple[int, int]:
    """The first token that has a character of the span, and the one after the last."""
    return bisect_right(offsets, span[0], key=itemgetter(1)), bisect_left(offsets, span[1], key=itemgetter(0))


def plain_backend(tokenizer: PreTrainedTokenizerBase | None) -> Any:
    """The Rust tokenizer within, if any, rid of the truncation and padding that it keeps from its last call."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if tokenizer is not None and backend is not None:
        tokenizer("", add_special_tokens=False)
    return backend
