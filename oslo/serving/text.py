"""An answer's text as its tokens come: never half a character, and never the start of a stop string."""

from collections.abc import Sequence
from typing import Any

_CONTEXT = 4  # tokens before the new ones, which decide such things as a leading space


class TextStream:
    def __init__(self, tokenizer: Any, stops: Sequence[str], before: Sequence[int] = ()) -> None:
        self._tokenizer, self._stops = tokenizer, stops
        self._tokens = list(before[-_CONTEXT:])
        self._given = len(self._tokens)  # of those, how many have become text
        self._held, self.has_stopped = "", False

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def add(self, token: int, is_last: bool) -> str:
        """The text that may be sent now."""
        self._tokens.append(token)
        old, new = self._decode(self._tokens[: self._given]), self._decode(self._tokens)
        if is_last or (len(new) > len(old) and not new.endswith("\ufffd")):
            self._held += new[len(old) :]
            self._tokens = self._tokens[self._given :]
            self._given = len(self._tokens)

        text = self._held
        if places := [place for stop in self._stops if (place := text.find(stop)) >= 0]:
            self.has_stopped = True
            return text[: min(places)]
        starts = (start for start in range(len(text)) if any(stop.startswith(text[start:]) for stop in self._stops))
        cut = len(text) if is_last else next(starts, len(text))
        self._held = text[cut:]
        return text[:cut]
