"""An answer's text as its tokens come: never half a character, and never the start of a stop string."""

from collections.abc import Container, Mapping, Sequence

from tokenizers.decoders import DecodeStream
from transformers import PreTrainedTokenizerBase

_BROKEN = "\ufffd"  # what bytes that make no character decode to
_CONTEXT_TOKENS = 4  # before the new ones, which decide such things as a leading space
_CHARACTER_TOKENS = 4  # that one character may take
_FIRST_STAND_IN = 0xD800  # a lone surrogate, which is in no decoded text and in no request


def decode(tokenizer: PreTrainedTokenizerBase, tokens: Sequence[int]) -> str:
    return str(tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False))


class TokenDecoder:
    """Gives the text that each token adds.

    Args:
        hidden: tokens that add none.
        before: the tokens that the text continues.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, hidden: Container[int], before: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._hidden = hidden
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        self._context = self._whole_tail([token for token in before if token not in hidden])  # has become text
        self._pending: list[int] = []  # has not yet
        self._stream = self._new_stream(self._context)

    def add(self, token: int) -> str:
        if token in self._hidden:
            return ""
        self._pending.append(token)
        text = self._step(token)
        if text:
            self._context = self._pending
            self._pending = []
        return text

    def flush(self) -> str:
        """The text of the tokens that are held back, even if it is an incomplete character."""
        old = decode(self._tokenizer, self._context)
        new = decode(self._tokenizer, self._context + self._pending)
        # With byte fallback, one bad byte spoils all the bytes next to it, including those already sent as text.
        return new[len(old) :] if new.startswith(old) else decode(self._tokenizer, self._pending)

    def _step(self, token: int) -> str:
        if self._stream is None or self._backend is None:  # a tokenizer that is written in Python
            text = self.flush()
            return "" if text.endswith(_BROKEN) else text
        try:
            return self._stream.step(self._backend, token) or ""
        except Exception:  # the library raises nothing narrower when text that it has given out changes
            text = self.flush()
            self._stream = self._new_stream(self._whole_tail(self._pending))
            return text

    def _new_stream(self, context: list[int]) -> DecodeStream | None:
        return None if self._backend is None else DecodeStream(context, skip_special_tokens=False)

    def _whole_tail(self, tokens: list[int]) -> list[int]:
        """The last few tokens that make whole characters. Bytes after them, of half a character, are left out."""
        for stop in range(len(tokens), max(len(tokens) - _CHARACTER_TOKENS, 0), -1):
            for count in range(_CONTEXT_TOKENS, _CONTEXT_TOKENS + _CHARACTER_TOKENS):
                tail = tokens[max(stop - count, 0) : stop]
                if not decode(self._tokenizer, tail).endswith(_BROKEN):
                    return tail
        return []


class StopStrings:
    """Holds back text that may be the start of a stop string, and ends the text before a whole one.

    Args:
        hidden: the texts of the tokens that a stop string spells out, and that add none to an answer.
    """

    def __init__(self, stops: Sequence[str], hidden: Mapping[int, str] | None = None) -> None:
        named = sorted((hidden or {}).items(), key=lambda pair: -len(pair[1]))  # one may be part of another
        self._stand_ins = {token: chr(_FIRST_STAND_IN + place) for place, (token, _) in enumerate(named)}
        self._without_stand_ins = dict.fromkeys(map(ord, self._stand_ins.values()))
        self._stops = list(stops)
        if named:
            for stop in stops:
                for token, text in named:
                    stop = stop.replace(text, self._stand_ins[token])
                self._stops.append(stop)
        self._held = ""
        self.has_stopped = False

    def stand_in(self, token: int) -> str:
        """What to add for a hidden token."""
        return self._stand_ins.get(token, "")

    def add(self, piece: str, is_last: bool) -> str:
        """The text that may be sent now."""
        text = self._held + piece
        places = [text.find(stop) for stop in self._stops if stop in text]
        self.has_stopped = bool(places)
        starts = (start for start in range(len(text)) if any(stop.startswith(text[start:]) for stop in self._stops))
        cut = min(places, default=len(text)) if places or is_last else next(starts, len(text))
        self._held = text[cut:]
        return text[:cut].translate(self._without_stand_ins) if self._stand_ins else text[:cut]


class EndStrings:
    """A generation config's `stop_strings`. As in `generate`, the token that completes one is the answer's last.

    Args:
        before: the tokens that the answer continues, in which such a string may begin.
    """

    def __init__(self, strings: Sequence[str], tokenizer: PreTrainedTokenizerBase, before: Sequence[int]) -> None:
        self._strings = strings
        self._longest = max(map(len, strings))
        before = before[-_CHARACTER_TOKENS * self._longest :]
        self._decoder = TokenDecoder(tokenizer, (), before)
        self._tail = decode(tokenizer, before)

    def ends_with(self, token: int) -> bool:
        old = self._tail[-self._longest :]
        self._tail = old + self._decoder.add(token)
        return any(self._tail.find(string, max(len(old) - len(string) + 1, 0)) >= 0 for string in self._strings)
