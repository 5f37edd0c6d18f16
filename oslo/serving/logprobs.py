"""Log-probabilities in OpenAI's two shapes."""

import codecs
import functools
import re
from collections.abc import Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import bytes_to_unicode

from oslo.inference.request import Logprob
from oslo.serving.answer import PlacedLogprob
from oslo.serving.text import decode

_BYTE_OF_LETTER = {letter: byte for byte, letter in bytes_to_unicode().items()}  # in a byte-level vocabulary


class LogprobWriter:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self._anchor = tokenizer.encode("a", add_special_tokens=False)  # after which a token keeps its leading space
        self._anchor_text = decode(tokenizer, self._anchor)
        self._bytes = functools.cache(self._find_bytes)

    def for_chat(self, logprobs: Sequence[PlacedLogprob]) -> dict[str, Any]:
        content = []
        for logprob, _ in logprobs:
            top = [self._chat_entry(token, value) for token, value in logprob.top]
            content.append(self._chat_entry(logprob.token, logprob.value) | {"top_logprobs": top})
        return {"content": content, "refusal": None}

    def for_completion(self, logprobs: Sequence[PlacedLogprob], echo: str) -> dict[str, list[Any]]:
        """`echo` is any text that comes before the answer's."""
        return {
            "tokens": [self._name(logprob.token) for logprob, _ in logprobs],
            "token_logprobs": [logprob.value for logprob, _ in logprobs],
            "top_logprobs": [self._top(logprob) for logprob, _ in logprobs],
            "text_offset": [len(echo) + offset for _, offset in logprobs],
        }

    def for_prompt(self, prompt: list[int], logprobs: Sequence[Logprob], echo: str) -> dict[str, list[Any]]:
        """As for a completion. Nothing predicts the first token, so it has no log-probability."""
        return {
            "tokens": [self._name(token) for token in prompt],
            "token_logprobs": [None, *(logprob.value for logprob in logprobs)],
            "top_logprobs": [None, *map(self._top, logprobs)],
            "text_offset": self._offsets(prompt, echo),
        }

    def _chat_entry(self, token: int, value: float) -> dict[str, Any]:
        return {"token": self._name(token), "logprob": value, "bytes": list(self._bytes(token))}

    def _top(self, logprob: Logprob) -> dict[str, float]:
        """The alternatives and the token itself. Of tokens that are spelled alike, the likeliest counts."""
        top: dict[str, float] = {}
        for token, value in [*logprob.top, (logprob.token, logprob.value)]:
            top.setdefault(self._name(token), value)
        return top

    def _offsets(self, tokens: list[int], text: str) -> list[int]:
        """A token that is not in the text, such as one that the tokenizer has added, takes no room."""
        characters = codecs.getincrementaldecoder("utf-8")("replace")
        offsets = [0]
        for token in tokens:
            piece = characters.decode(self._bytes(token))
            found = next((one for one in (piece, piece.lstrip()) if text.startswith(one, offsets[-1])), "")
            offsets.append(offsets[-1] + len(found))
        return offsets[:-1]

    def _name(self, token: int) -> str:
        try:
            return self._bytes(token).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self._bytes(token))

    def _find_bytes(self, token: int) -> bytes:
        text = decode(self._tokenizer, [*self._anchor, token]).removeprefix(self._anchor_text)
        if "\ufffd" not in text:
            return text.encode()
        piece = str(self._tokenizer.convert_ids_to_tokens(token))
        if re.fullmatch(r"<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        if set(piece) <= _BYTE_OF_LETTER.keys():
            return bytes(_BYTE_OF_LETTER[letter] for letter in piece)
        return text.encode()
